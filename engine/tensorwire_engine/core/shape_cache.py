"""Memoizes a pure function across arguments that differ only in their sizes, as a model's programs do."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .lru import LRU
from .structures import Blueprint, flatten, with_sizes
from .symbolic import Tape

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_log = logging.getLogger("tensorwire")

_MOST_EXAMPLES = 8
_MOST_TRACES = 6


@dataclass
class _Family:
    """What is known of the arguments with one pattern."""

    misses: int = 0
    examples: deque[list[int]] = field(default_factory=lambda: deque(maxlen=_MOST_EXAMPLES))
    """The sizes of the latest misses, newest first."""
    traces: tuple[tuple[Tape, Blueprint], ...] = ()


class ShapeCache(Generic[Argument, Result]):
    """Calls a function with symbols for the sizes that have been seen to vary, and replays that trace for new sizes.

    A trace serves only sizes for which all its guards hold, so the result is always what the function would return.
    Results share their parts that depend on no size, and must not be changed. Thread-safe.
    """

    def __init__(self, capacity: int) -> None:
        """Keeps traces for `capacity` patterns."""
        self._families: LRU[Hashable, _Family] = LRU(capacity)

    def get(self, key: Hashable, function: Callable[[Argument], Result], argument: Argument) -> Result:
        """`function(argument)`. Equal keys must come with functions that do the same."""
        pattern, sizes = flatten(argument)
        family = self._families.get_or_make((key, pattern), _Family)
        result: Result
        for tape, blueprint in family.traces:
            if (registers := tape.run(sizes)) is not None:
                result = blueprint.build(registers)
                return result
        family.misses += 1
        family.examples.appendleft(sizes)
        if not _is_worth_a_trace(family.misses):
            return function(argument)
        try:
            tape = Tape([sizes, *family.examples.copy()])
            traced = function(with_sizes(argument, tape.inputs))
            registers = tape.run(sizes)
            assert registers is not None
            blueprint = Blueprint(traced, len(registers))
        except Exception:  # a fault of the argument's own is raised again below, with numbers in its message
            _log.debug("symbolic sizes failed", exc_info=True)
            return function(argument)
        family.traces = (*family.traces, (tape, blueprint))[-_MOST_TRACES:]
        result = blueprint.build(registers)
        return result


def _is_worth_a_trace(misses: int) -> bool:
    """Tracing is a few times slower than a call. It gets rarer, since some functions guard on every size."""
    return misses in (2, 3, 4, 6) or (misses >= 8 and misses.bit_count() == 1)
