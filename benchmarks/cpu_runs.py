"""Readies a case on the CPU engine and on oneDNN, with the same inputs and every buffer allocated."""

from __future__ import annotations

import argparse
import functools
import math
import time
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorwire_engine.compiler.scratch import SCRATCHPAD
from tensorwire_engine.core.dtypes import Array, DType, convert
from tensorwire_engine.core.machine import usable_cores
from tensorwire_engine.core.packing import pack, unpack
from tensorwire_engine.primitives.contract.operation import Operation
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.engine import Engine

from . import onednn
from .cpu_cases import Case

# Of the value plus the tensor's typical size. Some of oneDNN's bf16 kernels round more than once.
_TOLERANCE = {DType.F32: 1e-4, DType.BF16: 2**-5, DType.U8: 0}
_CALLS_A_TURN = 3

Clock = Callable[[], float]


class Run(NamedTuple):
    """It has run once."""

    again: Callable[[], None]
    results: Callable[[], dict[str, Array]]
    is_tuned: bool = True


@functools.lru_cache(8)
def _input(name: str, dims: tuple[int, ...], dtype: DType) -> Array:
    """Values that bf16 holds exactly lie far enough apart that rounding does not decide on a ReLU's side."""
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(dims, np.float32)
    if not dtype.is_floating:  # small, as oneDNN's sums of two products saturate at 16 bits without VNNI
        return convert(values * 20, dtype)
    return values.astype(DType.BF16.numpy).astype(dtype.numpy)


def _operations(case: Case) -> list[Operation]:
    return [resolve_json(step, {}) for step in case.steps]


def _results(operation: Operation) -> list[str]:
    return [name for name in operation.outputs if name != "workspace"]


def ours(engine: Engine, case: Case) -> Run:
    buffers = {}
    with engine.device.queue() as queue:
        for operation in _operations(case):
            primitive = engine.primitive(operation)
            buffers[SCRATCHPAD] = engine.device.allocate(primitive.scratchpad_bytes + 1)
            for name, (desc, role) in operation.arguments.items():
                if name not in buffers:
                    buffers[name] = engine.device.allocate(desc.size_bytes)
                    if role == "input":
                        values = case.given[name] if name in case.given else _input(name, desc.dims, desc.dtype)
                        queue.write(buffers[name], 0, pack(values, desc))
            primitive.execute(queue, buffers)
    return Run(
        functools.partial(primitive.execute, queue, buffers),
        lambda: {name: unpack(buffers[name], operation.arguments[name].desc) for name in _results(operation)},
    )


def theirs(case: Case) -> Run | None:
    """None if oneDNN cannot do it."""
    operations, primitives = _operations(case), []
    try:
        for operation in operations:
            primitives.append(onednn.Primitive(operation, *primitives))
    except onednn.Unimplemented:
        return None
    for operation, primitive in zip(operations, primitives, strict=True):
        for name, (desc, role) in operation.arguments.items():
            if role == "input" and name != "workspace":
                is_result = name in operations[0].outputs
                primitive.write(name, primitives[0].read(name) if is_result else _input(name, desc.dims, desc.dtype))
        primitive.execute()
    is_tuned = not primitive.implementation.startswith("ref")
    return Run(primitive.execute, lambda: {name: primitive.read(name) for name in _results(operation)}, is_tuned)


def check(case: Case, run: Run, expected: dict[str, Array]) -> None:
    tolerance = _TOLERANCE[DType(case.steps[0]["src"]["dtype"])]
    for name, values in run.results().items():
        want = expected[name].astype(np.float32)
        allowed = np.abs(want)
        allowed += math.sqrt(np.square(want).mean())
        if wrong := want.size - np.count_nonzero(np.abs(values.astype(np.float32) - want) <= tolerance * allowed):
            raise SystemExit(f"{case.name}: {wrong} of {want.size} elements of {name} are wrong")


def race(steps: Sequence[Callable[[], object]], repeats: int, clock: Clock = time.perf_counter) -> list[float]:
    """The best seconds of each. They take turns, so that a slow spell of the machine hits them all."""
    best = [math.inf] * len(steps)
    for first in range(0, repeats, _CALLS_A_TURN):
        for index, step in enumerate(steps):
            time.sleep(0.05)  # until the other side's threads have stopped spinning
            for _ in range(min(repeats - first, _CALLS_A_TURN)):
                start = clock()
                step()
                best[index] = min(best[index], clock() - start)
    return best


def timing_options(description: str | None, repeats: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=repeats)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, and processor time")
    return parser


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def figures(own: float, peer: float) -> str:
    return f"{own * 1e3:.2f} / {peer * 1e3:.2f}, {peer / own:.2f}×"
