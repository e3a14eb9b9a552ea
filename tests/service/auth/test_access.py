"""Named tokens and their quotas, and a server that has no token."""

import asyncio
import logging
from collections import defaultdict
from contextlib import ExitStack, nullcontext

import numpy as np
import pytest

from tensorwire_engine.core.errors import Forbidden, InvalidArguments, Unauthorized
from tensorwire_service.app import create_app
from tensorwire_service.auth.access import Access
from tensorwire_service.auth.browsers import BrowserGuard
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.service import Service
from tensorwire_service.settings import Settings
from tensorwire_service.threads import threads_to_offload_to

from ..helpers import NPY, RAW, Client, Session, data, eventually, linear, npy, ok, refused, tensor

TOKENS = """
bob = "bob-secret"

[alice]
token = "alice-secret"
memory_limit = "3MiB"
max_sessions = 2
max_requests = 2
"""
TWO_MIB = np.zeros(2**19, np.float32)


@pytest.fixture
def token_file(tmp_path):
    """Laid out as Kubernetes mounts a Secret."""
    (tmp_path / "tokens.toml").symlink_to("..data/tokens.toml")
    swap(tmp_path / "tokens.toml", TOKENS)
    return tmp_path / "tokens.toml"


def swap(file, text):
    version = file.with_name(f"..{len(list(file.parent.iterdir()))}")
    version.mkdir()
    (version / file.name).write_text(text)
    file.with_name("..next").symlink_to(version.name)
    file.with_name("..next").replace(file.with_name("..data"))


@pytest.fixture
def holder_of(token_file):
    with EmbeddedServer(Settings(token_file=token_file)) as server, ExitStack() as clients:
        yield lambda token: clients.enter_context(Client(server.url, token))


@pytest.fixture
def alice(holder_of):
    return holder_of("alice-secret")


@pytest.fixture
def bob(holder_of):
    return holder_of("bob-secret")


def works(client):
    return client.get("/v1/limits").status_code == 200


def test_every_route_of_a_session_is_for_its_own_token(alice, bob):
    session = alice.session()
    session.put("x", [7])
    routes = [route for route in create_app(Service(Settings())).routes if "{session_id}" in route.path]
    assert len(routes) > 10
    for route in routes:
        path = route.path.format_map(defaultdict(lambda: "x", session_id=session.id, stream="default"))
        refused(bob.request(next(iter(route.methods)), path, json={}), 403, "forbidden", "another token")
    assert ok(bob.get("/v1/sessions")) == {"sessions": []}
    assert session.get("x") == [7]


def test_a_tokens_memory_is_shared_by_its_sessions_and_by_compute(alice, bob):
    first, second = alice.session(), alice.session()
    first.put("x", TWO_MIB)
    assert refused(second.send("x", npy(TWO_MIB), NPY), 507, "out_of_memory", "token file")["limit"] == 3 * 2**20
    fill = {"primitive": {"kind": "fill", "dst": {"dims": [2**19]}}, "args": {"dst": "x"}}
    refused(alice.compute(ops=[fill]), 507, "out_of_memory", "token file")
    ok(bob.compute(ops=[fill]))
    ok(first("DELETE"))
    second.put("x", TWO_MIB)
    assert ok(alice.get("/v1/limits"))["token_memory_limit"] == 3 * 2**20


def test_a_tokens_sessions_and_requests_are_counted(alice, bob):
    session, _ = alice.session(), alice.session()
    refused(alice.post("/v1/sessions", json={"engine": "cpu"}), 413, "limit_exceeded", "max_sessions", "token file")
    bob.session()
    upload = ("PUT", f"{session.path}/tensors/x?dims=1", {"Content-Type": RAW, "Content-Length": 4})
    with alice.start(*upload), alice.start(*upload):
        eventually(lambda: bob.used_bytes() == 1024)
        refused(session("GET"), 429, "busy", "max_requests")
        assert works(bob)
    eventually(lambda: works(alice))


def test_a_token_gains_no_sessions_by_closing_busy_ones(alice, bob, stalled):
    with stalled():
        for session in (alice.session(), alice.session()):
            ok(session.execute(inputs=[tensor("x", 1)], ops=[linear("x", "x")], wait=False))
            ok(session("DELETE"))
        refused(alice.post("/v1/sessions", json={"engine": "cpu"}), 429, "busy", "closed ones")
        bob.session()
    eventually(lambda: alice.post("/v1/sessions", json={"engine": "cpu"}).is_success)


def test_a_changed_file_rotates_revokes_and_regrants(token_file, holder_of, alice, bob):
    session = alice.session()
    session.put("x", TWO_MIB)
    swap(token_file, '[alice]\ntoken = ["new-secret", "second-secret"]')
    eventually(lambda: not works(alice))
    refused(bob.get("/v1/limits"), 401, "unauthorized")
    rotated = Session(holder_of("new-secret"), session.id)
    rotated.put("y", TWO_MIB)
    assert Session(holder_of("second-secret"), session.id).names() == {"x", "y"}


def test_a_revoked_tokens_sessions_do_not_stay_for_long(token_file, bob, monkeypatch):
    monkeypatch.setattr("tensorwire_service.service._REVOKED_TTL_SECONDS", 0.1)
    bob.session(ttl_seconds=10**7).put("x", [1])
    swap(token_file, "")
    eventually(lambda: not bob.used_bytes())
    assert not works(bob)


def test_a_name_that_is_put_back_gets_its_whole_leases_back(token_file):
    with EmbeddedServer(Settings(token_file=token_file)) as server, Client(server.url, "bob-secret") as bob:
        session = bob.session(ttl_seconds=10**7)
        (lease,) = server._service.leases
        swap(token_file, "")
        eventually(lambda: lease.seconds_left() <= 3600)
        swap(token_file, TOKENS)
        eventually(lambda: lease.seconds_left() > 3600)
        assert ok(session("GET"))["ttl_seconds"] == 10**7


@pytest.mark.parametrize(
    "text",
    [
        '[alice]\ntoken = "alice-secret"\nmemory_limt = "3MiB"',
        '[alice]\r\ntoken = "alice-secret\r\n',
        "[alice\ntoken = alice-secret  # hers",
        "alice: \u201calice-secret\u201d",
        'alice = ["new-secret", "alice-secret"',
        'alice = [\n  "alice-secret"\n  "new-secret"\n]',
        '# bob = "bob-secret"\nalice = alice-secret',
        '// bob = "bob-secret"\nalice = "alice-secret"',
        '; bob = "bob-secret"\nalice = "alice-secret"',
        'bob = "bob-secret-2"\nalice = "alice-secret',
        'bob = "new-bob-secret"  # was "bob-secret"\nalice = "alice-secret',
        'alice = "alice-secret"\n[bob]\ntoken = "new-secret"\nold_token = "bob-secret"',
    ],
)
def test_a_broken_edit_still_revokes_what_it_removes(token_file, caplog, text):
    async def read_twice():
        with threads_to_offload_to():
            await access.reload()
            await access.reload()

    access = Access(Settings(token_file=token_file))
    token_file.write_bytes(text.encode())
    asyncio.run(read_twice())
    assert access.tenant({"authorization": "Bearer alice-secret"}).grant.max_sessions == 2
    for token in ("bob-secret", "new-secret"):
        with pytest.raises(Unauthorized):
            access.tenant({"authorization": f"Bearer {token}"})
    assert str(token_file) in caplog.text and "-secret" not in caplog.text


@pytest.mark.parametrize("is_saving", [False, True])
def test_a_deleted_file_revokes_its_tokens_and_loses_no_session(token_file, monkeypatch, is_saving):
    monkeypatch.setattr("tensorwire_service.service._REVOKED_TTL_SECONDS", 0.01)
    settings = Settings(token_file=token_file, token="own", state_dir=token_file.parent / "s" if is_saving else None)
    with EmbeddedServer(settings) as server, Client(server.url, "bob-secret") as bob, Client(server.url, "own") as own:
        session = bob.session()
        session.put("x", [7])
        token_file.unlink()
        eventually(lambda: not works(bob))
        later = own.session(ttl_seconds=0.3)  # by the time that it expires, a revoked lease has too
        eventually(lambda: later.id not in server._service.leases)
        token_file.write_text(TOKENS)
        eventually(lambda: works(bob))
        assert session.get("x") == [7]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"a-secret\n", "line 1"),
        (b"a-secret=\n", "line 1"),
        (b'token = "a-secret"', "belongs in a table"),
        (b'a = "a-secret"\nb = " a-secret"', "'b' shares a token with 'a'"),
        (b'a = ""', "is empty"),
        (b"a = 12345", "string"),
        (b'[a]\nmemory_limit = "1GiB"', "token: Field required"),
        (b'[a]\ntoken = "a-secret"\nmemory = 1', "a key other than token, memory_limit"),
        (b'[a]\ntoken = "a-secret"\nb = "b-secret"', "above the first table"),
        (b'a.b = "a-secret"', "a dot needs quotes"),
        (b'[a]\ntoken = "a-secret"\nmemory_limit = "much"', "8GiB"),
        (b'[a]\ntoken = "a-secret"\nmemory_limit = "80%"', "percentage"),
        (b'[a]\ntoken = "a-secret"\nmemory_limit = 20', "a unit"),
        (b'[a]\ntoken = "a-secret"\nmax_sessions = true', "whole number"),
        (b'Memory-Limit = "20GiB"', "belongs in a table"),
        (b'max_ops = "100"', "--max-ops"),
        ('a = "a-secret"'.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_stops_the_start_and_no_token_is_quoted(token_file, text, words):
    token_file.write_bytes(text)
    with pytest.raises(InvalidArguments, match=words) as raised:
        Service(Settings(token_file=token_file))
    assert "a-secret" not in raised.value.detail


def test_a_file_from_notepad_is_read(token_file):
    token_file.write_text(TOKENS, "utf-8-sig", newline="\r\n")
    access = Service(Settings(host="0.0.0.0", token_file=token_file)).access
    assert access.tenant({"authorization": "Bearer bob-secret"}).name == "bob"


def test_client_text_cannot_forge_a_line_of_the_log(alice, caplog, monkeypatch):
    def fail(*_):
        raise ValueError(f"{session.id}\nERROR forged\x1b[2J")

    session = alice.session()
    monkeypatch.setattr("tensorwire_engine.runtime.session.Session.tensors", fail)
    monkeypatch.setattr("tensorwire_engine.runtime.job.Job._launch", fail)
    with caplog.at_level(logging.INFO, "tensorwire"):
        refused(session("GET"), 500, "internal_error")
        refused(session.execute(inputs=[tensor("x", 1)], ops=[linear("x", "x")]), 500, "internal_error")
    told = "\n".join(record.getMessage() for record in caplog.records if record.name == "tensorwire")
    assert told.count("ValueError: ") == 2 and not any(text in told for text in (session.id, "\nERROR", "\x1b"))
    assert not any(secret in alice.get("/metrics").text for secret in (session.id, "alice"))


class TestWithoutAToken:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        with EmbeddedServer(Settings(no_auth=True)) as server, Client(server.url) as client:
            yield client

    @pytest.mark.parametrize(
        "headers",
        [
            {"Origin": "https://page.example"},
            {"Origin": "null"},
            {"Origin": "http://localhost:3000", "Host": "localhost:8470"},
            {"Host": "page.example:8470"},
            {"Host": "page.example:8470", "Origin": "http://page.example:8470"},
            {"Host": "localhost.page.example"},
            {"Host": "127.0.0.1.page.example"},
        ],
    )
    def test_a_web_page_is_refused(self, client, headers):
        refused(client.post("/v1/sessions", headers=headers | {"Content-Type": "text/plain"}), 403, "forbidden")
        refused(client.get("/metrics", headers=headers), 403, "forbidden")
        assert ok(client.get("/v1/sessions")) == {"sessions": []}
        ok(client.get("/readyz", headers=headers))

    @pytest.mark.parametrize("host", ["localhost:8470", "LOCALHOST.", "127.0.0.1", "[::1]:8470", "192.0.2.7:8470"])
    def test_programs_and_its_own_docs_page_are_served(self, client, host):
        for headers in ({"Host": host}, {"Host": host, "Origin": f"http://{host}"}):
            request = {"inputs": [tensor("x", 1)], "fetch": ["x"]}
            assert data(client.post("/v1/compute?engine=cpu", json=request, headers=headers)) == [1]

    @pytest.mark.parametrize(
        ("settings", "headers", "is_served"),
        [
            ({"host": "0.0.0.0"}, {"host": "any.example"}, True),
            ({"host": "0.0.0.0"}, {"host": "any.example", "origin": "http://any.example"}, False),
            ({"host": "0.0.0.0", "allowed_hosts": "gpu"}, {"host": "any.example"}, False),
            ({"allowed_hosts": "a, GPU:8470"}, {"host": "gpu:80", "origin": "http://gpu:80"}, True),
            ({"allowed_hosts": "*"}, {"host": "any.example"}, True),
            ({"allowed_hosts": "*"}, {"host": "gpu", "origin": "http://page.example"}, False),
        ],
    )
    def test_other_names(self, settings, headers, is_served):
        guard = BrowserGuard(Settings(no_auth=True, **settings))
        with nullcontext() if is_served else pytest.raises(Forbidden):
            guard.check(headers)


def test_with_a_token_any_host_will_do(client):
    ok(client.get("/v1/limits", headers={"Host": "any.example", "Origin": "https://page.example"}))
