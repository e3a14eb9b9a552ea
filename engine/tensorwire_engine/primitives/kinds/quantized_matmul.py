"""The contract of `quantized_matmul`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import FLOATS, INT8S, DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature

_MATRIX = range(2, 3)


class QuantizedMatmul(Descriptor):
    """Multiplies floating activations by 8-bit or 4-bit weights. `src` is `[M, K]`, and `dst` `[M, N]`.

        dst[m, n] = bias[n] + Σ src[m, k] · weight_scales[n, k / G] · (q[n, k] − weight_zero_points[n, k / G])

    Each row of the integers q is cut into groups of G, which follows from the dims of `weight_scales`. With 8 `bits`,
    `weights` is q. With 4, it is u8 `[N, K / 2]`, and G is even: byte j of a group holds the group's element j in its
    low four bits, and its element j + G / 2 in the high four.

    With a bf16 or f16 `src`, each weight may be rounded to that dtype after its scale, so that tensor cores can
    multiply it. They unpack the weights in registers, for up to 128 rows, if a group takes 16, 32, 64, 128 or 256 bytes
    and its scale has the dtype of `src`, or if 8-bit weights have one group; zero points must have the dtype of
    `weights`. Otherwise, more than 8 such rows first expand the weights into the scratchpad.
    """

    kind: Literal["quantized_matmul"] = "quantized_matmul"
    bits: Literal[4, 8] = 8
    src: Memory = None
    weights: Memory = None
    weight_scales: Memory = None
    """`[N, K / G]`."""
    weight_zero_points: Memory = None
    """Optional, `[N, K / G]`. Without it, the zero point is 0 for s8, and half the range for u8: 128, or 8."""
    bias: Memory = None
    """Optional, `[N]`."""
    dst: Memory = None
    """Row-major, with the dtype of `src`, by default."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"bits": 4},
        "inputs": {
            "src": {"data": [[1, 10, 100, 1000]]},
            "weights": {"data": [[0x21, 0x43]], "dtype": "u8"},
            "weight_scales": {"data": [[2]]},
            "weight_zero_points": {"data": [[1]], "dtype": "u8"},
            "bias": {"data": [0.5]},
        },
        "outputs": {"dst": [[6240.5]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {
            "kind": "quantized_matmul",
            "src": {"dims": [5, 12]},
            "weights": {"dims": [7, 12], "dtype": "s8"},
            "weight_scales": {"dims": [7, 3]},
        }
    ]

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ranks=_MATRIX)
        weights = signature.source("weights", INT8S if self.bits == 8 else [DType.U8], ranks=_MATRIX)
        (rows, inputs), (outputs, row_bytes) = src.dims, weights.dims
        if row_bytes * 8 != inputs * self.bits or not inputs:
            rule = f"quantized_matmul needs rows of K · {self.bits} / 8 bytes, for a K from 1; src has K = {inputs}"
            raise invalid("weights", f"{rule}, and the rows have {row_bytes}")
        scales = signature.source("weight_scales", ranks=_MATRIX).dims
        if scales[0] != outputs or not scales[1] or row_bytes % scales[1]:
            rule = f"quantized_matmul needs [{outputs}, a divisor of {row_bytes}]"
            raise invalid("weight_scales", f"{rule}, got {list(scales)}")
        signature.reads("src", "weights", "weight_scales")
        for name, dims, dtypes in [("weight_zero_points", scales, (*FLOATS, *INT8S)), ("bias", (outputs,), FLOATS)]:
            if signature.has(name):
                if (given := signature.source(name, dtypes).dims) != dims:
                    raise invalid(name, f"quantized_matmul needs dims {list(dims)}, got {list(given)}")
                signature.reads(name)
        signature.result("dst", MemoryDesc([rows, outputs], src.dtype))
        signature.writes("dst")
