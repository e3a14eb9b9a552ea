"""The structure of a compiled loop nest, and the code that addresses its operands.

A `Nest` holds no size, stride or parameter. It refers to them as words: indices into the data of its instruction.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ....core.dtypes import DType
from ....core.layout import Dims
from ...numpy.device import CACHE_LINE
from . import vectors
from .code import I1, I32, I64, Code, Scalar, Value
from .interpreter import WORD, Axis
from .lanes import Lane, element_bits
from .scopes import Scopes
from .vectors import Spacing

Copy = dict[int, int]
"""One copy of an unrolled body: its index along each unrolled axis."""


class Operand(NamedTuple):
    """A tensor, or a position."""

    dtype: DType
    cursor: int
    """The word that says where the frame holds its first address in the tile."""
    strides: tuple[tuple[int, int], ...]
    """Each axis along which it moves, and the word of that stride."""
    spacing: Spacing = Spacing.SAME
    ahead: int | None = None
    """The word of the distance at which to prefetch it."""
    prefetching: tuple[tuple[Dims, int], ...] = ()
    """The key of each copy that does so, and the number of adjacent rows that it prefetches as one."""
    padding: int | None = None
    """The word of the address of a row that is loaded in place of any row outside the tensor."""
    is_padding_exact: bool = False
    """Whether that row holds the value that the load must give there."""
    bypasses_cache: bool = False


class Node(NamedTuple):
    """A `Step` without its numbers. `args` are indices of earlier nodes."""

    op: str
    lane: Lane
    args: Dims
    data: Any
    axes: Dims
    depth: int
    table: int | None = None
    """The word that says where the frame keeps its values, for later loops."""
    twins: tuple[tuple[Dims, Dims], ...] = ()
    """Pairs of keys: a copy of the node, and an earlier one that has the same value."""


class Nest(NamedTuple):
    """The fields after `nodes` are those of `LoopOrder`. Word i says where the frame holds the extent of axis i."""

    nodes: tuple[Node, ...]
    outer: Dims
    inner: Dims
    reduced: Dims
    ragged: Dims
    unrolled: tuple[tuple[int, int], ...]
    column: int
    lanes: int
    carries: bool


class Operands(Scopes):
    """Loads and stores raw elements, at the indices of the open loops."""

    def __init__(self, code: Code, nest: Nest) -> None:
        super().__init__(code)
        self._nest, self._column, self._lanes = nest, nest.column, nest.lanes
        self._instruction, self.frame = code.arguments

    def word(self, index: int) -> Value:
        return self.hoisted(("word", index), (), lambda: self._instruction.load(offset=(index + 2) * WORD))

    def extent(self, axis: int) -> Value:
        return self.hoisted(("extent", axis), (), lambda: Axis.at(self.frame + self.word(axis)).extent.load())

    def copies(self, axes: Collection[int], within: Copy | None = None) -> list[Copy]:
        """Every copy of the body along those of `axes` that are unrolled."""
        counts = {axis: range(count) for axis, count in self._nest.unrolled if axis in axes}
        return [(within or {}) | dict(zip(counts, own, strict=True)) for own in itertools.product(*counts.values())]

    def copy_key(self, axes: Collection[int], copy: Copy) -> Dims:
        return tuple([copy.get(axis, 0) for axis, _ in self._nest.unrolled if axis in axes])

    def copy_with(self, axes: Collection[int], key: Dims) -> Copy:
        return dict(zip([axis for axis, _ in self._nest.unrolled if axis in axes], key, strict=True))

    def is_new(self, axis: int, copy: Copy) -> Value:
        """Along a ragged axis: false for the elements that the previous turn has covered too."""
        (first, done), code, lanes = self.turns[axis], self._code, self._lanes

        def make() -> Value:
            if axis == self._column:
                return code.vector(range(lanes), I32) >= (done - first).to(I32).spread(lanes)
            return (done - first <= copy[axis]).spread(lanes)

        return self.hoisted(("is new", axis, copy.get(axis)), [axis], make)

    def positions(self, operand: Operand, copy: Copy, scalar: Scalar) -> Value:
        """The operand's "addresses": a vector of them if it moves along the columns."""
        start, stride = self._row_start(operand, copy).to(scalar), dict(operand.strides).get(self._column)
        if stride is None:
            return start
        code, lanes, step = self._code, self._lanes, self.word(stride)

        def ramp() -> Value:
            return code.vector(range(lanes), scalar) * step.to(scalar).spread(lanes)

        first = start + (self._index * step).to(scalar)
        return first.spread(lanes) + self.hoisted(("ramp", stride, str(scalar)), (), ramp)

    def load(self, operand: Operand, copy: Copy, tests: Sequence[Value], offset: Value | None) -> Value:
        """Where a test fails, the lane holds the operand's padding or garbage, and nothing faults."""
        bits, spacing, lanes = element_bits(operand.dtype), operand.spacing, self._lanes
        if spacing is Spacing.TRANSPOSED:
            return self._load_transposed(operand, copy)
        if spacing is Spacing.STRIDED and not tests and not offset:
            start, offsets = self._by_lane(operand, copy)
            return self._code.joined([start.load(bits, offset=each) for each in offsets], lanes)
        if spacing in (Spacing.STRIDED, Spacing.SCATTERED):
            addresses = self.positions(operand, copy, I64).spread(lanes)
            mask = reduce(operator.and_, [test.spread(lanes) for test in tests], self._code.constant(1, I1, lanes))
            return vectors.gathered(addresses + offset.spread(lanes) if offset else addresses, bits, mask)
        start = self._row_start(operand, copy) + offset if offset else self._row_start(operand, copy)
        if operand.padding is not None and (of_rows := [test for test in tests if test.lanes == 1]):
            start = reduce(operator.and_, of_rows).select(start, self.word(operand.padding))
        if spacing is Spacing.SAME:
            return start.load(bits)
        masks = [test for test in tests if test.lanes > 1]
        move = vectors.load_adjacent if spacing is Spacing.ADJACENT else vectors.load_alternate
        return move(start, self._place(operand), bits, lanes, reduce(operator.and_, masks) if masks else None)

    def store(self, operand: Operand, copy: Copy, elements: Value) -> None:
        start = self._row_start(operand, copy)
        if operand.spacing is Spacing.SAME:
            start.store(elements[0])
        elif operand.spacing is Spacing.ADJACENT:
            move = vectors.store_past_cache if operand.bypasses_cache else Value.store
            move(start, elements.spread(self._lanes), self._place(operand))
        elif operand.spacing is Spacing.ALTERNATE:
            vectors.store_alternate(start, elements.spread(self._lanes), self._place(operand))
        else:
            start, offsets = self._by_lane(operand, copy)
            for lane, offset in enumerate(offsets):
                start.store(elements[lane], offset)

    def prefetch(self, node: Node, copy: Copy) -> None:
        operand = node.data
        if not (rows := dict(operand.prefetching).get(self.copy_key(node.axes, copy))):
            return
        if operand.spacing is Spacing.TRANSPOSED:
            start, offsets = self._by_lane(operand, {})
            (start + self.word(operand.ahead)).prefetch(offsets[sum(copy.values()) % self._lanes])
            return
        start, place = self._row_start(operand, copy), self._place(operand) * rows
        for line in range(0, rows * self._lanes * self._gap(operand), CACHE_LINE):
            (start + self.word(operand.ahead)).prefetch(place + line)

    @property
    def _index(self) -> Value:
        return self.turns[self._column].first

    @staticmethod
    def _gap(operand: Operand) -> int:
        return operand.dtype.itemsize * (2 if operand.spacing is Spacing.ALTERNATE else 1)

    def _place(self, operand: Operand) -> Value:
        return self._index * self._gap(operand)

    def _by_lane(self, operand: Operand, copy: Copy) -> tuple[Value, list[Value]]:
        """The address of a strided vector, and the offset of each lane."""
        stride = self.word(dict(operand.strides)[self._column])
        offsets = self.hoisted(("lanes", stride), (), lambda: [stride * lane for lane in range(self._lanes)])
        return self._row_start(operand, copy) + self._index * stride, offsets

    def _row_start(self, operand: Operand, copy: Copy) -> Value:
        """The address in column 0. Each open loop adds its share once."""
        strides, axes = dict(operand.strides), list[int]()
        start = self.hoisted(("cursor", operand.cursor), (), lambda: (self.frame + self.word(operand.cursor)).load())
        for axis, turn in self.turns.items():
            if axis in strides and axis != self._column:
                axes.append(axis)
                start = self._moved(start, turn.first, strides[axis], axes)
        for axis, count in copy.items():
            if count and axis in strides:
                start = self._moved(start, count, strides[axis], axes)
        return start

    def _moved(self, start: Value, count: Value | int, stride: int, axes: list[int]) -> Value:
        return self.hoisted((start, count, stride), axes, lambda: start + self.word(stride) * count)

    def _load_transposed(self, operand: Operand, copy: Copy) -> Value:
        """The nest has one unrolled axis, along which the operand's elements are adjacent."""
        ((axis, side),) = self._nest.unrolled

        def rows() -> list[Value]:
            start, offsets = self._by_lane(operand, {})
            return vectors.rows_of([start.load(element_bits(operand.dtype), side, offset) for offset in offsets])

        return self.hoisted(("rows", operand), dict(operand.strides), rows)[copy[axis]]
