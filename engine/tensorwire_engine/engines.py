"""Discovers the machine's devices, and creates each one's engine on first use."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .backends import numpy
from .compiler.device import Device
from .compiler.limits import Limits
from .core.errors import EngineNotFound, brief
from .lowering import IMPLEMENTATIONS
from .lowering.host import for_host
from .runtime.engine import Engine

HOW_TO_GET_OPENCL = (
    "Install your GPU's OpenCL driver: it comes with NVIDIA's driver (in a container, /etc/OpenCL/vendors/nvidia.icd "
    "must hold the line libnvidia-opencl.so.1), and is rocm-opencl-icd for AMD (or mesa-opencl-icd, with "
    "RUSTICL_ENABLE=radeonsi) and intel-opencl-icd for Intel. pocl-opencl-icd runs OpenCL on the CPU. Drivers also "
    "need a writable home or XDG_CACHE_HOME."
)


def unusable_devices() -> list[str]:
    """For each OpenCL device that is no engine, a sentence that says why."""
    from .backends import opencl

    return opencl.unusable_devices()


class _Found(NamedTuple):
    info: dict[str, Any]
    open: Callable[[], Device]


class Engines:
    """The machine's engines. No device is touched until it is needed. `describe` and `get` may block; `opened` does
    not.
    """

    def __init__(self, limits: Limits | None = None, cpu_threads: int | None = None, cuda_graphs: bool = True) -> None:
        self.limits = limits or Limits()
        self._cpu_threads, self._cuda_graphs = cpu_threads, cuda_graphs
        self._opencl: dict[str, _Found] | None = None
        self._lock = threading.RLock()
        self._by_name: dict[str, Engine] = {}

    def describe(self) -> list[dict[str, Any]]:
        """Each engine's `id`, `kind` (cpu, opencl or numpy), `device_type` (cpu, gpu or accelerator), `name` and
        more.
        """
        return [{"id": id, **self._find(id).info} for id in self._ids()]

    def opened(self) -> dict[str, Engine]:
        """The engines in use, under their ids and under every other name by which they were asked for."""
        return dict(self._by_name)

    def get(self, name: str = "auto") -> Engine:
        with self._lock:
            id = self._id_of(name)
            if id not in self._by_name:
                device = self._find(id).open()
                implementations = for_host(IMPLEMENTATIONS) if id == "cpu" else IMPLEMENTATIONS
                host_pools = (own.pool for own in self._by_name.values() if own.device.is_host and device.is_host)
                self._by_name[id] = Engine(id, device, implementations, self.limits, next(host_pools, None))
            self._by_name[name] = self._by_name[id]
            return self._by_name[id]

    def tune(self, name: str) -> Iterator[str]:
        """Measures an OpenCL device for the servers that start afterwards, and yields the lines of a report."""
        from .backends import opencl

        return opencl.tune(self.get(name).device)

    def _id_of(self, name: str) -> str:
        if name in ("cpu", "numpy"):
            return name
        devices = self._find_opencl()
        gpu = next((id for id, found in devices.items() if found.info["device_type"] == "gpu"), None)
        id = {"auto": gpu or "cpu", "gpu": gpu, "opencl": "opencl:0"}.get(name, name)
        if id is not None and (id == "cpu" or id in devices):
            return id
        known = ", ".join(self._ids())
        if name == "gpu":
            raise EngineNotFound(f"OpenCL shows no GPU here; the engines are {known}. {HOW_TO_GET_OPENCL}")
        hint = f" {HOW_TO_GET_OPENCL}" if name.startswith("opencl") and not devices else ""
        raise EngineNotFound(f"there is no engine {brief(name)}; the engines are {known}.{hint}")

    def _ids(self) -> list[str]:
        return ["cpu", *self._find_opencl(), "numpy"]

    def _find(self, id: str) -> _Found:
        if id == "numpy":
            return _Found(numpy.describe(), numpy.NumpyDevice)
        if id == "cpu":
            from .backends import cpu  # loads LLVM, which the other engines do not need

            return _Found(cpu.describe(self._cpu_threads), lambda: cpu.CpuDevice(self._cpu_threads))
        return self._find_opencl()[id]

    def _find_opencl(self) -> dict[str, _Found]:
        with self._lock:
            if self._opencl is None:
                from .backends import opencl  # loads the drivers, which must not happen before a fork

                devices = opencl.find_devices(self._cuda_graphs)
                self._opencl = {f"opencl:{index}": _Found(*found) for index, found in enumerate(devices)}
            return self._opencl
