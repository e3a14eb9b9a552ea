"""The models share the server's tokens, limits and memory."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import tensorwire as tw
from tensorwire_service.kserve import runner
from tests.engine.onnx.models import normal, saved
from tests.service.helpers import eventually

from .helpers import asking, lookup, refused, triton_inputs

INFER = "/v2/models/m/infer"


def test_every_route_needs_the_token(serve, tmp_path):
    lookup(tmp_path / "m.onnx")
    served, inputs = serve(token="secret"), triton_inputs(ids=np.int64([[1, 2]]))
    assert not served.triton.is_server_ready() and not served.triton.is_model_ready("m")
    for ask in (lambda: served.triton.infer("m", inputs), served.triton.get_model_repository_index):
        with pytest.raises(InferenceServerException, match="needs a token"):
            ask()
    assert served.triton.infer("m", inputs, headers=served.headers).as_numpy("total") == [3]


def test_a_requests_tensors_count_against_its_token(serve, tmp_path):
    lookup(tmp_path / "m.onnx")
    (tmp_path / "tokens").write_text('[small]\ntoken = "s"\nmemory_limit = "10KB"')
    served = serve(token="large", token_file=tmp_path / "tokens")
    small = {"Authorization": "Bearer s"}
    assert served.http.post(INFER, json=asking([[1] * 100]), headers=small).status_code == 200
    for length in (2000, 1000):  # the inputs do not fit, and then the outputs
        refused(served.http.post(INFER, json=asking([[1] * length]), headers=small), 507, "this token's memory_limit")
    assert served.http.post(INFER, json=asking([[1] * 2000])).status_code == 200
    eventually(lambda: served.used_bytes() < 1000)


def test_weights_count_against_the_engines_memory(serve, tmp_path):
    saved(tmp_path / "large.onnx", "(float[n, 600] x) => (float[n, 600] y) { y = MatMul(x, w) }", w=normal(600, 600))
    (tmp_path / "large.toml").write_text('engine = "cpu"')
    lookup(tmp_path / "m.onnx")
    served = serve(memory_limit="1MB")
    refused(served.http.get("/v2/models/large/ready"), 400, "--memory-limit")
    assert served.http.post(INFER, json=asking([[1]])).status_code == 200


def test_limits_apply_to_what_a_compressed_body_stands_for(serve, tmp_path):
    lookup(tmp_path / "m.onnx")
    served = serve(max_json_bytes=10_000, max_body_bytes=300_000, max_tensor_bytes=10**6)
    packed = gzip.compress(json.dumps(asking([[0] * 10_000])).encode())
    refused(served.http.post(INFER, content=packed, headers={"Content-Encoding": "gzip"}), 413, "--max-json-bytes")
    for length, setting in [(50_000, "--max-body-bytes"), (200_000, "--max-tensor-bytes")]:
        with pytest.raises(InferenceServerException, match=setting):
            served.triton.infer(
                "m", triton_inputs(ids=np.zeros((1, length), np.int64)), request_compression_algorithm="gzip"
            )
    refused(served.http.post(INFER, json=asking([[0] * 1000])), 413, "without binary_data")


def test_a_full_queue_is_busy(serve, tmp_path):
    lookup(tmp_path / "m.onnx", "[batching]\nmax_batch_size = 4\nmax_delay_seconds = 60")
    served = serve(max_queued_requests=1)
    (model,) = served.server._service.models
    with ThreadPoolExecutor() as pool:
        first = pool.submit(served.http.post, INFER, json=asking([[1]]), headers={"Tensorwire-Deadline": "0.7"})
        eventually(lambda: model.batcher._waiting or first.done())
        refused(served.http.post(INFER, json=asking([[1]] * 4)), 429, "--max-queued-requests")


def test_ever_new_dims_do_not_grow_memory(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_PROGRAMS_KEPT", 2)
    text = "(int64[n] x) => (int64[n] y) { n = Size(x) r = Range(zero, n, one) y = Add(x, r) }"
    saved(tmp_path / "m.onnx", text, zero=np.array(0), one=np.array(1))
    (tmp_path / "m.toml").write_text('engine = "cpu"')
    served = serve()
    for size in [*range(1, 20), 1]:
        assert (
            served.triton.infer("m", triton_inputs(x=np.ones(size, np.int64))).as_numpy("y").sum()
            == size * (size + 1) / 2
        )
    eventually(lambda: served.used_bytes() <= 4 * 512)


def test_a_missing_folder_stops_the_server(serve, tmp_path):
    tmp_path.rmdir()
    with pytest.raises(tw.InvalidArguments, match="there is no folder"):
        serve()
