"""A shuffle is a reorder between two views in which the axis is split, one the transpose of the other."""

from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.device import Declined
from ..compiler.view import View
from ..core.layout import Tag
from ..core.memory import MemoryDesc, layout_of, tag_of, unblocked
from ..primitives import Reorder, Shuffle


def shuffle_as_reorder(op: Shuffle, plan: Plan) -> None:
    source, target = _sides(plan)
    for name in (source, target):
        if _plain_along(plan.desc(name), op.axis) is None:
            raise Declined(f"the axis is blocked in {name}")
    _transpose(op, plan, plan.desc(source), plan.view(source), plan.desc(target), plan.view(target))


def shuffle_any_layout(op: Shuffle, plan: Plan) -> None:
    """Takes the axis out of its blocks first, and puts it back after."""
    source, target = _sides(plan)
    before, after = unblocked(plan.desc(source)), unblocked(plan.desc(target), plan.desc(source).dtype)
    plain, shuffled = plan.scratch(before), plan.scratch(after)
    plan.nest(Reorder(src=plan.desc(source), dst=before), src=plan.view(source), dst=plain)
    _transpose(op, plan, before, plain, after, shuffled)
    plan.nest(Reorder(src=after, dst=plan.desc(target)), src=shuffled, dst=plan.view(target))


def _sides(plan: Plan) -> tuple[str, str]:
    return ("src", "dst") if plan.forward else ("diff_dst", "diff_src")


def _transpose(op: Shuffle, plan: Plan, source: MemoryDesc, src: View, target: MemoryDesc, dst: View) -> None:
    if not source.size_bytes:
        return
    axis = op.axis % len(source.dims)
    matrix = (source.dims[axis] // op.group_size, op.group_size)[:: 1 if plan.forward else -1]
    reorder = Reorder(src=_split(source, axis, matrix, (0, 1)), dst=_split(target, axis, matrix, (1, 0)))
    plan.nest(reorder, src=src, dst=dst)


def _plain_along(desc: MemoryDesc, axis: int) -> MemoryDesc | None:
    """`desc`, spelled without blocks on `axis`, where that can be done."""
    axes = layout_of(desc).axes
    if desc.size_bytes and all(len(digits) <= 1 for digits in axes):
        return MemoryDesc(desc.dims, desc.dtype, strides=View.of(desc, "").strides)
    is_blocked = desc.size_bytes and any(blocked == axis % len(axes) for blocked, _ in tag_of(desc).blocks)
    return None if is_blocked else desc


def _split(desc: MemoryDesc, axis: int, matrix: tuple[int, ...], order: tuple[int, int]) -> MemoryDesc:
    """`desc` with its axis as the two of `matrix`, which lie in memory in this order."""
    plain = _plain_along(desc, axis)
    assert plain
    dims = (*desc.dims[:axis], *matrix, *desc.dims[axis + 1 :])
    if (strides := plain.strides) is not None:
        stride = strides[axis]
        pair = (stride * matrix[1], stride) if order == (0, 1) else (stride, stride * matrix[0])
        return MemoryDesc(dims, desc.dtype, strides=(*strides[:axis], *pair, *strides[axis + 1 :]))
    outer, blocks = tag_of(plain)
    spread = [[axis + half for half in order] if old == axis else [old + (old > axis)] for old in outer]
    tag = Tag(tuple(new for axes in spread for new in axes), tuple((old + (old > axis), size) for old, size in blocks))
    return MemoryDesc(dims, desc.dtype, tag)
