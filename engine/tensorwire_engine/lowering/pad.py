"""Each axis of a padded tensor is up to three runs of the source's indices, so padding is a few strided copies."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compiler.builder import Plan
from ..compiler.expression import Expr, coordinate, gather, load, total
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.layout import Dims, by_stride
from ..core.memory import MemoryDesc
from ..core.ranges import Range
from ..primitives.contract.scalars import Spelled
from ..primitives.kinds.pad import Pad
from .moves import Box, cut, filled, moved, reading, writing


class _Run(NamedTuple):
    """The indices `padded` of the result hold the source's `first`, `first + step`, and so on."""

    padded: Range
    first: int
    step: int

    @property
    def source(self) -> Range:
        return Range(self.first, self.padded.count if self.step else 1, self.step or 1)


def pad(op: Pad, plan: Plan) -> None:
    before, after = op._sides()
    if plan.forward:
        _extend(plan, plan.view("src"), plan.view("dst"), op.mode, before, op.value)
    elif op.mode == "constant" or max([0, *before, *after]) == 0 or not plan.view("diff_dst").elements:
        _extend(plan, plan.view("diff_dst"), plan.view("diff_src"), "constant", [-left for left in before], 0)
    else:
        _fold(plan, plan.unblocked(plan.view("diff_dst")), plan.view("diff_src"), op.mode, before)


def _runs(mode: str, left: int, size: int, padded_size: int) -> list[_Run]:
    right = padded_size - size - left
    runs = [_Run(Range(left, size), 0, 1)]
    head, tail = Range.whole(left), Range(left + size, right)
    if mode == "reflect":
        runs += [_Run(head, left, -1), _Run(tail, size - 2, -1)]
    elif mode == "replicate":
        runs += [_Run(head, 0, 0), _Run(tail, size - 1, 0)]
    elif mode == "circular":
        runs += [_Run(head, size + min(right, 0) - left, 1), _Run(tail, max(-left, 0), 1)]
    return [
        _Run(kept, first + (kept.start - padded.start) * step, step)
        for padded, first, step in runs
        if (kept := Range.between(max(padded.start, 0), min(padded.stop, padded_size))).count > 0
    ]


def _extend(plan: Plan, src: View, dst: View, mode: str, before: Sequence[int], value: Spelled) -> None:
    if not dst.elements:
        return
    pieces = list(itertools.product(*map(functools.partial(_runs, mode), before, src.dims, dst.dims)))
    if not pieces:
        plan.sweep([filled(dst, value)])
        return
    sources = [[run.source for run in piece] for piece in pieces]
    targets = [[run.padded for run in piece] for piece in pieces]
    margins = list(_around(targets[0], dst.dims)) if mode == "constant" else []
    src = reading(plan, src, sources)
    with writing(plan, dst, [*targets, *margins]) as dst:
        stores = [moved(cut(src, source), cut(dst, target)) for source, target in zip(sources, targets, strict=True)]
        stores += [filled(cut(dst, margin), value) for margin in margins]
        plan.sweep_independent([store] for store in stores)


def _around(box: Box, dims: Dims) -> Iterator[Box]:
    """Boxes that cover everything but `box`, once."""
    for axis, inside in enumerate(box):
        for outside in (Range.whole(inside.start), Range.between(inside.stop, dims[axis])):
            if outside.count > 0:
                yield [*box[:axis], outside, *map(Range.whole, dims[axis + 1 :])]


def _fold(plan: Plan, gradient: View, diff_src: View, mode: str, before: Sequence[int]) -> None:
    """Adds the margins back, an axis at a time."""
    axes = [axis for axis, left in enumerate(before) if left or gradient.dims[axis] != diff_src.dims[axis]]
    for axis in axes:
        size = diff_src.dims[axis]
        runs = _runs(mode, before[axis], size, gradient.dims[axis])
        terms = [_returned(plan, gradient, axis, size, run) for run in runs]
        gradient = diff_src if axis == axes[-1] else _resized(plan, gradient, axis, size)
        plan.sweep([Store(gradient, functools.reduce(operator.add, terms))])


def _returned(plan: Plan, gradient: View, axis: int, size: int, run: _Run) -> Expr:
    """What the run gives back to each of the source's `size` indices."""
    part = gradient.sliced(axis, run.padded.start, run.padded.count)
    if not run.step and run.padded.count > 1:
        copies, part = part, _resized(plan, part, axis, 1)
        plan.sweep([Store(part, total(load(copies)))], over=[axis])
    step = run.step or 1
    index = coordinate({axis: (size, step)}, -run.first * step)
    return gather(part, [index if own == axis else own for own in range(len(part.dims))])


def _resized(plan: Plan, view: View, axis: int, size: int) -> View:
    dims = (*view.dims[:axis], size, *view.dims[axis + 1 :])
    return plan.scratch(MemoryDesc(dims, plan.real, by_stride(view.strides)))
