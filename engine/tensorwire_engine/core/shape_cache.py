"""Memoizes a pure function across arguments that differ only in their sizes, as a model's programs do."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

from .lru import LRU
from .structures import Blueprint, flatten, with_sizes
from .symbolic import Tape

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_log = logging.getLogger("tensorwire")

_MOST_EXAMPLES = 8
_FEWEST_OPERATIONS, _OPERATIONS_AN_OBJECT = 2**18, 64  # on symbols, that a trace may take
_MOST_TRACES = 16
_MOST_FAMILIES = 64
_MOST_OBJECTS = 2**20  # in all of them: about 200 MB. One trace of BERT-base's training step has 25,000


@dataclass
class _Family:
    """What is known of the arguments with one pattern."""

    length: int
    """Of one such argument, in objects."""
    hits: int = 0
    misses: int = 0
    examples: deque[list[int]] = field(default_factory=lambda: deque(maxlen=_MOST_EXAMPLES))
    """The sizes of the latest misses, newest first."""
    traces: tuple[tuple[Tape, Blueprint], ...] = ()

    @property
    def objects(self) -> int:
        return self.length + sum(len(tape) + len(blueprint) for tape, blueprint in self.traces)

    @property
    def is_worth_a_trace(self) -> bool:
        """Tracing is slower than a call. Unless traces get reused it gets rarer: some functions guard on every size."""
        misses = self.misses
        return misses in (2, 3, 4, 6) or (misses >= 8 and misses.bit_count() == 1) or 2 * self.hits >= misses > 1


class ShapeCache(Generic[Argument, Result]):
    """Calls a function with symbols for the sizes that have been seen to vary, and replays that trace for new sizes.

    A trace serves only sizes for which all its guards hold, so the result is always what the function would return.
    Results share their parts that depend on no size, and must not be changed. Thread-safe.
    """

    def __init__(self) -> None:
        self._families: LRU[Hashable, _Family] = LRU(_MOST_FAMILIES)

    def get(self, key: Hashable, function: Callable[[Argument], Result], argument: Argument) -> Result:
        """`function(argument)`. Equal keys must come with functions that do the same."""
        pattern, sizes, length = flatten(argument)
        family = self._families.get_or_make((key, pattern), lambda: _Family(length))
        for tape, blueprint in family.traces:
            if (registers := tape.run(sizes)) is not None:
                family.hits += 1
                return cast(Result, blueprint.build(registers))
        family.misses += 1
        family.examples.appendleft(sizes)
        try:
            if family.is_worth_a_trace and (traced := _traced(function, argument, sizes, family)):
                tape, blueprint, registers = traced
                family.traces = (*family.traces, (tape, blueprint))[-_MOST_TRACES:]
                return cast(Result, blueprint.build(registers))
            return function(argument)
        finally:
            while sum(own.objects for _, own in self._families.items()) > _MOST_OBJECTS:
                self._families.shrink_to(len(self._families) - 1)


def _traced(
    function: Callable[[Argument], object], argument: Argument, sizes: list[int], family: _Family
) -> tuple[Tape, Blueprint, list[object]] | None:
    """None if the function raises. The caller then runs it on numbers, which shows whether the argument is at fault."""
    tape = Tape([sizes, *family.examples.copy()], _FEWEST_OPERATIONS + _OPERATIONS_AN_OBJECT * family.length)
    try:
        result = function(with_sizes(argument, tape.inputs))
        registers = tape.run(sizes)
        assert registers is not None
        return tape, Blueprint(result, len(registers)), registers
    except Exception:
        _log.debug("a function failed on symbolic sizes", exc_info=True)
        return None
