"""Who may form a group with whom, over HTTP."""

from contextlib import ExitStack

import pytest
import trustme

from tensorwire_service.groups.peers import Peers
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings
from tests.service.helpers import Client, data, eventually, ok, refused, served, tensor

SUM = {"primitive": {"kind": "all_reduce", "members": 2}, "args": {"src": "x", "dst": "y"}}


def join(session, rank, size=2, name="run", **fields):
    return session.client.put(f"{session.path}/group", json={"name": name, "rank": rank, "size": size, **fields})


def connected(session):
    return session.client.post(f"{session.path}/group/wait", params={"complete": "true"})


@pytest.fixture
def peers():
    """Starts a server for each token. `--peer` would need their ports before they have them."""
    with ExitStack() as stack:

        def start(*tokens):
            servers = [stack.enter_context(EmbeddedServer(Settings(token=token))) for token in tokens]
            clients = [stack.enter_context(Client(own.url, own.token)) for own in servers]
            for server in servers:
                server._service.memberships._peers.urls += [own.base_url for own in clients]
            return clients

        yield start


def test_members_on_two_servers_add_up_their_tensors(peers):
    clients = peers("shared", "shared")
    first, second = (own.session() for own in clients)
    assert ok(join(first, 0))["state"] == "joining"
    assert ok(join(first, 0))["state"] == "joining"  # as after a lost answer
    ok(first.execute(inputs=[tensor("x", [1, 2])], ops=[SUM], wait=False))
    ok(join(second, 1))
    assert data(second.execute(inputs=[tensor("x", [10, 20])], ops=[SUM], fetch=["y"])) == [[11, 22]]
    assert data(first.execute(fetch=["y"])) == [[11, 22]]
    assert ok(clients[0].get(f"{first.path}/group"))["state"] == "connected"
    ok(clients[0].delete(f"{first.path}/group"), 204)
    refused(clients[0].get(f"{first.path}/group"), 404, "not_found")
    refused(second.execute(ops=[SUM]), 409, "group_failed", "another member")


@pytest.mark.parametrize("is_trusted", [True, False])
def test_an_https_peer_needs_a_trusted_certificate(tmp_path, is_trusted):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    (authority if is_trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    with EmbeddedServer(Settings(tls_cert=tmp_path / "tls.pem")) as server:
        peers = Peers(Settings(peer=server.url, peer_ca_file=tmp_path / "ca.pem"))
        ((cards, fault),) = peers.ask("run", f"Bearer {server.token}")
    assert cards == [] and (fault is None if is_trusted else "CERTIFICATE_VERIFY_FAILED" in fault)


def test_a_server_without_peers_finds_only_its_own_sessions(client_of):
    first, second = (client_of(token="shared").session() for _ in range(2))
    ok(join(first, 0)), ok(join(second, 1))
    refused(connected(first), 409, "group_failed", "rank 1", "--peer")


def test_a_peer_must_accept_the_clients_token(peers):
    first, second = (own.session() for own in peers("one", "other"))
    ok(join(first, 0)), ok(join(second, 1))
    refused(connected(first), 409, "group_failed", "does not accept this token")


def test_two_tokens_cannot_mix_or_see_each_others_groups(client_of, tmp_path):
    (tokens := tmp_path / "tokens.toml").write_text('ann = "a-token"\nbob = "b-token"\n')
    url = client_of(token_file=tokens).base_url
    with Client(url, "a-token") as ann, Client(url, "b-token") as bob:
        first, second = ann.session(), bob.session()
        ok(join(first, 0))
        assert ok(bob.get("/v1/groups/run")) == {"members": []}
        assert [own["rank"] for own in ok(ann.get("/v1/groups/run"))["members"]] == [0]
        ok(join(second, 1))
        refused(connected(second), 409, "group_failed", "no session of this token has rank 0")


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"peers": ["127.0.0.1:1"]}, "unknown field"),
        ({"name": "../sessions"}, "name"),
        ({"rank": 2}, "below size"),
        ({"size": 65}, "64"),
        ({"timeout_seconds": 0}, "timeout_seconds"),
    ],
)
def test_a_request_can_name_no_address_and_no_impossible_place(cpu_session, fields, word):
    refused(join(cpu_session, **{"rank": 0} | fields), 422, "invalid_arguments", word)


def test_members_must_agree_on_ranks_and_size(client):
    first, second = client.session(), client.session()
    ok(join(first, 0, name="disputed"))
    refused(join(second, 0, name="disputed"), 422, "invalid_arguments", "another session has rank 0")
    ok(join(second, 1, size=3, name="disputed"))
    refused(connected(second), 409, "group_failed")
    for session in first, second:
        ok(client.delete(session.path), 204)


def test_members_are_limited_and_their_buffers_are_counted_until_they_leave(client_of):
    client = client_of(max_group_members=2)
    *members, third = (client.session() for _ in range(3))
    for rank, session in enumerate(members):
        ok(join(session, rank))
        ok(session.execute(inputs=[tensor("x", [0] * 1024)], ops=[SUM], wait=False))
    refused(join(third, 0, size=1, name="alone"), 413, "limit_exceeded", "--max-group-members")
    ok(members[0].execute(free=["x", "y"]))
    assert ok(client.get(members[0].path))["used_bytes"] == 4096
    ok(client.delete(f"{members[0].path}/group"), 204)
    eventually(lambda: not ok(client.get(members[0].path))["used_bytes"])
    eventually(lambda: join(third, 0, size=1, name="alone").is_success)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_server_without_pytorch_serves_and_names_the_extra():
    prelude = "import sys; sys.modules['torch'] = None"
    with served("--port", 0, "--no-state-dir", prelude=prelude) as server, Client(server.url) as client:
        refused(join(client.session(), 0), 422, "unimplemented", ".[distributed]")


def test_peers_are_read_as_operators_write_them():
    settings = Settings(peer=' Node-2, 10.0.0.3:9000 [fd00::1] "https://node-4/"\r')
    assert settings.peer == ("http://node-2:8470", "http://10.0.0.3:9000", "http://[fd00::1]:8470", "https://node-4")
    assert Settings(peer='["a", "b:1"]').peer == ("http://a:8470", "http://b:1")
    for wrong in "node:port", "ftp://node", "node/v1", "me@node", "10.0.0.0/24", "*":
        with pytest.raises(ValueError, match="needs servers"):
            Settings(peer=wrong)
