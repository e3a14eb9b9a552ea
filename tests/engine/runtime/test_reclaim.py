"""Prepared constants and idle scratchpads give way when memory runs short."""

import numpy as np
import pytest

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

MIB = 2**20
ONE_MIB = np.ones((512, 512), np.float32)


@pytest.fixture(params=["memory_limit", "session_memory_limit"])
def session(request):
    settings = Settings(**{request.param: 6 * MIB})
    with EmbeddedServer(settings) as server, tw.connect(server.url, token=server.token, engine="cpu") as session:
        session.used_bytes = lambda: server._service.engines_in_use()[0].pool.used_bytes
        yield session


def test_stale_prepared_constants(session):
    weights, x = session.upload(ONE_MIB), session.upload(ONE_MIB[:1])
    functions = {scale: session.compile(lambda x, scale=scale: x @ (weights * scale)) for scale in range(2, 10)}
    for scale in [*functions, 2]:
        assert (functions[scale](x).numpy() == 512 * scale).all()
    assert session.used_bytes() > 4 * MIB
    with pytest.raises(tw.OutOfMemory):
        session.upload(np.zeros(6 * MIB, np.uint8))
    assert session.used_bytes() > 4 * MIB  # a request that cannot fit evicts nothing
    large = session.upload(np.zeros(4 * MIB, np.uint8))
    assert not large.numpy().any()


def test_a_scratchpad_can_grow_without_room_for_two(session):
    for size in (2**18, 2**18 + 2**16):  # 8 bytes of keys and 4 of input for each element
        values, _ = tw.ops.top_k(session.upload(np.arange(size, dtype=np.float32)), 1)
        assert values.item() == size - 1
    assert session.used_bytes() > 2 * MIB
    assert not session.upload(np.zeros(5 * MIB, np.uint8)).numpy().any()
