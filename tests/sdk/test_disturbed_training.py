"""A training run ends on the same bits, whatever happens to the network or the server."""

import random
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings
from tests.sdk.proxy import Handler, Proxy, cut_answer, drop_answer, drop_request, pass_on
from tests.sdk.runs import Run
from tests.service.helpers import Client, served

pytestmark = pytest.mark.slow

STEPS = 100


def train(session, between_steps=lambda step: None):
    """AdamW, batch norm and dropout. Every other step is sent without waiting for it."""
    run, losses = Run(session), []
    for step in range(STEPS):
        loss = run.step(step)
        losses.append(loss.numpy() if step % 2 else loss)
        session.flush()
        between_steps(step)
    losses = [np.asarray(loss) for loss in losses]
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 1.5
    return [loss.tobytes() for loss in losses], run.bits()


@pytest.fixture(scope="module")
def undisturbed(server):
    with tw.connect(server.url, token=server.token, engine="cpu") as session:
        return train(session)


def cut_request(handler):
    head = f"{handler.command} {handler.path} HTTP/1.1\r\n{handler.headers}".replace("\r\n", "\n").replace("\n", "\r\n")
    host, port = handler.server.upstream.split(":")
    with socket.create_connection((host, int(port))) as upstream:
        upstream.sendall((head.encode() + handler.body)[:-1])
    drop_request(handler)


def delay_request(handler):
    time.sleep(0.05)
    pass_on(handler)


def delay_answer(handler):
    answer = handler.forward()
    time.sleep(0.05)
    handler.answer(*answer)


def overtake_request(handler):
    """The client's retry arrives first, and this copy long after."""
    threading.Timer(0.1, handler.forward).start()
    drop_request(handler)


OF_REQUESTS = (drop_request, cut_request, delay_request, overtake_request)
OF_ANSWERS = (drop_answer, cut_answer, delay_answer)


class Unreliable(Handler):
    """Mistreats a tenth of all requests, and a tenth of all answers."""

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(ConnectionError):
            self.choose_fault()(self)

    do_GET = do_PUT = do_DELETE = do_POST

    def choose_fault(self):
        draw, counts = self.server.random.random(), self.server.counts
        if draw >= 0.2:
            return pass_on
        fault = min(OF_REQUESTS if draw < 0.1 else OF_ANSWERS, key=counts.__getitem__)
        counts[fault] += 1
        return fault


def test_through_a_proxy_that_drops_cuts_and_delays(server, undisturbed):
    with Proxy(server.url) as proxy:
        proxy.RequestHandlerClass, proxy.random, proxy.counts = Unreliable, random.Random(0), Counter()
        with tw.connect(proxy.url, token=server.token, engine="cpu") as session:
            assert train(session) == undisturbed
        time.sleep(0.2)
    assert len(proxy.counts) == 7 and min(proxy.counts.values()) >= 2


def test_across_a_sleep_that_outlasts_the_lease(tmp_path, undisturbed, eventually):
    def sleep(step):
        if step == STEPS // 2:
            with pytest.MonkeyPatch.context() as asleep:
                asleep.setattr("tests.sdk.proxy.pass_on", drop_request)
                eventually(lambda: any(tmp_path.glob("*.session")) and not operator.used_bytes())

    with (
        EmbeddedServer(Settings(state_dir=tmp_path)) as server,
        Proxy(server.url) as proxy,
        Client(server.url) as operator,
        tw.connect(proxy.url, token=server.token, engine="cpu", ttl_seconds=0.5) as session,
    ):
        assert train(session, sleep) == undisturbed


def test_a_crash_is_named(tmp_path):
    with served("--port", 0, "--state-dir", tmp_path) as first, tw.connect(first.url, engine="cpu") as session:
        weights = session.upload([1.0])
        session.wait()
        first.kill()
        first.wait()
        with served("--port", first.url.rpartition(":")[2], "--state-dir", tmp_path):
            with pytest.raises(tw.SessionNotFound, match="restarted without saving it, as after a crash"):
                weights.numpy()
            session.close()


def test_across_a_sigterm_restart(tmp_path, undisturbed):
    def restart():
        first.terminate()
        first.wait()
        stack.enter_context(served("--port", first.url.rpartition(":")[2], "--state-dir", tmp_path))

    def between_steps(step):
        if step == STEPS // 2:
            restarting.start()
        if step == STEPS - 5:
            restarting.join()

    with ExitStack() as stack:
        first = stack.enter_context(served("--port", 0, "--state-dir", tmp_path))
        restarting = threading.Thread(target=restart)
        with tw.connect(first.url, engine="cpu") as session:
            assert train(session, between_steps) == undisturbed
    assert first.returncode == 0
