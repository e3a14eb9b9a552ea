"""Fits a matrix product to kernels/product.cl, which any GPU runs."""

from __future__ import annotations

from ...compiler.expression import Type
from ...core.cached import cached_property
from ...core.dtypes import DType
from .factors import Factor, Words
from .product import ProductSkeleton
from .rendering import C_TYPES, Renderer, stored_type, widened
from .skeleton import WORDS
from .tiles import DEFAULT_TABLE, PLAIN_TILE, Tile, fastest

_WORDS = Words(4)
_WIDE_TILE = PLAIN_TILE._replace(depth=8, resident=2)  # 64-bit sums fit the 32 KiB of local memory that every GPU has

# A chain of f32 additions drifts, so k is cut where that costs little memory.
_LONGEST_CHAIN, _LONGEST_TUNED_CHAIN = 2**10, 2**12
_CHEAP_PARTIAL_SUMS = 2**23


class PortableProduct(ProductSkeleton):
    name = "product"
    includes = ("factors",)
    most_lanes = 4
    work_per_element = 2**8

    @cached_property
    def cut(self) -> tuple[Tile, int]:
        timings = self.tuning.tiles["portable"]
        if not (self._sums_in_f32 and self.is_tuned):
            timings = {PLAIN_TILE if self._sums_in_f32 else _WIDE_TILE: DEFAULT_TABLE["portable"][PLAIN_TILE]}
        longest = _LONGEST_TUNED_CHAIN if self.is_tuned else _LONGEST_CHAIN
        fewest_parts = max(min(self.shape.k // longest, _CHEAP_PARTIAL_SUMS // self.sweep.rows), 1)
        return fastest(self.shape, timings, self.tuning.compute_units, fewest_parts)

    @property
    def depth(self) -> int:
        return self.cut[0].depth

    @property
    def _sums_in_f32(self) -> bool:
        """The tile for 64-bit sums is too small to give every work-item a vector load."""
        return self.product.node.type.dtype(self.sweep.real) is DType.F32

    def inner_loop(self, renderer: Renderer) -> dict[str, object]:
        type = self.product.node.type
        macros: dict[str, object] = {
            "sum_t": C_TYPES[type],
            "MULTIPLY_ADD(a, b, c)": "mad(a, b, c)" if type is Type.REAL else "((ulong)a * b + c)",
            "TEAMS": self.cut[0].teams,
            "UNROLLED_RESULTS": "UNROLLED" if self.is_tuned and self.has_short_results else '_Pragma("unroll 1")',
        }
        for name, factor in self.factors.items():
            macros |= {f"{name}_{suffix}": value for suffix, value in self._fetch(renderer, factor).items()}
        return macros

    def _fetch(self, renderer: Renderer, factor: Factor) -> dict[str, object]:
        node, view = factor.node, factor.view
        if not view:
            return {"RUN": 1, "FORMULA": ["if (is_due) {", *renderer.assignment("factor[0]", node, {}), "}"]}
        guard, item = f"if ({renderer.is_inside(node, 'is_due')})", renderer.address(view)
        axis = factor.word_axis(_WORDS) if self.is_tuned and self._sums_in_f32 else None
        if axis is None:
            return {"RUN": 1, "FORMULA": f"{guard} factor[0] = {widened(node, f'*{item}')};"}
        word = WORDS[_WORDS.elements * view.dtype.itemsize]
        formula_of_word = f"{guard} READ_WORD({stored_type(view.dtype)}, {word}, {item})"
        return {"RUN": _WORDS.elements, "ALONG_K": int(axis in factor.k), "FORMULA": formula_of_word}
