"""Refuses a model in which one row of the batch affects another, since its shards would compute something else.

Rows may meet in two places: in batch norm, and in reductions whose results go only to the loss or to buffers.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from operator import getitem
from typing import Any

import torch
from sympy import sympify  # type: ignore[import-untyped]
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tensorwire_engine.core.errors import Unimplemented

from .._export import Export
from .._nodes import name_of, operands_of
from .rows import Orders, Rows, shape_of, value_of

_KEEP_ORDER = {"_to_copy", "expand", "slice", "squeeze", "unsqueeze", "view"}
_LAY_OUT = {"cat", "permute", "squeeze", "sym_size", "unsqueeze"}
"""Operators that name a dim, but do not work along it."""
_PICK = ("gather", "index", "scatter", "select", "slice", "split")
_SPATIAL = re.compile("conv|group_norm|pool|upsample")
_NUMBERINGS = ("arange", "linspace", "logspace")
_FILLS = ("full", "full_like", "scalar_tensor")
_BY_POSITION = "gives each row values that depend on its position"
_AS_AN_INPUT = "compute such values outside the model, and pass them as an input"
_BATCH_FIRST = "put the batch first in the inputs, as with batch_first=True"
WITHIN_SHARDS = "use DistributedDataParallel to do that within each shard"


def check_rows_are_independent(export: Export, rows: Rows, by_batch_size: Collection[Node] = ()) -> None:
    """Where the export has fixed the batch size, `by_batch_size` are the nodes that scale by it."""
    data, statistics = set(export.inputs), dict[Node, Node]()
    """The tensors that depend on the inputs' values; and for those that depend on a reduction of rows, that one."""
    positions, orders = set[Node](), Orders(rows)
    """The tensors that number the rows. They may index rows, and nothing else may."""
    for node in export.inputs[0].graph.nodes:
        if node not in export._lowering.needed or value_of(node) is None:
            continue
        operands = [own for own in node.all_input_nodes if own in data and not name_of(node).endswith("_like")]
        statistic = next((statistics[own] for own in operands if own in statistics), None)
        if statistic and any(rows.axes(node)):
            raise refusal(f"each row depends on {statistic.target} of the whole batch: {WITHIN_SHARDS}")
        if fault := next(_faults(node, rows, bool(operands), positions), None):
            raise refusal(fault)
        if fault := _fault_of_order(node, rows, orders):
            raise refusal(f"{node.target} {fault}: {WITHIN_SHARDS}")
        is_constant = node.op == "placeholder" and node not in data  # as `torch.tensor(range(len(x)))` is
        if any(rows.axes(node)) if is_constant else _has_positions(node, rows, positions):
            if value_of(node).is_floating_point():
                raise refusal(f"{node.target} {_BY_POSITION}: {_AS_AN_INPUT}")
            positions.add(node)
        is_sized = value_of(node).is_floating_point() and (node in by_batch_size or _takes_batch_size(node, rows))
        if is_sized and any(rows.axes(node)):
            raise refusal(f"{node.target} gives each row values that depend on the batch size: {_AS_AN_INPUT}")
        data |= {node} if operands or is_sized else set()
        if statistic or is_sized or _is_statistic(node, operands, rows):
            statistics[node] = statistic or node


def refusal(cause: str) -> Unimplemented:
    return Unimplemented(f"the inputs cannot be split along their first dim, since {cause}")


def _faults(node: Node, rows: Rows, reads_data: bool, positions: set[Node]) -> Iterator[str]:
    name, args = name_of(node), list[Any](node.args)
    if name == "recurrent" and rows.axes(args[1])[0]:
        yield f"a recurrent layer steps along it: {_BATCH_FIRST}"
    if "scaled_dot_product" in name and rows.axes(args[1])[-2]:
        yield f"an attention layer attends along it: {_BATCH_FIRST}"
    if sum(rows.axes(node)) > 1:
        yield f"{node.target} pairs each row with every other, as a contrastive loss does: {WITHIN_SHARDS}"
    if reads_data and any(_mixes_rows(node, axis, rows, positions) for axis in _axes_worked_along(node)):
        yield f"{node.target} works along it: {WITHIN_SHARDS}"
    if name == "slice" and sum(rows.axes(node)) > sum(rows.axes(args[0])):
        yield f"{node.target} {_BY_POSITION}: {_BATCH_FIRST}"


def _fault_of_order(node: Node, rows: Rows, orders: Orders) -> str | None:
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or "reduction" in operands_of(node)
    if is_elementwise and orders.pairs_different_rows(node):
        return "pairs a time-major operand with a batch-major one"
    axes = rows.axes(node.all_input_nodes[0]) if node.all_input_nodes else []
    is_along_rows = any(axes and axes[axis] for axis in _axes_worked_along(node))
    is_cut = name_of(node) in ("slice", "split_with_sizes") and operands_of(node).get("step", 1) == 1
    if is_cut and is_along_rows and orders.is_batch_major(node.all_input_nodes[0]):
        return "works along it"
    return orders.add(node, is_along_rows or name_of(node).startswith("index"))


def _mixes_rows(node: Node, axis: int, rows: Rows, positions: set[Node]) -> bool:
    """An axis that only contains the rows may be routed to experts, or be two batches that `cat` has joined."""
    name, operand = name_of(node), node.all_input_nodes[0]
    if rows.are_exactly(operand, axis):
        return True
    if not (any(rows.axes(operand)) and rows.axes(operand)[axis]):
        return False
    if name in ("select", "slice", "split_with_sizes"):
        return rows.are_whole(operand, axis) and not (name != "select" and rows.are_whole(node, axis))
    if indices := _indices_of(node):
        return rows.are_whole(operand, axis) and positions.isdisjoint(indices)
    return bool(value_of(operand).is_floating_point()) and not name.startswith(_PICK)


def _axes_worked_along(node: Node) -> list[int]:
    """Of the first operand: those along which the operator picks, moves, sorts, scans, normalizes or slides."""
    name, operands = name_of(node), operands_of(node)
    if name in ("index", "index_put"):
        return [axis for axis, index in enumerate(operands["indices"]) if index and not _keeps_rows(index)]
    if not name or name in _LAY_OUT or torch.Tag.reduction in node.target.tags:  # type: ignore[union-attr]
        return []
    if name in ("slice", "slice_scatter") and shape_of(node) == shape_of(node.args[name == "slice_scatter"]):
        return []
    if "normalized_shape" in operands:
        return list(range(-len(operands["normalized_shape"]), 0))
    if _SPATIAL.search(name) or ("batch_norm" in name and "instance_norm" in str(node.meta.get("torch_fn"))):
        return list(range(2, len(shape_of(node.args[0]))))
    axes = operands.get("dim", operands.get("dims", operands.get("dimension")))
    return [axes] if isinstance(axes, int) else axes or []


def _indices_of(node: Node) -> list[Node]:
    operands = operands_of(node)
    return [own for own in tree_leaves([operands.get("index"), operands.get("indices")]) if isinstance(own, Node)]


def _has_positions(node: Node, rows: Rows, positions: set[Node]) -> bool:
    """Whether the node's values number the rows, or are computed from such numbers. Indexing rows does not count."""
    name, sources = name_of(node), node.all_input_nodes
    if name in _NUMBERINGS:
        return any(rows.axes(node))
    if name in ("cumsum", "cumprod") and any(rows.are_exactly(node, axis) for axis in _axes_worked_along(node)):
        return True
    if node.target is getitem and name_of(sources[0]) in ("sort", "topk") and node.args[1]:
        return any(rows.axes(sources[0])[axis] for axis in _axes_worked_along(sources[0]))
    if name.endswith("_like"):
        return False
    is_looked_up = bool(sources) and any(rows.axes(sources[0]))
    return not positions.isdisjoint({*sources} - {*_indices_of(node) * is_looked_up})


def _takes_batch_size(node: Node, rows: Rows) -> bool:
    """Whether values are computed from the batch size, which in a shard is that shard's."""
    if name_of(node) not in _FILLS and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return False
    numbers = [own.meta["val"] for own in node.args if isinstance(own, Node) and value_of(own) is None]
    return any(rows.grows(sympify(own)) for own in numbers)


def _keeps_rows(index: Any) -> bool:
    """Whether it is a mask, or the `arange` in `x[arange(len(x)), labels]`."""
    if value_of(index).dtype is torch.bool:
        return True
    while name_of(index) in _KEEP_ORDER:
        index = index.args[0]
    return name_of(index) == "arange" and operands_of(index).get("step", 1) == 1 and not operands_of(index).get("start")


def _is_statistic(node: Node, operands: Sequence[Node], rows: Rows) -> bool:
    """Exempts one result among several, such as batch norm's new mean, and a mixture of experts' counts of tokens."""
    is_exempt = name_of(node) in ("", "histc")
    return not (is_exempt or any(rows.axes(node))) and any(any(rows.axes(own)) for own in operands)
