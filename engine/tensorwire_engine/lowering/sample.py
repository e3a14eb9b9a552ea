"""Sampling by the Gumbel-max trick: add noise to the logits, and take the largest."""

from __future__ import annotations

import math

from ..compiler.builder import Plan
from ..compiler.expression import (
    Expr,
    Type,
    exp,
    gather,
    largest,
    load,
    log,
    log1p,
    minimum,
    philox,
    select,
    smallest,
)
from ..compiler.sort_scan import Scan
from ..compiler.sweep import Store
from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives import Argmax, Sample, TopK
from .windows import counter, whole

_BELOW_ONE = 1 - 2**-24


def sample(op: Sample, plan: Plan) -> None:
    rows = MemoryDesc(plan.desc("src").dims, plan.real)
    logit, temperature = plan.load("src"), plan.load("temperature")
    bits = philox(counter(1, rows.dims[1]), plan.load("seed", Type.WHOLE), plan.load("position", Type.WHOLE) + 1)
    # The winning draws are those near 0, where a float is most precise.
    uniform = minimum((bits.to(Type.REAL) + 0.5) * 2.0**-32, _BELOW_ONE)
    score = (logit - largest(logit)) / temperature - log(-log1p(-uniform))
    if plan.has("top_k") or plan.has("top_p"):
        score = select(logit < _lowest_kept(plan, rows), -math.inf, score)
    scores = plan.scratch(rows)
    plan.sweep([Store(scores, select(temperature > 0, score, logit))], over=[1])
    plan.nest(Argmax(src=rows, dst=plan.desc("dst")), src=scores, dst=plan.view("dst"))


def _lowest_kept(plan: Plan, rows: MemoryDesc) -> Expr:
    """For each row, the smallest logit that `top_k` and `top_p` keep."""
    (count, vocabulary), ranks = rows.dims, MemoryDesc(rows.dims, DType.S32)
    lowest = plan.scratch(MemoryDesc([count], plan.real))
    with plan.scope():
        ranked = plan.scratch(rows)
        sort = TopK(k=vocabulary, src=plan.desc("src"), dst=rows, indices=ranks)
        plan.nest(sort, src=plan.view("src"), dst=ranked, indices=plan.scratch(ranks))
        logit, rank = load(ranked), counter(1, vocabulary)
        k = plan.load("top_k", Type.WHOLE) if plan.has("top_k") else whole(0)
        is_kept = logit >= gather(ranked, [0, select(k > 0, k - 1, -1)], outside=-math.inf)
        if plan.has("top_p"):
            sums, p = plan.scratch(rows), plan.load("top_p")
            weight = exp((logit - load(ranked.at(1, 0))) / plan.load("temperature"))
            plan.sweep([Store(sums, select(is_kept, weight, 0))])
            plan.run(Scan(sums.expanded(2), sums.expanded(2)))
            before = gather(sums, [0, rank - 1])
            is_kept &= (before < p * load(sums.at(1, vocabulary - 1))) | (p >= 1) | rank.equals(0)
        plan.sweep([Store(lowest, smallest(select(is_kept, logit, math.inf)))], over=[1])
    return load(lowest)
