"""`tensorwire doctor`: checks each engine, and explains why a GPU is missing."""

from __future__ import annotations

import sys
from typing import Annotated

import numpy as np
import typer

import tensorwire as tw
from tensorwire_engine.core.errors import EngineNotFound, TensorwireError

from .._session.connect import Server, connect
from .driver_checks import Finding, diagnose, unwritable_cache
from .engines import engines_of
from .options import Token, Url, console, server_at

RequireGpu = Annotated[bool, typer.Option("--require-gpu", help="Fail unless there is a GPU.")]

# Thirty times f32's own error in this computation, but less than the error of a 16-bit matmul.
_TOLERANCE = 1e-5


def doctor(url: Url = None, token: Token = None, require_gpu: RequireGpu = False) -> None:
    """Check each engine with a small computation, and say why a GPU is not seen."""
    with server_at(url, token) as server:
        engines, failed = engines_of(server), []
        for engine in engines:
            _say(f"{engine['id']}: {engine['name']} ({engine['device_type']})")  # first, in case the driver hangs
            if fault := _check_engine(server, engine["id"]):
                failed.append(engine["id"])
            _say(f"  FAILED: {fault}" if fault else "  ok: a matmul and a softmax agree with float64")

    has_gpu = any(engine["device_type"] == "gpu" for engine in engines)
    if not has_gpu:
        _say("\nOpenCL shows no GPU.")
        if url:
            _say("To learn why, run `tensorwire doctor` where the server runs.")
        elif sys.platform == "linux":
            for finding in diagnose():
                _explain(finding)
        else:
            _say("Install the GPU's driver from its maker: OpenCL comes with it.")
    if not url and (cache := unwritable_cache()):
        _explain(cache)

    if failed:
        raise TensorwireError(f"the check failed on {', '.join(failed)}")
    if require_gpu and not has_gpu:
        raise EngineNotFound("there is no GPU, and --require-gpu asks for one")


def _check_engine(server: Server, engine: str) -> str | None:
    random = np.random.default_rng(0)
    # No tile size divides these.
    a, b = (random.uniform(-1, 1, dims).astype(np.float32) for dims in ((37, 53), (53, 29)))
    try:
        with connect(server.url, token=server.token, engine=engine, retry_seconds=5) as session:
            x, w = session.upload(a), session.upload(b)
            logits = session.primitive(tw.Matmul(src=x.desc, weights=w.desc))(src=x, weights=w).dst
            answer = session.primitive(tw.Softmax(src=logits.desc, axis=1))(src=logits).dst.numpy()
    except TensorwireError as error:
        return error.detail
    weights = np.exp(a.astype(np.float64) @ b)
    difference = np.abs(answer - weights / weights.sum(axis=1, keepdims=True)).max()
    if difference <= _TOLERANCE:
        return None
    return f"a matmul and a softmax are wrong by {difference:.2g}. Do not use this engine; try another driver."


def _explain(finding: Finding) -> None:
    _say(f"- {finding.cause}\n  {finding.remedy}")


def _say(text: str) -> None:
    console.print(text, soft_wrap=True)
