"""A sweep is a device's unit of work: for every index of some dims, evaluate formulas and store the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ..core.cached import cached_property
from ..core.dtypes import DType, accumulator
from ..core.layout import Dims
from .expression import DOT, REDUCTIONS, Expr, nodes, rewrite
from .view import View

_nodes_of = lru_cache(256)(nodes)
"""Scheduling copies a sweep many times, with other dims or parts but the same formulas."""


class Store(NamedTuple):
    """Rounds `value` to the view's dtype, once, and writes it."""

    view: View
    value: Expr


@dataclass(frozen=True)
class Sweep:
    """The indices that differ only on the `reduced` axes form a row, and reductions run along each row.

    A view that broadcasts along those axes holds one value a row. No sweep reads what it writes.
    """

    dims: Dims
    reduced: tuple[int, ...]
    stores: tuple[Store, ...]
    parts: int = 1
    """Cuts each row into this many pieces, reduced apart. Piece p stores its row values `p · rows` elements on."""
    is_strict: bool = True
    """Otherwise a matrix product may cut f32 factors to tf32."""
    real: DType = DType.F32
    """The dtype of its real nodes: f32 or f64."""

    @classmethod
    def of(cls, stores: Iterable[Store], reduced: Iterable[int] = (), real: DType = DType.F32) -> Sweep:
        """Over the dims to which all the views broadcast. It computes in f64 if `real` or any view is."""
        sweep = cls((), tuple(reduced), tuple(stores))
        rank = max([*(len(view.dims) for view in sweep.views), *(axis + 1 for axis in sweep.reduced)])
        sweep = sweep.with_views(lambda view: view.padded(rank))
        sizes = zip(*(view.dims for view in sweep.views), strict=True)
        real = accumulator(real, *(view.dtype for view in sweep.views))
        return replace(sweep, dims=tuple(max(size) if min(size) else 0 for size in sizes), real=real)

    @cached_property
    def nodes(self) -> list[Expr]:
        return _nodes_of(tuple([store.value for store in self.stores]))

    @cached_property
    def key(self) -> Hashable:
        """Equal for sweeps that do the same. Its numbers are text, so that −0 differs from 0 and NaN equals itself."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        formulas = [(own.op, own.type, own.view or repr(own.data), *map(numbers.get, own.args)) for own in self.nodes]
        stores = [(view, numbers[value]) for view, value in self.stores]
        whole = self.dims, self.reduced, self.parts, self.is_strict, self.real, tuple(formulas), tuple(stores)
        return frozenset([whole])  # unlike a tuple, a frozenset remembers its hash

    @cached_property
    def product(self) -> MatrixProduct | None:
        return MatrixProduct._found_in(self)

    @cached_property
    def views(self) -> list[View]:
        """Each view once: those that are stored, then those that are read."""
        return list(dict.fromkeys([*(store.view for store in self.stores), *self.sources]))

    @cached_property
    def sources(self) -> list[View]:
        return [view for node in self.nodes if (view := node.view)]

    @cached_property
    def looked_up(self) -> list[View]:
        """The views from which a reduction gathers by indices that come from memory."""
        gathers = (node for node in nodes(self.reductions) if node.op == "gather")
        return [node.data for node in gathers if any(own.op == "load" for own in nodes(node.args))]

    @cached_property
    def reductions(self) -> list[Expr]:
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @cached_property
    def depth(self) -> dict[Expr, int]:
        """How many passes along a row must finish before each node is known."""
        depth: dict[Expr, int] = {}
        for node in self.nodes:
            depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
        return depth

    @cached_property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.dims)) if axis not in self.reduced)

    def size(self, axes: Iterable[int]) -> int:
        return math.prod(self.dims[axis] for axis in axes)

    @property
    def rows(self) -> int:
        return self.size(self.kept)

    @property
    def row_length(self) -> int:
        return self.size(self.reduced)

    @property
    def row_dims(self) -> Dims:
        return tuple(1 if axis in self.reduced else dim for axis, dim in enumerate(self.dims))

    def is_per_row(self, view: View) -> bool:
        return all(view.dims[axis] == 1 for axis in self.reduced)

    def with_views(self, change: Callable[[View], View]) -> Sweep:
        views = {view: new for view in self.views if (new := change(view)) != view}
        return self._rewritten(lambda _: None, views) if views else self

    def with_nodes(self, replacement: Callable[[Expr], Expr | None]) -> Sweep:
        return self._rewritten(replacement, {})

    def _rewritten(self, replacement: Callable[[Expr], Expr | None], views: dict[View, View]) -> Sweep:
        values = rewrite([store.value for store in self.stores], replacement, views)
        targets = (views.get(store.view, store.view) for store in self.stores)
        return replace(self, stores=tuple(map(Store, targets, values)))


class MatrixProduct(NamedTuple):
    """A sweep seen as `[m, k] × [k, n]` for each index of the `batch` axes. Each size may span several axes.

    A convolution is such a product, one of whose factors is a window. A vector has no `m` or no `n`.
    """

    node: Expr
    left: Expr
    right: Expr
    m: tuple[int, ...]
    n: tuple[int, ...]
    k: tuple[int, ...]
    batch: tuple[int, ...]

    @classmethod
    def find(cls, sweep: Sweep) -> MatrixProduct | None:
        return sweep.product

    @classmethod
    def _found_in(cls, sweep: Sweep) -> MatrixProduct | None:
        """`n` is the further in, in the result's memory: a transposed result swaps the factors."""
        if not sweep.reduced or [node.data for node in sweep.reductions] != [DOT]:
            return None

        def spanned(factor: Expr) -> set[int]:
            views = [view for node in nodes([factor]) if (view := node.view)]
            return {axis for view in views for axis, dim in enumerate(view.dims) if dim > 1}

        left, right = sweep.reductions[0].args[0].args
        in_left, in_right = spanned(left), spanned(right)
        if not (in_left & in_right).issuperset(sweep.reduced):
            return None
        m, n = tuple(sorted(in_left - in_right)), tuple(sorted(in_right - in_left))
        if m and n and m[-1] > n[-1]:
            left, right, m, n = right, left, n, m
        batch = tuple(axis for axis in sweep.kept if axis not in m + n)
        return cls(sweep.reductions[0], left, right, m, n, sweep.reduced, batch)
