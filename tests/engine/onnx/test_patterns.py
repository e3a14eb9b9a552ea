"""What exporters take apart is fused again, and what only looks like it keeps its own meaning."""

import numpy as np
import pytest

from benchmarks.encoder import Encoder

from .models import assert_close, assert_like_reference, kinds, normal, saved

NUMBERS = {
    "one": 1, "two": 2, "three": 3, "half": 0.5, "zero": 0, "root": 2**0.5, "epsilon": 1e-5, "k": 0.044715,
    "c": (2 / np.pi) ** 0.5, "lowest": np.finfo(np.float32).min, "minus_ten": -10, "minus_infinity": -np.inf,
}  # fmt: skip
WEIGHTS = {name: np.array(number, np.float32) for name, number in NUMBERS.items()}
WEIGHTS |= {"gain": normal(4), "shift": normal(1, 4), "by_row": normal(4, 1), "last": np.int64([-1])}

CENTRED = "m = ReduceMean <axes = [-1]> (x) d = Sub(x, m)"
SPREAD = "s = Pow(d, two) v = ReduceMean <axes = [-1]> (s) e = Add(v, epsilon) r = Sqrt(e)"
NORM = f"{CENTRED} {SPREAD} n = Div(d, r)"
GATE = "a = Div(x, root) e = Erf(a) g = Add(e, one)"
TANH = "p = Pow(x, three) a = Mul(k, p) b = Add(x, a) u = Mul(b, c) t = Tanh(u) g = Add(t, one)"
SCORES = "t = Transpose <perm = [0, 1, 3, 2]> (z) s = MatMul(x, t)"
WEIGH = "p = Softmax(m) y = MatMul(p, z)"
WEIGH_THE_REST = "p = Where(n, zero, q) y = MatMul(p, z)"
WEIGHTS_AND_TOTAL = "m = ReduceMax <axes = [1]> (x) d = Sub(x, m) e = Exp(d) t = ReduceSum(e, axis)"
WEIGHTS |= {"axis": np.int64([1]), "lowest_first": np.float32([NUMBERS["lowest"], 0, 0, 0])}

FUSED = [
    (f"{NORM} w = Mul(gain, n) y = Add(w, shift)", ["layer_normalization"]),
    (f"{NORM} y = Mul(n, by_row)", ["layer_normalization", "binary"]),
    (f"{NORM} y = Add(n, shift)", ["layer_normalization", "binary"]),
    (f"{NORM} y = Mul(n, z)".replace("[-1]", "[2, 3]"), ["layer_normalization", "binary"]),
    (f"d = Identity(x) {SPREAD} i = Div(one, r) n = Mul(d, i) y = Mul(n, gain)", ["layer_normalization"]),
    (f"{GATE} h = Mul(x, g) y = Mul(h, half)", ["gelu_erf"]),
    (f"{GATE} h = Mul(half, g) y = Mul(x, h)", ["gelu_erf"]),
    (f"{TANH} h = Mul(x, half) y = Mul(h, g)", ["gelu_tanh"]),
    ("g = Sigmoid(x) y = Mul(g, x)", ["swish"]),
    (f"{WEIGHTS_AND_TOTAL} y = Div(e, t)", ["softmax"]),
    (f"{SCORES} a = Div(s, two) m = Add(by_row, a) {WEIGH}", ["attention"]),
    (f"{SCORES} a = Where(hidden, lowest, s) m = Add(a, shift) {WEIGH}", ["binary", "binary", "attention"]),
    (f"{SCORES} a = Add(s, lowest_first) m = Where(hidden, lowest, a) {WEIGH}", ["binary", "attention"]),
    (
        f"{SCORES} m = Where(hidden, s, minus_infinity) q = Softmax(m) n = IsNaN(q) {WEIGH_THE_REST}",
        ["binary", "attention"],
    ),
]
ALIKE = [
    f"{NORM} y = Identity(n)".replace("[-1]", "[2]"),
    f"{NORM} y = Identity(n)".replace("[-1]", "[2]", 1),
    f"{NORM} y = Identity(n)".replace("[-1]>", "[-1], keepdims = 0>"),
    f"{NORM} y = Identity(n)".replace("Sub(x, m)", "Sub(z, m)"),
    f"{NORM} y = Identity(n)".replace("Pow(d, two)", "Pow(z, two)"),
    f"{GATE} h = Mul(z, g) y = Mul(h, half)",
    f"{GATE} h = Mul(x, g) y = Mul(h, half)".replace("root", "two"),
    f"{WEIGHTS_AND_TOTAL} y = Div(e, t)".replace("(e, axis)", "(e, last)"),
    f"{SCORES} m = Where(hidden, minus_ten, s) {WEIGH}",
    f"{SCORES} a = Add(s, shift) m = Mul(a, three) {WEIGH}",
    f"{SCORES} p = Softmax <axis = 2> (s) y = MatMul(p, z)",
    f"{SCORES} q = Softmax(s) p = Where(hidden, zero, q) y = MatMul(p, z)",
]


@pytest.fixture
def kinds_of(session, tmp_path):
    def kinds_of(body):
        hidden = np.array([[1, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1], [0, 1, 0, 0]], bool)
        inputs = {"x": normal(4, 4, 4, 4), "z": normal(256).reshape(4, 4, 4, 4), "hidden": hidden}
        signature = "(float[N, 4, 4, 4] x, float[N, 4, 4, 4] z, bool[4, 4] hidden) => (float[] y)"
        path = saved(tmp_path / "m.onnx", f"{signature} {{ {body} }}", 13, **WEIGHTS)
        assert_like_reference(session.load_onnx(path), path, inputs)
        return kinds(path, inputs)

    return kinds_of


@pytest.mark.parametrize(("body", "expected"), FUSED)
def test_it_is_fused(kinds_of, body, expected):
    assert kinds_of(body) == expected


@pytest.mark.parametrize("body", ALIKE)
def test_a_lookalike_keeps_its_meaning(kinds_of, body):
    assert len(kinds_of(body)) > 1


@pytest.mark.opencl_sample()
@pytest.mark.slow
def test_an_encoder_runs_on_any_batch_and_length(any_session, tmp_path):
    encoder, path = Encoder(layers=2, width=32, heads=2, words=200, positions=40), tmp_path / "encoder.onnx"
    path.write_bytes(encoder.model().SerializeToString())
    model = any_session.load_onnx(path)
    for batch, length in [(3, 9), (1, 40)]:
        ids = np.random.default_rng(0).integers(200, size=(batch, length))
        inputs = {"input_ids": ids, "attention_mask": (np.arange(length) < length - 4 * np.arange(batch)[:, None]) * 1}
        inputs["attention_mask"][2:] = 0  # nothing but padding
        assert_like_reference(model, path, inputs)
    assert_close(model(inputs)["hidden"].numpy()[0].astype(np.float64), encoder.reference(ids[0]))
    found = kinds(path, inputs)
    # The layers share one reduction, which finds the rows that the mask hides wholly.
    assert [found.count(kind) for kind in ("attention", "layer_normalization", "gelu_erf", "reduction")] == [2, 5, 2, 1]
