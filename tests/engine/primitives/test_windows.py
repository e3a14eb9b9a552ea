"""Pooling, local response normalization and resampling against PyTorch in float64."""

import itertools
import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.bounds import DIVISION_ULPS, FUNCTION_ULPS, SUM_ULPS, ULP, Bounds, assert_within
from tests.engine.draws import FLOATS, INTEGERS, Draw, normal
from tests.engine.harness import memory, run

from .gradients import gradients
from .oracle import check, derive, draws, engine, sums_of_products

__all__ = ["draws", "engine"]  # fixtures

POOLINGS = ("max", "avg_include_padding", "avg_exclude_padding")
LINEAR_MODES = ("linear", "bilinear", "trilinear")


def pooled(op, src):
    """PyTorch's own padding is narrow and even, and its averages have no dilation."""
    rank, kernel = src.ndim - 2, op["kernel"]
    before = op.get("padding_l", [0] * rank)
    padding = [size for pair in reversed([*zip(before, op.get("padding_r", before), strict=True)]) for size in pair]
    options = {"stride": op.get("strides", kernel), "dilation": op.get("dilation", 1)}
    planes = src.flatten(0, 1)[:, None]

    def sums(planes):
        ones = torch.ones([1, 1, *kernel], dtype=torch.float64)
        return getattr(functional, f"conv{rank}d")(functional.pad(planes, padding), ones, **options)

    if op["algorithm"] == "max":
        planes = functional.pad(planes, padding, value=-math.inf)
        dst = getattr(functional, f"max_pool{rank}d")(planes, kernel, **options)
    else:
        dst = sums(planes) / (math.prod(kernel) if "include" in op["algorithm"] else sums(torch.ones_like(planes)))
    return dst.reshape(*src.shape[:2], *dst.shape[2:])


def resampled(op, src):
    sizes = op["dst"]["dims"][2:]
    if not math.prod(op["dst"]["dims"]):
        return torch.zeros(op["dst"]["dims"])
    if op["algorithm"] == "linear":
        return functional.interpolate(src, sizes, mode=LINEAR_MODES[len(sizes) - 1], align_corners=False)
    for axis, size in enumerate(sizes, start=2):  # PyTorch's f32 scale may miss a place that lies on a boundary
        src = src.index_select(axis, (2 * torch.arange(size) + 1) * src.shape[axis] // (2 * size))
    return src


def window_sums(op, values):
    size = op["local_size"]
    for axis in range(2, values.ndim) if op.get("algorithm") == "within_channel" else [1]:
        padded = functional.pad(values.movedim(axis, -1), [size // 2, size // 2 + 1])
        values = padded.unfold(-1, size, 1).sum(-1)[..., :-1].movedim(-1, axis) / size
    return values


def bounds_of(op, src, diff_dst=None):
    if op["kind"] == "lrn":
        return _lrn_bounds(op, src, diff_dst)
    if op["kind"] == "resampling":
        ulps = SUM_ULPS + (src.ndim - 2) * (DIVISION_ULPS + 1)
        bounds = sums_of_products(partial(resampled, op), {"src": src}, diff_dst, ulps)
        return {name: own.widened(0, floor=1e-11) for name, own in bounds.items()}  # PyTorch's places are float64
    if op["algorithm"] != "max":
        return sums_of_products(partial(pooled, op), {"src": src}, diff_dst, SUM_ULPS + DIVISION_ULPS)
    exact = derive(partial(pooled, op), {"src": src}, diff_dst)
    size = derive(partial(pooled, op), {"src": src}, None if diff_dst is None else np.abs(diff_dst))["diff_src"]
    return {"dst": Bounds.exactly(exact["dst"]), "diff_src": Bounds.around(exact["diff_src"], SUM_ULPS * ULP * size)}


def _lrn_bounds(op, src, diff_dst):
    alpha, beta, k = (float(np.float32(op[name])) for name in ("alpha", "beta", "k"))

    def normalized(sign, src):
        """With a sign of −1 the value is the same, but the two terms of the gradient add."""
        base = k + alpha * window_sums(op, src * src)
        return src * (base.detach() + sign * (base - base.detach())) ** -beta

    error = (FUNCTION_ULPS + (beta + 2) * SUM_ULPS) * ULP
    values = derive(partial(normalized, 1), {"src": src}, diff_dst)
    sizes = derive(partial(normalized, -1), {"src": np.abs(src)}, np.abs(diff_dst))
    return {name: Bounds.around(value, error * sizes[name]) for name, value in values.items()}


def check_both_ways(engine, op, src, diff_dst, diff_src=None):
    op = {"dst": diff_dst.spec} | op
    bounds = bounds_of(op, src.values, diff_dst.values)
    saved = check(engine, op | {"prop": "forward_training"}, {"src": src}, bounds)
    read = {"src": src} if op["kind"] == "lrn" else {name: saved[name] for name in saved.keys() - {"dst"}}
    backward = op | {"prop": "backward", "src": src.spec, "dst": None, "diff_src": diff_src}
    assert check(engine, backward, read | {"diff_dst": diff_dst}, bounds).keys() == {"diff_src"}


def taps_of_windows(size, taps, stride, dilation, before, after):
    extent = (taps - 1) * dilation + 1
    return [range(start, start + extent, dilation) for start in range(-before, size + after - extent + 1, stride)]


def is_valid(size, *window):
    places = taps_of_windows(size, *window)
    return bool(places) and all(any(0 <= place < size for place in own) for own in places)


def problem(draw, kind):
    """A descriptor without tensors, and the dims of `src` and `dst`."""
    rank, outer = draw.choice([1, 2, 2, 3]), [draw.choice([0] + [1, 2, 3, 5] * 6) for _ in range(2)]
    if kind == "lrn":
        dims = draw.dims(2, 5, elements=500)
        algorithm = draw.choice(["across_channels", "within_channel"][: len(dims) - 1])
        fields = {"alpha": draw.uniform(0, 3), "beta": draw.choice([0, 0.5, 0.75, 1, 1.3]), "k": draw.uniform(0.5, 2)}
        return {"kind": kind, "algorithm": algorithm, "local_size": draw.choice([1, 3, 5, 9]), **fields}, dims, dims
    if kind == "resampling":
        sizes, counts = ([draw.randint(1, 24 // rank) for _ in range(rank)] for _ in range(2))
        counts[0] *= not draw.chance(0.04)
        return {"kind": kind, "algorithm": draw.choice(["nearest", "linear"])}, outer + sizes, outer + counts
    axes = []
    while len(axes) < rank:
        window = draw.randint(1, 4), draw.randint(1, 4), draw.choice([1, 1, 2, 3]), *draw.choices([0, 0, 1, 2, 5], k=2)
        if is_valid(size := draw.randint(1, 18 // rank), *window):
            axes.append((size, len(taps_of_windows(size, *window)), *window))
    sizes, counts, *fields = map(list, zip(*axes, strict=True))
    op = dict(zip(("kernel", "strides", "dilation", "padding_l", "padding_r"), fields, strict=True))
    return {"kind": kind, "algorithm": draw.choice(POOLINGS), **op}, outer + sizes, outer + counts


@pytest.mark.parametrize("kind", ["pooling", "lrn", "resampling"])
@pytest.mark.sample(every=2)
def test_both_ways(engine, draws, kind):
    for draw in draws:
        op, dims, dst = problem(draw, kind)
        src = draw.tensor(dims)
        if draw.chance(0.5):
            src.values[...] = np.rint(src.values)  # ties
        check_both_ways(engine, op | {"dst": draw.memory(dst)}, src, draw.tensor(dst), draw.memory(dims))


@pytest.mark.parametrize("kind", ["pooling", "resampling"])
def test_integers_and_post_ops(engine, draws, kind):
    for draw in draws:
        op, dims, dst = problem(draw, kind)
        op |= {
            "dst": draw.memory(dst, FLOATS + INTEGERS),
            "prop": draw.choice(["forward_inference", "forward_training"]),
        }
        inputs = {"src": draw.tensor(dims, FLOATS + INTEGERS)}
        draw.post_ops(op, inputs)
        check(engine, op, inputs, bounds_of(op, inputs["src"].values))


def test_nan_and_infinity_in_max_pooling(engine_name):
    op = {"kind": "pooling", "algorithm": "max", "kernel": 3, "padding_l": 1}
    src = np.array([[[-np.inf, -np.inf, np.inf, np.nan, 1, 2, 7, 7, -np.inf, -np.inf]]], np.float32)
    outputs, found = gradients(engine_name, op, {"src": src}, {"diff_dst": np.float32([[[1, 2, 3, 4]]])}, ["src"])
    np.testing.assert_array_equal(outputs["dst"], [[[-np.inf, np.nan, 7, -np.inf]]])
    np.testing.assert_array_equal(found["src"], [[[1, 0, 0, 2, 0, 0, 3, 0, 4, 0]]])


def test_an_average_on_a_tie_rounds_to_even(engine_name):
    """A product with the divisor's reciprocal would land beside some of these halves."""
    src = np.zeros((1, 1, 250, 14), np.uint8)
    src[...] = np.arange(250)[:, None] + np.arange(14) % 2
    dst = run(engine_name, {"kind": "pooling", "algorithm": "avg_include_padding", "kernel": [1, 14]}, src=src)["dst"]
    np.testing.assert_array_equal(dst.ravel(), np.rint(np.arange(250) + 0.5))


@pytest.mark.parametrize("kernel", [[16, 16], [16, 17]], ids=str)
def test_the_last_of_many_taps_can_win(engine_name, kernel):
    src = normal([1, 2, 17, 18])
    src.values[0, 0, -1, -1] = 9
    op = {"kind": "pooling", "algorithm": "max", "kernel": kernel, "strides": 1}
    check_both_ways(engine_name, op, src, normal([1, 2, 2, 19 - kernel[1]]))


def test_resampling_keeps_an_infinity_to_the_results_that_read_it(engine_name):
    op = {"kind": "resampling", "algorithm": "linear", "dst": {"dims": [1, 1, 9]}}
    dst = run(engine_name, op, src=[[[1, np.inf, 2]]])["dst"]
    np.testing.assert_array_equal(dst, [[[1, 1, *[np.inf] * 5, 2, 2]]])


def test_nearest_resampling_moves_whole_numbers_exactly(engine_name):
    src = np.array([[[2**31 - 3, -(2**24) - 1]]], np.int32)
    op = {"kind": "resampling", "algorithm": "nearest", "dst": {"dims": [1, 1, 4]}}
    np.testing.assert_array_equal(run(engine_name, op, src=src)["dst"], src.repeat(2, -1))


def test_the_reference_of_lrn_is_pytorchs():
    src, op = normal([2, 7, 3]).values, {"kind": "lrn", "local_size": 5, "alpha": 0.5, "beta": 0.75, "k": 2}
    assert_within(
        functional.local_response_norm(torch.tensor(src), 5, 0.5, 0.75, 2).numpy(), bounds_of(op, src, src)["dst"]
    )


MAX_POOLING = {"kind": "pooling", "algorithm": "max", "kernel": [3, 3], "strides": 2, "padding_l": [1, 1]}
LRN = {"kind": "lrn", "local_size": 5, "alpha": 0.5, "beta": 0.75, "k": 1}


@pytest.mark.opencl_sample(0)
@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("op", "src", "dst"),
    [
        (MAX_POOLING, [3, 37, 71, 66], [3, 37, 36, 33]),
        (MAX_POOLING | {"algorithm": "avg_exclude_padding"}, [3, 37, 71, 66], [3, 37, 36, 33]),
        ({"kind": "pooling", "algorithm": "max", "kernel": [530, 510]}, [1, 3, 530, 510], [1, 3, 1, 1]),
        (LRN, [3, 37, 41, 39], [3, 37, 41, 39]),
        ({"kind": "resampling", "algorithm": "linear"}, [2, 19, 41, 101], [2, 19, 97, 43]),
    ],
    ids=["max", "average", "global", "lrn", "linear"],
)
@pytest.mark.sample(every=3)
def test_large_sizes(engine_name, layout, op, src, dst):
    check_both_ways(engine_name, op, normal(src, "f32", layout), normal(dst, "f32", layout, seed=1))


@pytest.mark.slow
def test_nearest_resampling_of_an_axis_too_long_for_32_bit_places(engine_name):
    op = {"kind": "resampling", "algorithm": "nearest"}
    check_both_ways(engine_name, op, normal([1, 1, 100_003]), normal([1, 1, 170_001]))


@pytest.mark.parametrize("kind", ["pooling", "lrn", "resampling"])
def test_gradients_as_ops(kind):
    for draw in map(Draw, range(12)):
        op, dims, dst = problem(draw, kind)
        op["dst"], src = draw.memory(dst), draw.tensor(dims)
        diff_dst = draw.values(dst, op["dst"]["dtype"])
        _, found = gradients("cpu", op, {"src": src}, {"diff_dst": diff_dst}, ["src"])
        assert_within(found["src"], bounds_of(op, src.values, diff_dst)["diff_src"])


def pools(size, *window):
    fields = dict(zip(("kernel", "strides", "dilation", "padding_l", "padding_r"), window, strict=True))
    try:
        return bool(resolve_json({"kind": "pooling", "algorithm": "max", "src": memory([1, 1, size]), **fields}))
    except InvalidArguments:
        return False


def test_pooling_is_refused_just_where_a_window_misses_src():
    for axis in itertools.product(range(4), (1, 2, 3), (1, 2, 3, 5), (1, 2, 4, 5), (0, 1, 4, 7, 9), (0, 2, 8)):
        assert pools(*axis) == is_valid(*axis), axis
    assert pools(2**30, 2, 1, 2**30 + 1, 2**30 + 1, 0)
    assert not pools(2**30, 2, 1, 2**30 + 1, 2**30 + 1, 1)


def test_spellings_share_a_key():
    op = {"kind": "pooling", "algorithm": "max", "src": memory([1, 1, 6, 6]), "prop": "backward", "kernel": 2}
    spelled = {"kernel": [2, 2], "strides": 2, "padding_r": [0, 0], "prop": "backward_data"}
    assert resolve_json(op | spelled).key == resolve_json(op).key != resolve_json(op | {"strides": 1}).key


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (MAX_POOLING | {"kernel": [3]}, "kernel needs an entry for each of the 2 spatial axes"),
        (MAX_POOLING | {"padding_l": 3}, "each with an element of src; axis 2 has size 5"),
        (MAX_POOLING | {"src": memory([1, 2, 5, 5], "s8"), "prop": "backward"}, "got s8"),
        (LRN | {"local_size": 4}, "an odd local_size, got 4"),
        (LRN | {"algorithm": "within_channel", "src": memory([2, 2])}, "needs rank 3 to 5"),
        (LRN | {"post_ops": [{"kind": "sum"}]}, "takes no post_ops"),
        ({"kind": "resampling", "algorithm": "linear"}, "needs dst.dims"),
        ({"kind": "resampling", "algorithm": "linear", "dst": memory([1, 3, 5, 5])}, "the first two dims of src"),
        ({"kind": "resampling", "algorithm": "linear", "src": memory([1, 1, 0]), "dst": memory([1, 1, 2])}, "empty"),
    ],
)
def test_refusals(op, message):
    with pytest.raises(InvalidArguments, match=re.escape(message)):
        resolve_json({"src": memory([1, 2, 5, 5])} | op)


def exercise(engine):
    for op, dst in (
        (MAX_POOLING, [2, 3, 3, 4]),
        (MAX_POOLING | {"algorithm": "avg_exclude_padding", "dilation": [1, 2]}, [2, 3, 3, 3]),
        (LRN, [2, 3, 5, 7]),
        (LRN | {"algorithm": "within_channel"}, [2, 3, 5, 7]),
        ({"kind": "resampling", "algorithm": "nearest"}, [2, 3, 7, 3]),
        ({"kind": "resampling", "algorithm": "linear"}, [2, 3, 7, 3]),
    ):
        check_both_ways(engine, op, normal([2, 3, 5, 7]), normal(dst, seed=1))


def test_the_exercise():
    exercise("cpu")
