"""Binds programs to tensors. Sweeps that differ only in where their tensors lie, as a model's layers do, share one."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from ctypes import addressof, c_char

from ...compiler.device import Buffers, Launch, Queue
from ...compiler.sweep import Sweep
from ...compiler.view import View
from .product import find_product, product_program
from .program import Program
from .steps import span
from .threads import Threads

_PROGRAMS_KEPT = 512


class Launches:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._lock = threading.Lock()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()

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
        key = _key(sweep, anonymous)
        with self._lock:
            program = self._programs.pop(key, None)
        if not program:
            sweep = sweep.with_views(lambda view: anonymous.get(view, view))
            product = find_product(sweep)
            program = product_program(sweep, product, self._threads.count) if product else Program.of(sweep)
        with self._lock:
            self._programs[key] = program
            if len(self._programs) > _PROGRAMS_KEPT:
                self._programs.popitem(last=False)
        return program


def _key(sweep: Sweep, anonymous: dict[View, View]) -> Hashable:
    """Numbers are in it as text, where −0 is not 0 and NaN is itself."""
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
