"""A client that stalls is cut off, and one that is steady or waits for the server is not."""

import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ..helpers import RAW, answer_on, data, eventually, linear, ok, refused, tensor


class TestStalls:
    UPLOAD = ("PUT", "/tensors/x?dims=1000000", {"Content-Type": RAW, "Content-Length": 4 * 10**6})

    @pytest.fixture
    def session(self, client_of):
        return client_of(stall_seconds=0.5, min_upload_rate=10**5).session()

    def start_upload(self, session):
        method, path, headers = self.UPLOAD
        return session.client.start(method, session.path + path, headers)

    @pytest.mark.parametrize("trickle", [b"", b"0"])
    def test_an_idle_or_slow_upload_gives_its_memory_back(self, session, trickle):
        with self.start_upload(session) as connection:
            connection.sendall(bytes(10**6))  # which earns it no time for later
            while not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(trickle)
            refused(answer_on(connection), 408, "request_timeout", "--stall-seconds")
        eventually(lambda: not session.client.used_bytes())

    def test_a_steady_upload_may_take_longer(self, session):
        with self.start_upload(session) as connection:
            for _ in range(20):
                connection.sendall(bytes(2 * 10**5))
                time.sleep(0.06)
            ok(answer_on(connection), 201)

    @pytest.mark.parametrize("sent", [b"", b"GET /healthz HTTP/1.1\r\nHo"])
    def test_a_head_times_out_too(self, session, sent):
        with socket.create_connection((session.client.base_url.host, session.client.base_url.port), 20) as connection:
            connection.sendall(sent)
            refused(answer_on(connection), 408, "request_timeout")

    def test_a_reader_that_stops_is_cut_off(self, session):
        session.put("x", np.zeros(2**23, np.float32))
        with session.client.start("GET", f"{session.path}/tensors/x", {"Accept": RAW}) as connection:
            connection.recv(1)
            ok(session("DELETE", "/tensors/x"))
            eventually(lambda: not session.client.used_bytes())

    def test_the_servers_own_delay_does_not_count(self, session, stalled):
        with ThreadPoolExecutor() as threads, session.client.start("GET", "/healthz") as idle:
            ok(answer_on(idle))
            with stalled():
                answer = threads.submit(session.execute, inputs=[tensor("x", 1)], ops=[linear("x", "x")], fetch=["x"])
                time.sleep(1.2)
            assert data(answer.result()) == [1]
            idle.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            ok(answer_on(idle))
