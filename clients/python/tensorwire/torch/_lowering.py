"""Writes an exported graph as ops, for inputs of given shapes. What depends on those shapes alone is folded."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from .._tracing.trace import Trace
from ._checkpointing import region_of
from ._conforming import conformed, promoted_for, refuse_whole_numbers
from ._repeats import Repeats
from ._rules import ON_NUMBERS, RULES, is_assertion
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


class _Ruled(NamedTuple):
    """A node that a rule writes."""

    key: int
    """Equal for nodes that differ only in their operands."""
    operands: list[Node]
    arguments: list[Any]

    @classmethod
    def of(cls, node: Node, keys: dict[str, int]) -> _Ruled:
        operands: list[Node] = []

        def blank(operand: Node) -> Any:
            operands.append(operand)
            return ...

        arguments = _arguments(node)
        literals = map_arg(arguments, blank)
        dtypes = map_aggregate(node.meta.get("val"), lambda own: getattr(own, "dtype", None))
        return cls(keys.setdefault(repr((node.target, literals, dtypes)), len(keys)), operands, arguments)


class Lowering:
    """The nodes that a graph's results and assertions need. `known` has the values of the constant placeholders."""

    def __init__(self, graph: Graph, known: Mapping[Node, Any]) -> None:
        self._known = known
        self._results: list[Any] = graph.output_node().args[0]  # type: ignore[assignment]
        self.needed = _ancestors(graph, {graph.output_node(), *filter(is_assertion, graph.nodes)})
        self._nodes = [node for node in graph.nodes if node in self.needed and node.op == "call_function"]
        self._regions = list(map(region_of, self._nodes))
        self._folded = set(known)
        for node in self._nodes:
            if node.target in _OF_DIMS or (_can_fold(node) and self._folded.issuperset(node.all_input_nodes)):
                self._folded.add(node)
        self._refuse_unsupported()
        for node in self._nodes:
            _refuse_whole_numbers(node)
        keys: dict[str, int] = {}
        self._ruled = {
            node: _Ruled.of(node, keys)
            for node in self._nodes
            if node.target in RULES and node not in self._folded and node.target not in (*ON_NUMBERS, *_DRAWS)
        }

    def _refuse_unsupported(self) -> None:
        """A number that is read from a tensor may reach an assertion, but no other operator and no result."""
        handled = {*RULES, *_DRAWS, operator.getitem}
        computed = [node for node in self._nodes if node not in self._folded]
        takes_numbers = {node for node in computed if node.target in ON_NUMBERS or is_assertion(node)}
        missing = Counter(
            _named(node)
            for node in computed
            if node.target not in handled
            and not (node.target in ON_NUMBERS and takes_numbers.issuperset(self.needed.intersection(node.users)))
        )
        if missing:
            listed = ", ".join(name + f" ({count} times)" * (count > 1) for name, count in sorted(missing.items()))
            raise Unimplemented(f"the model uses operators that tensorwire lacks: {listed}")

    def write(self, constants: Constants, given: Mapping[Node, Value], extra: Sequence[Node] = ()) -> list[Any]:
        """Returns the graph's results, as values and numbers, followed by those of the `extra` nodes."""
        values: dict[Node, Any] = {**self._known, **given}
        lifted: dict[Node, Any] = {}

        def operand(node: Node) -> Any:
            if node not in lifted:
                lifted[node] = values[node] if type(values[node]) is Value else map_aggregate(values[node], lift)
            return lifted[node]

        def lift(value: Any) -> Any:
            return Constant(constants, value) if isinstance(value, torch.Tensor) else value

        def apply_rule() -> Any:
            return _applied(node, map_arg(self._ruled[node].arguments, operand))

        trace = cast(Trace, constants.session._scope)
        repeats = Repeats(trace)
        for node, region in zip(self._nodes, self._regions, strict=True):
            trace._builder.region = region
            try:
                if ruled := self._ruled.get(node):
                    values[node] = repeats.apply(ruled.key, list(map(operand, ruled.operands)), apply_rule)
                elif node in self._folded or node.target is operator.getitem:
                    values[node] = _fold(node, values)
                elif node.target in ON_NUMBERS:
                    values[node] = ON_NUMBERS[node.target](*map_arg(node.args, operand))
                else:
                    dims = map_arg(_arguments(node), operand)[0]
                    like = lift(torch.zeros((), dtype=node.meta["val"].dtype).expand(dims))
                    values[node] = conformed(RULES[_DRAWS[node.target]](like, None), node.meta["val"])
            except (Unimplemented, InvalidArguments) as error:
                raise type(error)(f"{_named(node)}{_place(node)}: {error.detail}") from None
        trace._builder.region = 0
        return list(map_arg([*self._results, *extra], operand))


def _ancestors(graph: Graph, nodes: set[Node]) -> set[Node]:
    """These nodes, and all that they depend on."""
    for node in reversed(graph.nodes):
        nodes.update(node.all_input_nodes if node in nodes else ())
    return nodes


def _applied(node: Node, args: Sequence[Any]) -> Any:
    """The result of the node's rule."""
    expected = node.meta.get("val")
    return conformed(RULES[node.target](*promoted_for(node.target, args, getattr(expected, "dtype", None))), expected)


def _refuse_whole_numbers(node: Node) -> None:
    if isinstance(result := node.meta.get("val"), torch.Tensor):
        operands = [own.meta["val"].dtype for own in node.all_input_nodes if _is_tensor(own)]
        refuse_whole_numbers(node.target, operands, result.dtype, _place(node))


def _can_fold(node: Node) -> bool:
    """Random numbers are drawn at each call. `as_strided` needs the strides of the trace, which folding may change."""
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
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = target(*args, **{name: "cpu" if name == "device" else own for name, own in kwargs.items()})
    except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
        raise InvalidArguments(str(error).partition("\n")[0]) from None
    if result is None and target is operator.getitem:
        raise Unimplemented(f"result {args[1]} of {_named(node.all_input_nodes[0])} is not supported")
    return result


def _arguments(node: Node) -> list[Any]:
    rest = node.target._schema.arguments[len(node.args) :]  # type: ignore[union-attr]
    return [*node.args, *(node.kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _named(node: Node) -> str:
    return str(node.target).removesuffix(".default") if hasattr(node.target, "_schema") else node.target.__name__  # type: ignore[union-attr]


def _place(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f" in {paths[-1]}" if paths else ""
