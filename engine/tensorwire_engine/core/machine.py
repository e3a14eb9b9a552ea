"""The cores and memory that this process may use. A container, systemd or Slurm may allow less than the machine has."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory(root: Path = _ROOT) -> int:
    installed: int = psutil.virtual_memory().total
    limits = (_numbers(group, "memory.max", "memory.limit_in_bytes") for group in _cgroups(root, "memory"))
    return min([installed, *(limit for own in limits for limit in own)])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's own cgroup and of its ancestors, whose limits all apply, in version 2 or 1.

    Some may not exist: a container can have its own group mounted as the top one.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, group = root / "sys/fs/cgroup" / (controllers and controller), PurePosixPath(path.lstrip("/"))
            yield from (top / own for own in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these files. "No limit" is written as `max` or -1."""
    return [int(word) for name in names for word in _text(group / name).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
