"""Lists the OpenCL devices."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import pyopencl as cl

from .device import OpenClDevice
from .pocl_cache import own_pocl_cache
from .skeleton import GROUP

_Item = TypeVar("_Item")
_TYPES = {cl.device_type.GPU: "gpu", cl.device_type.ACCELERATOR: "accelerator", cl.device_type.CPU: "cpu"}


def find_devices(cuda_graphs: bool) -> list[tuple[dict[str, Any], Callable[[], OpenClDevice]]]:
    """Each usable device's description and a way to open it: discrete GPUs, then integrated ones, then the rest."""
    usable = [device for device in _all_devices() if not _why_unusable(device)]
    usable.sort(key=lambda device: (0, _is_integrated(device)) if _type_of(device) == "gpu" else (1, False))
    return [(_describe(device), partial(OpenClDevice, device, cuda_graphs)) for device in usable]


def unusable_devices() -> list[str]:
    """For each device that `find_devices` leaves out, a sentence that says why."""
    reasons = ((device, _why_unusable(device)) for device in _all_devices())
    return [f"{device.name.strip()} ({device.platform.name}) is not used: {why}." for device, why in reasons if why]


def _all_devices() -> list[cl.Device]:
    if os.environ.get("OCL_ICD_FILENAMES") == "":  # the loader in pyopencl's wheels would corrupt the heap
        del os.environ["OCL_ICD_FILENAMES"]
    # A driver that two ICD files name is listed twice. Intel's has a platform of one name for each family of GPUs.
    platforms = {}
    with own_pocl_cache():
        for platform in _listed(cl.get_platforms):
            devices = _listed(platform.get_devices)
            platforms[platform.name, platform.version, *(device.name for device in devices)] = devices
    return [device for devices in platforms.values() for device in devices]


def _why_unusable(device: cl.Device) -> str | None:
    if not (device.available and device.compiler_available):
        return "its driver reports that it, or its compiler, is not available"
    if re.match(r"OpenCL C 1\.[01]\b", device.opencl_c_version):  # as Mesa's Clover does
        return f"its driver compiles only {device.opencl_c_version.strip()}, and the kernels need 1.2"
    if device.max_work_group_size < GROUP:
        return f"its work-groups have at most {device.max_work_group_size} work-items, and the kernels need {GROUP}"
    return None


def _is_integrated(device: cl.Device) -> bool:
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # OpenCL 2.0 deprecated the query
        return False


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
