"""Runs kernels through OpenCL itself."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyopencl as cl

from ...compiler.concurrency import Footprints
from ...compiler.device import Launch, Replay
from ...core.dtypes import Array
from ...core.errors import Unimplemented
from .binaries import build_options
from .driver import Driver, Source
from .ptx import binary_of, completed, nvidia_generation
from .queue import OpenClKernel, OpenClQueue
from .replay import KernelReplay, NativeLoop

_BYTE = np.dtype(np.uint8)


class OpenClDriver(Driver):
    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._mapping_queue = cl.CommandQueue(context)
        self._loop = NativeLoop()

    def allocate(self, size: int) -> cl.Buffer:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)

    def constant(self, data: bytes) -> cl.Buffer:
        return cl.Buffer(self._context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def pin(self, size: int) -> Array:
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        pinned: Array = cl.enqueue_map_buffer(self._mapping_queue, buffer, access, 0, (size,), _BYTE)[0]
        return pinned

    def queue(self, profiling: bool) -> OpenClQueue:
        return OpenClQueue(self._context, profiling)

    def load(self, program: cl.Program, source: Source) -> OpenClKernel:
        (device,) = self._context.devices
        is_nvidias = bool(nvidia_generation(device))
        if source.resident and is_nvidias:
            program = cl.Program(self._context, [device], [completed(binary_of(program), source.resident)])
            program.build(build_options(device))
        kernel = cl.Kernel(program, source.name)
        if not is_nvidias:  # NVIDIA's compiler fits each kernel to its work-group, or fails to build it
            _check_fits(kernel, device)
        if source.value_bytes:  # otherwise pyopencl finds the type by trial, at every launch
            kernel.set_arg_types([*[None] * (kernel.num_args - 1), np.dtype((np.void, source.value_bytes))])
        return OpenClKernel(kernel, threading.Lock(), program)

    def replay(self, launches: Sequence[Launch], footprints: Footprints) -> Replay:
        return KernelReplay(launches, self._loop)


def _check_fits(kernel: cl.Kernel, device: cl.Device) -> None:
    """A driver may build a kernel that needs too many registers or too much local memory, and fail only its launch."""
    info = cl.kernel_work_group_info
    group, *_ = cast(list[int], kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, device))
    for unit, needed, most in (
        ("work-items in a work-group", group, kernel.get_work_group_info(info.WORK_GROUP_SIZE, device)),
        ("bytes of local memory", kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device), device.local_mem_size),
    ):
        if needed > most:
            name = device.name.strip()
            raise Unimplemented(
                f"the kernel {kernel.function_name} needs {needed:,} {unit}, but {name} allows {most:,}"
            )
