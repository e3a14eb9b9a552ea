"""`compute_dtype` leaves an ONNX model's positions and casts in f32, and its patterns are still found."""

import numpy as np
import pytest

from .models import assert_like_reference, kinds, normal, saved

pytestmark = pytest.mark.parametrize("narrow", ["bf16", "f16"])

RATES = (10_000 ** -np.linspace(0, 1, 16)).astype(np.float32)


@pytest.mark.parametrize(
    "angles",
    [
        'a = Einsum<equation="i,j->ij">(p, rates)',
        "axis = Constant<value_ints=[1]>() column = Unsqueeze(p, axis) a = MatMul(column, row)",
        "shape = Constant<value_ints=[-1, 2]>() pairs = Reshape(p, shape) a = Gemm<transB=1>(pairs, grid)",
    ],
)
@pytest.mark.parametrize("dtype", ["int64", "float"])
def test_positions(session, tmp_path, narrow, dtype, angles):
    text = f"({dtype}[n] ids) => (float[m, k] y) {{ p = Cast<to=1>(ids) {angles} y = Cos(a) }}"
    path = saved(tmp_path / "model.onnx", text, rates=RATES, row=RATES[None], grid=RATES.reshape(8, 2))
    ids = np.arange(2048, dtype=np.int64 if dtype == "int64" else np.float32)
    assert_like_reference(session.load_onnx(path, compute_dtype=narrow), path, {"ids": ids}, 1e-3)


def test_a_cast_to_float_holds(session, tmp_path, narrow):
    text = """(float[1, 2] x) => (float[1, 2] y) {
        product = MatMul(x, w)  h = Cast<to=1>(product)  squares = Mul(h, h)
        mean = ReduceMean(squares)  root = Sqrt(mean)  y = Div(h, root)
    }"""
    path = saved(tmp_path / "model.onnx", text, w=np.eye(2, dtype=np.float32))
    inputs = {"x": np.array([[896, -320]], np.float32)}
    assert_like_reference(session.load_onnx(path, compute_dtype=narrow), path, inputs)


def test_patterns_see_through_casts(session, tmp_path, narrow):
    text = """(float[2, 3, 4] x) => (float[2, 3, 4] y) {
        wide = Cast<to=1>(x)  squares = Mul(wide, wide)  mean = ReduceMean(squares, last)  sum = Add(mean, epsilon)
        root = Sqrt(sum)  unit = Div(x, root)  back = Cast<to=1>(unit)  y = Mul(gain, back)
    }"""
    path = saved(tmp_path / "model.onnx", text, last=np.array([-1]), epsilon=np.array(1e-6, "f"), gain=normal(4))
    inputs = {"x": normal(2, 3, 4)}
    assert kinds(path, inputs) == ["layer_normalization"]
    assert_like_reference(session.load_onnx(path, compute_dtype=narrow), path, inputs)
