import os

import psutil
import pytest

from tensorwire_engine.core.machine import usable_cores, usable_memory

SERVICE = "0::/system.slice/tw:1.service"
SLURM = "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/other\n0::/"


def machine(root, membership, files):
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{own}": files[own] for own in files}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "12800000 100000"}, 64),
        (SERVICE, {"system.slice/tw:1.service/cpu.max": "300000 100000", "system.slice/cpu.max": "800000 100000"}, 3),
        (SERVICE, {"system.slice/other.service/cpu.max": "100000 100000"}, 64),
        (SLURM, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        (SLURM, {"cpu/slurm/job_7/cpu.cfs_quota_us": 150000, "cpu/slurm/job_7/cpu.cfs_period_us": 50000}, 3),
    ],
)
def test_cores_follow_the_smallest_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores(machine(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": 2**28}, 2**28),
        (SERVICE, {"system.slice/tw:1.service/memory.max": 2**29, "system.slice/memory.max": 2**28}, 2**28),
        (SLURM, {"memory/slurm/job_7/memory.limit_in_bytes": 2**27}, 2**27),
        (SLURM, {"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
        ("4:memory:/docker/0a1b", {"memory/memory.limit_in_bytes": 2**27}, 2**27),
    ],
)
def test_memory_follows_the_smallest_limit(tmp_path, membership, files, limit):
    assert usable_memory(machine(tmp_path, membership, files)) == (limit or psutil.virtual_memory().total)


def test_a_system_without_cgroups(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (os.cpu_count(), psutil.virtual_memory().total)
