"""Runs a request's primitives and times them. The host never waits for the device on this account."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from ..compiler.device import Addresses, Buffers, Halt, Queue, Span
from ..compiler.primitive import Primitive
from ..primitives.contract.operation import Operation

_verbose = logging.getLogger("tensorwire.verbose")

_MOST_STEPS = 50_000  # in one request; later programs are timed whole
_ARGUMENTS_SHOWN = 3


class Timing(NamedTuple):
    """Of a primitive, or of a step of a program. Saved sessions store these fields by their positions."""

    kind: str
    implementation: str
    seconds: float
    start: float = 0
    """On the host's `perf_counter`."""
    prop: str = ""
    shapes: str = ""
    ops: Sequence[str] = ()
    """For a step, the program's ops that it stands for."""
    steps: Sequence[Timing] = ()


class Barrier(NamedTuple):
    """Something for the host to do before one of a primitive's launches, or after the last."""

    launch: int
    action: Callable[[], None]


class Stopwatch:
    """Knows only how long the whole takes, since a queue that stamps its launches is not free."""

    def __init__(self, queue: Queue, is_host: bool, halt: Halt) -> None:
        self._queue = queue
        self._is_host = is_host
        self.halt = halt
        self._weights: dict[str, float] = defaultdict(float)
        self._start = time.perf_counter()

    def run(
        self, primitive: Primitive, buffers: Buffers, known: Addresses = (), barriers: Sequence[Barrier] = ()
    ) -> None:
        """The barriers are in the order of their launches."""
        start, done = time.perf_counter(), 0
        for launch, action in barriers:
            primitive.execute(self._queue, buffers, self.halt, known, range(done, launch))
            action()
            done = launch
        primitive.execute(self._queue, buffers, self.halt, known, range(done, len(primitive.launches)))
        weight = time.perf_counter() - start if self._is_host else primitive.work
        self._weights[primitive.operation.descriptor.kind] += weight

    def read(self) -> tuple[dict[str, float], list[Timing]]:
        """Once the queue has finished: the seconds of each kind, and any timings, one for each `run`."""
        scale = (time.perf_counter() - self._start) / (sum(self._weights.values()) or 1)
        return {kind: weight * scale for kind, weight in self._weights.items()}, []


class Profiler(Stopwatch):
    """Times each primitive and each step of a program by the device's clock. Needs a queue opened for profiling."""

    def __init__(self, queue: Queue, is_host: bool, halt: Halt) -> None:
        super().__init__(queue, is_host, halt)
        self._runs: list[tuple[Primitive, list[Span | None]]] = []
        self._steps = 0
        self._origin = self._latest = 0

    def run(
        self, primitive: Primitive, buffers: Buffers, known: Addresses = (), barriers: Sequence[Barrier] = ()
    ) -> None:
        """Its spans are those of the launches before the first step, of that step, of those before the next, ..."""
        stages = primitive.outline.stages
        self._steps += len(stages)
        timed = stages if self._steps <= _MOST_STEPS else []
        starts = [0, *(bound for stage in timed for bound in (stage.launches.start, stage.launches.stop))]
        parts = map(range, starts, [*starts[1:], len(primitive.launches)])
        self._runs.append((primitive, [self._span(primitive, part, buffers, barriers) for part in parts]))
        _act_at(len(primitive.launches), barriers)

    def read(self) -> tuple[dict[str, float], list[Timing]]:
        first = next((span for _, spans in self._runs for span in spans if span), None)
        self._origin = self._latest = first()[0] if first else 0
        timings = [self._timing(primitive, spans) for primitive, spans in self._runs]
        for timing in timings:
            self._weights[timing.kind] += timing.seconds
        return self._weights, timings

    def _span(
        self, primitive: Primitive, launches: range, buffers: Buffers, barriers: Sequence[Barrier]
    ) -> Span | None:
        def run() -> None:
            for index in launches:
                _act_at(index, barriers)
                self.halt.check()
                primitive.launches[index].run(self._queue, buffers)

        return self._queue.span(run) if launches else None

    def _timing(self, primitive: Primitive, spans: list[Span | None]) -> Timing:
        times = [self._times(span) for span in spans]
        steps = [
            self._entry(stage.operation, stage.implementation, *step)._replace(ops=stage.origins)
            for stage, step in zip(primitive.outline.stages, times[1::2], strict=False)
        ]
        start = next((start for (start, _), span in zip(times, spans, strict=True) if span), self._latest)
        return self._entry(primitive.operation, primitive.implementation, start, self._latest)._replace(steps=steps)

    def _times(self, span: Span | None) -> tuple[int, int]:
        start, self._latest = span() if span else (self._latest, self._latest)
        return start, self._latest

    def _on_host(self, nanoseconds: int) -> float:
        return self._start + (nanoseconds - self._origin) / 1e9

    def _entry(self, operation: Operation, implementation: str, start: int, end: int) -> Timing:
        descriptor, arguments = operation.descriptor, operation.arguments
        shapes = [f"{name} {argument.desc}" for name, argument in islice(arguments.items(), _ARGUMENTS_SHOWN)]
        shown = ", ".join(shapes + ["..."] * (len(arguments) > _ARGUMENTS_SHOWN))
        return Timing(
            descriptor.kind, implementation, (end - start) / 1e9, self._on_host(start), descriptor.prop, shown
        )


def _act_at(launch: int, barriers: Sequence[Barrier]) -> None:
    for barrier in barriers:
        if barrier.launch == launch:
            barrier.action()


def report(engine: str, timings: Sequence[Timing], event: str = "exec") -> None:
    """The lines of the verbose mode."""
    for kind, implementation, seconds, _, prop, shapes, _, steps in timings:
        fields = {"event": event, "engine": engine, "kind": kind, "prop": prop, "implementation": implementation}
        _verbose.info(
            f"%s %s %s %s %s {seconds * 1e3:.3f} ms: %s",
            *fields.values(),
            shapes,
            extra={"fields": fields | {"shapes": shapes, "device_seconds": seconds}},
        )
        report(engine, steps, "step")
