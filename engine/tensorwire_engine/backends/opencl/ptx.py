"""Edits the PTX into which NVIDIA's OpenCL compiler turns a kernel."""

from __future__ import annotations

import re
from typing import cast

import pyopencl as cl


def nvidia_generation(device: cl.Device) -> int:
    """90 for sm_90. 0 unless the compiler is NVIDIA's: PoCL's CUDA device has the extension too, but takes no PTX."""
    if "NVIDIA" not in device.platform.name or "cl_nv_device_attribute_query" not in device.extensions:
        return 0
    return int(device.compute_capability_major_nv * 10 + device.compute_capability_minor_nv)


def binary_of(program: cl.Program) -> bytes:
    """From NVIDIA's compiler, this is PTX."""
    return cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0]


def completed(ptx: bytes, resident: int) -> bytes:
    """Adds what OpenCL C cannot express: the least number of resident work-groups, and Hopper's instructions."""
    if resident:
        directive = rb"\g<0>\n.minnctapersm %d" % resident
        ptx = re.sub(rb"^\.(reqntid|maxntid) .*", directive, ptx, count=1, flags=re.MULTILINE)
    return _for_hopper(ptx).replace(b"//sm_90a ", b"") if b"//sm_90a " in ptx else ptx


def for_cuda(ptx: bytes) -> bytes:
    """OpenCL passes a launch's offsets and its number of work-groups in registers that CUDA leaves unset.

    CUDA allows a static array of over 48 KiB of local memory only under the target sm_90a.
    """
    return _for_hopper(re.sub(rb"%envreg\d+", b"0", re.sub(rb"%envreg6\b", b"%nctaid.x", ptx)))


def _for_hopper(ptx: bytes) -> bytes:
    return re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx)
