import contextlib

import httpx
import pytest
import tritonclient.grpc
from tritonclient.http import InferenceServerClient

from tensorwire_engine.core.cached import cached_property
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings


class Served:
    def __init__(self, server, stack):
        self.server = server
        self.headers = {"authorization": f"Bearer {server.token}"} if server.token else {}
        self.http = stack.enter_context(
            httpx.Client(base_url=server.url, headers=self.headers, timeout=120, trust_env=False)
        )
        self._stack = stack

    @cached_property
    def triton(self):
        address = self.server.url.removeprefix("http://")
        return self._stack.enter_context(InferenceServerClient(address, concurrency=8, network_timeout=240))

    @cached_property
    def grpc(self):
        return self._stack.enter_context(tritonclient.grpc.InferenceServerClient(self.server.grpc_address))

    def counts(self, model):
        (counts,) = self.http.get(f"/v2/models/{model}/stats").json()["model_stats"]
        return counts["inference_count"], counts["execution_count"]

    def used_bytes(self):
        return sum(engine.pool.used_bytes for engine in self.server._service.engines_in_use())


@contextlib.contextmanager
def serving(models, **settings):
    with contextlib.ExitStack() as stack:
        yield Served(
            stack.enter_context(EmbeddedServer(Settings(models=models, **{"no_auth": True} | settings))), stack
        )


@pytest.fixture
def serve(tmp_path):
    """Starts a server on the models in `tmp_path`."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(serving(tmp_path, **settings))
