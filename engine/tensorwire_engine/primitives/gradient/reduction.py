"""The gradients of reductions, as PyTorch defines them."""

from __future__ import annotations

import math

from ...core.dtypes import DType
from ...core.memory import MemoryDesc
from ..contract.attributes import EltwisePostOp
from ..kinds.broadcast import Broadcast
from ..kinds.eltwise import Eltwise
from ..kinds.reduction import Reduction, ReductionAlgorithm
from .tape import Step, Tape, Value


def reduction(op: Reduction, tape: Tape) -> dict[str, Value]:
    x, gradient = tape["src"], tape["diff_dst"]
    match op.algorithm:
        case "sum" | "mean":
            if op.algorithm == "mean":
                sizes = zip(x.desc.dims, gradient.desc.dims, strict=True)
                gradient = tape.compute(gradient, ("div", math.prod(dim for dim, kept in sizes if dim != kept)))
            result = tape.apply(Broadcast(dst=x.desc), src=gradient)
        case "max" | "min":
            is_extreme = tape.compute(x, ("eq", _unrounded(op, tape)), dst=DType.BOOL)
            share = tape.compute(gradient, ("div", _reduced(tape, "sum", is_extreme)))
            result = tape.compute(is_extreme, ("mul", share), dst=x.desc)
        case "mul":
            result = _product_gradient(tape, x, gradient)
        case "any" | "all":
            result = tape.zeros(x.desc)
        case _:
            result = _norm_gradient(op, tape, x, gradient)
    return {"src": result}


def _unrounded(op: Reduction, tape: Tape) -> Value:
    """Returns `dst`, or recomputes it at full precision if storing it lost digits."""
    exact = (tape.real, tape["src"].desc.dtype) if op.algorithm in ("max", "min") else (tape.real,)
    if tape["dst"].desc.dtype in exact:
        return tape["dst"]
    return _reduced(tape, op.algorithm, tape["src"], p=op.p, eps=op.eps)


def _norm_gradient(op: Reduction, tape: Tape, x: Value, gradient: Value) -> Value:
    """g · sign(x) · (|x| / norm)^(p − 1); without the root, g · sign(x) · p · |x|^(p − 1)."""
    if op.algorithm.endswith("max") and op.eps > 0:
        powers = _reduced(tape, "norm_lp_power_p_sum", x, p=op.p)
        gradient = tape.compute(gradient, ("select", 0, tape.compute(powers, ("ge", op.eps), dst=DType.BOOL)))
    relative: list[Step]
    if "power_p" in op.algorithm:
        relative, factor = [], op.p
    else:
        norm = _unrounded(op, tape)
        relative, factor = [("div", tape.compute(norm, ("eq", 0), ("add", norm)))], 1
    if op.p == 2:
        return tape.compute(
            x, *relative, ("mul", gradient), EltwisePostOp(algorithm="linear", alpha=factor), dst=x.desc
        )
    power = EltwisePostOp(algorithm="pow", alpha=factor, beta=op.p - 1)
    unsigned = tape.compute(x, EltwisePostOp(algorithm="abs"), *relative, power, ("mul", gradient))
    return tape.record(Eltwise(prop="backward", algorithm="abs"), {"src": x, "diff_dst": unsigned})["diff_src"]


def _reduced(tape: Tape, algorithm: ReductionAlgorithm, value: Value, p: float = 2, eps: float = 0) -> Value:
    """Reduces a value along the forward op's axes, at full precision."""
    dst = MemoryDesc(tape["dst"].desc.dims, tape.real)
    return tape.apply(Reduction(algorithm=algorithm, p=p, eps=eps, dst=dst), src=value)


def _product_gradient(tape: Tape, x: Value, gradient: Value) -> Value:
    """Multiplies the gradient by the product of the other elements. Zeros are counted and replaced by 1, so nothing
    divides by 0.
    """
    is_zero = tape.compute(x, ("eq", 0), dst=DType.BOOL)
    factors = tape.compute(x, ("add", is_zero), dst=x.desc.dtype)
    no_other_zero = tape.compute(is_zero, ("eq", _reduced(tape, "sum", is_zero)), dst=DType.BOOL)
    product = _reduced(tape, "mul", factors)
    return tape.compute(product, ("div", factors), ("mul", gradient), ("select", 0, no_other_zero), dst=x.desc)
