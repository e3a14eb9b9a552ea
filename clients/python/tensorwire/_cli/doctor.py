"""`tensorwire doctor`: checks each engine, and explains why a GPU is missing."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from tensorwire_engine.core.errors import EngineNotFound, TensorwireError

from .._session.connect import Server, connect
from .driver_checks import Finding, diagnose, unwritable_cache
from .engines import engines_of
from .options import Token, Url, console, server_at
from .self_test import FAMILIES, Case, Results, differences, results_of

RequireGpu = Annotated[bool, typer.Option("--require-gpu", help="Fail unless there is a GPU.")]
Only = Annotated[str | None, typer.Option("--engine", help="Check only this engine: cpu, gpu, opencl or opencl:N.")]


def doctor(url: Url = None, token: Token = None, engine: Only = None, require_gpu: RequireGpu = False) -> None:
    """Check each engine's kernels against the reference engine, and say why a GPU is not seen."""
    with server_at(url, token) as server:
        engines, failed = engines_of(server), []
        chosen = {own["id"] for own in engines} - {"numpy"}
        if engine:
            with connect(server.url, token=server.token, engine=engine, retry_seconds=5) as session:
                chosen = {session.engine}
        for own in engines:
            if own["id"] in chosen:
                _say(f"{own['id']}: {own['name']} ({own['device_type']})")
                if not _passes(server, own["id"]):
                    failed.append(own["id"])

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
    if not url:
        from tensorwire_engine.engines import unusable_devices  # imported late, so that other commands start faster

        for reason in unusable_devices():
            _say(f"- {reason}")
    if not url and (cache := unwritable_cache()):
        _explain(cache)

    if failed:
        raise TensorwireError(f"the check failed on {', '.join(failed)}: use another engine or driver")
    if require_gpu and not has_gpu:
        raise EngineNotFound("there is no GPU, and --require-gpu asks for one")


def _passes(server: Server, engine: str) -> bool:
    is_sound = True
    for family, cases in FAMILIES.items():
        console.print(f"  {family}: ", end="")  # first, in case the driver hangs or crashes
        faults = [fault for case in cases for fault in _faults(server, engine, case)]
        _say(f"FAILED: {'; '.join(dict.fromkeys(faults))}" if faults else "ok")
        is_sound &= not faults
    return is_sound


def _faults(server: Server, engine: str, case: Case) -> list[str]:
    def results_on(own: str) -> Results:
        with connect(server.url, token=server.token, engine=own, retry_seconds=5) as session:
            return results_of(case, session)

    try:
        return list(differences(case, results_on(engine), results_on("numpy")))
    except TensorwireError as error:
        return [error.detail]


def _explain(finding: Finding) -> None:
    _say(f"- {finding.cause}\n  {finding.remedy}")


def _say(text: str) -> None:
    console.print(text, soft_wrap=True)
