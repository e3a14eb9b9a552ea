"""Turns sweeps into launches. Sweeps that differ only in their tensors' addresses share one compiled program."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from ctypes import addressof, c_char

from ...compiler.device import Buffers, Launch, Moves, Queue
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.lru import LRU
from .product import find_product, product_program
from .program import Program
from .steps import span
from .threads import Threads

_PROGRAMS_KEPT = 512


class ProgramLaunch(Launch):
    __slots__ = ("_threads", "kernel", "places", "program")

    def __init__(self, program: Program, places: Sequence[tuple[str, int, int]], threads: Threads) -> None:
        """`places` has, for each of the program's tensors, its buffer and the bytes at which it starts and ends."""
        self.kernel = program.name
        self.program, self.places, self._threads = program, places, threads

    @property
    def buffers(self) -> list[str]:
        return [buffer for buffer, _, _ in self.places]

    @property
    def starts_outside(self) -> bool:
        return any(start < 0 for _, start, _ in self.places)

    def relocated(self, moves: Moves) -> Launch:
        places = []
        for name, start, end in self.places:
            buffer, offset = moves[name]
            places.append((buffer, start + offset, end + offset))
        return ProgramLaunch(self.program, tuple(places), self._threads)

    def run(self, queue: Queue, buffers: Buffers) -> None:
        addresses = []
        for buffer, start, end in self.places:
            if len(memory := buffers[buffer]) < end or start < 0:  # the loops would go past it
                raise IndexError(f"{buffer} has {len(memory)} bytes, and the sweep spans {start} to {end}")
            addresses.append(addressof(c_char.from_buffer(memory)) + start)
        self._threads.run_program(self.program, addresses)


class Launches:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._programs: LRU[Hashable, Program] = LRU(_PROGRAMS_KEPT)

    def of(self, sweep: Sweep) -> Launch:
        tensors = {str(index): view for index, view in enumerate(sweep.views) if view.buffer}
        spans = {name: span(view) for name, view in tensors.items()}
        anonymous = {
            view: view._replace(buffer=name, offset=view.offset - spans[name][0]) for name, view in tensors.items()
        }
        program = self._program(sweep, anonymous)
        places = []
        for name in program.buffers:
            (first, last), size = spans[name], tensors[name].dtype.itemsize
            places.append((tensors[name].buffer, first * size, (last + 1) * size))
        return ProgramLaunch(program, places, self._threads)

    def _program(self, sweep: Sweep, anonymous: dict[View, View]) -> Program:
        def compile() -> Program:
            renamed = sweep.with_views(lambda view: anonymous.get(view, view))
            product = find_product(renamed)
            return product_program(renamed, product, self._threads.count) if product else Program.of(renamed)

        return self._programs.get_or_make(_key(sweep, anonymous), compile)


def _key(sweep: Sweep, anonymous: dict[View, View]) -> Hashable:
    """The key holds numbers as text, so that −0 differs from 0 and NaN equals itself."""
    numbers = {node: number for number, node in enumerate(sweep.nodes)}
    formulas = tuple(
        (
            node.op,
            node.type,
            anonymous.get(view, view) if (view := node.view) else repr(node.data),
            *map(numbers.get, node.args),
        )
        for node in sweep.nodes
    )
    stores = tuple((anonymous[view], numbers[value]) for view, value in sweep.stores)
    return sweep.dims, sweep.reduced, sweep.parts, formulas, stores
