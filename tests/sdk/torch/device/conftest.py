import warnings

import pytest

import tensorwire.torch as twt
from tensorwire.torch._device.on_client import WARNED
from tensorwire.torch._device.server import Server


@pytest.fixture(autouse=True)
def nothing_runs_on_the_client():
    WARNED.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", twt.FallbackWarning)
        yield


@pytest.fixture
def device(session):
    return twt.device(session)


@pytest.fixture
def each_device(connect, engine_name):
    return twt.device(connect(engine=engine_name))


@pytest.fixture
def builds(monkeypatch):
    """The graph of each program that the device builds."""
    graphs, build = [], Server._build
    monkeypatch.setattr(Server, "_build", lambda own, step, *rest: graphs.append(step.graph) or build(own, step, *rest))
    return graphs
