"""Compiled programs, by source. On disk they are kept by the driver or, where that keeps none, by pyopencl."""

from __future__ import annotations

import re
import threading
import warnings
from concurrent.futures import Future
from functools import cache
from importlib.resources import files
from typing import NamedTuple, cast

import numpy as np
import pyopencl as cl

from ...core.machine import usable_cores
from ...core.workers import Workers

_CAPACITY = 2048

# NVIDIA's compiler has a remark on every kernel, even under -w.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)


@cache
def kernel_file(name: str) -> str:
    return files(__package__).joinpath("kernels", f"{name}.cl").read_text()


def nvidia_generation(device: cl.Device) -> int:
    """90 for sm_90; 0 for any other maker's device."""
    if "cl_nv_device_attribute_query" not in device.extensions:
        return 0
    return int(device.compute_capability_major_nv * 10 + device.compute_capability_minor_nv)


class Source(NamedTuple):
    name: str
    text: str
    resident: int
    value_bytes: int
    """Of the last argument, if that is not a buffer."""


class Kernel(NamedTuple):
    compiled: cl.Kernel
    lock: threading.Lock
    """Setting its arguments and launching it are one step."""


class Programs:
    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._kernels: dict[Source, Future[Kernel]] = {}  # least recently used first
        self._compilers = Workers(usable_cores(), "compiler")
        (device,) = context.devices
        self._generation = nvidia_generation(device)
        self._options = ["-cl-std=CL1.2", "-w", f"-DNVIDIA_SM={self._generation}"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self.compilations = 0

    def kernel(self, source: Source) -> Future[Kernel]:
        """They compile side by side. One that failed is tried again, since the cause may have passed."""
        with self._lock:
            kernel = self._kernels.pop(source, None)
            if kernel is None or (kernel.done() and kernel.exception()):
                self.compilations += 1
                kernel = self._compilers.submit(self._compile, source)
            self._kernels[source] = kernel
            if len(self._kernels) > _CAPACITY:
                del self._kernels[next(iter(self._kernels))]
            return kernel

    def close(self) -> None:
        self._compilers.shutdown()

    def _compile(self, source: Source) -> Kernel:
        program = cl.Program(self._context, source.text)
        program.build(self._options)
        if source.resident and self._generation:
            (ptx,) = cast(list[bytes], program.get_info(cl.program_info.BINARIES))
            program = cl.Program(self._context, self._context.devices, [_reworked(ptx, source.resident)])
            program.build(self._options)
        kernel = cl.Kernel(program, source.name)
        if source.value_bytes:  # otherwise pyopencl finds the type by trial, at every launch
            kernel.set_arg_types([*[None] * (kernel.num_args - 1), np.dtype((np.void, source.value_bytes))])
        return Kernel(kernel, threading.Lock())


def _reworked(ptx: bytes, resident: int) -> bytes:
    """With what NVIDIA's OpenCL C cannot say: how many work-groups to leave registers for, and Hopper's own target."""
    ptx = re.sub(rb"^\.(reqntid|maxntid) .*", rb"\g<0>\n.minnctapersm %d" % resident, ptx, count=1, flags=re.MULTILINE)
    if b"//sm_90a " in ptx:
        ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(b"//sm_90a ", b"")
    return ptx
