"""Compiled loop nests. Other tests' tensors are mostly so small that the interpreter runs them."""

import os

import numpy as np
import pytest

from tensorwire_engine.backends.cpu import accesses, kernel
from tensorwire_engine.backends.cpu.loops import library
from tensorwire_engine.backends.cpu.loops.library import host
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json

from ...draws import Draw, normal
from ...every_kind import assert_agree, compare_engines, inputs_for
from ...harness import Laid, memory, poisoned_engine, run
from ...model import check
from ...programs.workbench import Workbench, op

exhaustive = pytest.mark.exhaustive
WINDOW = {"strides": 2, "padding_l": 1}
FEATURES = {
    "4 lanes": "",
    "8 lanes": host().features.replace("+avx512", "-avx512"),
    "16 lanes": f"{host().features},+avx512f,+avx512bw,-avx512f",
}


def agrees_with_numpy(engine, descriptor):
    inputs = inputs_for(Draw(0), descriptor, {})
    assert_agree(run("numpy", descriptor, **inputs), run(engine, descriptor, **inputs), descriptor)


def loop_shapes(dtype):
    """Each has loops of another form, and sizes that no vector divides."""
    for layout in ("nchw", "nhwc"):
        images = memory([3, 43, 21, 37], dtype, layout)
        norm = {"kind": "batch_normalization", "src": images, "use_scale": True, "fuse_norm_relu": True}
        pooling = {"kind": "pooling", "src": images, "kernel": 3, **WINDOW}
        depthwise = {"kind": "convolution", "src": images, "weights": memory([43, 1, 1, 3, 3], dtype), **WINDOW}
        yield f"batch norm {layout}", norm | {"prop": "forward_training"}
        yield f"its gradient {layout}", norm | {"prop": "backward"}
        yield f"max pooling {layout}", pooling | {"algorithm": "max", "prop": "forward_training"}
        yield f"pooling's gradient {layout}", pooling | {"algorithm": "avg_exclude_padding", "prop": "backward"}
        yield f"depthwise {layout}", depthwise
        yield f"depthwise, overlapping {layout}", depthwise | {"strides": 1}
        yield f"depthwise weights {layout}", depthwise | {"prop": "backward_weights"}
        yield f"softmax {layout}", {"kind": "softmax", "src": images, "axis": 1}
        yield f"transposing {layout}", {"kind": "reorder", "src": images, "dst": {"format": "nwch"}}
    for layout in ("ab", "ba"):
        weights = memory([131, 77], dtype, layout)
        for rows in (1, 29):
            yield f"{rows} rows {layout}", {"kind": "matmul", "src": memory([rows, 131], dtype), "weights": weights}
    rows, columns = (memory([3, 61, 47], dtype, layout) for layout in ("abc", "acb"))  # 16 nearly divides both
    yield "transposing squares", {"kind": "binary", "algorithm": "max", "src": rows, "src_1": columns}
    rgb = {"src": memory([2, 3, 21, 37], dtype, "nhwc"), "weights": memory([19, 3, 7, 7], dtype, "ohwi")}
    yield "few channels", {"kind": "convolution", **rgb, **WINDOW}


@pytest.mark.parametrize("dtype", ["f32", pytest.param("bf16", marks=exhaustive)])
@pytest.mark.parametrize("name", dict(loop_shapes("f32")))
def test_each_form_of_loops(compiling, name, dtype):
    agrees_with_numpy(compiling, dict(loop_shapes(dtype))[name])


@exhaustive
@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
@pytest.mark.parametrize("name", dict(loop_shapes("f32")))
def test_the_forms_for_other_registers(compiling, engine_with, name, features):
    engine = engine_with(library.FOLDER, host()._replace(features=features))
    agrees_with_numpy(engine, dict(loop_shapes("f32"))[name])


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[exhaustive] * bool(i % 4)) for i, k in enumerate(KINDS)])
def test_every_kind(compiling, kind):
    for index in range(int(os.environ.get("RANDOM_EXAMPLES", 1))):
        compare_engines(Draw(f"compiled {kind} {index}"), kind, "numpy", compiling)


def test_only_large_sweeps_are_compiled_and_sizes_are_data(engine_with, compiled, tmp_path):
    engine = engine_with(tmp_path, host())

    def nests_after(size):
        check(engine, {"kind": "eltwise", "algorithm": "relu", "alpha": 1 / size}, src=normal([size]))
        return sum("loop_nest" in source for source in compiled)

    sizes = [kernel.COMPILED_FROM // 8, kernel.COMPILED_FROM, kernel.COMPILED_FROM + 4096]
    assert list(map(nests_after, sizes)) == [0, 1, 1]


@pytest.mark.parametrize("layout", ["ab", "ba"])
@pytest.mark.parametrize("rows", [1, 7])
def test_a_few_long_rows_sum_in_chains(layout, rows):
    """Every rounding errs the same way."""
    k = 2**16 + 77
    src, weights = np.full([rows, k], 0.1, np.float32), np.full([k, 37], 0.7, np.float32)
    got = run("cpu", {"kind": "matmul"}, src=src, weights=Laid(weights, layout))["dst"]
    np.testing.assert_allclose(got, k * float(src[0, 0]) * float(weights[0, 0]), rtol=2**-18)


@pytest.mark.parametrize("size", [1003, 1004])
def test_an_update_in_place_is_applied_once(compiling, size):
    weights, gradient = normal([size]).values, normal([size], seed=1).values
    bench = Workbench(weights=weights, diff_weights=gradient, learning_rate=[0.5])
    bench.request([op("sgd", "weights=weights diff_weights=diff_weights learning_rate=learning_rate")])
    np.testing.assert_array_equal(bench["weights"], weights - 0.5 * gradient)


@pytest.mark.parametrize("misalignment", [0, 4])
def test_a_result_that_bypasses_the_cache(compiling, monkeypatch, misalignment):
    monkeypatch.setattr(accesses, "_UNCACHED_BYTES", 0)
    engine, values = poisoned_engine("cpu", purpose="bypasses the cache"), normal([4096]).values
    primitive = engine.primitive(resolve_json({"kind": "eltwise", "algorithm": "neg", "src": memory([4096])}))
    result = engine.device.allocate(values.nbytes + misalignment)[misalignment:]
    with engine.device.queue() as queue:
        primitive.execute(queue, {"src": values.view(np.uint8), "dst": result})
    np.testing.assert_array_equal(result.view(np.float32), -values)
