"""Pinned primitives: no number of new shapes wears out a session, a token, or another token."""

import pytest

from tensorwire_engine.runtime import pins
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from ..api.test_descriptor_limits import chain
from ..helpers import Client, Session, data, ok, refused, tensor


def pin(session, length, evict=False):
    """A program of `length` launches, which adds `length` to its input."""
    return session("POST", "/primitives", json=chain(length), headers={"Tensorwire-Evict": "true"} if evict else {})


def op(id):
    return {"primitive": id, "args": {"x": "x", "y": "y"}}


def run(session, *ids, **fields):
    return session.execute(inputs=[tensor("x", [0.0])], ops=[*map(op, ids)], **{"fetch": ["y"]} | fields)


def builds(client):
    return ok(client.get("/v1/cache"))["misses"]


def test_an_id_stays_valid_after_its_launches_were_evicted(client_of):
    client = client_of(max_built_launches=150)
    session = client.session()
    ids = {length: ok(pin(session, length))["id"] for length in range(65, 70)}
    assert data(run(session, ids[69])) == [[69]] and builds(client) == 5
    assert [data(run(session, id)) for id in ids.values()] == [[[length]] for length in ids]
    assert builds(client) > 5


def test_unpinning(client_of, stalled):
    session = client_of(max_primitives=2, cache_capacity=1).session()
    first, second = (ok(pin(session, length))["id"] for length in (1, 2))
    refused(pin(session, 3), 413, "limit_exceeded", "DELETE")
    with stalled():
        ok(run(session, first, wait=False, fetch=[]), 202)
        ok(session("DELETE", f"/primitives/{first}"), 204)
    assert session.get("y") == [1]
    refused(session("DELETE", f"/primitives/{first}"), 404, "primitive_not_found")
    third = ok(pin(session, 3))["id"]
    ok(run(session, second))
    ok(pin(session, 4, evict=True))
    assert data(run(session, second)) == [[2]]
    refused(run(session, third), 404, "primitive_not_found")


def test_the_bytes_of_pinned_descriptors_count_for_the_token(client_of, monkeypatch):
    monkeypatch.setattr(pins, "MAX_PINNED_BYTES", pins.Pin("", chain(10)).size_bytes * 3 // 2)
    client = client_of()
    one, other = client.session(), client.session()
    ok(pin(one, 10))
    ok(pin(one, 11, evict=True))
    refused(pin(other, 10, evict=True), 413, "limit_exceeded", "close sessions")
    ok(one("DELETE"), 204)
    ok(pin(other, 10))


def test_a_greedy_token_evicts_only_its_own_programs(tmp_path):
    (tmp_path / "tokens").write_text('alice = "alice-secret"\nbob = "bob-secret"')
    settings = Settings(token_file=tmp_path / "tokens", max_built_launches=250, cache_capacity=2)
    with (
        EmbeddedServer(settings) as server,
        Client(server.url, "alice-secret") as alice,
        Client(server.url, "bob-secret") as bob,
    ):
        greedy, modest = alice.session(), bob.session()
        ok(pin(greedy, 240))
        id = ok(pin(modest, 100))["id"]
        for length in (230, 70, 71, 72):
            ok(pin(greedy, length))
        before = builds(bob)
        assert data(run(modest, id)) == [[100]] and builds(bob) == before


def test_programs_in_use_are_bounded_too(client_of, stalled):
    session = client_of(max_built_launches=100).session()
    ids = [ok(pin(session, length))["id"] for length in (90, 91, 92)]
    refused(run(session, *ids), 507, "out_of_memory", "together")
    with stalled():
        for id in ids[:2]:
            ok(run(session, id, wait=False, fetch=[]), 202)
        refused(pin(session, 93), 429, "busy", "--max-built-launches")
    assert data(run(session, ids[2])) == [[92]]


@pytest.mark.parametrize("settings", [{}, {"max_built_launches": 100, "max_primitives": 1}])
def test_a_saved_session_comes_back_without_building(tmp_path, settings):
    with EmbeddedServer(Settings(state_dir=tmp_path, no_auth=True)) as server, Client(server.url) as client:
        session = client.session()
        ids = {length: ok(pin(session, length))["id"] for length in (70, 71, 72)}
    with EmbeddedServer(Settings(state_dir=tmp_path, no_auth=True, **settings)) as server, Client(server.url) as client:
        session = Session(client, session.id)
        ok(session("GET"))
        assert builds(client) == 0
        assert [data(run(session, id)) for id in ids.values()] == [[[70]], [[71]], [[72]]]
