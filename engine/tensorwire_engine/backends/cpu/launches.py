"""Turns sweeps into launches. Sweeps that differ only in their tensors' addresses share one compiled kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from ctypes import addressof, c_char

from ...compiler.device import Buffers, Launch, Moves, Queue
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.lru import LRU
from .kernel import Kernel
from .product import find_product, product_kernel
from .steps import span
from .threads import Threads

_KERNELS_KEPT = 512


class KernelLaunch(Launch):
    __slots__ = ("_threads", "code", "kernel", "places")

    def __init__(self, kernel: Kernel, places: Sequence[tuple[str, int, int]], threads: Threads) -> None:
        """`places` has, for each of the kernel's tensors, its buffer and the bytes at which it starts and ends."""
        self.kernel = kernel.name
        self.code, self.places, self._threads = kernel, places, threads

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
        return KernelLaunch(self.code, tuple(places), self._threads)

    def run(self, queue: Queue, buffers: Buffers) -> None:
        addresses = []
        for buffer, start, end in self.places:
            if len(memory := buffers[buffer]) < end or start < 0:  # the loops would go past it
                raise IndexError(f"{buffer} has {len(memory)} bytes, and the sweep spans {start} to {end}")
            addresses.append(addressof(c_char.from_buffer(memory)) + start)
        self._threads.run_kernel(self.code, addresses)


class Launches:
    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._kernels: LRU[Hashable, Kernel] = LRU(_KERNELS_KEPT)

    def of(self, sweep: Sweep, in_place: bool = False) -> Launch:
        """`in_place` says that a result may be given the memory of a source."""
        tensors = {str(index): view for index, view in enumerate(sweep.views) if view.buffer}
        spans = {name: span(view) for name, view in tensors.items()}
        anonymous = {
            view: view._replace(buffer=name, offset=view.offset - spans[name][0]) for name, view in tensors.items()
        }
        kernel = self._kernel(sweep, anonymous, in_place)
        places = []
        for name in kernel.buffers:
            (first, last), size = spans[name], tensors[name].dtype.itemsize
            places.append((tensors[name].buffer, first * size, (last + 1) * size))
        return KernelLaunch(kernel, places, self._threads)

    def _kernel(self, sweep: Sweep, anonymous: dict[View, View], in_place: bool) -> Kernel:
        def compile() -> Kernel:
            renamed = sweep.with_views(lambda view: anonymous.get(view, view))
            product = find_product(renamed)
            return product_kernel(renamed, product, self._threads.count) if product else Kernel.of(renamed, in_place)

        return self._kernels.get_or_make((_key(sweep, anonymous), in_place), compile)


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
