from __future__ import annotations

import math

from ..compiler.builder import Plan
from ..compiler.expression import Type, coordinate, gather, load
from ..compiler.sort_scan import Scan
from ..compiler.sweep import Store
from ..core.memory import tag_of, unblocked
from ..primitives.kinds.cumsum import Cumsum


def cumsum(op: Cumsum, plan: Plan) -> None:
    """The gradient is the same sum from the other end. A tensor that is as the scan needs it is not copied."""
    source, target = ("src", "dst") if plan.forward else ("diff_dst", "diff_src")
    reverse = op.reverse == plan.forward
    type = Type.REAL if plan.desc(source).dtype.is_floating else Type.WHOLE
    plain = unblocked(plan.desc(source), type.dtype(plan.real))
    if not plain.size_bytes:
        return
    dims, order, axis = plain.dims, tag_of(plain).order, op.axis % len(plain.dims)
    length, rows = dims[axis], math.prod(dims[outer] for outer in order[: order.index(axis)])
    lines = (rows, length, math.prod(dims) // (rows * length))

    reads_in_place = plan.desc(source) == plain and not reverse
    writes_in_place = plan.desc(target) == plain and not reverse and not op.exclusive
    sums = plan.view(target) if writes_in_place else plan.scratch(plain)
    if not reads_in_place:
        plan.sweep([Store(sums.sliced(axis, length - 1, length, -1) if reverse else sums, plan.load(source, type))])
    plan.run(Scan((plan.view(source) if reads_in_place else sums).reshaped(lines), sums.reshaped(lines)))
    if op.exclusive:
        before = coordinate({axis: (length, -1)}, length - 2) if reverse else coordinate({axis: (length, 1)}, -1)
        places = [before if other == axis else other for other in range(len(dims))]
        plan.sweep([plan.store(target, gather(sums, places, type))])
    elif not writes_in_place:
        plan.sweep([plan.store(target, load(sums.sliced(axis, length - 1, length, -1) if reverse else sums, type))])
