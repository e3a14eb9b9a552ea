from __future__ import annotations

import numpy as np

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, apply, gather, largest, load, minimum, parameter, select, smallest
from ..compiler.sort_scan import Sort, Suppress
from ..compiler.sweep import Store
from ..core.dtypes import DType
from ..core.memory import MemoryDesc, unblocked
from ..primitives.kinds.non_max_suppression import NonMaxSuppression
from ..primitives.kinds.ranking import Argmax, TopK
from .gather import sum_back
from .selection import Selection, lined_up, moved
from .windows import counter, whole

_BITS = {DType.F32: DType.S32, DType.F64: DType.S64}


def argmax(op: Argmax, plan: Plan) -> None:
    src, dst = plan.desc("src"), plan.view("dst")
    axis = op.axis % len(src.dims)
    x = plan.load("src", Type.REAL if src.dtype.is_floating else Type.WHOLE)
    wins = x.equals(largest(x) if op.largest else smallest(x)) | ~x.equals(x)
    first = smallest(select(wins, counter(axis, src.dims[axis]), whole(src.dims[axis])))
    plan.sweep([Store(dst if op.keep_axis else dst.expanded(axis), first)], over=[axis])


def top_k(op: TopK, plan: Plan) -> None:
    dims = plan.desc("src" if plan.forward else "diff_src").dims
    axis = op.axis % len(dims)
    if not plan.forward:
        sum_back(Selection(plan, dims, axis, [plan.view("indices")], elements=True, wraps=False), "diff_src")
        return

    (_, sorted_rows), (origins, origin_rows) = (lined_up(plan, plan.desc("dst").dims, axis) for _ in range(2))
    with plan.scope():
        keys, key_rows = lined_up(plan, dims, axis)
        with plan.scope():
            key = ascending_key(plan)
            plan.sweep([Store(keys, -1 - key if op.largest else key)])  # unlike −key, this never overflows
        plan.run(Sort(key_rows, sorted_rows, origin_rows))
    type, (src, dst) = moved(plan.view("src"), plan.view("dst"))
    index = load(origins, Type.WHOLE)
    value = gather(plan.unblocked(src), [index if other == axis else other for other in range(len(dims))], type)
    plan.sweep([Store(dst, value), plan.store("indices", index)])


def non_max_suppression(op: NonMaxSuppression, plan: Plan) -> None:
    (images, classes, count), most = plan.desc("src").dims, plan.desc("dst").dims[2]
    rows = images * classes
    if not rows * most:
        return
    keys, sorted_keys, order = (plan.scratch(MemoryDesc([images, classes, count], DType.S64)) for _ in range(3))
    plan.sweep([Store(keys, -1 - ascending_key(plan))])
    plan.run(Sort(*(view.reshaped((rows, count)) for view in (keys, sorted_keys, order))))
    index, candidates = load(order, Type.WHOLE), order
    if op.score_threshold is not None:
        score, candidates = gather(plan.unblocked(plan.view("src")), [0, 1, index]), keys
        plan.sweep([Store(candidates, select(score > parameter(float(op.score_threshold)), index, -1))])
    corners = plan.scratch(MemoryDesc([images, classes, count, 4], plan.real))
    ranked = gather(plan.unblocked(plan.view("boxes")), [0, load(order.expanded(3), Type.WHOLE), 3])
    thresholds, kept = plan.scratch(MemoryDesc([rows, 1], plan.real)), plan.scratch(MemoryDesc([rows, most], DType.S64))
    plan.sweep([Store(corners, ranked)])
    plan.sweep([Store(thresholds, parameter(op.iou_threshold))])
    plan.run(Suppress(candidates.reshaped((rows, count)), corners.reshaped((rows, count, 4)), thresholds, kept))
    plan.sweep([plan.store("dst", load(kept.reshaped((images, classes, most)), Type.WHOLE))])


def ascending_key(plan: Plan) -> Expr:
    """A whole number for each element of `src`, in their order. Both zeros have one key, and all NaNs the largest."""
    src = plan.view("src")
    if not src.dtype.is_floating:
        return load(src, Type.WHOLE)
    if src.dtype not in _BITS:
        src = plan.scratch(unblocked(plan.desc("src"), DType.F32))
        plan.sweep([Store(src, plan.load("src"))])
    integer = _BITS[src.dtype]
    infinity = int(np.array(np.inf, src.dtype.numpy).view(integer.numpy))
    bits = load(src._replace(dtype=integer), Type.WHOLE)
    magnitude = minimum(apply("and", bits, np.iinfo(integer.numpy).max), infinity + 1)
    return select((bits < 0) & (magnitude <= infinity), -magnitude, magnitude)
