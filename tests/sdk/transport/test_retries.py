import signal
import threading
import time

import numpy as np
import pytest

import tensorwire as tw
from tests.sdk.counting import Counter
from tests.sdk.proxy import cut_answer, drop_answer, drop_request, gateway_timeout, pass_on, refusal

FAULTS = [drop_request, drop_answer, cut_answer, gateway_timeout]


def ctrl_c_after(fault):
    def interrupt(handler):
        fault(handler)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        handler.rfile.read(1)  # until the client hangs up

    return interrupt


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield pytest.raises(KeyboardInterrupt)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_step_is_applied_once(proxy, proxied, fault):
    counter = Counter(proxied)
    assert counter.read() == 0
    proxy.faults.extend([fault, fault])
    assert counter.step().read() == 1
    assert counter.step().read() == 2
    _, *attempts, last = (request.sequence for request in proxy.executions)
    assert attempts == [attempts[0]] * 3 and int(last) > int(attempts[0])


@pytest.mark.parametrize("fault", FAULTS)
def test_large_arrays_are_sent_and_fetched_again(proxy, proxied, fault):
    values = np.arange(2**20.0).reshape(1024, 1024).T
    proxy.faults.extend([fault, pass_on, fault])
    assert np.array_equal(proxied.upload(values).numpy(), values)
    assert len(proxy.executions) == 4


def test_random_faults_change_nothing(proxy, proxied):
    proxy.faults.extend(np.random.default_rng(0).choice(FAULTS + [pass_on] * 8, 100))
    counter = Counter(proxied)
    for step in range(1, 31):
        counter.step()
        proxied.flush()
        assert counter.step().read() == 2 * step


@pytest.mark.parametrize(("status", "code"), [(429, "busy"), (503, "unavailable")])
def test_retry_after_is_honoured(proxy, proxied, status, code):
    proxy.faults.append(refusal(status, code, retry_after="1"))
    start = time.monotonic()
    assert Counter(proxied).step().read() == 1
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize("fault", [drop_request, drop_answer])
def test_work_stays_queued_when_the_retries_run_out(proxy, connect, fault):
    counter = Counter(connect(proxy.url, retry_seconds=0))
    assert counter.read() == 0
    proxy.faults.append(fault)
    with pytest.raises(tw.Unavailable, match="lost the connection"):
        counter.step().read()
    assert counter.step().read() == 2


@pytest.mark.parametrize("fault", [drop_request, drop_answer])
def test_ctrl_c_neither_loses_nor_repeats_a_step(proxy, proxied, ctrl_c, fault):
    counter = Counter(proxied)
    assert counter.read() == 0
    proxy.faults.append(ctrl_c_after(fault))
    with ctrl_c:
        counter.step().read()
    assert counter.step().read() == 2


@pytest.mark.parametrize("fault", [drop_request, drop_answer])
def test_an_interrupted_upload_lets_go_of_its_array(proxy, proxied, ctrl_c, usage, eventually, fault):
    counter = Counter(proxied).step()
    proxy.faults.extend([pass_on, ctrl_c_after(fault)])
    with ctrl_c:
        proxied.upload(np.zeros(2**19))
    assert counter.step().read() == 2
    assert sum(entry["dims"] == [2**19] for request in proxy.executions for entry in request.fields["inputs"]) == 1
    eventually(lambda: usage(proxied.id)["tensors"] == 1)
