"""Convolution, deconvolution and inner product against PyTorch in float64."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.lowering import batches
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.bounds import Bounds, assert_within
from tests.engine.draws import FLOATS, INTEGERS, Draw, normal
from tests.engine.harness import NUMPY, Laid, memory, poisoned_engine, run

from .gradients import gradients
from .oracle import WEIGHTED_PROPS, arrays_of, check, derive, draws, engine, sums_of_products

__all__ = ["draws", "engine"]  # fixtures

CONVOLUTIONS = ("convolution", "deconvolution")


def reference(op, src, weights, bias=None):
    dims = op["dst"]["dims"]
    if not src.numel() or not weights.numel():
        dst = torch.zeros(dims, dtype=torch.float64)
    elif op["kind"] == "inner_product":
        dst = functional.linear(src.flatten(1), weights.flatten(1))
    else:
        dst = _convolved(op, src, weights if weights.ndim > src.ndim else weights[None])
    return dst if bias is None else dst + bias.reshape(dims[1], *[1] * (len(dims) - 2))


def _convolved(op, src, weights):
    rank = src.ndim - 2
    before = op.get("padding_l", [0] * rank)
    options = {"stride": op.get("strides", 1), "dilation": op.get("dilation", 1), "groups": len(weights)}

    def padded(tensor, before, after):
        return functional.pad(tensor, [size for pair in reversed([*zip(before, after, strict=True)]) for size in pair])

    if op["kind"] == "convolution":
        src = padded(src, before, op.get("padding_r", before))
        return getattr(functional, f"conv{rank}d")(src, weights.flatten(0, 1), **options)
    whole = getattr(functional, f"conv_transpose{rank}d")(src, weights.transpose(1, 2).flatten(0, 1), **options)
    kept = [slice(start, start + size) for start, size in zip(before, op["dst"]["dims"][2:], strict=True)]
    return padded(whole, [0] * rank, [piece.stop for piece in kept])[(..., *kept)]


def problem(draw, kind):
    """A descriptor without tensors, and the dims of `src`, `weights` and `dst`."""

    def size(*choices):
        return 0 if draw.chance(0.03) else draw.choice(choices)

    batch, inputs, outputs = size(1, 2, 3, 5), size(1, 1, 2, 3, 5), size(1, 1, 2, 3, 9)
    if kind == "inner_product":
        rest = [size(1, 2, 3, 5) for _ in range(draw.randint(0, 3))]
        return {"kind": kind}, [batch, inputs, *rest], [outputs, inputs, *rest], [batch, outputs]
    rank, groups, axes = draw.choice([1, 2, 2, 3]), draw.choice([None, None, 1, 2, 3]), []
    while len(axes) < rank:
        length, taps = size(*range(1, 12 // rank + 1)), draw.randint(1, 4 if rank < 3 else 2)
        stride, dilation = draw.choice([1, 1, 2, 2, 3, 4][: 7 - rank]), draw.choice([1, 1, 2, 3])
        before, after = (draw.choice([0, 0, 1, 2, 6 // rank]) for _ in range(2))
        spare = before + after - (taps - 1) * dilation - 1
        is_forward = kind == "convolution"
        count = (length + spare) // stride + 1 if is_forward else (length - 1) * stride - spare + draw.randrange(stride)
        if count > 0:
            axes.append((length, taps, count, stride, dilation, before, after))
    sizes, kernel, counts, *fields = map(list, zip(*axes, strict=True))
    op = {"kind": kind, **dict(zip(("strides", "dilation", "padding_l", "padding_r"), fields, strict=True))}
    weights = [*[groups] * bool(groups), outputs, inputs, *kernel]
    return op, [batch, (groups or 1) * inputs, *sizes], weights, [batch, (groups or 1) * outputs, *counts]


def check_directions(engine, op, inputs, diff_dst, diffs=None):
    """Forward and both backward props, each given only what its bound tensors do not show."""
    op = {"dst": diff_dst.spec} | op
    bounds = sums_of_products(partial(reference, op), arrays_of(inputs), diff_dst.values)
    forward = check(engine, op, inputs, bounds)
    specs = {name: laid.spec for name, laid in inputs.items()} | (diffs or {})
    op = {name: field for name, field in op.items() if name != "dst"}
    outputs = {}
    for prop, read in zip(WEIGHTED_PROPS, ("weights", "src"), strict=True):
        given = {name: spec for name, spec in specs.items() if name != read}
        outputs[prop] = check(engine, op | given | {"prop": prop}, {read: inputs[read], "diff_dst": diff_dst}, bounds)
    assert {name for written in outputs.values() for name in written} == {f"diff_{name}" for name in inputs}
    return outputs | {"forward": forward}


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize("kind", [*CONVOLUTIONS, "inner_product"])
@pytest.mark.sample(every=2)
def test_every_direction(engine, draws, kind):
    for draw in draws:
        op, src, weights, dst = problem(draw, kind)
        dims = {"src": src, "weights": weights} | ({"bias": dst[1:2]} if draw.chance(0.6) else {})
        inputs = {name: draw.tensor(own) for name, own in dims.items()}
        diffs = {f"diff_{name}": draw.memory(own) for name, own in dims.items()}
        check_directions(engine, op | {"dst": draw.memory(dst)}, inputs, draw.tensor(dst), diffs)


@pytest.mark.parametrize("kind", [*CONVOLUTIONS, "inner_product"])
@pytest.mark.sample(every=3)
def test_post_ops(engine, draws, kind):
    for draw in draws:
        op, src, weights, dst = problem(draw, kind)
        op["dst"] = draw.memory(dst)
        inputs = {"src": draw.tensor(src), "weights": draw.tensor(weights), "bias": draw.tensor(dst[1:2])}
        bounds = sums_of_products(partial(reference, op), arrays_of(inputs))
        draw.post_ops(op, inputs, draw.randint(1, 3))
        check(engine, op, inputs, bounds)


def test_scales_and_zero_points(engine, draws):
    for draw in draws:
        op, src, weights, dst = problem(draw, "convolution")
        dtypes = draw.choice([FLOATS, ("s8", "u8"), ("s8", "u8")])
        op["dst"] = draw.memory(dst, FLOATS + INTEGERS)
        inputs = {"src": draw.tensor(src, dtypes), "weights": draw.tensor(weights, dtypes)}
        inputs["bias"] = draw.tensor(dst[1:2])
        arrays = {name: array.astype(np.float64) for name, array in arrays_of(inputs).items()}
        for name, spec in {"src": inputs["src"].spec, "weights": inputs["weights"].spec, "dst": op["dst"]}.items():
            masks = (0, 1 if len(weights) == len(src) else 3) if name == "weights" else (0,)
            draw.quantization(op, inputs, "scales", name, spec["dims"], masks)
            if spec["dtype"] in INTEGERS and name != "weights":
                draw.quantization(op, inputs, "zero_points", name, spec["dims"], (0, 2))
        for attribute, apply in {"zero_points": np.subtract, "scales": np.multiply}.items():
            for name in op.get(attribute, {}).keys() - {"dst"}:
                mask = op[attribute][name]["mask"]
                shape = [dim if mask >> axis & 1 else 1 for axis, dim in enumerate(arrays[name].shape)]
                arrays[name] = apply(arrays[name], inputs[f"{attribute}_{name}"].reshape(shape))
        draw.post_ops(op, inputs)
        check(engine, op, inputs, sums_of_products(partial(reference, op), arrays))


def test_integer_products_are_summed_exactly(engine_name):
    """Each half of the channels sums to far above 2^24, and the two nearly cancel."""
    numbers = np.random.default_rng(0)
    src = np.tile(numbers.integers(200, 256, (1, 900, 5)), (1, 2, 1)).astype(np.uint8)
    half = numbers.integers(100, 127, (3, 900, 3))
    weights = np.concatenate([half, numbers.integers(0, 2, half.shape) - half], 1).astype(np.int8)
    op = {"kind": "convolution", "padding_l": [1], "dst": memory([1, 3, 5], "s32"), "zero_points": {"src": {}}}
    exact = derive(partial(reference, op), {"src": src + 3.0, "weights": weights})["dst"]
    dst = run(engine_name, op, src=src, weights=weights, zero_points_src=np.array([-3], np.int32))["dst"]
    np.testing.assert_array_equal(dst, exact)


@pytest.mark.opencl_sample(1)
@pytest.mark.parametrize(
    ("fields", "small", "weights", "large"),
    [
        ({"strides": [9, 8], "padding_l": [2, 0], "padding_r": [1, 3]}, [2, 4, 3, 2], [2, 2, 2, 11, 3], [2, 4, 27, 10]),
        ({"strides": [70], "dilation": [21], "padding_l": [30]}, [1, 1, 3], [1, 1, 1, 8], [1, 1, 231]),
        ({"strides": [5, 4, 4], "dilation": [2, 3, 1]}, [1, 3, 2, 2, 2], [1, 3, 3, 4, 2, 5], [1, 3, 12, 9, 9]),
    ],
)
def test_strides_with_many_phases(engine_name, fields, small, weights, large):
    for kind, src, dst, prop in (
        ("convolution", large, small, "backward_data"),
        ("deconvolution", small, large, "forward"),
    ):
        inputs = {"src": normal(src), "weights": normal(weights, seed=1)}
        outputs = check_directions(engine_name, {"kind": kind, **fields}, inputs, normal(dst, seed=2))
        assert outputs[prop].primitive.implementation.endswith(":general")


@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize(("layout", "other"), [("nChw4c", "chwn"), ("NChw2n4c", "Abcd3a")])
def test_a_batch_in_pieces(monkeypatch, kind, layout, other):
    monkeypatch.setattr(batches, "_PIECE_ELEMENTS", 250)
    dims = [19, 6, 4, 5]
    op = {"kind": kind, "padding_l": [1, 1], "dst": memory(dims, "bf16", other)}
    inputs = {"src": normal(dims, "f32", layout), "weights": normal([6, 6, 3, 3], "bf16"), "bias": normal([6], "f16")}
    outputs = check_directions(poisoned_engine("cpu", purpose="pieces"), op, inputs, normal(dims, "f32", other, seed=1))
    assert all(len(written.primitive.launches) > 6 for written in outputs.values())


@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize("prop", ["forward_inference", *WEIGHTED_PROPS])
@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw16c"])
@pytest.mark.parametrize("weights", [[520, 520, 3, 3], [520, 1, 1, 3, 3], [1, 520, 3, 3]], ids=str)
def test_the_scratchpad_does_not_grow_with_the_batch(kind, prop, layout, weights):
    def scratchpad(batch):
        op = {"kind": kind, "prop": prop, "src": memory([batch, 520, 30, 30], "f32", layout), "bias": {}}
        return poisoned_engine("cpu").primitive(resolve_json(op | {"weights": memory(weights)})).scratchpad_bytes

    assert scratchpad(640) <= scratchpad(320) + 64  # with one channel, the sum for diff_bias is still filling a piece


@pytest.mark.opencl_sample(3)
@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("op", "src", "weights", "dst"),
    [
        ({"kind": "convolution", "padding_l": [1, 1]}, [3, 37, 41, 39], [70, 37, 3, 3], [3, 70, 41, 39]),
        ({"kind": "convolution", "padding_l": [1, 1]}, [3, 40, 57, 55], [40, 1, 1, 3, 3], [3, 40, 57, 55]),
        ({"kind": "deconvolution", "strides": [2, 1]}, [2, 530, 9, 7], [45, 530, 3, 3], [2, 45, 20, 9]),
        ({"kind": "inner_product"}, [67, 130, 7, 7], [75, 130, 7, 7], [67, 75]),
    ],
    ids=["dense", "depthwise", "deep", "inner_product"],
)
def test_large_sizes(engine_name, layout, op, src, weights, dst):
    inputs = {"src": normal(src, "f32", layout), "weights": normal(weights, seed=1), "bias": normal(dst[1:2])}
    check_directions(engine_name, op, inputs, normal(dst, "f32", layout if len(dst) > 2 else None, seed=2))


@pytest.mark.parametrize("kind", [*CONVOLUTIONS, "inner_product"])
def test_gradients_as_ops(kind):
    for draw in map(Draw, range(12)):
        op, src, weights, dst = problem(draw, kind)
        op["dst"] = draw.memory(dst)
        inputs = {"src": draw.tensor(src), "weights": draw.tensor(weights), "bias": draw.tensor(dst[1:2])}
        diff_dst, wanted = draw.values(dst, op["dst"]["dtype"]), draw.sample(list(inputs), draw.randint(1, 3))
        bounds = sums_of_products(partial(reference, op), arrays_of(inputs), diff_dst)
        _, found = gradients("cpu", op, inputs, {"diff_dst": diff_dst}, wanted)
        for name in wanted:
            assert_within(found[name], bounds[f"diff_{name}"], name)


def test_a_nan_reaches_only_the_windows_that_hold_it(engine_name):
    src, weights = np.array([[[1, 1, np.nan, 1, 1]]], np.float32), np.ones((2, 1, 2), np.float32)
    for kind, dims in {"convolution": [1, 2, 2], "deconvolution": [1, 2, 10]}.items():
        op = {"kind": kind, "strides": [2], "dst": memory(dims)}
        exact = derive(partial(reference, op), {"src": src, "weights": weights})["dst"]
        check(engine_name, op, {"src": src, "weights": weights}, {"dst": Bounds.exactly(exact)})


BASE = {"kind": "convolution", "src": memory([1, 4, 6, 6]), "weights": memory([2, 4, 3, 3])}
INT8 = {"src": memory([1, 4, 6, 6], "u8"), "weights": memory([2, 4, 3, 3], "s8")}


def test_spellings_share_a_key():
    spelled = {"strides": [1, 1], "dilation": [1, 1], "padding_l": [1, 1], "padding_r": 1, "dst": {"format": "any"}}
    assert resolve_json(BASE | spelled).key == resolve_json(BASE | {"padding_l": 1}).key != resolve_json(BASE).key


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": memory([2, 3, 3, 3])}, "the 4 channels of src for IC; got [2, 3, 3, 3]"),
        ({"weights": memory([2, 4, 0, 3])}, "with K from 1"),
        ({"weights": memory([2, 4, 3])}, "needs rank 4 to 5"),
        ({"dilation": 3}, "leaves no output"),
        ({"strides": [1]}, "strides needs an entry for each of the 2 spatial axes"),
        ({"strides": 0}, "strides"),
        ({"padding_l": [0, -1]}, "padding_l"),
        ({"bias": memory([3])}, "needs dims [2], got [3]"),
        ({"bias": memory([2], "s32")}, "takes f32, bf16, f16, f64, got s32"),
        ({"dst": memory([1, 2, 5, 4])}, "needs dims [1, 2, 4, 4]"),
        ({"src": INT8["src"]}, "two integer operands or none"),
        ({"prop": "backward"}, "takes the props"),
        (INT8 | {"prop": "backward_data"}, "got u8"),
        (INT8 | {"scales": {"weights": {"mask": 2}}}, "takes mask 0 or 1"),
        (INT8 | {"zero_points": {"bias": {}}}, "takes zero_points for src, weights, dst"),
        (INT8 | {"kind": "deconvolution"}, "got u8"),
        ({"kind": "deconvolution", "strides": 2, "dst": memory([1, 2, 15, 13])}, "from [13, 13]"),
        ({"kind": "deconvolution", "padding_l": 4}, "leaves no output"),
        ({"kind": "inner_product"}, "needs the dims of src"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(InvalidArguments, match=re.escape(message)):
        resolve_json(BASE | change)


def test_backward_takes_no_post_ops():
    with pytest.raises(Unimplemented):
        resolve_json(BASE | {"prop": "backward_data", "post_ops": [{"kind": "sum"}]})


def exercise(engine):
    strided = {"strides": [2, 1], "dilation": [1, 2], "padding_l": [1, 2]}
    for op, src, weights, dst in (
        ({"kind": "convolution", **strided}, [2, 3, 5, 3], [5, 3, 3, 2], [2, 5, 3, 5]),
        ({"kind": "convolution", **strided}, [1, 3, 5, 3], [3, 1, 1, 3, 2], [1, 3, 3, 5]),
        ({"kind": "deconvolution", "strides": [67]}, [1, 3, 2], [2, 3, 3], [1, 2, 71]),
        ({"kind": "inner_product"}, [3, 5, 3], [7, 5, 3], [3, 7]),
    ):
        inputs = {"src": normal(src), "weights": normal(weights), "bias": normal(dst[1:2])}
        check_directions(engine, op, inputs, normal(dst))
    op = {"kind": "convolution", "padding_l": 1, "zero_points": {"src": {}}}
    src, weights = Laid(np.ones((1, 3, 5), NUMPY["u8"])), Laid(np.ones((3, 3, 3), NUMPY["s8"]))
    assert not run(engine, op, src=src, weights=weights, zero_points_src=np.ones(1, np.int32))["dst"].any()


def test_the_exercise():
    exercise("cpu")


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("zero_points", [{}, {"src": 2}, {"src": 2, "dst": 4}])
@pytest.mark.parametrize("kind", ["convolution", "matmul"])
def test_an_s32_result_keeps_digits_that_f32_lacks(engine_name, kind, zero_points, outputs):
    terms = 1001
    shapes = [(1, terms, 1), (outputs, terms, 1)] if kind == "convolution" else [(1, terms), (terms, outputs)]
    op = {"kind": kind, "dst": {"dtype": "s32"}, "zero_points": {name: {} for name in zero_points}}
    inputs = {f"zero_points_{name}": np.array([value], np.int32) for name, value in zero_points.items()}
    inputs |= {"src": np.full(shapes[0], 255, np.uint8), "weights": np.full(shapes[1], 127, np.int8)}
    exact = (255 - zero_points.get("src", 0)) * 127 * terms + zero_points.get("dst", 0)
    assert int(np.float32(exact)) != exact
    assert run(engine_name, op, **inputs)["dst"].ravel().tolist() == [exact] * outputs


def test_a_bias_field_without_dims_takes_the_rest_from_its_tensor(engine_name):
    op = {"kind": "inner_product", "bias": {"format": "x"}}
    dst = run(engine_name, op, src=[[2]], weights=[[3]], bias=np.array([1], np.float16))["dst"]
    assert dst.tolist() == [[7]]


@pytest.mark.opencl_sample()
@pytest.mark.parametrize("engine", ["numpy", "cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
@pytest.mark.parametrize("size", [4, 70_000])
def test_a_sum_of_one_term_leaves_out_the_padding_too(engine, size):
    src, weights = np.ones([1, 1, size], np.float32), np.float32([[[np.inf]], [[2]]])
    found = run(engine, {"kind": "convolution", "padding_l": 1}, src=src, weights=weights)["dst"]
    np.testing.assert_array_equal(found[0], np.pad(weights[:, 0] * src[0], [(0, 0), (1, 1)]))
