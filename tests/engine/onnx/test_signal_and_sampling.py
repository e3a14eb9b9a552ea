"""Cases that ONNX's node tests lack, against ONNX Runtime and NumPy."""

import numpy as np
import pytest

from .models import assert_close, normal, saved


@pytest.mark.parametrize("length", [1, 7, 521, 3000])
def test_fourier_transforms(session, tmp_path, length):
    text = """(float[2, n, 1] x, int64 length) => (float[] half, float[] whole, float[] back) {
        half = DFT <onesided = 1> (x)  back = DFT <onesided = 1, inverse = 1> (half, length)  whole = DFT(half) }"""
    x = normal(2, length, 1)
    got = session.load_onnx(saved(tmp_path / "m.onnx", text, 20))(x, length)
    half = np.fft.rfft(x, axis=1)
    assert_close(got["half"], half.view(np.float32))
    assert_close(got["whole"], np.fft.fft(half, axis=1).view(np.float32))
    assert_close(got["back"], x)


def test_short_time_fourier_transform(check):
    check("y = STFT(x, step, window)", weights={"step": 5, "window": normal(20)}, x=normal(2, 64, 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside_the_image(check, mode, corners):
    lines = (
        f'{rule} = GridSample <mode = "{mode}", padding_mode = "{rule}", align_corners = {corners}> (x, grid)'
        for rule in ("zeros", "border", "reflection")
    )
    check(*lines, opset=20, x=normal(2, 3, 4, 5), grid=normal(2, 6, 7, 2) * 1.5)


def test_determinants_with_pivoting(check):
    x = normal(4, 6, 6)
    x[1, 0, 0] = x[2, :, 3] = 0
    check("y = Det(x)", x=x)


@pytest.mark.parametrize("order", [0, 1])
def test_the_indices_of_a_pooling(check, order):
    check(
        f"_y, i = MaxPool <kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 0, 1], storage_order = {order}> (x)",
        results="int64",
        x=normal(2, 3, 5, 6),
    )


def test_multinomial_draws_by_the_probabilities(session, tmp_path):
    path = saved(
        tmp_path / "m.onnx", "(float[2, 3] x) => (int32[] y) { y = Multinomial <sample_size = 9000, seed = 1.0> (x) }"
    )
    shares = np.float32([[0.2, 0.5, 0.3], [0.9, 1e-30, 0.1]])
    drawn = session.load_onnx(path)(np.log(shares) + 3)["y"].numpy()
    assert_close(np.float32([np.bincount(row) / 9000 for row in drawn]), shares, 0.02)
