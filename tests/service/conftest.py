import contextlib
import gc
import threading

import pytest

from tensorwire_engine.runtime.job import Job
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from .helpers import Client, eventually


@pytest.fixture(scope="package")
def server():
    with EmbeddedServer() as server:
        yield server


@contextlib.contextmanager
def _audited(server):
    """Every test ends with the ledger at zero, and with no help from the garbage collector."""
    gc.disable()
    try:
        with Client(server.url, server.token) as client:
            yield client
            for session in client.get("/v1/sessions").json()["sessions"]:
                client.delete(f"/v1/sessions/{session['id']}")
            eventually(lambda: client.used_bytes() == 0)
    finally:
        gc.enable()


@pytest.fixture
def client(server):
    with _audited(server) as client:
        yield client


@pytest.fixture
def client_of():
    """Starts a server with these settings."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            _audited(stack.enter_context(EmbeddedServer(Settings(**settings))))
        )


@pytest.fixture
def session(client, engine_name):
    return client.session(engine_name)


@pytest.fixture
def cpu_session(client):
    return client.session("cpu")


@pytest.fixture
def stalled(monkeypatch):
    """Within `with stalled():`, requests that have ops are accepted but do not start, as behind long work."""
    go, run = threading.Event(), Job.run
    go.set()

    def run_when_let(job):
        if job._work.steps:
            go.wait()
        return run(job)

    @contextlib.contextmanager
    def stall():
        go.clear()
        try:
            yield
        finally:
            go.set()

    monkeypatch.setattr(Job, "run", run_when_let)
    for name in "_BRIEF_SECONDS", "_BRIEF_SECONDS_ALONE":  # or the event loop would stall too
        monkeypatch.setattr(f"tensorwire_engine.runtime.stream.{name}", 0)
    return stall
