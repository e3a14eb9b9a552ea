"""Sessions across a restart, parked sessions, and the files that hold them."""

import json
import os
import shutil
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from tensorwire_engine.core.errors import Unavailable
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from .helpers import FAILING, RAW, Client, Session, answer_on, data, eventually, linear, ok, refused, tensor

TWO_MIB = np.arange(2**19, dtype=np.float32)
ADD_ONE = {"ops": [linear("x", "x", beta=1)]}
PROPS = ("forward_training", "backward")
SQUARE = {
    "kind": "program",
    "inputs": {"x": {"dims": [1]}},
    "ops": [{"primitive": {"kind": "binary", "algorithm": "mul"}, "args": {"src": "x", "src_1": "x", "dst": "y"}}],
    "outputs": ["y"],
    "wrt": ["x"],
}


@pytest.fixture
def state_dir(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def running(state_dir):
    @contextmanager
    def running(**settings):
        server = EmbeddedServer(Settings(state_dir=state_dir, token="secret", **settings))
        with server, Client(server.url, server.token) as client:
            yield client
        assert not any(engine.pool.used_bytes for engine in server._service.engines_in_use())

    return running


@pytest.fixture
def saved(running, state_dir):
    """The id of a session whose `x` is `TWO_MIB`, and its file."""
    with running() as client:
        session = client.session()
        session.put("x", TWO_MIB)
    (file,) = state_dir.iterdir()
    return session.id, file


def fill(session):
    """Gives a session one of everything, and returns the ids of its primitives."""
    session.put("blocked", np.arange(6.0).reshape(1, 3, 2, 1), dtype="bf16", format="nChw8c")
    session.put("empty", np.zeros((2, 0)))
    ids = [ok(session("POST", "/primitives", json=SQUARE | {"prop": prop}))["id"] for prop in PROPS]
    forwards = [
        {"primitive": ids[0], "args": {"x": x, "y": "y", "workspace": f"{x}_workspace"}} for x in ("kept", "changed")
    ]
    inputs = [tensor("x", [1]), tensor("kept", [3]), tensor("changed", [3])]
    ok(session.execute(inputs=inputs, ops=[*forwards, linear("changed", "changed")]))
    assert data(session.execute(sequence=7, fetch=["x", "y"], free=["y"], profile=True, **ADD_ONE)) == [[2], [9]]
    ok(session("PUT", "/streams/side"))
    ok(session.execute("side", sequence=3, wait=False, **FAILING), 202)
    return ids


def check_filled(session, ids):
    assert session.get("blocked").tolist() == np.arange(6).reshape(1, 3, 2, 1).tolist()
    assert ok(session("GET", "/tensors/blocked"))["format"] == "aBcd8b" and session.get("empty").shape == (2, 0)
    replayed = session.execute(sequence=7, **ADD_ONE)
    assert data(replayed) == [[2], [9]] and replayed.json()["profile"][0]["kind"] == "eltwise"
    refused(session.execute(sequence=6, **ADD_ONE), 409, "already_executed")
    assert data(session.execute(sequence=8, fetch=["x"], **ADD_ONE)) == [[3]]

    assert ok(session("GET", "/streams/side"))["sequence"] == 3
    refused(session("POST", "/streams/side/wait"), 422, "index_out_of_range", "earlier request")
    refused(session("GET", "/tensors/loss"), 409, "tensor_invalid", "labels")

    def backward(x):
        args = {"x": x, "workspace": f"{x}_workspace", "diff_y": "one", "diff_x": "gradient"}
        return session.execute(
            inputs=[tensor("one", [1])], ops=[{"primitive": ids[1], "args": args}], fetch=["gradient"]
        )

    assert data(backward("kept")) == [[6]]
    refused(backward("changed"), 422, "invalid_arguments", "written since")


def test_everything_comes_back_after_a_restart(running, state_dir, engine_name):
    with running() as client:
        session = client.session(engine_name, ttl_seconds=123)
        session.put("large", TWO_MIB)
        ids = fill(session)
        before = ok(session("GET"))
    (file,) = state_dir.iterdir()
    assert session.id not in file.name and file.stat().st_mode & 0o077 == 0

    with running() as client:
        assert ok(client.get("/v1/sessions"))["sessions"] == [before | {"used_bytes": 0, "pending": 0, "parked": True}]
        session = Session(client, session.id)
        assert np.array_equal(session.get("large"), TWO_MIB)
        check_filled(session, ids)


def test_a_file_of_the_first_format_still_opens(running, state_dir):
    first = Path(__file__).parent / "saved"
    (file,) = first.glob("*.session")
    with zipfile.ZipFile(file) as archive:
        summary, contents = (json.loads(archive.read(name)) for name in ("summary.json", "session.json"))
    assert summary["version"] == 1
    shutil.copytree(first, state_dir)
    with running(park_seconds=1e12) as client:
        check_filled(Session(client, summary["id"]), list(contents["primitives"]))


def test_a_restored_file_is_retired_so_that_a_crash_rolls_nothing_back(running, saved, state_dir, tmp_path):
    id, _ = saved
    with running() as client:
        ok(Session(client, id).execute(**ADD_ONE))
        shutil.copytree(state_dir, tmp_path / "at the crash")
    shutil.rmtree(state_dir)
    (tmp_path / "at the crash").rename(state_dir)
    with running() as client:
        refused(Session(client, id)("GET"), 404, "session_not_found", "crash")


@pytest.mark.parametrize("place", [0, 60, 2**20, -10, None])
def test_a_damaged_file_is_reported_and_kept(running, saved, caplog, place):
    id, file = saved
    content = bytearray(file.read_bytes())
    if place is None:
        del content[2**20 :]
    else:
        content[place] ^= 4
    file.write_bytes(content)
    for _ in range(2):
        with running() as client:
            refused(Session(client, id)("GET"), 404, "session_not_found", "damaged", file.stem)
    assert file.with_suffix(".damaged").read_bytes() == content
    assert f"{file.stem}.damaged is damaged" in caplog.text
    assert not any(id in record.getMessage() for record in caplog.records if record.name == "tensorwire")


def test_a_file_of_a_later_release_is_left_for_it(running, saved, monkeypatch):
    id, _ = saved
    with monkeypatch.context() as patch:
        patch.setattr("tensorwire_service.sessions.state._VERSION", 0)
        with running() as client:
            refused(Session(client, id)("GET"), 404, "session_not_found", "later release")
    with running() as client:
        assert Session(client, id).names() == {"x"}


def test_a_write_that_fails_leaves_no_file_and_is_explained_after_the_restart(running, state_dir, monkeypatch):
    def fill_the_disk(_):
        yield b"half"
        raise OSError(28, "No space left on device")

    with running() as client:
        session = client.session()
        monkeypatch.setattr("tensorwire_engine.runtime.snapshot.Snapshot.pieces", fill_the_disk)
    assert [file.suffix for file in state_dir.iterdir()] == [".ended"]
    with running() as client:
        refused(Session(client, session.id)("GET"), 404, "session_not_found", "No space left")


def test_a_saved_session_is_still_its_tokens_alone(running, saved, tmp_path):
    id, file = saved
    (tmp_path / "tokens").write_text('bob = "bob-secret"')
    with running(token_file=tmp_path / "tokens") as client, Client(client.base_url, "bob-secret") as bob:
        for method in ("GET", "DELETE"):
            refused(Session(bob, id)(method), 403, "forbidden")
        assert ok(bob.get("/v1/sessions")) == {"sessions": []} and file.exists()


def test_an_idle_session_is_parked_holds_no_memory_and_comes_back_on_use(running, engine_name):
    with running() as client:
        session = client.session(engine_name, ttl_seconds=0.05)
        session.put("x", TWO_MIB)
        for step in (1, 2):
            eventually(lambda: not client.used_bytes() and not client.metric("tensorwire_memory_idle_bytes"))
            ok(session.execute(**ADD_ONE))
            assert np.array_equal(session.get("x"), TWO_MIB + step)


def test_requests_that_race_with_parking_lose_no_step(running):
    with running() as client, ThreadPoolExecutor(4) as threads:
        session = client.session(ttl_seconds=0.001)
        session.put("x", [0])
        eventually(lambda: not client.used_bytes())
        list(threads.map(lambda _: ok(session.execute(**ADD_ONE)), range(40)))
        assert session.get("x") == [40]


def test_a_session_that_does_not_fit_stays_on_disk_and_can_be_closed_there(running, saved):
    id, file = saved
    with running(memory_limit="3MiB") as client:
        other, session = client.session(), Session(client, id)
        other.put("x", TWO_MIB)
        refused(session("GET"), 429, "busy", "safe on disk", "--memory-limit")
        ok(other("DELETE"))
        assert np.array_equal(session.get("x"), TWO_MIB)
    with running(memory_limit="1MiB") as client:
        ok(Session(client, id)("DELETE"), 204)
        refused(Session(client, id)("GET"), 404, "session_not_found", "closed")
        assert not file.exists()


@pytest.mark.parametrize("is_quota", [False, True])
def test_sessions_that_come_back_together_keep_to_max_sessions(running, tmp_path, is_quota):
    (tmp_path / "tokens").write_text('bob = "bob-secret"')
    with running(token_file=tmp_path / "tokens") as client, Client(client.base_url, "bob-secret") as bob:
        paths = [bob.session().path for _ in range(5)]
    (tmp_path / "tokens").write_text('[bob]\ntoken = "bob-secret"\n' + "max_sessions = 2" * is_quota)
    with running(token_file=tmp_path / "tokens", max_sessions=9 if is_quota else 2) as client, ExitStack() as stack:
        asked = [
            stack.enter_context(client.start("GET", path, {"Authorization": "Bearer bob-secret"})) for path in paths
        ]
        assert sorted(answer_on(each).status_code for each in asked) == [200, 200, 429, 429, 429]


def test_a_directory_that_cannot_be_synced_loses_no_session(running, monkeypatch, caplog):
    def refuse_directories(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(22, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse_directories)
    with running() as client:
        session = client.session(ttl_seconds=0.05)
        session.put("x", [1])
        eventually(lambda: not client.used_bytes())
        assert session.get("x") == [1]
    assert "cannot be synced" in caplog.text


def test_parking_ends_at_its_time_and_says_so(running, saved):
    id, file = saved
    with running(park_seconds=0.01):
        eventually(lambda: not file.exists())
    with running() as client:
        refused(Session(client, id)("GET"), 404, "session_not_found", "park_seconds")


def test_a_token_parks_only_so_much(running, saved):
    with running(max_parked_bytes="3MiB") as client:
        session = client.session(ttl_seconds=0.2)
        ok(session.send("x", TWO_MIB.tobytes(), RAW, dims=len(TWO_MIB)))
        eventually(lambda: not client.used_bytes())
        refused(session("GET"), 404, "session_not_found", "max_parked_bytes")
        assert Session(client, saved[0]).names() == {"x"}


def test_a_directory_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="cannot write to the state_dir"):
        EmbeddedServer(Settings(state_dir=tmp_path / "file" / "state"))
