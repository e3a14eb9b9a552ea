import pytest

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer


@pytest.fixture(scope="package")
def server():
    with EmbeddedServer() as server:
        yield server


@pytest.fixture
def session(server):
    with tw.connect(server.url, token=server.token, engine="cpu") as session:
        yield session


@pytest.fixture
def any_session(server, engine_name):
    with tw.connect(server.url, token=server.token, engine=engine_name) as session:
        yield session
