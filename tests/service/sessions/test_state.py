"""Sessions across a restart, parked sessions, and the files that hold them."""

import errno
import json
import os
import shutil
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tensorwire_engine.core.errors import Unavailable
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

from ..helpers import FAILING, RAW, Client, Session, answer_on, data, eventually, linear, ok, refused, tensor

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


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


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


@contextmanager
def crashing(running, state_dir):
    """A server whose directory is afterwards as it was at the end of the block, with nothing saved by the stop."""
    with running() as client:
        yield client
        shutil.copytree(state_dir, state_dir.with_name("at the crash"))
    shutil.rmtree(state_dir)
    state_dir.with_name("at the crash").rename(state_dir)


def test_a_session_that_was_only_read_survives_a_crash(running, saved, state_dir):
    with crashing(running, state_dir) as client:
        session = Session(client, saved[0])
        assert np.array_equal(session.get("x"), TWO_MIB)
        assert data(session.execute(sequence=1, inputs=[tensor("y", [2])], fetch=["y"], free=["y"])) == [[2]]
        refused(session.execute(fetch=["missing"]), 404, "tensor_not_found")
    with running() as client:
        assert np.array_equal(Session(client, saved[0]).get("x"), TWO_MIB)


@pytest.mark.parametrize(
    "change",
    [
        lambda session: session.execute(**ADD_ONE),
        lambda session: session.execute(wait=False, **ADD_ONE),
        lambda session: session.send("y", bytes(4), RAW, dims=1),
        lambda session: session("DELETE", "/tensors/x"),
        lambda session: session("PUT", "/streams/side"),
        lambda session: session("POST", "/primitives", json=SQUARE),
        lambda session: session("GET") and session("DELETE"),
    ],
)
def test_a_crash_rolls_back_no_change_that_was_answered(running, saved, state_dir, change):
    with crashing(running, state_dir) as client:
        ok(change(Session(client, saved[0])))
    with running() as client:
        refused(Session(client, saved[0])("GET"), 404, "session_not_found", "crash")


def test_a_stale_copy_that_cannot_be_deleted_is_emptied(running, saved, monkeypatch):
    id, file = saved
    with running() as client, monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", failing(errno.EACCES))
        ok(Session(client, id).execute(**ADD_ONE))
        assert file.read_bytes() == b""
    with running() as client:
        assert np.array_equal(Session(client, id).get("x"), TWO_MIB + 1)


def test_two_servers_on_one_directory_never_both_have_a_session(running, saved):
    with running() as second:
        with running() as first:
            ok(Session(first, saved[0])("GET"))
            for method in ("GET", "DELETE"):
                refused(Session(second, saved[0])(method), 503, "unavailable", "another server")
            ok(Session(first, saved[0]).execute(**ADD_ONE))
        assert np.array_equal(Session(second, saved[0]).get("x"), TWO_MIB + 1)


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("pathlib.Path.open", failing(errno.EMFILE)),
        ("zipfile._EndRecData", failing(errno.EIO)),  # zipfile reports this as "not a zip file"
        ("zipfile.ZipExtFile.read", failing(errno.ESTALE)),
        ("tensorwire_service.sessions.state.restore", lambda *_: 1 / 0),
    ],
)
def test_a_passing_read_error_is_no_damage(running, saved, monkeypatch, target, fault):
    id, file = saved
    with running() as client:
        session = Session(client, id)
        with monkeypatch.context() as patch:
            patch.setattr(target, fault)
            answer = session("GET")
        assert refused(answer, 503, "unavailable", "for now") and answer.headers["Retry-After"] and file.exists()
        assert np.array_equal(session.get("x"), TWO_MIB)


def test_the_half_file_of_a_crash_during_saving_is_ignored_and_later_deleted(running, saved, state_dir):
    half = state_dir / "half.unfinished"
    half.write_bytes(saved[1].read_bytes()[: 2**20])
    os.utime(half, (0, 0))
    with running() as client:
        assert [each["id"] for each in ok(client.get("/v1/sessions"))["sessions"]] == [saved[0]]
        eventually(lambda: not half.exists())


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


@pytest.mark.parametrize(
    ("target", "fault", "words"),
    [
        ("tensorwire_engine.runtime.snapshot.Snapshot.pieces", failing(errno.ENOSPC), "No space left"),
        ("shutil.disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**30), "nearly full"),
    ],
)
def test_a_session_that_cannot_be_parked_stays_open_until_it_can(running, monkeypatch, caplog, target, fault, words):
    monkeypatch.setattr("tensorwire_service.sessions.parking._FIRST_RETRY_SECONDS", 0.01)
    with running() as client:
        with monkeypatch.context() as patch:
            patch.setattr(target, fault)
            session = client.session(ttl_seconds=0.05)
            session.put("x", [1])
            eventually(lambda: words in caplog.text)
            assert data(session.execute(fetch=["x"], **ADD_ONE)) == [[2]]
        eventually(lambda: not client.used_bytes())
        assert session.get("x") == [2]


def test_a_session_that_can_never_be_parked_ends_after_park_seconds(running):
    with running(max_parked_bytes=1, park_seconds=0.1) as client:
        session = client.session(ttl_seconds=0.05)
        session.put("x", [1])
        eventually(lambda: not client.used_bytes())
        refused(session("GET"), 404, "session_not_found", "park_seconds", "max_parked_bytes")


def test_a_stop_tries_a_failed_write_again(running, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise OSError(errno.EIO, "Input/output error")

    with running() as client:
        session = client.session()
        session.put("x", [1])
        monkeypatch.setattr(os, "fsync", fail_once)
    with running() as client:
        assert Session(client, session.id).get("x") == [1]


def test_an_unchanged_session_survives_a_stop_on_a_full_disk(running, saved, monkeypatch):
    with running() as client:
        ok(Session(client, saved[0])("GET"))
        monkeypatch.setattr("tensorwire_engine.runtime.snapshot.Snapshot.pieces", failing(errno.ENOSPC))
    monkeypatch.undo()
    with running() as client:
        assert np.array_equal(Session(client, saved[0]).get("x"), TWO_MIB)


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


def test_a_session_past_its_tokens_quota_stays_open(running, saved, state_dir, caplog):
    with running(max_parked_bytes="3MiB") as client:
        session = client.session(ttl_seconds=0.2)
        ok(session.send("x", TWO_MIB.tobytes(), RAW, dims=len(TWO_MIB)))
        eventually(lambda: "max_parked_bytes" in caplog.text)
        assert np.array_equal(session.get("x"), TWO_MIB) and list(state_dir.iterdir()) == [saved[1]]
        assert Session(client, saved[0]).names() == {"x"}


def test_a_directory_that_cannot_be_written_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="cannot write to the state_dir"):
        EmbeddedServer(Settings(state_dir=tmp_path / "file" / "state"))
