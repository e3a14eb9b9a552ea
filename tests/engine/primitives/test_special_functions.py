"""Inverse trigonometric, inverse hyperbolic and gamma functions against PyTorch's in float64, over all of f32."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from ..harness import run

INF, NAN = np.inf, np.nan
_BESIDE = np.concatenate([np.geomspace(1e-7, 0.5, 40), -np.geomspace(1e-7, 0.5, 40)])
_SIZES = np.concatenate([np.geomspace(1e-30, 1e35, 200), np.linspace(0, 12, 385), 1 + _BESIDE, 2 + _BESIDE, [INF, NAN]])
EVERYWHERE = np.concatenate([_SIZES, -_SIZES]).astype(np.float32)
TOLERANCES = {np.float32: 2e-6, np.float64: 1e-14}
NAMES = ["asin", "acos", "atan", "asinh", "acosh", "atanh", "erfc", "lgamma", "digamma"]


def assert_near(found, expected, floor, tolerance):
    """Relative to each value or, beside a zero that no float hits exactly, to `floor`."""
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(expected.astype(found.dtype))
        assert_array_equal(found[~is_finite], expected[~is_finite].astype(found.dtype))
    scale = np.maximum(abs(expected), floor)[is_finite]
    assert_allclose(found[is_finite] / scale, expected[is_finite] / scale, rtol=0, atol=tolerance)


@pytest.mark.opencl_sample(0, 7)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.exhaustive)])
def test_values_and_slopes(engine_name, name, dtype):
    src, op = EVERYWHERE.astype(dtype), {"kind": "eltwise", "algorithm": name}
    if "gamma" in name:  # just above a negative pole, PyTorch's digamma rounds its argument and keeps only 9 digits
        src = src[~((src < 0) & (abs(np.nan_to_num(src) % 1 - 0.05) < 0.05 - 1e-9))]
    x = torch.tensor(src, dtype=torch.float64, requires_grad=True)
    y = getattr(torch, name)(x)
    has_zeros = name == "digamma" or (name == "lgamma" and src < 0)
    floor, tolerance = np.where(has_zeros, 4, 1e-30), TOLERANCES[dtype] * (8 if name == "erfc" else 1)
    assert_near(run(engine_name, op, src=src)["dst"], y.detach().numpy(), floor, tolerance)

    (slopes,) = torch.autograd.grad(y.sum(), x)
    # PyTorch's own slopes cancel beside ±1, and its trigamma has 9 digits.
    usual = (abs(abs(src) - 1) > 1e-2) & (abs(src) < 1e6) & (abs(src) > 1e-15) & ((src > 0) | (src != np.rint(src)))
    found = run(engine_name, op | {"prop": "backward"}, src=src, diff_dst=np.ones_like(src))["diff_src"]
    tolerance = max(8 * TOLERANCES[dtype], 1e-8 if name == "digamma" else 0)
    assert_near(found[usual], slopes.numpy()[usual], 1 if name == "lgamma" else 1e-30, tolerance)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.exhaustive)])
def test_atan2_in_every_octant_and_on_its_edges(engine_name, dtype):
    sizes = np.array([0, 1e-20, 0.1, 0.26, 0.7, 1, 1.3, 3, 1e10, INF, NAN], dtype)
    y, x = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    found, expected = (
        run(engine_name, {"kind": "binary", "algorithm": "atan2"}, src=y, src_1=x)["dst"],
        np.arctan2(y, x),
    )
    assert_allclose(found, expected, rtol=TOLERANCES[dtype] / 4)
    assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))
