from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import select, total
from ..core.layout import Tag
from ..core.memory import MemoryDesc, tag_of
from ..primitives import PReLU, Reduction
from .formulas import leaky


def prelu(_: PReLU, plan: Plan) -> None:
    x, weights = plan.load("src"), plan.load("weights")
    if plan.forward:
        plan.sweep([plan.store("dst", leaky(x, weights))])
        return
    gradient, positive = plan.load("diff_dst"), x > 0
    diff_src = plan.store("diff_src", select(positive, gradient, weights * gradient))
    term = select(positive, 0, gradient * x)
    pairs = zip(plan.desc("src").dims, plan.desc("weights").dims, strict=True)
    shared = [axis for axis, (dim, own) in enumerate(pairs) if dim != own]
    if not shared or not diff_src.view.elements:
        plan.sweep([diff_src, plan.store("diff_weights", total(term) if shared else term)], over=shared)
        return
    sums = plan.partial_sums(term, shared, beside=[diff_src])
    target = _with_leading_axis(plan.desc("diff_weights"))
    finish = Reduction(algorithm="sum", src=MemoryDesc(sums.dims, sums.dtype), dst=target)
    plan.nest(finish, src=sums, dst=plan.view("diff_weights"))


def _with_leading_axis(desc: MemoryDesc) -> MemoryDesc:
    if desc.strides is not None:
        return MemoryDesc((1, *desc.dims), desc.dtype, strides=(0, *desc.strides))
    order, blocks = tag_of(desc)
    tag = Tag((0, *(axis + 1 for axis in order)), tuple((axis + 1, size) for axis, size in blocks))
    return MemoryDesc((1, *desc.dims), desc.dtype, tag)
