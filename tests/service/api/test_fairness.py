"""No session waits for another's queue, and a client can give up on its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire_engine.programs import binding
from tensorwire_engine.runtime import engine
from tensorwire_engine.runtime.job import Job

from ..helpers import data, eventually, linear, ok, refused, tensor

LONG = 13
"""The size of the tensors whose work and builds are held up."""
ADD_ONE = {"ops": [linear("x", "x", beta=1)]}
STEP = {"primitive": {"kind": "sgd"}, "args": {"weights": "w", "diff_weights": "one", "learning_rate": "one"}}


class Hold:
    """Makes some calls of a function wait until they are let go, and counts them."""

    def __init__(self, monkeypatch, owner, name, is_held):
        self.entered = 0
        self._go = threading.Event()
        self.let_go = self._go.set
        function = getattr(owner, name)

        def held(*args):
            if is_held(*args):
                self.entered += 1
                self._go.wait()
            return function(*args)

        monkeypatch.setattr(owner, name, held)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.let_go()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as threads:
        yield threads


@pytest.fixture
def long_work(threads, monkeypatch):
    def is_long(_, work, __):
        return any(tensor.desc.dims == (LONG,) for step in work.steps for tensor in step.reads.values())

    with Hold(monkeypatch, Job, "_launch", is_long) as hold:
        yield hold


@pytest.fixture
def long_builds(threads, monkeypatch):
    def is_long(operation, *_):
        return operation.arguments["src"].desc.dims == (LONG,)

    with Hold(monkeypatch, engine, "build", is_long) as hold:
        yield hold


@pytest.fixture
def busy(session, threads, long_work):
    """A session whose default stream is in the middle of a long request, which a client waits for."""
    ok(session.execute(inputs=[tensor("w", [0]), tensor("one", [1]), tensor("x", 0)]))
    session.long = threads.submit(session.execute, inputs=[tensor("long", [1] * LONG)], ops=[linear("long", "long")])
    eventually(lambda: long_work.entered)
    yield session
    long_work.let_go()


def has_pending(session, count):
    return lambda: ok(session("GET"))["pending"] == count


def test_many_long_queues_get_a_few_turns_and_another_session_its_own(client_of, long_work):
    client = client_of(max_running_requests=2)
    greedy, other = client.session(), client.session()
    for stream in "abcdefgh":
        ok(greedy("PUT", f"/streams/{stream}"))
        greedy.put(stream, [0] * LONG)
        for _ in range(5):
            ok(greedy.execute(stream, ops=[linear(stream, stream, beta=1)], wait=False), 202)
    assert data(other.execute(inputs=[tensor("x", 1)], fetch=["x"], **ADD_ONE)) == [2]
    assert long_work.entered == 2
    long_work.let_go()
    assert all((greedy.get(stream) == 5).all() for stream in "abcdefgh")


def test_streams_that_wait_for_each_other_share_one_turn(client_of, stalled):
    session = client_of(max_running_requests=1).session()
    session.put("x", [0])
    with stalled():
        for stream in "abcdcbad":
            ok(session("PUT", f"/streams/{stream}"))
            ok(session.execute(stream, wait=False, **ADD_ONE), 202)
    assert session.get("x") == [8]


def test_many_builds_leave_a_builder_to_another_session(client_of, threads, long_builds):
    client = client_of(max_builds=4, max_queued_builds=10)
    greedy, other = client.session(), client.session()
    greedy.put("x", [0] * LONG)
    many = threads.submit(greedy.execute, ops=[linear("x", "x", beta=step) for step in range(30)], fetch=["x"])
    eventually(lambda: long_builds.entered == 3)
    assert data(other.execute(inputs=[tensor("x", 1)], fetch=["x"], **ADD_ONE)) == [2]
    one_more = {"kind": "softmax", "src": {"dims": [1]}}
    refused(greedy("POST", "/primitives", json=one_more), 429, "busy", "--max-queued-builds")
    assert long_builds.entered == 3
    long_builds.let_go()
    assert data(many.result()) == [[sum(range(30))] * LONG]


@pytest.mark.parametrize("is_inline", [False, True])
def test_nothing_waits_while_a_program_is_resolved(client, cpu_session, threads, monkeypatch, is_inline):
    session = cpu_session
    program = {
        "kind": "program",
        "inputs": {"x": {"dims": []}},
        "ops": [linear("x", "y", 7 + is_inline)],
        "outputs": ["y"],
    }
    ok(session.execute(inputs=[tensor("x", 1), tensor("spare", 1)]))
    with Hold(monkeypatch, binding, "resolve", lambda descriptor, *_: descriptor.kind == "program") as resolving:
        if is_inline:
            answer = threads.submit(session.execute, ops=[{"primitive": program, "args": {"x": "x", "y": "y"}}])
        else:
            answer = threads.submit(session, "POST", "/primitives", json=program)
        eventually(lambda: resolving.entered)
        behind = [threads.submit(session.execute, sequence=1), threads.submit(session, "DELETE", "/tensors/spare")]
        for _ in range(10):
            ok(client.get("/healthz"))
            ok(session("GET"))
    assert all(each.result().is_success for each in (answer, *behind))


def test_cancelling_answers_at_once_keeps_the_weights_and_spares_what_has_started(busy, threads, long_work):
    queued = threads.submit(busy.execute, sequence=1, inputs=[tensor("new", 4)], ops=[STEP, linear("x", "y")])
    eventually(has_pending(busy, 2))
    assert ok(busy("POST", "/streams/default/cancel")) == {"cancelled": 1}
    assert refused(queued.result(), 409, "cancelled")["accepted"]
    refused(busy.execute(sequence=1, ops=[STEP]), 409, "cancelled")
    long_work.let_go()
    ok(busy.long.result())
    assert data(busy.execute(ops=[STEP], fetch=["w", "new"])) == [[-1], 4]
    refused(busy("GET", "/tensors/y"), 409, "tensor_invalid", "cancelled")


def test_cancelled_work_that_nobody_waited_for_is_reported_once(busy, threads, long_work):
    for _ in range(3):
        ok(busy.execute(ops=[STEP], wait=False), 202)
    unaccepted = threads.submit(busy.execute, inputs=[tensor("early", [0] * 2048)], ops=[STEP])
    eventually(lambda: ok(busy("GET"))["used_bytes"] > 8192)
    assert ok(busy("POST", "/streams/default/cancel")) == {"cancelled": 3}
    assert "accepted" not in refused(unaccepted.result(), 409, "cancelled")
    long_work.let_go()
    refused(busy.execute(ops=[STEP]), 409, "cancelled", "earlier request")
    assert data(busy.execute(fetch=["w"])) == [[0]]


def test_a_numbered_cancellation_stops_a_request_on_its_way_and_none_after_it(busy, long_work):
    def cancel():
        return ok(busy("POST", "/streams/default/cancel", headers={"Tensorwire-Sequence": "5"}))["cancelled"]

    assert cancel() == 0
    refused(busy.execute(sequence=5, ops=[STEP]), 409, "cancelled")
    ok(busy.execute(sequence=6, ops=[STEP], wait=False), 202)
    assert cancel() == 0
    long_work.let_go()
    assert busy.get("w") == -1


def test_a_request_that_has_not_started_by_its_deadline_never_does(busy, long_work):
    assert refused(busy.execute(deadline=0.2, ops=[STEP]), 409, "deadline_exceeded")["accepted"]
    ok(busy.execute(deadline=0.2, ops=[STEP], wait=False), 202)
    assert "accepted" not in refused(busy.execute(deadline=0.3, ops=[STEP]), 409, "deadline_exceeded")
    long_work.let_go()
    refused(busy("POST", "/streams/default/wait"), 409, "deadline_exceeded", "earlier request")
    assert data(busy.execute(deadline=1e300, ops=[STEP], fetch=["w"])) == [[-1]]


def test_a_deadline_ends_a_wait_for_a_build_but_not_work_that_has_started(client_of, threads, long_builds, long_work):
    session = client_of().session()
    session.put("x", [0] * LONG)
    refused(session.execute(deadline=0.05, **ADD_ONE), 409, "deadline_exceeded")
    long_builds.let_go()
    answer = threads.submit(session.execute, deadline=1, fetch=["x"], **ADD_ONE)
    with pytest.raises(TimeoutError):
        answer.result(1.2)
    long_work.let_go()
    assert data(answer.result()) == [[1] * LONG]


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "5s"])
def test_bad_deadlines(cpu_session, text):
    refused(cpu_session.execute(deadline=text), 400, "malformed_request", "Tensorwire-Deadline")
