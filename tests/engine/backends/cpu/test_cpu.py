"""The CPU engine's use of the machine."""

import subprocess
import sys

import pytest

from tensorwire_engine.backends.cpu.threads import Threads

from ...draws import dropout_inputs, normal
from ...harness import poisoned_engine, run


def test_the_embedded_server_runs_on_a_host_without_sysconf_and_sched_yield():
    script = """
import ctypes, os, numpy, psutil
del os.sysconf, os.sched_getaffinity
find = ctypes.CDLL.__getitem__
ctypes.CDLL.__getitem__ = lambda system, name: find(system, name.replace("sched_yield", "no_such_function"))
os.environ["TENSORWIRE_CPU_THREADS"] = "3"
import tensorwire as tw
with tw.connect(engine="cpu") as session:
    print(tw.ops.relu(session.upload(numpy.ones(2**20, numpy.float32))).numpy().sum())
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
