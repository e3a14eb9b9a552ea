"""What the node tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

from .models import normal, saved


def test_slices_clamp_as_onnx_has_it(check):
    bounds = [-(2**63), -9, -5, -1, 0, 2, 5, 2**62, 2**63 - 1]
    weights = {f"n{place}": [number] for place, number in enumerate(bounds)} | {"s1": [1], "s2": [-1], "s3": [-3]}
    triples = itertools.product(range(len(bounds)), range(len(bounds)), (1, 2, 3))
    check(*(f"y{a}{b}{c} = Slice(x, n{a}, n{b}, n4, s{c})" for a, b, c in triples), weights=weights, x=normal(5))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(check, auto_pad):
    common = f'auto_pad = "{auto_pad}", strides = [2, 3]'
    check(
        f"a = Conv <{common}, group = 2> (x, w, bias)",
        f"b = ConvTranspose <{common}, group = 2> (x, w, bias)",
        f"c = MaxPool <{common}, kernel_shape = [3, 4]> (x)",
        f"d = AveragePool <{common}, kernel_shape = [3, 4], count_include_pad = 1> (x)",
        x=normal(2, 4, 8, 7),
        w=normal(4, 2, 3, 4),
        bias=normal(4),
    )


@pytest.mark.parametrize("transformation", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resizing(check, transformation):
    modes = ['"linear"', '"cubic"', '"nearest", nearest_mode = "floor"', '"nearest"']
    common = f'Resize <coordinate_transformation_mode = "{transformation}", mode ='
    check(
        *(f'a{place} = {common} {mode}> (x, "", scales)' for place, mode in enumerate(modes)),
        *(f'b{place} = {common} {mode}> (x, "", "", sizes)' for place, mode in enumerate(modes)),
        weights={"scales": np.float32([1, 1, 2, 0.5]), "sizes": [2, 3, 11, 4]},
        x=normal(2, 3, 5, 12),
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhld,lrd->bhlr", [(2, 3, 4, 5), (4, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,k->kj", [(3, 2, 3), (4,)]),
        ("ba,ac", [(2, 3), (3, 4)]),
    ],
)
def test_einsum(check, equation, shapes):
    inputs = {f"x{place}": normal(*dims) for place, dims in enumerate(shapes)}
    check(f'y = Einsum <equation = "{equation}"> ({", ".join(inputs)})', **inputs)


@pytest.mark.parametrize("lengths", [[4, 4, 4], [2, 4, 1]])
@pytest.mark.parametrize(
    ("node", "gates"),
    [
        ("y, last, cell = LSTM <{}> (x, w, r, b, lengths, h, c, p)", 4),
        ("y, last = GRU <{}> (x, w, r, b, lengths, h)", 3),
        ("y, last = GRU <{}, linear_before_reset = 1> (x, w, r, b, lengths, h)", 3),
        ('y, last = RNN <{}, activations = ["Relu", "Relu"]> (x, w, r, b, lengths, h)', 1),
    ],
)
def test_recurrent_gates_have_their_own_weights(check, node, gates, lengths):
    weights = {"w": normal(2, gates * 5, 2), "r": normal(2, gates * 5, 5), "b": normal(2, gates * 10)}
    inputs = {"x": normal(4, 3, 2), "lengths": np.int32(lengths), "h": normal(2, 3, 5), "c": normal(2, 3, 5) ** 2}
    check(node.format('hidden_size = 5, direction = "bidirectional"'), weights=weights, p=normal(2, 15), **inputs)


@pytest.mark.parametrize("are_constant", [False, True])
def test_whole_numbers_are_exact_on_the_device_and_when_folded(check, are_constant):
    numbers = {"a": np.int64([-7, 7, -7, 2**53 + 1, 0, -3]), "b": np.int64([2, -2, -7, 3, 5, 7])}
    check(
        "quotient = Div(a, b)",
        "rest = Mod(a, b)",
        "_narrow = Cast <to = 3> (a)",
        "wrapped = Cast <to = 7> (_narrow)",
        "power = Pow(b, exponents)",
        "largest = ReduceMax(a)",
        results="int64",
        weights=numbers if are_constant else {},
        exponents=np.int64([0, 3, 2, 30, 1, 15]),
        **({} if are_constant else numbers),
    )


def test_bytes_wrap_round(check):
    check(
        "y = Add(a, b)", "z = Mul(a, b)", "d = Sub(a, b)", results="uint8", a=np.uint8([200, 3]), b=np.uint8([100, 4])
    )


def test_integer_products_with_zero_points(check):
    random = np.random.default_rng(0)
    a, b = random.integers(256, size=(2, 3, 40), dtype=np.uint8), random.integers(256, size=(40, 4), dtype=np.uint8)
    check(
        "y = MatMulInteger(a, b, p, q)", results="int32", a=a, b=b, p=np.array(7, np.uint8), q=np.uint8([1, 0, 9, 255])
    )


def test_softmax_spanned_the_later_axes_before_opset_13(check):
    check("y = Softmax(x)", "z = LogSoftmax <axis = -2> (x)", opset=11, x=normal(2, 3, 4))


def test_sequences(check):
    check(
        "_rows = SplitToSequence <keepdims = 0> (x)",
        "_pairs = SplitToSequence <axis = 1> (x, two)",
        "row = SequenceAt(_rows, two)",
        "stacked = ConcatFromSequence <axis = 1, new_axis = 1> (_rows)",
        "rest = SequenceAt(_pairs, two)",
        "_both = SequenceConstruct(rest, x)",
        "joined = ConcatFromSequence <axis = -1> (_both)",
        weights={"two": 2},
        x=normal(3, 5),
    )


def test_padding_wider_than_its_axis(check):
    check('y = Pad <mode = "wrap"> (x, pads)', opset=19, weights={"pads": [0, 7, 1, 4]}, x=normal(2, 3))


def test_reflection_wider_than_its_axis(session, tmp_path):
    text = '(float[2, 3] x) => (float[] y) { y = Pad <mode = "reflect"> (x, pads) }'
    model = session.load_onnx(saved(tmp_path / "m.onnx", text, pads=np.int64([3, 7, 0, 4])))
    assert np.array_equal(model(normal(2, 3))["y"], np.pad(normal(2, 3), [(3, 0), (7, 4)], "reflect"))


def test_indices_that_are_expanded_from_a_vector(check):
    check(
        "_all = Expand(rows, dims)",
        "_some = Expand(rows, fewer)",
        "a = GatherElements(x, _all)",
        "b = GatherElements(x, _some)",
        "_new = Neg(a)",
        "c = ScatterElements(x, _all, _new)",
        weights={"dims": [2, 3], "fewer": [2, 2]},
        x=normal(4, 3),
        rows=np.int64([[-1], [1]]),
    )


@pytest.mark.parametrize(("transformation", "old", "new"), [("asymmetric", 14, 4), ("half_pixel", 7, 39)])
def test_a_nearest_coordinate_that_is_whole_rounds_as_in_onnx_runtime(check, transformation, old, new):
    fields = f'coordinate_transformation_mode = "{transformation}", nearest_mode = "floor"'
    check(f'y = Resize <{fields}> (x, "", "", sizes)', weights={"sizes": [new]}, x=normal(old))


def test_only_constant_padding_reads_its_value(check):
    weights = {"widths": [2, 1], "value": np.float32(7)}
    check('y = Pad <mode = "reflect"> (x, widths, value)', weights=weights, x=normal(5))
