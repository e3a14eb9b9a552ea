"""Bound calls over HTTP. tests/engine/runtime/test_bound_calls.py compares them with unbound ops."""

from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from ..helpers import Client, Session, data, framed, ok, refused, tensor, unframed
from .test_pipelining import send

ONE = {"dims": [1]}
SGD = {"kind": "sgd", "weights": ONE, "diff_weights": ONE}


def bound_sgd(session):
    """Binds w = 10 and a rate of 1, takes one step, and returns the op for later ones."""
    op = {
        "primitive": ok(session("POST", "/primitives", json=SGD))["id"],
        "call": "step",
        "args": {"diff_weights": "g"},
    }
    inputs = [tensor("w", [10]), tensor("rate", [1]), tensor("g", [1])]
    ok(session.execute(inputs=inputs, ops=[op | {"bind": {"weights": "w", "learning_rate": "rate"}}]))
    return op


def test_a_call_reads_whatever_its_names_hold(session):
    op = bound_sgd(session)
    ok(session.execute(ops=[op, op]))
    session.put("rate", [2.0])
    ok(session.execute(ops=[op]))
    assert data(session.execute(ops=[op], fetch=["w"])) == [[3]]
    ok(session("DELETE", "/tensors/w"))
    assert refused(session.execute(ops=[op]), 404, "tensor_not_found")["argument"] == "weights"
    refused(session.execute(ops=[op | {"call": "other"}]), 404, "call_not_found", "bind")
    refused(session.execute(ops=[{"primitive": SGD, "args": {}, "bind": {}}]), 422, "invalid_arguments", "needs call")


def test_the_same_json_with_other_bytes_is_another_request(session):
    request = {"inputs": [{"name": "g", **ONE}], "ops": [bound_sgd(session)], "free": ["g"]}
    for gradient in (b"\0\0\x80\x3f", b"\0\0\0\x40", b"\0\0\x80\x40"):  # 1, 2 and 4
        body, headers = framed(request, gradient)
        assert unframed(session.client.post(session.execute_path, content=body, headers=headers)) == []
    assert session.get("w") == [2]


def test_calls_their_state_and_held_answers_survive_a_restart(tmp_path):
    settings = Settings(state_dir=tmp_path, token="secret")
    with EmbeddedServer(settings) as server, Client(server.url, server.token) as client:
        session = client.session()
        step = {"ops": [bound_sgd(session)], "fetch": ["g"]}
        for sequence in (1, 2, 3):
            ok(send(session, step, sequence, unanswered=2))
    with EmbeddedServer(settings) as server, Client(server.url, server.token) as client:
        session = Session(client, session.id)
        assert data(send(session, step, 2)) == data(send(session, step, 3)) == [[1]]
        refused(send(session, step, 1), 409, "already_executed")
        ok(send(session, step, 4, after=3))
        assert session.get("w") == [5]
