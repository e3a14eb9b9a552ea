"""What only the OpenCL engine has: variants of each kernel, compilation, and 64-bit indices."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.wire.request import parse_request
from tests.engine.draws import normal
from tests.engine.model import check

from .workload import exercise, retuned_engine

pytestmark = pytest.mark.opencl

ROOT = Path(__file__).parents[4]
WORKLOAD = "tests.engine.backends.opencl.workload"
KIND_TESTS = sorted(
    path for path in ROOT.glob("tests/engine/primitives/test_*.py") if "\ndef exercise(" in path.read_text("utf-8")
)
KINDS = {path.stem.removeprefix("test_"): f"tests.engine.primitives.{path.stem}:exercise" for path in KIND_TESTS}
LONG = ("attention", "convolution", "recurrent")  # Oclgrind takes longest over these; the others cover their skeletons
EXERCISES = [
    pytest.param("general", [f"{WORKLOAD}:exercise_but_long_products"], id="general"),
    pytest.param("general", [f"{WORKLOAD}:exercise"], id="general-long products", marks=pytest.mark.exhaustive),
    pytest.param("tuned", [f"{WORKLOAD}:exercise"], id="tuned"),
    # In one process, since each of them imports PyTorch.
    pytest.param("tuned", [KINDS[kind] for kind in KINDS if kind not in LONG], id="tuned-kinds"),
    *(pytest.param("tuned", [KINDS[kind]], id=f"tuned-{kind}", marks=pytest.mark.exhaustive) for kind in LONG),
]


@pytest.mark.opencl_sample(1)
@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["tuned", "wide"])
def test_small_tensors_on_the_paths_of_large_ones(tuning):
    exercise(retuned_engine(tuning))


@pytest.mark.slow
def test_optimized_kernels(monkeypatch):
    """`make test` turns PoCL's optimizer off for the other tests."""
    monkeypatch.delenv("POCL_EXTRA_BUILD_FLAGS", raising=False)
    command = [sys.executable, "-m", WORKLOAD, "tuned", f"{WORKLOAD}:exercise_but_long_products"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "kernels ran" in ran.stdout, ran.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("oclgrind") and not os.environ.get("CI"), reason="needs Oclgrind")
@pytest.mark.parametrize(("tuning", "functions"), EXERCISES)
def test_kernels_stay_in_bounds_and_do_not_race(tuning, functions, tmp_path):
    log = tmp_path / "log"
    # Fully optimised code holds 128-bit integers, which Oclgrind cannot interpret.
    oclgrind = ["oclgrind", "--data-races", "--build-options", "-O1", "--log", log]
    command = [*oclgrind, sys.executable, "-m", WORKLOAD, tuning, *functions]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "kernels ran" in ran.stdout, ran.stderr
    assert log.read_text() == ""  # Oclgrind exits with 0 whatever it finds


def test_new_shapes_layouts_and_parameters_compile_nothing():
    engine = retuned_engine("general")

    def run_all(dims, layout, alpha):
        src = normal(dims, layout=layout)
        check(engine, {"kind": "eltwise", "algorithm": "elu", "alpha": alpha}, src=src)
        check(engine, {"kind": "softmax"}, src=src)
        check(engine, {"kind": "batch_normalization", "epsilon": alpha}, src=src)
        check(engine, {"kind": "matmul"}, src=normal(dims[:2]), weights=normal([dims[1], dims[-1]], seed=1))

    run_all([3, 5], "ab", 1.0)
    compiled = engine.device.kernel_cache.compilations
    assert compiled == 4
    run_all([8, 16, 4, 4], "nhwc", 0.5)
    run_all([7, 8, 33], "aBc4b", 0.25)
    run_all([2, 3, 2, 5, 70], "edcba", 2.0)
    assert engine.device.kernel_cache.compilations == compiled


def test_a_tensor_of_more_than_2_to_the_31_elements_is_right_to_its_end():
    engines = Engines()
    if not any(entry["device_type"] == "gpu" and entry["memory_bytes"] > 2**34 for entry in engines.describe()):
        pytest.skip("needs a GPU with more than 16 GiB")
    session = Session(engines.get("gpu"))
    rows, columns = (np.arange(size) % modulus for size, modulus in [(2**16 + 8, 101), (2**15, 127)])
    inputs = {"rows": rows[:, None].astype(np.uint8), "columns": columns[None].astype(np.uint8)}
    uploads = [session.upload(MemoryDesc(values.shape, "u8")) for values in inputs.values()]
    for upload, values in zip(uploads, inputs.values(), strict=True):
        upload.fill(values.reshape(-1))

    def sums(dims):
        return {"kind": "reduction", "algorithm": "sum", "dst": {"dims": dims, "dtype": "s64"}}

    ops = [
        ({"kind": "binary", "algorithm": "add"}, {"src": "rows", "src_1": "columns", "dst": "table"}),
        ({"kind": "reorder", "dst": {"format": "ba"}}, {"src": "table", "dst": "turned"}),
        (sums([len(rows), 1]), {"src": "turned", "dst": "by_row"}),
        (sums([1, len(columns)]), {"src": "turned", "dst": "by_column"}),
    ]
    request = {
        "inputs": [{"name": name} for name in inputs],
        "ops": [{"primitive": primitive, "args": args} for primitive, args in ops],
        "fetch": ["by_row", "by_column"],
    }
    by_row, by_column = (out.read().view(np.int64) for out in session.run(parse_request(request), uploads).outputs)
    session.close()
    np.testing.assert_array_equal(by_row, rows * len(columns) + columns.sum())
    np.testing.assert_array_equal(by_column, columns * len(rows) + rows.sum())
