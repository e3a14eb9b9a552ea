"""The real `tritonclient.grpc`, and Triton's generated stubs where the client would not send what is to be tested."""

import contextlib
import queue
import re
import socket
import threading

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http
import trustme
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tensorwire_service.auth import local_users
from tensorwire_service.rpc.methods import METHODS
from tensorwire_service.rpc.schema import CLASSES
from tests.engine.onnx.models import saved
from tests.service.helpers import Client, eventually
from tests.service.helpers import served as served_process

from .conftest import serving
from .helpers import TABLE, asking, lookup, scaling, triton_inputs

IDS = np.int64([[1, 9, 4], [0, -1, 2]])
TYPES = {
    "double": np.float64, "float": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16,
    "int64": np.int64, "int32": np.int32, "int8": np.int8, "uint8": np.uint8, "bool": bool,
}  # fmt: skip
WHEN_FULL = "[batching]\nmax_batch_size = 2\nmax_delay_seconds = 60"
Code = grpc.StatusCode


def inputs(**arrays):
    described = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)) for name, array in arrays.items()
    ]
    return [entry.set_data_from_numpy(arrays[entry.name()]) for entry in described]


@contextlib.contextmanager
def failing(code, words):
    with pytest.raises((InferenceServerException, grpc.RpcError), match=words) as caught:
        yield
    error = caught.value
    assert str(error.code() if isinstance(error, grpc.RpcError) else error.status()) == str(code)


@contextlib.contextmanager
def streaming(client, **options):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result), **options)
    yield lambda: answers.get(timeout=60)
    client.stop_stream()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    lookup(folder / "m.onnx")
    lookup(folder / "pairs/3/model.onnx", WHEN_FULL)
    (folder / "corrupt.onnx").write_bytes(b"\xff" * 40)
    for name in TYPES:
        saved(folder / f"{name}.onnx", f"({name}[n] x) => ({name}[n] y) {{ y = Identity(x) }}")
        (folder / f"{name}.toml").write_text('engine = "numpy"')
    with serving(folder, grpc_port=0, max_grpc_bytes=10**5, max_json_bytes=10**4) as served:
        yield served


@pytest.fixture(scope="module")
def channel(served):
    with grpc.insecure_channel(served.server.grpc_address) as channel:
        yield channel


@pytest.fixture(scope="module")
def stub(channel):
    return service_pb2_grpc.GRPCInferenceServiceStub(channel)


def test_the_messages_are_tritons():
    def check(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated), field
            if field.message_type:
                check(field.message_type, other.message_type)

    methods = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods_by_name
    for name, method in METHODS.items():
        check(CLASSES[method.request].DESCRIPTOR, methods[name].input_type)
        check(CLASSES[method.response].DESCRIPTOR, methods[name].output_type)
    check(CLASSES["StreamResponse"].DESCRIPTOR, methods["ModelStreamInfer"].output_type)


def test_health_and_metadata(served, channel):
    client = served.grpc
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("pairs", "3")
    assert not any(client.is_model_ready(*model) for model in (["corrupt"], ["nil"], ["pairs", "1"]))
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"  # status: SERVING
    assert client.get_server_metadata(as_json=True) == served.triton.get_server_metadata()
    assert client.get_model_repository_index(as_json=True)["models"] == served.triton.get_model_repository_index()
    metadata, config = client.get_model_metadata("pairs"), client.get_model_config("pairs").config
    assert (metadata.versions, metadata.outputs[0].name, metadata.outputs[0].shape) == (["3"], "rows", [-1, -1, 3])
    assert (config.max_batch_size, config.dynamic_batching.max_queue_delay_microseconds) == (2, 60 * 10**6)
    assert (config.input[0].dims, config.input[0].data_type) == ([-1], triton.model_config_pb2.TYPE_INT64)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_inference(served, compression):
    result = served.grpc.infer("m", inputs(ids=IDS), request_id="é", compression_algorithm=compression, priority=1)
    assert np.array_equal(result.as_numpy("rows"), TABLE[IDS]) and result.as_numpy("total").tolist() == [14, 1]
    assert (result.get_response().id, result.get_response().model_version) == ("é", "1")
    result = served.grpc.infer("m", inputs(ids=IDS), outputs=[triton.InferRequestedOutput("total")])
    assert [output.name for output in result.get_response().outputs] == ["total"]


def test_requests_that_differ_in_one_thing_get_their_own_answers(served):
    """What both protocols cache is keyed by all that decides it. The lengths need varints of one to three bytes."""
    for length, value, names, id in [
        (2, 1, ["rows", "total"], ""),
        (2, 5, ["rows", "total"], "a"),
        (2, 6, ["total", "rows"], ""),
        (2, 7, ["total"], ""),
        (11, 8, ["rows", "total"], ""),
        (1400, 9, ["rows", "total"], ""),
    ]:
        ids = np.full((1, length), value)
        over_grpc = served.grpc.infer(
            "m", inputs(ids=ids), outputs=list(map(triton.InferRequestedOutput, names)), request_id=id
        )
        over_http = served.triton.infer(
            "m", triton_inputs(ids=ids), outputs=list(map(tritonclient.http.InferRequestedOutput, names)), request_id=id
        )
        for result, fields in (over_grpc, over_grpc.get_response(as_json=True)), (over_http, over_http.get_response()):
            assert ([own["name"] for own in fields["outputs"]], fields.get("id", "")) == (names, id)
            for name in names:
                assert np.array_equal(result.as_numpy(name), {"rows": TABLE[ids], "total": ids.sum(1)}[name])


@pytest.mark.parametrize("name", TYPES)
def test_every_datatype(served, name):
    for x in (np.array([0, 1, 100], TYPES[name]), np.zeros(0, TYPES[name])):
        y = served.grpc.infer(name, inputs(x=x)).as_numpy("y")
        assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


def typed(model, field, values, shape=None, **fields):
    datatype = np_to_triton_dtype(TYPES[model])
    tensor = {"name": "x", "datatype": datatype, "shape": shape or [len(values)], "contents": {field: values}}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], **fields)


def test_values_in_typed_fields(stub):
    for model, field, values in [
        ("bool", "bool_contents", [True, False]),
        ("int8", "int_contents", [-128, 127]),
        ("uint8", "uint_contents", [0, 255]),
        ("int32", "int_contents", [-(2**31), 7]),
        ("int64", "int64_contents", [2**63 - 1, -1]),
        ("float", "fp32_contents", [0.5, -np.inf]),
        ("double", "fp64_contents", [0.1, 1e300]),
    ]:
        (raw,) = stub.ModelInfer(typed(model, field, values)).raw_output_contents
        assert np.frombuffer(raw, TYPES[model]).tolist() == values


def test_errors_name_their_cause(served, stub, channel):
    raw = typed("float", "fp32_contents", [], [2], raw_input_contents=[b"1234"])
    for request, words in [
        (typed("int8", "int_contents", [128]), "INT8 cannot hold 128"),
        (typed("float", "fp64_contents", [1.0]), "1 values in fp32_contents, got 0"),
        (typed("float16", "fp32_contents", [1.0]), "only in raw_input_contents"),
        (typed("float", "fp32_contents", [1.0], [-1]), "shape"),
        (typed("float", "fp32_contents", [1.0], raw_input_contents=[b"1234"]), "and no contents"),
        (raw, "needs 8 bytes"),
    ]:
        with failing(Code.INVALID_ARGUMENT, words):
            stub.ModelInfer(request)
    for code, words, model, ids, options in [
        (Code.NOT_FOUND, "no model 'nil'", "nil", IDS, {}),
        (Code.INVALID_ARGUMENT, "did not load", "corrupt", IDS, {}),
        (Code.INVALID_ARGUMENT, "takes INT64", "m", np.int32(IDS), {}),
        (Code.INVALID_ARGUMENT, "indices", "m", IDS + 10, {}),
        (Code.INVALID_ARGUMENT, "sequence_id", "m", IDS, {"sequence_id": 5}),
        (Code.DEADLINE_EXCEEDED, "deadline", "pairs", IDS[:1], {"timeout": 1000}),
        (Code.RESOURCE_EXHAUSTED, "larger than max", "m", np.zeros((1, 20_000), np.int64), {}),
        (Code.RESOURCE_EXHAUSTED, "--max-grpc-bytes", "m", np.zeros((1, 10_000), np.int64), {}),
    ]:
        with failing(code, words):
            served.grpc.infer(model, inputs(ids=ids), **options)
    with failing(Code.RESOURCE_EXHAUSTED, "--max-json-bytes"):
        stub.ModelInfer(typed("float", "fp32_contents", [1.0] * 3000))
    with failing(Code.INVALID_ARGUMENT, "not of the type"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")
    with failing(Code.UNIMPLEMENTED, None):
        served.grpc.get_system_shared_memory_status()
    assert 'tensorwire_requests_total{route="grpc_infer",status="404"} 1' in served.http.get("/metrics").text


def test_both_protocols_share_a_batch(served):
    before, answers = served.counts("pairs"), queue.Queue()
    served.grpc.async_infer("pairs", inputs(ids=IDS[:1]), lambda result, error: answers.put(error or result))
    assert served.http.post("/v2/models/pairs/infer", json=asking([[2, 2, 2]])).json()["outputs"][1]["data"] == [6]
    assert answers.get(timeout=60).as_numpy("total") == [14]
    (counts,) = served.grpc.get_inference_statistics("pairs").model_stats
    assert (counts.inference_count - before[0], counts.execution_count - before[1]) == (2, 1)
    assert counts.batch_stats[0].batch_size == 2 and counts.inference_stats.compute_infer.ns > 0


def test_a_client_that_gives_up_leaves_the_queue(served):
    with failing(Code.DEADLINE_EXCEEDED, None):
        served.grpc.infer("pairs", inputs(ids=IDS[:1]), client_timeout=0.1)
    eventually(lambda: not served.server._service.access.requests)
    assert served.grpc.infer("pairs", inputs(ids=IDS)).as_numpy("total").tolist() == [14, 1]


def test_a_stream_answers_in_order_and_outlives_an_error(served):
    with streaming(served.grpc) as answer:
        for id, model in enumerate(["pairs", "m", "nil", "pairs"]):  # the first can run only with the last
            served.grpc.async_stream_infer(model, inputs(ids=np.int64([[id]])), request_id=str(id))
        first, second, error, last = (answer() for _ in range(4))
    assert [own.as_numpy("total").item() for own in (first, second, last)] == [0, 1, 3]
    assert "no model 'nil'" in error.message() and last.get_response().id == "3"
    with streaming(served.grpc, headers={"triton_grpc_error": "true"}) as answer:
        served.grpc.async_stream_infer("nil", inputs(ids=IDS))
        assert answer().status() == str(Code.NOT_FOUND)


def test_tokens_and_their_quotas(serve, tmp_path):
    lookup(tmp_path / "m.onnx")
    (tmp_path / "tokens").write_text('[small]\ntoken = "s"\nmemory_limit = "10KB"')
    served = serve(grpc_port=0, token="large", token_file=tmp_path / "tokens")
    client, small = served.grpc, {"authorization": "Bearer s"}
    with failing(Code.UNAUTHENTICATED, "needs a token"):
        client.infer("m", inputs(ids=IDS))
    with streaming(client, headers={"authorization": "Bearer wrong"}) as answer:
        assert answer().status() == str(Code.UNAUTHENTICATED)
    for length in (2000, 1000):  # the inputs do not fit, and then the outputs
        with failing(Code.RESOURCE_EXHAUSTED, "this token's memory_limit"):
            client.infer("m", inputs(ids=np.ones((1, length), np.int64)), headers=small)
    for change in (client.unload_model, client.load_model):
        with failing(Code.PERMISSION_DENIED, "manage_models"):
            change("m", headers=small)
        change("m", headers=served.headers)
        assert client.is_model_ready("m", headers=small) == (change == client.load_model)
    eventually(lambda: served.used_bytes() < 1000)


def test_a_call_that_sends_nothing_is_counted_and_then_dropped(serve):
    served, done = serve(grpc_port=0, max_requests=1, stall_seconds=0.5), threading.Event()
    with grpc.insecure_channel(served.server.grpc_address) as channel:
        call = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer").future(iter(done.wait, True))
        eventually(lambda: served.server._service.access.requests)
        with failing(Code.UNAVAILABLE, "--max-requests"):
            served.grpc.is_server_live()
        with failing(Code.UNAVAILABLE, "--stall-seconds"):
            call.result()
        done.set()


@pytest.mark.skipif(not local_users.can_identify_users(), reason="only Linux tells who owns a socket")
def test_without_a_token_only_the_servers_user_is_served(serve, monkeypatch):
    served = serve(grpc_port=0)
    client, access = served.grpc, served.server._service.access
    monkeypatch.setattr(access, "_is_for_one_user", True)  # an embedded server has either a token or no_auth
    assert client.is_server_live()
    monkeypatch.setattr(local_users, "_socket_owner", lambda *_: 54321)
    with failing(Code.PERMISSION_DENIED, "the user who started it"):
        client.is_server_live()


def test_tls(serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    served = serve(grpc_port=0, tls_cert=tmp_path / "tls.pem")
    with triton.InferenceServerClient(
        served.server.grpc_address, ssl=True, root_certificates=tmp_path / "ca.pem"
    ) as tls:
        assert tls.is_server_live()
    with failing(Code.UNAVAILABLE, None):
        served.grpc.is_server_live()


@pytest.mark.slow
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6")
def test_a_server_on_ipv6_answers_its_streams_before_it_stops(tmp_path):
    scaling(tmp_path / "m.onnx", 2)
    (tmp_path / "m.toml").write_text('engine = "numpy"\n[batching]\nmax_batch_size = 2\nmax_delay_seconds = 0.5')
    with served_process("--host", "[::1]", "--port", 0, "--grpc-port", 0, "--models", tmp_path) as process:
        (address,) = re.findall(r"gRPC is listening on (\[::1\]:\d+)", process.stdout.readline())
        with triton.InferenceServerClient(address) as client, streaming(client) as answer, Client(process.url) as http:
            client.async_stream_infer("m", inputs(x=np.float32([[3]])))
            eventually(lambda: re.search(r"model_(pending_requests|executions_total)\S* 1", http.get("/metrics").text))
            process.terminate()
            assert answer().as_numpy("y") == 6 and "stopping" in answer().message()
        assert process.wait(20) == 0
