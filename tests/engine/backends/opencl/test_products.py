"""Each inner loop and tile of a product, at ragged sizes. Small whole numbers make every sum exact in any order."""

import logging
import os
from functools import partial

import numpy as np
import pyopencl as cl
import pytest
import torch

from tensorwire_engine.backends.opencl import skeleton
from tensorwire_engine.backends.opencl.binaries import KernelCache
from tensorwire_engine.backends.opencl.tiles import DEFAULT_TABLE
from tests.engine.descriptors import RELU
from tests.engine.draws import Draw
from tests.engine.harness import NUMPY, Laid, memory, run
from tests.engine.primitives.oracle import derive
from tests.engine.primitives.test_convolution import reference

from .cores import engine_with, has_cores, kernels

pytestmark = [pytest.mark.opencl, pytest.mark.slow]

LOOPS = ["wgmma", "mma", "portable"]
PERSISTENT = [i for i, tile in enumerate(DEFAULT_TABLE["wgmma"]) if tile.is_persistent]
DRAWS = int(os.environ.get("RANDOM_EXAMPLES", 1))


def whole(dims, dtype, layout=None, seed=0):
    low, high = {"u8": (0, 256), "s8": (-128, 128)}.get(dtype, (-4, 5))
    return Laid(np.random.default_rng(seed).integers(low, high, dims).astype(NUMPY[dtype]), layout)


def assert_ran(outputs, loop):
    names = {"tuned_product"} if loop == "portable" else {f"{loop}_core_product", f"{loop}_persistent_product"}
    assert names.intersection(kernels(outputs))


def check_matmul(engine, loop, sizes, layouts=("abc", "abc"), dtypes=("bf16", "bf16", "f32"), **fields):
    batches, m, n, k = sizes
    src, weights = whole([batches, m, k], dtypes[0], layouts[0]), whole([batches, k, n], dtypes[1], layouts[1], seed=1)
    inputs, expected = (
        {"src": src, "weights": weights},
        src.values.astype(np.float64) @ weights.values.astype(np.float64),
    )
    if "post_ops" in fields:
        inputs["bias"] = whole([1, 1, n], "f32", seed=2)
        expected = np.maximum(expected + inputs["bias"].values, 0)
    outputs = run(engine, {"kind": "matmul", "dst": {"dtype": dtypes[2]}, **fields}, **inputs)
    np.testing.assert_array_equal(outputs["dst"], expected.astype(NUMPY[dtypes[2]]), f"{sizes} {layouts} {dtypes}")
    assert_ran(outputs, loop)
    return outputs


@pytest.mark.parametrize(("loop", "tile"), [(loop, tile) for loop in LOOPS for tile in range(len(DEFAULT_TABLE[loop]))])
@pytest.mark.sample(every=3)
def test_every_tile_and_transposition(monkeypatch, loop, tile):
    engine = engine_with(monkeypatch, loop, tile)
    turns = [("abc", "abc"), ("abc", "acb"), ("acb", "abc"), ("acb", "acb")]
    for layouts in turns if has_cores() else turns[tile : tile + 1]:
        check_matmul(engine, loop, (2, 136, 264, 328), layouts, ("bf16",) * 3, post_ops=[RELU])


@pytest.mark.parametrize("tile", PERSISTENT)
@pytest.mark.parametrize(
    ("sizes", "layouts", "dtypes"),
    [
        ((3, 536, 1000, 456), ("acb", "abc"), ("bf16",) * 3),
        ((1, 1001, 777, 48), ("abc", "acb"), ("u8", "s8", "f32")),
        ((1, 70, 72, 30_004), ("abc", "acb"), ("f32",) * 3),
    ],
    ids=["turned", "bytes", "in parts"],
)
def test_a_persistent_work_group_takes_many_tiles(monkeypatch, tile, sizes, layouts, dtypes):
    engine = engine_with(monkeypatch, "wgmma", tile, compute_units=5)
    fields = {"math_mode": "tf32"} if dtypes[0] == "f32" else {"post_ops": [RELU]} if dtypes[0] == "bf16" else {}
    assert kernels(check_matmul(engine, "wgmma", sizes, layouts, dtypes, **fields))[0] == "wgmma_persistent_product"


@pytest.mark.parametrize("loop", LOOPS[:2])
def test_the_odd_columns_of_a_wide_result_are_computed_apart(monkeypatch, loop):
    src, weights = whole([70, 24], "bf16"), whole([24, 4099], "bf16", "ba", seed=1)
    op = {"kind": "matmul", "dst": memory([70, 4099], "f32", [4104, 1])}
    outputs = run(engine_with(monkeypatch, loop), op, src=src, weights=weights)
    np.testing.assert_array_equal(outputs["dst"], src.values.astype(np.float64) @ weights.values.astype(np.float64))
    assert len([kernel for kernel in kernels(outputs) if kernel.startswith(loop)]) == 2


@pytest.mark.opencl_sample(0, 2, 5)
@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("copied_from", [0, 2**40], ids=["copied", "in place"])
@pytest.mark.parametrize("loop", LOOPS)
def test_ragged_sizes(monkeypatch, loop, copied_from, seed):
    draw = Draw(f"{copied_from} {seed}")
    sizes = (draw.choice([1, 3]), draw.randint(130, 400), draw.randint(130, 400), draw.randint(2, 500))
    layouts, dtype = draw.choices(["abc", "acb"], k=2), draw.choice(["bf16", "f16"])
    check_matmul(
        engine_with(monkeypatch, loop, seed, copied_from=copied_from), loop, sizes, layouts, (dtype, dtype, "f32")
    )


@pytest.mark.opencl_sample(0, 2)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_long_k_is_summed_in_parts_with_wide_indices(monkeypatch, loop):
    outputs = check_matmul(engine_with(monkeypatch, loop, wide_from=0), loop, (1, 16, 24, 30_008), post_ops=[RELU])
    assert len(kernels(outputs)) == 2


@pytest.mark.parametrize("loop", LOOPS[:2])
def test_bytes_are_summed_exactly(monkeypatch, loop):
    engine = engine_with(monkeypatch, loop, copied_from=0)
    check_matmul(engine, loop, (1, 200, 144, 304), dtypes=("u8", "s8", "s32"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("loop", LOOPS[:2])
def test_bytes_are_summed_exactly_past_32_bits(monkeypatch, loop):
    engine = engine_with(monkeypatch, loop, copied_from=0)
    src, weights = np.full((2, 2**17), 255, np.uint8), np.full((2**17, 2), -128, np.int8)
    outputs = run(engine, {"kind": "matmul", "dst": {"dtype": "f32"}}, src=src, weights=Laid(weights, "ba"))
    np.testing.assert_array_equal(outputs["dst"], np.full((2, 2), -255 * 2.0**24))
    assert_ran(outputs, loop)


@pytest.mark.parametrize("loop", LOOPS[:2])
def test_f32_reaches_the_cores_only_where_math_mode_permits(monkeypatch, loop):
    engine = engine_with(monkeypatch, loop)
    check_matmul(engine, loop, (1, 70, 72, 100), dtypes=("f32",) * 3, math_mode="tf32")
    check_matmul(engine, "portable", (1, 70, 72, 100), dtypes=("f32",) * 3)


@pytest.mark.parametrize(
    ("layout", "src", "weights", "stride", "padding"),
    [
        ("acdb", [3, 24, 9, 7], [72, 24, 3, 3], 1, 1),
        ("abcd", [2, 16, 10, 11], [136, 16, 3, 2], 2, 1),
        ("acdb", [2, 3, 21, 19], [16, 3, 7, 7], 2, 3),
        ("acdb", [3, 40, 8, 6], [24, 40, 1, 1], 2, 0),
        ("acdb", [2, 32, 6, 7], [2, 24, 16, 3, 3], 1, 2),
    ],
    ids=["3x3", "channels first", "three channels", "1x1", "groups"],
)
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.sample(every=2)
def test_convolutions_in_every_direction(monkeypatch, request, loop, layout, src, weights, stride, padding):
    if not has_cores() and request.node.callspec.id not in ("mma-3x3", "mma-channels first", "portable-3x3"):
        pytest.skip("too slow to compile without a GPU")
    engine = engine_with(monkeypatch, loop, copied_from=0)
    sizes = [(size + 2 * padding - taps) // stride + 1 for size, taps in zip(src[2:], weights[-2:], strict=True)]
    dst = [src[0], int(np.prod(weights[:-3])), *sizes]
    op = {"kind": "convolution", "strides": [stride] * 2, "padding_l": [padding] * 2}
    inputs = {"src": whole(src, "bf16", layout), "weights": whole(weights, "bf16", None, seed=1)}
    diff_dst = whole(dst, "bf16", layout, seed=2)
    arrays = {name: laid.values for name, laid in inputs.items()}
    expected = derive(partial(reference, op | {"dst": memory(dst)}), arrays, diff_dst.values)
    specs = {name: laid.spec for name, laid in inputs.items()}
    for result, fields, given in [
        ("dst", {}, inputs),
        ("diff_src", {"prop": "backward_data", **specs}, {"weights": inputs["weights"], "diff_dst": diff_dst}),
        ("diff_weights", {"prop": "backward_weights", **specs}, {"src": inputs["src"], "diff_dst": diff_dst}),
    ]:
        target = memory(expected[result].shape, "f32", None if result == "diff_weights" else layout)
        outputs = run(engine, op | fields | {result: target}, **given)
        np.testing.assert_array_equal(outputs[result], expected[result], result)
        assert_ran(outputs, loop)


@pytest.mark.parametrize(
    ("algorithm", "function"), [("gelu_erf", torch.special.ndtr), ("swish", torch.sigmoid)], ids=["gelu", "swish"]
)
def test_an_activation_in_a_narrow_epilogue_is_within_a_rounding(monkeypatch, algorithm, function):
    x = np.linspace(-12, 12, 4096 * 16).astype(np.float16).reshape(-1, 16)
    op = {"kind": "matmul", "post_ops": [{"kind": "eltwise", "algorithm": algorithm}]}
    outputs = run(engine_with(monkeypatch, "wgmma"), op, src=x, weights=np.eye(16, dtype=np.float16))
    expected = x * function(torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(outputs["dst"], expected, rtol=2**-11 + 1e-4, atol=2**-25)
    assert_ran(outputs, "wgmma")


def check_infinite_weight_over_padding(engine, weights):
    """One tap of one filter is infinite. It lies over the padding for the first row and column of results."""
    src = Laid(np.ones([3, 136, 9, 7], NUMPY["bf16"]), "acdb")
    op = {"kind": "convolution", "padding_l": [1, 1], "dst": memory(src.values.shape, "f32", "acdb")}
    filters = weights.values.reshape(136, -1, 3, 3)
    filters[133, 0, 0, 0] = 0
    expected = derive(partial(reference, op), {"src": src.values, "weights": weights.values})["dst"]
    filters[133, 0, 0, 0] = expected[:, 133, 1:, 1:] = np.inf
    outputs = run(engine, op, src=src, weights=weights)
    np.testing.assert_array_equal(outputs["dst"], expected)
    return outputs


@pytest.mark.parametrize(
    ("loop", "tile"), [("mma", 2), *(("wgmma", i) for i in range(len(DEFAULT_TABLE["wgmma"])) if i not in PERSISTENT)]
)
def test_an_infinite_weight_over_padding(monkeypatch, loop, tile):
    engine = engine_with(monkeypatch, loop, tile)
    assert_ran(check_infinite_weight_over_padding(engine, whole([136, 136, 3, 3], "bf16", "acdb")), loop)


def test_a_kernel_that_does_not_build_leaves_the_work_to_the_next(monkeypatch, caplog):
    engine = engine_with(monkeypatch, "portable", cores=("wgmma", "mma"))
    real_file = skeleton.kernel_file
    monkeypatch.setattr(
        skeleton, "kernel_file", lambda name: "#error no cores\n" if name == "tensor_cores" else real_file(name)
    )
    with caplog.at_level(logging.WARNING, "tensorwire"):
        check_matmul(engine, "portable", (1, 70, 72, 100))
        check_matmul(engine, "portable", (1, 70, 72, 104))
    refused = [record.args[0] for record in caplog.records]
    assert len(set(refused)) == len(refused) and {"wgmma_core_product", "mma_core_product"} <= set(refused)
    assert "no cores" in caplog.text


def test_so_does_one_whose_binary_is_refused(monkeypatch):
    engine, compile = engine_with(monkeypatch, "portable", cores=("mma",)), KernelCache._compile

    def load_nonsense(self, source):
        if source.name == "core_product":
            cl.Program(self._context, self._context.devices, [b"not a binary"]).build()
        return compile(self, source)

    monkeypatch.setattr(KernelCache, "_compile", load_nonsense)
    check_matmul(engine, "portable", (1, 70, 72, 100))


def test_a_driver_that_keeps_to_48_kib_still_gets_the_tensor_cores(monkeypatch):
    engine, real_file = engine_with(monkeypatch, "mma", copied_from=1), skeleton.kernel_file
    guard = "#if STAGES * (LEFT_SIDE + RIGHT_SIDE) * 128 > 49152\n#error too much local memory\n#endif\n"
    monkeypatch.setattr(skeleton, "kernel_file", lambda name: guard * (name == "stages") + real_file(name))
    check_matmul(engine, "mma", (1, 136, 72, 328))
    assert engine.device.tuning.refused == {"large mma_core_product"}
