"""The processor's dot products of narrow numbers.

Each takes two vectors of 32-bit words. A word holds two or four elements, and the sum of their products is added to
that word's lane of an s32 or f32 total.
"""

from __future__ import annotations

from typing import NamedTuple

from ....core.dtypes import INT8S, DType
from .code import BF16, F32, I8, I16, I32, Processor, Scalar, Value, concatenated, size_of

_U8, _S8, _BF16 = DType.U8, DType.S8, DType.BF16


class Dot(NamedTuple):
    feature: str
    """The processor must have it."""
    dtypes: tuple[DType, DType] | None
    """Of the two factors, in the instruction's order. None takes any 8-bit integers, once they are widened to 16."""
    intrinsic: str
    lanes: int
    argument: Scalar
    """The type of the lanes in which LLVM takes the factors."""

    @property
    def element(self) -> Scalar:
        return I8 if self.dtypes and _BF16 not in self.dtypes else I16

    @property
    def group(self) -> int:
        """The elements in a word."""
        return 4 // size_of(self.element)

    @property
    def total(self) -> Scalar:
        return F32 if self.argument is BF16 else I32

    def add(self, first: Value, second: Value, total: Value) -> Value:
        """Takes any whole number of registers."""
        pieces = []
        for start in range(0, total.lanes, self.lanes):
            a, b, before = (each.shuffled(range(start, start + self.lanes)) for each in (first, second, total))
            factors = a.repacked(self.argument), b.repacked(self.argument)
            if self.dtypes:
                pieces.append(total.code.call(self.intrinsic, before.raw.type, before, *factors))
            else:  # LLVM fuses the two where the processor has VNNI
                pieces.append(before + total.code.call(self.intrinsic, before.raw.type, *factors))
        return concatenated(pieces)


_FASTEST_FIRST = [
    Dot("avx512bf16", (_BF16, _BF16), "llvm.x86.avx512bf16.dpbf16ps.512", 16, BF16),
    Dot("avx512vnni", (_U8, _S8), "llvm.x86.avx512.vpdpbusd.512", 16, I32),
    Dot("avxvnni", (_U8, _S8), "llvm.x86.avx512.vpdpbusd.256", 8, I32),
    Dot("avx512bw", None, "llvm.x86.avx512.pmaddw.d.512", 16, I16),
    Dot("avx2", None, "llvm.x86.avx2.pmadd.wd", 8, I16),
    Dot("bf16", (_BF16, _BF16), "llvm.aarch64.neon.bfdot.v4f32.v8bf16", 4, BF16),
    Dot("i8mm", (_U8, _S8), "llvm.aarch64.neon.usdot.v4i32.v16i8", 4, I8),
    Dot("dotprod", (_S8, _S8), "llvm.aarch64.neon.sdot.v4i32.v16i8", 4, I8),
    Dot("dotprod", (_U8, _U8), "llvm.aarch64.neon.udot.v4i32.v16i8", 4, I8),
]


def dot_for(processor: Processor, left: DType, right: DType) -> Dot | None:
    """The instruction for factors of these dtypes, which it may take in the other order."""
    for dot in _FASTEST_FIRST:
        takes = set(dot.dtypes) == {left, right} if dot.dtypes else left in INT8S and right in INT8S
        if takes and processor.has(dot.feature):
            return dot
    return None
