from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ...core.dtypes import FLOATS, WHOLE_NUMBERS, DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.attributes import EltwisePostOp
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, Power, Real
from ..contract.signature import Signature
from .broadcast import Broadcast
from .eltwise import Eltwise

if TYPE_CHECKING:
    from ..gradient import Step, Tape, Value

ReductionAlgorithm = Literal[
    "sum", "mul", "max", "min", "mean", "any", "all",
    "norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum",
]  # fmt: skip


class Reduction(Descriptor):
    """Reduces `src`, of rank 1 to 12, along each axis on which `dst.dims` has a 1.

    `dst.dims` is required. `dst` is row-major, with the dtype of `src`. An axis of size 0 cannot be reduced. With S the
    sum of the magnitudes to the power `p`:

    | `algorithm` | `dst` |
    |---|---|
    | `sum`, `mul`, `max`, `min` | as named; NaN if any element is |
    | `mean` | sum / count |
    | `any`, `all` | 1 if any element, or every one, is other than 0; else 0 |
    | `norm_lp_max` | max(S, eps)^(1/p) |
    | `norm_lp_sum` | (S + eps)^(1/p) |
    | `norm_lp_power_p_max` | max(S, eps) |
    | `norm_lp_power_p_sum` | S + eps |

    Both tensors may also be `s8`, `u8`, `s32`, `s64` or `bool`, but the norms need a floating `src`. Between whole
    numbers and with no post-ops, `sum`, `mul`, `max` and `min` are exact; the others are computed in f32.

    The gradients are PyTorch's: equal extremes share theirs evenly, as in `amax`; that of `mul` is right where elements
    are 0; and that of a norm of 0 is 0.
    """

    kind: Literal["reduction"] = "reduction"
    algorithm: ReductionAlgorithm
    p: Power = 2.0
    """The power of a norm."""
    eps: Real = 0.0
    """A norm's floor (`_max`) or addend (`_sum`)."""
    src: Memory = None
    dst: Memory = None

    _attributes = ("post_ops",)
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"algorithm": "mean", "dst": {"dims": [2, 1]}},
        "inputs": {"src": {"data": [[1, 2, 3], [4, 5, 6]]}},
        "outputs": {"dst": [[2], [5]]},
    }

    def _declare(self, signature: Signature) -> None:
        dtypes = signature.dtypes(WHOLE_NUMBERS)
        src = signature.source("src", FLOATS if self.algorithm.startswith("norm") else dtypes, ranks=range(1, 13))
        dst = signature.result("dst", MemoryDesc(signature.requested_dims("dst"), src.dtype), dtypes)
        signature.require_broadcast("dst", src.dims)
        if (0, 1) in zip(src.dims, dst.dims, strict=True):
            raise invalid("dst", f"reduction cannot reduce an axis of size 0: {list(src.dims)} to {list(dst.dims)}")
        signature.reads("src")
        signature.writes("dst")

    def _gradient(self, tape: Tape) -> dict[str, Value]:
        x, gradient = tape["src"], tape["diff_dst"]
        match self.algorithm:
            case "sum" | "mean":
                if self.algorithm == "mean":
                    sizes = zip(x.desc.dims, gradient.desc.dims, strict=True)
                    gradient = tape.compute(gradient, ("div", math.prod(dim for dim, kept in sizes if dim != kept)))
                result = tape.apply(Broadcast(dst=x.desc), src=gradient)
            case "max" | "min":
                is_extreme = tape.compute(x, ("eq", self._unrounded(tape)), dst=DType.BOOL)
                share = tape.compute(gradient, ("div", _reduced(tape, "sum", is_extreme)))
                result = tape.compute(is_extreme, ("mul", share), dst=x.desc)
            case "mul":
                result = _product_gradient(tape, x, gradient)
            case "any" | "all":
                result = tape.zeros(x.desc)
            case _:
                result = self._norm_gradient(tape, x, gradient)
        return {"src": result}

    def _unrounded(self, tape: Tape) -> Value:
        """`dst`, or its value computed again if storing it has lost digits."""
        exact = (tape.real, tape["src"].desc.dtype) if self.algorithm in ("max", "min") else (tape.real,)
        if tape["dst"].desc.dtype in exact:
            return tape["dst"]
        return _reduced(tape, self.algorithm, tape["src"], p=self.p, eps=self.eps)

    def _norm_gradient(self, tape: Tape, x: Value, gradient: Value) -> Value:
        """g · sign(x) · (|x| / norm)^(p − 1); without the root, g · sign(x) · p · |x|^(p − 1)."""
        if self.algorithm.endswith("max") and self.eps > 0:
            powers = _reduced(tape, "norm_lp_power_p_sum", x, p=self.p)
            gradient = tape.compute(gradient, ("select", 0, tape.compute(powers, ("ge", self.eps), dst=DType.BOOL)))
        relative: list[Step]
        if "power_p" in self.algorithm:
            relative, factor = [], self.p
        else:
            norm = self._unrounded(tape)
            relative, factor = [("div", tape.compute(norm, ("eq", 0), ("add", norm)))], 1
        if self.p == 2:
            return tape.compute(
                x, *relative, ("mul", gradient), EltwisePostOp(algorithm="linear", alpha=factor), dst=x.desc
            )
        power = EltwisePostOp(algorithm="pow", alpha=factor, beta=self.p - 1)
        unsigned = tape.compute(x, EltwisePostOp(algorithm="abs"), *relative, power, ("mul", gradient))
        return tape.record(Eltwise(prop="backward", algorithm="abs"), {"src": x, "diff_dst": unsigned})["diff_src"]


def _reduced(tape: Tape, algorithm: ReductionAlgorithm, value: Value, p: float = 2, eps: float = 0) -> Value:
    """Along the axes of the forward op, and not rounded."""
    dst = MemoryDesc(tape["dst"].desc.dims, tape.real)
    return tape.apply(Reduction(algorithm=algorithm, p=p, eps=eps, dst=dst), src=value)


def _product_gradient(tape: Tape, x: Value, gradient: Value) -> Value:
    """The product of the other elements, with no division by 0: zeros are counted, and multiplied as ones."""
    is_zero = tape.compute(x, ("eq", 0), dst=DType.BOOL)
    factors = tape.compute(x, ("add", is_zero), dst=x.desc.dtype)
    no_other_zero = tape.compute(is_zero, ("eq", _reduced(tape, "sum", is_zero)), dst=DType.BOOL)
    product = _reduced(tape, "mul", factors)
    return tape.compute(product, ("div", factors), ("mul", gradient), ("select", 0, no_other_zero), dst=x.desc)
