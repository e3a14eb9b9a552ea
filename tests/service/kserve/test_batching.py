"""A long delay makes these certain: a batch starts only when it is full."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from benchmarks.encoder import Encoder
from tests.engine.onnx.models import assert_close, normal, reference, saved

from .helpers import TABLE, asking, lookup, refused, triton_inputs

WHEN_FULL = "[batching]\nmax_batch_size = 4\nmax_delay_seconds = 60\n"
SOON = "[batching]\nmax_batch_size = 4\n"
PADDED = '[padding]\naxis = "length"\n'
INFER = "/v2/models/m/infer"


def together(served, *requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: served.http.post(INFER, json=request), requests))


def assert_looked_up(response, ids):
    assert response.status_code == 200, response.text
    rows, total = response.json()["outputs"]
    assert np.array_equal(np.float32(rows["data"]).reshape(rows["shape"]), TABLE[ids])
    assert total["data"] == np.sum(ids, 1).tolist()


@pytest.mark.slow
def test_ragged_texts_get_what_each_would_alone(serve, tmp_path, engine_name):
    encoder = Encoder(layers=2, width=32, heads=2, words=200, positions=40)
    (tmp_path / "m.onnx").write_bytes(encoder.model().SerializeToString())
    (tmp_path / "m.toml").write_text(f'engine = "{engine_name}"\n{WHEN_FULL}')
    served, random = serve(), np.random.default_rng(0)
    texts = [random.integers(200, size=dims) for dims in [(1, 3), (2, 17), (1, 9)]]
    inputs = [triton_inputs(input_ids=ids, attention_mask=np.ones_like(ids)) for ids in texts]
    for ids, pending in zip(texts, [served.triton.async_infer("m", own) for own in inputs], strict=True):
        hidden = pending.get_result().as_numpy("hidden")
        assert_close(hidden.astype(np.float64), np.stack([encoder.reference(row) for row in ids]))
    assert served.counts("m") == (4, 1)


TEXT_MODEL = """(int64[batch, length] input_ids, int64[batch, length] attention_mask) => (%s y) {
    rows = Gather(table, input_ids)  kept = Cast <to = 1> (attention_mask)  weights = Unsqueeze(kept, last)
    masked = Mul(rows, weights)  tiny = Constant <value_float = 1e-8> ()  leak = Mul(rows, tiny)
    faint = Add(masked, leak)  %s
}"""


@pytest.mark.parametrize(
    ("output", "tail", "batches"),
    [
        ("float[batch, 3]", "y = ReduceSum <keepdims = 0> (masked, axis)", 1),
        ("float[batch, 3]", "y = ReduceMean <keepdims = 0> (masked, axis)", 2),  # divides by the padded length
        ("float[batch, 3]", "y = ReduceSum <keepdims = 0> (rows, axis)", 2),  # ignores the mask
        # ignores the mask, but that hardly shows on the ids with which it is tested
        ("float[batch, 3]", "sums = ReduceSum <keepdims = 0> (faint, axis)  y = Softplus(sums)", 2),
        ("int64[batch, 3]", "y = ArgMax <axis = 1, keepdims = 0> (masked)", 2),
    ],
)
def test_texts_are_padded_unasked_only_if_that_changes_nothing(serve, tmp_path, output, tail, batches):
    constants = {"table": normal(30, 3), "axis": np.int64([1]), "last": np.int64([2])}
    path = saved(tmp_path / "m.onnx", TEXT_MODEL % (output, tail), **constants)
    (tmp_path / "m.toml").write_text(f'engine = "numpy"\n{WHEN_FULL}')
    served = serve()

    def batches_for(*masks):
        """Two requests fill a batch."""
        before = served.counts("m")[1]
        texts = [{"input_ids": np.cumsum([mask] * 2, 1) % 30, "attention_mask": np.int64([mask] * 2)} for mask in masks]
        for text, answer in [(text, served.triton.async_infer("m", triton_inputs(**text))) for text in texts]:
            assert_close(answer.get_result().as_numpy("y"), reference(path, text)["y"])
        return served.counts("m")[1] - before

    short, long = [1] * 3, [1] * 9
    assert batches_for(*[short, long] * batches) == batches
    assert batches_for(*[[1, 1, 0], [0] * 5, [1] * 513] * 2) == 3


def test_a_bad_request_fails_alone(serve, tmp_path):
    lookup(tmp_path / "m.onnx", WHEN_FULL + PADDED)
    served = serve()
    texts = [np.int64([[1, 2]]), np.int64([[10]]), np.int64([[3, 4, 5], [6, 7, 8]])]
    first, bad, last = (served.triton.async_infer("m", triton_inputs(ids=ids)) for ids in texts)
    with pytest.raises(InferenceServerException, match="indices"):
        bad.get_result()
    assert np.array_equal(first.get_result().as_numpy("rows"), TABLE[texts[0]])
    assert np.array_equal(last.get_result().as_numpy("rows"), TABLE[texts[2]])


def test_without_padding_only_equal_dims_are_joined(serve, tmp_path):
    lookup(tmp_path / "m.onnx", WHEN_FULL)
    served, texts = serve(), [[[first] * (1 + first % 2)] * 2 for first in range(4)]
    for response, ids in zip(together(served, *map(asking, texts)), texts, strict=True):
        assert_looked_up(response, ids)
    assert served.counts("m") == (8, 2)


def test_many_clients_each_get_their_own_answer(serve, tmp_path):
    lookup(tmp_path / "m.onnx", f"warm_up = true\n{SOON}{PADDED}lengths = [8, 4]")
    served, random = serve(), np.random.default_rng(0)
    (engine,) = served.server._service.engines_in_use()
    assert engine.cache.statistics()["misses"] == 6
    texts = [random.integers(10, size=random.integers(1, [4, 9])).tolist() for _ in range(48)]
    for response, ids in zip(together(served, *map(asking, texts)), texts, strict=True):
        assert_looked_up(response, ids)
    assert engine.cache.statistics()["misses"] == 6
    refused(served.http.post(INFER, json=asking([[1] * 9])), 400, "at most 8, got 9")
    refused(served.http.post(INFER, json=asking([[1]] * 5)), 400, "max_batch_size, 4; got [5]")


def test_padding_has_its_values_and_trims_every_ragged_axis(serve, tmp_path):
    text = """(float[batch, length] x) => (float[batch, a, b] outer, float[batch] least) {
        outer = Einsum <equation = "bi,bj->bij"> (x, x)  least = ReduceMin <axes = [1], keepdims = 0> (x)
    }"""
    saved(tmp_path / "m.onnx", text, 13)
    (tmp_path / "m.toml").write_text(f'engine = "cpu"\n{PADDED}values = {{x = inf}}')
    result = serve().triton.infer("m", triton_inputs(x=np.float32([[2, 3]])))
    assert result.as_numpy("outer").tolist() == [[[4, 6], [6, 9]]] and result.as_numpy("least").tolist() == [2]


def test_a_length_that_only_its_padding_makes_too_long_runs_as_it_is(serve, tmp_path):
    text = """(float[batch, length] x) => (float[batch, length] y) {
        n = Shape <start = 1> (x)  p = Slice(positions, zero, n)  y = Add(x, p)
    }"""
    saved(tmp_path / "m.onnx", text, positions=normal(77), zero=np.int64([0]))
    (tmp_path / "m.toml").write_text(f'engine = "cpu"\n{SOON}{PADDED}')
    assert_close(
        serve().triton.infer("m", triton_inputs(x=normal(1, 70))).as_numpy("y"), normal(1, 70) + normal(77)[:70]
    )


def test_a_request_leaves_the_queue_at_its_deadline(serve, tmp_path):
    lookup(tmp_path / "m.onnx", WHEN_FULL)
    served = serve()
    refused(served.http.post(INFER, json=asking([[1]]), headers={"Tensorwire-Deadline": "0.01"}), 409, "deadline")
    with pytest.raises(InferenceServerException, match="deadline"):
        served.triton.infer("m", triton_inputs(ids=np.int64([[1]])), timeout=10_000)
    assert_looked_up(served.http.post(INFER, json=asking([[2]] * 4)), [[2]] * 4)
    assert served.counts("m") == (4, 1)


def test_tritons_config_turns_batching_on(serve, tmp_path):
    lookup(tmp_path / "m/1/model.onnx")
    (tmp_path / "m/config.toml").unlink()
    (tmp_path / "m/config.pbtxt").write_text("""
        name: "m"  platform: "onnxruntime_onnx"  max_batch_size: 8  # as Triton has it
        input [ { name: "ids", data_type: TYPE_INT64, dims: [ -1 ] } ]
        instance_group [ { count: 2 kind: KIND_GPU } ]
        dynamic_batching { preferred_batch_size: [ 4, 8 ] max_queue_delay_microseconds: 100 }
    """)
    config = serve().triton.get_model_config("m")
    assert config["max_batch_size"] == 8
    assert config["dynamic_batching"] == {"max_queue_delay_microseconds": 100, "preferred_batch_size": [4, 8]}


def test_settings_that_cannot_work_are_refused_at_load(serve, tmp_path):
    reasons = {
        "[batching]\nmax_batch = 4": "batching.max_batch: unknown field",
        "[batching": "line 2",
        '[padding]\naxis = "sequence"': "padding.axis needs the name",
        f'{SOON}[padding]\naxis = "batch"': "other than the batch's",
        f"{PADDED}values = {{idz = 1}}": "'idz' is no input",
        f"{PADDED}values = {{ids = 0.5}}": "cannot hold 0.5",
        "warm_up = true": "'ids' has dims",
    }
    for place, config in enumerate(reasons):
        lookup(tmp_path / f"m{place}.onnx", f"{config}\n")
    others = {
        "(float[1, length] x) => (float[1, length] y) { y = Neg(x) }": "first axis of any size",
        "(float[batch, length] x) => (float[a, b] y) { y = Transpose(x) }": "to be the batch's",
        "(float[batch, length] x) => (float[batch, b] y) { y = Concat <axis = 1> (x, x) }": "cannot be trimmed",
    }
    for place, text in enumerate(others):
        saved(tmp_path / f"n{place}.onnx", text)
        (tmp_path / f"n{place}.toml").write_text(f'engine = "cpu"\n{SOON}{PADDED}')
    served = serve()
    for entry, words in zip(
        served.triton.get_model_repository_index(), [*reasons.values(), *others.values()], strict=True
    ):
        assert words in entry["reason"]
        assert str(tmp_path) not in entry["reason"]
    assert served.used_bytes() == 0


def test_a_dynamically_quantized_model_answers_each_request_as_it_would_alone(serve, tmp_path):
    text = """(float[batch, length] x) => (float[batch, length] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, zero)
    }"""
    path = saved(tmp_path / "m.onnx", text)
    (tmp_path / "m.toml").write_text(f'engine = "cpu"\n{WHEN_FULL}{PADDED}values = {{x = 50}}')
    served, requests = serve(), [normal(2, 3), 1000 * normal(2, 5)]
    pending = [served.triton.async_infer("m", triton_inputs(x=x)) for x in requests]
    for x, answer in zip(requests, pending, strict=True):
        assert_close(answer.get_result().as_numpy("y"), reference(path, {"x": x})["y"])


@pytest.mark.parametrize(
    "body",
    [
        "top = ReduceMax(x)  y = Div(x, top)",
        "y = CumSum(x, zero)",
        "y = Squeeze(x)",
        "y = CumSum <reverse = 1> (x, zero)",
        "first = Gather <axis = 1> (x, zero)  kept = Greater(first, large)  y = Compress <axis = 0> (x, kept)",
    ],
)
def test_a_model_whose_rows_depend_on_each_other_runs_each_request_alone(serve, tmp_path, body):
    text = f"(float[batch, 2] x) => (float[] y) {{ {body} }}"
    path = saved(tmp_path / "m.onnx", text, zero=np.array(0), large=np.array(-100, np.float32))
    (tmp_path / "m.toml").write_text(f'engine = "numpy"\n{WHEN_FULL}')
    served, requests = serve(), [normal(3, 2), np.float32([[-200, 50]])]
    pending = [served.triton.async_infer("m", triton_inputs(x=x)) for x in requests]
    for x, answer in zip(requests, pending, strict=True):
        assert_close(answer.get_result().as_numpy("y"), reference(path, {"x": x})["y"])
    assert served.counts("m")[1] == 2
