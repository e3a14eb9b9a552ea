"""Several requests of one stream in flight at once, each on its own connection."""

import json

from tensorwire_service.api import execution

from ..helpers import FAILING, answer_on, data, eventually, linear, ok, refused, tensor

DOUBLE = {"ops": [linear("x", "x", 2)], "fetch": ["x"]}
ADD_ONE = {"ops": [linear("x", "x", 1, 1)], "fetch": ["x"]}


def start(session, request, sequence, after=None, unanswered=None, withheld=0):
    """Sends all but the last `withheld` bytes. Returns the connection, and those bytes."""
    body = json.dumps(request).encode()
    stated = {"Sequence": sequence, "After": after, "Unanswered": unanswered}
    headers = {f"Tensorwire-{name}": value for name, value in stated.items() if value is not None}
    cut = len(body) - withheld
    headers["Content-Length"] = len(body)
    return session.client.start("POST", session.execute_path, headers, body[:cut]), body[cut:]


def answer(connection):
    with connection:
        return answer_on(connection)


def send(*args, **options):
    return answer(start(*args, **options)[0])


def test_requests_take_effect_in_the_order_of_their_numbers(cpu_session):
    cpu_session.put("x", [1.0])
    third, _ = start(cpu_session, DOUBLE, 3, after=2, unanswered=1)
    second, _ = start(cpu_session, ADD_ONE, 2, after=1, unanswered=1)
    assert data(send(cpu_session, DOUBLE, 1)) == [[2]]
    assert [data(answer(second)), data(answer(third))] == [[[3]], [[6]]]


def test_later_requests_are_accepted_while_an_earlier_one_runs(cpu_session, stalled):
    cpu_session.put("x", [1.0])
    with stalled():
        sent = [start(cpu_session, DOUBLE, n, after=n - 1 or None, unanswered=1)[0] for n in (1, 2, 3)]
        eventually(lambda: ok(cpu_session("GET"))["pending"] == 3)
    assert [data(answer(connection)) for connection in sent] == [[[2]], [[4]], [[8]]]


def test_a_refusal_stops_the_requests_behind_it(cpu_session, monkeypatch):
    monkeypatch.setattr(execution, "_PREDECESSOR_SECONDS", 0.05)
    cpu_session.put("x", [1.0])
    first, rest = start(cpu_session, {"ops": [linear("missing", "x")]}, 1, withheld=1)
    second, _ = start(cpu_session, DOUBLE, 2, after=1)
    first.sendall(rest)
    refused(answer(first), 404, "tensor_not_found")
    refused(answer(second), 409, "out_of_order")
    refused(send(cpu_session, DOUBLE, 6, after=5), 409, "out_of_order")
    assert data(send(cpu_session, DOUBLE, 1)) == [[2]]


def test_only_an_accepted_request_can_be_followed(cpu_session):
    ok(send(cpu_session, {**FAILING, "wait": False}, 1))
    refused(send(cpu_session, {"inputs": [tensor("x", [1])]}, 2, after=1), 422, "index_out_of_range")
    refused(send(cpu_session, {}, 3, after=2), 409, "out_of_order")
    refused(send(cpu_session, {}, 3, after=1), 409, "out_of_order")
    assert refused(send(cpu_session, FAILING, 3), 422, "index_out_of_range")["accepted"]
    ok(send(cpu_session, {}, 4, after=3))


def test_the_answers_that_the_client_lacks_are_kept(cpu_session):
    cpu_session.put("x", [0.0])
    for sequence in range(1, 21):
        ok(send(cpu_session, ADD_ONE, sequence, unanswered=1))
    refused(send(cpu_session, ADD_ONE, 4), 409, "already_executed")
    assert [data(send(cpu_session, ADD_ONE, n)) for n in (5, 20, 12)] == [[[5]], [[20]], [[12]]]
    ok(send(cpu_session, ADD_ONE, 21, unanswered=20))
    refused(send(cpu_session, ADD_ONE, 19), 409, "already_executed")
    assert data(send(cpu_session, ADD_ONE, 20)) == [[20]]
    ok(send(cpu_session, ADD_ONE, 22))
    refused(send(cpu_session, ADD_ONE, 21), 409, "already_executed")


def test_the_headers_must_agree(cpu_session):
    refused(send(cpu_session, {}, None, after=1), 400, "malformed_request", "Tensorwire-Sequence")
    refused(send(cpu_session, {}, 1, after=1), 400, "malformed_request", "below")
