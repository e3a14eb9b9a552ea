"""Retries calls, with exponential backoff, while the server is busy or out of reach."""

from __future__ import annotations

import json
import random
import time
from typing import Any

from tensorwire_engine.core.errors import Busy, Unavailable

from .effects import Call, Finish, Flight, Overdue, Pause, Steps, Unreachable
from .reply import Reply

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 2.0


class Endpoint:
    """Every call must be safe to repeat. `Busy` and `Unavailable` are raised once `retry_seconds` have passed."""

    def __init__(self, retry_seconds: float) -> None:
        self.retry_seconds = retry_seconds
        self.answered_at: float | None = None

    def ask(self, method: str, path: str, fields: object = None) -> Steps[Any]:
        """Sends `fields` as JSON, and returns the response's JSON."""
        headers, body = ({}, "") if fields is None else ({"Content-Type": "application/json"}, json.dumps(fields))
        return (yield from self.exchange(Call(method, path, headers, body.encode()))).fields

    def exchange(self, call: Call, *, is_replayed: bool = False, flight: Flight | None = None) -> Steps[Reply]:
        """`is_replayed` says that the server answers a repeat with the first call's result.

        Such a call is repeated after a silence for as long as its work takes, without using up `retry_seconds`.
        `flight` is the call's first attempt, if that has been sent already.
        """
        deadline, pause, asked_pause = None, _FIRST_PAUSE, 0.0
        while True:
            attempt: Call | Finish = Finish(flight) if flight else call
            flight = None
            try:
                reply: Reply = yield attempt
                reply.finish()
                asked_pause = _retry_after(reply)
                if error := reply.error():
                    raise error
                self.answered_at = time.monotonic()
                return reply
            except (Busy, Unavailable) as error:
                if isinstance(error, Overdue) and is_replayed:
                    deadline = None
                    continue
                deadline = deadline or time.monotonic() + self.retry_seconds
                seconds = max(asked_pause, pause * random.uniform(0.5, 1))
                is_wrong_address = isinstance(error, Unreachable) and self.answered_at is None
                if is_wrong_address or time.monotonic() + seconds > deadline:
                    raise
            wake_time = time.monotonic() + seconds
            yield Pause(seconds)
            deadline += max(time.monotonic() - wake_time, 0)  # time spent suspended, as by Ctrl-Z, does not count
            pause, asked_pause = min(2 * pause, _LONGEST_PAUSE), 0.0


def _retry_after(reply: Reply) -> float:
    seconds = reply.headers.get("retry-after", "")
    return float(seconds) if seconds.isdecimal() else 0.0
