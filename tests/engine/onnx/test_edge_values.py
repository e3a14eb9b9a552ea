"""Overflow, infinities and zero divisors, against ONNX Runtime. A folded op must give what the device gives."""

import numpy as np
import pytest

import tensorwire as tw

from .models import assert_like_reference, kinds, normal, saved


@pytest.fixture(params=["on the device", "folded"])
def check_both(request, check):
    def check_both(*body, results="float", opset=18, **operands):
        inputs = {"unused": normal(1), "weights": operands} if request.param == "folded" else operands
        check(*body, results=results, opset=opset, **inputs)

    return check_both


def test_int32_wraps_around_but_its_reductions_saturate(check_both):
    a, b = np.int32([2**31 - 1, -(2**31), 5000, -7, 2**31 - 1]), np.int32([2, 3, 1000003, 2, 9])
    nodes = ["Add(a, b)", "Sub(a, b)", "Mul(a, b)", "Neg(a)", "Abs(a)", "Div(a, b)", "Mod <fmod = 1> (a, b)"]
    nodes += ["MatMul(a, b)", "CumSum(a, axis)", "ReduceSum(a)", "ReduceProd(b)", "ReduceMean(a)"]
    check_both(*(f"y{n} = {node}" for n, node in enumerate(nodes)), results="int32", a=a, b=b, axis=np.array(0))


def test_casts_of_floats_out_of_range(check_both):
    x = np.float32([300.7, -1, -200.7, 3e9, -3e9, 1e20, np.inf, np.nan])
    casts = [f"_{to} = Cast <to = {to}> (x)" for to in (2, 3, 6, 7)]
    check_both(*casts, *(f"y{to} = Cast <to = 7> (_{to})" for to in (2, 3, 6, 7)), results="int64", x=x)


def test_doubles_keep_their_digits(check):
    body = "a = Sub(x, start)", "_e = Sqrt(x)", "b = Mul(_e, tenth)", "c = ReduceMean(x)", "d = MatMul(x, x)"
    weights = {"start": np.float64([1.7e9]), "tenth": np.float64(0.1)}
    check(*body, results="double", weights=weights, tolerance=1e-14, x=1.7e9 + np.float64([0, 1, 30]))


def test_a_double_log_softmax_is_fused_too(session, tmp_path):
    text = """(double[1, 2] x) => (double[] y) { top = ReduceMax(x)  shifted = Sub(x, top)  e = Exp(shifted)
        total = ReduceSum(e)  log = Log(total)  y = Sub(shifted, log) }"""
    y = session.load_onnx(saved(tmp_path / "m.onnx", text))([[0, -40]])["y"].numpy()
    np.testing.assert_allclose(y, [[-np.exp(-40), -40]], 1e-12)


def test_integers_with_floating_steps(check_both):
    x, halves = np.int32([2**24 + 1, 0]), np.float32([0.5, 2.5])
    check_both("a = ReduceL2(x)", "b = Pow(x, halves)", results="int32", x=x, halves=halves)


def test_clip_and_powers(check_both):
    zero, six, three = (np.array(number, np.float32) for number in (0, 6, 3))
    body = "a = Clip(x, zero, six)", "b = Clip(x, zero)", "c = Pow(x, three)", "d = Cosh(x)"
    for node in body:
        check_both(node, x=np.float32([-2, 1, 7, np.inf]), zero=zero, six=six, three=three)


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_an_integer_divided_by_zero_is_an_error(session, tmp_path, operator):
    text = f"(int64[2] a, int64[2] b) => (int64[] y) {{ y = {operator}(a, b) }}"
    model = session.load_onnx(saved(tmp_path / "m.onnx", text))
    with pytest.raises(tw.CheckFailed, match="division by zero"):
        model([5, 5], [2, 0])["y"].numpy()
    assert model([5, 5], [2, 1])["y"].numpy().tolist() == ([2, 5] if operator == "Div" else [1, 0])
    with pytest.raises(tw.InvalidArguments, match="division by zero"):
        session.load_onnx(saved(tmp_path / "m.onnx", text, b=np.int64([2, 0])))


@pytest.mark.parametrize("group", [1, 2])
def test_integer_convolution_is_exact_beyond_f32(check, group):
    random = np.random.default_rng(0)
    x, w = (random.integers(200, 256, dims, np.uint8) for dims in [(1, 512, 3, 3), (2, 512 // group, 3, 3)])
    node = f"y = ConvInteger <pads = [1, 1, 1, 1], group = {group}> (x, w, p, q)"
    check(node, results="int32", x=x, w=w, p=np.array(3, np.uint8), q=np.array(8, np.uint8))


def test_integer_resize_drops_the_fraction(check):
    weights = {"scales": np.float32([1, 1, 1, 2])}
    check(
        'y = Resize <mode = "linear"> (x, "", scales)', results="uint8", weights=weights, x=np.uint8([[[[0, 3, 10]]]])
    )


def test_padding_crops_first(check):
    check('y = Pad <mode = "wrap"> (x, pads)', opset=19, weights={"pads": [-2, 4]}, x=normal(5))


def test_an_empty_sequence_ends_in_zeros(check):
    inputs = {"x": normal(2, 2, 1), "w": normal(1, 1, 1), "lengths": np.int32([0, 2]), "h": normal(1, 2, 1)}
    check('y, last = RNN <hidden_size = 1> (x, w, w, "", lengths, h)', **inputs)


@pytest.mark.parametrize("weights", ["weights", "zeroed"])
def test_a_wholly_masked_row_of_fused_attention(any_session, tmp_path, weights):
    text = f"""(float[2, 3, 4] q, float[2, 4, 3] k, float[3, 3] mask) => (float[] y) <float zero = {{0}}> {{
        scores = MatMul(q, k)  masked = Add(scores, mask)  weights = Softmax <axis = -1> (masked)
        is_nan = IsNaN(weights)  zeroed = Where(is_nan, zero, weights)  y = MatMul({weights}, q) }}"""
    inputs = {"q": normal(2, 3, 4), "k": normal(2, 4, 3), "mask": np.triu(np.full((3, 3), -np.inf, np.float32))}
    path = saved(tmp_path / "m.onnx", text)
    assert "attention" in kinds(path, inputs)
    assert_like_reference(any_session.load_onnx(path), path, inputs)
