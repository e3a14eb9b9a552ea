"""Concat, sum, reshape, slice, pad, broadcast, fill and iota, against NumPy and PyTorch."""

import json
import math
import re

import numpy as np
import pytest
import torch

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.primitives import Fill
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.descriptors import tensor
from tests.engine.draws import DTYPES, FLOATS, INTEGERS, Draw
from tests.engine.harness import NUMPY, Laid, dtype_of, memory, run

from .gradients import gradients

MODES = ("constant", "reflect", "replicate", "circular")


def source_name(index):
    return f"src_{index}" if index else "src"


# Each of these draws a descriptor, the dims of its inputs, and the same function in PyTorch.


def concat(draw):
    dims = draw.dims(1, elements=300)
    axis = draw.randrange(-len(dims), len(dims))
    shapes = [list(dims) for _ in range(draw.randint(1, 4))]
    for shape in shapes:
        shape[axis] = draw.choice([0, 1, 3, 4, 8, 16])
    return {"axis": axis}, shapes, lambda *sources: torch.cat(sources, axis)


def sum_(draw):
    return {}, [draw.dims()] * draw.randint(1, 4), lambda *sources: sum(sources)


def reshape(draw):
    dims = draw.dims()
    factors = [factor for dim in dims for factor in ([2, dim // 2] if dim % 2 == 0 else [dim])]
    if draw.chance(0.3):
        draw.shuffle(factors)
    new = []
    for factor in factors:
        new.append(factor * (new.pop() if new and (len(new) == 12 or draw.chance(0.5)) else 1))
    return {}, [dims], lambda src: src.reshape(new)


def broadcast(draw):
    dims = draw.dims()
    return {}, [draw.broadcast(dims)], lambda src: src.expand(dims)


def slice_(draw):
    dims = draw.dims()
    named = dims[: draw.choice([len(dims), draw.randint(0, len(dims))])]
    starts = [draw.choice([None, None, 4, draw.randint(-dim - 2, dim // 2)]) for dim in named]
    stops = [draw.choice([None, None, None, draw.randint(-dim - 2, dim + 2)]) for dim in named]
    steps = [draw.choice([None, 1, 1, 2, 3, -1, -2]) for _ in named]

    def reference(src):
        for axis, taken in enumerate(map(slice, starts, stops, steps)):
            src = src.index_select(axis, torch.tensor(range(dims[axis])[taken], dtype=torch.int64))
        return src

    return {"starts": starts, "stops": stops, "steps": steps}, [dims], reference


def pad(draw):
    mode = draw.choice(MODES)
    dims = draw.dims(0, 5, 200) if mode == "constant" else [draw.randint(1, 9) for _ in range(draw.randint(3, 5))]
    untouched = 0 if mode == "constant" else 2
    sides = [(0, 0)] * untouched
    for dim in dims[untouched:]:
        least = -(max(dim - 1, 0) // 2)
        most = {"reflect": dim - 1, "circular": dim + least}.get(mode, 4)
        sides.append((draw.randint(least, most), draw.randint(least, most)))
    value = draw.choice([0, 1, 7]) if mode == "constant" else 0
    fields = {"mode": mode, "padding_l": [left for left, _ in sides], "padding_r": [right for _, right in sides]}
    flat = [amount for side in reversed(sides[untouched:]) for amount in side]
    return fields | {"value": value}, [dims], lambda src: torch.nn.functional.pad(src, flat, mode, value or None)


CASES = {case.__name__.rstrip("_"): case for case in (concat, sum_, reshape, broadcast, slice_, pad)}


def check(engine, kind, draw, dtypes, case=None):
    """The values are small whole numbers, so every sum is exact in f32 and the results must agree to the bit."""
    fields, shapes, reference = case or CASES[kind](draw)
    inputs = {
        source_name(index): Laid(whole(draw, dims, draw.choice(dtypes)), draw.layout(dims))
        for index, dims in enumerate(shapes)
    }
    leaves = [torch.tensor(laid.values.astype(np.float64), requires_grad=True) for laid in inputs.values()]
    expected = reference(*leaves)
    op = {"kind": kind, **fields, "dst": draw.memory(list(expected.shape), dtypes)}
    if set(dtypes) <= set(FLOATS):
        upstream = whole(draw, expected.shape, op["dst"]["dtype"])
        outputs, found = gradients(engine, op, inputs, {"diff_dst": upstream}, list(inputs))
        slopes = torch.autograd.grad(expected, leaves, torch.tensor(upstream.astype(np.float64)))
        for name, slope in zip(inputs, slopes, strict=True):
            assert_rounded(found[name], slope, dtype_of(inputs[name].values), op)
    else:
        outputs = run(engine, op, **inputs)
    assert_rounded(outputs["dst"], expected.detach(), op["dst"]["dtype"], op)


def whole(draw, dims, dtype):
    return np.asarray(np.abs(draw.values(list(dims), "s8"))).astype(np.float32).astype(NUMPY[dtype])


def assert_rounded(found, exact, dtype, op):
    assert dtype_of(found) == dtype
    expected = exact.numpy().astype(np.float32).astype(NUMPY[dtype])
    np.testing.assert_array_equal(found.astype(np.float64), expected.astype(np.float64), str(op), strict=True)


def exercise(engine):
    for kind in CASES:
        check(engine, kind, Draw(kind), ["f32"])
    for mode in MODES:
        op = {"mode": mode, "padding_l": [0, 0, 2, -1], "padding_r": [0, 0, 1, 2]}
        case = op, [[1, 2, 3, 5]], lambda src, mode=mode: torch.nn.functional.pad(src, [-1, 2, 2, 1], mode)
        check(engine, "pad", Draw(0), ["f32"], case)
    assert (run(engine, {"kind": "fill", "value": 3, "dst": tensor(3, 5)})["dst"] == 3).all()
    assert run(engine, {"kind": "iota", "dst": tensor(3)})["dst"].tolist() == [0, 1, 2]


def test_each_kind_on_small_odd_shapes(engine_name):
    exercise(engine_name)


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.sample(every=3)
def test_random_descriptors_and_their_gradients(engine_name, kind):
    for seed in range(50 if engine_name == "cpu" else 4):
        check(engine_name, kind, Draw(f"{kind} {seed}"), FLOATS if engine_name == "cpu" else ["bf16"])


@pytest.mark.parametrize("kind", CASES)
def test_random_descriptors_in_every_dtype(kind):
    for seed in range(25):
        check("cpu", kind, Draw(f"{seed} {kind}"), FLOATS + INTEGERS if kind == "sum" else DTYPES)


@pytest.mark.opencl_sample(0)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "case"),
    [
        ("concat", ({"axis": 1}, [[8, 32, 33, 33], [8, 19, 33, 33]], lambda *sources: torch.cat(sources, 1))),
        ("slice", ({"starts": [None, 3], "steps": [-1, 2]}, [[700, 901]], lambda src: src.flip(0)[:, 3::2])),
        ("reshape", ({}, [[16, 48, 31, 20]], lambda src: src.reshape(62, 16, 480))),
        (
            "pad",
            (
                {"mode": "reflect", "padding_l": [0, 0, 3, 3]},
                [[2, 3, 300, 301]],
                lambda src: torch.nn.functional.pad(src, [3] * 4, "reflect"),
            ),
        ),
    ],
)
def test_large_tensors(engine_name, kind, case):
    check(engine_name, kind, Draw(1), ["f32"], case)


@pytest.mark.parametrize("dtype", ["s64", "f32", "f8_e5m2"])
def test_a_move_keeps_every_bit(engine_name, dtype):
    size = np.dtype(NUMPY[dtype]).itemsize
    src = np.random.default_rng(0).integers(0, 256, (32, 33 * size), np.uint8).view(NUMPY[dtype])
    for op, expected in [
        ({"kind": "reshape", "dst": tensor(33, 32)}, src.reshape(33, 32)),
        ({"kind": "slice", "steps": [-1, 2]}, src[::-1, ::2]),
        ({"kind": "broadcast", "dst": tensor(32, 33)}, src),
    ]:
        assert run(engine_name, op, src=src)["dst"].tobytes() == expected.tobytes()


def test_sixty_four_sources(engine_name):
    sources = {source_name(index): [index, 1] for index in range(64)}
    assert run(engine_name, {"kind": "concat"}, **sources)["dst"].tolist() == np.ravel([*sources.values()]).tolist()
    op = {"kind": "sum", "scales": {name: {} for name in sources}}
    scales = {f"scales_{name}": [index] for index, name in enumerate(sources)}
    expected = [sum(index**2 for index in range(64)), sum(range(64))]
    assert run(engine_name, op, **sources, **scales)["dst"].tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("s64", 2**63 - 1, 2**63 - 1),
        ("s64", -(2**53) - 1, -(2**53) - 1),
        ("s64", 2.0**40 + 1, 2**40 + 1),
        ("s64", -math.inf, -(2**63)),
        ("s8", 300, 127),
        ("s8", 2.5, 2),
        ("s8", math.nan, 0),
        ("bool", 0.25, True),
        ("bool", True, True),
        ("f32", "-Infinity", -math.inf),
        ("f32", "NaN", math.nan),
        ("f32", 0.1, np.float32(0.1)),
        ("f32", 10**30, np.float32(1e30)),
        ("f16", 1e5, math.inf),
    ],
)
def test_a_value_survives_json_and_is_rounded_once(engine_name, dtype, value, stored):
    op = json.loads(json.dumps(Fill(value=value, dst=memory([3, 2], dtype, "Ab2a")).to_json(), allow_nan=False))
    canonical = json.loads(json.dumps(resolve_json(op).descriptor.to_json(), allow_nan=False))
    assert resolve_json(canonical).key == resolve_json(op).key
    np.testing.assert_array_equal(run(engine_name, op)["dst"], np.full((3, 2), stored, NUMPY[dtype]), strict=True)
    padded = run("cpu", {"kind": "pad", "padding_l": [1], "value": op["value"]}, src=np.ones(1, NUMPY[dtype]))["dst"]
    np.testing.assert_array_equal(padded, np.array([stored, 1, stored], NUMPY[dtype]))


def test_iota(engine_name):
    def counted(dims, dtype="s64", layout=None, **fields):
        return run(engine_name, {"kind": "iota", "dst": memory(dims, dtype, layout), **fields})["dst"].tolist()

    assert counted([3], start=-(2**63), step=2**63 - 1) == [-(2**63), -1, 2**63 - 2]
    assert counted([2, 5], layout="Ba4b", axis=-1, start=2**60) == [[2**60 + index for index in range(5)]] * 2
    assert counted([2, 2], "f32", start=0.5, step=-0.25) == [[0.5, 0.5], [0.25, 0.25]]
    assert counted([70_001], "s32", step=3) == list(range(0, 210_003, 3))
    assert counted([0]) == []
    assert counted([1], start=4) == [4]


def test_padding_that_crops_past_the_source(engine_name):
    for mode, expected, slope in [("constant", [0, 0], [0, 0, 0]), ("replicate", [3, 3], [0, 0, 3])]:
        op = {"kind": "pad", "mode": mode, "padding_l": [-4], "padding_r": [3]}
        outputs, found = gradients(
            engine_name, op, {"src": np.float32([1, 2, 3])}, {"diff_dst": np.float32([1, 2])}, ["src"]
        )
        assert (outputs["dst"].tolist(), found["src"].tolist()) == (expected, slope)


SRC = {"src": tensor(2, 6)}


@pytest.mark.parametrize(
    ("common", "one", "other"),
    [
        ({"kind": "slice", **SRC}, {}, {"starts": [-9, None], "stops": [2, 99], "steps": [1]}),
        ({"kind": "slice", **SRC}, {"steps": [5, -2]}, {"starts": [0, 5], "stops": [1, 0], "steps": [1, -2]}),
        ({"kind": "pad", "padding_l": [1, 2], **SRC}, {}, {"padding_r": [1, 2], "value": 0.0}),
        ({"kind": "concat", **SRC}, {"axis": 1}, {"axis": -1}),
        ({"kind": "fill", "dst": tensor(2)}, {"value": 0.1}, {"value": float(np.float32(0.1))}),
        ({"kind": "iota", "dst": tensor(2)}, {"start": 2}, {"start": 2.0, "axis": -1}),
    ],
)
def test_two_spellings_have_one_key(common, one, other):
    operation = resolve_json(common | one)
    assert operation.key == resolve_json(common | other).key == resolve_json(operation.descriptor.to_json()).key


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("concat", SRC | {"src_2": tensor(2, 6)}, "src_2: concat needs sources with no gap, but there is no src_1"),
        ("concat", SRC | {"src_1": tensor(2, 5)}, "on all axes but 0; got [2, 5]"),
        ("concat", SRC | {"src_1": tensor(2), "axis": 1}, "on all axes but 1; got [2]"),
        ("concat", SRC | {"src_64": tensor(2, 6)}, "src_64"),
        ("concat", {"src": tensor()}, "axis 0 is outside dims []"),
        ("sum", SRC | {"src_1": tensor(1, 6)}, "src_1: sum needs the dims of src"),
        ("sum", SRC | {"scales": {"src_1": {}}}, "takes scales for src, got"),
        ("sum", SRC | {"scales": {"src": {"mask": 1}}}, "takes mask 0"),
        ("reshape", SRC, "reshape needs dst.dims"),
        ("reshape", SRC | {"dst": tensor(11)}, "needs the 12 elements of [2, 6], got dims [11]"),
        ("broadcast", SRC | {"dst": tensor(4, 6)}, "needs dims that broadcast to [4, 6]"),
        ("slice", SRC | {"steps": [1, 0]}, "steps other than 0"),
        ("slice", SRC | {"stops": [1, 1, 1]}, "more stops"),
        ("pad", SRC | {"padding_l": [1]}, "an entry for each axis"),
        ("pad", SRC | {"padding_l": [-2, 0]}, "crop no more"),
        ("pad", SRC | {"padding_l": [2, 0], "mode": "reflect"}, "below the size"),
        ("pad", SRC | {"padding_l": [2, 0], "padding_r": [-1, 0], "mode": "circular"}, "the cropped size"),
        ("pad", SRC | {"padding_l": [1, 0], "mode": "reflect", "value": 1}, "only constant padding has a value"),
        ("pad", {"src": tensor(0), "padding_l": [1], "mode": "replicate"}, "an element to replicate"),
        ("pad", {"src": tensor(*[1] * 6), "padding_l": [1] * 6, "mode": "replicate"}, "at most 5 axes"),
        ("fill", {}, "fill needs dst.dims"),
        ("fill", {"dst": tensor(1), "value": "one"}, "value"),
        ("iota", {"dst": tensor(3), "step": 2**62}, "within s64"),
        ("iota", {"dst": tensor(3), "step": 0.5}, "whole numbers"),
        ("iota", {"dst": tensor(3, dtype="f32"), "start": "NaN"}, "finite"),
    ],
)
def test_refusals(kind, fields, message):
    with pytest.raises(InvalidArguments, match=re.escape(message)):
        resolve_json({"kind": kind, **fields})
