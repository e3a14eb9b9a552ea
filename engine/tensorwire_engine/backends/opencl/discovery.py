"""Lists the OpenCL devices."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import pyopencl as cl

from .device import OpenClDevice
from .pocl_cache import own_pocl_cache

_Item = TypeVar("_Item")
_TYPES = {cl.device_type.GPU: "gpu", cl.device_type.ACCELERATOR: "accelerator", cl.device_type.CPU: "cpu"}


def find_devices() -> list[tuple[dict[str, Any], Callable[[], OpenClDevice]]]:
    """Each device's description and a way to open it, GPUs first."""
    if os.environ.get("OCL_ICD_FILENAMES") == "":  # the loader in pyopencl's wheels would corrupt the heap
        del os.environ["OCL_ICD_FILENAMES"]
    with own_pocl_cache():
        # A driver that two ICD files name is listed twice.
        platforms = {(platform.name, platform.version): platform for platform in _listed(cl.get_platforms)}
        devices = [device for platform in platforms.values() for device in _listed(platform.get_devices)]
    usable = [device for device in devices if device.available and device.compiler_available]
    usable.sort(key=lambda device: _type_of(device) != "gpu")
    return [(_describe(device), partial(OpenClDevice, device)) for device in usable]


def _listed(query: Callable[[], list[_Item]]) -> list[_Item]:
    try:
        return query()
    except cl.Error:  # how OpenCL says "none"
        return []


def _type_of(device: cl.Device) -> str:
    return next((name for flag, name in _TYPES.items() if device.type & flag), "accelerator")


def _describe(device: cl.Device) -> dict[str, Any]:
    return {
        "kind": "opencl",
        "device_type": _type_of(device),
        "name": device.name.strip(),
        "memory_bytes": device.global_mem_size,
        "compute_units": device.max_compute_units,
        "driver": f"{device.platform.name} {device.driver_version}",
    }
