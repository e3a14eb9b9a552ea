"""The kinds that put elements in other places, or make them from nothing: they compute little but addresses."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..compiler.builder import Plan
from ..compiler.expression import Type, constant, coordinate, load, parameter
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.layout import Dims, regrouped_strides
from ..core.memory import MemoryDesc
from ..core.ranges import Range
from ..primitives.contract.scalars import Spelled
from ..primitives.contract.sources import SOURCES
from ..primitives.kinds.broadcast import Broadcast
from ..primitives.kinds.concat import Concat
from ..primitives.kinds.fill import Fill, Iota
from ..primitives.kinds.reshape import Reshape
from ..primitives.kinds.slice import Slice

Box = Sequence[Range]
"""The indices taken on each axis."""


def moved(source: View, target: View) -> Store:
    """A copy that is exact within a dtype, and between whole numbers as far as the target reaches."""
    is_whole = not source.dtype.is_floating and not target.dtype.is_floating
    type = Type.BITS if source.dtype == target.dtype else Type.WHOLE if is_whole else Type.REAL
    return Store(target, load(source, type))


def filled(target: View, value: Spelled) -> Store:
    is_real = target.dtype.is_floating
    return Store(target, parameter(float(value)) if is_real else parameter(int(value), Type.WHOLE))


def cut(view: View, box: Box) -> View:
    """The box of a view that `reading` or `writing` has made ready for it."""
    for axis, indices in enumerate(box):
        if indices.count == 1:
            view = view.at(axis, indices.start)
        elif view.block(axis) > 1:
            view = view.narrowed(axis, indices.start, indices.count)
        else:
            view = view.sliced(axis, indices.start, indices.count, indices.step)
    return view


def reading(plan: Plan, view: View, boxes: Sequence[Box]) -> View:
    """`view`, or a copy without blocks if these boxes cut through them."""
    return view if _follow_blocks(view, boxes) else plan.unblocked(view)


@contextmanager
def writing(plan: Plan, view: View, boxes: Sequence[Box]) -> Iterator[View]:
    """`view`, or if these boxes cut through its blocks, a stand-in without any that is copied to it at the end."""
    if _follow_blocks(view, boxes):
        yield view
    else:
        with plan.without_blocks([Store(view, constant(0))]) as sweep:
            yield sweep.stores[0].view


def _follow_blocks(view: View, boxes: Sequence[Box]) -> bool:
    blocks = [view.block(axis) for axis in range(len(view.dims))]
    return all(
        block == 1 or indices.count == 1 or (indices.step == 1 and indices.start % block == 0)
        for box in boxes
        for indices, block in zip(box, blocks, strict=True)
    )


def concat(op: Concat, plan: Plan) -> None:
    dst = plan.view("dst")
    axis, whole = op.axis % len(dst.dims), [*map(Range.whole, dst.dims)]
    sources = [view for view in map(plan.view, filter(plan.has, SOURCES)) if view.elements]
    edges = itertools.accumulate((view.dims[axis] for view in sources), initial=0)
    boxes = [[*whole[:axis], Range.between(*ends), *whole[axis + 1 :]] for ends in itertools.pairwise(edges)]
    with writing(plan, dst, boxes) as target:
        plan.sweep_independent([moved(view, cut(target, box))] for view, box in zip(sources, boxes, strict=True))


def slice_(op: Slice, plan: Plan) -> None:
    whole, part = map(plan.view, ("src", "dst") if plan.forward else ("diff_src", "diff_dst"))
    box = op._indices(whole.dims)
    if plan.forward:
        if part.elements:
            plan.sweep([moved(cut(reading(plan, whole, [box]), box), part)])
        return
    with writing(plan, whole, [box]) as target:
        if part.elements < whole.elements:
            plan.sweep([filled(target, 0)])
        if part.elements:
            plan.sweep([moved(part, cut(target, box))])


def broadcast(_: Broadcast, plan: Plan) -> None:
    plan.sweep([moved(plan.view("src"), plan.view("dst"))])


def reshape(_: Reshape, plan: Plan) -> None:
    src, dst = plan.view("src"), plan.view("dst")
    if not src.elements:
        return
    if source := _regrouped(src, dst.dims):
        plan.sweep([moved(source, dst)])
    elif target := _regrouped(dst, src.dims):
        plan.sweep([moved(src, target)])
    else:
        row_major = plan.scratch(MemoryDesc(src.dims, src.dtype))
        plan.sweep([moved(src, row_major)])
        plan.sweep([moved(row_major.reshaped(dst.dims), dst)])


def _regrouped(view: View, dims: Dims) -> View | None:
    """The same elements under other dims, if strides can find them."""
    if view.dims == dims:
        return view
    strides = regrouped_strides(view.axes, dims)
    return None if strides is None else view.strided(dims, strides, view.offset)


def fill(op: Fill, plan: Plan) -> None:
    plan.sweep([filled(plan.view("dst"), op.value)])


def iota(op: Iota, plan: Plan) -> None:
    dims = plan.desc("dst").dims
    axis = op.axis % len(dims)
    index = coordinate({axis: (dims[axis], 1)})
    if isinstance(op.start, int) and isinstance(op.step, int):
        value = parameter(op.start, Type.WHOLE) + parameter(op.step, Type.WHOLE) * index
    else:
        value = parameter(float(op.start)) + parameter(float(op.step)) * index.to(Type.REAL)
    plan.sweep([plan.store("dst", value)])
