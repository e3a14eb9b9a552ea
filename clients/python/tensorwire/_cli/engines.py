"""`tensorwire engines`: lists a server's devices."""

from __future__ import annotations

from typing import Any

from rich.table import Table

from tensorwire_engine.core.errors import EngineNotFound

from .._session.connect import Server, connect
from .._transport.address import Address
from .._transport.drivers import SyncDriver
from .._transport.effects import Result, Steps, disconnect
from .._transport.retry import Endpoint
from .options import Token, Url, console, server_at


def engines(url: Url = None, token: Token = None) -> None:
    """List the devices that a server can use."""
    table = Table("engine", "type", "device", "memory", box=None, pad_edge=False)
    with server_at(url, token) as server:
        for engine in engines_of(server):
            table.add_row(
                engine["id"], engine["device_type"], engine["name"], f"{engine['memory_bytes'] / 2**30:.1f} GiB"
            )
        console.print(table)
        advise_on_drivers(server)


def advise_on_drivers(server: Server) -> None:
    """If the server has no OpenCL device, prints its advice on installing a driver."""
    if all(engine["kind"] != "opencl" for engine in engines_of(server)):
        try:
            connect(server.url, token=server.token, engine="opencl").close()
        except EngineNotFound as error:
            console.print(f"\nNo OpenCL device: {error.detail}", soft_wrap=True)


def engines_of(server: Server) -> list[dict[str, Any]]:
    return list(run_on(server, Endpoint(retry_seconds=5).ask("GET", "/v1/engines"))["engines"])


def run_on(server: Server, steps: Steps[Result]) -> Result:
    driver = SyncDriver(Address(server.url, server.token))
    try:
        return driver.run(steps)
    finally:
        driver.run(disconnect())
