import os
import socket
import subprocess
import sys
import textwrap
import time

import httpx
import pytest

import tensorwire as tw
from tests.sdk.counting import PLUS_ONE, Counter
from tests.sdk.proxy import Proxy


def python(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_importing_loads_nothing_heavy():
    modules = python("import sys, tensorwire; print(*sys.modules)").split()
    assert "tensorwire._session.session" in modules
    assert not {"fastapi", "httpx", "pyopencl", "numba", "torch", "tensorwire_service", "tensorwire_engine.runtime"} & {
        *modules
    }


def test_the_embedded_server_is_private_and_ends_with_its_session():
    with tw.connect(engine="cpu") as session:
        url = repr(session).removesuffix(">").split()[-1]
        assert url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{url}/v1/sessions", trust_env=False).status_code == 401
        tensor = session.upload([1.0])
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/healthz", trust_env=False)
    with pytest.raises(tw.SessionNotFound, match="closed"):
        tensor.numpy()
    session.close()


def test_the_token_comes_from_the_environment(server, monkeypatch):
    with pytest.raises(tw.Unauthorized):
        tw.connect(server.url, token="wrong")
    monkeypatch.setenv("TENSORWIRE_TOKEN", server.token)
    with tw.connect(server.url + "/", engine="cpu") as session:
        assert session.engine == "cpu"


def test_loopback_does_not_go_through_the_environments_proxy(server, connect, monkeypatch):
    with Proxy(server.url) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        assert Counter(connect()).step().read() == 1
        assert Counter(connect(server.url.replace("127.0.0.1", "localhost"))).step().read() == 1
        assert not proxy.seen


def test_a_wrong_address_is_not_retried():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(tw.Unavailable, match=r"cannot reach http://127\.0\.0\.1"):
            tw.connect(f"http://127.0.0.1:{deaf.getsockname()[1]}", retry_seconds=3600)


@pytest.mark.parametrize("url", ["localhost:8470", "", "http://", "http://localhost:port", "ftp://localhost"])
def test_a_malformed_url_is_explained(url):
    with pytest.raises(tw.InvalidArguments, match="looks like http://host:8470"):
        tw.connect(url)


def test_wrong_options_are_explained(connect):
    with pytest.raises(tw.EngineNotFound, match="the engines are cpu"):
        connect(engine="tpu")
    with pytest.raises(tw.SessionNotFound):
        connect(session="no such?session")
    with pytest.raises(tw.InvalidArguments, match="need a URL"):
        tw.connect(keep=True)
    with pytest.raises(TypeError, match="no option 'device'"):
        connect(device="cpu")


def test_the_lease_is_renewed_until_the_client_leaves(connect, usage, eventually):
    session = connect(ttl_seconds=1, keep=True)
    counter = Counter(session).step()
    session.wait()
    time.sleep(2.5)
    assert counter.read() == 1
    session.close()
    eventually(lambda: usage(session.id) is None)


def test_a_session_is_rejoined_by_its_id(connect, usage):
    with connect(keep=True) as first:
        counter, unnamed = Counter(first, name="count").step(), first.upload([1.0])
        assert first.fetch(counter.tensor, unnamed) == [1, 1]
        counter.step()
    assert usage(first.id)["tensors"] == 1

    with connect(session=first.id) as second:
        count = second.tensor("count")
        second.primitive(PLUS_ONE)(src=count, dst="next")
        assert (count.name, count.numpy(), list(second.tensors())) == ("count", 2, ["count", "next"])
        with pytest.raises(tw.TensorNotFound, match="'count', 'next'"):
            second.tensor("cuont")

    with connect(session=first.id, keep=False) as last:
        assert last.tensor("next").numpy() == 3
    assert usage(first.id) is None


def test_two_clients_on_one_stream_get_their_own_answers(connect):
    first = connect()
    counters = [Counter(first), Counter(connect(session=first.id)).step()]
    for step in range(1, 11):
        assert [counter.step().read() for counter in counters] == [step, step + 1]


def test_a_session_that_is_dropped_is_closed(server, usage, eventually):
    tensor = tw.connect(server.url, token=server.token, engine="cpu").upload([1.0], name="x")
    id = tensor._session.id
    assert tensor.numpy() == 1
    del tensor
    eventually(lambda: usage(id) is None)


def test_sessions_left_open_are_closed_at_exit(server, usage):
    source = """
        import sys, tensorwire as tw
        embedded, remote = tw.connect(engine="cpu"), tw.connect(sys.argv[1], token=sys.argv[2], engine="cpu")
        tensors = [session.upload([1.0]) for session in (embedded, remote)]
        assert [tensor.numpy() for tensor in tensors] == [1, 1]
        print(remote.id)
    """
    id = python(source, server.url, server.token)
    assert id and usage(id) is None


def test_a_kept_session_left_open_still_sends_its_queue(server, connect, usage, eventually):
    owner = connect()
    tw.connect(server.url, token=server.token, session=owner.id).upload([3.0], name="late")
    eventually(lambda: usage(owner.id)["tensors"] == 1)
    assert owner.tensor("late").numpy() == 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_neither_uses_nor_ends_the_session(server):
    source = """
        import os, sys, warnings, tensorwire as tw
        warnings.simplefilter("ignore", DeprecationWarning)
        with tw.connect(sys.argv[1], token=sys.argv[2], engine="cpu") as session:
            tensor = session.upload(7)
            if not os.fork():
                try:
                    tensor.numpy()
                except tw.SessionNotFound as error:
                    print(error)
                sys.exit()
            os.wait()
            print(tensor.numpy())
    """
    assert python(source, server.url, server.token).splitlines() == [
        "a session cannot cross a fork: connect again in this process",
        "7",
    ]


@pytest.mark.slow
def test_type_checkers_see_which_calls_block(tmp_path):
    (tmp_path / "user.py").write_text(
        textwrap.dedent("""
            from typing import assert_type
            import tensorwire as tw

            with tw.connect(engine="cpu") as session:
                x = assert_type(session.upload([1.0], dtype="bf16"), tw.Tensor)
                relu = session.primitive(tw.Eltwise(algorithm="relu", src=x.desc))
                assert_type(relu.backward()(src=x, diff_dst=1).diff_src.numpy().ndim, int)
                session.upload(x, layout="nchw")  # type: ignore[call-arg]
                tw.Eltwise(algorithm="rlu")  # type: ignore[arg-type]

            async def main() -> None:
                async with tw.connect_async() as session:
                    y = assert_type(await session.upload([1.0]), tw.Tensor[tw.Async])
                    assert_type((await y.numpy()).ndim, int)
                    session.wait()  # type: ignore[unused-coroutine]
                    await session.fetch(x)  # type: ignore[arg-type]
        """)
    )
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", tmp_path / "user.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


LONG_WORK = """
    import numpy as np, tensorwire as tw

    def queue_work(session):
        x = session.upload(np.zeros((2048, 2048), np.float32))
        square = session.primitive(tw.Matmul(src=x.desc, weights=x.desc))
        for _ in range(4000):
            square(src=x, weights=x, dst=x)
        session.flush()
"""


@pytest.mark.parametrize(
    "ending", ["queue_work(tw.connect(engine='cpu'))", "with tw.connect(engine='cpu') as s: queue_work(s)"]
)
def test_a_script_ends_without_running_what_nobody_can_read(ending, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_CPU_THREADS", "2")  # so that the work is long on any machine
    assert python(f"{LONG_WORK}\n    {ending}\n    print('done')") == "done"


@pytest.mark.parametrize("threads", ["1", "2"])
def test_an_embedded_server_serves_a_thread_that_outlives_the_main_one(threads, monkeypatch):
    monkeypatch.setenv("TENSORWIRE_CPU_THREADS", threads)
    source = """
        import threading, tensorwire as tw
        session = tw.connect(engine="cpu")

        def work():
            print(session.primitive(tw.Softmax(src={"dims": [2**20, 2]}))(src=0).dst.numpy()[-1])

        session.primitive(tw.Softmax(src={"dims": [2**20, 3]}))(src=0).dst.numpy()  # Python 3.12 starts no thread later
        threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()
    """
    assert python(source) == "[0.5 0.5]"


def test_ctrl_c_does_not_drop_a_kept_sessions_queue(server, connect):
    with pytest.raises(KeyboardInterrupt), tw.connect(server.url, token=server.token, engine="cpu", keep=True) as first:
        w = first.upload([1.0], name="w")
        w += 1
        raise KeyboardInterrupt
    assert connect(session=first.id).tensor("w").item() == 2
