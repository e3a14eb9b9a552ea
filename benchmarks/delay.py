"""A TCP proxy that makes a server on loopback seem far away. It adds a round trip, and limits no bandwidth.

python -m benchmarks.delay http://127.0.0.1:8470 0.02
"""

from __future__ import annotations

import asyncio
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_CHUNK_BYTES = 2**22


@contextmanager
def delayed(url: str, round_trip_seconds: float) -> Iterator[str]:
    """Runs the proxy in a process of its own, and gives its URL."""
    command = [sys.executable, "-m", __name__, url, str(round_trip_seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


async def _forward(source: asyncio.StreamReader, target: asyncio.StreamWriter, seconds: float) -> None:
    chunks: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def receive() -> None:
        with suppress(ConnectionError):
            while chunk := await source.read(_CHUNK_BYTES):
                chunks.put_nowait((time.monotonic() + seconds, chunk))
        chunks.put_nowait((0, b""))

    async def send() -> None:
        with suppress(ConnectionError):
            while (entry := await chunks.get())[1]:
                await asyncio.sleep(entry[0] - time.monotonic())
                target.write(entry[1])
                await target.drain()
        target.close()

    await asyncio.gather(receive(), send())


async def _serve(url: str, round_trip_seconds: float) -> None:
    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        await asyncio.sleep(round_trip_seconds)  # TCP's handshake
        address, one_way = urlsplit(url), round_trip_seconds / 2
        from_server, to_server = await asyncio.open_connection(address.hostname, address.port, limit=_CHUNK_BYTES)
        await asyncio.gather(_forward(from_client, to_server, one_way), _forward(from_server, to_client, one_way))

    proxy = await asyncio.start_server(relay, "127.0.0.1", 0, limit=_CHUNK_BYTES)
    print(f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", flush=True)
    await proxy.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], float(sys.argv[2])))
