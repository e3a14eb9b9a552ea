"""Bound calls, with the same requests unbound as their oracle."""

import gc
import random
import sys
import threading
from functools import cache

import numpy as np
import pytest

from tensorwire_engine.compiler.limits import Limits
from tensorwire_engine.compiler.primitive import Primitive
from tensorwire_engine.core.errors import (
    CallNotFound,
    Cancelled,
    IndexOutOfRange,
    InvalidArguments,
    OutOfMemory,
    TensorInvalid,
    TensorwireError,
)
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.engines import Engines
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime import calls
from tensorwire_engine.runtime.job import Job
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.submission import Submission
from tensorwire_engine.wire.request import parse_request

WIDTH = 16


def op(kind, args, **fields):
    return {"primitive": {"kind": kind, **fields}, "args": args}


@cache
def engine_of(name):
    return Engines().get(name)


class Model:
    """A chain of matmuls. A step runs AdamW, which can work in place, and adds to a counter, which cannot."""

    def __init__(self, engine, layers=2, width=WIDTH):
        self.engine, self.width = engine, width
        self.weights = [f"w{layer}" for layer in range(layers)]
        self.state = [*self.weights, *(f"{own}{layer}" for own in "mv" for layer in range(layers)), "count"]
        self._ids = {}

    def value(self, name, seed=0):
        if name == "count":
            return np.int64([seed % 5])
        values = np.random.default_rng([seed, *name.encode()]).normal(0, 0.3, (self.width, self.width))
        return (values**2 if name[0] == "v" else values).astype(np.float32)

    def session(self):
        session = Session(self.engine)
        run(session, {}, {name: self.value(name) for name in self.state})
        return session

    def batch(self, rows, seed=0, is_bad=False):
        generator = np.random.default_rng(seed)
        labels = generator.integers(0, self.width, rows) + self.width * is_bad
        x = generator.normal(0, 1, (rows, self.width)).astype(np.float32)
        return {"x": x, "labels": labels, "rate": np.float32([0.01])}

    def op(self, kind, rows, *, bound, loss="loss"):
        """`kind` is "step" or "evaluate". `bound` is False, True, or "bind" for the first use."""
        if (kind, rows) not in self._ids:
            self._ids[kind, rows] = self.engine.primitive(resolve_json(getattr(self, f"_{kind}")(rows)))
        fixed = {name: name for name in (self.state if kind == "step" else self.weights)}
        args = {"x": "x", "labels": "labels", "loss": loss} | ({"rate": "rate"} if kind == "step" else {})
        fields = {"primitive": self._ids[kind, rows].operation.id_on(self.engine.id)}
        if not bound:
            return fields | {"args": fixed | args}
        return fields | {"call": kind, "args": args} | ({"bind": fixed} if bound == "bind" else {})

    def step(self, session, rows=4, bound=True, is_bad=False, **fields):
        request = {"ops": [self.op("step", rows, bound=bound)], "fetch": ["loss"], **fields}
        return run(session, request, self.batch(rows, is_bad=is_bad))

    def _loss(self, rows):
        inputs = {"x": {"dims": [rows, self.width]}, "labels": {"dims": [rows], "dtype": "s64"}}
        inputs |= {name: {"dims": [self.width] * 2} for name in self.weights}
        values = ["x", *(f"h{name}" for name in self.weights)]
        ops = [
            op("matmul", {"src": src, "weights": weights, "dst": dst})
            for src, weights, dst in zip(values, self.weights, values[1:], strict=False)
        ]
        ops.append(op("cross_entropy", {"src": values[-1], "labels": "labels", "dst": "loss"}))
        return {"kind": "program", "inputs": inputs, "outputs": ["loss"], "ops": ops}

    def _evaluate(self, rows):
        """Its weights' casts are prepared constants."""
        return self._loss(rows) | {"constants": self.weights, "compute_dtype": "bf16"}

    def _step(self, rows):
        model = self._loss(rows) | {"wrt": self.weights}
        same = {name: name for name in model["inputs"]} | {"workspace": "kept"}
        gradients = {f"diff_{name}": f"g{name}" for name in self.weights}
        update = {"learning_rate": "rate", "step": "next"}
        for layer, name in enumerate(self.weights):
            own = {"weights": name, "diff_weights": f"g{name}", "exp_avg": f"m{layer}", "exp_avg_sq": f"v{layer}"}
            update |= {f"{field}_{layer}" if layer else field: tensor for field, tensor in own.items()}
        inputs = {name: {"dims": [self.width] * 2} for name in self.state} | model["inputs"]
        inputs |= {"count": {"dims": [1], "dtype": "s64"}, "rate": {"dims": [1]}}
        ops = [
            {"primitive": model | {"prop": "forward_training"}, "args": same | {"loss": "loss"}},
            op("fill", {"dst": "one"}, value=1, dst={"dims": []}),
            {"primitive": model | {"prop": "backward"}, "args": same | {"diff_loss": "one"} | gradients},
            op("fill", {"dst": "unit"}, value=1, dst={"dims": [1], "dtype": "s64"}),
            op("binary", {"src": "count", "src_1": "unit", "dst": "next"}, algorithm="add"),
            op("adamw", update),
        ]
        return {"kind": "program", "inputs": inputs, "outputs": ["loss"], "ops": ops, "updates": {"count": "next"}}


def submission(session, fields, inputs, stream="default"):
    uploads = [session.upload(MemoryDesc(values.shape, values.dtype)) for values in inputs.values()]
    for upload, values in zip(uploads, inputs.values(), strict=True):
        upload.fill(values.reshape(-1).view(np.uint8))
    return Submission(parse_request({"inputs": [{"name": name} for name in inputs], **fields}), uploads, stream)


def run(session, fields, inputs=None):
    request = submission(session, fields, inputs or {})
    return session.run(request.request, request.uploads)


def contents(answer):
    if answer.error:
        return answer.error.code, answer.error.op
    return [output.read().tobytes() for output in answer.outputs]


def state_of(model, session):
    return contents(run(session, {"fetch": model.state}))


@pytest.fixture
def gate(monkeypatch):
    """Requests start only while it is set."""
    gate, start = threading.Event(), Job.run
    gate.set()
    monkeypatch.setattr(Job, "run", lambda job: gate.wait() and start(job))
    yield gate
    gate.set()


def random_request(model, generator, bound):
    def some_op(kind, loss="loss"):
        return model.op(kind, rows, bound=bound and (binds_again or True), loss=loss)

    rows, name, seed = generator.choice([3, 4]), generator.choice(model.state), generator.randrange(1000)
    batch = model.batch(rows, seed, is_bad=generator.random() < 0.15)
    binds_again = generator.random() < 0.05 and "bind"
    double = op("binary", {"src": name, "src_1": name, "dst": name}, algorithm="add")
    choices = [
        *[({"ops": [some_op("step")], "fetch": ["loss"]}, batch)] * 10,
        *[({"ops": [some_op("evaluate")], "fetch": ["loss"]}, batch)] * 3,
        ({"ops": [some_op("step")], "fetch": ["loss"], "profile": True}, batch),
        ({"ops": [some_op("step", "first"), some_op("step")], "fetch": ["first", "loss"]}, batch),
        ({"ops": [some_op("step", "first"), some_op("evaluate")], "fetch": ["first", "loss"]}, batch),
        ({"ops": [some_op("evaluate", "first"), some_op("step")], "fetch": ["first", "loss"]}, batch),
        ({"ops": [some_op("step")], "fetch": [name]}, batch),
        ({"ops": [some_op("step")], "fetch": ["loss"]}, batch | {name: model.value(name, seed)}),
        ({"ops": [some_op("step"), double]}, batch),
        ({"ops": [double, some_op("evaluate"), double], "fetch": ["loss"]}, batch),
        ({"ops": [some_op("evaluate", "first"), double, some_op("evaluate")], "fetch": ["first", "loss"]}, batch),
        ({"ops": [some_op("evaluate")], "fetch": ["loss"]}, batch | {name: model.value(name, seed)}),
        ({"ops": [some_op("step")]}, model.batch(7 - rows)),
        ({"ops": [some_op("step"), op("softmax", {"src": "missing"})]}, batch),
        ({"fetch": [name]}, {}),
        ({"fetch": [name]}, {}),
        ({"ops": [double]}, {}),
        ({}, {name: model.value(name, seed)}),
    ]
    rare = [
        ({"free": [name]}, {}),
        ({"ops": [some_op("step", name)]}, batch),
        ({"ops": [some_op("evaluate", name)]}, batch),
    ]
    if generator.random() < 0.1:
        return (
            generator.choice(rare) if generator.random() < 0.3 else ({}, {own: model.value(own) for own in model.state})
        )
    return generator.choice(choices)


def history(model, gate, seed, bound):
    """Queues requests on two streams, withdraws some, and reads most answers only after later steps have run."""
    generator, session = random.Random(seed), model.session()
    session.create_stream("side")
    for kind in ("step", "evaluate"):
        run(session, {"ops": [model.op(kind, 4, bound=bound and "bind")]}, model.batch(4))
    outcomes, unread = {}, {}
    for index in range(120):
        request = submission(
            session, *random_request(model, generator, bound), generator.choice(["default"] * 3 + ["side"])
        )
        is_withdrawn, pause = generator.random() < 0.05, generator.random()
        try:
            gate.clear()
            while blocker := session.try_accept(request):
                gate.set()
                blocker.result()
                gate.clear()
        except TensorwireError as error:
            outcomes[index] = "refused", error.code, error.detail
            continue
        if is_withdrawn:
            request.job.withdraw(Cancelled("withdrawn"))
        unread[index] = request.answer
        del request
        if pause < 0.4:
            gate.set()
            while running := session.any_running():
                running.result()
        if pause < 0.2:
            outcomes |= {index: contents(unread.pop(index).result()) for index in list(unread)}
        if pause > 0.97:
            session.values()
    gate.set()
    outcomes |= {index: contents(unread.pop(index).result()) for index in list(unread)}
    while running := session.any_running():
        running.result()
    session.close()
    return outcomes


@pytest.mark.opencl_sample(1)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sample(every=2)
def test_random_requests_give_the_same_answers_as_unbound(engine_name, gate, seed):
    model = Model(engine_of(engine_name))
    expected = history(model, gate, seed, bound=False)
    assert sum(isinstance(outcome, list) for outcome in expected.values()) > 40
    assert history(model, gate, seed, bound=True) == expected
    gc.collect()
    assert model.engine.pool.used_bytes == 0


def test_the_reference_engine_updates_in_place_too(gate):
    model = Model(engine_of("numpy"))
    assert history(model, gate, 0, bound=True) == history(model, gate, 0, bound=False)


def lines_run(work):
    """Counts the lines of Python that `work` runs, on this thread and in jobs."""
    count, start = [0], Job.run

    def trace(frame, event, _):
        count[0] += event == "line" and "tensorwire_engine" in frame.f_code.co_filename
        return trace

    def traced(function):
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            return function()
        finally:
            sys.settrace(earlier)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "run", lambda job: traced(lambda: start(job)))
        traced(work)
    return count[0]


@pytest.mark.parametrize("kind", ["step", "evaluate"])
def test_python_work_does_not_grow_with_the_weights_or_the_launches(engine_name, kind):
    def lines(layers, bound):
        model = Model(engine_of(engine_name), layers)
        session = model.session()

        def call_two_programs(bound=bound):
            for rows in (3, 4):
                run(session, {"ops": [model.op(kind, rows, bound=bound)], "fetch": ["loss"]}, model.batch(rows))

        call_two_programs(bound and "bind")
        counts = [lines_run(call_two_programs) for _ in range(4)]
        session.close()
        return min(counts)

    few = lines(2, bound=True)
    assert abs(lines(20, bound=True) - few) < 18  # one line for each layer would show
    assert lines(20, bound=False) > few + 400


@pytest.fixture
def before_the_update(monkeypatch):
    """Steps pause before their update until it is set."""
    gate, commit = threading.Event(), Job._commit
    monkeypatch.setattr(Job, "_commit", lambda *arguments: gate.wait() and commit(*arguments))
    gate.set()
    yield gate
    gate.set()


@pytest.mark.opencl
def test_early_answers_come_before_the_update_and_change_no_result(before_the_update):
    model = Model(engine_of("opencl"))
    session, reference = model.session(), model.session()
    expected = [contents(model.step(reference, bound=False)) for _ in range(3)]
    losses = [contents(model.step(session, bound="bind"))]
    before_the_update.clear()
    losses.append(contents(model.step(session, wait="fetch")))
    following = submission(
        session, {"ops": [model.op("step", 4, bound=True)], "fetch": ["loss"], "wait": "fetch"}, model.batch(4)
    )
    assert session.try_accept(following) is None and session.pending == 2
    before_the_update.set()
    assert [*losses, contents(following.answer.result())] == expected
    assert state_of(model, session) == state_of(model, reference)


@pytest.mark.opencl
def test_a_forward_check_fails_an_early_answer_and_a_later_one_the_next_request():
    model = Model(engine_of("opencl"))
    session = model.session()
    model.step(session, bound="bind")
    before = state_of(model, session)
    with pytest.raises(IndexOutOfRange, match="cross_entropy"):
        model.step(session, is_bad=True, wait="fetch")
    assert state_of(model, session) == before
    run(session, {}, {"count": np.int64([-5])})
    model.step(session, wait="fetch")
    with pytest.raises(IndexOutOfRange, match=r"an earlier request .* adamw needs a step"):
        state_of(model, session)
    assert state_of(model, session)[:-1] == before[:-1]


@pytest.mark.opencl
def test_a_wait_reports_the_late_failure_of_a_step_that_was_unanswered_when_it_arrived(monkeypatch):
    model, gate, start = Model(engine_of("opencl")), threading.Event(), Job.run
    session = model.session()
    model.step(session, bound="bind")
    run(session, {}, {"count": np.int64([-5])})
    monkeypatch.setattr(Job, "run", lambda job: gate.wait() and start(job))
    request = {"ops": [model.op("step", 4, bound=True)], "fetch": ["loss"], "wait": "fetch"}
    step, wait = submission(session, request, model.batch(4)), submission(session, {}, {})
    while blocker := session.try_accept(step):
        blocker.result()
    blocker = session.try_accept(wait)
    gate.set()
    blocker.result()
    with pytest.raises(IndexOutOfRange, match="an earlier request"):
        session.try_accept(wait) or wait.answer.result().checked()


@pytest.mark.opencl
def test_a_stop_does_not_abandon_a_step_that_has_been_answered(before_the_update):
    model = Model(Engines().get("opencl"))
    session = model.session()
    model.step(session, bound="bind")
    before_the_update.clear()
    model.step(session, wait="fetch")
    stream = session.stream("default")
    ended = stream.last_pending()
    model.engine.halt.set()
    before_the_update.set()
    ended.result()
    assert not stream.has_failure


def test_adamw_needs_no_second_copy_of_its_state():
    size = 256 * 256 * 4
    model = Model(Engines(Limits(session_memory_limit=10 * size)).get("cpu"), width=256)
    session = model.session()
    with pytest.raises(OutOfMemory):
        model.step(session, bound=False)
    roomy = Model(engine_of("cpu"), width=256)
    reference = roomy.session()
    for bound in ("bind", True, True):
        assert contents(model.step(session, bound=bound)) == contents(roomy.step(reference, bound=False))
        with pytest.raises(IndexOutOfRange):
            model.step(session, is_bad=True)
    assert state_of(model, session) == state_of(roomy, reference)
    reference.close()


def test_a_download_keeps_its_value_while_steps_go_on():
    model = Model(engine_of("cpu"))
    session = model.session()
    model.step(session, bound="bind")
    download = run(session, {"fetch": model.state})
    before = contents(download)
    for _ in range(3):
        model.step(session)
    assert contents(download) == before != state_of(model, session)
    session.close()


def test_a_call_keeps_no_tensor_alive():
    model = Model(engine_of("cpu"))
    session = model.session()
    for kind in ("evaluate", "step"):
        for bound in ("bind", True, True):
            run(session, {"ops": [model.op(kind, 4, bound=bound)]}, model.batch(4))
    for name in session.tensors():
        session.free(name)
    assert session.used_bytes == session.stream("default").scratchpad.size
    session.close()


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_device_fault_spoils_the_state_only_once_the_update_has_begun(monkeypatch, has_begun):
    model = Model(engine_of("cpu"))
    session = model.session()
    model.step(session, bound="bind")
    before, execute = state_of(model, session), Primitive.execute

    def fail(primitive, queue, buffers, halt, known, launches):
        execute(primitive, queue, buffers, halt, known, launches)
        if bool(launches.start) == has_begun:
            raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Primitive, "execute", fail)
        with pytest.raises(OutOfMemory):
            model.step(session)
    if has_begun:
        with pytest.raises(TensorInvalid, match="ran out of memory"):
            model.step(session)
        with pytest.raises(TensorInvalid, match="ran out of memory"):
            run(session, {"fetch": ["w0"]})
    else:
        assert state_of(model, session) == before
    session.close()


def test_a_call_is_bound_only_by_an_accepted_request_and_may_be_forgotten(monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 1)
    model = Model(engine_of("cpu"))
    session = model.session()
    with pytest.raises(TensorwireError, match="missing"):
        model.step(session, bound="bind", free=["missing"])
    with pytest.raises(CallNotFound):
        model.step(session)
    model.step(session, bound="bind")
    with pytest.raises(InvalidArguments, match="binds this argument already"):
        run(session, {"ops": [model.op("step", 4, bound=False) | {"call": "step"}]})
    run(session, {"ops": [model.op("evaluate", 4, bound="bind")]})
    with pytest.raises(CallNotFound):
        model.step(session)
    session.close()
