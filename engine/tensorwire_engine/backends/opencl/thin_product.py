"""Fits a product of a few rows with large weights, plain or quantized, to kernels/thin_product.cl."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...compiler.dequantized import CHUNK_BYTES, GROUP_CHUNKS, Dequantized
from ...compiler.expression import DOT, Expr
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.dtypes import DType
from .rendering import Renderer
from .skeleton import GROUP, Loop, Recipe, Side, Skeleton, power_of_two_above
from .tensor_cores import Cores
from .tuning import Tuning

_BAND, _OCTET = 16, 8  # the outputs and the rows of one mma instruction
_MOST_OCTETS = 4
_LONGEST_SUM = 16  # in terms for each output; beyond that, too few work-groups would share the weights
_FEW_ROWS, _MOST_ROWS, _SMALL_WEIGHTS = 16, 32, 2**23
"""Every work-group reads all the rows. For more than a few, that pays only where the weights have few elements."""


class _Shape(NamedTuple):
    """Of a work-group. Each one below was the fastest on the layers of Llama 1B and 8B, on an H100."""

    warps: int
    bands: int
    src_steps: int
    resident: int


_PLAIN = _Shape(warps=8, bands=1, src_steps=4, resident=2)
_QUANTIZED = _Shape(warps=4, bands=1, src_steps=4, resident=3)
_QUANTIZED_OCTETS = _Shape(warps=4, bands=2, src_steps=1, resident=2)


class _Factors(NamedTuple):
    """Those of one sum."""

    src: View
    weights: View
    codes: Dequantized | None

    @classmethod
    def find(cls, total: Expr) -> _Factors | None:
        if total.data is not DOT or total.args[0].op != "mul":
            return None
        src, other = sorted(total.args[0].args, key=lambda own: own.data.elements if own.op == "load" else math.inf)
        if src.op != "load" or (dtype := src.data.dtype) not in (DType.BF16, DType.F16):
            return None
        if other.op == "load":
            return cls(src.data, other.data, None) if other.data.dtype is dtype else None
        codes = Dequantized.of(other, dtype)
        return cls(src.data, codes.byte.data, codes) if codes and codes.is_exact_in(dtype) else None

    @property
    def half_axes(self) -> tuple[int, ...]:
        """For 4-bit weights, the axis that picks a half of each byte."""
        return (self.codes.half.data.strides.index(1),) if self.codes and self.codes.half else ()

    @property
    def scale_and_zero_point(self) -> tuple[Expr | None, Expr | None]:
        return (self.codes.scale, self.codes.zero_point) if self.codes else (None, None)

    @property
    def is_scaled(self) -> bool:
        return bool(self.codes and self.codes.scale)

    def arguments(self, renderer: Renderer) -> str:
        """As EACH_SUM passes them."""

        def value(node: Expr | None) -> object:
            return f"OF_GROUP({renderer.operands[node.data]})" if node and node.view else node.data if node else 0

        return ", ".join(map(str, [renderer.operands[self.weights], *map(value, self.scale_and_zero_point)]))


class ThinProduct(Skeleton):
    name = "thin_product"
    includes = ("shared_tiles", "tensor_cores")

    def __init__(self, sweep: Sweep, tuning: Tuning, sums: list[_Factors]) -> None:
        super().__init__(sweep, tuning)
        self._sums, first = sums, sums[0]
        self._output_axes = [axis for axis in sweep.kept if not first.src.strides[axis]]
        self._row_axes = [axis for axis in sweep.kept if first.src.strides[axis]]
        self._chunk_axes = sorted({*sweep.reduced} - {*first.half_axes}, key=first.weights.strides.__getitem__)
        self._outputs, self._rows = sweep.size(self._output_axes), sweep.size(self._row_axes)
        self._chunk = CHUNK_BYTES // first.weights.dtype.itemsize

    @classmethod
    def find(cls, sweep: Sweep, tuning: Tuning) -> ThinProduct | None:
        sums = list(filter(None, map(_Factors.find, sweep.reductions))) if tuning.cores else []
        forms = {(own.src, own.weights.dtype, own.half_axes, own.is_scaled) for own in sums}
        if len(forms) != 1 or len(sums) < len(sweep.reductions):
            return None
        skeleton = cls(sweep, tuning, sums)
        return skeleton if skeleton.is_tuned and skeleton._is_fastest() and skeleton._fits() else None

    def _is_fastest(self) -> bool:
        """No other kernel unpacks weights as fast. Two sums come from a gated layer of one row."""
        rows, length = self._rows, self.sweep.row_length
        if self._sums[0].codes:
            return len(self._sums) <= (2 if rows == 1 else 1)
        if len(self._sums) > 1 or self._outputs < max(self.tuning.thin_outputs, length // _LONGEST_SUM):
            return False
        if rows == 1:  # `reduce` is as fast while its registers hold a whole row of the weights
            return length > self.tuning.row_steps * GROUP * self._chunk
        return rows <= (_MOST_ROWS if self._outputs * length <= _SMALL_WEIGHTS else _FEW_ROWS)

    def _fits(self) -> bool:
        sweep, first = self.sweep, self._sums[0]
        if not (len(self._output_axes) == 1 and len(self._row_axes) <= 1 and self._chunk_axes):
            return False
        inner, *groups = self._chunk_axes
        chunks, rest = divmod(sweep.dims[inner], self._chunk)
        has_whole_chunks = not rest and (chunks in GROUP_CHUNKS if first.is_scaled else len(sweep.reduced) == 1)
        weights = [own.weights for own in self._sums]
        per_group = [node.data for own in self._sums for node in own.scale_and_zero_point if node and node.view]
        return (
            has_whole_chunks
            and all(sweep.is_per_row(store.view) for store in sweep.stores)
            and self._is_dense(first.src, [inner, *first.half_axes, *groups])
            and all(self._is_dense(view, self._chunk_axes) for view in weights)
            and all(self._is_dense(view, groups) for view in per_group)
            and all(map(self._is_aligned, [first.src, *weights]))
            and not any(view.strides[axis] for view in (*weights, *per_group) for axis in self._row_axes)
        )

    def _is_dense(self, view: View, axes: list[int]) -> bool:
        """Along these axes, innermost first. It must not move along the rest of k."""
        strides = {axis: self.sweep.size(axes[:place]) for place, axis in enumerate(axes)}
        return all(view.strides[axis] == strides.get(axis, 0) for axis in self.sweep.reduced)

    def _is_aligned(self, view: View) -> bool:
        starts = math.gcd(view.offset, *(view.strides[axis] for axis in self.sweep.kept))
        return starts * view.dtype.itemsize % CHUNK_BYTES == 0

    def recipe(self) -> Recipe:
        sweep, first = self.sweep, self._sums[0]
        octets = min(power_of_two_above(-(-self._rows // _OCTET)), _MOST_OCTETS)
        shape = _PLAIN if not first.codes else _QUANTIZED if octets == 1 else _QUANTIZED_OCTETS
        self.group, self.resident = 32 * shape.warps, shape.resident
        self.lines, self.lanes = (Side(axes[0] if axes else None) for axes in (self._output_axes, self._row_axes))
        sizes = {
            "rows": self._rows,
            "outputs": self._outputs,
            "chunks": sweep.size(self._chunk_axes) // self._chunk,
            "row_tiles": -(-self._rows // (octets * _OCTET)),
        }
        renderer, known = self.renderer(), {total: f"sum[{index}]" for index, total in enumerate(sweep.reductions)}
        result_loads = renderer.loads(renderer.loaded([store.value for store in sweep.stores], known))
        defines = {
            **Cores("mma", first.src.dtype, first.src.dtype).macros(),
            "SRC": renderer.operands[first.src],
            "IS_BF16": int(first.src.dtype is DType.BF16),
            "BITS": 4 if first.half_axes else 8 * first.weights.dtype.itemsize,
            "IS_SIGNED": int(first.weights.dtype is DType.S8),
            "GROUP_CHUNKS": sweep.dims[self._chunk_axes[0]] // self._chunk if first.is_scaled else 0,
            "SUMS": len(self._sums),
            "EACH_SUM(DO)": [f"DO({index}, {own.arguments(renderer)})" for index, own in enumerate(self._sums)],
            "BANDS": shape.bands,
            "OCTETS": octets,
            "SRC_STEPS": shape.src_steps,
            "RESULT": [*result_loads, *renderer.tile(sweep.stores, known)],
        }
        groups = -(-self._outputs // (shape.bands * _BAND)) * sizes["row_tiles"]
        return self.assemble(renderer, defines, sizes, [Loop(0, extent=1, step=0)], groups)  # a table needs a loop
