"""`tensorwire serve` with no `state_dir`: where it saves sessions, and the signals that must not lose them."""

import os
import signal
import subprocess
import sys
import time

import pytest

import tensorwire as tw
from tensorwire_service.sessions.default_state import DefaultStateDirectory
from tensorwire_service.sessions.leases import Lease, Leases
from tensorwire_service.sessions.state import Summary
from tensorwire_service.settings import Settings

from ..helpers import Client, Session, eventually, ok, served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="moves the state directory by XDG_STATE_HOME")


class EmptySnapshot:
    fields = None

    def pieces(self):
        return []


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


def directory(port, **settings):
    return DefaultStateDirectory(Settings(**{"port": port} | settings), "127.0.0.1", port)


def save(directory, id):
    directory.save(Summary(id, "", "cpu", 1, 0, [], 0, time.time()), EmptySnapshot())


@pytest.mark.slow
def test_a_hangup_with_no_terminal_left_loses_nothing(home):
    with served("--port", 0, "--access-log", "true", stderr=subprocess.PIPE) as first, Client(first.url) as client:
        first.stdout.close()
        first.stderr.close()
        session = client.session()
        session.put("x", [7])
        first.send_signal(signal.SIGHUP)
        assert first.wait(60) == 0
    assert not any(path.stat().st_mode & 0o077 for path in (home, *home.rglob("*")))
    with served("--port", client.base_url.port) as second, Client(second.url) as client:
        assert [each["id"] for each in ok(client.get("/v1/sessions"))["sessions"]] == [session.id]
        assert Session(client, session.id).get("x") == [7]


@pytest.mark.slow
def test_without_a_writable_home_the_server_runs_and_its_stop_reports_the_loss(home):
    home.touch()
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    with served("--port", 0, prelude=nohup, stderr=subprocess.PIPE) as process, Client(process.url) as client:
        assert "cannot write to the state_dir" in process.stderr.readline()
        session = client.session(ttl_seconds=0.05)
        session.put("x", [7])
        process.send_signal(signal.SIGHUP)
        assert "stays open" in process.stderr.readline()
        assert session.get("x") == [7]
        process.terminate()
        assert process.wait(60) == 1 and "1 of the sessions could not be saved" in process.stderr.read()


@pytest.mark.slow
def test_time_that_the_server_spends_suspended_ends_no_lease(home):
    with served("--port", 0, "--no-state-dir") as process, Client(process.url) as client:
        session, short = client.session(ttl_seconds=1.4), client.session(ttl_seconds=0.01)
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        process.send_signal(signal.SIGCONT)
        eventually(lambda: short.id not in client.get("/v1/sessions").text)
        ok(session("GET"))
        process.terminate()
        assert process.wait(60) == 0 and not home.exists()


def test_an_embedded_session_has_no_lease(monkeypatch):
    monkeypatch.setattr(Lease, "seconds_left", lambda _: -1)
    ticks, tick = [], Leases.tick
    monkeypatch.setattr(Leases, "tick", lambda leases: ticks.append((tick(leases), leases)))
    with tw.connect(engine="cpu") as session:
        tensor = session.upload([7.0])
        session.wait()
        eventually(lambda: sum(session.id in leases for _, leases in ticks) > 1)
        assert tensor.numpy() == 7


def test_servers_on_other_ports_or_hosts_do_not_see_each_others_sessions(monkeypatch):
    with (first := directory(1)).in_use():
        save(first, "a")
    assert directory(2).survey() == [] and directory(2).find("a") is None
    with (first := directory(1)).in_use():
        monkeypatch.setattr("socket.gethostname", lambda: "another-node")
        assert directory(1).find("a") is None
        assert [summary.id for summary in first.survey()] == ["a"]


@pytest.mark.parametrize("port", [0, 1])
def test_a_restart_on_a_free_port_or_a_renamed_host_finds_a_session_by_its_id(monkeypatch, port):
    with (first := directory(1)).in_use():
        save(first, "a")
    monkeypatch.setattr("socket.gethostname", lambda: "renamed")
    with (second := DefaultStateDirectory(Settings(port=port), "0.0.0.0", port or 2)).in_use():
        assert second.find("a").id == "a" and first.find("a") is None


def test_a_stopped_servers_sessions_are_deleted_after_its_own_park_seconds():
    brief, patient, running = directory(1, park_seconds=10), directory(2), directory(3, park_seconds=10)
    for each in (brief, patient, running):
        with each.in_use():
            save(each, "a")
            os.utime(next(each.path.glob("*.session")), (time.time() - 60,) * 2)
    with running.in_use():
        directory(4, park_seconds=1).tidy()
    assert not brief.path.exists() and patient.find("a") and running.find("a")
