"""Integer arithmetic on tensors is NumPy's."""

import numpy as np
import pytest

import tensorwire as tw


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.int64])
def test_arithmetic_is_exact_and_wraps_around(session, dtype):
    def formulas(a, b):
        return [a + b, b - a, a * a, -a, abs(a), b**b, a**3, a // b, a % b]

    bounds = np.iinfo(dtype)
    a, b = np.array([bounds.max, bounds.min, 100], dtype), np.array([9, 3, 19], dtype)
    for ours, theirs in zip(formulas(session.upload(a), session.upload(b)), formulas(a, b), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_division_by_zero_is_an_error(session):
    x = session.upload([5, 0])
    with pytest.raises(tw.CheckFailed, match="division by zero"):
        (5 // x).numpy()
    with pytest.raises(tw.InvalidArguments, match="division by zero"):
        x % 0


def test_a_number_must_fit_the_tensor_that_it_fills(session):
    x = session.upload(np.uint8([5, 0]))
    assert tw.ops.full_like(x, 2.7).numpy().tolist() == [2, 2]
    for fill in (tw.ops.full_like, lambda x, n: tw.ops.where(x > 0, n, x), lambda x, n: tw.ops.pad(x, [1], value=n)):
        with pytest.raises(tw.InvalidArguments, match="u8 cannot hold 300"):
            fill(x, 300)
