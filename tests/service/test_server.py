"""Settings, starting and stopping, the token, and the routes about the server itself."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
from pydantic import ValidationError

from tensorwire_engine.core.errors import DeviceLost, TensorwireError, Unavailable
from tensorwire_service.http.problems import problem
from tensorwire_service.server import EmbeddedServer, serve
from tensorwire_service.settings import Settings

from .helpers import Client, answer_on, eventually, linear, ok, refused, tensor


class TestSettings:
    def test_from_the_environment(self, monkeypatch):
        for name, value in {"MEMORY_LIMIT": "1.5 GiB", "MAX_BODY_BYTES": "1000", "PORT": "", "TOKEN": "abc\n"}.items():
            monkeypatch.setenv(f"TENSORWIRE_{name}", value)
        settings = Settings()
        assert (settings.memory_limit, settings.max_body_bytes, settings.port) == (3 * 2**29, 1000, 8470)
        assert settings.token == "abc" and "abc" not in repr(settings)

    @pytest.mark.parametrize("token", [None, "", " \n"])
    @pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "gpu-node"])
    def test_beyond_loopback_a_token_is_needed(self, host, token):
        with pytest.raises(ValidationError, match="TENSORWIRE_TOKEN"):
            Settings(host=host, token=token)
        assert Settings(host=host, token=token, no_auth=True).token is None

    @pytest.mark.parametrize(
        "bad", [{"memory_limit": "lots"}, {"max_json_bytes": "0"}, {"port": 70000}, {"token": "é"}]
    )
    def test_bad_values(self, bad):
        with pytest.raises(ValidationError, match=next(iter(bad))):
            Settings(**bad)

    def test_each_is_described_and_documented(self):
        pages = "".join((Path(__file__).parents[2] / "docs" / page).read_text() for page in ("server.md", "sharing.md"))
        for name, field in Settings.model_fields.items():
            assert field.description and re.search(rf"^\| [^|]*`{name}`", pages, re.MULTILINE), name


class TestToken:
    @pytest.mark.parametrize(
        "header", [b"", b"Bearer", b"Bearer wrong", b"Bearer \xff", b"Basic TOKEN", b"Bearer TOKENx"]
    )
    def test_is_needed(self, server, client, header):
        for path in ("/v1/engines", "/v1/nothing", "/%761/limits", "/v2"):
            answer = client.get(path, headers={"Authorization": header.replace(b"TOKEN", server.token.encode())})
            assert (answer.status_code, answer.json()["code"]) == (401, "unauthorized")
            assert answer.headers["WWW-Authenticate"] == "Bearer"

    @pytest.mark.parametrize("path", ["/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"])
    def test_is_not_needed_for(self, server, path):
        with Client(server.url) as anonymous:
            assert anonymous.get(path).status_code == 200

    def test_and_session_ids_stay_out_of_logs_and_metrics(self, client_of, caplog, monkeypatch):
        caplog.set_level(logging.DEBUG)
        client = client_of(token="secret-token")
        session = client.session()
        session("GET", "/no-such-route")
        monkeypatch.setattr("tensorwire_engine.runtime.session.Session.tensors", lambda _: 1 / 0)
        refused(session("GET"), 500, "internal_error", "ZeroDivisionError")
        monkeypatch.undo()
        ours = [record for record in caplog.records if not record.name.startswith(("httpx", "httpcore"))]
        told = "".join(map(caplog.handler.format, ours)) + client.get("/metrics").text
        assert "ZeroDivisionError" in told
        assert not any(secret in told for secret in (session.id, "secret-token", "no-such-route"))


class TestEmbedded:
    def test_ignores_the_address_and_token_of_the_environment(self, monkeypatch):
        for name, value in {
            "HOST": "0.0.0.0",
            "PORT": "tcp://",
            "TOKEN": "theirs",
            "NO_AUTH": "1",
            "MAX_OPS": "7",
        }.items():
            monkeypatch.setenv(f"TENSORWIRE_{name}", value)
        with EmbeddedServer() as server, Client(server.url, server.token) as client:
            assert server.url.startswith("http://127.0.0.1:") and server.token not in (None, "theirs")
            assert ok(client.get("/v1/limits"))["max_ops"] == 7

    def test_no_auth(self):
        with EmbeddedServer(Settings(no_auth=True)) as server, Client(server.url) as client:
            assert server.token is None
            ok(client.get("/v1/limits"))

    def test_closing_frees_the_port_and_every_session(self):
        with EmbeddedServer() as server, Client(server.url, server.token) as client:
            client.session().put("x", [1])
            server.close()
            assert server._service.engines.get("cpu").pool.used_bytes == 0
            with pytest.raises(httpx.TransportError):
                client.get("/healthz")

    def test_leaves_its_process_alone(self):
        script = """if True:
            import asyncio, logging, signal, sys, httpx
            from tensorwire_service.settings import Settings
            assert not {"fastapi", "uvicorn"} & sys.modules.keys()

            def state():
                loggers = [logging.getLogger(name) for name in ("", "uvicorn", "uvicorn.error", "uvicorn.access")]
                return (
                    [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
                    logging.getLevelNamesMapping(),
                    [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
                    type(asyncio.get_event_loop_policy()),
                )

            before = state()
            from tensorwire_service.server import EmbeddedServer
            server = EmbeddedServer(Settings(no_auth=True))
            httpx.post(server.url + "/v1/compute?engine=cpu", json={}, trust_env=False).raise_for_status()
            assert state() == before and "pyopencl" not in sys.modules
        """
        finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
        assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")

    def test_connections_have_no_nagle_delay_and_outlive_a_clients_keep_alive(self, server, client):
        with client.start("GET", "/healthz") as connection:
            ok(answer_on(connection))
            connections = list(server._server.server_state.connections)
            (ours,) = (each for each in connections if each.client == connection.getsockname())
            assert ours.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            time.sleep(5.5)
            connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            ok(answer_on(connection))


def test_serve_without_an_opencl_driver(tmp_path):
    script = "from tensorwire_service import server, settings; server.serve(settings.Settings(port=0, token='t'))"
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    environment |= {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}  # heap damage then shows at once
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as process:
        try:
            with Client(re.search(r"http://\S+", process.stdout.readline())[0], "t") as client:
                assert [engine["id"] for engine in ok(client.get("/v1/engines"))["engines"]] == ["cpu", "numpy"]
                refused(client.compute("gpu"), 404, "engine_not_found", "nvidia.icd", "pocl-opencl-icd")
                assert ok(client.post("/v1/sessions"))["engine"] == "cpu"
        finally:
            process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 0
    assert "pocl-opencl-icd" in printed and "Traceback" not in printed


def test_a_port_in_use_is_explained(client):
    with pytest.raises(Unavailable, match=f"port {client.base_url.port}.*in use"):
        serve(Settings(port=client.base_url.port))


def test_unknown_routes_and_methods_are_problems(client):
    refused(client.get("/v1/session"), 404, "not_found", "/docs")
    answer = client.patch("/v1/sessions/a.b/tensors/x")
    refused(answer, 405, "malformed_request", "PATCH")
    assert answer.headers["Allow"] == "PUT, GET, DELETE"


def test_no_error_but_an_internal_one_is_a_500():
    assert all(problem(error("")).status_code != 500 for error in TensorwireError.__subclasses__())
    assert problem(DeviceLost("")).status_code == 410


def test_engines(client, engine_name):
    engines = {engine["id"]: engine for engine in ok(client.get("/v1/engines"))["engines"]}
    engine = engines[ok(client.session(engine_name)("GET"))["engine"]]
    assert engine["kind"] == engine_name and engine["name"] and engine["memory_bytes"] > 0


def test_health_is_answered_while_four_streams_work_and_their_clients_wait(client, session, stalled):
    session.put("x", [1])
    with ThreadPoolExecutor(48) as threads:
        with stalled():
            for stream in "abcd":
                ok(session("PUT", f"/streams/{stream}"))
            answers = [threads.submit(session.execute, stream, ops=[linear("x", stream)]) for stream in "abcd" * 12]
            eventually(lambda: ok(session("GET"))["pending"] == 48)
            assert ok(client.get("/healthz")) == ok(client.get("/readyz")) == {"status": "ok"}
            ok(client.get("/v1/engines"))
        assert all(answer.result().is_success for answer in answers)


def test_health_is_answered_while_four_streams_compute():
    with EmbeddedServer() as server, Client(server.url, server.token) as client:
        session = client.session()
        session.put("x", np.zeros((1024, 1024), np.float32))
        for stream in "abcd":
            ok(session("PUT", f"/streams/{stream}"))
            square = {"primitive": {"kind": "matmul"}, "args": {"src": "x", "weights": "x", "dst": stream}}
            ok(session.execute(stream, ops=[square] * 2000, wait=False), 202)  # 4 TFLOP, which closing gives up
        for _ in range(10):
            assert ok(client.get("/healthz")) == {"status": "ok"}
        assert ok(session("GET"))["pending"] == 4


def test_metrics(client_of):
    client = client_of(memory_limit=10**6)
    session = client.session()
    for _ in range(2):
        ok(session.execute(inputs=[tensor("x", [1])], ops=[linear("x", "x")]))
    session.execute(fetch=["missing"])
    client.get("/v1/any-text-of-a-client")
    lines = client.get("/metrics").text.splitlines()
    assert all(line.startswith(("#", "tensorwire_")) for line in lines)
    assert {
        'tensorwire_requests_total{route="execute",status="200"} 2.0',
        'tensorwire_requests_total{route="execute",status="404"} 1.0',
        'tensorwire_requests_total{route="none",status="404"} 1.0',
        'tensorwire_request_seconds_count{route="execute"} 3.0',
        'tensorwire_sessions{engine="cpu"} 1.0',
        'tensorwire_memory_used_bytes{engine="cpu"} 512.0',
        'tensorwire_memory_limit_bytes{engine="cpu"} 1e+06',
        'tensorwire_cache_hits_total{engine="cpu"} 1.0',
    } <= set(lines)
