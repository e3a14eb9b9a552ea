"""Sizes that take the paths which small tensors never do: several tiles, rows in parts, vector and tiled kernels."""

from contextlib import closing

import numpy as np
import pytest

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.wire.request import parse_request

from ..descriptors import RELU
from ..draws import dropout_inputs, normal
from ..harness import Laid, memory, run
from ..model import check, check_training_step

pytestmark = pytest.mark.slow

# The innermost size is a multiple of 8, of 4, of 2, and odd; blocks are whole, and ragged.
IMAGES = [
    ([6, 32, 32, 32], "nchw", "f32"),
    ([6, 32, 32, 32], "nhwc", "bf16"),
    ([9, 20, 30, 30], "nchw", "bf16"),
    ([9, 20, 30, 30], "nhwc", "f32"),
    ([7, 18, 33, 34], "nchw", "f32"),
    ([7, 15, 37, 39], "nhwc", "bf16"),
    ([5, 32, 29, 31], "nChw16c", "f32"),
    ([5, 28, 32, 32], "nChw8c", "bf16"),
]
images = pytest.mark.parametrize(("dims", "layout", "dtype"), IMAGES, ids=str)

# Each channel has a million values, away from zero: a running f32 sum is off by hundreds of ulps there.
MILLION = [16, 2, 256, 256]
million_layouts = pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw4c"])


def per_channel(dims, seed):
    return normal([1, dims[1], 1, 1], seed=seed)


@pytest.mark.opencl_sample(0)
@images
@pytest.mark.sample(every=3)
def test_batch_normalization(engine_name, dims, layout, dtype):
    op = {"kind": "batch_normalization", "use_scale": True, "use_shift": True, "fuse_norm_relu": True}
    inputs = {name: normal(dims[1:2], seed=seed).values for seed, name in enumerate(["scale", "shift"])}
    src, diff_dst = normal(dims, dtype, layout, mean=2), normal(dims, dtype, layout, seed=1, mean=0.5)
    check_training_step(engine_name, op, diff_dst, src=src, **inputs)


@pytest.mark.opencl_sample(2, 3)
@images
def test_prelu(engine_name, dims, layout, dtype):
    inputs = {"src": normal(dims, dtype, layout), "weights": per_channel(dims, 1)}
    check(engine_name, {"kind": "prelu"}, **inputs)
    check(engine_name, {"kind": "prelu", "prop": "backward"}, diff_dst=normal(dims, dtype, layout, seed=2), **inputs)


@pytest.mark.parametrize("weights", [[1, 1, 1, 1], [1, 20, 30, 30], [9, 1, 30, 1]], ids=str)
def test_prelu_with_other_broadcasts(engine_name, weights):
    dims = [9, 20, 30, 30]
    inputs = {"src": normal(dims), "weights": normal(weights, seed=1), "diff_dst": normal(dims, seed=2)}
    check(engine_name, {"kind": "prelu", "prop": "backward"}, **inputs)


@pytest.mark.opencl_sample(4, 5, 7)
@images
def test_a_chain_of_post_ops(engine_name, dims, layout, dtype):
    chain = [{"kind": "binary", "algorithm": "mul"}, {"kind": "sum", "scale": 0.5}, RELU | {"algorithm": "swish"}]
    inputs = {"src": normal(dims, dtype, layout), "dst": normal(dims, dtype, layout, seed=1)}
    check(engine_name, RELU | {"post_ops": chain}, post_op_0_src_1=per_channel(dims, 2), **inputs)


@pytest.mark.opencl_sample(1)
@images
@pytest.mark.sample(every=3)
def test_moves(engine_name, dims, layout, dtype):
    src = normal(dims, dtype, layout)
    for target in ("nchw", "nhwc", "nChw16c", "nChw3c"):
        check(engine_name, {"kind": "reorder", "dst": {"format": target}}, src=src)
    check(engine_name, {"kind": "shuffle", "group_size": 3 if dims[1] % 3 == 0 else 4}, src=src)


@pytest.mark.opencl_sample(0, 1)
@pytest.mark.parametrize("dims", [[512, 256], [388, 340], [331, 401], [3, 50_000], [50_000, 3]], ids=str)
def test_operands_in_opposite_orders(engine_name, dims):
    op = {"kind": "binary", "algorithm": "sub", "dst": {"dtype": "bf16"}}
    check(engine_name, op, src=normal(dims), src_1=normal(dims, "f16", "ba", seed=1))


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize("length", [2, 7, 32, 33, 100, 256, 1000, 1025, 4096, 5001, 33_000, 270_001])
@pytest.mark.parametrize("layout", ["ab", "ba"])
@pytest.mark.sample(every=3)
def test_rows_of_many_lengths(engine_name, length, layout):
    dims = [max(70_000 // length, 2) + 1, length]
    src = normal(dims, layout=layout, mean=1)
    check(engine_name, {"kind": "reduction", "algorithm": "sum", "dst": {"dims": [dims[0], 1]}}, src=src)
    y = check(engine_name, {"kind": "softmax"}, src=src)["dst"]
    backward = {"kind": "softmax", "prop": "backward", "src": src.spec}
    check(engine_name, backward, dst=Laid(y, layout), diff_dst=normal(dims, layout=layout, seed=1))


@pytest.mark.opencl_sample()
def test_attributes_of_rows_that_are_reduced_in_parts(engine_name):
    dims = [2, 280_000]
    chain = [{"kind": "binary", "algorithm": "add"}, {"kind": "sum"}]
    inputs = {"src": normal(dims, "bf16"), "post_op_0_src_1": normal([2, 1], seed=1)}
    softmax = {"kind": "softmax", "algorithm": "log", "dropout": True, "post_ops": chain}
    check(engine_name, softmax, dst=normal(dims, seed=2), **inputs, **dropout_inputs(0.5, 7, 1))
    norm = {"kind": "reduction", "algorithm": "norm_lp_sum", "post_ops": chain, "dst": memory([2, 1], "f32", "Ab4a")}
    check(engine_name, norm, dst=normal([2, 1], "f32", "Ab4a"), **inputs)


@pytest.mark.opencl_sample(0, 1)
@pytest.mark.parametrize("kept", [[1, 1, 1, 1], [1, 20, 1, 30], [9, 1, 70, 1], [1, 20, 70, 30], [9, 20, 1, 1]], ids=str)
def test_reductions_over_any_axes(engine_name, kept):
    for layout in ("nchw", "nhwc"):
        op = {"kind": "reduction", "algorithm": "mean", "dst": {"dims": kept}}
        check(engine_name, op, src=normal([9, 20, 70, 30], layout=layout, mean=1))


@million_layouts
def test_a_million_values_sum_accurately(engine_name, layout):
    op = {"kind": "reduction", "algorithm": "sum", "dst": {"dims": [1, 2, 1, 1]}}
    check(engine_name, op, src=normal(MILLION, layout=layout, mean=10))
    check(engine_name, op, src=Laid(np.full(MILLION, 0.1, np.float32), layout))  # every rounding errs the same way


@pytest.mark.opencl_sample()
@million_layouts
@pytest.mark.sample(every=2)
def test_statistics_and_gradients_of_a_million_values(engine_name, layout):
    op = {"kind": "batch_normalization", "use_scale": True, "use_shift": True}
    src, diff_dst = normal(MILLION, layout=layout, mean=-1000), normal(MILLION, layout=layout, seed=1, mean=10)
    ones = np.ones(2, np.float32)
    check_training_step(engine_name, op, diff_dst, src=src, scale=ones, shift=ones)
    prelu = {"kind": "prelu", "prop": "backward"}
    check(engine_name, prelu, src=src, weights=per_channel(MILLION, 2), diff_dst=diff_dst)


@pytest.mark.opencl_sample(0, 3)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([256, 128], [128, 192]),
        ([531, 67], [67, 523]),
        ([1700, 21], [21, 1540]),  # enough tiles to fill a large GPU
        ([33, 4500], [4500, 17]),
        ([1, 3001], [3001, 700]),
        ([700, 3001], [3001, 1]),
        ([600, 1], [1, 600]),
        ([500, 9, 8], [500, 8, 7]),
        ([3, 1, 70, 65], [1, 4, 65, 66]),
        ([5, 130, 40], [1, 40, 72]),
        ([1, 72, 40], [5, 40, 130]),
    ],
    ids=str,
)
@pytest.mark.sample(every=3)
def test_products(engine_name, left, right):
    rank = len(left)
    transposed = "abcd"[: rank - 2] + "abcd"[rank - 2 : rank][::-1]
    bias = normal([1] * (rank - 1) + right[-1:], seed=2)
    for dtype, *layouts in [
        ("f32", None, None, None),
        ("f32", transposed, transposed, None),
        ("bf16", None, transposed, transposed),
    ]:
        op = {"kind": "matmul", "post_ops": [RELU | {"alpha": 0.5}], "dst": {"format": layouts[2]}}
        operands = {"src": normal(left, dtype, layouts[0]), "weights": normal(right, dtype, layouts[1], seed=1)}
        check(engine_name, op, bias=bias, **operands)


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 10**6, 1), (4, 10**6, 3), (40, 10**5, 40)])
def test_long_products_sum_accurately(engine_name, m, k, n):
    """A weight gradient is such a product, with K the size of the batch."""
    src, weights = normal([m, k], layout="ba", mean=3), normal([k, n], seed=1, mean=3)
    check(engine_name, {"kind": "matmul"}, src=src, weights=weights)


def test_a_product_in_blocked_layouts(engine_name):
    inputs = {"src": normal([150, 100], layout="AB16a16b"), "weights": normal([100, 160], layout="BA8a16b2a", seed=1)}
    for layout in ("aB16b", "AB16b16a"):
        check(engine_name, {"kind": "matmul", "dst": {"format": layout}}, **inputs)


def test_the_same_request_gives_the_same_bits(engine_name):
    op, src = {"kind": "batch_normalization", "prop": "forward_training"}, normal([6, 32, 32, 32], layout="nhwc")
    results = {b"".join(map(np.ndarray.tobytes, run(engine_name, op, src=src).values())) for _ in range(5)}
    assert len(results) == 1


def test_offsets_beyond_32_bits(engine_name):
    """A few values in 4.25 GiB of padding that nothing touches. Rows 0 and 16 lie 2^32 elements apart."""
    engine, stride = Engines().get(engine_name), 2**28
    spread = MemoryDesc([17, 8], "u8", strides=[stride, 1])
    if min(engine.device.largest_allocation, engine.pool.limit // 2) < spread.size_bytes:
        pytest.skip("the device is too small")
    values = np.arange(17 * 8, dtype=np.uint8).reshape(17, 8)
    total = {"kind": "reduction", "algorithm": "sum", "dst": memory([1, 8], "s32")}
    request = {
        "inputs": [{"name": "spread", **spread.to_json()}],
        "ops": [
            {"primitive": {"kind": "reorder"}, "args": {"src": "spread", "dst": "gathered"}},
            {"primitive": total, "args": {"src": "spread", "dst": "sums"}},
        ],
        "fetch": ["gathered", "sums"],
    }
    with closing(Session(engine)) as session, engine.device.queue() as queue:
        upload = session.upload(spread)
        for index, row in enumerate(values):
            queue.write(upload.tensor.block.memory, index * stride, row)
        gathered, sums = (output.read() for output in session.run(parse_request(request), [upload]).outputs)
    assert gathered.tolist() == values.ravel().tolist()
    assert sums.view(np.int32).tolist() == values.sum(axis=0).tolist()
