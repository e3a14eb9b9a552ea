"""What may stand between the SDK and its server."""

import asyncio
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import tensorwire as tw
from tensorwire._transport.address import Address
from tensorwire._transport.effects import Pause
from tensorwire._transport.retry import Endpoint

VALUES = np.arange(2**19, dtype=np.float32)


def in_chunks(handler):
    status, headers, body = handler.forward()
    del headers["content-length"]
    _send_head(handler, status, headers | {"transfer-encoding": "chunked"})
    for chunk in (body[:7], body[7:], b""):
        handler.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))


def until_closed(handler):
    status, headers, body = handler.forward()
    del headers["content-length"]
    _send_head(handler, status, headers | {"connection": "close"})
    handler.wfile.write(body)


def after_a_hint(handler):
    _send_head(handler, 103, {"link": "</docs>"})
    handler.answer(*handler.forward())


def _send_head(handler, status, headers):
    handler.send_response_only(status)
    for name, value in headers.items():
        handler.send_header(name, value)
    handler.end_headers()


@pytest.fixture(params=["direct", "httpx"])
def transport(request, monkeypatch):
    monkeypatch.setattr(Address, "is_direct", request.param == "direct")


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("framing", [in_chunks, until_closed, after_a_hint])
def test_any_framing_of_an_answer_is_read_at_the_first_attempt(server, proxy, connect, framing):
    async def through_asyncio():
        async with tw.connect_async(proxy.url, token=server.token, engine="cpu", retry_seconds=0) as session:
            return await session.fetch(await session.upload(VALUES), await session.upload(7))

    proxy.faults.extend([framing] * 4)
    session = connect(proxy.url, retry_seconds=0)
    for large, small in (session.fetch(session.upload(VALUES), session.upload(7)), asyncio.run(through_asyncio())):
        assert np.array_equal(large, VALUES) and small == 7
    assert not proxy.faults


@pytest.mark.usefixtures("transport")
def test_slow_work_is_waited_for_and_runs_once(proxy, connect, monkeypatch):
    monkeypatch.setattr("tensorwire._transport.fast_path.SILENCE_SECONDS", 2)
    monkeypatch.setattr("tensorwire._transport.httpx_transport._TIMEOUT", {"read": 2})
    session = connect(proxy.url, retry_seconds=0)
    x = session.upload([1.0])
    session.primitive(tw.Eltwise(algorithm="linear", beta=1, src=x.desc))(src=x, dst=x)
    proxy.faults.append(lambda handler: (handler.forward(), handler.rfile.read(1)))
    assert x.numpy() == 2 and len(proxy.executions) >= 2


@pytest.mark.usefixtures("transport")
def test_a_peer_that_speaks_no_http_is_unavailable():
    def greet():
        with listener.accept()[0] as connection:
            connection.sendall(b"220 ready\r\n\r\n")
            connection.recv(4096)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        with pytest.raises(tw.Unavailable, match="lost the connection"):
            tw.connect(f"http://127.0.0.1:{listener.getsockname()[1]}", retry_seconds=0)


def test_only_execute_takes_the_fast_path(proxy, connect, monkeypatch):
    paths, send = [], httpx.HTTPTransport.handle_request

    def recording(pool, request):
        if str(request.url).startswith(proxy.url):
            paths.append(request.url.path)
        return send(pool, request)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", recording)
    assert connect(proxy.url).upload([1.0]).numpy() == 1
    assert paths[:2] == ["/v1/limits", "/v1/sessions"]
    assert proxy.executions and not any(path.endswith("/execute") for path in paths)


def test_importing_the_sdk_does_not_import_httpx():
    subprocess.run([sys.executable, "-c", "import sys, tensorwire; assert 'httpx' not in sys.modules"], check=True)


# No server has this name, so a request arrives only if it goes through the user's client.
ALIAS = "http://alias.invalid"


def _redirect(request, server, seen):
    assert request.headers["X-Team"] == "vision"
    seen.append((request.method, request.url.path.rpartition("/")[2]))
    request.url = httpx.URL(server.url + request.url.raw_path.decode())


def test_the_users_client_carries_every_request(server, usage, tmp_path):
    seen = []
    hooks = {"request": [lambda request: _redirect(request, server, seen)]}
    with httpx.Client(headers={"X-Team": "vision"}, event_hooks=hooks, trust_env=False) as client:
        with tw.connect(ALIAS, token=server.token, engine="cpu", http_client=client) as session:
            session.upload(VALUES, name="x")
            session.save(tmp_path / "x.safetensors")
            assert np.array_equal(session.load(tmp_path / "x.safetensors")["x"].numpy(), VALUES)
        assert not client.is_closed
    assert {("POST", "execute"), ("POST", "checkpoint"), ("PUT", "checkpoint"), ("DELETE", session.id)} <= set(seen)
    assert usage(session.id) is None


def test_the_users_async_client_carries_every_request(server, usage, tmp_path):
    seen = []

    async def redirect(request):
        _redirect(request, server, seen)

    async def main():
        hooks = {"request": [redirect]}
        async with (
            httpx.AsyncClient(headers={"X-Team": "vision"}, event_hooks=hooks, trust_env=False) as client,
            tw.connect_async(ALIAS, token=server.token, engine="cpu", http_client=client) as session,
        ):
            await session.upload(VALUES, name="x")
            await session.save(tmp_path / "x.safetensors")
            assert np.array_equal(await (await session.load(tmp_path / "x.safetensors"))["x"].numpy(), VALUES)
        return session.id

    id = asyncio.run(main())
    assert {("POST", "execute"), ("POST", "checkpoint"), ("PUT", "checkpoint"), ("DELETE", id)} <= set(seen)
    assert usage(id) is None


def test_a_client_that_cannot_serve_is_refused(server):
    with httpx.Client(verify=False) as client:
        for connect, url, options, cause in [
            (tw.connect_async, server.url, {}, "needs an httpx.AsyncClient"),
            (tw.connect, None, {}, "needs the server's URL"),
            (tw.connect, server.url, {"ca_file": "ca.pem"}, "verify="),
        ]:
            with pytest.raises(tw.InvalidArguments, match=cause):
                connect(url, http_client=client, **options)
    with pytest.raises(tw.InvalidArguments, match="http_client is closed"):
        tw.connect(server.url, http_client=client)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_async_session_outlives_its_event_loop(server):
    async def opened():
        return await tw.connect_async(server.url, token=server.token, engine="cpu", retry_seconds=0)

    async def used(session):
        await session.upload(3, name="x")
        assert await (await session.tensor("x")).numpy() == 3
        await session.close()

    asyncio.run(used(asyncio.run(opened())))


def test_time_spent_suspended_does_not_use_up_the_retries(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("tensorwire._transport.retry.time", SimpleNamespace(monotonic=lambda: clock.now))
    steps = Endpoint(retry_seconds=10).ask("GET", "/v1/limits")
    call = next(steps)
    for _ in range(3):
        assert isinstance(steps.throw(tw.Unavailable("the connection broke")), Pause)
        clock.now += 3600
        assert next(steps) == call
