"""The base class of the matrix products' skeletons, whatever their inner loop: see kernels/factors.cl."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, cast

from ...compiler.expression import WindowedTerm
from ...compiler.sweep import MatrixProduct, Sweep
from ...compiler.view import View
from ...core.cached import cached_property
from .factors import Factor, linearized
from .rendering import Renderer, widened
from .skeleton import Loop, Recipe, Side, Skeleton
from .tiles import Shape, Tile
from .tuning import Tuning

_GENERAL_RANK = 4
_LONGEST_UNROLLED_RESULT = 48  # nodes; each of a work-item's results gets its own copy of them


class ProductSkeleton(Skeleton):
    most_lanes: ClassVar[int]

    def __init__(self, sweep: Sweep, tuning: Tuning, product: MatrixProduct) -> None:
        super().__init__(linearized(sweep, (product.left, product.right)), tuning)
        self.product = cast(MatrixProduct, MatrixProduct.find(self.sweep))
        self.factors = dict(zip(("LEFT", "RIGHT"), Factor.both(self.sweep, self.product), strict=True))
        self.shape = Shape(*map(sweep.size, (product.batch, product.m, product.n, product.k)))
        self.has_short_results = len(sweep.nodes) <= _LONGEST_UNROLLED_RESULT

    @cached_property
    @abstractmethod
    def cut(self) -> tuple[Tile, int]:
        """The tile, and into how many parts to cut k."""

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @abstractmethod
    def inner_loop(self, renderer: Renderer) -> Mapping[str, object]:
        """The macros that its own kernel file asks for."""

    def epilogue(self, renderer: Renderer, loaded: Sequence[View], statements: list[str]) -> dict[str, object]:
        """The macros that finish a vector of sums, by `statements` on the tiles of the `loaded` operands."""
        return {"RESULT": [*renderer.loads(loaded), *statements]}

    def best_parts(self) -> int:
        return self.cut[1]

    def largest_index(self) -> int:
        return max(self.shape) * 2  # the last part may reach as far past the end as it is long

    def recipe(self) -> Recipe:
        tile, _ = self.cut
        self.group, self.resident = tile.group, tile.resident * self.is_tuned
        self.lanes = self._result_lanes()
        sweep, product, shape, renderer = self.sweep, self.product, self.shape, self.renderer()
        sides = dict(zip("MNK", self._side_loops(), strict=True))
        sizes = {
            "m": shape.m,
            "n": shape.n,
            "k": shape.k,
            "part_length": -(-shape.k // (sweep.parts * self.depth)) * self.depth,
            "m_tiles": -(-shape.m // tile.m),
            "n_tiles": -(-shape.n // tile.n),
            "batches": shape.batches,
            "all_tiles": shape.tiles(tile) * sweep.parts,
            "batch_rank": len(product.batch),
            **{f"{name.lower()}_along_k": int(factor.runs_along_k) for name, factor in self.factors.items()},
        }
        known = {product.node: "sum[lane]"}
        loaded = renderer.loaded([store.value for store in sweep.stores], known)
        defines = {
            **{f"{name}_RANK": len(loops) for name, loops in sides.items()},
            "LEFT_SIDE": tile.m,
            "RIGHT_SIDE": tile.n,
            "DEPTH": self.depth,
            **self.epilogue(renderer, loaded, renderer.tile(sweep.stores, known)),
            **self._windowed_term(renderer),
            **self.inner_loop(renderer),
        }
        loops = [*itertools.chain(*sides.values()), *self._loops(product.batch)]
        groups = min(sizes["all_tiles"], self.tuning.compute_units) if tile.is_persistent else sizes["all_tiles"]
        return self.assemble(renderer, defines, sizes, loops, groups, ["batch_rank", "left_along_k", "right_along_k"])

    def _windowed_term(self, renderer: Renderer) -> dict[str, str]:
        """For a convolution, the macros with which SUM_WITHOUT_PADDING reads one term."""
        if not (term := WindowedTerm.of(self.product.node.args[0])):
            return {}
        factors = (widened(factor, f"*{renderer.address(factor.data)}") for factor in term)
        return {"IS_TERM_INSIDE": renderer.is_inside(term.window, "true"), "TERM": "(real){} * {}".format(*factors)}

    def _result_lanes(self) -> Side:
        """Results are stored as vectors, unless an operand is a formula: that is rendered for single elements."""
        axis, target = self.product.n[-1], self.sweep.stores[0].view
        if not (self.is_tuned and target.strides[axis] == 1 and all(factor.view for factor in self.factors.values())):
            return Side()
        return Side(axis, math.gcd(self.widest(axis, [target]).size, self.most_lanes))

    def _loops(self, axes: tuple[int, ...]) -> list[Loop]:
        return [Loop(axis, self.sweep.dims[axis]) for axis in reversed(axes)]

    def _side_loops(self) -> list[list[Loop]]:
        """The loops over m, n and k. A general kernel pads them to one of two fixed ranks.

        PoCL takes exponential time to compile a kernel that has barriers and many loops of unknown length.
        """
        sides = [self._loops(axes) for axes in (self.product.m, self.product.n, self.product.k)]
        is_plain = all(len(loops) == 1 for loops in sides) and not any(view.indexed for view in self.sweep.views)
        rank = 0 if self.is_tuned or is_plain else _GENERAL_RANK
        return [loops + [Loop(0, extent=1, step=0)] * (rank - len(loops)) for loops in sides]
