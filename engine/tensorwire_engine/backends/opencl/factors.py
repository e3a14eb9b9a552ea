"""Finds out whether a product's two operands (its factors) allow vector loads, and repacks those that do not."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...compiler.expression import Expr, Type, load, memory_strides, nodes
from ...compiler.sort_scan import Book
from ...compiler.sweep import MatrixProduct, Store, Sweep
from ...compiler.view import View
from ...core.cached import cached_property
from ...core.layout import Digit, Dims
from ...core.memory import MemoryDesc
from .tuning import Tuning

_TYPICAL_TILE = 128
_LARGEST_COPY = 2**30  # bytes; it bounds the scratchpad


class Words(NamedTuple):
    """The vector loads (words) that a kernel can do."""

    elements: int
    may_transpose: bool = True
    """Whether a word may run along m or n, and not only along k."""
    may_cut: bool = False
    """Whether the last word of a row may be cut short."""


@dataclass(frozen=True)
class Factor:
    node: Expr
    side: tuple[int, ...]
    k: tuple[int, ...]
    dims: Dims

    @classmethod
    def both(cls, sweep: Sweep, product: MatrixProduct) -> tuple[Factor, Factor]:
        return cls(product.left, product.m, product.k, sweep.dims), cls(product.right, product.n, product.k, sweep.dims)

    @cached_property
    def view(self) -> View | None:
        """The operand's memory, if it is a plain tensor or a zero-padded window of one. None for other formulas."""
        return self.node.view if self.node.op == "load" or is_window(self.node) else None

    @cached_property
    def strides(self) -> Dims:
        reads = (memory_strides(node) for node in nodes([self.node]) if node.op in ("load", "gather"))
        return max(reads, key=lambda strides: sum(map(bool, strides)))

    @property
    def runs_along_k(self) -> bool:
        return self.strides[self.k[-1]] < self.strides[self.side[-1]]

    def word_axis(self, words: Words) -> int | None:
        """The axis along which vector loads can fetch the operand: the innermost of k, or of its m or n side."""
        axes = (axis for axis in self.whole_axes(words) if axis in (self.k[-1], self.side[-1]))
        return next((axis for axis in axes if self.lies_in_words(axis, words)), None)

    def whole_axes(self, words: Words) -> list[int]:
        """The axes that vector loads could follow after repacking, without crossing padding or the axis' end."""
        if not self.view:
            return []
        return [
            axis
            for axes in (self.k, self.side)[: 1 + words.may_transpose]
            for axis in axes
            if not any(index.data.strides[axis] for index in self.node.args[1:])
            and (self.dims[axis] % words.elements == 0 or (words.may_cut and len(axes) == 1))
        ]

    def lies_in_words(self, axis: int, words: Words) -> bool:
        assert self.view
        jumps = [stride for own, stride in enumerate(self.view.strides) if own != axis]
        jumps += [self.view.offset, *(digit.stride for digit in self.view.indexed)]
        return self.view.strides[axis] == 1 and math.gcd(*jumps) % words.elements == 0

    def repays_a_copy(self, tuning: Tuning) -> bool:
        """Whether other tiles or overlapping windows fetch the operand often enough to pay for repacking it."""
        assert self.view
        stored = _flattened(self.view).elements
        other_side = math.prod(dim for dim, stride in zip(self.dims, self.strides, strict=True) if not stride)
        fetched = math.prod(self.dims) // other_side * -(-other_side // _TYPICAL_TILE)
        return fetched >= max(2 * stored, tuning.copied_from) and stored * self.view.dtype.itemsize <= _LARGEST_COPY


def linearized(sweep: Sweep, factors: Collection[Expr]) -> Sweep:
    """Folds the movement of these factors' windows into their strides. Their indices then only find the padding."""

    def folded(node: Expr) -> Expr | None:
        if node not in factors or not is_window(node):
            return None
        view, strides, offset = node.data, node.data.strides, node.data.offset
        for index, (_, stride) in zip(node.args[1:], view.indexed, strict=True):
            strides = [own + step * stride for own, step in zip(strides, index.data.strides, strict=True)]
            offset += index.data.offset * stride
        edges = tuple(digit._replace(stride=0) for digit in view.indexed)
        return Expr(node.op, node.type, node.args, view.strided(sweep.dims, strides, offset)._replace(indexed=edges))

    return sweep.with_nodes(folded)


def arranged(sweep: Sweep, product: MatrixProduct, words: Words, tuning: Tuning, book: Book) -> list[Sweep]:
    """The sweeps that repack operands, and then the product, with the axes of its vector loads innermost."""
    factors = sorted(Factor.both(sweep, product), key=lambda factor: -sweep.size(factor.side))
    innermost: set[int] = set()
    copies: list[Sweep] = []
    twins: dict[View, View] = {}
    for factor in factors:
        free = factor.side if innermost.intersection(product.k) else (*factor.side, *product.k)
        axes = [axis for axis in factor.whole_axes(words) if axis in free or axis in innermost]
        if not (axes and factor.view):
            continue
        axis = min(axes, key=factor.strides.__getitem__)
        if factor.lies_in_words(axis, words):
            innermost.add(axis)
        elif factor.repays_a_copy(tuning):
            innermost.add(axis)
            twins[factor.view] = twin = repacked(factor.view, [axis], words.elements, book)
            copies.append(Sweep.of([Store(_flattened(twin), load(_flattened(factor.view), Type.BITS))]))

    order = list(range(len(sweep.dims)))
    for axes_of_side in (product.m, product.n, product.k):
        for place, axis in zip(axes_of_side, sorted(axes_of_side, key=innermost.__contains__), strict=True):
            order[place] = axis
    sweep = sweep.with_views(lambda view: twins.get(view, view).permuted(order))
    return [*copies, replace(sweep, dims=tuple(sweep.dims[axis] for axis in order))]


def is_window(node: Expr) -> bool:
    return node.op == "gather" and node.args[0].data == 0 and all(index.op == "position" for index in node.args[1:])


def _flattened(view: View) -> View:
    """The view with the axes that a window indexes appended as ordinary axes."""
    dims, strides = zip(*zip(view.dims, view.strides, strict=True), *view.indexed, strict=True)
    return view._replace(indexed=()).strided(dims, strides, view.offset)


def repacked(view: View, innermost: Sequence[int], word: int, book: Book) -> View:
    """Books a copy with these axes innermost, and rows aligned to `word` elements. The other axes keep their order."""
    flat, rank = _flattened(view), len(view.dims)
    strides, size = [0] * len(flat.dims), 1
    others = (axis for axis in range(len(flat.dims)) if axis not in innermost)
    for axis in (*innermost, *sorted(others, key=lambda axis: abs(flat.strides[axis]))):
        strides[axis] = size
        size = -(-size * flat.dims[axis] // word) * word
    room = book(MemoryDesc([size], view.dtype))
    indexed = tuple(Digit(digit.extent, stride) for digit, stride in zip(view.indexed, strides[rank:], strict=True))
    return room.strided(view.dims, strides[:rank], room.offset)._replace(indexed=indexed)
