"""What is particular to the reference engine. The conformance cases and test_every_kind.py check its numbers."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from tensorwire_engine.backends.numpy import sweeps
from tensorwire_engine.compiler.limits import Limits
from tensorwire_engine.compiler.scratch import SCRATCHPAD
from tensorwire_engine.core.errors import OutOfMemory
from tensorwire_engine.engines import Engines
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.pool import Account
from tests.engine.draws import Draw, dropout_inputs
from tests.engine.every_kind import compare_engines
from tests.engine.harness import memory, poisoned_engine, run
from tests.engine.programs.random_programs import RandomProgram
from tests.engine.programs.workbench import Workbench

HOSTS = ("numpy", "cpu")


def test_it_is_listed_but_never_chosen():
    engines = Engines()
    assert engines.describe()[-1]["id"] == "numpy"
    assert engines.get("auto").id != "numpy"


def test_it_shares_the_hosts_memory_limit_with_cpu():
    engines = Engines(Limits(memory_limit=2**20))
    held = engines.get("cpu").pool.take(2**20, Account())
    with pytest.raises(OutOfMemory):
        engines.get("numpy").pool.take(512, Account())
    del held
    assert engines.get("numpy").pool.take(512, Account()).size == 512


def test_it_needs_no_compiler():
    script = """
import sys
sys.modules["llvmlite"] = sys.modules["pyopencl"] = None
from tests.engine.harness import run
print(run("numpy", {"kind": "cumsum"}, src=[1, 2])["dst"], run("numpy", {"kind": "softmax", "axis": 0}, src=[3])["dst"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1. 3.] [1.]\n"


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_tiles_give_the_same_results(kind, monkeypatch):
    monkeypatch.setattr(sweeps, "TILE_ELEMENTS", 12)
    compare_engines(Draw(f"{kind} 0"), kind, poisoned_engine("numpy", purpose="tiny tiles"), "cpu")


@pytest.mark.parametrize("offset", [0, -5])
def test_it_draws_the_same_dropout_mask(offset):
    inputs = {"src": np.ones((7, 9), np.float32), **dropout_inputs(0.3, -(2**40) - 7, offset)}
    got, wanted = (run(own, {"kind": "eltwise", "algorithm": "linear", "dropout": True}, **inputs) for own in HOSTS)
    np.testing.assert_array_equal(got["dropout_mask"], wanted["dropout_mask"])


@pytest.mark.parametrize("seed", range(20))
def test_a_fused_program_equals_its_ops_on_the_reference(seed):
    drawn = RandomProgram(seed, length=14)
    one_by_one = Workbench("numpy", **drawn.inputs).request(drawn.ops, drawn.outputs)
    for engine in HOSTS:
        fused = Workbench(engine, **drawn.inputs).run(drawn.descriptor())
        for name, wanted in one_by_one.items():
            np.testing.assert_allclose(fused[name], wanted, rtol=0, atol=5e-6 * max(np.abs(wanted).max(), 1))


@pytest.mark.parametrize(
    "descriptor",
    [
        {"kind": "softmax", "src": memory([1, 2**22])},
        {"kind": "layer_normalization", "src": memory([2**11, 2**11], "bf16", "ba")},
        {"kind": "matmul", "src": memory([2, 2**21]), "weights": memory([2**21, 2])},
        {"kind": "convolution", "src": memory([1, 4, 512, 512]), "weights": memory([4, 4, 3, 3]), "padding_l": 1},
    ],
    ids=lambda descriptor: descriptor["kind"],
)
def test_what_the_ledger_does_not_book_is_bounded(descriptor):
    engine, operation = poisoned_engine("numpy"), resolve_json(descriptor)
    primitive = engine.primitive(operation)
    sizes = {name: desc.size_bytes for name, (desc, _) in operation.arguments.items()}
    buffers = {
        name: np.zeros(size, np.uint8) for name, size in (sizes | {SCRATCHPAD: primitive.scratchpad_bytes}).items()
    }
    tracemalloc.start()
    try:
        with engine.device.queue() as queue:
            primitive.execute(queue, buffers)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sweeps.WORKING_BYTES
