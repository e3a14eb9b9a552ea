"""Models whose dims or branches depend on what they compute, against ONNX Runtime."""

import gc
import weakref

import numpy as np
import pytest

import tensorwire as tw
from tensorwire_engine import onnx as importer
from tensorwire_engine.core.structures import flatten
from tensorwire_engine.onnx import calls

from .models import assert_like_reference, normal, saved

TIES = np.random.default_rng(0).integers(-1, 2, (9, 2)).astype(np.float32)
CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "half": np.float32(0.5),
    "first": np.int64(0),
    "step": np.int64(1),
    "three": np.int64(3),
    "last": np.int64([-1]),
    "w": normal(2, 2100),
    "other": -normal(2, 2100),
}
DOUBLING = """b (int64 i, bool c, float[] v) => (bool go, float[] next, float[] seen) {
    next = Add(v, v)  size = ReduceL1 <keepdims = 0> (next)  limit = Constant <value = float {300}> ()
    go = Less(size, limit)  n = Cast <to = 1> (i)  seen = Mul(x, n) }"""
MODELS = {
    "nonzero": "(int64[] at, float[] y) { at = NonZero(x) t = Transpose(at) y = GatherND(x, t) }",
    "compress, and then weights": """(float[] y) { s = ReduceSum <keepdims = 0> (x, last)  keep = Greater(s, zero)
        rows = Compress <axis = 0> (x, keep)  u = Neg(w)  y = MatMul(rows, u) }""",
    "unique": "(float[] y, int64[] i, int64[] j, int64[] c) { y, i, j, c = Unique <sorted = 0> (x) }",
    "unique rows": "(float[] y, int64[] i, int64[] j, int64[] c) { y, i, j, c = Unique <axis = 0> (x) }",
    "range": "(float[] y) { n = ReduceL1 <keepdims = 0> (x)  y = Range(zero, n, one) }",
    "if": """(float[] y) { s = ReduceSum <keepdims = 0> (x)  c = Greater(s, zero)
        y = If <then_branch = a () => (float[] t) { at = NonZero(x)  t = Cast <to = 1> (at) },
                else_branch = b () => (float[] e) { e = MatMul(x, w) }> (c) }""",
    "one program with other weights": """(float[] y) { s = ReduceSum <keepdims = 0> (x)  c = Greater(s, zero)
        y = If <then_branch = a () => (float[] t) { t = MatMul(x, w) },
                else_branch = b () => (float[] e) { e = MatMul(x, other) }> (c) }""",
    "while": f"""(float[] y, float[] all) {{ start = Add(x, half)  yes = Less(zero, one)
        y, all = Loop <body = {DOUBLING}> ("", yes, start) }}""",
    "a carried value that grows": """(float[] y) {
        y = Loop <body = b (int64 i, bool c, float[] v) => (bool go, float[] next) {
            go = Identity(c)  row = Gather(x, i)  flat = Reshape(v, last)  next = Concat <axis = 0> (flat, row)
        }> (three, "", x) }""",
    "scan": """(float[] y, float[] all) { start = Gather(x, first)
        y, all = Scan <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[2] v, float[2] row) => (float[2] next, float[2] seen) {
                h = Mul(v, half)  next = Add(h, row)  seen = Tanh(next) }> (start, x) }""",
}


def path_of(tmp_path, name):
    constants = {name: np.asarray(value) for name, value in CONSTANTS.items()}
    return saved(tmp_path / "m.onnx", f"(float[n, 2] x) => {MODELS[name]}", **constants)


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize("name", MODELS)
def test_one_model_follows_its_inputs_values(any_session, tmp_path, name):
    model = any_session.load_onnx(path := path_of(tmp_path, name))
    for x in (TIES, -TIES, np.zeros_like(TIES), TIES[:4]):
        assert_like_reference(model, path, {"x": x + 0})  # without −0


def test_the_trips_of_a_loop_share_a_program(session, tmp_path):
    model = session.load_onnx(path_of(tmp_path, "scan"))
    assert model(normal(40, 2))["all"].shape == (2, 40)
    assert len(model._built) <= 5


def test_programs_differ_in_their_sizes_but_not_in_the_names_of_their_constants(tmp_path):
    text = "(float[n] x) => (float[n] y) { dims = Shape(x)  ones = Expand(one, dims)  y = Add(x, ones) }"
    model = importer.load(saved(tmp_path / "m.onnx", text, one=np.float32([1])))
    first, second = (model.lower({"x": (size,)}, {}) for size in (3, 4))
    assert first.constants.keys() != second.constants.keys()
    assert flatten(first.program).pattern == flatten(second.program).pattern


def test_a_loop_that_never_ends_is_stopped(session, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "MOST_TRIPS", 20)
    model = session.load_onnx(path_of(tmp_path, "while"))
    with pytest.raises(tw.LimitExceeded, match="20 trips"):
        model(np.full((1, 2), -0.5))
    assert model(np.full((1, 2), 0.5))["y"].numpy().tolist() == [[256, 256]]


def test_a_model_with_stages_is_not_one_program(tmp_path):
    with pytest.raises(tw.Unimplemented, match="depend on what it computes"):
        importer.load(path_of(tmp_path, "nonzero")).lower({"x": (3, 2)}, {})


@pytest.mark.opencl_sample()
@pytest.mark.parametrize(("count", "centred"), [(700, 0), (40, 1), (0, 0)])
def test_non_max_suppression(any_session, tmp_path, count, centred):
    text = f"""(float[2, n, 4] boxes, float[2, 3, n] scores) => (int64[] y) {{
        y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores, most, overlap, least) }}"""
    bounds = {"most": np.int64([400]), "overlap": np.float32([0.3]), "least": np.float32([-1])}
    path = saved(tmp_path / "m.onnx", text, **bounds)
    inputs = {"boxes": abs(normal(2, count, 4)), "scores": normal(2, 3, count)}
    assert_like_reference(any_session.load_onnx(path), path, inputs)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(("ratio", "origin"), [(0, "half_pixel"), (2, "output_half_pixel")])
def test_roi_align(check, mode, ratio, origin):
    corners = normal(6, 2) * 8 + 6
    check(
        f"""y = RoiAlign <mode = "{mode}", sampling_ratio = {ratio}, coordinate_transformation_mode = "{origin}",
        output_height = 2, output_width = 3, spatial_scale = 0.5> (x, boxes, images)""",
        x=normal(2, 3, 9, 11),
        boxes=np.hstack([corners, corners + abs(normal(2, 6).T) * 12]),
        images=np.int64([0, 1, 1, 0, 1, 0]),
    )


def test_random_numbers_differ_between_calls_and_follow_the_sessions_seed(session, tmp_path):
    text = """(float[n] x) => (float[n] y, float[n] z) {
        y = RandomNormalLike <mean = 3.0, scale = 2.0> (x)  z = RandomUniformLike <low = -4.0, high = -1.0> (x) }"""
    model, x = session.load_onnx(saved(tmp_path / "m.onnx", text)), np.zeros(20_000)
    session.seed(1)
    (y, z), (other, _) = (session.fetch(*model(x).values()) for _ in range(2))
    assert [y.mean(), y.std(), z.min(), z.max()] == pytest.approx([3, 2, -4, -1], abs=0.05)
    assert abs(np.corrcoef(y, other)[0, 1]) < 0.05
    session.seed(1)
    assert (model(x)["y"].numpy() == y).all()


def test_a_call_frees_its_tensors_without_the_garbage_collector(session, tmp_path):
    model = session.load_onnx(path_of(tmp_path, "while"))
    model(TIES)
    gc.disable()
    try:
        output = weakref.ref(model(TIES)["y"])
        assert output() is None
    finally:
        gc.enable()
