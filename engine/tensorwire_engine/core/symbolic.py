"""Symbolic sizes: numbers that record the arithmetic done on them, and a guard for each branch taken on them.

Code that runs on `Symbol`s takes the path that it would take for the first of some example sizes. The `Tape` then
computes all its numbers for other sizes, or finds that the code would take another path for them.

A `Symbol` is no `int`, so nothing reads its value unnoticed: `int()`, `range()` and the like work, but guard on that
one value. The exception is hashing: in a set or a dict a symbol never finds a plain number, as if they were never
equal. So code must not rely on a failed look-up for more than a missed shortcut.
"""

from __future__ import annotations

import itertools
import operator
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

Function = Callable[[Any, Any], Any]

_MARK = f"size-{secrets.token_hex(8)}"  # so that no text of a client's passes for a symbol
IN_TEXT = re.compile(rf"<{_MARK} \d+ (\d+)>")
"""Matches a symbol that has been formatted into a message. The group is its register."""

_serials = itertools.count()


class Untraceable(Exception):
    """The code cannot be traced on these examples."""


class Tape:
    """Straight-line code over registers. Each register holds a constant, an input, or the result of one step."""

    def __init__(self, examples: Sequence[Sequence[int]], most_operations: int) -> None:
        """Each example has a value for each input. An input on which all of them agree is a constant.

        Past `most_operations` on its symbols, the tape gives up.
        """
        self.serial = next(_serials)
        self._operations_left = most_operations
        self._hashed: set[int] = set()
        self._equal_to_a_number: set[int] = set()
        self._examples = len(examples)
        self._registers: list[Any] = []
        self._steps: list[tuple[Function, int, int, int, bool]] = []
        """A function, its operands, a register, and whether the result must equal that register or is stored in it."""
        self._constants: dict[tuple[type, int | str], int] = {}
        self._symbols: dict[tuple[type, tuple[Any, ...]], Symbol] = {}
        self._results: dict[tuple[Function, int, int], Any] = {}
        self.inputs: list[Any] = [self._number(values) for values in zip(*examples, strict=True)]
        self._input_registers = list(map(self._register, self.inputs))
        self._sources = {own.register: place for place, own in enumerate(self.inputs) if type(own) is Symbol}

    def __len__(self) -> int:
        return len(self._steps)

    def run(self, inputs: list[int]) -> list[Any] | None:
        """The registers for these inputs, or None if a guard fails."""
        registers = self._registers.copy()
        for register, place in self._sources.items():
            registers[register] = inputs[place]
        if list(map(registers.__getitem__, self._input_registers)) != inputs:
            return None
        try:
            for function, left, right, target, is_guard in self._steps:
                result = function(registers[left], registers[right])
                if not is_guard:
                    registers[target] = result
                elif result != registers[target]:
                    return None
        except ArithmeticError:
            return None
        return registers

    def compute(self, function: Function, left: Any, right: Any) -> Any:
        """If the result equals a constant or an earlier symbol in every example, it is that one, under a guard."""
        key = self._operation(function, left, right)
        if key not in self._results:
            known = len(self._registers)
            result = self._results[key] = self._number(tuple(map(function, self._values(left), self._values(right))))
            self._steps.append((*key, self._register(result), type(result) is not Symbol or result.register < known))
        return self._results[key]

    def decide(self, function: Function, left: Any, right: Any) -> Any:
        """The result in the first example, under a guard."""
        key = self._operation(function, left, right)
        if key not in self._results:
            result = self._results[key] = function(self._values(left)[0], self._values(right)[0])
            self._steps.append((*key, self._register(result), True))
            if type(right) is not Symbol and function in (operator.eq, operator.ne) and left.values[0] == right:
                self._equal_to_a_number.add(left.register)
                self._check_consistent(left.register)
        return self._results[key]

    def hash_of(self, register: int) -> int:
        """The same for all the tape's symbols, so that a look-up compares them, which adds a guard."""
        self._hashed.add(register)
        self._check_consistent(register)
        return hash((Symbol, self.serial))

    def _check_consistent(self, register: int) -> None:
        if register in self._equal_to_a_number and register in self._hashed:
            raise Untraceable("a symbol equals a number by chance, but has another hash")

    def _operation(self, function: Function, left: Any, right: Any) -> tuple[Function, int, int]:
        self._operations_left -= 1
        if self._operations_left < 0:
            raise Untraceable("it takes too long")
        return function, self._register(left), self._register(right)

    def _values(self, number: Any) -> tuple[Any, ...]:
        return number.values if type(number) is Symbol else (number,) * self._examples

    def _number(self, values: tuple[Any, ...]) -> Any:
        if values.count(values[0]) == len(values):
            return values[0]
        if (key := (type(values[0]), values)) not in self._symbols:
            self._symbols[key] = Symbol(self, len(self._registers), values)
            self._registers.append(None)
        return self._symbols[key]

    def _register(self, number: Any) -> int:
        if type(number) is Symbol:
            assert number.tape is self
            return number.register
        if (key := (type(number), number if type(number) is int else repr(number))) not in self._constants:
            self._constants[key] = len(self._registers)
            self._registers.append(number)
        return self._constants[key]


def applied(function: Function, number: Any, constant: Any) -> Any:
    """`function(number, constant)`, a number. Of a symbol it is one step of the tape, whatever the function does."""
    if type(number) is not Symbol:
        return function(number, constant)
    result = number.tape.compute(function, number, constant)
    number.tape.decide(isinstance, result, int)
    return result


def larger(left: Any, right: Any) -> Any:
    """`max`, with no guard on which of the two it is."""
    symbol = left if type(left) is Symbol else right
    return symbol.tape.compute(max, left, right) if type(symbol) is Symbol else max(left, right)


def _arithmetic(function: Function, is_reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        return self.tape.compute(function, other, self) if is_reflected else self.tape.compute(function, self, other)

    return method


def _comparison(function: Function) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        return self.tape.decide(function, self, other) if isinstance(other, int | float) else NotImplemented

    return method


def _first(value: Any, _: None) -> Any:
    return value


class Symbol:
    """An int, or a float computed from ints, that differs between the tape's examples."""

    __slots__ = ("register", "tape", "values")

    def __init__(self, tape: Tape, register: int, values: tuple[Any, ...]) -> None:
        self.tape, self.register, self.values = tape, register, values

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer as it would for the number."""
        return type(self.values[0])

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return self.tape.hash_of(self.register)

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __int__(self) -> int:
        return int(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def __repr__(self) -> str:
        """Unique in the process, so text that is used as a key tells symbols apart. `IN_TEXT` finds it."""
        return f"<{_MARK} {self.tape.serial} {self.register}>"

    def __format__(self, spec: str) -> str:
        return format(self._pinned(), spec) if spec else repr(self)

    def _pinned(self) -> Any:
        return self.tape.decide(_first, self, None)
