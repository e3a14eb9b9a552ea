"""Times each tile on a device, for the table from which products choose theirs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...compiler.device import Declined, Device, Launch
from ...compiler.expression import dot, load
from ...compiler.sweep import Store, Sweep
from ...compiler.view import View
from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc
from .device import OpenClDevice
from .tables import store
from .tiles import DEFAULT_TABLE, Loop, Tile, Timing
from .tuning import default_table

_FEW_STEPS, _MANY_STEPS = 4, 36
_WAVES = 4
_BF16_DEPTH = 64
_REPEATS = 7


def tune(device: Device) -> Iterator[str]:
    """Measures the tiles, reporting as it goes, and stores their table. Nothing else may use the device meanwhile."""
    if not isinstance(device, OpenClDevice):
        raise InvalidArguments("only an OpenCL engine has tiles to tune")
    yield device.driver_device.name
    loops: list[Loop] = [*device.tuning.cores, "portable"]
    table: dict[Loop, dict[Tile, Timing]] = {loop: {} for loop in loops}
    for loop in loops:
        for tile in default_table(device.driver_device)[loop]:
            try:
                table[loop][tile] = timing = measure(device, loop, tile)
                flops = 2 * tile.m * tile.n * (tile.depth or _BF16_DEPTH) * device.tuning.compute_units
                outcome = f"{flops / max(timing.step, 1) / 1e3:9,.3f} TFLOP/s at best"
            except Declined as reason:
                outcome = str(reason)
            yield f"  {loop:<10}{tile.name:<12}{outcome}"
    yield f"Stored in {store(device.driver_device.name, table)}"


def measure(device: OpenClDevice, loop: Loop, tile: Tile) -> Timing:
    """Two lengths of k tell the time of a step from the rest."""
    units, depth = device.tuning.compute_units, tile.depth or _BF16_DEPTH
    figures = []
    for groups_a_unit in (_WAVES * tile.resident, 1):
        rows = math.isqrt(units * groups_a_unit)
        sides = rows * tile.m, units * groups_a_unit // rows * tile.n
        short, long = (_time(device, loop, tile, *sides, steps * depth) for steps in (_FEW_STEPS, _MANY_STEPS))
        step = max((long - short) / (_MANY_STEPS - _FEW_STEPS), 1)
        figures += [round(ns / groups_a_unit) for ns in (step, max(short - _FEW_STEPS * step, 0))]
    return Timing(*figures)


def _time(device: OpenClDevice, loop: Loop, tile: Tile, m: int, n: int, k: int) -> int:
    dtype = DType.F32 if loop == "portable" else DType.BF16
    descs = {"left": [m, 1, k], "right": [1, n, k], "result": [m, n, 1]}
    left, right, result = views = [View.of(MemoryDesc(dims, dtype), name) for name, dims in descs.items()]
    launch = _compiled(device, loop, tile, Sweep.of([Store(result, dot(load(left), load(right)))], [2]))
    # As f32 or as pairs of bf16, these are ordinary numbers. Zeros would draw less power, and so run faster.
    noise = np.random.default_rng(0).integers(0, 2**32, 2**16, np.uint32) & 0x80FF80FF | 0x3F003F00
    buffers = {view.buffer: device.allocate(view.elements * dtype.itemsize) for view in views}
    with device.queue(profiling=True) as queue:
        for view in (left, right):
            queue.write(buffers[view.buffer], 0, np.resize(noise.view(np.uint8), view.elements * dtype.itemsize))
        spans = [queue.span(lambda: launch.run(queue, buffers)) for _ in range(_REPEATS)]
        queue.finish()
    return min(end - start for start, end in (span() for span in spans if span))


def _compiled(device: OpenClDevice, loop: Loop, tile: Tile, sweep: Sweep) -> Launch:
    usual = device.tuning
    only = {**DEFAULT_TABLE, loop: {tile: Timing(1, 1, 1, 1)}}
    device.tuning = replace(usual, tuned_from=0, tiles=only, cores=() if loop == "portable" else (loop,))
    try:
        launch = device.compile(sweep)
        launch.wait_until_compiled()
        return launch
    finally:
        device.tuning = usual
