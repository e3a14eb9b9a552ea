"""The server makes few system calls for a request: each costs as much as a small model does in some sandboxes."""

import asyncio
import os
import select
from unittest import mock

import numpy as np

from tensorwire_service.http import protocol

from ..helpers import RAW, answer_on, eventually, ok


def writes_of(*pieces, closes=False):
    """What reaches the socket at once, and by the event loop's next turn."""

    async def write():
        transport = mock.Mock(is_closing=lambda: False)
        joining = protocol._JoiningTransport(transport, asyncio.get_running_loop())
        for piece in pieces:
            joining.write(piece)
        if closes:
            joining.close()
        at_once = [own.args[0] for own in transport.write.mock_calls]
        await asyncio.sleep(0)
        return at_once, [own.args[0] for own in transport.write.mock_calls]

    return asyncio.run(write())


def test_a_head_goes_with_a_small_body_and_never_waits_long():
    large = bytes(2**17)
    assert writes_of(b"head", memoryview(b"body"), b"more") == ([b"headbody", b"more"],) * 2
    assert writes_of(b"head", large) == ([b"head", large],) * 2
    assert writes_of(b"head", closes=True) == ([b"head"],) * 2
    assert writes_of(b"head") == ([], [b"head"])


def test_an_answer_arrives_in_one_piece(cpu_session):
    with cpu_session.client.start("GET", cpu_session.path, {}) as connection:
        assert connection.recv(2**16).endswith(b"}")


def test_an_input_that_has_partly_arrived_is_read_at_once_and_then_awaited(cpu_session, monkeypatch):
    data, counts, readv = np.random.default_rng(0).bytes(2**19), [], os.readv
    path = f"{cpu_session.path}/tensors/x?dims={len(data)}&dtype=u8"
    headers = {"Content-Type": RAW, "Content-Length": len(data)}
    connections = []

    def read_after_more_was_sent(socket, buffers):
        eventually(lambda: connections)
        if not counts:
            connections[0].sendall(data[7:1000])
            select.select([socket], [], [])
        counts.append(readv(socket, buffers))
        return counts[-1]

    monkeypatch.setattr(os, "readv", read_after_more_was_sent)
    with cpu_session.client.start("PUT", path, headers, data[:7]) as connection:
        connections.append(connection)
        eventually(lambda: counts)
        connection.sendall(data[1000:])
        ok(answer_on(connection), 201)
    assert counts[0] == 993 and len(counts) <= 9 and cpu_session.fetch("x", RAW).content == data
