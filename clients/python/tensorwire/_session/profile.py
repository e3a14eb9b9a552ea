"""Where the device's time goes, as a table and as a trace."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._core.modes import Async, Handle, Mode, Sync
from .._requests.queue import Queue
from .._transport.effects import Steps

Json = dict[str, Any]

_FIGURES = ("share", "total ms", "calls", "mean µs")
_NAMES = ("kind", "prop", "implementation", "shapes", "ops")
_OPS_SHOWN = 3


class Profile(Handle[Mode]):
    """Times all that its session runs inside a `with` block. Print it for a table."""

    def __init__(self, queue: Queue) -> None:
        self.timings: list[Json] = []
        """For each op, its entry in the `profile` of the server's answer, and its `stream`."""
        self._queue = queue

    def table(self, rows: int | None = 30) -> str:
        """A row for each op or step of a program, with its repeats summed; the slowest `rows` of them, or all."""
        groups = defaultdict(list)
        for timing in self.timings:
            for step in timing.get("steps") or [timing]:
                names = (step["kind"], step["prop"], step["implementation"], step["shapes"], _listed(step))
                groups[names].append(step["device_seconds"])
        ranked = sorted(groups.items(), key=lambda group: -sum(group[1]))
        total = sum(map(sum, groups.values()))
        cells = [(*_FIGURES, *_NAMES), *((*_figures(times, total), *names) for names, times in ranked[:rows])]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        layout = "  ".join(f"{{:{'<>'[index < len(_FIGURES)]}{width}}}" for index, width in enumerate(widths))
        unshown = len(ranked) - len(ranked[:rows])
        footer = f"{total * 1e3:,.3f} ms on the device" + (f", with {unshown:,} more rows" if unshown else "")
        return "\n".join([*(layout.format(*row).rstrip() for row in cells), footer])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the Trace Event JSON that Perfetto opens: a track for each stream, and steps under their program."""
        streams = defaultdict(list)
        for timing in self.timings:
            streams[timing["stream"]].append(timing)
        origin = min((timing["start_seconds"] for timing in self.timings), default=0)
        events: list[Json] = []
        for track, (stream, timings) in enumerate(streams.items(), 1):
            place = {"pid": 1, "tid": track}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": stream}, **place})
            events += (event | place for event in _slices(timings, origin, 0, 2**63))
        Path(path).expanduser().write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))

    def __str__(self) -> str:
        return self.table()

    def __enter__(self: Profile[Sync]) -> Profile[Sync]:
        if not self._queue.driver.blocks:
            raise TypeError("an async session's profile needs `async with`")
        self._queue.driver.run(self._start())
        return self

    def __exit__(self: Profile[Sync], kind: type[BaseException] | None, *_: object) -> None:
        self._queue.driver.run(self._stop(finish_work=kind is None))

    async def __aenter__(self: Profile[Async]) -> Profile[Async]:
        if self._queue.driver.blocks:
            raise TypeError("`async with` needs a session from connect_async")
        await self._queue.driver.run(self._start())
        return self

    async def __aexit__(self: Profile[Async], kind: type[BaseException] | None, *_: object) -> None:
        await self._queue.driver.run(self._stop(finish_work=kind is None))

    def _start(self) -> Steps[None]:
        yield from self._queue.wait(list(self._queue.streams.values()))
        self._queue.sender.profiles[self] = self.timings

    def _stop(self, finish_work: bool) -> Steps[None]:
        try:
            if finish_work:
                yield from self._queue.flush(list(self._queue.streams.values()))
        finally:
            del self._queue.sender.profiles[self]


def _listed(step: Json) -> str:
    ops = step.get("ops", [])
    return " ".join(ops[:_OPS_SHOWN]) + " ..." * (len(ops) > _OPS_SHOWN)


def _figures(times: list[float], total: float) -> tuple[str, ...]:
    seconds = sum(times)
    return (
        f"{seconds / (total or 1):.1%}",
        f"{seconds * 1e3:,.3f}",
        f"{len(times):,}",
        f"{seconds / len(times) * 1e6:,.1f}",
    )


def _slices(timings: list[Json], origin: float, earliest: int, latest: int) -> Iterator[Json]:
    """Between these nanoseconds. A viewer drops a slice that overlaps its neighbour, if only by a rounding error."""
    for timing in timings:
        start = min(max(round((timing["start_seconds"] - origin) * 1e9), earliest), latest)
        earliest = min(start + round(timing["device_seconds"] * 1e9), latest)
        details = {name: timing[name] for name in _NAMES[1:] if name in timing}
        yield {"ph": "X", "name": timing["kind"], "ts": start / 1e3, "dur": (earliest - start) / 1e3, "args": details}
        yield from _slices(timing.get("steps", []), origin, start, earliest)
