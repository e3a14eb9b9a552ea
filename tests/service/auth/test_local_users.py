"""A server without a token is for the user who started it."""

import contextlib
import os
import socket
import sys

import pytest

from tensorwire_engine.core.errors import Forbidden
from tensorwire_service.auth.access import Access
from tensorwire_service.settings import Settings

from ..helpers import Client, ok, refused, served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who owns a socket")

ANOTHER_USER = 54321


@contextlib.contextmanager
def connection(host="127.0.0.1"):
    """Yields the client's socket, and its two addresses."""
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        server = listener.getsockname()[:2]
        with socket.create_connection(server) as client, listener.accept()[0]:
            yield client, (client.getsockname()[:2], server)


@pytest.fixture
def strangers_addresses(monkeypatch):
    """Of a connection whose client is neither the server's user nor root."""
    with connection() as (client, addresses):
        if os.geteuid() == 0:
            os.fchown(client.fileno(), ANOTHER_USER, -1)
        else:
            monkeypatch.setattr(os, "geteuid", lambda: ANOTHER_USER)
        yield addresses


def test_the_servers_own_user_is_served_only_while_its_socket_is_open():
    access = Access(Settings())
    with connection() as (client, addresses):
        access.check_local_user(*addresses)
        client.close()
        with pytest.raises(Forbidden):
            access.check_local_user(*addresses)


def test_another_user_is_refused_unless_there_is_a_token_or_no_auth(strangers_addresses):
    with pytest.raises(Forbidden, match="--no-auth"):
        Access(Settings()).check_local_user(*strangers_addresses)
    Access(Settings(no_auth=True)).check_local_user(*strangers_addresses)
    Access(Settings(token="secret")).check_local_user(*strangers_addresses)


@pytest.mark.slow
def test_another_user_can_probe_a_running_server_but_not_list_its_sessions():
    strangers = f"import tensorwire_service.auth.local_users as it; it._socket_owner = lambda *_: {ANOTHER_USER}"
    with served("--port", 0, prelude=strangers) as process, Client(process.url) as client:
        refused(client.get("/v1/sessions"), 403, "forbidden", "the user who started it")
        ok(client.get("/healthz"))
