"""Finds the `inout` arguments whose new value can overwrite the old one, so that they need no second block.

Two things must hold. No launch may read an element after it has been overwritten. And a run that fails must change
nothing, so every check on the device must come before the first launch that overwrites anything.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .device import Launch, Moves
from .expression import Expr, nodes
from .sort_scan import Append
from .sweep import Sweep

_ARITHMETIC = frozenset({"add", "sub", "mul", "max"})
"""These always compute a new value. A cast, by contrast, may just refer to its operand's memory."""


class Aliases(NamedTuple):
    """For some launches: the pairs of a source and a destination buffer that may be the same memory."""

    launches: range
    pairs: frozenset[tuple[str, str]]
    buffers: frozenset[str]
    """All that these launches use."""

    @classmethod
    def of(cls, sweeps: Sequence[Sweep], launches: range) -> Aliases:
        """The sweeps have no reductions, and the launches run them in any order."""
        users = Counter(buffer for sweep in sweeps for buffer in {view.buffer for view in sweep.views} if buffer)
        pairs = (pair for sweep in sweeps for pair in _aliases_within(sweep) if users[pair[0]] == users[pair[1]] == 1)
        return cls(launches, frozenset(pairs), frozenset(users))

    @classmethod
    def of_append(cls, job: Append, launches: range) -> Aliases:
        users, pair = Counter(view.buffer for view in job), (job.before.buffer, job.after.buffer)
        is_alike = job.before.offset == job.after.offset and users[pair[0]] == users[pair[1]] == 1
        return cls(launches, frozenset([pair] * is_alike), frozenset(users))

    def relocated(self, moves: Moves, first: int) -> Aliases:
        """A pair is lost if its buffers move by different offsets, or if another buffer moves into one of them."""
        users = Counter(moves[buffer].buffer for buffer in self.buffers)
        pairs = (
            (source.buffer, target.buffer)
            for source, target in ((moves[source], moves[target]) for source, target in self.pairs)
            if source.offset == target.offset and users[source.buffer] == users[target.buffer] == 1
        )
        return Aliases(
            range(first + self.launches.start, first + self.launches.stop), frozenset(pairs), frozenset(users)
        )


class InPlace(NamedTuple):
    arguments: frozenset[str]
    commit: int
    """The first launch that overwrites one of them, or the number of launches. Every check has run before it."""


def find_in_place(
    launches: Sequence[Launch], aliases: Iterable[Aliases], updates: Mapping[str, str], status: str
) -> InPlace:
    """`updates` has the buffer of each `inout` argument's old value. Checks write their results to `status`."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for index, launch in enumerate(launches):
        last.update(dict.fromkeys(launch.buffers, index))
    for index, launch in reversed(list(enumerate(launches))):
        first.update(dict.fromkeys(launch.buffers, index))
    allowed = {pair: own.launches for own in aliases for pair in own.pairs}
    found = {}
    for new, old in updates.items():
        written, read = first.get(new, -1), last.get(old, -1)
        together = allowed.get((old, new), ())
        if written > last.get(status, -1) and (read < written or (written in together and read in together)):
            found[new] = written
    return InPlace(frozenset(found), min(found.values(), default=len(launches)))


def _aliases_within(sweep: Sweep) -> Iterable[tuple[str, str]]:
    """A store may overwrite a source that it indexes alike, if all that reads the source is part of its formula.

    The old element is then no longer needed when the new one is known, in whatever order a back end stores results.
    """
    views = Counter(view.buffer for view in sweep.views)
    stored = {value for _, value in sweep.stores}
    readers: dict[str, list[Expr]] = defaultdict(list)
    for node in sweep.nodes:
        for arg in node.args:
            if arg.op == "load":
                readers[arg.data.buffer].append(node)
    copied = {node.data.buffer for node in stored if node.op == "load"}
    for target, value in sweep.stores:
        formula = set(nodes([value]))
        for source in {node.data for node in formula if node.op == "load"}:
            is_alike = source._replace(buffer=target.buffer) == target and target.dims == sweep.dims
            is_only_view = views[source.buffer] == views[target.buffer] == 1 and source.buffer not in copied
            is_used_up = all(node in formula and node.op in _ARITHMETIC for node in readers[source.buffer])
            if is_alike and is_only_view and is_used_up:
                yield source.buffer, target.buffer
