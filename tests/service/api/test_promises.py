"""The eight promises of docs/http-api.md."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import httpx
import numpy as np
import pytest

from ..helpers import (
    FAILING,
    RAW,
    Client,
    Session,
    data,
    eventually,
    framed,
    linear,
    loss,
    ok,
    refused,
    tensor,
    unframed,
)

ADD_ONE = {"ops": [linear("x", "x", beta=1)]}


class TestCheckedWholeFirst:
    @pytest.mark.parametrize(
        ("flaw", "status", "code"),
        [
            ({"ops": [linear("x", "y"), linear("missing", "z")]}, 404, "tensor_not_found"),
            ({"ops": [linear("x", "y"), {"primitive": "0" * 64, "args": {}}]}, 404, "primitive_not_found"),
            ({"ops": [linear("x", "y"), loss("x", "x", "z")]}, 422, "invalid_arguments"),
            ({"fetch": ["missing"]}, 404, "tensor_not_found"),
            ({"fetch": [{"name": "x", "format": "nchw"}]}, 422, "invalid_arguments"),
            ({"free": ["kept", "missing"]}, 404, "tensor_not_found"),
        ],
    )
    def test_a_refused_request_changes_nothing(self, session, flaw, status, code):
        session.put("x", [1, 2])
        session.put("kept", [3])
        before = ok(session("GET"))
        request = {"inputs": [tensor("x", [8, 9])], "ops": [linear("x", "y")], "free": ["kept"]} | flaw
        assert "accepted" not in refused(session.execute(sequence=1, **request), status, code)
        assert ok(session("GET")) == before
        assert session.get("x").tolist() == [1, 2]
        assert ok(session("GET", "/streams/default"))["sequence"] is None

    def test_a_broken_upload_changes_nothing(self, client, session):
        session.put("x", [1, 2])
        before = client.used_bytes()
        headers = {"Content-Type": RAW, "Content-Length": 2**22}
        with client.start("PUT", f"{session.path}/tensors/x?dims={2**20}", headers, bytes(2**21)):
            eventually(lambda: client.used_bytes() > before)
            assert session.get("x").tolist() == [1, 2]
        eventually(lambda: client.used_bytes() == before)
        assert session.get("x").tolist() == [1, 2]

    def test_it_is_checked_against_what_earlier_requests_will_leave(self, session, stalled):
        with stalled():
            ok(session.execute(inputs=[tensor("x", [1, 2])], ops=[linear("x", "y", 2)], free=["x"], wait=False), 202)
            ok(session.execute(ops=[linear("y", "z", 2)], wait=False), 202)
            refused(session.execute(ops=[linear("x", "z")], wait=False), 404, "tensor_not_found")
        assert session.get("z").tolist() == [4, 8]

    def test_disconnecting_cancels_nothing(self, client, session, stalled):
        session.put("x", [1])
        body, headers = framed(ADD_ONE)
        with stalled():
            with client.start("POST", session.execute_path, headers | {"Content-Length": len(body)}, body):
                eventually(lambda: ok(session("GET"))["pending"] == 1)
            assert ok(session("GET"))["pending"] == 1
        assert session.get("x").tolist() == [2]


class TestInOrder:
    def test_across_streams(self, session, stalled):
        session.put("x", [1])
        streams, expected = ["default", "a", "b"], 1
        for stream in streams:
            ok(session("PUT", f"/streams/{stream}"))
        with stalled():
            for step in range(18):
                ok(session.execute(streams[step % 3], ops=[linear("x", "x", 2, step % 5)], wait=False), 202)
                expected = 2 * expected + step % 5
        assert session.get("x").tolist() == [expected]

    def test_a_slow_download_is_the_value_at_its_acceptance(self, client, session):
        old = np.arange(2**23, dtype=np.float32)
        session.put("x", old)
        with client.start("GET", f"{session.path}/tensors/x", {"Accept": RAW}) as connection:
            download = HTTPResponse(connection)
            download.begin()
            start = download.read(1024)
            ok(session.execute(ops=[linear("x", "x", -1)]))
            session.put("x", np.zeros_like(old))
            session.put("x", np.ones_like(old))
            assert start + download.read() == old.tobytes()

    def test_a_source_that_is_deleted_stays_until_it_has_been_read(self, session, stalled):
        session.put("x", np.full(1000, 3, np.float32))
        with stalled():
            ok(session.execute(ops=[linear("x", "y", 2)], wait=False), 202)
            ok(session("DELETE", "/tensors/x"), 204)
            session.put("other", np.full(1000, 7, np.float32))
        assert (session.get("y") == 6).all()

    def test_two_streams_racing_on_one_primitive_each_get_their_own_result(self, session):
        descriptor = {"kind": "prelu", "prop": "backward", "src": {"dims": [64, 64]}, "weights": {"dims": [1, 1]}}
        primitive = ok(session("POST", "/primitives", json=descriptor))
        assert primitive["scratchpad_bytes"] > 0
        session.put("weights", [[0.5]])
        session.put("ones", np.ones((64, 64), np.float32))

        def race(value):
            name = f"racer{value}"
            ok(session("PUT", f"/streams/{name}"))
            session.put(name, np.full((64, 64), -value, np.float32))
            results = [f"{name}.{run}" for run in range(100)]
            args = {"src": name, "weights": "weights", "diff_dst": "ones"}
            ops = [{"primitive": primitive["id"], "args": args | {"diff_weights": result}} for result in results]
            return {sums[0][0] for _ in range(5) for sums in data(session.execute(name, ops=ops, fetch=results))}

        with ThreadPoolExecutor() as threads:
            assert list(threads.map(race, [1, 2])) == [{-4096}, {-8192}]


class TestAtMostOnce:
    def test_the_latest_is_replayed_and_older_ones_are_refused(self, session):
        session.put("x", [0])
        assert data(session.execute(sequence=5, fetch=["x"], **ADD_ONE)) == [[1]]
        session.put("x", [10])
        assert data(session.execute(sequence=5, fetch=["x"], **ADD_ONE)) == [[1]]
        assert data(session.execute(sequence=6, fetch=["x"], **ADD_ONE)) == [[11]]
        refused(session.execute(sequence=5, **ADD_ONE), 409, "already_executed", "5", "6")
        assert session.get("x").tolist() == [11]
        assert ok(session("GET", "/streams/default"))["sequence"] == 6

    def test_a_retry_awaits_its_original(self, session, stalled):
        session.put("x", [0])
        with ThreadPoolExecutor() as threads:
            with stalled():
                tries = [threads.submit(session.execute, sequence=0, fetch=["x"], **ADD_ONE) for _ in range(4)]
                eventually(lambda: ok(session("GET"))["pending"])
            assert [data(each.result()) for each in tries] == [[[1]]] * 4
        assert session.get("x").tolist() == [1]

    def test_a_202_and_a_failure_are_replayed_too(self, session):
        session.put("x", [0])
        for _ in range(2):
            ok(session.execute(sequence=1, wait=False, **ADD_ONE), 202)
        assert session.get("x").tolist() == [1]
        first, again = (session.execute(sequence=2, **FAILING) for _ in range(2))
        assert refused(first, 422, "index_out_of_range") == again.json()

    def test_a_retry_needs_no_memory_for_its_inputs(self, client_of):
        session = client_of(memory_limit="3MiB").session()
        body, headers = framed({"inputs": [{"name": "x", "dims": [2**19]}]}, 2**21)
        for _ in range(2):
            response = session.client.post(
                session.execute_path, content=body, headers=headers | {"Tensorwire-Sequence": "1"}
            )
            assert unframed(response) == []

    def test_through_a_proxy_that_drops_the_answer(self, server, client, session):
        session.put("x", [0])

        def forward_and_drop(listener):
            with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", client.base_url.port)) as far:
                request = b""
                while not request.endswith(b"]}"):
                    request += near.recv(65536)
                far.sendall(request)
                far.recv(1)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=forward_and_drop, args=[listener], daemon=True).start()
            proxied = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", server.token)
            with proxied, pytest.raises(httpx.TransportError):
                Session(proxied, session.id).execute(sequence=1, fetch=["x"], **ADD_ONE)
        assert session.get("x").tolist() == [1]
        assert data(session.execute(sequence=1, fetch=["x"], **ADD_ONE)) == [[1]]


class TestNoHalfResults:
    def test_outputs_and_what_follows_from_them_are_invalid_until_written_again(self, session):
        problem = refused(session.execute(**FAILING), 422, "index_out_of_range", "ops[0].args.labels")
        assert (problem["accepted"], problem["op"], problem["argument"]) == (True, 0, "labels")
        refused(session.execute(ops=[linear("loss", "scaled")]), 409, "tensor_invalid", "labels from 0 to 1")
        for name in ("loss", "scaled"):
            refused(session("GET", f"/tensors/{name}"), 409, "tensor_invalid", name, "labels from 0 to 1")
        session.put("loss", [3])
        assert data(session.execute(ops=[linear("loss", "scaled", 2)], fetch=["scaled"])) == [[6]]

    def test_a_bad_label_does_not_ruin_the_weights(self, session):
        inputs = [tensor("w", [1, 2]), tensor("g", [1, 1]), tensor("rate", [0.5]), *FAILING["inputs"]]
        step = {"primitive": {"kind": "sgd"}, "args": {"weights": "w", "diff_weights": "g", "learning_rate": "rate"}}
        ops = [step, *FAILING["ops"], step, linear("g", "after"), step]
        refused(session.execute(inputs=inputs, ops=ops), 422, "index_out_of_range", "ops[1]")
        assert session.get("w").tolist() == [0.5, 1.5]

    @pytest.mark.parametrize("reporter", ["wait", "execute"])
    def test_after_a_202_the_stream_reports_the_failure_once(self, session, reporter):
        ok(session.execute(wait=False, **FAILING), 202)
        request = {"inputs": [tensor("next", [1])]} if reporter == "execute" else None
        path = f"/streams/default/{reporter}"
        refused(session("POST", path, json=request), 422, "index_out_of_range", "an earlier request")
        assert "next" not in session.names()
        ok(session("POST", path, json=request), 200)

    def test_a_fault_of_the_engine_leaves_inout_arguments_as_they_were(self, session, monkeypatch):
        session.put("x", [1, 2])
        accumulate = {"kind": "reorder", "post_ops": [{"kind": "sum"}]}
        with monkeypatch.context() as patch:
            patch.setattr("tensorwire_engine.compiler.primitive.Primitive.execute", lambda *_: bytearray(2**62))
            ops = [{"primitive": accumulate, "args": {"src": "x", "dst": "x"}}, linear("x", "y")]
            assert refused(session.execute(ops=ops), 507, "out_of_memory")["accepted"]
        assert session.get("x").tolist() == [1, 2]
        refused(session("GET", "/tensors/y"), 409, "tensor_invalid")


@pytest.mark.parametrize(
    ("primitive", "others"),
    [
        ({"kind": "shuffle", "group_size": 4}, {}),
        ({"kind": "reorder", "dst": {"format": "ba", "dtype": "bf16"}}, {}),
        ({"kind": "softmax", "axis": 0}, {}),
        ({"kind": "matmul"}, {"weights": "x"}),
    ],
    ids=lambda value: value.get("kind", ""),
)
def test_in_place_gives_the_same_as_out_of_place(session, primitive, others):
    session.put("x", np.random.default_rng(0).normal(size=(96, 96)))
    ops = [{"primitive": primitive, "args": {"src": "x", "dst": dst, **others}} for dst in ("y", "x")]
    ok(session.execute(ops=ops))
    assert session.fetch("x", RAW).content == session.fetch("y", RAW).content


def test_the_same_request_gives_the_same_bits_alone_and_under_load(client, engine_name):
    values = np.random.default_rng(0).normal(size=(64, 8, 32, 32)).astype(np.float32)
    norm = {"kind": "batch_normalization", "prop": "forward_training"}
    request = {
        "inputs": [{"name": "x", "dims": values.shape}],
        "ops": [{"primitive": norm, "args": {"src": "x", "dst": "y", "variance": "variance"}}],
        "fetch": ["y", "variance"],
    }
    body, headers = framed(request, values)

    def send(_):
        return unframed(client.post("/v1/compute", params={"engine": engine_name}, content=body, headers=headers))

    alone = send(None)
    with ThreadPoolExecutor(4) as threads:
        assert all(answer == alone for answer in threads.map(send, range(8)))


def test_in_a_steady_loop_neither_the_scratchpad_nor_the_pool_grows(client, session):
    def step(rows):
        inputs = [tensor("x", [[-1] * 64] * rows), tensor("w", [[0.5] * 64])]
        args = {"src": "x", "weights": "w", "diff_dst": "x", "diff_weights": "dw"}
        ops = [{"primitive": {"kind": "prelu", "prop": "backward"}, "args": args}]
        assert data(session.execute(inputs=inputs, ops=ops, fetch=["dw"], free=["x"])) == [[[rows] * 64]]

    def growth():
        stream = ok(session("GET", "/streams/default"))
        allocations = client.metric("tensorwire_memory_allocations_total")
        return stream["scratchpad_bytes"], stream["scratchpad_allocations"], allocations

    for rows in [64, 2] * 3:
        step(rows)
    steady = growth()
    assert min(steady) > 0
    for rows in [64, 2] * 15:
        step(rows)
    assert growth() == steady


@pytest.mark.parametrize("same_session", [False, True])
def test_no_answer_holds_what_was_left_in_memory(client, session, engine_name, same_session):
    other = session if same_session else client.session(engine_name)
    for _ in range(2):
        ok(other.execute(inputs=[tensor(name, ["NaN"] * 16) for name in "abcd"], free=list("abcd")))
    if not same_session:
        ok(other("DELETE"), 204)
    block = {"primitive": {"kind": "reorder", "dst": {"format": "nChw16c"}}, "args": {"src": "x", "dst": "y"}}
    exp = {"primitive": {"kind": "eltwise", "algorithm": "exp"}, "args": {"src": "y", "dst": "z"}}
    ok(session.execute(inputs=[tensor("x", [0, 0, 0], dims=[1, 3, 1, 1])], ops=[block, exp]))
    assert np.frombuffer(session.fetch("z", RAW).content, np.float32).tolist() == [1] * 3 + [0] * 13
