"""Integer powers, wrapping and products, against NumPy's and PyTorch's own integers."""

import numpy as np
import pytest
import torch

from tensorwire_engine.core.errors import InvalidArguments
from tests.engine.harness import NUMPY, run

from .gradients import gradients

EXTREMES = np.array([0, 1, -1, 127, 128, -129, 300, 2**31, -(2**31) - 1, 5000 * 1000003, 2**63 - 1, -(2**63)])


def test_whole_powers_are_exact(engine_name):
    bases, exponents = (
        np.array([[9, 0, 1, -1, 2, -3, 2**40 + 1]]).T,
        np.array([[9, 0, 1, 2, 39, 64, 2**62 + 1, -1, -2]]),
    )
    got = run(engine_name, {"kind": "binary", "algorithm": "pow"}, src=bases, src_1=exponents)["dst"]
    assert got[0, 0] == 387420489
    np.testing.assert_array_equal(got, torch.tensor(bases) ** torch.tensor(exponents))


def test_real_powers_and_their_gradients():
    base, exponent = torch.meshgrid(torch.tensor([0, 1, -2, 0.5, 3]), torch.tensor([0, 1, -1, 2, 0.5]), indexing="ij")
    base, exponent = base.clone().requires_grad_(), exponent.clone().requires_grad_()
    (power := base**exponent).sum().backward()
    inputs = {"src": base.detach().numpy(), "src_1": exponent.detach().numpy()}
    upstream = {"diff_dst": np.ones((5, 5), np.float32)}
    outputs, got = gradients("cpu", {"kind": "binary", "algorithm": "pow"}, inputs, upstream, list(inputs))
    np.testing.assert_allclose(outputs["dst"], power.detach(), 1e-6)
    np.testing.assert_allclose(got["src"], base.grad, 1e-6)
    np.testing.assert_allclose(got["src_1"], exponent.grad, 1e-6)


@pytest.mark.parametrize("dtype", ["u8", "s8", "s32", "s64"])
def test_a_cast_wraps_when_asked(engine_name, dtype):
    got = run(engine_name, {"kind": "reorder", "wrap": True, "dst": {"dtype": dtype}}, src=EXTREMES)["dst"]
    np.testing.assert_array_equal(got, EXTREMES.astype(NUMPY[dtype]))


@pytest.mark.parametrize("dtype", ["u8", "s8", "s32", "s64"])
@pytest.mark.parametrize(("algorithm", "reference"), [("add", np.add), ("sub", np.subtract), ("mul", np.multiply)])
def test_arithmetic_wraps_when_asked(dtype, algorithm, reference):
    values = EXTREMES.astype(NUMPY[dtype])
    got = run("cpu", {"kind": "binary", "algorithm": algorithm, "wrap": True}, src=values[:, None], src_1=values[None])
    np.testing.assert_array_equal(got["dst"], reference(values[:, None], values[None]))


def test_reals_do_not_wrap():
    with pytest.raises(InvalidArguments, match="only between whole numbers"):
        run("cpu", {"kind": "reorder", "wrap": True, "dst": {"dtype": "u8"}}, src=[300])


def test_wide_integers_multiply_exactly(engine_name):
    left, right = (np.random.default_rng(0).integers(-(2**40), 2**40, dims) for dims in [(5, 300), (300, 7)])
    got = run(engine_name, {"kind": "matmul", "dst": {"dtype": "s64"}}, src=left, weights=right)["dst"]
    np.testing.assert_array_equal(got, left @ right)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_with_both_zero_points_is_exact(engine_name, groups):
    numbers = np.random.default_rng(groups)
    image = numbers.integers(200, 256, (1, 256 * groups, 4, 4), np.uint8)
    weights = numbers.integers(200, 256, (4, 256, 3, 3), np.uint8)
    image_zero, weights_zero = np.array([3], np.int32), np.array([0, 1, 2, 7], np.int32)
    centred = image - image_zero, weights - weights_zero[:, None, None, None]
    expected = torch.conv2d(*(torch.tensor(own).double() for own in centred), padding=1, groups=groups)
    assert expected.max() > 2**26
    zero_points = {"src": {}, "weights": {"mask": 3}}
    descriptor = {"kind": "convolution", "padding_l": 1, "zero_points": zero_points, "dst": {"dtype": "s32"}}
    grouped = weights.reshape(groups, -1, 256, 3, 3)
    got = run(
        engine_name,
        descriptor,
        src=image,
        weights=grouped,
        zero_points_src=image_zero,
        zero_points_weights=weights_zero,
    )
    np.testing.assert_array_equal(got["dst"], expected)
