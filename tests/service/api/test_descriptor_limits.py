"""The limits on what a descriptor asks for: its size, its work and its build."""

import itertools
import time

import numpy as np
import pytest

from tensorwire_engine.compiler.limits import Limits
from tensorwire_service.server import EmbeddedServer

from ..helpers import RAW, Client, data, eventually, linear, ok, refused, tensor


def nested(program, depth):
    for _ in range(depth - 1):
        program = {**program, "ops": [{"primitive": program, "args": {"x": "x", "y": "y"}}]}
    return program


def chain(length):
    names = ["x", *(f"h{index}" for index in range(1, length)), "y"]
    ops = [linear(src, dst, beta=1) for src, dst in itertools.pairwise(names)]
    return {"kind": "program", "inputs": {"x": {"dims": [1]}}, "ops": ops, "outputs": ["y"], "fuse": False}


def with_post_ops(count):
    post_ops = [{"kind": "eltwise", "algorithm": "relu"}] * count
    return {"kind": "binary", "algorithm": "add", "src": {"dims": [1]}, "src_1": {"dims": [1]}, "post_ops": post_ops}


def rnn(steps, layers=1):
    weights = {"dims": [layers, 1, 1, 1, 1]}
    descs = {"src_layer": {"dims": [steps, 1, 1]}, "weights_layer": weights, "weights_iter": weights}
    return {"kind": "vanilla_rnn", **descs}


def matmul(size):
    return {"kind": "matmul", "src": {"dims": [size, size]}, "weights": {"dims": [size, size]}}


def build(client, descriptor):
    return client.post("/v1/primitives?engine=cpu", json=descriptor)


@pytest.mark.parametrize(
    ("setting", "descriptor_of"),
    [
        ("max_post_ops", with_post_ops),
        ("max_program_ops", lambda count: nested(chain(count), 2)),
        ("max_program_depth", lambda depth: nested(chain(1), depth)),
        ("max_recurrent_steps", rnn),
        ("max_recurrent_steps", lambda layers: rnn(1, layers)),
    ],
)
def test_descriptors_are_counted(client_of, setting, descriptor_of):
    client = client_of(**{setting: 3})
    ok(build(client, descriptor_of(3)))
    assert refused(build(client, descriptor_of(4)), 413, "limit_exceeded", setting.upper())["limit"] == 3


@pytest.mark.parametrize(
    ("descriptor", "setting"),
    [
        ({"kind": "fill", "dst": {"dims": [2**20, 2**20]}}, "--max-tensor-bytes"),
        (matmul(60_000), "--max-cpu-work"),
        (rnn(10**6), "--max-recurrent-steps"),
        (rnn(0, 10**6), "--max-recurrent-steps"),
        (
            {"kind": "attention", **{name: {"dims": [1, 32, 2**17, 64]} for name in ("query", "key", "value")}},
            "--max-cpu-work",
        ),
        (
            {"kind": "pooling", "algorithm": "max", "src": {"dims": [1, 1, 2**24]}, "kernel": [2**23], "strides": [1]},
            "--max-cpu-work",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else value["kind"],
)
def test_a_tiny_descriptor_of_terabytes_or_hours_is_refused_before_anything_is_compiled(
    monkeypatch, descriptor, setting
):
    monkeypatch.setattr("tensorwire_engine.backends.cpu.device.CpuDevice.compile", None)
    monkeypatch.setattr("tensorwire_engine.backends.cpu.device.usable_memory", lambda: 2**40)
    with EmbeddedServer() as server, Client(server.url, server.token) as client:
        refused(build(client, descriptor), 413, "limit_exceeded", setting)


def test_the_defaults_take_what_real_models_need(client):
    ok(build(client, nested(chain(2), 8)))
    activations, weights = {"dims": [256, 64, 56, 56]}, {"dims": [64, 64, 3, 3]}
    layer = {"kind": "convolution", "src": activations, "weights": weights, "padding_l": [1, 1]}
    multiply_adds = 256 * 64 * 56 * 56 * 64 * 9
    work = ok(build(client, layer))["work"]
    assert multiply_adds <= work <= 4 * multiply_adds
    resnet_50_step = 3 * 256 * 4.1e9
    assert resnet_50_step * work / multiply_adds < Limits.max_cpu_work / 4


def test_the_defaults_take_a_tensor_of_5_gib_and_a_program_of_1500_arguments(client_of, monkeypatch):
    monkeypatch.setattr("tensorwire_engine.backends.cpu.device.usable_memory", lambda: 2**36)
    client = client_of()
    session = client.session()
    headers = {"Content-Type": RAW, "Content-Length": 5 * 2**30}
    with client.start("PUT", f"{session.path}/tensors/x?dims=5,{2**28}", headers):
        eventually(lambda: client.used_bytes() == 5 * 2**30)

    names = [f"bert.encoder.layer.{index}.attention.output.dense.weight" for index in range(750)]
    results = [f"{name}.next" for name in names]
    program = {"kind": "program", "inputs": names, "ops": list(map(linear, names, results)), "outputs": results}
    op = {"primitive": program, "args": {name: name for name in names + results}}
    inputs = [tensor(name, index) for index, name in enumerate(names)]
    assert data(session.execute(inputs=inputs, ops=[op], fetch=results)) == list(range(750))


def test_the_work_of_a_request_is_the_sum_of_its_ops(client_of):
    client = client_of(max_cpu_work="1e8")
    square = {"primitive": {"kind": "matmul"}, "args": {"src": "x", "weights": "x", "dst": "y"}}
    most = 10**8 // ok(build(client, matmul(128)))["work"]
    session = client.session()
    session.put("x", np.ones((128, 128), np.float32))
    allocations = client.metric("tensorwire_memory_allocations_total")
    refused(session.execute(ops=[square] * (most + 1)), 413, "limit_exceeded", "--max-cpu-work")
    assert client.metric("tensorwire_memory_allocations_total") == allocations
    ok(session.execute(ops=[square] * most))
    assert most > 1 and (session.get("y") == 128).all()


def test_a_build_ends_at_its_time(client_of):
    client = client_of(max_build_seconds=0.05)
    refused(build(client, rnn(30_000)), 413, "limit_exceeded", "--max-build-seconds")


def test_time_that_a_build_spends_suspended_does_not_count(client_of, monkeypatch):
    pauses = [1.1]
    monkeypatch.setattr(
        "tensorwire_engine.runtime.host_memory.LaunchBudget.grow", lambda *_: time.sleep(pauses.pop() if pauses else 0)
    )
    ok(build(client_of(max_build_seconds=1), rnn(3)))
    assert not pauses


def test_large_primitives_make_room_for_each_other(client_of):
    client = client_of(max_built_launches=150)
    first = ok(build(client, rnn(100)))["id"]
    ok(client.session()("POST", "/primitives", json=rnn(101)))
    refused(client.get(f"/v1/primitives/{first}"), 404, "primitive_not_found")
    ok(build(client, rnn(100)))
    refused(build(client, rnn(151)), 507, "out_of_memory", "--max-built-launches")


def test_a_program_that_is_refused_gives_its_uploads_back_at_once(cpu_session):
    op = {"primitive": chain(1) | {"outputs": ["missing"]}, "args": {"x": "x"}}
    refused(cpu_session.execute(inputs=[tensor("x", [1])], ops=[op]), 422, "invalid_arguments")
    eventually(lambda: not cpu_session.client.used_bytes())
