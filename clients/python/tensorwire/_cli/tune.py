"""`tensorwire tune`: measures the GPU's tile timings for matrix products."""

from __future__ import annotations

from typing import Annotated

import typer

from .options import console

Device = Annotated[str, typer.Option("--engine", help="gpu, opencl or opencl:N.")]


def tune(engine: Device = "gpu") -> None:
    """Time the tiles of matrix products on an idle GPU of this machine, for the servers that start afterwards."""
    from tensorwire_engine.engines import Engines  # imported late, so that other commands start faster

    for line in Engines().tune(engine):
        console.print(line, soft_wrap=True)
