"""The contract of `matmul`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import FLOAT8S, FLOATS, INTEGERS, DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.attribute_rules import allow_masks
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature


class Matmul(Descriptor):
    """Multiplies matrices: `src` is `[..., M, K]`, `weights` `[..., K, N]`, and `dst` `[..., M, N]`.

        dst[..., m, n] = bias[..., m, n] + Σ src[..., m, k] · weights[..., k, n]

    All tensors have the same rank, from 2 to 12. The batch axes of both operands broadcast. To transpose an operand,
    give it a layout such as `ba` or `acb`. `dst` is row-major, and has the dtype of `src`, or f32 if `src` is an
    integer or f8.

    The operands may also be f8, or both be integers, whose products are summed exactly in 64 bits; `dst` may be an
    integer too. `scales` and `zero_points` are for `src`, `weights` and `dst`, with mask 0. The scales of `weights` may
    also vary along its last axis.
    """

    kind: Literal["matmul"] = "matmul"
    src: Memory = None
    weights: Memory = None
    bias: Memory = None
    """Broadcasts to `dst`."""
    dst: Memory = None

    _attributes = ("post_ops", "dropout", "scales", "zero_points")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"post_ops": [{"kind": "eltwise", "algorithm": "relu"}]},
        "inputs": {"src": {"data": [[1, 2]]}, "weights": {"data": [[1, -1], [2, -2]]}, "bias": {"data": [[1, 1]]}},
        "outputs": {"dst": [[6, 0]]},
    }

    def _declare(self, signature: Signature) -> None:
        operands = signature.dtypes(INTEGERS, [DType.S64], FLOAT8S)
        src = signature.source("src", operands, ranks=range(2, 13))
        rank = len(src.dims)
        weights = signature.source("weights", operands, ranks=range(rank, rank + 1))
        if src.dtype.is_floating != weights.dtype.is_floating:
            raise invalid("weights", f"matmul needs two integer operands or none, got {src.dtype} and {weights.dtype}")
        if src.dims[-1] != weights.dims[-2]:
            rule = f"matmul needs {src.dims[-1]} rows, as src is {list(src.dims)}; got {list(weights.dims)}"
            raise invalid("weights", rule)
        batch = signature.broadcast({"src": src.dims[:-2], "weights": weights.dims[:-2]}, "batch axes")
        default = MemoryDesc((*batch, src.dims[-2], weights.dims[-1]), src.dtype if src.dtype in FLOATS else DType.F32)
        dst = signature.result("dst", default, signature.dtypes(INTEGERS, [DType.S64]))
        signature.reads("src", "weights")
        if signature.has("bias"):
            signature.source("bias")
            signature.require_broadcast("bias", dst.dims)
            signature.reads("bias")
        allow_masks(self, "scales", {"src": (0,), "weights": (0, 1 << rank - 1), "dst": (0,)})
        allow_masks(self, "zero_points", {"src": (0,), "weights": (0,), "dst": (0,)})
        signature.writes("dst")
