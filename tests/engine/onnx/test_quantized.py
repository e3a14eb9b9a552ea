"""Models as ONNX Runtime's quantizers write them, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from .models import assert_like_reference, normal, parsed, reference, saved

NETWORK = """(float[2, 4, 8, 8] x) => (float[2, 6] y) {
    a = Conv <pads = [1, 1, 1, 1], group = 2> (x, filters, bias)  b = LeakyRelu(a)  c = Sigmoid(a)  d = Mul(b, c)
    e = Add(d, x)  f = Concat <axis = 1> (e, b)  g = AveragePool <kernel_shape = [3, 3]> (f)  h = GlobalAveragePool(g)
    i = Flatten(h)  j = Gemm <transB = 1> (i, w, shift)  k = MatMul(j, v)  y = Softmax(k) }"""
WEIGHTS = {
    "filters": normal(4, 2, 3, 3) / 3,
    "bias": normal(4),
    "w": normal(5, 8),
    "shift": normal(5),
    "v": normal(5, 6) / 3,
}
X = {"x": normal(2, 4, 8, 8)}


class Examples(quantization.CalibrationDataReader):
    def __init__(self):
        self._examples = iter([X])

    def get_next(self):
        return next(self._examples, None)


def bytes_of(*dims):
    return np.random.default_rng(dims).integers(256, size=dims, dtype=np.uint8)


@pytest.mark.opencl_sample()
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_each_step_of_a_static_quantization(any_session, tmp_path, form, per_channel):
    path, source = tmp_path / "q.onnx", saved(tmp_path / "m.onnx", NETWORK, **WEIGHTS)
    options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}  # or ONNX Runtime overflows
    quantization.quantize_static(
        source, path, Examples(), quantization.QuantFormat[form], per_channel=per_channel, **options
    )
    model = onnx.load(path)
    steps = [node for node in model.graph.node if node.op_type.startswith("Q")]
    assert form == "QDQ" or len({node.op_type for node in steps}) == 12
    model.graph.output.extend(onnx.helper.make_tensor_value_info(node.output[0], 2, None) for node in steps)
    onnx.save(model, path)
    got, expected = any_session.load_onnx(path)(X), reference(path, X)
    for node in steps:  # a number near a tie may round the other way
        errors = abs(got[node.output[0]].numpy().astype(int) - expected[node.output[0]])
        assert errors.max() <= 1 and errors.mean() < 0.02, node.op_type


def test_dynamic_quantization(session, tmp_path):
    path = tmp_path / "q.onnx"
    quantization.quantize_dynamic(
        saved(tmp_path / "m.onnx", NETWORK, **WEIGHTS), path, weight_type=quantization.QuantType.QUInt8
    )
    assert_like_reference(session.load_onnx(path), path, X)


def test_fused_integer_products(check):
    check(
        "a = com.microsoft.DynamicQuantizeMatMul(x, w, scales, zeros, bias)",
        "b = com.microsoft.MatMulIntegerToFloat(whole, w, scale, scales, zero, zeros, bias)",
        "c = com.microsoft.QAttention <num_heads = 2> (whole, w, bias, scale, scales, ends, zero, zeros)",
        weights={"w": bytes_of(16, 24), "scales": abs(normal(24)) / 99, "zeros": bytes_of(24), "bias": normal(24)},
        x=normal(2, 3, 16),
        whole=bytes_of(2, 3, 16),
        scale=np.float32([0.002]),
        zero=np.uint8([120]),
        ends=np.int32([2, 3]),
    )


@pytest.mark.parametrize(("bits", "zeros"), [(4, '""'), (4, "packed"), (4, "floats"), (8, "packed"), (2, '""')])
def test_weights_of_a_few_bits(check, bits, zeros):
    weights = {"w": bytes_of(120, 5, 2 * bits), "scales": normal(600), "bias": normal(120)}
    check(
        f"y = com.microsoft.MatMulNBits <K = 70, N = 120, bits = {bits}, block_size = 16> "
        f'(x, w, scales, {zeros}, "", bias)',
        weights=weights | {"packed": bytes_of(120 * -(-5 * bits // 8)), "floats": normal(120, 5).ravel() + 8},
        x=normal(2, 3, 70),
    )


def test_a_quantized_lstm(check):
    """ONNX Runtime also rounds the activations to 8 bits."""
    check(
        'y, h, c = com.microsoft.DynamicQuantizeLSTM <hidden_size = 4, direction = "bidirectional"> '
        '(x, w, r, b, "", "", "", "", scales, zeros, scales, zeros)',
        weights={"w": bytes_of(2, 6, 16), "r": bytes_of(2, 4, 16), "b": normal(2, 32)}
        | {"scales": np.float32([0.003, 0.002]), "zeros": np.uint8([128, 120])},
        tolerance=0.01,
        x=normal(5, 2, 6),
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int16])
def test_constants_of_other_widths_are_dequantized(check, dtype):
    weights = {"w": bytes_of(64, 70).astype(dtype), "zeros": bytes_of(4, 70).astype(dtype), "scales": normal(4, 70)}
    body = "_w = DequantizeLinear <axis = 0, block_size = 16> (w, scales, zeros)", "y = MatMul(x, _w)"
    check(*body, opset=21, weights=weights, x=normal(3, 64))


def test_4_bit_constants_in_an_external_file(session, tmp_path):
    text, path = "(float scale) => (float[] y) { y = DequantizeLinear(w, scale) }", tmp_path / "m.onnx"
    weights = bytes_of(3, 7).astype(ml_dtypes.int4)
    onnx.save(parsed(text, 21, w=weights), path, save_as_external_data=True, size_threshold=0)
    assert (session.load_onnx(path)(2)["y"].numpy() == 2 * weights.astype(int)).all()


@pytest.mark.parametrize("counts_padding", [0, 1])
def test_a_quantized_average_over_windows_that_overhang(check, counts_padding):
    window = f"kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 1, 0], count_include_pad = {counts_padding}"
    check(
        f"y = com.microsoft.QLinearAveragePool <ceil_mode = 1, {window}> (x, scale, zero, finer, zero)",
        results="uint8",
        weights={"scale": np.float32(0.1), "finer": np.float32(0.0713), "zero": np.uint8(3)},
        x=np.arange(48, dtype=np.uint8).reshape(1, 2, 4, 6),
    )
