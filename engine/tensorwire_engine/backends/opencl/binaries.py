"""Compiles OpenCL kernels, and caches them in memory by source.

NVIDIA's driver and PoCL keep compiled kernels on disk themselves. For other drivers, this module keeps the binaries.
"""

from __future__ import annotations

import hashlib
import re
import threading
import warnings
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import NamedTuple, cast

import numpy as np
import pyopencl as cl
from platformdirs import user_cache_path
from pyopencl.characterize import has_src_build_cache

from ...core.disk_cache import DiskCache
from ...core.errors import Unimplemented
from ...core.lru import LRU
from ...core.machine import usable_cores
from ...core.workers import Workers

FOLDER = user_cache_path("tensorwire") / "opencl"
_CAPACITY = 2048

# pyopencl's own disk caches have no size limit, and a damaged, locked or read-only one fails or stalls a build. This is
# what PYOPENCL_NO_CACHE sets, but that variable is read only when pyopencl is first imported.
cl._PYOPENCL_NO_CACHE = True

# NVIDIA's compiler has a remark on every kernel, even under -w.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)
# pyopencl generates Python for each kernel, and warns when two threads file the same source text for tracebacks.
warnings.filterwarnings("ignore", "Overwriting existing generated code in linecache")


@cache
def kernel_file(name: str) -> str:
    return files(__package__).joinpath("kernels", f"{name}.cl").read_text()


def nvidia_generation(device: cl.Device) -> int:
    """90 for sm_90. 0 unless the compiler is NVIDIA's: PoCL's CUDA device has the extension too, but takes no PTX."""
    if "NVIDIA" not in device.platform.name or "cl_nv_device_attribute_query" not in device.extensions:
        return 0
    return int(device.compute_capability_major_nv * 10 + device.compute_capability_minor_nv)


class Source(NamedTuple):
    name: str
    text: str
    resident: int
    value_bytes: int
    """The size of the last argument, if that is passed by value."""


class Kernel(NamedTuple):
    compiled: cl.Kernel
    lock: threading.Lock
    """Held from setting the arguments until the launch."""
    program: cl.Program
    """Intel's CPU runtime forgets a program that only its kernels refer to."""


class KernelCache:
    def __init__(self, context: cl.Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._kernels: LRU[Source, Future[Kernel]] = LRU(_CAPACITY)
        self._compilers = Workers(usable_cores(), "compiler")
        (device,) = context.devices
        self._generation = nvidia_generation(device)
        self._options = ["-cl-std=CL1.2", "-w", f"-DNVIDIA_SM={self._generation}"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        self._disk = None if has_src_build_cache(device) else DiskCache(FOLDER)
        self._driver = (device.platform.name, device.platform.version, device.name, device.driver_version)
        self.compilations = 0

    def kernel(self, source: Source) -> Future[Kernel]:
        """Kernels compile in parallel. One that failed is tried again, since the cause may have passed."""
        with self._lock:
            kernel = self._kernels.get(source)
            if kernel is None or (kernel.done() and kernel.exception()):
                self.compilations += 1
                kernel = self._kernels[source] = self._compilers.submit(self._compile, source)
            return kernel

    def close(self) -> None:
        self._compilers.shutdown()

    def _compile(self, source: Source) -> Kernel:
        program = self._built(source.text)
        if source.resident and self._generation:
            (ptx,) = cast(list[bytes], program.get_info(cl.program_info.BINARIES))
            program = cl.Program(self._context, self._context.devices, [_reworked(ptx, source.resident)])
            program.build(self._options)
        kernel = cl.Kernel(program, source.name)
        if not self._generation:  # NVIDIA's compiler fits each kernel to its work-group, or fails to build it
            _check_fits(kernel, *self._context.devices)
        if source.value_bytes:  # otherwise pyopencl finds the type by trial, at every launch
            kernel.set_arg_types([*[None] * (kernel.num_args - 1), np.dtype((np.void, source.value_bytes))])
        return Kernel(kernel, threading.Lock(), program)

    def _built(self, text: str) -> cl.Program:
        name = hashlib.sha256(repr((self._driver, self._options, text)).encode()).hexdigest()
        if self._disk and (binary := self._disk.read(name)):
            with suppress(cl.Error):  # if the driver refuses its own binary, the source is compiled again
                program = cl.Program(self._context, self._context.devices, [binary])
                program.build(self._options)
                return program
        program = self._from_source(text)
        if self._disk:
            self._disk.write(name, cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0])
        return program

    def _from_source(self, text: str, retries: int = 2) -> cl.Program:
        """PoCL can fail one of several processes that build a kernel at once, as each replaces the other's file."""
        program = cl.Program(self._context, text)
        try:
            program.build(self._options)
        except cl.RuntimeError:
            if not retries:
                raise
            return self._from_source(text, retries - 1)
        return program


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


def _reworked(ptx: bytes, resident: int) -> bytes:
    """Adds to the PTX what OpenCL C cannot express: the least number of resident work-groups, and the sm_90a target."""
    ptx = re.sub(rb"^\.(reqntid|maxntid) .*", rb"\g<0>\n.minnctapersm %d" % resident, ptx, count=1, flags=re.MULTILINE)
    if b"//sm_90a " in ptx:
        ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(b"//sm_90a ", b"")
    return ptx
