"""Compiles OpenCL kernels, and caches them in memory by source.

NVIDIA's driver and PoCL keep compiled kernels on disk themselves. For other drivers, this module keeps the binaries.
"""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from importlib.resources import files

import pyopencl as cl
from platformdirs import user_cache_path
from pyopencl.characterize import has_src_build_cache

from ...core.disk_cache import DiskCache
from ...core.lru import LRU
from ...core.machine import usable_cores
from ...core.workers import Workers
from .driver import Kernel, Source
from .ptx import binary_of, nvidia_generation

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


def build_options(device: cl.Device) -> list[str]:
    rounds_correctly = bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
    rounding = ["-cl-fp32-correctly-rounded-divide-sqrt"] * rounds_correctly
    return ["-cl-std=CL1.2", "-w", f"-DNVIDIA_SM={nvidia_generation(device)}", *rounding]


class KernelCache:
    def __init__(self, context: cl.Context, load: Callable[[cl.Program, Source], Kernel]) -> None:
        self._context, self._load = context, load
        self._lock = threading.Lock()
        self._kernels: LRU[Source, Future[Kernel]] = LRU(_CAPACITY)
        self._compilers = Workers(usable_cores(), "compiler")
        (device,) = context.devices
        self._options = build_options(device)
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
        return self._load(self._built(source.text), source)

    def _built(self, text: str) -> cl.Program:
        name = hashlib.sha256(repr((self._driver, self._options, text)).encode()).hexdigest()
        if self._disk and (binary := self._disk.read(name)):
            with suppress(cl.Error):  # if the driver refuses its own binary, the source is compiled again
                program = cl.Program(self._context, self._context.devices, [binary])
                program.build(self._options)
                return program
        program = self._from_source(text)
        if self._disk:
            self._disk.write(name, binary_of(program))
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
