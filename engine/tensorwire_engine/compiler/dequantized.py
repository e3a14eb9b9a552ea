"""A quantized weight as a formula. Any kernel can evaluate it, and one that knows it can unpack whole words at once."""

from __future__ import annotations

from typing import NamedTuple

from ..core.dtypes import DType
from .expression import Expr, Type, multiply_add, nodes, rounded, select, small_floor

CHUNK_BYTES, GROUP_CHUNKS = 16, (1, 2, 4, 8, 16)
"""Tensor cores take codes in chunks, of which so many may share a scale."""
_CENTRED = "centred"


class Dequantized(NamedTuple):
    """The code less the zero point. With a scale, that times the scale, rounded to the dtype of the product."""

    byte: Expr
    half: Expr | None
    """For 4-bit codes, a coordinate: 0 takes the byte's low four bits, and 1 its high four."""
    zero_point: Expr
    scale: Expr | None = None

    def formula(self, dtype: DType) -> Expr:
        code = select(self.half.equals(0), *halves_of(self.byte)) if self.half else self.byte
        centred = Expr("sub", Type.REAL, (code, self.zero_point), _CENTRED)
        return rounded(self.scale * centred, dtype) if self.scale else centred

    def is_exact_in(self, dtype: DType) -> bool:
        """Whether arithmetic in this 16-bit dtype rounds as the formula does: once, after the scale."""
        wanted = (self.scale, dtype), (self.zero_point, self.byte.data.dtype)
        return all(node.data.dtype is own for node, own in wanted if node and node.view)

    @classmethod
    def of(cls, node: Expr, dtype: DType) -> Dequantized | None:
        """The inverse of `formula`."""
        scale = None
        if node.op == f"round_{dtype}" and node.args[0].op == "mul":
            scale, node = node.args[0].args
        if node.data is not _CENTRED:
            return None
        code, zero_point = node.args
        leaves = {own.op: own for own in nodes([code])}
        return cls(leaves["load"], leaves.get("position"), zero_point, scale)


def halves_of(byte: Expr) -> list[Expr]:
    """Its low and its high four bits. Reals unpack them exactly, and faster than 64-bit integers."""
    high = small_floor(byte * (1 / 16))
    return [multiply_add(-16, high, byte), high]
