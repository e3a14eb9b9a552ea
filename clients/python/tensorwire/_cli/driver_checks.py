"""Finds why OpenCL sees no GPU on Linux. Checks the kernel driver, the device files and the OpenCL driver."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Finding(NamedTuple):
    cause: str
    remedy: str


class Vendor(NamedTuple):
    name: str
    kernel_drivers: tuple[str, ...]
    device_files: tuple[str, ...]
    libraries: tuple[str, ...]
    """Substrings of the file names of its OpenCL drivers."""
    filters: tuple[str, ...]
    """The environment variables that can hide its GPUs."""
    devices_remedy: str
    library_remedy: str


_VENDORS = {
    "0x10de": Vendor(
        "NVIDIA",
        ("nvidia",),
        ("nvidiactl", "nvidia[0-9]*", "nvidia-uvm"),
        ("nvidia",),
        ("CUDA_VISIBLE_DEVICES",),
        "Give a container `--gpus all`, or a pod a limit of nvidia.com/gpu. On a host, run `nvidia-modprobe -u -c 0`.",
        "Install the OpenCL part of NVIDIA's driver (Debian: nvidia-opencl-icd). A container gets it from NVIDIA's "
        "Container Toolkit, with NVIDIA_DRIVER_CAPABILITIES=compute,utility. "
        "/etc/OpenCL/vendors/nvidia.icd must hold the line libnvidia-opencl.so.1.",
    ),
    "0x1002": Vendor(
        "AMD",
        ("amdgpu",),
        ("dri/renderD*", "kfd"),
        ("amdocl", "rusticl"),
        ("ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"),
        "Give a container `--device /dev/kfd --device /dev/dri`, or a pod a limit of amd.com/gpu.",
        "Install rocm-opencl-icd, or mesa-opencl-icd with RUSTICL_ENABLE=radeonsi.",
    ),
    "0x8086": Vendor(
        "Intel",
        ("i915", "xe"),
        ("dri/renderD*",),
        ("igdrcl",),
        ("ZE_AFFINITY_MASK",),
        "Give a container `--device /dev/dri`, or a pod a limit of gpu.intel.com/i915 or gpu.intel.com/xe.",
        "Install intel-opencl-icd.",
    ),
}
_GPU_CLASSES = ("0x03", "0x12")  # the PCI classes of display controllers and accelerators


def diagnose(root: Path = Path("/")) -> Iterator[Finding]:
    """The likely causes, on a machine where OpenCL shows no GPU. Yields at least one."""
    gpus = _gpus(root)
    if not gpus:
        yield Finding(
            "The PCI bus shows no GPU of NVIDIA's, AMD's or Intel's.",
            "A virtual machine needs one passed through to it. Without one, the cpu engine does everything.",
        )
    for vendor, kernel_drivers in gpus.items():
        found = [*_check_kernel_driver(vendor, kernel_drivers)] or [*_check_device_files(vendor, root)]
        found += [*_check_opencl_driver(vendor, root), *_check_environment(vendor)]
        yield from found or [
            Finding(
                f"{vendor.name}'s drivers and device files are in place, yet OpenCL lists no GPU.",
                "The OpenCL driver may be too old for the GPU, or not match the kernel's. Upgrade it, and reboot.",
            )
        ]


def unwritable_cache() -> Finding | None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return None
    return Finding(
        f"{cache} cannot be written, so kernels are compiled anew at each start, and some drivers show no device.",
        "Set HOME or XDG_CACHE_HOME to a writable directory.",
    )


def _gpus(root: Path) -> dict[Vendor, set[str]]:
    """Each vendor that has a GPU here, with the kernel drivers that are bound to its GPUs."""
    gpus: dict[Vendor, set[str]] = {}
    for device in sorted(root.glob("sys/bus/pci/devices/*")):
        vendor = _VENDORS.get((device / "vendor").read_text().strip())
        if vendor and (device / "class").read_text().startswith(_GPU_CLASSES):
            drivers = gpus.setdefault(vendor, set())
            if (device / "driver").is_symlink():
                drivers.add((device / "driver").readlink().name)
    if (root / "dev/nvidiactl").exists():  # sandboxes such as gVisor expose the GPU, but not the PCI bus
        gpus.setdefault(_VENDORS["0x10de"], {"nvidia"})
    return gpus


def _check_kernel_driver(vendor: Vendor, drivers: set[str]) -> Iterator[Finding]:
    if drivers.isdisjoint(vendor.kernel_drivers):
        holder = f"is held by the kernel's driver {', '.join(sorted(drivers))}" if drivers else "has no kernel driver"
        yield Finding(
            f"{vendor.name}'s GPU {holder}.",
            f"On the host, install the driver {' or '.join(vendor.kernel_drivers)}, and reboot.",
        )


def _check_device_files(vendor: Vendor, root: Path) -> Iterator[Finding]:
    files = {pattern: sorted((root / "dev").glob(pattern)) for pattern in vendor.device_files}
    if missing := [f"/dev/{pattern}" for pattern, found in files.items() if not found]:
        yield Finding(f"{vendor.name}'s GPU is there, but not {', '.join(missing)}.", vendor.devices_remedy)
    for found in filter(None, files.values()):
        if not any(os.access(file, os.R_OK | os.W_OK) for file in found):
            group = found[0].stat().st_gid
            yield Finding(
                f"This user may not open {found[0]}.",
                f"Join group {group}. Give a container `--group-add {group}`, or the chart `gpu.groups={{{group}}}`.",
            )


def _check_opencl_driver(vendor: Vendor, root: Path) -> Iterator[Finding]:
    chosen = os.environ.get("OCL_ICD_VENDORS")
    place = Path(chosen) if chosen else root / "etc/OpenCL/vendors"
    files = [place] if place.suffix == ".icd" else sorted(place.glob("*.icd"))
    named = {file: _library_in(file) for file in files}
    own = {file: name for file, name in named.items() if any(part in name.lower() for part in vendor.libraries)}
    if not own:
        yield Finding(
            f"No .icd file in {place} names an OpenCL driver for {vendor.name}'s GPU.",
            f"Unset OCL_ICD_VENDORS. {vendor.library_remedy}" if chosen else vendor.library_remedy,
        )
    for file, name in own.items():
        try:
            ctypes.CDLL(name)
        except OSError as error:
            yield Finding(f"{file} names a driver that does not load: {error}.", vendor.library_remedy)
        else:
            if "rusticl" in name.lower() and "RUSTICL_ENABLE" not in os.environ:
                yield Finding("Mesa's driver lists only the GPUs that it is told to.", "Set RUSTICL_ENABLE=radeonsi.")


def _library_in(icd_file: Path) -> str:
    return icd_file.read_text(errors="replace").strip() if os.access(icd_file, os.R_OK) else ""


def _check_environment(vendor: Vendor) -> Iterator[Finding]:
    for name in vendor.filters:
        if name in os.environ:
            yield Finding(f"{name}={os.environ[name]!r} hides the GPUs that it does not list.", f"Unset {name}.")
