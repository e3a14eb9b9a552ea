"""TLS, full queues, deadlines and cancellation, as the SDK's user meets them."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trustme

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings
from tests.sdk.counting import Counter
from tests.sdk.proxy import drop_answer, drop_request
from tests.sdk.transport.test_retries import ctrl_c  # noqa: F401
from tests.service.conftest import stalled  # noqa: F401


class Weights:
    """Each step takes 1 from an `inout` tensor."""

    def __init__(self, session):
        self.tensor, self._one = session.upload([0.0]), session.upload([1.0])
        self._sgd = session.primitive(tw.SGD(weights=self.tensor.desc))
        session.wait()

    def step(self):
        self._sgd(weights=self.tensor, diff_weights=self._one, learning_rate=self._one)
        return self

    def steps_taken(self):
        return -self.tensor.numpy().item()


class TestTls:
    @pytest.fixture
    def files(self, tmp_path):
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        authority.cert_pem.write_to_path(tmp_path / "ca")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
        certificate.private_key_pem.write_to_path(tmp_path / "key")
        authority.private_key_pem.write_to_path(tmp_path / "other key")
        return tmp_path

    @pytest.fixture
    def server(self, files):
        with EmbeddedServer(Settings(tls_cert=files / "cert", tls_key=files / "key")) as server:
            yield server

    def test_with_the_ca_file(self, server, connect, files, monkeypatch):
        async def through_asyncio():
            async with tw.connect_async(server.url, token=server.token, engine="cpu") as session:
                return await (await session.upload(range(2**19))).numpy()

        assert server.url.startswith("https://")
        assert Counter(connect(ca_file=files / "ca")).step().read() == 1
        monkeypatch.setenv("TENSORWIRE_CA_FILE", str(files / "ca"))
        assert asyncio.run(through_asyncio()).tolist() == list(range(2**19))

    def test_without_it_the_error_comes_at_once_and_says_what_to_do(self, connect, files):
        with pytest.raises(tw.Unavailable, match="TENSORWIRE_CA_FILE"):
            connect()
        for name, words in [("key", "no PEM certificate"), ("missing", "No such file")]:
            with pytest.raises(tw.InvalidArguments, match=words):
                connect(ca_file=files / name)

    @pytest.mark.parametrize(("key", "words"), [("other key", "its own private key"), ("missing", "No such file")])
    def test_a_wrong_key_stops_the_start(self, files, key, words):
        with pytest.raises(tw.InvalidArguments, match=words):
            EmbeddedServer(Settings(tls_cert=files / "cert", tls_key=files / key))


def test_a_full_queue_is_waited_out(limited, stalled):  # noqa: F811
    session = limited(max_queued_requests=2)
    weights = Weights(session)
    with ThreadPoolExecutor() as threads:
        with stalled():
            steps = threads.submit(lambda: [(weights.step(), session.flush()) for _ in range(3)])
            with pytest.raises(TimeoutError):
                steps.result(0.3)
        steps.result()
    assert weights.steps_taken() == 3


def test_retries_back_off_and_go_on_for_five_minutes(proxied, proxy, monkeypatch):
    counter, pauses = Counter(proxied), []
    monkeypatch.setattr("tensorwire._transport.retry.time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    monkeypatch.setattr("tensorwire._transport.drivers.time", SimpleNamespace(sleep=pauses.append))
    proxy.faults.extend([drop_request] * 1000)
    with pytest.raises(tw.Unavailable):
        counter.step().read()
    assert 295 < sum(pauses) <= 300 and pauses[0] < 0.02 < 1 <= pauses[-1]
    proxy.faults.clear()
    assert counter.read() == 1


def test_a_queue_leaves_before_it_passes_the_limit_on_work(limited):
    session = limited(max_cpu_work=2**23)
    counter = Counter(session)
    for _ in range(30):
        counter.step()
    assert counter.read() == 30


def test_a_deadline_raises_while_the_work_before_still_runs_and_keeps_the_uploads(connect, stalled):  # noqa: F811
    session = connect(deadline_seconds=60)
    weights, stream = Weights(session), session.stream("default")
    assert stream.deadline_seconds == 60
    with stalled():
        weights.step()
        session.flush()
        stream.deadline_seconds = 0.05
        uploaded = session.upload([7.0])
        with pytest.raises(tw.DeadlineExceeded):
            weights.step().steps_taken()
    stream.deadline_seconds = None
    assert weights.steps_taken() == 1 and uploaded.numpy() == 7
    with pytest.raises(tw.InvalidArguments, match="positive"):
        stream.deadline_seconds = 0


@pytest.fixture
def cancel(proxy, eventually, stalled):  # noqa: F811
    """Holds the server's work up, from the start of the test until this has cancelled a stream."""
    hold = stalled()

    def cancel(stream):
        with ThreadPoolExecutor() as threads:
            cancelling = threads.submit(stream.cancel)
            eventually(lambda: any(request.path.endswith("/wait") for request in proxy.seen))
            hold.__exit__(None, None, None)
            cancelling.result()

    cancel.hold = hold.__enter__
    return cancel


def test_cancel_gives_up_what_was_sent_and_what_was_not(proxied, cancel):
    weights, counter = Weights(proxied), Counter(proxied)
    cancel.hold()
    for _ in range(3):
        weights.step()
        proxied.flush()
    weights.step()
    counter.step()
    uploaded = proxied.upload([7.0])
    cancel(proxied.stream("default"))
    with pytest.raises(tw.Cancelled):
        counter.read()
    assert weights.step().steps_taken() == 1 and uploaded.numpy() == 7


@pytest.mark.parametrize("fault", [drop_request, drop_answer])
def test_cancel_reaches_a_request_whose_fate_is_unknown(proxy, connect, cancel, fault):
    session = connect(proxy.url, retry_seconds=0)
    weights = Weights(session)
    cancel.hold()
    uploaded = session.upload([7.0])
    weights.step()
    proxy.faults.append(fault)
    with pytest.raises(tw.Unavailable):
        session.flush()
    cancel(session.stream("default"))
    assert weights.step().steps_taken() == 1 and uploaded.numpy() == 7


def test_ctrl_c_and_then_cancel(proxied, cancel, ctrl_c, usage, eventually):  # noqa: F811
    def interrupt():
        eventually(lambda: usage(proxied.id)["pending"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    weights = Weights(proxied)
    cancel.hold()
    threading.Thread(target=interrupt).start()
    with ctrl_c:
        weights.step().steps_taken()
    cancel(proxied.stream("default"))
    assert weights.step().steps_taken() == 1
