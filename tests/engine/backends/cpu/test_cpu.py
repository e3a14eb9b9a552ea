"""The CPU engine's use of the machine."""

import os
import subprocess
import sys

import pytest

from tensorwire_engine.backends.cpu.threads import Threads
from tensorwire_engine.core.machine import usable_cores, usable_memory

from ...draws import dropout_inputs, normal
from ...harness import poisoned_engine, run


def cgroup(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "200000 100000"}, 2),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "10000 100000"}, 1),
        ({"cpu.max": "12800000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 50000}, 3),
    ],
)
def test_threads_follow_the_quota_of_the_container(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores(cgroup(tmp_path, files)) == cores


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"memory.max": "max"}, None),
        ({"memory.max": 2**28}, 2**28),
        ({"memory/memory.limit_in_bytes": 2**27}, 2**27),
        ({"memory/memory.limit_in_bytes": 2**63 - 4096}, None),
    ],
)
def test_memory_follows_the_limit_of_the_container(tmp_path, files, limit):
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert usable_memory(cgroup(tmp_path, files)) == (limit or installed)


def test_it_runs_on_a_host_without_sysconf_and_sched_yield():
    script = """
import ctypes, os, numpy, psutil
del os.sysconf, os.sched_getaffinity
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda system, name: find(system, name.replace("sched_yield", "no_such_function"))
from tests.engine.harness import poisoned_engine, run
relu = {"kind": "eltwise", "algorithm": "relu"}
print(run(poisoned_engine("cpu", 3), relu, src=numpy.ones(2**20, numpy.float32))["dst"].sum())
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) == 2**20


def test_a_tile_that_fails_fails_the_launch():
    def task(index):
        if index == 37:
            raise MemoryError

    with pytest.raises(MemoryError):
        Threads(4).run(task, 100)


IMAGES = [20, 6, 120, 120]


@pytest.mark.parametrize(
    ("descriptor", "dims"),
    [
        ({"kind": "batch_normalization", "prop": "forward_training"}, {"src": IMAGES}),
        ({"kind": "prelu", "prop": "backward"}, {"src": IMAGES, "weights": [1, 6, 1, 1], "diff_dst": IMAGES}),
        ({"kind": "reduction", "algorithm": "sum", "dst": {"dims": [1]}}, {"src": [10**6]}),
        ({"kind": "softmax", "dropout": True}, {"src": [2, 300_000]}),
        ({"kind": "matmul"}, {"src": [600, 2100], "weights": [2100, 530]}),
    ],
    ids=lambda value: value.get("kind", ""),
)
def test_no_bit_depends_on_the_number_of_threads(descriptor, dims):
    inputs = {name: normal(own, seed=seed) for seed, (name, own) in enumerate(dims.items())}
    inputs |= dropout_inputs(0.5, 7, 1) if "dropout" in descriptor else {}
    alone, together = (run(poisoned_engine("cpu", threads), descriptor, **inputs) for threads in (1, 5))
    assert all(alone[name].tobytes() == together[name].tobytes() for name in alone)
