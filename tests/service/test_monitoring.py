"""What the metrics count, what the log says, and what a profile holds."""

import itertools
import json
import logging
import random
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from .helpers import RAW, Client, eventually, linear, ok, refused, served, tensor
from .kserve.helpers import lookup

MANUAL = Path(__file__).parents[2] / "docs/monitoring.md"
SQUARE = {"primitive": {"kind": "matmul"}, "args": {"src": "x", "weights": "x", "dst": "h"}}
SOFTMAX = {"primitive": {"kind": "softmax"}, "args": {"src": "h", "dst": "y"}}
PROGRAM = {
    "primitive": {"kind": "program", "inputs": ["x"], "ops": [SQUARE, SOFTMAX], "outputs": ["y"]},
    "args": {"x": "x", "y": "y"},
}
X = tensor("x", [[1, 2], [3, 4]])


def device_seconds(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    (samples,) = (family.samples for family in families if family.name == "tensorwire_device_seconds")
    return {sample.labels["kind"]: sample.value for sample in samples}


def test_the_manual_lists_each_metric_with_its_labels(client_of, tmp_path):
    lookup(tmp_path / "m.onnx")
    client = client_of(models=tmp_path)
    ok(client.compute(inputs=[X], ops=[SQUARE]))
    rows = re.findall(r"^\| (`tensorwire_.*?)\|(.*?)\|", MANUAL.read_text(), re.MULTILINE)
    listed = {name: set(re.findall(r"\w+", labels)) for names, labels in rows for name in re.findall(r"\w+", names)}
    assert listed == {
        family.name + "_total" * (family.type == "counter"): family.samples[0].labels.keys() - {"le"}
        for family in text_string_to_metric_families(client.get("/metrics").text)
        if not family.name.startswith("tensorwire_generation_")
    }


def test_device_time_goes_to_the_kind_that_took_it(client_of, engine_name):
    client = client_of()
    session = client.session(engine_name)
    has_gpu = any(engine["device_type"] == "gpu" for engine in ok(client.get("/v1/engines"))["engines"])
    side = 256 if engine_name == "opencl" and not has_gpu else 768  # unoptimized, PoCL takes half a second even so
    session.put("x", np.ones((side, side), np.float32))
    session.put("small", [1])
    start = time.perf_counter()
    ok(session.execute(ops=[linear("small", "small"), SQUARE]))
    seconds = device_seconds(client)
    assert 0 < seconds["eltwise"] < seconds["matmul"] < time.perf_counter() - start
    profile = ok(session.execute(ops=[SOFTMAX], profile=True))["profile"]
    assert device_seconds(client) == seconds | {"softmax": profile[0]["device_seconds"]}
    assert client.metric("tensorwire_build_seconds_count") == 3 and client.metric("tensorwire_build_seconds_sum") > 0


@pytest.mark.opencl
@pytest.mark.parametrize("profile", [False, True])
def test_the_host_waits_for_the_device_only_after_the_last_launch(client, monkeypatch, profile):
    from tensorwire_engine.backends.opencl.cuda.stream import Stream
    from tensorwire_engine.backends.opencl.launches import KernelLaunch
    from tensorwire_engine.backends.opencl.queue import OpenClQueue
    from tensorwire_engine.compiler.device import Replay

    def noting(name, method):
        return lambda *arguments: (calls.append(name), method(*arguments))[1]

    calls, session = [], client.session("opencl")
    launchers = (KernelLaunch, "run"), (Replay, "run")
    for owner, name in (*launchers, *itertools.product((OpenClQueue, Stream), ("finish", "span"))):
        monkeypatch.setattr(owner, name, noting(name, getattr(owner, name)))
    ok(session.execute(inputs=[X], ops=[SQUARE, PROGRAM, SOFTMAX], profile=profile))
    assert calls.count("run") >= 3
    assert set(calls[calls.index("finish") :]) == {"finish"} and ("span" in calls) == profile


def test_queued_requests_and_their_wait(client_of, stalled):
    client = client_of()
    session = client.session()
    with ThreadPoolExecutor() as threads, stalled():
        ok(session.execute(inputs=[X], ops=[SQUARE], wait=False), 202)
        threads.submit(client.compute, inputs=[X], ops=[SQUARE])
        eventually(lambda: client.metric("tensorwire_queued_requests") == 2)
        time.sleep(0.11)
    ok(session("POST", "/streams/default/wait"))
    assert client.metric("tensorwire_queued_requests") == 0
    assert {
        'tensorwire_queue_wait_seconds_bucket{engine="cpu",le="0.1"} 0.0',
        'tensorwire_queue_wait_seconds_bucket{engine="cpu",le="60.0"} 2.0',
        'tensorwire_queue_wait_seconds_count{engine="cpu"} 2.0',
    } <= set(client.get("/metrics").text.splitlines())


def test_bytes_and_scratchpads(client_of):
    client = client_of()
    session = client.session()
    received, sent = (client.metric(f"tensorwire_{way}_bytes_total") for way in ("received", "sent"))
    ok(session.send("x", bytes(2**22), RAW, dims="1024,1024"))
    assert len(session.fetch("x", RAW).content) == 2**22
    assert client.metric("tensorwire_received_bytes_total") == received + 2**22
    assert 2**22 < client.metric("tensorwire_sent_bytes_total") - sent < 2**22 + 2**16  # the metrics count too
    ok(session.execute(inputs=[X], ops=[PROGRAM]))
    assert (
        client.metric("tensorwire_scratchpad_bytes") == ok(session("GET", "/streams/default"))["scratchpad_bytes"] > 0
    )


def test_a_profile_has_each_step_of_a_program_inside_it(session):
    program, after = ok(session.execute(inputs=[X], ops=[PROGRAM, linear("y", "y")], profile=True))["profile"]
    steps = program["steps"]
    assert [(step["kind"], step["ops"]) for step in steps] == [("matmul", ["ops[0]"]), ("softmax", ["ops[1]"])]
    assert steps[0]["shapes"].startswith("src [2, 2] f32 ab, weights") and "steps" not in after
    bounds = [program["start_seconds"]]
    for step in steps:
        assert step["device_seconds"] > 0
        bounds += step["start_seconds"], step["start_seconds"] + step["device_seconds"]
    bounds += program["start_seconds"] + program["device_seconds"], after["start_seconds"]
    assert all(earlier <= later + 1e-8 for earlier, later in itertools.pairwise(bounds))


def test_a_profile_lists_only_so_many_steps(cpu_session, monkeypatch):
    monkeypatch.setattr("tensorwire_engine.runtime.timing._MOST_STEPS", 3)
    profile = ok(cpu_session.execute(inputs=[X], ops=[PROGRAM] * 2, profile=True))["profile"]
    assert ["steps" in timing for timing in profile] == [True, False] and profile[1]["device_seconds"] > 0


def test_a_request_id_is_the_clients_if_that_is_plain(client, cpu_session):
    def id_for(given):
        return client.get("/v1/nothing", headers={"X-Request-Id": given}).headers["X-Request-Id"]

    state = random.getstate()
    assert id_for("step-17") == "step-17"
    made = {id_for(given) for given in ("", "a b", '"', "x" * 65, cpu_session.id)}
    assert len(made) == 5 and all(re.fullmatch("[0-9a-f]{16}", id) for id in made) and random.getstate() == state


def test_an_embedded_server_prints_only_when_verbose(client_of, capsys, monkeypatch):
    for name in ("handlers", "propagate", "level"):
        logger = logging.getLogger("tensorwire.verbose")
        monkeypatch.setattr(logger, name, getattr(logger, name))
    ok(client_of().compute(inputs=[X], ops=[SQUARE]))
    assert not capsys.readouterr().err
    answer = client_of(verbose=True).compute(inputs=[X], ops=[SQUARE])
    assert "profile" not in ok(answer)
    line = (
        rf"\S+Z INFO \[{answer.headers['X-Request-Id']}\] exec cpu matmul forward_inference cpu:\S+ [\d.]+ ms: src .*\n"
    )
    assert re.fullmatch(line, capsys.readouterr().err)


FAILING_BUILDS = """
import tensorwire_engine.runtime.engine as engine
build = engine.build
engine.build = lambda operation, *rest: 1 / 0 if operation.descriptor.kind == "eltwise" else build(operation, *rest)
"""


@pytest.mark.slow
def test_every_line_of_a_json_log_is_json_and_names_its_request(tmp_path):
    (tmp_path / "tokens").write_text('alice = "alice-secret"')
    options = ("--port", 0, "--log-format", "json", "--verbose", "--token-file", tmp_path / "tokens")
    with served(*options, prelude=FAILING_BUILDS, stderr=subprocess.STDOUT) as process:
        with Client(process.url, "alice-secret") as client:
            session = client.session()
            ran, failed = (session.execute(inputs=[X], ops=[op]) for op in (PROGRAM, linear("x", "x")))
            refused(failed, 500, "internal_error")
            ok(client.get("/healthz"))
        process.terminate()
        log = process.stdout.read()
    lines = list(map(json.loads, log.splitlines()))

    def about(answer):
        return [line for line in lines if line.get("request_id") == answer.headers["X-Request-Id"]]

    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    *timings, request = about(ran)
    events = [(line["event"], line["kind"]) for line in timings]
    assert events == [("exec", "program"), ("step", "matmul"), ("step", "softmax")]
    assert {
        "route": "execute",
        "status": 200,
        "user": "alice",
        "sent_bytes": len(ran.content),
    }.items() < request.items()
    error, request = about(failed)
    assert error["level"] == "ERROR" and "ZeroDivisionError" in error["message"] and request["code"] == "internal_error"
    assert not any(text in log for text in (session.id, "alice-secret", "health"))
