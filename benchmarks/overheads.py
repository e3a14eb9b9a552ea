"""What the engine's cache costs: a hit, and a new shape.

python -m benchmarks.overheads --engine gpu
"""

from __future__ import annotations

import argparse
import itertools
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorwire_engine.engines import Engines
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.engine import Engine

GIB = 2**30


def microseconds(step: Callable[[], object], repeats: int) -> str:
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times[1:]) * 1e6:,.0f} µs"


def cache(engine: Engine) -> Iterator[tuple[str, str]]:
    def norm(batch: int, epsilon: float = 1e-3) -> dict[str, object]:
        src = {"dims": [batch, 16, 3, 3], "format": "nhwc"}
        flags = {"use_scale": True, "use_shift": True, "fuse_norm_relu": True}
        return {"kind": "batch_normalization", "prop": "forward_training", "src": src, "epsilon": epsilon, **flags}

    def build(descriptor: dict[str, object]) -> None:
        engine.primitive(resolve_json(descriptor))

    yield "Cache hit, from a descriptor's JSON values", microseconds(lambda: build(norm(2)), 2000)
    spellings = itertools.count(1)  # these all round to one f32
    respelled = microseconds(lambda: build(norm(2, 1e-3 + next(spellings) * 1e-17)), 2000)
    yield "Cache hit, the descriptor spelled as never before", respelled
    assert engine.cache.statistics()["misses"] == 1

    kernel_cache, batches = getattr(engine.device, "kernel_cache", None), itertools.count(3)
    compiled = kernel_cache and kernel_cache.compilations
    yield "Cache miss for a new shape", microseconds(lambda: build(norm(next(batches))), 99)
    if kernel_cache:
        yield "Compilations for those 100 shapes", str(kernel_cache.compilations - compiled)


@contextmanager
def server(*options: str) -> Iterator[tuple[str, int]]:
    command = [sys.executable, "-m", "tensorwire", "serve", "--port", "0", "--no-state-dir", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.findall(r"http://[\d.:]+", process.stdout.readline())[0], process.pid
        finally:
            process.terminate()


def memory_bytes(pid: int, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="auto")
    engine = Engines().get(parser.parse_args().engine)
    print(f"| | {engine.id} |\n|---|--:|")
    for what, figure in cache(engine):
        print(f"| {what} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
