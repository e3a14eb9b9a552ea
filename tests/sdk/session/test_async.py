import asyncio
import threading

import numpy as np
import pytest

import tensorwire as tw
from tests.sdk.counting import PLUS_ONE
from tests.sdk.proxy import cut_answer, drop_answer, drop_request


@pytest.fixture
def run(server, proxy):
    def run(work):
        async def main():
            async with tw.connect_async(proxy.url, token=server.token, engine="cpu") as session:
                return await work(session)

        return asyncio.run(main())

    return run


def test_an_embedded_session_is_awaited_and_closed():
    async def main():
        session = await tw.connect_async(engine="cpu")
        x = await session.upload([-1.0, 2.0])
        relu = await session.primitive(tw.Eltwise(algorithm="relu", src=x.desc))
        gradient = (await relu.backward())(src=x, diff_dst=3).diff_src
        assert np.array_equal(await session.fetch(relu(src=x).dst, gradient), [[0, 2], [0, 3]])
        with pytest.raises(TypeError, match="await"):
            np.asarray(x)
        await session.close()
        with pytest.raises(tw.SessionNotFound):
            await x.numpy()

    asyncio.run(main())


def test_tasks_share_a_session(run):
    async def work(session):
        plus_one = await session.primitive(PLUS_ONE)

        async def count_from(start):
            stream = await session.stream(f"s{start % 3}")
            x = await session.upload([float(start)], stream=stream)
            for _ in range(5):
                x = plus_one(stream, src=await x.numpy()).dst
            return await x.numpy()

        return await asyncio.gather(*map(count_from, range(0, 80, 10)))

    assert run(work) == list(range(5, 85, 10))


def test_large_arrays_pass_through_faults(run, proxy):
    async def work(session):
        values = np.arange(2**19.0)
        proxy.faults.extend([drop_answer, drop_request, cut_answer])
        x = await session.upload(values)
        add = await session.primitive(tw.Binary(algorithm="add", src=x.desc, src_1=x.desc))
        total = add(src=x, src_1=values).dst
        values[:] = 0
        proxy.faults.append(cut_answer)
        return await total.numpy()

    assert np.array_equal(run(work), np.arange(0, 2**20, 2))


@pytest.mark.parametrize("fault", [drop_request, drop_answer])
def test_cancelling_neither_loses_nor_repeats_a_step(run, proxy, fault):
    has_arrived = threading.Event()

    def stall(handler):
        fault(handler)
        has_arrived.set()
        handler.rfile.read(1)

    async def work(session):
        x, plus_one = await session.upload([0.0]), await session.primitive(PLUS_ONE)
        await session.wait()
        proxy.faults.append(stall)
        reading = asyncio.create_task(plus_one(src=x, dst=x).dst.numpy())
        await asyncio.to_thread(has_arrived.wait)
        assert reading.cancel()
        return await plus_one(src=x, dst=x).dst.numpy()

    assert run(work) == 2
