"""Sampling by the Gumbel-max trick: add noise to the logits, and take the largest."""

from __future__ import annotations

import math

from ..compiler.builder import Plan
from ..compiler.expression import (
    Expr,
    Type,
    constant,
    exp,
    largest,
    load,
    log,
    log1p,
    maximum,
    minimum,
    philox,
    select,
    total,
)
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives import Argmax, Sample
from .ranking import ascending_key
from .windows import counter, whole

_BELOW_ONE = 1 - 2**-24
_DIGIT_BITS = 2  # more would save sweeps, but double their sums with each bit


def sample(op: Sample, plan: Plan) -> None:
    rows = MemoryDesc(plan.desc("src").dims, plan.real)
    logit, temperature = plan.load("src"), plan.load("temperature")
    bits = philox(counter(1, rows.dims[1]), plan.load("seed", Type.WHOLE), plan.load("position", Type.WHOLE) + 1)
    # The winning draws are those near 0, where a float is most precise.
    uniform = minimum((bits.to(Type.REAL) + 0.5) * 2.0**-32, _BELOW_ONE)
    score = (logit - largest(logit)) / temperature - log(-log1p(-uniform))
    if plan.has("top_k") or plan.has("top_p"):
        score = select(_is_kept(plan, rows), score, -math.inf)
    scores = plan.scratch(rows)
    plan.sweep([Store(scores, select(temperature > 0, score, logit))], over=[1])
    plan.nest(Argmax(src=rows, dst=plan.desc("dst")), src=scores, dst=plan.view("dst"))


def _is_kept(plan: Plan, rows: MemoryDesc) -> Expr:
    """Whether `top_k` and then `top_p` keep a logit."""
    keys = plan.scratch(MemoryDesc(rows.dims, DType.S64 if plan.real is DType.F64 else DType.S32))
    plan.sweep([Store(keys, ascending_key(plan))])
    is_kept = constant(True, Type.TRUTH)
    if plan.has("top_k"):
        k = plan.load("top_k", Type.WHOLE)
        is_kept = _is_among_largest(plan, keys, constant(1), select(k > 0, k.to(Type.REAL), math.inf))
    if plan.has("top_p"):
        weights, sums = plan.scratch(rows), plan.scratch(MemoryDesc(rows.dims[:1], plan.real))
        logit, p = plan.load("src"), plan.load("top_p")
        weight = select(is_kept, exp((logit - largest(logit)) / plan.load("temperature")), 0)
        plan.sweep([Store(weights, weight), Store(sums, total(weight))], over=[1])
        # The largest logit weighs 1, so it is always kept.
        is_kept &= _is_among_largest(plan, keys, load(weights), select(p < 1, maximum(p * load(sums), 1), math.inf))
    return is_kept


def _is_among_largest(plan: Plan, keys: View, weight: Expr, wanted: Expr) -> Expr:
    """Whether a key is among the fewest largest of its row whose weights add up to `wanted`. If none do, all are.

    Each sweep finds some more bits of the smallest such key. That is much less work than a sort.
    """
    key, bits = load(keys, Type.WHOLE), 8 * keys.dtype.itemsize
    lowest = whole(-(2 ** (bits - 1)))
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        step, pivot, found = whole(2**shift), lowest, plan.scratch(MemoryDesc(keys.dims[:1], keys.dtype))
        for _ in range(2**_DIGIT_BITS - 1):
            pivot += step
            lowest = select(total(select(key >= pivot, weight, 0)) >= wanted, pivot, lowest)
        plan.sweep([Store(found, lowest)], over=[1])
        lowest = load(found, Type.WHOLE)
    return key >= lowest
