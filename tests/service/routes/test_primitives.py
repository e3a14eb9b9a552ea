"""Primitives and their cache."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorwire_engine.compiler.builder import Implementation
from tensorwire_engine.compiler.device import Declined
from tensorwire_engine.compiler.primitive import Primitive
from tensorwire_engine.primitives import parse_descriptor
from tensorwire_engine.primitives.contract.operation import resolve
from tensorwire_engine.runtime import engine

from ..helpers import data, eventually, linear, ok, refused, tensor

CREATE = "/v1/primitives?engine=cpu"


def relu(*dims, **src):
    return {"kind": "eltwise", "algorithm": "relu", "src": {"dims": dims, **src}}


def by_id(id):
    return {
        "inputs": [tensor("x", [-1, 2])],
        "ops": [{"primitive": id, "args": {"src": "x", "dst": "y"}}],
        "fetch": ["y"],
    }


def test_build_find_and_look_up(client_of, engine_name):
    client = client_of()
    path = f"/v1/primitives?engine={engine_name}"
    first = ok(client.post(path, json=relu(1, 3, 2, 2, format="nChw8c")), 200)
    src = {"dims": [1, 3, 2, 2], "dtype": "f32", "format": "aBcd8b", "size_bytes": 128}
    assert first["args"] == {"src": src | {"role": "input"}, "dst": src | {"role": "output"}}
    assert first["cache_hit"] is False and first["implementation"].startswith(engine_name)

    hit = first | {"cache_hit": True}
    assert ok(client.post(path, json=relu(1, 3, 2, 2, format="aBcd8b", dtype="float32"))) == hit
    found = ok(client.get(f"/v1/primitives/{first['id']}"))
    assert ok(client.post(path, json=found.pop("descriptor"))) == found == hit
    statistics = {"size": 1, "capacity": 1024, "hits": 2, "misses": 1, "evictions": 0}
    assert ok(client.get("/v1/cache")) == ok(client.get(f"/v1/cache?engine={engine_name}")) == statistics


def test_refusals(client):
    refused(client.post(CREATE, json={"kind": "relu"}), 422, "invalid_arguments", "eltwise")
    refused(client.post(CREATE, json=relu(2) | {"alfa": 1}), 422, "invalid_arguments", "alfa")
    refused(client.post(CREATE, json=relu(2**20, 2**20)), 413, "limit_exceeded", "--max-tensor-bytes")
    refused(client.post("/v1/primitives?engine=tpu", json=relu(2)), 404, "engine_not_found", "cpu")
    refused(client.post("/v1/primitives?device=cpu", json=relu(2)), 422, "invalid_arguments", "'device'")
    refused(client.get("/v1/primitives/abc"), 404, "primitive_not_found")


def test_a_descriptor_that_every_implementation_declines(client_of, monkeypatch):
    def decline(descriptor, plan):
        raise Declined("too odd")

    monkeypatch.setattr("tensorwire_engine.engines.IMPLEMENTATIONS", {"eltwise": [Implementation("picky", decline)]})
    refused(client_of().post(CREATE, json=relu(2)), 422, "unimplemented", "picky: too odd")


def test_an_id_stays_good_in_its_session_whatever_is_evicted(client_of):
    client = client_of(cache_capacity=1)
    session = client.session()
    id = ok(session("POST", "/primitives", json=relu(2)))["id"]
    assert data(client.compute(**by_id(id))) == [[0, 2]]
    ok(client.post(CREATE, json=relu(3)))
    refused(client.compute(**by_id(id)), 404, "primitive_not_found", "evicted")
    assert data(session.execute(**by_id(id))) == [[0, 2]]


def test_a_request_may_hold_more_primitives_than_the_cache(client_of):
    ops = [linear("x", "x", beta=step) for step in range(20)]
    assert data(client_of(cache_capacity=2).compute(inputs=[tensor("x", 0)], ops=ops, fetch=["x"])) == [190]


@pytest.mark.slow
def test_changing_shapes_do_not_grow_memory_without_end(client_of, engine_name):
    def primitives_alive():
        gc.collect()
        return sum(type(each) is Primitive for each in gc.get_objects())

    client, before = client_of(cache_capacity=8), primitives_alive()
    session = client.session(engine_name)
    total = {"kind": "reduction", "algorithm": "sum", "dst": {"dims": [1]}}
    for first in range(2, 402, 50):
        sizes = range(first, first + 50)
        inputs = [tensor(f"x{size}", [1] * size) for size in sizes]
        names = [entry["name"] for entry in inputs]
        ops = [{"primitive": total, "args": {"src": name, "dst": name}} for name in names]
        assert data(session.execute(inputs=inputs, ops=ops, fetch=names, free=names)) == [[size] for size in sizes]
    assert ok(client.get("/v1/cache")) == {"size": 8, "capacity": 8, "hits": 0, "misses": 400, "evictions": 392}
    assert primitives_alive() <= before + 8


def test_a_slow_build_is_shared_and_holds_up_nothing_else(client_of, monkeypatch):
    client, go, build = client_of(), threading.Event(), engine.build
    monkeypatch.setattr(engine, "build", lambda *args: go.wait() and build(*args))
    id = resolve(parse_descriptor(relu(2))).id_on("cpu")
    with ThreadPoolExecutor() as threads:
        try:
            answers = [threads.submit(client.compute, **by_id(relu(2))) for _ in range(3)]
            eventually(lambda: ok(client.get("/v1/cache"))["hits"] == 2)
            refused(client.compute(**by_id(id)), 404, "primitive_not_found")
        finally:
            go.set()
        assert [data(answer.result()) for answer in answers] == [[[0, 2]]] * 3
    assert ok(client.get("/v1/cache"))["misses"] == 1
