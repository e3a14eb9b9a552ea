"""Which requests the event loop runs itself, and which wake a thread."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest

from tensorwire_engine.runtime import stream
from tensorwire_engine.runtime.activity import Activity


@pytest.fixture(autouse=True)
def no_earlier_stream(monkeypatch):
    monkeypatch.setattr(Activity, "_last_stream", (0, 0.0))


def stream_on_own_engine():
    return stream.Stream(mock.Mock(activity=Activity()))


def runs_here(own, seconds, is_only_request=True):
    own._engine.activity.queued = 1
    own._jobs.clear()
    job = SimpleNamespace(expected_seconds=seconds, size_bytes=0, answers_early=False)
    return own.enqueue(job, may_run_here=True, is_only_request=is_only_request)


def test_a_training_step_runs_here_only_after_its_stream_has_had_the_server_to_itself(monkeypatch):
    own = stream_on_own_engine()
    monkeypatch.setattr(stream, "_ALONE_SECONDS", math.inf)
    assert [runs_here(own, seconds) for seconds in (0.001, 0.001, 0.015)] == [False, True, False]
    monkeypatch.setattr(stream, "_ALONE_SECONDS", 0)
    assert [runs_here(own, seconds) for seconds in (0.015, 0.1, math.inf)] == [True, False, False]
    assert not runs_here(own, 0.015, is_only_request=False)


def test_streams_on_two_engines_do_not_take_turns_on_the_event_loop():
    streams = [stream_on_own_engine(), stream_on_own_engine()]
    assert not any(runs_here(own, 0.001) for own in streams * 3)
