"""One launch of a kernel. A small model waits for the host, so this does as little as it can at each run."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import pyopencl as cl
from pyopencl import enqueue_nd_range_kernel

from ...compiler.device import Buffers
from .binaries import Programs, Source, kernel_file
from .skeleton import Recipe
from .tensor_maps import TensorMaps


class KernelLaunch:
    def __init__(self, recipe: Recipe, context: cl.Context, programs: Programs, maps: TensorMaps) -> None:
        value_bytes = recipe.table.nbytes * recipe.is_table_by_value
        text = recipe.prelude + kernel_file(recipe.skeleton)
        self._compiling = programs.kernel(Source(recipe.skeleton, text, recipe.resident, value_bytes))
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        table = recipe.table.tobytes() if value_bytes else cl.Buffer(context, flags, hostbuf=recipe.table)
        tensor_maps = recipe.tensor_maps
        self._make_constants = lambda: (*map(maps.buffer, tensor_maps), table)
        first, *others = recipe.buffers
        self._pick = itemgetter(first, *others) if others else lambda buffers: (buffers[first],)
        self._work_items, self._group = (recipe.groups * recipe.group,), (recipe.group,)

    def wait_until_compiled(self) -> None:
        """A failure carries the build log."""
        self._kernel, self._lock = self._compiling.result()
        self._set_args, self._constants = self._kernel.set_args, self._make_constants()

    def run(self, queue: Any, buffers: Buffers) -> None:
        with self._lock:
            self._set_args(*self._pick(buffers), *self._constants)
            queue.record(enqueue_nd_range_kernel(queue.commands, self._kernel, self._work_items, self._group))
