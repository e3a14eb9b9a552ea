"""Writes the tensor cores' instructions, whose text depends on their types and width, for kernels/tensor_cores.cl."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...core.dtypes import DType
from .tiles import Loop

STEP_BYTES = 32
_PTX_TYPES = {DType.BF16: "bf16", DType.F16: "f16", DType.F32: "tf32", DType.S8: "s8", DType.U8: "u8"}


class Cores(NamedTuple):
    """One generation's instructions for factors of two dtypes."""

    loop: Loop
    left: DType
    right: DType

    @property
    def exist(self) -> bool:
        are_alike = self.left is self.right or not (self.left.is_floating or self.right.is_floating)
        return are_alike and self.left in _PTX_TYPES and self.right in _PTX_TYPES

    def macros(self) -> dict[str, object]:
        """What every kernel needs."""
        return {
            "WGMMA": int(self.loop == "wgmma"),
            "sum_t": "float" if self.left.is_floating else "int",
            "SUM_REGISTER": '"+f"' if self.left.is_floating else '"+r"',
            **({"MMA(sums, a, b)": self._mma()} if self.loop == "mma" else {}),
        }

    def multiplication(
        self, name: str, width: int, *, is_held: bool = False, transposed: tuple[bool, bool] = (False, False)
    ) -> dict[str, object]:
        """The macro that `MULTIPLY` takes, or `MULTIPLY_HELD`, for 64 rows of `width` sums."""
        if self.loop != "wgmma":
            return {}
        count = width // 2
        left = [f'"r"(a[{i}])' for i in range(4)] if is_held else ['"l"(a)']
        right = count + len(left)
        operands = [_vector(range(count)), _vector(range(count, right)) if is_held else f"%{count}", f"%{right}", "p"]
        if self.left.is_floating:
            operands += ["1", "1"]  # neither factor is negated
        if self.left.itemsize == 2:
            operands += [str(int(flag)) for flag in transposed[is_held:]]
        shape = f"m64n{width}k{STEP_BYTES // self.left.itemsize}"
        instruction = f"wgmma.mma_async.sync.aligned.{shape}.{self._types()} {', '.join(operands)};"
        text = f"//sm_90a {{ .reg .pred p; setp.ne.b32 p, %{right + 1}, 0; {instruction} }}"
        inputs = ", ".join([*left, '"l"(b)', '"r"(adds)'])
        return {f"{name}(sums, a, b, adds)": f'asm volatile("{text}" : {_sums(count)} : {inputs})'}

    def _mma(self) -> str:
        types = self._types()
        instruction = f"mma.sync.aligned.m16n8k{STEP_BYTES // self.left.itemsize}.row.col.{types}.{types[:3]}"
        operands = ", ".join(map(_vector, [range(4), range(4, 8), range(8, 10), range(4)]))
        inputs = ", ".join(f'"r"({name}[{i}])' for name, count in [("a", 4), ("b", 2)] for i in range(count))
        return f'asm volatile("{instruction} {operands};" : {_sums(4)} : {inputs})'

    def _types(self) -> str:
        return ".".join(["f32" if self.left.is_floating else "s32", _PTX_TYPES[self.left], _PTX_TYPES[self.right]])


def _vector(operands: Iterable[int]) -> str:
    return "{" + ", ".join(f"%{operand}" for operand in operands) + "}"


def _sums(count: int) -> str:
    return ", ".join(f"SUM_REGISTER(sums[{i}])" for i in range(count))
