"""Fits a matrix product to kernels/core_product.cl, which runs on NVIDIA's tensor cores."""

from __future__ import annotations

import math
from functools import cached_property

from ...compiler.sort_scan import Book
from ...compiler.sweep import MatrixProduct, Sweep
from ...core.dtypes import DType
from .factors import Factor, Words, arranged
from .product import ProductSkeleton
from .rendering import Renderer
from .skeleton import WORDS, Recipe
from .tensor_cores import Cores
from .tiles import DEFAULT_TABLE, Tile, fastest
from .tuning import Tuning

_CHUNK_BYTES, _STAGE_BYTES = 16, 128
_PANEL_COLUMNS = 64  # of an operand that is fetched along n
_PERSISTENT = "persistent_product"
_LONGEST_WHOLE_SUM = 2**15  # so many products of bytes fit 32 bits


class CoreProduct(ProductSkeleton):
    name = "core_product"
    includes = ("factors", "sheets", "cores", "stages")
    most_lanes = 8

    def __init__(self, sweep: Sweep, tuning: Tuning, product: MatrixProduct, cores: Cores) -> None:
        super().__init__(sweep, tuning, product)
        self._given = sweep, product
        self.is_tuned, self.variant = True, cores.loop
        self._cores = cores
        self._itemsize = cores.left.itemsize
        self._words = Words(_CHUNK_BYTES // self._itemsize, may_turn=self._itemsize == 2, may_cut=True)

    @classmethod
    def find(cls, sweep: Sweep, product: MatrixProduct, tuning: Tuning) -> CoreProduct | None:
        left, right = (factor.view for factor in Factor.both(sweep, product))
        loop = tuning.cores_for(cls.name, math.prod(sweep.dims))
        if not (loop and left and right) or (left.dtype is DType.F32 and sweep.is_strict):
            return None
        cores = Cores(loop, left.dtype, right.dtype)
        return cls(sweep, tuning, product, cores) if cores.exist else None

    @cached_property
    def cut(self) -> tuple[Tile, int]:
        fewest_parts = 1 if self._cores.left.is_floating else -(-self.shape.k // _LONGEST_WHOLE_SUM)
        tables = (self.tuning.tiles, DEFAULT_TABLE)  # a measured table may have no tile that fits
        fitting = ({tile: own for tile, own in table[self._cores.loop].items() if self._fits(tile)} for table in tables)
        timings = next(filter(None, fitting))
        return fastest(self.shape, timings, self.tuning.compute_units, fewest_parts, self.depth)

    def _fits(self, tile: Tile) -> bool:
        left, right = (factor.word_axis(self._words) for factor in self.factors.values())
        if tile.is_persistent:  # its producer only has asynchronous copies
            return None not in (left, right) and f"{self.variant}_{_PERSISTENT}" not in self.tuning.refused
        return tile.n % _PANEL_COLUMNS == 0 or right not in self.product.n

    @property
    def depth(self) -> int:
        return _STAGE_BYTES // self._itemsize

    def arranged(self, book: Book) -> list[Sweep]:
        return arranged(*self._given, self._words, self.tuning, book)

    def recipe(self) -> Recipe:
        recipe = super().recipe()
        return recipe._replace(skeleton=_PERSISTENT) if self.cut[0].is_persistent else recipe

    def inner_loop(self, renderer: Renderer) -> dict[str, object]:
        tile, _ = self.cut
        macros = {
            **self._cores.macros(),
            "item_t": WORDS[self._itemsize],
            "STAGES": tile.stages,
            "FETCHERS": "CREW" if tile.is_persistent else "GROUP",
            "OVERLAP": int(tile.overlap),
            "UNROLLED_RESULTS": f'_Pragma("unroll {4 if self.has_short_results else 1}")',
        }
        for name, factor in self.factors.items():
            macros |= {f"{name}_{suffix}": value for suffix, value in self._fetch(renderer, factor).items()}
        turned = not macros["LEFT_ALONG_K"], not macros["RIGHT_ALONG_K"]
        return macros | self._cores.multiplication("MULTIPLY_TILE", tile.n, turned=turned)

    def _fetch(self, renderer: Renderer, factor: Factor) -> dict[str, object]:
        assert factor.view
        axis, address = factor.word_axis(self._words), renderer.address(factor.view)
        is_inside = renderer.is_inside(factor.node, "is_due")
        return {
            "RUN": self._words.elements,
            "ALONG_K": int(axis not in factor.side),
            "FETCH": "ITEMS" if axis is None else "CUT_WORDS" if factor.dims[axis] % self._words.elements else "WORDS",
            "FORMULA": f"from = (global const item_t *){address}; is_due = {is_inside};",
        }
