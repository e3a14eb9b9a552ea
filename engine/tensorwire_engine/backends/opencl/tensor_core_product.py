"""Fits a matrix product to NVIDIA's tensor cores: kernels/core_product.cl, or persistent_product.cl on Hopper."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...compiler.sort_scan import Book
from ...compiler.sweep import MatrixProduct, Sweep
from ...compiler.view import View
from ...core.cached import cached_property
from ...core.dtypes import DType
from .factors import Factor, Words, arranged
from .product import ProductSkeleton
from .rendering import Renderer
from .skeleton import WORDS, Recipe
from .tensor_cores import Cores
from .tensor_maps import TensorMap
from .tiles import DEFAULT_TABLE, Tile, fastest
from .tuning import Tuning

_CHUNK_BYTES, _STAGE_BYTES = 16, 128
_PANEL_COLUMNS = 64  # of an operand that is fetched along n
_LONGEST_MAPPED = 2**30  # keeps the copy engine's coordinates inside 31 bits
_PROMISED_LOCAL_BYTES = 48 * 2**10  # NVIDIA's OpenCL reports this much, though on Hopper it accepts more
_MANY_COLUMNS = 2**12
_PERSISTENT = "persistent_product"
_LONGEST_WHOLE_SUM = 2**15  # so many products of bytes fit 32 bits


class CoreProduct(ProductSkeleton):
    name = "core_product"
    includes = ("factors", "shared_tiles", "tensor_cores", "stages")
    most_lanes = 8

    def __init__(self, sweep: Sweep, tuning: Tuning, product: MatrixProduct, cores: Cores) -> None:
        super().__init__(sweep, tuning, product)
        self._given = sweep, product
        self.is_tuned, self.variant = True, cores.loop
        self._cores = cores
        self._itemsize = cores.left.itemsize
        self._words = Words(_CHUNK_BYTES // self._itemsize, may_transpose=self._itemsize == 2, may_cut=True)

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
        if tile.is_persistent:
            is_offered = self.tuning.has_tensor_maps and f"{self.variant}_{_PERSISTENT}" not in self.tuning.refused
            return is_offered and all(self._tensor_map(factor, _PANEL_COLUMNS) for factor in self.factors.values())
        if _is_large(tile) and f"large {self.variant}_{self.name}" in self.tuning.refused:
            return False
        return tile.n % _PANEL_COLUMNS == 0 or self.factors["RIGHT"].word_axis(self._words) not in self.product.n

    def _tensor_map(self, factor: Factor, side: int) -> TensorMap | None:
        """For an operand that is a plain matrix, in a tile with this side."""
        inner, axes = factor.word_axis(self._words), (*factor.side, *factor.k)
        if factor.node.op != "load" or inner is None or len(axes) > 2:
            return None
        (outer,) = set(axes) - {inner}
        row_bytes, pitch = factor.dims[inner] * self._itemsize, factor.node.data.strides[outer] * self._itemsize
        map = TensorMap(row_bytes, factor.dims[outer], side if inner in factor.k else self.depth, pitch)
        return map if pitch > 0 and max(map) < _LONGEST_MAPPED else None

    @property
    def depth(self) -> int:
        return _STAGE_BYTES // self._itemsize

    def arranged(self, book: Book) -> list[Sweep]:
        *copies, product = arranged(*self._given, self._words, self.tuning, book)
        return [*copies, *_with_aligned_columns(product, self._words.elements)]

    def recipe(self) -> Recipe:
        recipe, (tile, _) = super().recipe(), self.cut
        if not tile.is_persistent:
            return recipe._replace(has_large_tile=_is_large(tile))
        maps = map(self._tensor_map, self.factors.values(), (tile.m, tile.n))
        return recipe._replace(skeleton=_PERSISTENT, tensor_maps=tuple(filter(None, maps)))

    def inner_loop(self, renderer: Renderer) -> dict[str, object]:
        tile, _ = self.cut
        macros = {
            **self._cores.macros(),
            "item_t": WORDS[self._itemsize],
            "STAGES": tile.stages,
            "OVERLAP": int(tile.overlap),
        }
        for name, factor in self.factors.items():
            macros |= {f"{name}_{suffix}": value for suffix, value in self._fetch(renderer, factor).items()}
        transposed = not macros["LEFT_ALONG_K"], not macros["RIGHT_ALONG_K"]
        return macros | self._cores.multiplication("MULTIPLY_TILE", tile.n, transposed=transposed)

    def epilogue(self, renderer: Renderer, loaded: Sequence[View], statements: list[str]) -> dict[str, object]:
        m, n = self.product.m, self.product.n
        matrices = [view for view in loaded if view.strides[m[-1]] and len(n) == 1 and view.strides[n[0]] == 1]
        return {
            "EACH_EPILOGUE_OPERAND(DO)": " ".join(f"DO({renderer.operands[view]})" for view in loaded),
            "EACH_EPILOGUE_MATRIX(DO)": " ".join(f"DO({renderer.operands[view]})" for view in matrices),
            "RESULT": statements,
            "RESULTS_AT_ONCE": 4 if self.has_short_results else 1,
            "NARROW_RESULTS": int(all(store.view.dtype in (DType.BF16, DType.F16) for store in self.sweep.stores)),
            "ALONG_M": renderer.moving_along(m),
            "ALONG_N": renderer.moving_along(n),
        }

    def _fetch(self, renderer: Renderer, factor: Factor) -> dict[str, object]:
        assert factor.view
        axis, address = factor.word_axis(self._words), renderer.address(factor.view)
        is_inside = renderer.is_inside(factor.node, "is_due")
        return {
            "RUN": self._words.elements,
            "ALONG_K": int(axis not in factor.side),
            "FETCH": "ITEMS" if axis is None else "CUT_WORDS" if factor.dims[axis] % self._words.elements else "WORDS",
            "ADDRESS": address,
            "FORMULA": f"from = (global const item_t *){address}; is_due = {is_inside};",
        }


def _is_large(tile: Tile) -> bool:
    """A tile's stages, and later its sums, lie in local memory."""
    return max(tile.stages * (tile.m + tile.n) * _STAGE_BYTES, tile.m * (tile.n + 8) * 4) > _PROMISED_LOCAL_BYTES


def _with_aligned_columns(sweep: Sweep, lanes: int) -> list[Sweep]:
    """Splits off the last columns of a wide result, as of an odd vocabulary, so that the rest are stored as vectors."""
    product, target = MatrixProduct.find(sweep), sweep.stores[0].view
    assert product
    axis, columns = product.n[-1], sweep.dims[product.n[-1]]
    pitch = math.gcd(target.offset, *(stride for own, stride in enumerate(target.strides) if own != axis))
    if columns < _MANY_COLUMNS or columns % lanes == 0 or target.strides[axis] != 1 or pitch % lanes:
        return [sweep]

    def share(start: int, count: int) -> Sweep:
        dims = (*sweep.dims[:axis], count, *sweep.dims[axis + 1 :])
        return replace(sweep.with_views(lambda view: view.sliced(axis, start, count)), dims=dims)

    aligned = columns - columns % lanes
    return [share(aligned, columns - aligned), share(0, aligned)]
