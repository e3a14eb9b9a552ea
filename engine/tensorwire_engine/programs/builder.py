"""Builds a program op by op, inferring each value's memory descriptor. The SDK's tracer and the importers use it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from ..core.dtypes import DType
from ..core.errors import InvalidArguments, brief
from ..core.memory import MemoryDesc
from ..primitives import Binary, Descriptor, Fill, Iota, Reorder, Slice
from ..primitives.contract.operation import WORKSPACE, Operation, resolve
from .binding import check_arguments, resolve_inline
from .definition import ProgramOp
from .model import Program

_SEEDS_AT_ONCE = 256
_SEED_STEP = 2**32 + 1


@dataclass(frozen=True, eq=False, slots=True)
class Symbol:
    """A value of the program. After an op has updated it as an `inout` argument, it stands for the new value."""

    builder: Builder
    name: str
    desc: MemoryDesc
    workspace_key: str | None = None

    def _run(self, descriptor: Descriptor, args: Mapping[str, Symbol], detach: bool = False) -> dict[str, Symbol]:
        return self.builder.call(descriptor, detach=detach, **args)

    def _dropout_arguments(self, probability: float | Symbol) -> dict[str, Symbol]:
        return self.builder.dropout_arguments(probability)


class Builder:
    """Collects inputs and ops. It names intermediates `_1`, `_2` and so on."""

    def __init__(self) -> None:
        self.inputs: dict[str, Symbol] = {}
        self.region = 0
        """The `recompute` number of the ops that are added next."""
        self._constants: list[str] = []
        self._updates: dict[str, str] = {}
        self._ops: list[ProgramOp] = []
        self._names = 0
        self._draws = 0
        self._seeds: Symbol

    def input(self, name: str, desc: MemoryDesc, *, constant: bool = False) -> Symbol:
        if name in self.inputs:
            raise InvalidArguments(f"the program already has an input {brief(name)}")
        self._constants += [name] * constant
        self.inputs[name] = Symbol(self, name, desc)
        return self.inputs[name]

    def call(self, primitive: Descriptor | Operation, /, *, detach: bool = False, **args: Symbol) -> dict[str, Symbol]:
        """Adds an op, whose descriptor may leave out its inputs, and returns its outputs and `inout` arguments."""
        names = {argument: symbol.name for argument, symbol in args.items()}
        symbols = {symbol.name: symbol for symbol in args.values()}
        if isinstance(primitive, Operation):
            operation = primitive
        else:
            operation = resolve_inline(primitive.to_json(), names, symbols, is_nested=True)
        check_arguments(operation, names, symbols, any_layout=True)
        results = {}
        for argument, (desc, role) in operation.arguments.items():
            if role == "output":
                self._names += 1
                key = operation.workspace_key if argument == WORKSPACE else None
                results[argument] = Symbol(self, f"_{self._names}", desc, key)
            elif role == "inout":
                results[argument] = args[argument]
                if args[argument].name in self.inputs:
                    self._updates.setdefault(args[argument].name, args[argument].name)
        names |= {argument: symbol.name for argument, symbol in results.items()}
        self._ops.append(ProgramOp.of(operation, names, detach, self.region))
        return results

    def apply(self, primitive: Descriptor | Operation, /, **args: Symbol) -> Symbol:
        """Adds an op, and returns its `dst`."""
        return self.call(primitive, detach=False, **args)["dst"]

    @property
    def last_operation(self) -> Operation:
        operation: Operation = self._ops[-1].primitive
        return operation

    def update(self, input: Symbol, value: Symbol) -> None:
        """The input takes this value when the program ends."""
        self._updates[input.name] = value.name

    @property
    def updated(self) -> set[str]:
        """The inputs that the program updates."""
        return set(self._updates)

    def dropout_arguments(self, probability: float | Symbol) -> dict[str, Symbol]:
        """One op's dropout arguments, with a seed of its own. Adds the inputs `dropout_seed` and `dropout_offset`."""
        seed, offset = (
            self.inputs.get(name) or self.input(name, MemoryDesc([1], DType.S64))
            for name in ("dropout_seed", "dropout_offset")
        )
        index = self._draws % _SEEDS_AT_ONCE
        if not index:
            steps = Iota(start=self._draws * _SEED_STEP, step=_SEED_STEP, dst={"dims": [_SEEDS_AT_ONCE]})
            self._seeds = self.apply(Binary(algorithm="add"), src=self.apply(steps), src_1=seed)
        self._draws += 1
        if not isinstance(probability, Symbol):
            probability = self.apply(_fill(probability))
        own = self.apply(_seed_at(index), src=self._seeds)
        return {"dropout_probability": probability, "dropout_seed": own, "dropout_offset": offset}

    def program(self, outputs: Mapping[str, Symbol], **fields: Any) -> Program:
        """The finished program, with these row-major outputs and further fields such as `prop` and `wrt`."""
        named = [
            ProgramOp(primitive=Reorder(), args={"src": symbol.name, "dst": name}) for name, symbol in outputs.items()
        ]
        return Program(
            inputs={name: symbol.desc for name, symbol in self.inputs.items()},
            ops=[*self._ops, *named],
            outputs=list(outputs),
            updates=self._updates,
            constants=[name for name in self._constants if name not in self._updates],
            **fields,
        )


@lru_cache(256, typed=True)
def _fill(probability: float) -> Operation:
    return resolve(Fill(value=probability, dst={"dims": [1]}))


@cache
def _seed_at(index: int) -> Operation:
    return resolve(Slice(starts=[index], stops=[index + 1], src=MemoryDesc([_SEEDS_AT_ONCE], DType.S64)))
