"""Fits a convolution with one channel or a few in each group, in any direction, to kernels/depthwise.cl."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from ...compiler.expression import Expr, Type, load, memory_strides
from ...compiler.sort_scan import Book
from ...compiler.sweep import Store, Sweep
from ...compiler.view import View
from .factors import is_window, linearized, repacked
from .skeleton import Loop, Recipe, Side, Skeleton
from .tuning import Tuning

_GROUP = 128
_MOST_LANES = 4
_NARROW_GROUP, _FEWEST_GROUPS = 8, 4  # channels; a matrix product would leave most of its tile empty
_TILE_SIDES = range(4, 9)
_LARGEST_STEP = 8  # of a stride or a dilation; each one is a kernel of its own
_MOST_STEPS = 256  # in one part: a longer chain of f32 additions drifts
_FEWEST_STEPS = 4
_RESIDENT_WORK_ITEMS = 512  # on a compute unit


class Slide(NamedTuple):
    """The sum of `window * other`, where one coordinate of the window moves with a kept axis and a reduced one."""

    window: Expr
    other: Expr
    coordinate: int
    """Which of the window's indices that is."""
    output_axis: int
    tap_axis: int
    channel_axes: tuple[int, ...]
    """Innermost first: the channels, or else a group's channels, which share the window, and then the groups."""

    @classmethod
    def find(cls, sweep: Sweep) -> Slide | None:
        if len(sweep.reductions) != 1 or not all(sweep.is_per_row(store.view) for store in sweep.stores):
            return None
        (total,) = sweep.reductions
        if (total.op, total.type, total.args[0].op) != ("sum", Type.REAL, "mul"):
            return None
        other, window = sorted(total.args[0].args, key=is_window)
        if not (is_window(window) and other.op == "load" and other.data.dtype.is_floating):
            return None
        channels = _channel_axes(sweep, window, other.data)
        if not (channels and window.data.dtype.is_floating):
            return None
        for index in sorted(range(len(window.data.indexed)), key=lambda i: abs(window.data.indexed[i].stride)):
            steps = {axis: step for axis, step in enumerate(window.args[1 + index].data.strides) if step}
            outputs = [axis for axis in steps if axis in sweep.kept and steps[axis] > 0]
            taps = [axis for axis in steps if axis in sweep.reduced]
            is_short = max(map(abs, steps.values()), default=0) <= _LARGEST_STEP
            if len(steps) == 2 and outputs and taps and is_short and not other.data.strides[outputs[0]]:
                return cls(window, other, index, outputs[0], taps[0], channels)
        return None


def _channel_axes(sweep: Sweep, window: Expr, other: View) -> tuple[int, ...]:
    moving, strides = [axis for axis in sweep.kept if other.strides[axis]], memory_strides(window)
    shared = [axis for axis in moving if not strides[axis]]
    if not shared:
        return tuple(axis for axis in moving if window.data.strides[axis] == 1)[:1]
    groups = [axis for axis in moving if 0 < window.data.strides[axis] <= _NARROW_GROUP]
    if len(shared) == len(groups) == 1 and sweep.dims[shared[0]] <= _NARROW_GROUP:
        return (*shared, *groups) if sweep.dims[groups[0]] >= _FEWEST_GROUPS else ()
    return ()


class Depthwise(Skeleton):
    name = "depthwise"

    def __init__(self, sweep: Sweep, tuning: Tuning, slide: Slide) -> None:
        super().__init__(sweep, tuning)
        self._slide, self.group = slide, _GROUP
        self.lines = Side(slide.output_axis)
        channel, *groups = slide.channel_axes
        self.lanes = Side(channel, math.gcd(sweep.dims[channel], _MOST_LANES))
        self._outputs, self._taps = (_tile_side(sweep.dims[axis]) for axis in (slide.output_axis, slide.tap_axis))
        tiled = {channel: self.lanes.size, **dict.fromkeys(groups, 1), slide.output_axis: self._outputs}
        self._kept_loops = self._loops(tiled, sweep.kept)
        self._reduced_loops = self._loops({slide.tap_axis: self._taps}, sweep.reduced)
        self._tiles, self._steps = (
            math.prod(loop.extent for loop in loops) for loops in (self._kept_loops, self._reduced_loops)
        )

    @classmethod
    def find(cls, sweep: Sweep, tuning: Tuning) -> Depthwise | None:
        slide = Slide.find(sweep)
        skeleton = cls(sweep, tuning, slide) if slide else None
        return skeleton if skeleton and skeleton.is_tuned else None

    def arranged(self, book: Book) -> list[Sweep]:
        """Puts the channels innermost: in the weights, by a copy, and in any partial sums, by the order of the axes."""
        sweep, channels, other = self.sweep, self._slide.channel_axes, self._slide.other.data
        copies, twin = [], other
        if [other.strides[axis] for axis in channels] != [1, sweep.dims[channels[0]]][: len(channels)]:
            twin = repacked(other, channels, self.lanes.size, book)
            copies.append(Sweep.of([Store(twin, load(other, Type.BITS))]))
        order = [*(axis for axis in sweep.kept if axis not in channels), *channels[::-1], *sweep.reduced]
        sweep = sweep.with_views(lambda view: (twin if view == other else view).permuted(order))
        reduced = tuple(range(len(sweep.kept), len(order)))
        return [*copies, replace(sweep, dims=tuple(sweep.dims[axis] for axis in order), reduced=reduced)]

    def best_parts(self) -> int:
        to_fill = self.tuning.compute_units * _RESIDENT_WORK_ITEMS // self._tiles
        parts = max(min(to_fill, self._steps // _FEWEST_STEPS), -(-self._steps // _MOST_STEPS))
        return -(-self._steps // self._part_length(parts))

    def largest_index(self) -> int:
        return max(self._steps * 2, *self.sweep.dims)

    def recipe(self) -> Recipe:
        slide = self._slide
        index, index_stride = (
            slide.window.args[1 + slide.coordinate].data,
            slide.window.data.indexed[slide.coordinate].stride,
        )
        self.sweep = sweep = linearized(self.sweep, [slide.window])
        (total,) = sweep.reductions
        other, window = sorted(total.args[0].args, key=is_window)
        renderer, known = self.renderer(), {total: "sum[lane]"}
        sizes = {
            "tiles": self._tiles,
            "parts": sweep.parts,
            "steps": self._steps,
            "part_length": self._part_length(sweep.parts),
            "outputs": sweep.dims[slide.output_axis],
            "taps": sweep.dims[slide.tap_axis],
            "index_stride": index_stride,
            "tap_stride": other.data.strides[slide.tap_axis],
        }
        result_loads = renderer.loads(renderer.loaded([store.value for store in sweep.stores], known))
        views: dict[str, View] = {"WINDOW": window.data, "OTHER": other.data}
        defines = {
            **{name: renderer.operands[view] for name, view in views.items()},
            **{f"WIDEN_{name}": f"widen_{view.dtype}" for name, view in views.items()},
            "INDEX": renderer.operands[index],
            "IS_INSIDE": renderer.is_inside(window, "true"),
            "OUTPUTS": self._outputs,
            "TAPS": self._taps,
            "OUTPUT_STEP": index.strides[slide.output_axis],
            "TAP_STEP": f"({index.strides[slide.tap_axis]})",
            "RAGGED": int(sizes["taps"] % self._taps > 0),
            "CHANNEL_RANK": len(slide.channel_axes),
            "KEPT_RANK": len(self._kept_loops),
            "REDUCED_RANK": len(self._reduced_loops),
            "RESULT": [*result_loads, *renderer.tile(sweep.stores, known)],
        }
        groups = -(-self._tiles * sweep.parts // self.group)
        return self.assemble(renderer, defines, sizes, [*self._kept_loops, *self._reduced_loops], groups)

    def _loops(self, tiled: dict[int, int], axes: tuple[int, ...]) -> list[Loop]:
        """The tiled axes first, then the rest of `axes` in the order of the window's memory."""
        strides = memory_strides(self._slide.window)
        others = sorted((axis for axis in axes if axis not in tiled), key=strides.__getitem__)
        steps = tiled | dict.fromkeys(others, 1)
        return [Loop(axis, -(-self.sweep.dims[axis] // step), step) for axis, step in steps.items()]

    def _part_length(self, parts: int) -> int:
        return -(-self._steps // parts)


def _tile_side(extent: int) -> int:
    """All of a short axis. For a long one, the side that covers it at the least cost: one more load for each tile."""
    return extent if extent <= max(_TILE_SIDES) else min(_TILE_SIDES, key=lambda side: -(-extent // side) * (side + 1))
