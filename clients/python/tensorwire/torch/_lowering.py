"""Writes an exported graph as ops, for inputs of given shapes. What depends on those shapes alone is folded."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.programs import functions

from ._dtypes import stored_as
from ._rules import RULES
from ._values import Constant, Constants, Value

aten = torch.ops.aten

_OF_DIMS: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda dims, dtype, axis: dims[axis],
    aten.sym_numel.default: lambda dims, dtype: math.prod(dims),
    aten.full_like.default: lambda dims, dtype, value, *_: torch.full((), value, dtype=dtype).expand(dims),
    aten.empty_like.default: lambda dims, dtype, *_: torch.zeros((), dtype=dtype).expand(dims),
}
"""Operators that read no element of their first argument."""
_UNSET = (aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
_DRAWS = {aten.rand.default: aten.rand_like.default, aten.randn.default: aten.randn_like.default}
_PRODUCTS = {"addmm", "bmm", "convolution", "dot", "linear", "matmul", "mm", "mv"}
_SMOOTH = {"_log_softmax", "_softmax", "elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "silu", "softplus"}


class Lowering:
    """The nodes that a graph's results need. `known` has the values of the placeholders that never change."""

    def __init__(self, graph: Graph, known: Mapping[Node, Any]) -> None:
        self._known = known
        self._results: list[Any] = graph.output_node().args[0]  # type: ignore[assignment]
        self.needed = needed = {graph.output_node()}
        for node in reversed(graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        self._nodes = [node for node in graph.nodes if node in needed and node.op == "call_function"]
        self._folded = set(known)
        for node in self._nodes:
            if node.target in _OF_DIMS or (_can_fold(node) and self._folded.issuperset(node.all_input_nodes)):
                self._folded.add(node)
        self._refuse_unsupported()
        for node in self._nodes:
            _refuse_whole_numbers(node)

    def _refuse_unsupported(self) -> None:
        computed = (node for node in self._nodes if node not in self._folded and _has_tensors(node))
        handled = {*RULES, *_DRAWS, operator.getitem}
        missing = Counter(_named(node) for node in computed if node.target not in handled)
        missing.update(_named(node) for node in self._nodes if _reads_a_number(node) and node not in self._folded)
        if missing:
            listed = ", ".join(name + f" ({count} times)" * (count > 1) for name, count in sorted(missing.items()))
            raise Unimplemented(f"the model uses operators that tensorwire lacks: {listed}")

    def write(self, constants: Constants, given: Mapping[Node, Value], extra: Sequence[Node] = ()) -> list[Any]:
        """Returns the graph's results, as values and numbers, followed by those of the `extra` nodes."""
        values: dict[Node, Any] = {**self._known, **given}
        lifted: dict[Node, Any] = {}

        def operand(node: Node) -> Any:
            if node not in lifted:
                lifted[node] = map_aggregate(values[node], lift)
            return lifted[node]

        def lift(value: Any) -> Any:
            return Constant(constants, value) if isinstance(value, torch.Tensor) else value

        for node in self._nodes:
            try:
                if node in self._folded or node.target is operator.getitem:
                    values[node] = _fold(node, values)
                elif node.target in _DRAWS:
                    like = lift(torch.zeros(()).expand(map_arg(_arguments(node), operand)[0]))
                    values[node] = _conformed(RULES[_DRAWS[node.target]](like), node.meta["val"])
                else:
                    values[node] = _conformed(RULES[node.target](*map_arg(_arguments(node), operand)), node.meta["val"])
            except (Unimplemented, InvalidArguments) as error:
                raise type(error)(f"{_named(node)}{_place(node)}: {error.detail}") from None
        return list(map_arg([*self._results, *extra], operand))


def _refuse_whole_numbers(node: Node) -> None:
    """PyTorch raises as it runs these, but traces them with a result that is cut to whole numbers."""
    name = _named(node).removeprefix("aten.")
    operands = (own.meta["val"] for own in node.all_input_nodes if _has_tensors(own))
    needs_floats = name in _SMOOTH or (name in _PRODUCTS and any(own.is_floating_point() for own in operands))
    if needs_floats and not node.meta["val"].is_floating_point():
        raise InvalidArguments(f"aten.{name}{_place(node)} needs floating inputs, got {node.meta['val'].dtype}")


def _can_fold(node: Node) -> bool:
    """A draw must be made at each call, and a folded tensor need not have the strides that it was traced with."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return not is_random and "as_strided" not in _named(node)


def _fold(node: Node, values: Mapping[Node, Any]) -> Any:
    if node.target in _OF_DIMS:
        like, *rest = map_arg(_arguments(node), values.__getitem__)
        dims = like.dims if isinstance(like, Value) else like.shape
        return _OF_DIMS[node.target](dims, getattr(node.meta["val"], "dtype", None), *rest)
    args: Any
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target in _UNSET:
        return torch.zeros((), dtype=node.meta["val"].dtype).expand(args[0])
    target: Any = aten.reshape.default if node.target is aten.view.default else node.target  # strides may differ here
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        result = target(*args, **{name: "cpu" if name == "device" else own for name, own in kwargs.items()})
    if result is None and target is operator.getitem:
        raise Unimplemented(f"result {args[1]} of {_named(node.all_input_nodes[0])} is not supported")
    return result


def _arguments(node: Node) -> list[Any]:
    rest = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _conformed(result: Any, expected: Any) -> Any:
    """In the dtypes that PyTorch gives."""
    if isinstance(result, tuple | list):
        return [_conformed(*pair) for pair in zip(result, expected, strict=True)]
    return result and functions.convert(result, stored_as(expected.dtype))


def _has_tensors(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def _reads_a_number(node: Node) -> bool:
    """As `item` does, or the size of `nonzero`."""
    return (
        not _has_tensors(node) and any(map(_has_tensors, node.all_input_nodes)) and node.target is not operator.getitem
    )


def _named(node: Node) -> str:
    return str(node.target).removesuffix(".default") if hasattr(node.target, "_schema") else node.target.__name__  # type: ignore[union-attr]


def _place(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f" in {paths[-1]}" if paths else ""
