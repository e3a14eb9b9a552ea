"""The real tritonclient, and plain HTTP where it would not send what is to be tested."""

import gzip
import json

import numpy as np
import pytest
from tritonclient.http import InferRequestedOutput
from tritonclient.utils import InferenceServerException

from tests.engine.onnx.models import saved

from .conftest import serving
from .helpers import TABLE, asking, lookup, refused, triton_inputs

IDS = np.int64([[1, 9, 4], [0, -1, 2]])
INFER = "/v2/models/flat/infer"
TYPES = {
    "float": np.float32,
    "float16": np.float16,
    "int32": np.int32,
    "int8": np.int8,
    "uint8": np.uint8,
    "bool": bool,
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    lookup(folder / "flat.onnx")
    lookup(folder / "versioned/10/model.onnx", "[batching]\nmax_batch_size = 4\nmax_delay_seconds = 0")
    saved(folder / "versioned/9/model.onnx", "(float[1] x) => (float[1] y) { y = Neg(x) }")
    saved(folder / "unsupported.onnx", "(float[1] x) => (float[1] y) { a = acme.Magic(x) y = acme.Spell(a) }")
    (folder / "corrupt.onnx").write_bytes(b"\xff" * 40)
    (folder / "README.md").write_text("not a model")
    (folder / "..data").mkdir()
    inputs, outputs = (", ".join(f"{own}[n] {side}_{own}" for own in TYPES) for side in "xy")
    body = " ".join(f"y_{own} = Identity(x_{own})" for own in TYPES)
    saved(folder / "echo.onnx", f"({inputs}) => ({outputs}) {{ {body} }}")
    (folder / "echo.toml").write_text('engine = "cpu"')
    with serving(folder) as served:
        yield served


def test_health_and_metadata(served):
    triton = served.triton
    assert triton.is_server_live() and triton.is_server_ready()
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    assert triton.get_model_metadata("versioned", "10") == {
        "name": "versioned",
        "versions": ["10"],
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}],
        "outputs": [
            {"name": "rows", "datatype": "FP32", "shape": [-1, -1, 3]},
            {"name": "total", "datatype": "INT64", "shape": [-1]},
        ],
    }
    batched, flat = triton.get_model_config("versioned"), triton.get_model_config("flat")
    assert (batched["max_batch_size"], batched["input"]) == (
        4,
        [{"name": "ids", "data_type": "TYPE_INT64", "dims": [-1]}],
    )
    assert (flat["max_batch_size"], flat["input"][0]["dims"]) == (0, [-1, -1])


def test_a_broken_model_says_why_and_stops_no_other(served):
    index = {entry["name"]: entry for entry in served.triton.get_model_repository_index()}
    assert {name for name in index if served.triton.is_model_ready(name)} == {"echo", "flat", "versioned"}
    assert {name for name in index if index[name]["state"] == "UNAVAILABLE"} == {"corrupt", "unsupported"}
    assert (
        index["unsupported"]["reason"]
        == "unsupported.onnx: the model needs what is not supported: acme.Magic; acme.Spell"
    )
    assert len(served.http.post("/v2/repository/index", json={"ready": True}).json()) == 3
    for name, version, words in [("corrupt", "", "no ONNX model"), ("nil", "", "no model"), ("versioned", "9", "10")]:
        assert not served.triton.is_model_ready(name, version)
        with pytest.raises(InferenceServerException, match=words):
            served.triton.infer(name, triton_inputs(ids=IDS), version)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_inference(served, binary, compression):
    ids = np.random.default_rng(0).integers(10, size=(2, 40_000 if binary else 5))
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = served.triton.infer("flat", triton_inputs(binary, ids=ids), request_id="r1", **options)
    assert np.array_equal(result.as_numpy("rows"), TABLE[ids]) and np.array_equal(result.as_numpy("total"), ids.sum(1))
    assert [result.get_response()[field] for field in ("id", "model_name", "model_version")] == ["r1", "flat", "1"]


def test_outputs_are_chosen_and_each_has_its_form(served):
    outputs = [InferRequestedOutput("total", binary_data=False), InferRequestedOutput("rows")]
    result = served.triton.infer("versioned", triton_inputs(ids=IDS), "10", outputs)
    assert result.get_output("total")["data"] == [14, 1] and np.array_equal(result.as_numpy("rows"), TABLE[IDS])
    assert served.triton.infer("flat", triton_inputs(ids=IDS), outputs=outputs[:1]).as_numpy("rows") is None


@pytest.mark.parametrize("size", [3, 0])
def test_every_datatype_in_mixed_forms(served, size):
    arrays = {own: np.array([1, 0, 100][:size], dtype) for own, dtype in TYPES.items()}
    arrays["float"] = np.float32([0.1, np.nan, -np.inf][:size])
    inputs = [triton_inputs(place % 2, **{f"x_{own}": arrays[own]})[0] for place, own in enumerate(TYPES)]
    for binary in (True, False):
        result = served.triton.infer(
            "echo", inputs[::-1], outputs=[InferRequestedOutput(f"y_{own}", binary) for own in TYPES]
        )
        for own, array in arrays.items():
            np.testing.assert_array_equal(result.as_numpy(f"y_{own}"), array, strict=True)


def test_plain_json_may_be_nested_or_flat(served):
    for request in (asking([[1, 2]]), asking([1, 2], shape=[1, 2])):
        answer = served.http.post(INFER, json=request | {"outputs": [{"name": "total"}]}).json()
        assert answer["outputs"] == [{"name": "total", "datatype": "INT64", "shape": [1], "data": [3]}]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ([], "dictionary"),
        ({"inputs": []}, "also needs 'ids'"),
        ({"inputs": asking([[1]])["inputs"] * 2}, "twice"),
        (asking([[1]], name="idz"), "no input 'idz'"),
        (asking([[1]], datatype="INT32"), "takes INT64, got 'INT32'"),
        (asking([1]), "takes dims ['batch', 'length'], got [1]"),
        (asking([1], shape=[1, -1]), "inputs[0].shape[1]"),
        (asking([1], shape=[1, 2]), "need 2 values, got 1"),
        (asking([[1.5]]), "INT64 cannot hold"),
        (asking([[2**63]]), "INT64 cannot hold"),
        (asking([["1"]]), "needs a number"),
        (asking([[10]]), "indices"),
        (asking([[1]], data=None), "either data or"),
        (asking([[1]], data=None, parameters={"binary_data_size": 4}), "binary_data_size of 8, got 4"),
        (asking([[1]], data=None, parameters={"binary_data_size": 8}), "but needs 8"),
        (asking([[1]]) | {"outputs": [{"name": "z"}]}, "no output 'z'"),
        (asking([[1]]) | {"outputs": [{"name": "rows", "parameters": {"classification": 2}}]}, "classification"),
    ],
)
def test_a_bad_request_is_explained(served, request_, words):
    refused(served.http.post(INFER, json=request_), 400, words)


def test_errors_of_routing_and_framing_have_the_protocols_form(served):
    refused(served.http.post("/v2/systemsharedmemory/unregister"), 404, "no such route")
    refused(served.http.get(INFER), 405, "takes POST")
    refused(served.http.post(INFER, content=b"\xff\x00"), 400, "JSON cannot be read")
    refused(served.http.post(INFER, content=b"{}", headers={"Content-Encoding": "br"}), 415, "'br'")
    packed = gzip.compress(json.dumps(asking([[1]])).encode())
    for content, words in [
        (packed[:-9], "cut short"),
        (packed + b"!", "goes on"),
        (b"{}", "not as its Content-Encoding"),
    ]:
        refused(served.http.post(INFER, content=content, headers={"Content-Encoding": "gzip"}), 400, words)
    pieces = (packed[place : place + 1] for place in range(len(packed)))
    assert served.http.post(INFER, content=pieces, headers={"Content-Encoding": "gzip"}).status_code == 200


def test_what_kserves_own_client_sends(served):
    request = asking([[1, 2]]) | {"id": "7", "model_name": "flat"}
    assert served.http.post(INFER, json=request).json()["outputs"][1]["data"] == [3]


def test_statistics_and_metrics(serve, tmp_path):
    lookup(tmp_path / "m.onnx", "[batching]\nmax_batch_size = 4")
    served = serve()
    for ids in ([[1], [2], [3]], [[4]], [[10]]):
        served.http.post("/v2/models/m/infer", json=asking(ids))
    (counts,) = served.triton.get_inference_statistics()["model_stats"]
    assert (counts["inference_count"], counts["execution_count"]) == (4, 2)
    assert [(own["batch_size"], own["compute_infer"]["count"]) for own in counts["batch_stats"]] == [(1, 1), (3, 1)]
    times = counts["inference_stats"]
    assert [times[name]["count"] for name in ("success", "fail", "queue", "compute_infer")] == [2, 1, 2, 2]
    assert times["success"]["ns"] > times["queue"]["ns"] + times["compute_infer"]["ns"] > 0
    lines = served.http.get("/metrics").text.splitlines()
    assert 'tensorwire_model_inferences_total{model="m",version="1"} 4.0' in lines
    assert 'tensorwire_model_requests_total{model="m",outcome="failure",version="1"} 1.0' in lines
