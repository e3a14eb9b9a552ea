"""A session takes an endless stream of new shapes, and unpins the programs that it has dropped."""

import gc
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings
from tests.engine.onnx.models import saved

STEPS = 70
TIGHT = [{"max_built_launches": 100}, {"max_primitives": 1, "cache_capacity": 1}]


def deep(x):
    for _ in range(STEPS):
        x = tw.ops.softmax(x, 0)
    return x


@pytest.mark.parametrize("settings", TIGHT)
def test_compiled_functions(limited, settings):
    compiled = limited(**settings).compile(deep, fuse=False)
    sizes = [2, 3, 4, 2, 5, 3]
    results = [compiled(np.zeros(size, np.float32)) for size in sizes]
    assert [result.numpy().tolist() for result in results] == [pytest.approx([1 / size] * size) for size in sizes]


def test_eager_programs_that_are_all_queued_before_any_is_read(limited):
    session, sizes = limited(max_built_launches=200), range(2, 7)
    losses = [tw.value_and_grad(lambda x: deep(x)[0])(session.upload(np.zeros(size, np.float32)))[0] for size in sizes]
    assert [loss.item() for loss in losses] == pytest.approx([1 / size for size in sizes])


def test_threads_that_evict_each_others_programs(limited):
    compiled = limited(max_built_launches=100, max_primitives=2, cache_capacity=1).compile(deep, fuse=False)
    sizes = [2, 3, 4] * 2
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda size: compiled(np.zeros(size, np.float32)).numpy().tolist(), sizes)
        assert list(results) == [pytest.approx([1 / size] * size) for size in sizes]


@pytest.mark.parametrize("settings", TIGHT)
def test_onnx_calls_that_are_all_queued_before_any_is_read(limited, tmp_path, settings):
    nodes = " ".join(f"h{step + 1} = Softmax(h{step})" for step in range(STEPS))
    saved(tmp_path / "m.onnx", f"(float[n] h0) => (float[n] h{STEPS}) {{ {nodes} }}")
    model = limited(**settings).load_onnx(tmp_path / "m.onnx")
    results = {size: model(np.zeros(size, np.float32))[f"h{STEPS}"] for size in (2, 3, 4, 5)}
    for size, result in results.items():
        np.testing.assert_allclose(result.numpy(), np.full(size, 1 / size), rtol=1e-6)


@pytest.fixture
def own_server():
    with EmbeddedServer(Settings(cache_capacity=1, no_auth=True)) as server:
        yield server


def pinned(server):
    (lease,) = server._service.leases
    return set(lease.session.pinned())


def test_a_program_is_unpinned_once_nothing_holds_it_and_not_before(own_server, eventually):
    with tw.connect(own_server.url, engine="cpu") as session:
        result = session.compile(lambda x: x * 2)(np.float32([1, 2]))
        gc.collect()
        queued = pinned(own_server)
        kept = session.compile(lambda x: x * 3)
        other = kept(np.float32([1, 2]))
        assert queued < pinned(own_server)
        assert [each.tolist() for each in session.fetch(result, other)] == [[2, 4], [3, 6]]
        eventually(lambda: not queued & pinned(own_server))
        assert len(pinned(own_server)) == 1


def test_a_pin_that_another_client_removed_is_restored_and_the_work_runs_once(own_server):
    with tw.connect(own_server.url, engine="cpu") as session:
        total = session.upload([0.0])
        add = session.compile(lambda: total.assign(total + 1))
        assert add().item() == 1
        (id,) = pinned(own_server)
        httpx.delete(f"{own_server.url}/v1/sessions/{session.id}/primitives/{id}", trust_env=False).raise_for_status()
        (total * 5).numpy()  # takes the cache's one place
        add()
        assert total.item() == 2 and pinned(own_server) == {id}


RAMP = """(float[batch, n] x) => (float[batch, n] y) {
    dims = Shape(x)  n = Gather(dims, one)  ramp = Range(zero, n, one)  angles = Cast <to = 1> (ramp)
    table = Mod <fmod = 1> (angles, seven)  y = Add(x, table)
}"""
RAMP_WEIGHTS = {"zero": np.int64(0), "one": np.int64(1), "seven": np.float32(7)}


def test_the_constants_of_old_shapes_give_way(limited, tmp_path):
    saved(tmp_path / "m.onnx", RAMP, **RAMP_WEIGHTS)
    model = limited(memory_limit=40_000).load_onnx(tmp_path / "m.onnx")
    for size in range(1000, 1016):
        assert np.array_equal(model(np.zeros((1, size), np.float32))["y"].numpy()[0], np.arange(size) % 7)
    assert model._built.evictions
