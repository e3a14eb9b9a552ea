"""`tensorwire status`: shows a running server, or every replica behind the Helm chart's proxy."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import typer
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from tensorwire_engine.core.errors import NotFound, Unavailable

from .._transport.effects import Call, Steps
from .._transport.retry import Endpoint
from .engines import run_on
from .options import Token, server_at

ServerUrl = Annotated[str, typer.Option("--url", help="A running server, or the Helm chart's proxy.")]

# The Helm chart's proxy sets this header to a path prefix. Replica N is reached under PREFIX/N.
_REPLICAS_HEADER = "tensorwire-replicas"
# An unscheduled replica has no address, so the replica numbers can have gaps.
_LONGEST_GAP = 16

# Wider than any line, so that no session's id is cut or folded.
_console = Console(markup=False, emoji=False, highlight=False, width=1000)


class _State(NamedTuple):
    engines: list[dict[str, Any]]
    sessions: list[dict[str, Any]]
    cache: dict[str, int]
    metrics: dict[str, dict[str, float]]
    """Metric values by engine and then by name. An engine that was never used has none."""


def status(url: ServerUrl = "http://127.0.0.1:8470", token: Token = None) -> None:
    """Show a running server's engines, memory, sessions and cache."""
    with server_at(url, token) as server:
        run_on(server, _show_all(Endpoint(retry_seconds=0)))


def _show_all(endpoint: Endpoint) -> Steps[None]:
    reply = yield from endpoint.exchange(Call("GET", "/v1/engines", {}))
    if _REPLICAS_HEADER not in reply.headers:
        _show((yield from _read(endpoint, "")))
        return
    replicas = yield from _read_replicas(endpoint, reply.headers[_REPLICAS_HEADER])
    for number, state in enumerate(replicas):
        if state:
            _console.print(f"\nreplica {number}", style="bold")
            _show(state)
    if down := [str(number) for number, state in enumerate(replicas) if not state]:
        raise Unavailable(f"these replicas do not answer: {', '.join(down)}")


def _read_replicas(endpoint: Endpoint, prefix: str) -> Steps[list[_State | None]]:
    replicas: list[_State | None] = []
    known = 0
    while len(replicas) <= known + _LONGEST_GAP:
        replicas.append(None)
        with suppress(NotFound):  # this replica has no address
            with suppress(Unavailable):
                replicas[-1] = yield from _read(endpoint, f"{prefix}/{len(replicas) - 1}")
            known = len(replicas)
    return replicas[:known]


def _read(endpoint: Endpoint, prefix: str) -> Steps[_State]:
    engines = yield from endpoint.ask("GET", f"{prefix}/v1/engines")
    sessions = yield from endpoint.ask("GET", f"{prefix}/v1/sessions")
    cache = yield from endpoint.ask("GET", f"{prefix}/v1/cache")
    reply = yield Call("GET", f"{prefix}/metrics", {})
    metrics: dict[str, dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(reply.text if reply.status == 200 else ""):
        for sample in family.samples:
            metrics[sample.labels.get("engine", "")][sample.name] = sample.value
    return _State(engines["engines"], sessions["sessions"], cache, metrics)


def _show(state: _State) -> None:
    engines = _table("engine", "device", "sessions", "used", "idle", "limit")
    for engine in state.engines:
        metrics = state.metrics[engine["id"]]
        sessions = metrics.get("tensorwire_sessions")
        memory = (_size(metrics.get(f"tensorwire_memory_{part}_bytes")) for part in ("used", "idle", "limit"))
        engines.add_row(engine["id"], engine["name"], "-" if sessions is None else f"{sessions:.0f}", *memory)
    _console.print(engines)

    if state.sessions:
        sessions_table = _table("session", "engine", "memory", "tensors", "pending")
        for session in sorted(state.sessions, key=lambda session: -session["used_bytes"]):
            counts = (f"{session[name]:,}" for name in ("tensors", "pending"))
            held = "parked" if session.get("parked") else _size(session["used_bytes"])
            sessions_table.add_row(session["id"], session["engine"], held, *counts)
        _console.print("", sessions_table)

    line = "\ncache: {size:,} of {capacity:,} primitives; {hits:,} hits, {misses:,} misses, {evictions:,} evictions"
    _console.print(line.format_map(state.cache))


def _table(*headings: str) -> Table:
    return Table(*headings, box=None, pad_edge=False)


def _size(size: float | None) -> str:
    if size is None:
        return "-"
    unit, name = (2**30, "GiB") if size >= 2**30 else (2**20, "MiB")
    return f"{size / unit:.1f} {name}"
