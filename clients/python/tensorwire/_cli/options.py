"""Options and helpers shared by the commands that talk to a server."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console

from .._session.connect import Server, find_server

Url = Annotated[str | None, typer.Option("--url", help="A running server. Default: one inside this process.")]
Token = Annotated[str | None, typer.Option("--token", help="That server's token. Default: TENSORWIRE_TOKEN.")]
Engine = Annotated[str, typer.Option("--engine", help="cpu, numpy, gpu, opencl[:N], or auto: a GPU if there is one.")]

# Markup and emoji are off, so that brackets and colons in file and device names print as they are.
console = Console(markup=False, emoji=False, highlight=False)


@contextmanager
def server_at(url: str | None, token: str | None) -> Iterator[Server]:
    server = find_server(url, token)
    try:
        yield server
    finally:
        server.stop()
