"""Trigonometry, erf, logic, and the whole-number arithmetic from which masks and positions are built."""

import itertools
import math
import operator

import numpy as np
import pytest
import torch

from tests.engine.bounds import FLUSHED, ULP
from tests.engine.harness import NUMPY, run
from tests.engine.primitives.test_eltwise import EVERYWHERE

LEAST, MOST = -(2**63), 2**63 - 1


def eltwise(algorithm, **fields):
    return {"kind": "eltwise", "algorithm": algorithm, **fields}


def binary(algorithm, **fields):
    return {"kind": "binary", "algorithm": algorithm, **fields}


def pairs(values, dtype):
    left, right = np.array(list(itertools.product(values, values)), NUMPY[dtype]).T
    return {"src": left.copy(), "src_1": right.copy()}


def exercise(engine):
    for algorithm in ("floor_div", "remainder", "xor"):
        for dtype in ("f32", "s64"):
            run(engine, binary(algorithm), **pairs([LEAST, -1, 0], dtype))
    for algorithm in ("sin", "cos", "erf", "floor"):
        run(engine, eltwise(algorithm), src=[1, 2, 3])
        run(engine, eltwise(algorithm, prop="backward"), src=[1, 2, 3], diff_dst=[1, 2, 3])


# The bounds are those that OpenCL promises: 4 ulps for sin and cos, 16 for erf.
@pytest.mark.parametrize(("algorithm", "ulps"), [("sin", 4), ("cos", 4), ("erf", 16), ("floor", 0), ("neg", 0)])
def test_functions_and_slopes_over_all_of_f32(engine_name, algorithm, ulps):
    src = np.concatenate([EVERYWHERE, np.arange(1, 400) * (math.pi / 2), [np.nan]]).astype(np.float32)
    x = torch.tensor(src.astype(np.float64), requires_grad=True)
    y = getattr(torch, algorithm)(x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    as_post_op = binary("mul", post_ops=[eltwise(algorithm)])
    for outputs in (run(engine_name, eltwise(algorithm), src=src), run(engine_name, as_post_op, src=src, src_1=[1])):
        np.testing.assert_allclose(outputs["dst"], y.detach(), rtol=ulps * ULP, atol=FLUSHED)
    found = run(engine_name, eltwise(algorithm, prop="backward"), src=src, diff_dst=np.ones_like(src))["diff_src"]
    rounded_square = np.minimum(np.abs(src), 11) ** 2 / 2 if algorithm == "erf" else 0  # is an exponent there
    close = np.isclose(found, slope, rtol=np.nan_to_num(ulps + rounded_square) * ULP, atol=FLUSHED, equal_nan=True)
    assert close.all(), src[~close]


EXACT = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "ge", "gt", "le", "lt", "eq", "ne")},
    "floor_div": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "max": max,
    "min": min,
    "xor": lambda a, b: bool(a) != bool(b),
}


@pytest.mark.parametrize(
    ("engine", "algorithm", "dtype"),
    [
        *itertools.product(["cpu"], EXACT, ["s32", "s64"]),
        *(pytest.param("opencl", name, "s64", marks=pytest.mark.opencl) for name in ("floor_div", "remainder", "xor")),
    ],
)
def test_whole_numbers_wrap_at_64_bits_and_then_saturate(engine, algorithm, dtype):
    low, high = np.iinfo(NUMPY[dtype]).min, np.iinfo(NUMPY[dtype]).max
    inputs = pairs([low, low + 1, -(2**24) - 1, -7, -2, -1, 0, 1, 2, 6, 2**24 + 1, high - 1, high], dtype)
    exact = map(EXACT[algorithm], inputs["src"].tolist(), inputs["src_1"].tolist())
    expected = [min(max((value - LEAST) % 2**64 + LEAST, low), high) for value in exact]
    assert run(engine, binary(algorithm), **inputs)["dst"].tolist() == expected


@pytest.mark.parametrize(
    ("algorithm", "reference"), [("floor_div", torch.floor_divide), ("remainder", torch.remainder)]
)
def test_floor_division_of_reals(engine_name, algorithm, reference):
    inputs = pairs([-np.inf, -1e4, -7.5, -1, -0.1, 0, 0.1, 0.3, 1, 2.5, 6, 12345.678, np.inf, np.nan], "f32")
    expected = reference(*map(torch.tensor, inputs.values()))
    np.testing.assert_array_equal(run(engine_name, binary(algorithm), **inputs)["dst"], expected)


@pytest.mark.parametrize(("dtype", "values"), [("bool", [False, True]), ("f32", [0, -0.0, 0.25, -2, np.nan])])
def test_logic(engine_name, dtype, values):
    inputs, truths = pairs(values, dtype), {"dtype": "bool"}
    for name in ("and", "or", "xor"):
        expected = getattr(np, f"logical_{name}")(*inputs.values())
        np.testing.assert_array_equal(run(engine_name, binary(name, dst=truths), **inputs)["dst"], expected)
    found = run(engine_name, eltwise("not", dst=truths), src=inputs["src"])["dst"]
    np.testing.assert_array_equal(found, np.logical_not(inputs["src"]))
    rows = np.stack([*inputs.values()], axis=1)
    for name in ("any", "all"):
        op = {"kind": "reduction", "algorithm": name, "dst": {"dims": [len(rows), 1], **truths}}
        np.testing.assert_array_equal(run(engine_name, op, src=rows)["dst"], getattr(np, name)(rows, 1, keepdims=True))


def test_exact_negation_and_magnitude(engine_name):
    wide = np.array([-MOST, -(2**53) - 1, 0, 2**40 + 1], np.int64)
    assert run(engine_name, eltwise("neg"), src=wide)["dst"].tolist() == (-wide).tolist()
    assert run(engine_name, eltwise("abs"), src=wide)["dst"].tolist() == np.abs(wide).tolist()
    narrow = np.array([-(2**31), 2**24 + 1], np.int32)
    assert run(engine_name, eltwise("neg"), src=narrow)["dst"].tolist() == [2**31 - 1, -(2**24) - 1]
    assert run(engine_name, eltwise("abs"), src=narrow)["dst"].tolist() == [2**31 - 1, 2**24 + 1]


def test_whole_products_are_exact_or_saturate(engine_name):
    rows = [[16777217, 3, -1], [2**31 - 1, 2**31 - 1, 2**31 - 1], [-(2**30), 2**30, 2**30], [2**30, 2**30, 0]]
    op = {"kind": "reduction", "algorithm": "mul", "dst": {"dims": [4, 1]}}
    assert run(engine_name, op, src=np.int32(rows))["dst"].ravel().tolist() == [-50331651, 2**31 - 1, -(2**31), 0]
    op["dst"] = {"dims": [1]}
    assert run(engine_name, op, src=np.int64([2**31 + 1, 2**31 - 1]))["dst"].tolist() == [2**62 - 1]
