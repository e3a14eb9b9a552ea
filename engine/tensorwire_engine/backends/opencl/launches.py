"""One launch of a kernel. `replay.py` runs many at once; `run` serves profiles, which need each launch's event."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import pyopencl as cl
from pyopencl import enqueue_nd_range_kernel

from ...compiler.device import Buffers, Launch, Moves
from ...core.errors import Unimplemented
from .binaries import Kernel, KernelCache, Source, kernel_file
from .skeleton import Offset, Recipe
from .tensor_maps import TensorMap, TensorMaps

_TABLE_FLAGS = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR


@dataclass(frozen=True, slots=True)
class _Shared:
    """What a launch has in common with its relocated copies."""

    context: cl.Context
    compiling: Future[Kernel]
    explain: Callable[[Exception], Exception]
    """Gives the exception to raise for a failed compilation."""
    maps: TensorMaps
    tensor_maps: tuple[TensorMap, ...]
    work_items: tuple[int]
    group: tuple[int]
    is_table_by_value: bool


class KernelLaunch(Launch):
    __slots__ = ("_buffers", "_constants", "_kernel", "_offsets", "_shared", "_table", "kernel")

    def __init__(
        self, kernel: str, shared: _Shared, table: bytes, buffers: Sequence[str], offsets: Sequence[Offset] = ()
    ) -> None:
        """Only a launch with `offsets` can be relocated."""
        self.kernel = kernel
        self._shared, self._table, self._buffers, self._offsets = shared, table, tuple(buffers), offsets

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        context: cl.Context,
        kernel_cache: KernelCache,
        maps: TensorMaps,
        explain: Callable[[Exception], Exception],
    ) -> KernelLaunch:
        """Starts to compile the recipe's kernel."""
        table, by_value = recipe.table, recipe.is_table_by_value
        text = recipe.prelude + kernel_file(recipe.skeleton)
        compiling = kernel_cache.kernel(Source(recipe.skeleton, text, recipe.resident, table.nbytes * by_value))
        sizes = (recipe.groups * recipe.group,), (recipe.group,)
        shared = _Shared(context, compiling, explain, maps, recipe.tensor_maps, *sizes, by_value)
        return cls(recipe.kernel, shared, table.tobytes(), recipe.buffers, recipe.offsets)

    @property
    def buffers(self) -> Sequence[str]:
        return self._buffers

    def command(self) -> tuple[Kernel, int, int, Sequence[Any], bytes]:
        """Once compiled: the kernel, work-items and group size, the constant buffers, and any table passed by value."""
        shared = self._shared
        constants, table = (self._constants[:-1], self._table) if shared.is_table_by_value else (self._constants, b"")
        return self._kernel, *shared.work_items, *shared.group, constants, table

    def relocated(self, moves: Moves) -> Launch:
        assert self._offsets
        words = array("q", self._table)
        for word, buffer, itemsize in self._offsets:
            words[word] += moves[buffer].offset // itemsize
        return KernelLaunch(self.kernel, self._shared, words.tobytes(), [moves[own].buffer for own in self._buffers])

    def wait_until_compiled(self) -> None:
        """A failure carries the build log."""
        shared = self._shared
        try:
            self._kernel = shared.compiling.result()
            maps = tuple(map(shared.maps.buffer, shared.tensor_maps))
        except (cl.RuntimeError, cl.LogicError, Unimplemented) as error:  # the second is how NVIDIA's assembler refuses
            raise shared.explain(error) from None
        if shared.is_table_by_value:
            self._constants: tuple[Any, ...] = (*maps, self._table)
        else:
            self._constants = (*maps, cl.Buffer(shared.context, _TABLE_FLAGS, hostbuf=self._table))

    def run(self, queue: Any, buffers: Buffers) -> None:
        (kernel, lock, _), shared = self._kernel, self._shared
        with lock:
            kernel.set_args(*map(buffers.__getitem__, self._buffers), *self._constants)
            queue.record(enqueue_nd_range_kernel(queue.commands, kernel, shared.work_items, shared.group))
