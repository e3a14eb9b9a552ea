"""Kernels that apply the rules of ATen's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import Unimplemented
from tensorwire_engine.core.memory import MemoryDesc

from .._conforming import conformed, promoted_for, refuse_whole_numbers
from .._values import Value
from .arguments import Number, Operand, call_by_schema, filled
from .graph import Kernel, Numbers, current_trace
from .memory import Layout, layout_of
from .tape import RECORDER

Entry = TypeVar("Entry")

_SEED = MemoryDesc([1], DType.S64)


class Memo(dict[object, Entry]):
    """A cache for the path of every operator. It has a plain dict's speed, and starts anew when it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def keep(self, key: object, entry: Entry) -> Entry:
        if len(self) >= self._capacity:
            self.clear()
        self[key] = entry
        return entry


class Application(NamedTuple):
    """One use of a rule. An operator on lists of tensors has one for each element."""

    operator: Any
    rule: Callable[..., Any]
    """Gives the results, and then the new values of the operands that are written."""
    arguments: list[Any]
    """With placeholders for the kernel's operands and numbers."""
    results: Sequence[Layout]
    written: Sequence[int] = ()


class Ruled(Kernel):
    def __init__(
        self, name: str, applications: Sequence[Application], operands: Sequence[Layout], numbers: Sequence[Any]
    ) -> None:
        """Writes the rules once, to no program, so that one that refuses these operands raises now."""
        self.name, self.operands, self._applications = name, operands, applications
        self.results = [own for application in applications for own in application.results]
        self.written = [own for application in applications for own in application.written]
        self.number_count, self.size = len(numbers), len(applications)
        self._keys = [self._key(application) for application in applications]
        with rehearsal(operands, numbers) as (values, given):
            current_trace().start_draws(given(len(numbers), DType.S64))
            for application in dict(zip(self._keys, applications, strict=True)).values():
                self._apply(application, self._filled(application, values, given))
            self.seed_count, self.can_fail = int(current_trace().has_drawn), current_trace().has_checks
        self.has_effect = self.can_fail and not (self.results or self.written)

    def write(self, operands: list[Value], numbers: Numbers) -> list[Value]:
        trace, results, written = current_trace(), list[Value](), list[Value]()
        if self.seed_count:
            trace.start_draws(numbers(self.number_count, DType.S64))
        for application, key in zip(self._applications, self._keys, strict=True):
            arguments = self._filled(application, operands, numbers)
            apply = partial(self._apply, application, arguments)
            values = apply() if self.seed_count else trace.repeats.apply(key, _flattened(arguments), apply)
            results += values[: len(application.results)]
            written += values[len(application.results) :]
        return results + written

    def reads_by_application(self) -> list[tuple[Sequence[int], list[int]]]:
        """For each application, the operands that it writes, and all that it reads."""
        return [(own.written, _operand_positions(own)) for own in self._applications]

    def _key(self, application: Application) -> object:
        """Equal for applications that differ only in which operands and numbers they read."""
        described = filled(application.arguments, lambda own: id(self.operands[own.position]), lambda own: own.is_whole)
        return application.rule, repr(described), tuple(application.results)

    def _filled(self, application: Application, operands: list[Value], numbers: Numbers) -> list[Any]:
        places = _operand_positions(application)
        dtypes = {own.dtype for own in (*application.results, *[self.operands[place] for place in places])}

        def number(own: Number) -> Any:
            if own.is_whole and not any(dtype.is_floating_point for dtype in dtypes):
                return numbers(own.position, DType.S64)
            return numbers(own.position, DType.F64 if torch.float64 in dtypes else DType.F32)

        arguments: list[Any] = filled(application.arguments, lambda own: operands[own.position], number)
        return arguments

    def _apply(self, application: Application, arguments: list[Any]) -> list[Value]:
        expected = [*application.results, *[self.operands[place] for place in application.written]]
        dtype = expected[0].dtype if expected else None
        values = application.rule(*promoted_for(application.operator, arguments, dtype))
        values = list(values) if isinstance(values, tuple | list) else [values] if expected else []
        if len(values) != len(expected) or any(own is None for own in values):
            raise Unimplemented("with all its results")
        if any(value.dims != own.shape for value, own in zip(values, expected, strict=True)):
            raise Unimplemented("with results of these shapes")
        result: list[Value] = conformed(values, expected)
        return result


@contextmanager
def rehearsal(operands: Sequence[Layout], numbers: Sequence[Any]) -> Iterator[tuple[list[Value], Numbers]]:
    """A trace that is thrown away, with values for the operands. Positions beyond the numbers are seeds."""
    server = RECORDER.server
    trace = server.trace()

    def given(position: int, _: DType) -> Any:
        return numbers[position] if position < len(numbers) else Value(server.constants, trace.input(_SEED))

    with trace.active(), torch._C.DisableTorchFunction():  # a default device must not reach the rules
        yield [Value(server.constants, trace.input(own.desc)) for own in operands], given
    trace.release()


def results_on_meta(operator: Any, arguments: list[Any], operands: Sequence[Layout], numbers: Sequence[Any]) -> Any:
    """What PyTorch gives for tensors without values. It raises if it refuses the arguments, or needs the values."""
    tensors = filled(arguments, lambda own: operands[own.position].meta(), lambda own: numbers[own.position])
    with torch.no_grad(), torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        results = call_by_schema(operator, operator._schema, tensors)
    if isinstance(results, torch.Tensor):
        refuse_whole_numbers(operator, [own.dtype for own in operands], results.dtype)
    return results


def result_layouts(results: Any) -> list[Layout]:
    return [layout_of(own).dense for own in tree_leaves(results) if own is not None]


def _operand_positions(application: Application) -> list[int]:
    return [own.position for own in _flattened(application.arguments) if type(own) is Operand]


def _flattened(arguments: list[Any]) -> list[Any]:
    return [leaf for own in arguments for leaf in (_flattened(own) if type(own) is list else (own,))]
