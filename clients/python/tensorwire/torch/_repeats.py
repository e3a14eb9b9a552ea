"""Applies a rule once for all the nodes that repeat it, as a model's layers do, and copies its ops for the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .._core.scope import AnyTensor
from .._tracing.trace import Entry, Trace
from ._values import Constant, Value

_NUMBERS = (int, float, bool, type(None))


class _Application(NamedTuple):
    """What a rule did to its operands."""

    values: list[Value]
    tensors: list[AnyTensor]
    """Those that the values had beforehand."""
    entries: list[Entry]
    expanded: list[AnyTensor | None]
    """Each value's `expanded` afterwards."""
    result: Any
    result_tensors: dict[int, AnyTensor | None]
    """By the id of each value in the result, its `expanded` when the rule returned."""


class Repeats:
    """A rule depends on nothing but its node and on the dims, dtypes, layouts and aliasing of its operands.

    The exception is a `Constant`, whose elements a rule may read. It matches only itself.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._applications: dict[Hashable, _Application] = {}

    def apply(self, node_key: Hashable, operands: Sequence[Any], rule: Callable[[], Any]) -> Any:
        """`rule()`, for a node that reads `operands`. Nodes with equal keys differ only in those."""
        values: list[Value] = []
        tensors: list[AnyTensor] = []
        key = [node_key]
        for operand in operands:
            if type(operand) is Value:
                values.append(operand)
                tensors += operand.tensors
                key += operand.core, operand.dims, operand.expanded is None
            elif type(operand) is Constant:
                key.append(operand)
            elif type(operand) in _NUMBERS:
                key.append(repr(operand))
            else:
                return rule()
        ids = [*map(id, values), *map(id, tensors)]
        whole_key = *key, *[tensor.desc for tensor in tensors], *map(ids.index, ids)
        if earlier := self._applications.get(whole_key):
            return self._repeat(earlier, values, tensors)
        with self._trace.logging() as entries:
            result = rule()
        expanded, made = [own.expanded for own in values], {id(own): own.expanded for own in _values_in(result)}
        self._applications[whole_key] = _Application(values, tensors, entries, expanded, result, made)
        return result

    def _repeat(self, earlier: _Application, values: list[Value], tensors: list[AnyTensor]) -> Any:
        new: dict[int, Any] = dict(zip(map(id, [*earlier.values, *earlier.tensors]), [*values, *tensors], strict=True))

        def counterpart(old: Any) -> Any:
            return new.get(id(old), old)  # any other tensor is a constant

        for call, args, results in earlier.entries:
            made = call({name: counterpart(tensor) for name, tensor in args.items()})
            for name, tensor in results.items():
                new[id(tensor)] = made[name]
        for value, expanded in zip(values, earlier.expanded, strict=True):
            value.expanded = counterpart(expanded)

        def copy(old: Any) -> Any:
            if type(old) is list:
                return list(map(copy, old))
            if type(old) is Value and id(old) not in new:
                new[id(old)] = old.over(counterpart(old.tensors[0]), counterpart(earlier.result_tensors[id(old)]))
            return counterpart(old)

        return copy(earlier.result)


def _values_in(result: Any) -> list[Value]:
    if type(result) is list:
        return [value for own in result for value in _values_in(own)]
    return [result] if type(result) is Value else []
