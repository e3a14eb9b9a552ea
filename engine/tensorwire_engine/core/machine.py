"""The cores and memory that this process may use, which in a container is less than the machine has."""

from __future__ import annotations

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    match _numbers(cgroup, "cpu.max") or _numbers(cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
    return cores


def usable_memory(cgroup: Path = _CGROUP) -> int:
    installed: int = psutil.virtual_memory().total
    return min([installed, *_numbers(cgroup, "memory.max", "memory/memory.limit_in_bytes")])


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """The limits in these files, of cgroup version 2 or 1. "No limit" is written as `max` or -1."""
    words = (word for name in names if (cgroup / name).exists() for word in (cgroup / name).read_text().split())
    return [int(word) for word in words if word.isdigit()]
