"""Applies a rule once for all the nodes that repeat it, as a model's layers do, and copies its ops for the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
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
    made: list[tuple[Value, list[AnyTensor]]]
    """Each value in the result, with the tensors that it had when the rule returned."""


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
        expanded, made = [own.expanded for own in values], [(own, own.tensors) for own in _values_in(result)]
        self._applications[whole_key] = _Application(values, tensors, entries, expanded, result, made)
        return result

    def _repeat(self, earlier: _Application, values: list[Value], tensors: list[AnyTensor]) -> Any:
        new: dict[int, Any] = dict(zip(map(id, [*earlier.values, *earlier.tensors]), [*values, *tensors], strict=True))
        for call, args, results in earlier.entries:
            made = call({name: new.get(id(tensor), tensor) for name, tensor in args.items()})  # or else a constant
            for name, tensor in results.items():
                new[id(tensor)] = made[name]
        for value, expanded in zip(values, earlier.expanded, strict=True):
            value.expanded = new.get(id(expanded), expanded)
        for old, tensors in earlier.made:
            new.setdefault(id(old), old.over(*[new.get(id(tensor), tensor) for tensor in tensors]))
        return _mapped(earlier.result, new)


def _mapped(result: Any, new: Mapping[int, Any]) -> Any:
    return [_mapped(own, new) for own in result] if type(result) is list else new.get(id(result), result)


def _values_in(result: Any) -> list[Value]:
    if type(result) is list:
        return [value for own in result for value in _values_in(own)]
    return [result] if type(result) is Value else []
