"""Times the CPU engine beside oneDNN, in one run, after checking its results against oneDNN's.

ONEDNN_LIBRARY=.../libdnnl.so python -m benchmarks.cpu
python -m benchmarks.cpu decoding threads size    # these tables need no oneDNN
"""

from __future__ import annotations

import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorwire_engine.core.cached import cached_property
from tensorwire_engine.engines import Engines
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.engine import Engine

from . import onednn
from .cpu_cases import (
    BLOCKED,
    LAYOUTS,
    Case,
    convolutions,
    decoding,
    depthwise_convolutions,
    matmuls,
    memory_bound,
    narrow_matmuls,
)
from .cpu_runs import Clock, check, figures, heading, ours, race, row, theirs, timing_options


class Result(NamedTuple):
    own: float
    peer: float
    is_fair: bool
    """Whether oneDNN has tuned code for it on this processor."""

    def __str__(self) -> str:
        return figures(self.own, self.peer) + " †" * (not self.is_fair)


@dataclass
class Tables:
    thread_count: int
    repeats: int
    only: str
    clock: Clock

    @cached_property
    def _engine(self) -> Engine:
        return Engines(cpu_threads=self.thread_count).get("cpu")

    def _chosen(self, cases: Iterable[Case]) -> Iterator[Case]:
        return (case for case in cases if re.search(self.only, case.name))

    def _race(self, cases: list[Case], peer_cases: list[Case]) -> list[Result]:
        """Our time for each layout of the same work, and oneDNN's in the fastest of its layouts."""
        peers = [run for case in peer_cases if (run := theirs(case))]
        peers = [run for run in peers if run.is_tuned] or peers[-1:]
        expected, runs = peers[0].results(), [ours(self._engine, case) for case in cases]
        for case, run in zip(cases, runs, strict=True):
            check(case, run, expected)
        times = race([run.again for run in (*runs, *peers)], self.repeats, self.clock)
        return [Result(own, min(times[len(runs) :]), peers[0].is_tuned) for own in times[: len(runs)]]

    def _memory_bound(self, dtype: str) -> None:
        """oneDNN has no bf16 on some processors, and then runs in f32."""
        peer_dtype = dtype if theirs(next(memory_bound(dtype, "nhwc", batch=1))) else "f32"
        title = f"Our ms in {dtype} / oneDNN {onednn.version()}'s in {peer_dtype}, speed"
        heading(title, *(f"`{layout}`" for layout in LAYOUTS))
        peer_cases, speeds = [case for layout in (BLOCKED, *LAYOUTS) for case in memory_bound(peer_dtype, layout)], []
        for cases in zip(*(self._chosen(memory_bound(dtype, layout)) for layout in LAYOUTS), strict=True):
            peers = [case for case in peer_cases if case.name == cases[0].name]
            if cases[0].steps[0]["kind"] == "reorder":  # here the layout is the work
                results = [self._race([case], [peer])[0] for case, peer in zip(cases, peers, strict=True)]
            else:
                results = self._race(list(cases), peers)
            speeds += [result.peer / result.own for result in results if result.is_fair]
            row(cases[0].name, *results)
        if speeds:
            mean = f"Geometric mean {statistics.geometric_mean(speeds):.2f}×, lowest {min(speeds):.2f}×"
            print(f"\n{mean}, without any row marked †, where oneDNN has only its reference code.")

    def f32(self) -> None:
        self._memory_bound("f32")

    def bf16(self) -> None:
        self._memory_bound("bf16")

    def _products(self, cases: Iterable[Case], has_rows: bool) -> tuple[float, float]:
        own_total = peer_total = 0.0
        for case in self._chosen(cases):
            ((own, peer, _),) = self._race([case], [case])
            own_total, peer_total = own_total + own * case.count, peer_total + peer * case.count
            if has_rows:
                row(case.name, figures(own, peer))
        return own_total, peer_total

    def matmul(self) -> None:
        heading("Matmul with bias and GELU", "Our ms / oneDNN's, speed")
        self._products(matmuls(), has_rows=True)

    def narrow(self) -> None:
        """It leaves out the dtypes for which oneDNN has no matmul on this processor."""
        heading("Matmul of narrow dtypes", "Our ms / oneDNN's, speed")
        self._products(filter(theirs, self._chosen(narrow_matmuls())), has_rows=True)

    def _convolutions(self, title: str, cases: Callable[[str], Iterable[Case]]) -> None:
        heading(title, "Our ms / oneDNN's, speed")
        totals = []
        for prop in ("forward", "backward_data", "backward_weights"):
            totals.append(self._products(cases(prop), has_rows=bool(self.only)))
            if totals[-1][0]:
                row(prop, figures(*totals[-1]))
        row("all", figures(*map(sum, zip(*totals, strict=True))))

    def convolution(self) -> None:
        self._convolutions("ResNet-50's convolutions at batch 8", convolutions)

    def depthwise(self) -> None:
        self._convolutions("MobileNetV2's depthwise convolutions at batch 8", depthwise_convolutions)

    def decoding(self) -> None:
        """Beside the rate at which NumPy reads memory, on one thread."""
        heading("Decoding", "Our ms", "GB/s", "NumPy's GB/s")
        memory = np.ones(2**26, np.float32)
        for case in self._chosen(decoding()):
            size = max(argument.desc.size_bytes for argument in resolve_json(case.steps[0]).arguments.values())
            own, peer = race([ours(self._engine, case).again, memory.max], self.repeats, self.clock)
            row(case.name, f"{own * 1e3:.2f}", f"{size / own / 1e9:.0f}", f"{memory.nbytes / peer / 1e9:.0f}")

    def threads(self) -> None:
        """The results must be those of one thread, to the bit."""
        counts = sorted({2**power for power in range(self.thread_count.bit_length())} | {self.thread_count})
        engines = [Engines(cpu_threads=count).get("cpu") for count in counts]
        heading("Threads: ms, gain", *map(str, counts))
        cases = [*matmuls(), *convolutions("forward"), *memory_bound("f32", "nhwc")]
        wanted = self.only or "768 × 3072|3×3/1, (64|256)|(GELU|batch norm . ReLU), forward"
        for case in (case for case in cases if re.search(wanted, case.name)):
            runs = [ours(engine, case) for engine in engines]
            if len({b"".join(values.tobytes() for values in run.results().values()) for run in runs}) > 1:
                raise SystemExit(f"{case.name}: the result depends on the number of threads")
            times = race([run.again for run in runs], self.repeats, self.clock)
            row(case.name, *(f"{own * 1e3:.2f}, {times[0] / own:.1f}×" for own in times))

    def size(self) -> None:
        heading("f32 `nhwc`", "51 MB, ms", "514 MB, ms", "Ratio")
        for cases in zip(*(memory_bound("f32", "nhwc", batch) for batch in (64, 640)), strict=True):
            if re.search(self.only or "(batch norm . ReLU|GELU), forward", cases[0].name):
                small, large = race([ours(self._engine, case).again for case in cases], self.repeats, self.clock)
                row(cases[0].name, f"{small * 1e3:.1f}", f"{large * 1e3:.1f}", f"{large / small:.1f}")


_TABLES = [name for name, member in vars(Tables).items() if callable(member) and not name.startswith("_")]


def main() -> None:
    parser = timing_options(__doc__, repeats=9)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"{', '.join(_TABLES)}; by default, all")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the rows' names")
    options = parser.parse_args()
    options.threads, clock = (1, time.thread_time) if options.cpu_time else (options.threads, time.perf_counter)
    if unknown := set(options.tables) - set(_TABLES):
        parser.error(f"there is no table {unknown.pop()}")
    os.environ["OMP_NUM_THREADS"] = str(options.threads)  # oneDNN reads it as it loads
    tables = Tables(options.threads, options.repeats, options.only, clock)
    print(f"Threads: {options.threads}. Each time is the best of {options.repeats}.")
    for name in options.tables or _TABLES:
        getattr(tables, name)()


if __name__ == "__main__":
    main()
