"""The contract of `reduction`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import FLOATS, WHOLE_NUMBERS
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, Power, Real
from ..contract.signature import Signature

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
    | `any`, `all` | 1 if any element, or every one, is nonzero; else 0 |
    | `norm_lp_max` | max(S, eps)^(1/p) |
    | `norm_lp_sum` | (S + eps)^(1/p) |
    | `norm_lp_power_p_max` | max(S, eps) |
    | `norm_lp_power_p_sum` | S + eps |

    Both tensors may also be `s8`, `u8`, `s32`, `s64` or `bool`, but the norms need a floating `src`. On integers with
    no post-ops, `sum`, `mul`, `max` and `min` are exact; the others are computed in f32.

    The gradients match PyTorch's. Tied maxima or minima share the gradient evenly, as in `amax`. The gradient of `mul`
    is correct even if some elements are 0, and a norm that is 0 has a gradient of 0.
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
