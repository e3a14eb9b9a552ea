"""Decoders with past keys and values: each step matches ONNX Runtime, and the steps share a program."""

import numpy as np
import pytest

import tensorwire as tw

from .models import assert_close, normal, reference, saved

PORTS = """(int64[b, q] ids, int64[b, t] mask, float[b, 2, p, 16] keys, float[b, 2, p, 16] values)
    => (float[] y, float[] new_keys, float[] new_values)"""
WEIGHTS = {
    "words": normal(300, 32), "places": normal(200, 32), "w": normal(32, 32) / 5, "cos": normal(200, 8),
    "heads": np.int64([0, 0, 2, 16]), "joined": np.int64([0, 0, -1]), "middle": np.int64([1, 2]), "axis": np.int64([1]),
    "zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "lowest": np.float32(-3e38), "none": np.float32(0),
    "size": np.float32(4), "front": np.int64([0]), "third": np.int64([2]), "pair": np.int64([2]),
}  # fmt: skip
START = """past_dims = Shape(keys)  past = Gather(past_dims, two)  dims = Shape(ids)  count = Gather(dims, one)
    total = Add(past, count)  at = Range(past, total, one)  e = Gather(words, ids)  f = Gather(places, at)
    x = Add(e, f)  u = MatMul(x, w)"""
PROJECT = """xh = Reshape(x, heads)  uh = Reshape(u, heads)
    k = Transpose <perm = [0, 2, 1, 3]> (xh)  v = Transpose <perm = [0, 2, 1, 3]> (uh)
    new_keys = Concat <axis = -2> (keys, k)  new_values = Concat <axis = 2> (values, v)"""
MASK = """all = Range(zero, total, one)  rows = Unsqueeze(at, axis)  earlier = LessOrEqual(all, rows)
    flags = Cast <to = 9> (mask)  spread = Unsqueeze(flags, middle)  seen = And(earlier, spread)
    bias = Where(seen, none, lowest)"""
ATTEND = """kt = Transpose <perm = [0, 1, 3, 2]> ({keys})  s = MatMul({query}, kt)  scaled = Div(s, size)
    masked = Add(scaled, bias)  p = Softmax(masked)  y = MatMul(p, new_values)"""
REPEAT = """kd = Shape(new_keys)  batch = Shape <end = 1> (new_keys)  rest = Shape <start = 2> (new_keys)
    wide = Concat <axis = 0> (batch, pair, pair, rest)  ku = Unsqueeze(new_keys, third)  ke = Expand(ku, wide)
    four = Add(pair, pair)  flat = Concat <axis = 0> (batch, four, rest)  kr = Reshape(ke, flat)
    vr = Concat <axis = 1> (new_values, new_values)  qr = Concat <axis = 1> (v, k)"""
PLAIN = ATTEND.format(keys="new_keys", query="v")
PADDABLE = {
    "spelled out": f"{PROJECT} {MASK} {PLAIN}",
    "shared heads": f"{PROJECT} {MASK} {REPEAT} {ATTEND.format(keys='kr', query='qr').replace('new_values', 'vr')}",
    "multi-head": """m = Cast <to = 6> (mask)  y, new_keys, new_values =
        com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (u, x, u, "", m, "", keys, values)""",
    "group query": """md = Shape(mask)  length = Gather(md, one)  n = Cast <to = 6> (length)
        ones = Max(mask, one)  sum = ReduceSum(ones, axis)  last = Sub(sum, one)  l = Cast <to = 6> (last)
        y, new_keys, new_values = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 2, do_rotary = 1, local_window_size = 9>
        (u, x, u, keys, values, l, n, cos, cos)""",
}
ATTENDED = f"{PROJECT} {MASK} {PLAIN.replace('y =', 'z =')}"
UNPADDABLE = {
    "a mean of the keys": f"{ATTENDED} m = ReduceMean(new_keys, third)  y = Add(z, m)",
    "the first key": f"{ATTENDED} m = Slice(new_keys, front, axis, third)  y = Add(z, m)",
    "a sum over shifted keys": f"""{ATTENDED} a = Add(new_keys, size)  at2 = Transpose <perm = [0, 1, 3, 2]> (a)
        m = MatMul(at2, a)  y = MatMul(z, m)""",
    "no attention": f"{PROJECT} y = Neg(new_keys)",
}


def path_of(tmp_path, body):
    weights = {name: np.asarray(value) for name, value in WEIGHTS.items()}
    return saved(tmp_path / "m.onnx", f"{PORTS} {{ {START} {body} }}", **weights)


def decode(session, tmp_path, body, counts, as_arrays=False):
    """Gives the model, after a step for each count of new tokens."""
    path = path_of(tmp_path, body)
    model, random, total = session.load_onnx(path), np.random.default_rng(0), 0
    theirs = ours = dict.fromkeys(["keys", "values"], np.zeros((1, 2, 0, 16), np.float32))
    for count in counts:
        total += count
        inputs = {"ids": random.integers(300, size=(1, count)), "mask": np.int64([np.arange(total) != 1])}
        got, expected = model(inputs | ours), reference(path, inputs | theirs)
        for name in expected if total % 2 else ["y"]:  # reading a cache cuts off its padding
            assert_close(got[name], expected[name])
        theirs = {name: expected[f"new_{name}"] for name in theirs}
        ours = theirs if as_arrays else {name: got[f"new_{name}"] for name in ours}
    return model


def whole_programs(model):
    return sum(len(built.lowered.outputs) == 3 for _, built in model._built.items())


@pytest.mark.opencl_sample()
@pytest.mark.parametrize("name", PADDABLE)
def test_steps_share_a_program(any_session, tmp_path, name):
    model = decode(any_session, tmp_path, PADDABLE[name], [1, 1, 1, 1, 3, 3, 1])
    assert whole_programs(model) == 3  # the prompt, a step of one token, and a step of three


@pytest.mark.parametrize("name", ["spelled out", "group query"])
def test_a_full_cache_moves_to_the_next_capacity(session, tmp_path, name):
    model = decode(session, tmp_path, PADDABLE[name], [127, 1, 1, 1, 1], as_arrays=True)
    assert whole_programs(model) == 3


@pytest.mark.parametrize("name", UNPADDABLE)
def test_padding_that_would_change_the_result_is_not_used(session, tmp_path, name):
    assert whole_programs(decode(session, tmp_path, UNPADDABLE[name], [2, 1, 1, 1])) == 4


def test_a_branch_on_the_length_is_followed(session, tmp_path):
    body = f"""{ATTENDED}  long = Greater(past, two)
        y = If <then_branch = a () => (float[] t1) {{ t1 = Neg(z) }},
                else_branch = b () => (float[] t2) {{ t2 = Relu(z) }}> (long)"""
    decode(session, tmp_path, body, [1] * 5)


def test_a_cache_that_only_the_model_reads_is_not_copied_and_is_still_a_tensor(session, tmp_path):
    model, empty = decode(session, tmp_path, PADDABLE["spelled out"], [1]), np.zeros((1, 2, 0, 16))

    def step(total, *past):
        return list(model([[total]], np.ones((1, total), int), *past).values())[1:]

    past = step(2, *step(1, empty, empty))
    with session.profile() as profile:
        keys, values = step(3, *past)
    assert [timing["kind"] for timing in profile.timings] == ["program"]
    assert keys.shape == (1, 2, 3, 16)
    assert_close(session.compile(lambda: keys[:, :, :2] * 2)(), 2 * past[0].numpy())
    values.assign(0 * keys + 7)
    assert (step(4, keys, values)[1].numpy()[:, :, :3] == 7).all()


def test_a_wrong_call_does_not_slow_later_ones(session, tmp_path):
    model, past = session.load_onnx(path_of(tmp_path, PADDABLE["spelled out"])), normal(1, 2, 9, 16)
    with pytest.raises(tw.InvalidArguments, match="And 'seen'"):
        model([[1]], np.ones((1, 3), int), past, past)
    for length in (5, 6, 7):
        model([[1]], np.ones((1, length + 1), int), past[:, :, :length], past[:, :, :length])
    assert whole_programs(model) == 1


def test_a_mask_and_ids_on_the_server(session, tmp_path):
    model = session.load_onnx(path := path_of(tmp_path, PADDABLE["spelled out"]))
    for length in (4, 5):
        inputs = {"ids": np.int64([[7]]), "mask": np.int64([np.arange(length + 1) != 2])}
        inputs |= dict.fromkeys(["keys", "values"], normal(1, 2, length, 16))
        assert_close(
            model({name: session.upload(own) for name, own in inputs.items()})["y"], reference(path, inputs)["y"]
        )
    assert whole_programs(model) == 1
