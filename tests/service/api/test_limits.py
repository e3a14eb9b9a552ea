"""Each limit refuses early, names its setting, and leaves the service running."""

import dataclasses
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorwire_engine.compiler.limits import Limits
from tensorwire_service.http.body import _depth
from tensorwire_service.settings import Settings

from ..helpers import BINARY, NPY, RAW, answer_on, data, eventually, framed, linear, npy, ok, refused, tensor, unframed

TWO_MIB = np.zeros(2**19, np.float32)


def test_limits_are_listed_by_their_settings(client_of):
    limits = ok(client_of(max_ops=3, memory_limit="1GiB").get("/v1/limits"))
    assert limits.keys() > {field.name for field in dataclasses.fields(Limits)} | {"max_json_depth", "stall_seconds"}
    assert all(name.removeprefix("token_") in Settings.model_fields for name in limits)
    assert (limits["max_ops"], limits["memory_limit"]) == (3, 2**30)


def test_counts(client_of):
    client = client_of(max_sessions=1, max_streams=1, max_ops=2)
    session = client.session()
    assert (
        refused(client.post("/v1/sessions", json={"engine": "cpu"}), 413, "limit_exceeded", "--max-sessions")["limit"]
        == 1
    )
    refused(session("PUT", "/streams/second"), 413, "limit_exceeded", "TENSORWIRE_MAX_STREAMS")
    ok(session.execute(inputs=[tensor("x", 1)], ops=[linear("x", "x")] * 2))
    refused(session.execute(ops=[linear("x", "x")] * 3), 413, "limit_exceeded", "--max-ops")
    ok(session("DELETE"))
    client.session()


def test_what_is_closed_counts_until_its_work_has_ended(client_of, stalled):
    client = client_of(max_sessions=1, max_streams=2)
    session = client.session()
    ok(session("PUT", "/streams/side"))
    with stalled():
        ok(session.execute("side", inputs=[tensor("x", 1)], ops=[linear("x", "x")], wait=False))
        ok(session("DELETE", "/streams/side"))
        refused(session("PUT", "/streams/side"), 429, "busy", "deleted ones")
    eventually(lambda: session("PUT", "/streams/side").is_success)
    with stalled():
        ok(session.execute(ops=[linear("x", "x")], wait=False))
        ok(session("DELETE"))
        refused(client.post("/v1/sessions", json={"engine": "cpu"}), 429, "busy", "closed ones")
    eventually(lambda: client.post("/v1/sessions", json={"engine": "cpu"}).is_success)


def test_inputs_and_fetches_are_counted(client_of):
    client = client_of(max_inputs=2, max_fetches=3)
    inputs = [tensor(name, 1) for name in "abc"]
    assert data(client.compute(inputs=inputs[:2], fetch=["a"] * 3)) == [1] * 3
    refused(client.compute(inputs=inputs), 413, "limit_exceeded", "--max-inputs")
    refused(client.compute(inputs=inputs[:2], fetch=["a"] * 4), 413, "limit_exceeded", "--max-fetches")


def test_a_session_pins_only_so_many_primitives(client_of):
    session = client_of(max_primitives=2).session()

    def pin(size):
        return session("POST", "/primitives", json={"kind": "softmax", "src": {"dims": [size]}})

    for size in (1, 2, 1):
        ok(pin(size))
    refused(pin(3), 413, "limit_exceeded", "--max-primitives")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_body_and_json_sizes(client_of, is_chunked):
    session = client_of(max_body_bytes=4000, max_json_bytes=100).session()

    def send(content, media_type, **query):
        return session.send("x", iter([content]) if is_chunked else content, media_type, **query)

    ok(send(bytes(4000), RAW, dims="1000"))
    refused(send(bytes(4004), RAW, dims="1001"), 413, "limit_exceeded", "--max-body-bytes")
    ok(send(b"1".ljust(100), "application/json"))
    refused(send(b"1".ljust(101), "application/json"), 413, "limit_exceeded", "--max-json-bytes")


@pytest.mark.parametrize(
    ("dims", "length", "status", "code"),
    [([2**40], 2**30, 413, "limit_exceeded"), ([2**28], 2**29, 400, "malformed_request")],
)
def test_sizes_are_refused_before_any_byte_or_allocation(client, dims, length, status, code):
    text, headers = framed({"inputs": [{"name": "small", "dims": [1]}, {"name": "x", "dims": dims}]})
    before = client.metric("tensorwire_memory_allocations_total")
    with client.start("POST", "/v1/compute?engine=cpu", headers | {"Content-Length": length}, text) as connection:
        refused(answer_on(connection), status, code)
    assert client.metric("tensorwire_memory_allocations_total") == before


def test_one_value_cannot_ask_for_a_huge_layout(client):
    refused(client.compute(inputs=[tensor("x", [1, 2], strides=[2**50])]), 413, "limit_exceeded", "--max-tensor-bytes")
    fetch = [{"name": "x", "strides": [2**50]}]
    refused(client.compute(inputs=[tensor("x", [1, 2])], fetch=fetch), 413, "limit_exceeded", "--max-tensor-bytes")


@pytest.mark.parametrize("values", [np.zeros(2**22, np.uint8), np.zeros((2**40, 0), np.uint8)], ids=["full", "empty"])
def test_an_answer_too_large_for_json_is_refused_before_anything_runs(cpu_session, values):
    cpu_session.put("x", values)
    request = {"inputs": [tensor("new", 1)], "fetch": ["x"]}
    refused(cpu_session.execute(**request), 413, "limit_exceeded", "--max-json-bytes", "Accept")
    refused(cpu_session("GET", "/tensors/x"), 413, "limit_exceeded", "--max-json-bytes")
    assert cpu_session.names() == {"x"}
    headers = {"Accept": BINARY, "Tensorwire-Sequence": "1"}
    assert (
        unframed(cpu_session("POST", "/streams/default/execute", json=request, headers=headers))[0][1]
        == values.tobytes()
    )
    refused(cpu_session.execute(sequence=1, **request), 413, "limit_exceeded")


def test_exhaustion_fails_only_the_request_that_does_not_fit(client_of, engine_name):
    client = client_of(memory_limit="3MiB")
    first, second = client.session(engine_name), client.session(engine_name)
    first.put("x", TWO_MIB)
    assert refused(second.send("x", npy(TWO_MIB), NPY), 507, "out_of_memory", "--memory-limit")["limit"] == 3 * 2**20
    refused(first.execute(inputs=[tensor("s", 1)], ops=[linear("s", "t"), linear("x", "y")]), 507, "out_of_memory")
    assert client.used_bytes() == TWO_MIB.nbytes
    assert data(second.execute(inputs=[tensor("s", 1)], ops=[linear("s", "t", 2)], fetch=["t"])) == [2]
    ok(first("DELETE", "/tensors/x"))
    second.put("x", TWO_MIB)


def test_memory_that_queued_requests_will_free_is_waited_for(client_of, stalled):
    session = client_of(memory_limit="5MiB").session()
    session.put("x", TWO_MIB)
    with ThreadPoolExecutor() as threads:
        with stalled():
            ok(session.execute(ops=[linear("x", "x", beta=1)], wait=False), 202)
            step = threads.submit(session.execute, ops=[linear("x", "x", beta=1)], wait=False)
            with pytest.raises(TimeoutError):
                step.result(0.1)
        ok(step.result(), 202)
        ok(session("POST", "/streams/default/wait"))
        with stalled():
            ok(session.execute(ops=[linear("x", "x", beta=1)], wait=False), 202)
            upload = threads.submit(session.put, "y", TWO_MIB)
            with pytest.raises(TimeoutError):
                upload.result(0.1)
        upload.result()
    assert (session.get("x") == 3).all()


def test_a_client_that_runs_ahead_leaves_memory_for_others(client_of, stalled):
    client = client_of(memory_limit="16MiB")
    session, other = client.session(), client.session()
    session.put("x", TWO_MIB)
    step = {"ops": [linear("x", "x", beta=1)], "wait": False}
    with ThreadPoolExecutor() as threads:
        with stalled():
            steps = threads.submit(lambda: [ok(session.execute(**step), 202) for _ in range(20)])
            with pytest.raises(TimeoutError):
                steps.result(0.5)
            other.put("y", np.zeros(2**21, np.float32))
        steps.result()
    assert (session.get("x") == 20).all()


def test_a_full_queue_is_busy(client_of, stalled):
    session = client_of(max_queued_requests=2).session()
    session.put("x", [0])
    step = {"ops": [linear("x", "x", beta=1)], "wait": False}
    with stalled():
        answers = [session.execute(sequence=sequence, **step) for sequence in range(3)]
    assert [answer.status_code for answer in answers] == [202, 202, 429]
    assert refused(answers[2], 429, "busy") and answers[2].headers["Retry-After"] == "1"
    eventually(lambda: session.execute(sequence=2, **step).status_code == 202)
    assert session.get("x").tolist() == [3]


def test_a_session_has_a_budget_that_counts_uploads_scratchpads_and_held_answers(client_of):
    client = client_of(session_memory_limit="3MiB")
    session, other = client.session(), client.session()

    def assert_full():
        assert refused(session.send("y", npy(TWO_MIB), NPY), 507, "out_of_memory", "--session-memory-limit")
        other.put("y", TWO_MIB)
        ok(other("DELETE", "/tensors/y"))

    with client.start("PUT", f"{session.path}/tensors/x?dims={2**19}", {"Content-Type": RAW, "Content-Length": 2**21}):
        eventually(client.used_bytes)
        assert_full()
    eventually(lambda: not client.used_bytes())

    session.put("x", TWO_MIB)
    held = {"Accept": BINARY, "Tensorwire-Sequence": "1"}
    unframed(session("POST", "/streams/default/execute", json={"fetch": ["x"], "free": ["x"]}, headers=held))
    assert_full()
    ok(session.execute(sequence=2))

    inputs = [tensor(name, [0] * 1024, dims=[1, 1, 1024, 1]) for name in ("query", "key", "value")]
    attention = {"primitive": {"kind": "attention"}, "args": {entry["name"]: entry["name"] for entry in inputs}}
    refused(session.execute(inputs=inputs, ops=[attention]), 507, "out_of_memory", "--session-memory-limit")


def test_tensors_are_counted(client_of):
    session = client_of(max_tensors=2).session()
    ok(session.execute(inputs=[tensor("a", 1)], ops=[linear("a", "b"), linear("b", "c")], free=["c"]))
    refused(session.execute(ops=[linear("a", "c")]), 413, "limit_exceeded", "--max-tensors")
    refused(session.send("c", npy([1]), NPY), 413, "limit_exceeded", "--max-tensors")
    ok(session.execute(ops=[linear("a", "b"), linear("a", "c")], free=["a"]))
    assert session.names() == {"b", "c"}


def test_json_depth(client_of):
    client = client_of(max_json_depth=5)
    assert data(client.compute(inputs=[tensor("x", [[1]] * 9)], fetch=["x"])) == [[[1]] * 9]
    refused(client.compute(inputs=[tensor("x", [[[1]]])]), 413, "limit_exceeded", "--max-json-depth")


_TEXT = st.text('[]{}"\\ a')


@given(st.recursive(_TEXT, lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner)))
def test_brackets_in_strings_add_no_depth(value):
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)

    with mock.patch("tensorwire_service.http.body._MARKS_AT_ONCE", 3):
        assert _depth(json.dumps(value).encode(), 1000) == depth(value)


def test_json_in_flight_is_bounded(client_of):
    client = client_of(max_json_bytes=10**5)
    with ExitStack() as stack:
        for _ in range(8):
            upload = client.start("POST", "/v1/compute", {"Content-Length": 10**5, "Expect": "100-continue"})
            assert stack.enter_context(upload).recv(100).startswith(b"HTTP/1.1 100")
        refused(client.post("/v1/compute?engine=cpu", content="{}".ljust(10**5)), 429, "busy", "JSON in flight")
        refused(client.compute(inputs=[tensor("x", [0] * 4000)], fetch=["x"]), 429, "busy", "JSON in flight")
        ok(client.compute())
    eventually(lambda: client.post("/v1/compute?engine=cpu", content="{}".ljust(10**5)).status_code == 200)


def test_a_head_without_end_is_refused(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=20) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nName: " + b"x" * 2**16)
        refused(answer_on(connection), 431, "malformed_request", "65,536")
