"""Turns sweeps into launches. Sweeps that differ only in their tensors' addresses share one compiled program."""

from __future__ import annotations

from collections.abc import Hashable
from ctypes import addressof, c_char

from ...compiler.device import Buffers, Launch, Queue
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.lru import LRU
from .product import find_product, product_program
from .program import Program
from .steps import span
from .threads import Threads

_PROGRAMS_KEPT = 512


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
        program, run_program = self._program(sweep, anonymous), self._threads.run_program
        places = []
        for name in program.buffers:
            (first, last), size = spans[name], tensors[name].dtype.itemsize
            places.append((tensors[name].buffer, first * size, (last + 1) * size))

        def run(_: Queue, buffers: Buffers) -> None:
            addresses = []
            for buffer, start, end in places:
                if len(memory := buffers[buffer]) < end or start < 0:  # the loops would go past it
                    raise IndexError(f"{buffer} has {len(memory)} bytes, and the sweep spans {start} to {end}")
                addresses.append(addressof(c_char.from_buffer(memory)) + start)
            run_program(program, addresses)

        return Launch(program.name, run)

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
