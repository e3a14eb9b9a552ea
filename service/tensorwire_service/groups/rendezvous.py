"""Finds the other members of a group, on this server and on its peers. No address comes from a client."""

from __future__ import annotations

import base64
import time
from collections.abc import Callable, Iterable

from tensorwire_engine.core.errors import GroupFailed

from .peers import Answer
from .schemas import Card, GroupOptions

_LEAST_JOIN_SECONDS = 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_FAULTS_SHOWN = 4

Ask = Callable[[], Iterable[Answer]]
"""Gives this server's own answer, followed by those of its peers."""


class Rendezvous:
    """One member's `Directory` for Gloo. The group's thread uses it, and any thread may read `card`."""

    def __init__(self, options: GroupOptions, ask: Ask) -> None:
        self.card = Card(rank=options.rank, size=options.size, published={})
        self.is_complete = False
        """Whether the client has said that every member has joined, so that waiting for a missing one is no use."""
        self._ask = ask
        self._check_wanted: Callable[[], None]
        self._seconds = max(options.timeout_seconds, _LEAST_JOIN_SECONDS)
        self._deadline = time.monotonic() + self._seconds
        self._found: dict[int, Card] = {}

    def gather(self, check_wanted: Callable[[], None]) -> None:
        """Blocks until every rank has been seen. `check_wanted` raises if the session has left meanwhile."""
        self._check_wanted = check_wanted
        self._ask_until(lambda: len(self._found) == self.card.size)

    def publish(self, key: str, value: bytes) -> None:
        published = self.card.published | {key: base64.b64encode(value).decode()}
        self.card = self.card.model_copy(update={"published": published})

    def look_up(self, key: str) -> bytes:
        def values() -> list[str]:
            return [card.published[key] for card in (self.card, *self._found.values()) if key in card.published]

        self._ask_until(lambda: bool(values()))
        return base64.b64decode(values()[0])

    def _ask_until(self, is_done: Callable[[], bool]) -> None:
        pause = 0.0
        while not is_done():
            time.sleep(pause)
            pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._check_wanted()
            is_late = time.monotonic() > self._deadline
            is_last_try, missing, faults = self.is_complete or is_late, set(range(self.card.size)), set()
            for cards, fault in self._ask():
                for card in cards:
                    self._note(card)
                    missing.discard(card.rank)
                if is_done():
                    return
                if not missing:  # some have yet to publish, and no other peer can help
                    break
                faults |= {fault} if fault else set()
            if missing and is_last_try:
                ranks = ", ".join(map(str, sorted(missing)))
                cause = f"no session of this token has rank {ranks} in the group, here or on a peer"
                raise GroupFailed("; ".join([cause, *sorted(faults)[:_FAULTS_SHOWN]]))
            if is_late:
                raise GroupFailed(f"some members did not start to connect within {self._seconds:g} s")

    def _note(self, card: Card) -> None:
        """It may be an older card of a known member, since a server can be among its own peers."""
        if card.size != self.card.size:
            raise GroupFailed(f"rank {card.rank} has joined with size {card.size}, not {self.card.size}")
        known = self._found.get(card.rank)
        if known and known.published and card.published and known.published != card.published:
            raise GroupFailed(f"two sessions have joined as rank {card.rank}")
        if card.published or not known:
            self._found[card.rank] = card
