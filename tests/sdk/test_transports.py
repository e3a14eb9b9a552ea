"""What may stand between the SDK and its server."""

import asyncio
import socket
import threading

import numpy as np
import pytest

import tensorwire as tw
from tensorwire._transport.address import Address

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
    monkeypatch.setattr("tensorwire._transport.direct.SILENCE_SECONDS", 2)
    monkeypatch.setattr("tensorwire._transport.indirect._TIMEOUT", {"read": 2})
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


@pytest.mark.parametrize(
    ("url", "environment", "is_direct"),
    [
        ("http://node.invalid", {}, True),
        ("https://localhost", {}, False),
        ("http://node.invalid", {"http_proxy": "http://127.0.0.1:1"}, False),
        ("http://node.invalid", {"all_proxy": "http://127.0.0.1:1"}, False),
        ("http://node.invalid:8470", {"http_proxy": "http://127.0.0.1:1", "no_proxy": "node.invalid"}, True),
    ],
)
def test_tls_and_proxies_are_left_to_httpx(monkeypatch, url, environment, is_direct):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.setenv(name, environment.get(name, ""))
    assert Address(url, None).is_direct == is_direct
