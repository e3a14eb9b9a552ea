"""Sessions, their leases and their streams."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..helpers import RAW, Session, answer_on, data, eventually, linear, ok, refused, tensor


def test_open_use_and_close(client, engine_name):
    opened = ok(client.post("/v1/sessions", json={"engine": engine_name}), 201)
    assert (opened["engine"], opened["ttl_seconds"]) == ({"opencl": "opencl:0"}.get(engine_name, "cpu"), 3600)
    session = Session(client, opened["id"])
    session.put("x", [0] * 256)
    assert ok(session("GET")) == opened | {"used_bytes": 1024, "tensors": 1, "streams": ["default"], "pending": 0}
    assert ok(client.get("/v1/sessions")) == {"sessions": [ok(session("GET"))]}
    ok(session("DELETE"), 204)
    assert client.used_bytes() == 0
    for method, path in [("GET", ""), ("DELETE", ""), ("GET", "/tensors"), ("POST", "/streams/default/execute")]:
        refused(session(method, path), 404, "session_not_found", "closed")


def test_the_body_is_optional(client):
    assert ok(client.post("/v1/sessions"), 201)["ttl_seconds"] == 3600


@pytest.mark.parametrize(
    "text", ['{"ttl_seconds": 0}', '{"ttl_seconds": NaN}', '{"ttl_seconds": 1e99}', '{"ttl": 5}', '{"engine": 0}', "[]"]
)
def test_bad_options(client, text):
    refused(client.post("/v1/sessions", content=text), 422, "invalid_arguments")


def test_unknown_query_parameters_are_not_ignored(client):
    refused(client.post("/v1/sessions?engine=gpu"), 422, "invalid_arguments", "'engine'")
    refused(client.post("/v1/compute?engine=cpu&call=1", json={}), 422, "invalid_arguments", "takes engine; got 'call'")


def test_a_missing_session_says_why(client, client_of, monkeypatch):
    restarted = client_of().session()
    refused(Session(client, restarted.id)("GET"), 404, "session_not_found", "restarted")
    monkeypatch.setattr("socket.gethostname", lambda: "Pod-7.cluster.local")
    elsewhere = client_of().session()
    assert elsewhere.id.startswith("pod-7.")
    refused(Session(client, elsewhere.id)("GET"), 404, "session_not_found", "belongs to the server 'pod-7'")
    refused(Session(client, "undefined")("GET"), 404, "session_not_found", "no session id")


TTL = 0.5


def is_open(session):
    return session.id in session.client.get("/v1/sessions").text


def test_requests_renew_a_lease_and_its_end_frees_everything(client):
    session = client.session(ttl_seconds=TTL)
    session.put("x", [1])
    for _ in range(20):
        time.sleep(TTL / 10)
        ok(session("GET"))
    eventually(lambda: client.used_bytes() == 0)
    refused(session("GET"), 404, "session_not_found", "lease", str(TTL))


def test_a_lease_stands_still_during_an_upload_and_during_queued_work(client, stalled):
    uploading, working = client.session(ttl_seconds=TTL), client.session(ttl_seconds=TTL)
    headers = {"Content-Type": RAW, "Content-Length": 4}
    with stalled(), client.start("PUT", f"{uploading.path}/tensors/x?dims=1", headers, b"\0\0") as connection:
        ok(working.execute(inputs=[tensor("x", [1])], ops=[linear("x", "x")], wait=False), 202)
        time.sleep(TTL * 1.9)
        connection.sendall(b"\0\0")
        ok(answer_on(connection), 201)
    time.sleep(TTL * 0.2)
    assert is_open(working) and is_open(uploading)
    eventually(lambda: not is_open(working) and not is_open(uploading))


def test_closing_lets_accepted_requests_finish_and_refuses_those_still_arriving(client, session, stalled):
    headers = {"Content-Type": RAW, "Content-Length": 4}
    with ThreadPoolExecutor() as threads:
        with stalled(), client.start("PUT", f"{session.path}/tensors/late?dims=1", headers) as connection:
            eventually(client.used_bytes)
            accepted = threads.submit(session.execute, inputs=[tensor("x", 2)], ops=[linear("x", "y", 3)], fetch=["y"])
            eventually(lambda: ok(session("GET"))["pending"])
            ok(session("DELETE"), 204)
            connection.sendall(bytes(4))
            refused(answer_on(connection), 404, "session_not_found")
        assert data(accepted.result()) == [6]


def test_streams(cpu_session, stalled):
    idle = {"name": "side", "scratchpad_bytes": 0, "scratchpad_allocations": 0, "pending": 0, "sequence": None}
    assert ok(cpu_session("PUT", "/streams/side"), 201) == idle
    with stalled():
        ok(cpu_session.execute("side", 3, inputs=[tensor("x", 1)], ops=[linear("x", "y", 2)], wait=False), 202)
        assert ok(cpu_session("PUT", "/streams/side"), 200) == idle | {"pending": 1, "sequence": 3}
        assert data(cpu_session.execute(inputs=[tensor("z", 5)], fetch=["z"])) == [5]
    assert ok(cpu_session("POST", "/streams/side/wait")) == idle | {"sequence": 3}
    ok(cpu_session("DELETE", "/streams/side"), 204)
    for method, path in [("GET", ""), ("DELETE", ""), ("POST", "/wait"), ("POST", "/execute")]:
        refused(cpu_session(method, f"/streams/side{path}", json={}), 404, "stream_not_found", "'side'")
    refused(cpu_session("DELETE", "/streams/default"), 422, "invalid_arguments")
    refused(cpu_session("PUT", "/streams/-"), 422, "invalid_arguments", "a name is")


def test_profile(session):
    request = {"inputs": [tensor("x", [1])], "ops": [linear("x", "y")], "fetch": [{"name": "y", "dtype": "f16"}]}
    (timing,) = ok(session.execute(profile=True, **request))["profile"]
    assert timing.keys() == {"kind", "prop", "implementation", "shapes", "start_seconds", "device_seconds"}
    assert timing["kind"] == "eltwise" and timing["device_seconds"] > 0
    assert "profile" not in ok(session.execute(**request))
