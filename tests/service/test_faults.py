"""A device that dies, a host that runs short, and SIGTERM."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorwire_engine.backends.cpu.device import CpuDevice
from tensorwire_engine.core.errors import DeviceLost
from tensorwire_engine.runtime.job import Job
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from .helpers import RAW, Client, Session, answer_on, data, eventually, linear, ok, refused, served, tensor

ADD_ONE = {"ops": [linear("x", "x", beta=1)]}


def raising(error):
    def fail(*_):
        raise error()

    return fail


def test_a_dead_device_ends_its_sessions_and_fails_the_health_check(tmp_path, monkeypatch):
    settings = Settings(state_dir=tmp_path, token="secret")
    with EmbeddedServer(settings) as server, Client(server.url, server.token) as client:
        working, idle = client.session(), client.session()
        working.put("x", [1])
        idle.put("x", [1])
        with monkeypatch.context() as patch:
            patch.setattr(Job, "_launch", raising(RuntimeError))
            patch.setattr(CpuDevice, "diagnose", lambda *_: DeviceLost("the device stopped working"))
            assert refused(working.execute(**ADD_ONE), 410, "device_lost")["accepted"]
        for probe in ("/healthz", "/readyz"):
            refused(client.get(probe), 503, "unavailable", "cpu is lost")
        assert ok(client.get("/v1/sessions")) == {"sessions": []}
        for answer in (idle("GET"), client.post("/v1/sessions", json={"engine": "cpu"}), client.compute()):
            refused(answer, 410, "device_lost")
        eventually(lambda: not client.used_bytes())
        refused(idle("GET"), 410, "device_lost")
    with EmbeddedServer(settings) as server, Client(server.url, server.token) as client:
        refused(Session(client, idle.id)("GET"), 404, "session_not_found", "device stopped working")


@pytest.mark.opencl
def test_an_opencl_error_loses_the_device_only_if_it_takes_no_more_commands(client_of, monkeypatch):
    import pyopencl as cl

    from tensorwire_engine.backends.opencl.cuda.stream import Stream
    from tensorwire_engine.backends.opencl.queue import OpenClQueue

    def fail(*_):
        cl.Buffer(cl.Context(cl.get_platforms()[0].get_devices()[:1]), cl.mem_flags.READ_WRITE, 0)

    client = client_of()
    session = client.session("opencl")
    monkeypatch.setattr(Job, "_launch", fail)
    refused(session.execute(), 500, "internal_error")
    ok(client.get("/healthz"))
    for queue in OpenClQueue, Stream:
        monkeypatch.setattr(queue, "write", fail)
    refused(session.execute(), 410, "device_lost")
    refused(client.get("/healthz"), 503, "unavailable")


@pytest.mark.parametrize(("owner", "method"), [(CpuDevice, "allocate"), (CpuDevice, "compile"), (Job, "_launch")])
def test_a_host_out_of_memory_fails_one_request(client_of, monkeypatch, owner, method):
    client = client_of()
    session = client.session()
    session.put("x", [1])
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, raising(MemoryError))
        refused(session.execute(ops=[linear("x", "y", 2)]), 507, "out_of_memory")
    assert data(session.execute(ops=[linear("x", "y", 2)], fetch=["y"])) == [[2]]
    ok(client.get("/healthz"))


def test_a_host_out_of_threads_makes_streams_take_turns(client_of, monkeypatch, stalled):
    session = client_of().session()
    ok(session.execute(inputs=[tensor("x", 0)], **ADD_ONE))
    monkeypatch.setattr(threading.Thread, "start", raising(RuntimeError))
    with stalled():
        for stream in "abcd":
            ok(session("PUT", f"/streams/{stream}"))
            ok(session.execute(stream, wait=False, **ADD_ONE), 202)
    assert session.get("x") == 5


# In the server's process, a request with ops then waits for as long as a file exists.
HOLD = """
import os, time
from tensorwire_engine.runtime.job import Job
launch = Job._launch
def launch_when_let(job, work, queue):
    while work.steps and os.path.exists({hold!r}):
        time.sleep(0.01)
    return launch(job, work, queue)
Job._launch = launch_when_let
"""


@pytest.fixture
def hold(tmp_path):
    (tmp_path / "hold").touch()
    return tmp_path / "hold"


def serving(hold, drain_seconds, prelude=""):
    options = ["--port", 0, "--state-dir", hold.with_name("state"), "--drain-seconds", drain_seconds]
    return served(*options, prelude=HOLD.format(hold=str(hold)) + prelude)


def restarted(hold):
    return EmbeddedServer(Settings(no_auth=True, state_dir=hold.with_name("state")))


@pytest.mark.slow
def test_sigterm_finishes_accepted_work_refuses_the_rest_and_waits_for_no_stalled_reader(hold):
    with serving(hold, 10**4) as process, Client(process.url) as client, ThreadPoolExecutor() as threads:
        session = client.session()
        session.put("x", [0])
        session.put("large", np.zeros(2**23, np.float32))
        ok(session("PUT", "/streams/side"))
        ok(session.execute("side", wait=False, **ADD_ONE), 202)
        accepted = threads.submit(session.execute, sequence=1, fetch=["x"], **ADD_ONE)
        reader = client.start("GET", f"{session.path}/tensors/large", {"Accept": RAW})
        upload = client.start("PUT", f"{session.path}/tensors/late?dims=1", {"Content-Type": RAW, "Content-Length": 4})
        with reader, upload:
            reader.recv(1)
            eventually(lambda: ok(session("GET"))["pending"] == 2)
            process.terminate()
            eventually(lambda: client.get("/readyz").status_code == 503)
            ok(client.get("/healthz"))
            upload.sendall(bytes(4))
            for answer in (answer_on(upload), session.execute(**ADD_ONE), client.post("/v1/sessions")):
                assert refused(answer, 503, "unavailable", "stopping") and answer.headers["Retry-After"]
            hold.unlink()
            assert data(accepted.result()) == [[2]]
            assert process.wait(60) == 0
    with restarted(hold) as server, Client(server.url) as client:
        session = Session(client, session.id)
        assert data(session.execute(sequence=1, fetch=["x"], **ADD_ONE)) == [[2]]
        assert session.names() == {"x", "large"}


def test_work_past_the_deadline_fails_whole_and_its_session_is_saved(tmp_path, stalled):
    settings = Settings(no_auth=True, state_dir=tmp_path, drain_seconds=0)
    sgd = {"primitive": {"kind": "sgd"}, "args": {"weights": "w", "diff_weights": "w", "learning_rate": "rate"}}
    with EmbeddedServer(settings) as server, Client(server.url) as client, ThreadPoolExecutor() as threads:
        session = client.session()
        with stalled():
            ok(session.execute(inputs=[tensor("w", [8]), tensor("rate", [0.5])], ops=[sgd], wait=False), 202)
            threads.submit(server.close)
            eventually(lambda: server._service.engines.get("cpu").is_stopped)
    with EmbeddedServer(settings) as server, Client(server.url) as client:
        session = Session(client, session.id)
        refused(session.execute(), 409, "cancelled", "server was stopped")
        assert session.get("w") == [8]


@pytest.mark.slow
def test_a_launch_that_never_ends_costs_only_its_own_session(hold):
    impatient = "import tensorwire_service.service as service; service._LAST_LAUNCH_SECONDS = 0.1"
    with serving(hold, 10**4, impatient) as process, Client(process.url) as client:
        stuck, other = client.session(), client.session()
        other.put("x", [5])
        ok(stuck.execute(inputs=[tensor("x", 0)], wait=False, **ADD_ONE), 202)
        process.send_signal(signal.SIGINT)
        eventually(lambda: client.get("/readyz").status_code == 503)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 1
    with restarted(hold) as server, Client(server.url) as client:
        assert Session(client, other.id).get("x") == [5]
        refused(Session(client, stuck.id)("GET"), 404, "session_not_found", "did not end in time")
