from __future__ import annotations

import math

from ..compiler.builder import Plan
from ..compiler.expression import (
    Expr,
    Type,
    constant,
    largest,
    maximum,
    parameter,
    power,
    product,
    select,
    smallest,
    sqrt,
    total,
)
from ..core.dtypes import DType
from ..primitives import Reduction
from .attributes import is_exact, results

_PLAIN = {"sum": total, "mul": product, "max": largest, "min": smallest}
_BEYOND_S32 = 2**32
_LOGICAL = {"any": largest, "all": smallest}


def reduction(op: Reduction, plan: Plan) -> None:
    dims = plan.desc("src").dims
    axes = [axis for axis, dim in enumerate(plan.desc("dst").dims) if dim != dims[axis]]
    exact = op.algorithm in _PLAIN and is_exact(op, plan, "src", "dst")
    x = plan.load("src", Type.WHOLE if exact else Type.REAL)
    if exact and op.algorithm == "mul" and plan.desc("dst").dtype is not DType.S64:
        value = _saturating_product(x)
    elif op.algorithm in _PLAIN:
        value = _PLAIN[op.algorithm](x)
    elif op.algorithm in _LOGICAL:
        value = _LOGICAL[op.algorithm](x.to(Type.TRUTH).to(Type.REAL))
    elif op.algorithm == "mean":
        value = total(x) / parameter(math.prod(dims[axis] for axis in axes))
    else:
        value = _norm(op, x)
    plan.sweep(results(op, plan, value), over=axes)


def _saturating_product(x: Expr) -> Expr:
    """A product soon wraps around even in 64 bits. The one in f32 tells when that is beyond any narrower type."""
    rough = product(x.to(Type.REAL))
    beyond = select(rough > 0, constant(_BEYOND_S32, Type.WHOLE), -_BEYOND_S32)
    return select(abs(rough) > _BEYOND_S32, beyond, product(x))


def _norm(op: Reduction, x: Expr) -> Expr:
    powers = total(x * x if op.p == 2 else abs(x) if op.p == 1 else power(abs(x), parameter(op.p)))
    value = maximum(powers, parameter(op.eps)) if op.algorithm.endswith("max") else powers + parameter(op.eps)
    if "power_p" in op.algorithm or op.p == 1:
        return value
    return sqrt(value) if op.p == 2 else power(value, parameter(1 / op.p))
