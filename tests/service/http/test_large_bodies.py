"""A large tensor goes from the socket straight into its memory, and from there back."""

import numpy as np
import pytest

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.wire.request import parse_request
from tensorwire_service.http import protocol

from ..helpers import RAW, answer_on, eventually, ok

SIZE = 3 * 2**20 + 5
BYTES = np.random.default_rng(0).bytes(SIZE)


@pytest.fixture
def receivers(monkeypatch):
    made, make = [], protocol._TensorReceiver
    monkeypatch.setattr(protocol, "_TensorReceiver", lambda *arguments: made.append(1) or make(*arguments))
    return made


def begin(session, name, receivers):
    """Sends the first bytes, and returns when the server waits for the rest."""
    path, headers = f"{session.path}/tensors/{name}?dims={SIZE}&dtype=u8", {"Content-Type": RAW, "Content-Length": SIZE}
    connection = session.client.start("PUT", path, headers, BYTES[:7])
    eventually(lambda: receivers)
    return connection


def test_the_request_behind_it_in_the_same_packet_is_served(session, receivers):
    with begin(session, "x", receivers) as connection:
        connection.sendall(BYTES[7:] + b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        answers = connection.makefile("rb").read()
    assert answers.startswith(b"HTTP/1.1 201") and b"HTTP/1.1 200" in answers
    assert session.fetch("x", RAW).content == BYTES


def test_the_connection_serves_on_afterwards(cpu_session, receivers):
    with begin(cpu_session, "x", receivers) as connection:
        connection.sendall(BYTES[7:])
        ok(answer_on(connection), 201)
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        ok(answer_on(connection), 200)


def test_a_client_that_leaves_midway_changes_nothing(cpu_session, receivers):
    cpu_session.put("x", [1])
    before = cpu_session.client.used_bytes()
    with begin(cpu_session, "x", receivers) as connection:
        connection.sendall(BYTES[7 : SIZE // 2])
    eventually(lambda: cpu_session.client.used_bytes() <= before)
    assert cpu_session.get("x").tolist() == [1]


def test_a_piece_that_is_still_unsent_keeps_its_block():
    session = Session(Engines().get("cpu"))

    def pieces_of(data):
        upload = session.upload(MemoryDesc([SIZE], "u8"))
        upload.fill(np.frombuffer(data, np.uint8))
        request = {"inputs": [{"name": "x", "dims": [SIZE], "dtype": "u8"}], "fetch": ["x"], "free": ["x"]}
        return list(session.run(parse_request(request), [upload]).outputs[0].pieces())

    pieces = pieces_of(BYTES)
    for _ in range(2):
        pieces_of(bytes(SIZE))
    assert b"".join(pieces) == BYTES
    del pieces
    eventually(lambda: session.used_bytes == 0)
