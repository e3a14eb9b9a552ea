"""Takes an operator's arguments apart into tensors, numbers that may change, and a key that stands for the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from .memory import layout, layouts_of
from .transfers import to_device

_EXACT_IN_FLOAT64 = 2**53
_FEW = 4
PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_IS_CPU = attrgetter("is_cpu")


class Operand(NamedTuple):
    """Stands for the call's tensor at this position."""

    position: int


class Number(NamedTuple):
    """Stands for the call's number at this position."""

    position: int
    is_whole: bool


class Call:
    """The arguments of one call. Calls with equal keys are served by the same kernel."""

    __slots__ = ("args", "has_cpu_scalar", "has_cpu_tensor", "key", "kwargs", "numbers", "tensors")

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], frees: Collection[str] | None = None) -> None:
        """With `frees`, the key leaves out the positional numbers, and those of the keywords that it names."""
        self.args, self.kwargs = args, kwargs
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[Any] = []
        self.has_cpu_tensor = self.has_cpu_scalar = False
        """PyTorch takes a CPU tensor of rank 0 beside any device. `tensors` has a copy of it on the device."""
        key: list[Any] = []
        self._scan(args, key, frees is not None)
        for name, value in kwargs.items():
            key.append(name)
            self._scan((value,), key, frees is not None and name in frees)
        self.key = tuple(key)

    def _scan(self, values: Iterable[Any], key: list[Any], is_free: bool) -> None:
        for value in values:
            kind = type(value)
            if kind in PLAIN or isinstance(value, torch.Tensor):
                if value.is_cpu:
                    self.has_cpu_tensor |= value.ndim > 0
                    self.has_cpu_scalar |= value.ndim == 0
                    value = to_device(value)
                self.tensors.append(value)
                key.append(layout(value.shape, value.stride(), value.dtype))
            elif value is None:
                key.append(None)
            elif kind is list or kind is tuple:
                key.append((list, len(value)))
                if len(value) > _FEW and PLAIN.issuperset(map(type, value)) and not any(map(_IS_CPU, value)):
                    self.tensors += value
                    key += layouts_of(value)
                else:
                    self._scan(value, key, is_free)
            elif is_free and _can_be_fed(value):
                self.numbers.append(value)
                key.append(kind)
            else:  # 1, 1.0 and True are equal as keys, and so are 0.0 and -0.0
                key.append(value if kind is int else repr(value) if kind in (float, bool, complex) else (value,))

    def template(self, schema: Any, frees: Collection[str] | None = None) -> list[Any]:
        """Every argument of the schema by position, with placeholders for the tensors and the numbers."""
        tensors, numbers = iter(range(len(self.tensors))), iter(range(len(self.numbers)))

        def blank(value: Any, is_free: bool) -> Any:
            if isinstance(value, list | tuple):
                return [blank(own, is_free) for own in value]
            if isinstance(value, torch.Tensor):
                return Operand(next(tensors))
            return Number(next(numbers), type(value) is int) if is_free and _can_be_fed(value) else value

        given = [blank(value, frees is not None) for value in self.args]
        named = {name: blank(value, frees is not None and name in frees) for name, value in self.kwargs.items()}
        return given + [named.get(own.name, own.default_value) for own in schema.arguments[len(given) :]]


def _can_be_fed(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < _EXACT_IN_FLOAT64)


def filled(template: Any, operand: Callable[[Operand], Any], number: Callable[[Number], Any]) -> Any:
    kind = type(template)
    if kind is list:
        return [filled(own, operand, number) for own in template]
    return operand(template) if kind is Operand else number(template) if kind is Number else template


def call_by_schema(function: Callable[..., Any], schema: Any, values: Sequence[Any]) -> Any:
    """Calls with every argument of the schema, of which some are keywords only."""
    pairs = list(zip(schema.arguments, values, strict=True))
    if any(str(own.type) == "Tensor" and isinstance(value, int | float | complex) for own, value in pairs):
        function = getattr(function, "overloadpacket", function)  # the caller's overload was the one for a number
    named = {own.name: value for own, value in pairs if own.kwarg_only}
    return function(*[value for own, value in pairs if not own.kwarg_only], **named)


def by_position(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(own.name, own.default_value) for own in schema.arguments[len(args) :])]


def is_written(argument: Any) -> bool:
    """For an argument of a schema."""
    return bool(argument.alias_info and argument.alias_info.is_write)
