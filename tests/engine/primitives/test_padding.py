"""A tap in the padding adds nothing, even with an infinite or NaN weight, as in oneDNN and ONNX Runtime."""

import numpy as np
import pytest
import torch

from tests.engine.harness import run

RELU = {"kind": "eltwise", "algorithm": "relu"}


def terms(size, stride):
    """`[pixel, window, tap]` is true where a 1-D window of 3 taps and a padding of 1 reads that pixel."""
    pixel, window, tap = np.ogrid[:size, : (size - 1) // stride + 1, :3]
    return pixel == window * stride + tap - 1


def reference(direction, stride, image, weights, result):
    """Lists the terms `[N, G, O, I, pixel, window, tap]`, and adds those that exist."""
    x, w, y = (
        image[:, :, None, :, :, None, None],
        weights[None, ..., None, None, :],
        result[:, :, :, None, None, :, None],
    )
    left, right, axes = {"forward": (x, w, (3, 4, 6)), "data": (y, w, (2, 5, 6)), "weights": (x, y, (0, 4, 5))}[
        direction
    ]
    with np.errstate(invalid="ignore"):
        return np.where(terms(image.shape[-1], stride), left * right, 0).sum(axes)


def check(engine, direction, groups, channels, stride=1, size=6, poison=np.inf, **fields):
    numbers, windows = np.random.default_rng(0), (size - 1) // stride + 1
    shapes = [(2, groups, channels, size), (groups, channels, channels, 3), (2, groups, channels, windows)]
    image, weights, result = (numbers.integers(1, 5, dims).astype(np.float32) for dims in shapes)
    if direction == "weights":
        result[1, -1, -1, 0] = poison
    else:
        weights[-1, -1, -1, 0] = poison
    src, diff_dst = (own.reshape(2, -1, own.shape[-1]) for own in (image, result))
    descriptor = {"kind": "convolution", "padding_l": 1, "strides": stride, **fields}
    descriptor |= {"src": {"dims": src.shape}, "weights": {"dims": weights.shape}}
    inputs = {
        "forward": {"src": src, "weights": weights},
        "data": {"diff_dst": diff_dst, "weights": weights},
        "weights": {"src": src, "diff_dst": diff_dst},
    }[direction]
    prop = "forward_inference" if direction == "forward" else f"backward_{direction}"
    (got,) = run(engine, descriptor | {"prop": prop}, **inputs).values()
    wanted = reference(direction, stride, image, weights, result).reshape(got.shape)
    assert not np.isfinite(wanted).all()
    np.testing.assert_array_equal(got, wanted if got.dtype == np.float32 else wanted.clip(max=255))


@pytest.mark.parametrize("engine", ["numpy", "cpu"])
@pytest.mark.parametrize("direction", ["forward", "data", "weights"])
@pytest.mark.parametrize(("groups", "channels"), [(1, 1), (3, 1), (2, 3)])
def test_on_the_host(engine, direction, groups, channels):
    for stride, size in [(1, 6), (2, 7), (1, 1 + 40 * channels)]:
        for poison in (np.inf, np.nan):
            check(engine, direction, groups, channels, stride, size, poison)


@pytest.mark.opencl
@pytest.mark.parametrize(("direction", "channels"), [("forward", 1), ("data", 3), ("weights", 3)])
def test_on_opencl(direction, channels):
    check("opencl", direction, 2, channels)


@pytest.mark.parametrize("fields", [{"post_ops": [RELU]}, {"dst": {"dtype": "u8"}}])
def test_the_epilogue_does_not_hide_it(fields):
    check("cpu", "forward", 2, 3, **fields)


@pytest.mark.parametrize("stride", [1, 2, 70])  # the last has too many phases, and takes the general implementation
def test_a_deconvolution_spreads_it_only_where_it_reaches(stride):
    src, weights = torch.ones(1, 2, 3), torch.ones(2, 2, 80)
    weights[0, 0, 75] = torch.inf
    got = run("cpu", {"kind": "deconvolution", "strides": stride}, src=src.numpy(), weights=weights.numpy())["dst"]
    np.testing.assert_array_equal(got, torch.conv_transpose1d(src, weights.transpose(0, 1), stride=stride))
