"""Encodes the routines of one launch as the words that `loops.tasks` runs."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from ...compiler.sweep import Sweep
from .routine import Routine, routine_of
from .tiling import tiling

_ELEMENTS_FOR_A_THREAD = 2**15  # less work than this is faster than waking a thread
_NODES_OF_A_SIMPLE_SWEEP = 8


class Program:
    """One launch's code. Each tile of `last` is a task, which first runs the `first` routines at each step along k."""

    def __init__(
        self,
        buffers: list[str],
        elements: int,
        last: Routine,
        first: Sequence[Routine] = (),
        parts: int = 1,
        local_bytes: int = 0,
    ) -> None:
        """`elements` estimates the work, as the number of elements in a simple sweep that takes as long."""
        routines = [last, *first]
        self.name = "product" if first else "tiles"
        self.buffers = buffers
        self.is_brief = elements < _ELEMENTS_FOR_A_THREAD
        self.threads = min(last.tiles, max(elements // _ELEMENTS_FOR_A_THREAD, 1))
        self.memory_bytes = local_bytes + max(routine.frame_bytes for routine in routines)
        self._routines = [routine.words for routine in routines]
        last_address, *addresses = map(address_of, self._routines)
        steps = first[0].tiles * parts // last.tiles if first else 0
        head = [last.tiles, parts, steps, -(-steps // parts), local_bytes]
        self._words = array("q", [*head, last_address, len(first), *addresses])
        self.address = address_of(self._words)

    @classmethod
    def of(cls, sweep: Sweep) -> Program:
        buffers: list[str] = []
        elements = sweep.rows * sweep.row_length * -(-len(sweep.nodes) // _NODES_OF_A_SIMPLE_SWEEP)
        return cls(buffers, elements, routine_of(sweep, tiling(sweep).shape, buffers))


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]
