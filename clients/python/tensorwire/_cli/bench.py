"""`tensorwire bench`: measures a server's latency, bandwidth and matmul speed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

from tensorwire_engine.core.errors import TensorwireError

from .. import ops
from .._session.connect import connect
from .._session.session import Session
from .options import Engine, Token, Url, console, server_at

Quick = Annotated[bool, typer.Option("--quick", help="Use only the smallest sizes.")]

_SIDES = (256, 512, 1024, 2048, 4096)
_LONG_ENOUGH_SECONDS = 0.02
_REPEATS = 5


def bench(url: Url = None, token: Token = None, engine: Engine = "auto", quick: Quick = False) -> None:
    """Measure a server: a round trip, transfers, memory bandwidth and matrix products. Every result is checked."""
    with server_at(url, token) as server, connect(server.url, token=server.token, engine=engine) as session:
        console.print(f"{session.engine} at {server.url}", soft_wrap=True)
        for name, figure in _figures(session, _SIDES[: 1 if quick else None]):
            console.print(f"{name:<28}{figure:>16}")


def _figures(session: Session, sides: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    one = session.upload([1.0])
    yield "one op and its fetch", f"{_wall_seconds(lambda: ops.relu(one).numpy()) * 1e3:,.2f} ms"

    # Small integers are exact in every dtype, and so are the sums of their products.
    values = np.random.default_rng(0).integers(-3, 4, (sides[-1], sides[-1])).astype(np.float32)
    resident, size = session.upload(values), f"{values.nbytes / 2**20:g} MiB"

    def upload() -> None:
        kept = session.upload(values)
        session.wait()
        del kept

    yield f"upload, {size}", f"{values.nbytes / _wall_seconds(upload) / 1e9:,.2f} GB/s"
    yield f"download, {size}", f"{values.nbytes / _wall_seconds(resident.numpy) / 1e9:,.2f} GB/s"
    seconds = _device_seconds(session, partial(ops.relu, resident), np.maximum(values[-1], 0))
    yield f"ReLU, {size}", f"{2 * values.nbytes / seconds / 1e9:,.1f} GB/s"

    for dtype in ("f32", "bf16"):
        for side in sides:
            square = values[:side, :side]
            factor = session.upload(square, dtype=dtype)
            seconds = _device_seconds(session, partial(ops.matmul, factor, factor), square[-1] @ square)
            if seconds > _LONG_ENOUGH_SECONDS:
                break
        yield f"matmul {side}^3, {dtype}", f"{2 * side**3 / seconds / 1e12:,.3f} TFLOP/s"


def _wall_seconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS + 1):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _device_seconds(session: Session, step: Callable[[], Any], last_row: np.ndarray[Any, Any]) -> float:
    got = step()[-1].numpy()
    if not np.array_equal(got, last_row.astype(got.dtype)):
        raise TensorwireError(f"{session.engine} gave a wrong result. Do not use it; run `tensorwire doctor`")
    with session.profile() as profile:
        for _ in range(_REPEATS):
            step()
    return float(statistics.median(timing["device_seconds"] for timing in profile.timings))
