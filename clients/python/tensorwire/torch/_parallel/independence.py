"""Refuses a model in which one row of the batch affects another, since its shards would compute something else.

Rows may meet in two places: in batch norm, and in reductions whose results go only to the loss or to buffers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sympy import sympify  # type: ignore[import-untyped]
from torch.fx import Node

from tensorwire_engine.core.errors import Unimplemented

from .._export import Export
from .._nodes import name_of, operands_of

_KEEP_ORDER = {"_to_copy", "expand", "slice", "squeeze", "unsqueeze", "view"}
_LAY_OUT = {"cat", "permute", "squeeze", "sym_size", "unsqueeze"}
"""Operators that name a dim, but do not work along it."""
_PICK = ("gather", "index", "scatter", "select", "slice", "split")
_BATCH_FIRST = "put the batch first in the inputs, as with batch_first=True"
WITHIN_SHARDS = "use DistributedDataParallel to do that within each shard"


class Rows:
    """Tells the axes of an export that run over the batch."""

    def __init__(self, inputs: Sequence[Node], prime: int | None = None) -> None:
        """`inputs` are those that are split. If their size is fixed, `prime` divides it, and no unrelated size."""
        self._sizes = {_shape(node)[0] for node in inputs}
        self._symbols = {symbol for size in self._sizes for symbol in size.free_symbols}
        self._prime = prime
        self.are_symbolic = all(size.free_symbols for size in self._sizes)

    def are_exactly(self, node: Node, axis: int) -> bool:
        return bool(shape := _shape(node)) and shape[axis] in self._sizes

    def axes(self, node: Node) -> list[bool]:
        """Whether each axis grows with the batch, as one of all its tokens does too."""
        return [
            not self._symbols.isdisjoint(size.free_symbols)
            or bool(self._prime and size and size.as_content_primitive()[0] % self._prime == 0)
            for size in _shape(node)
        ]


def check_rows_are_independent(export: Export, rows: Rows) -> None:
    data, statistics = set(export.inputs), dict[Node, Node]()
    """The tensors that depend on the inputs' values; and for those that depend on a reduction of rows, that one."""
    for node in export.inputs[0].graph.nodes:
        if node not in export._lowering.needed or _value(node) is None:
            continue
        operands = [own for own in node.all_input_nodes if own in data and not name_of(node).endswith("_like")]
        statistic = next((statistics[own] for own in operands if own in statistics), None)
        if statistic and any(rows.axes(node)):
            raise refusal(f"each row depends on {statistic.target} of the whole batch: {WITHIN_SHARDS}")
        if fault := next(_faults(node, rows, bool(operands)), None):
            raise refusal(fault)
        data |= {node} if operands else set()
        if statistic or _is_statistic(node, operands, rows):
            statistics[node] = statistic or node


def refusal(cause: str) -> Unimplemented:
    return Unimplemented(f"the inputs cannot be split along their first dim, since {cause}")


def _faults(node: Node, rows: Rows, reads_data: bool) -> Iterator[str]:
    name, args = name_of(node), list[Any](node.args)
    if name == "recurrent" and rows.axes(args[1])[0]:
        yield f"a recurrent layer steps along it: {_BATCH_FIRST}"
    if "scaled_dot_product" in name and rows.axes(args[1])[-2]:
        yield f"an attention layer attends along it: {_BATCH_FIRST}"
    if sum(rows.axes(node)) > 1:
        yield f"{node.target} pairs each row with every other, as a contrastive loss does: {WITHIN_SHARDS}"
    if reads_data and any(_mixes_rows(node, axis, rows) for axis in _axes_worked_along(node)):
        yield f"{node.target} works along it: {WITHIN_SHARDS}"
    if name == "slice" and sum(rows.axes(node)) > sum(rows.axes(args[0])):
        yield f"{node.target} gives each row values that depend on its position: {_BATCH_FIRST}"
    if name == "view" and reads_data and rows.are_exactly(args[0], 0):
        axes = (has_rows for size, has_rows in zip(_shape(node), rows.axes(node), strict=True) if size != 1)
        if not next(axes, True):
            yield f"{node.target} cuts it into parts: {WITHIN_SHARDS}"


def _mixes_rows(node: Node, axis: int, rows: Rows) -> bool:
    """An axis that only contains the rows may be routed to experts, or be two batches that `cat` has joined."""
    operand = node.all_input_nodes[0]
    is_routing = name_of(node).startswith(_PICK) or not _value(operand).is_floating_point()
    return rows.are_exactly(operand, axis) if is_routing else any(rows.axes(operand)) and rows.axes(operand)[axis]


def _axes_worked_along(node: Node) -> list[int]:
    """Of the first operand: those along which the operator picks, moves, sorts or scans."""
    name, operands = name_of(node), operands_of(node)
    if name in ("index", "index_put"):
        return [axis for axis, index in enumerate(operands["indices"]) if index and not _keeps_rows(index)]
    if not name or name in _LAY_OUT or torch.Tag.reduction in node.target.tags:  # type: ignore[union-attr]
        return []
    if name in ("slice", "slice_scatter") and _shape(node) == _shape(node.args[name == "slice_scatter"]):
        return []
    axes = operands.get("dim", operands.get("dims", operands.get("dimension")))
    return [axes] if isinstance(axes, int) else axes or []


def _keeps_rows(index: Any) -> bool:
    """Whether it is a mask, or the `arange` in `x[arange(len(x)), labels]`."""
    if _value(index).dtype is torch.bool:
        return True
    while name_of(index) in _KEEP_ORDER:
        index = index.args[0]
    return name_of(index) == "arange" and operands_of(index).get("step", 1) == 1 and not operands_of(index).get("start")


def _is_statistic(node: Node, operands: Sequence[Node], rows: Rows) -> bool:
    """Exempts one result among several, such as batch norm's new mean; tests such as `mask.all()`; and the counts by
    which a mixture of experts sorts its tokens.
    """
    is_exempt = name_of(node) in ("", "histc") or _value(node).dtype is torch.bool
    return not (is_exempt or any(rows.axes(node))) and any(any(rows.axes(own)) for own in operands)


def _value(node: Any) -> Any:
    """The node's fake tensor, or the first of several. None for a number."""
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    return value if isinstance(value, torch.Tensor) else None


def _shape(node: Any) -> list[Any]:
    return [] if (value := _value(node)) is None else list(map(sympify, value.shape))
