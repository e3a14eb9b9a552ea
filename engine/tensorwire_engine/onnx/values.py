"""The values of a model that is being lowered.

An op on constants is folded at once. Any other op is recorded in its results, and `Writer` later writes only the ops
that the model's outputs need. So a pattern can replace a value without leaving its old ops in the program.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..core.dtypes import Array, DType, convert
from ..core.errors import InvalidArguments
from ..core.layout import Dims
from ..core.memory import MemoryDesc
from ..primitives import Check, Descriptor, Fill
from ..primitives.contract.operation import Operation
from ..programs import functions as F
from ..programs.binding import resolve_json
from ..programs.builder import Builder, Symbol
from .folding import folded

_ELEMENTWISE = ("eltwise", "binary", "reorder")
_ON_ROWS = ("matmul", "inner_product", "quantized_matmul", "layer_normalization", *_ELEMENTWISE)


class Origin(NamedTuple):
    """The ONNX node that made a value. Patterns match against it."""

    op_type: str
    inputs: Sequence[Any]
    attributes: Mapping[str, Any]


@dataclass(eq=False)
class _Call:
    operation: Operation
    args: Mapping[str, Value]
    serial: int = field(default_factory=itertools.count().__next__)


Draw = Callable[[np.random.Generator], Array]
"""Gives a random operator's result. The host draws it at each call, and passes it to the program as an input."""


class Effects(NamedTuple):
    """What operators add to a program besides their results."""

    checks: list[_Call]
    """The `check` ops, which have no result by which `Writer` could find them."""
    draws: dict[str, Draw]
    """By the name of the program's input."""


_EFFECTS: ContextVar[Effects] = ContextVar("effects")


@contextmanager
def collecting_effects() -> Iterator[Effects]:
    token = _EFFECTS.set(Effects([], {}))
    try:
        yield _EFFECTS.get()
    finally:
        _EFFECTS.reset(token)


def drawn(desc: MemoryDesc, draw: Draw) -> Value:
    draws = _EFFECTS.get().draws
    draws[name := f"r{len(draws)}"] = draw
    return Value(desc, name=name)


@dataclass(eq=False, repr=False, slots=True)
class Value:
    desc: MemoryDesc
    known: Array | None = None
    """Its elements, if they are known at import."""
    name: str | None = None
    """For an input, its argument in the program. For a weight, its name among the model's."""
    call: _Call | None = None
    result: str = "dst"
    origin: Origin | None = None
    cast_of: Value | None = None
    """Set on a cast from f32 to f32, which patterns see through."""
    with_nan_rows: Value | None = None
    """For an attention mask: its version with NaN in each row that hides every key. All layers share it."""
    rearranged: dict[str, Value] = field(default_factory=dict)
    """For a weight with several numbers in each byte: its versions in other packings. All programs share them."""

    @property
    def uncast(self) -> Value:
        return self.cast_of or self

    @property
    def dims(self) -> Dims:
        return self.desc.dims

    @property
    def dtype(self) -> DType:
        return self.desc.dtype

    @property
    def number(self) -> Any:
        """Its only element, if it has but one and that is known."""
        return self.known.item() if self.known is not None and self.known.size == 1 else None

    def _run(self, descriptor: Descriptor, args: Mapping[str, Value], detach: bool = False) -> Mapping[str, Value]:
        operation = resolve_json(descriptor.to_json(), {argument: value.desc for argument, value in args.items()})
        if isinstance(descriptor, Check):
            if args["src"].known is None:
                _EFFECTS.get().checks.append(_Call(operation, args))
            elif not args["src"].known.all():
                raise InvalidArguments(descriptor.message)
            return {}
        dims = operation.arguments[next(iter(operation.outputs))].desc.dims
        arrays = {argument: value.known for argument, value in args.items() if value.known is not None}
        if len(arrays) == len(args) and (array := folded(operation, dims, arrays)) is not None:
            return {"dst": known(array)}
        if descriptor.kind == "reshape" and (source := args["src"]._before_reshape()):
            return {"dst": F.reshape(source, dims)}
        if descriptor.kind in _ELEMENTWISE and (rows := _as_rows(args, dims)):
            return {"dst": F.reshape(self._run(descriptor, rows)["dst"], dims)}
        call = _Call(operation, args)
        return {name: Value(operation.arguments[name].desc, call=call, result=name) for name in operation.outputs}

    def _dropout_arguments(self, probability: Any) -> Mapping[str, Any]:
        raise AssertionError("an imported model has no dropout")

    def _before_reshape(self) -> Value | None:
        return self.call.args["src"] if self.call and self.call.operation.descriptor.kind == "reshape" else None

    def _is_reshaped_rows(self) -> bool:
        source = self._before_reshape()
        if not source or not source.call or len(self.dims) < 3:
            return False
        return source.dims[1:] == self.dims[-1:] and source.call.operation.descriptor.kind in _ON_ROWS


def known(values: ArrayLike, dtype: DType | None = None) -> Value:
    array = np.asarray(values) if dtype is None else convert(np.asarray(values), dtype)
    return Value(desc_of(array), array)


def desc_of(tensor: Any) -> MemoryDesc:
    """Of an array, or of anything that has a `desc`."""
    return _row_major(tensor.shape, tensor.dtype) if isinstance(tensor, np.ndarray) else tensor.desc


@lru_cache(4096)
def _row_major(dims: Dims, dtype: np.dtype[Any]) -> MemoryDesc:
    return MemoryDesc(dims, dtype.name)


def _as_rows(args: Mapping[str, Value], dims: Dims) -> dict[str, Value] | None:
    """The operands as matrices, if one is a reshaped matrix product. The reshape would otherwise block fusion."""
    if not any(value.dims == dims and value._is_reshaped_rows() for value in args.values()):
        return None
    if not all(value.dims[:-1] == dims[:-1] or math.prod(value.dims[:-1]) == 1 for value in args.values()):
        return None
    return {argument: F.flatten(value, 0, -2) for argument, value in args.items()}


class Writer:
    """Writes the ops that some values need."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.constants: dict[str, Array] = {}
        self.constant_arguments: dict[str, str] = {}
        self._results: dict[_Call, dict[str, Symbol]] = {}

    def write(self, values: Sequence[Value], checks: Sequence[_Call]) -> list[Symbol]:
        checked = [check.args["src"] for check in checks]
        for call in sorted({*checks, *_calls([*values, *checked])}, key=lambda call: call.serial):
            takes_numbers = call.operation.descriptor.kind == "binary"
            args = {argument: self._symbol(value, takes_numbers) for argument, value in call.args.items()}
            self._results[call] = self.builder.call(call.operation, detach=False, **args)
        return [self._symbol(value, takes_numbers=False) for value in values]

    def _symbol(self, value: Value, takes_numbers: bool) -> Symbol:
        if value.call:
            return self._results[value.call][value.result]
        if takes_numbers and value.dtype.is_floating and value.number is not None:  # it goes into the formula
            return self.builder.apply(Fill(value=value.number, dst=value.desc))
        name = value.name or _name_by_content(value)
        if value.known is not None:
            self.constants[name] = value.known
            name = self.constant_arguments.setdefault(name, f"c{len(self.constant_arguments)}")
        return self.builder.inputs.get(name) or self.builder.input(name, value.desc, constant=value.known is not None)


def _calls(values: Iterable[Value]) -> set[_Call]:
    found, pending = set(), list(values)
    while pending:
        if (call := pending.pop().call) and call not in found:
            found.add(call)
            pending += call.args.values()
    return found


def _name_by_content(value: Value) -> str:
    """A name that is the same in each of a model's programs, so that they share the constant."""
    assert value.known is not None
    return "c" + hashlib.sha256(f"{value.dims}{value.dtype}".encode() + value.known.tobytes()).hexdigest()[:32]
