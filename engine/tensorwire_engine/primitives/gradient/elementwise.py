"""The gradients of eltwise, binary and sum."""

from __future__ import annotations

from ...core.dtypes import DType
from ...core.memory import like
from ..contract.algorithms import USE_DST, BinaryAlgorithm
from ..contract.attributes import EltwisePostOp
from ..kinds.binary import Binary
from ..kinds.eltwise import Eltwise
from ..kinds.sum import Sum
from .tape import Tape, Value


def eltwise(op: Eltwise, tape: Tape) -> dict[str, Value]:
    src, gradient = tape["src"].desc, tape["diff_dst"]
    if op.algorithm in ("round", "floor", "not"):
        return {"src": tape.zeros(src)}
    if not op.dropout:
        return tape.through_backward_props()
    if op.algorithm == "linear":
        dropout = Eltwise(algorithm="linear", alpha=op.alpha, dropout=True, dst=src)
        return {"src": tape.apply(dropout, src=gradient)}
    gradient = tape.apply(Eltwise(algorithm="linear", dropout=True, dst={"dtype": tape.real}), src=gradient)
    # Dropout has changed dst, so the derivative must be computed from src.
    changes = {"prop": "backward", "algorithm": op.algorithm.removesuffix(USE_DST), "dropout": False}
    return {"src": tape.record(op.model_copy(update=changes), {"diff_dst": gradient})["diff_src"]}


def sum_(_: Sum, tape: Tape) -> dict[str, Value]:
    return {name: tape.converted(tape["diff_dst"], tape[name].desc) for name in tape.wanted}


def binary(op: Binary, tape: Tape) -> dict[str, Value]:
    return {name: _of_operand(op, name, tape) for name in tape.wanted}


def _of_operand(op: Binary, name: str, tape: Tape) -> Value:
    gradient, own, other = tape["diff_dst"], tape[name], tape["src_1" if name == "src" else "src"]
    # Terms that must still be summed over broadcast axes keep full precision.
    dst = own.desc if own.desc.dims == gradient.desc.dims else tape.real
    negate = EltwisePostOp(algorithm="neg")
    match op.algorithm, name:
        case ("add", _) | ("sub" | "remainder", "src"):
            terms = gradient
        case "sub", _:
            if dst is tape.real:
                gradient = tape.summed(gradient, like(own.desc, dtype=dst))
            terms = tape.compute(gradient, negate, dst=own.desc)
        case ("mul", _) | ("div", "src"):
            terms = tape.compute(gradient, ("mul" if op.algorithm == "mul" else "div", other), dst=dst)
        case "div", _:
            terms = tape.compute(other, ("div", own), ("div", own), ("mul", gradient), negate, dst=dst)
        case "remainder", _:
            terms = tape.compute(other, ("floor_div", own), ("mul", gradient), negate, dst=dst)
        case "pow", "src":
            is_varying = tape.compute(other, ("ne", 0), dst=DType.BOOL)
            lowered = tape.compute(other, ("sub", 1))
            terms = tape.compute(
                own, ("pow", lowered), ("mul", other), ("mul", gradient), ("select", 0, is_varying), dst=dst
            )
        case "pow", _:
            is_varying = tape.compute(own, ("ge", 0), EltwisePostOp(algorithm="not"), dst=DType.BOOL)
            # 0 to a power ≥ 0 has a zero derivative.
            is_varying = tape.compute(is_varying, ("or", other), dst=DType.BOOL)
            logarithm = tape.compute(other, EltwisePostOp(algorithm="log"))
            terms = tape.compute(
                other, ("pow", own), ("mul", logarithm), ("select", 0, is_varying), ("mul", gradient), dst=dst
            )
        case "atan2", _:
            first, second = (tape.compute(operand, ("mul", operand)) for operand in (own, other))
            radius = tape.compute(first, ("add", second))
            is_away = tape.compute(radius, ("ne", 0), dst=DType.BOOL)  # the origin has no gradient, as in PyTorch
            signed = [negate] * (name == "src_1")
            terms = tape.compute(other, ("div", radius), ("select", 0, is_away), ("mul", gradient), *signed, dst=dst)
        case "max" | "min", _:
            loses: BinaryAlgorithm = "lt" if op.algorithm == "max" else "gt"
            counts = tape.compute(own, (loses, other), EltwisePostOp(algorithm="not"), dst=DType.BOOL)
            halve_ties = EltwisePostOp(algorithm="linear", alpha=-0.5, beta=1)
            terms = tape.compute(own, ("eq", other), halve_ties, ("mul", gradient), ("select", 0, counts), dst=dst)
        case "select", "src":
            terms = tape.compute(gradient, ("select", 0, tape["src_2"]), dst=dst)
        case "select", _:
            terms = tape.compute(tape.constant(0, gradient), ("select", gradient, tape["src_2"]), dst=dst)
        case _:
            return tape.zeros(own.desc)
    return tape.summed(terms, own.desc)
