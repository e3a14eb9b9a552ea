import asyncio
import itertools
import json

import numpy as np
import pytest

import tensorwire as tw
from tests.sdk.counting import PLUS_ONE, Counter
from tests.sdk.proxy import drop_answer
from tests.service.test_monitoring import PROGRAM

LAYER = PROGRAM["primitive"] | {"inputs": {"x": {"dims": [64, 64]}}}


@pytest.fixture
def profile(connect, engine_name):
    session = connect(engine=engine_name)
    layer, x = session.primitive(LAYER), session.upload(np.ones((64, 64)))
    before, beside = Counter(session).step(), Counter(session, session.stream("side"))
    with session.profile() as profile:
        for _ in range(3):
            y = layer(x=x).y
            session.flush()
        beside.step()
    assert before.step().read() == 2 and beside.read() == 1 and (y.numpy() == 1 / 64).all()
    return profile


def test_it_holds_what_was_queued_inside_its_block_and_the_table_sums_each_step(profile):
    kinds = [(timing["stream"], timing["kind"]) for timing in profile.timings]
    assert kinds == [("default", "program")] * 3 + [("side", "eltwise")]
    _, *rows, _ = (line.split() for line in str(profile).splitlines())
    assert {(row[4], row[2]) for row in rows} == {("matmul", "3"), ("softmax", "3"), ("eltwise", "1")}
    totals = {row[4]: float(row[1].replace(",", "")) for row in rows}
    assert list(totals.values()) == sorted(totals.values(), reverse=True)
    matmul = sum(timing["steps"][0]["device_seconds"] for timing in profile.timings[:3])
    assert totals["matmul"] == pytest.approx(matmul * 1e3, abs=1e-3)
    assert profile.table(rows=1).endswith("with 2 more rows")


def test_the_slices_of_a_trace_nest_on_their_streams(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    slices = [event for event in events if event["ph"] == "X" and event["tid"] == tracks["default"]]
    assert [event["name"] for event in slices] == ["program", "matmul", "softmax"] * 3 and len(tracks) == 2
    assert slices[0]["dur"] == pytest.approx(profile.timings[0]["device_seconds"] * 1e6, abs=0.01)
    spans = [(round(event["ts"] * 1e3), round(event["ts"] * 1e3) + round(event["dur"] * 1e3)) for event in slices]
    for (start, end), (later_start, later_end) in itertools.combinations(spans, 2):
        assert start <= later_start and (end <= later_start or later_end <= end)


def test_a_retried_request_counts_once_and_an_error_ends_the_profile(proxy, proxied):
    counter = Counter(proxied)
    with pytest.raises(ZeroDivisionError), proxied.profile() as profile:
        proxy.faults.append(drop_answer)
        counter.step().read() / 0
    assert counter.step().read() == 2 and len(profile.timings) == 1
    assert "profile" not in proxy.executions[-1].fields


def test_an_empty_profile(session, tmp_path):
    with session.profile() as profile:
        pass
    profile.save_trace(tmp_path / "trace.json")
    assert str(profile).endswith("0.000 ms on the device")


def test_under_asyncio(server):
    async def run():
        async with tw.connect_async(server.url, token=server.token, engine="cpu") as session:
            plus_one = await session.primitive(PLUS_ONE)
            async with session.profile() as profile:
                plus_one(src=[1.0])
            return profile

    assert [timing["kind"] for timing in asyncio.run(run()).timings] == ["eltwise"]
