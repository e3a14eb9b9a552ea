"""Chooses the loops of a compiled nest: the axis of its vectors, the order of the others, and what is unrolled.

Every choice depends on nothing but the sweep, its tile and the processor, so a call gives the same bits each time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from ...compiler.expression import is_product
from ...compiler.sweep import Sweep
from ...core.layout import Dims
from ..numpy.device import CACHE_LINE
from .loops.code import Processor
from .loops.lanes import Lane
from .loops.vectors import Spacing
from .routine import LOCAL
from .steps import Step, number, ordered
from .tiling import MOST_TAPS, padded, reused_axes

_LONGEST_CHAIN = 1024  # of products that are summed in f32
_LARGEST_TABLE = 2**16  # elements
_SHORT_ROW = 256
_UNROLLED_BODY = 200  # instructions, beyond which unrolling gains nothing
_PREFETCH_BYTES = 2048
_UNCACHED_BYTES = 2**24  # a result this large would push its own start out of the cache

# Rough costs, in instructions for one vector.
_TRANSFERS = {Spacing.ALTERNATE: 4, Spacing.TRANSPOSED: 4}
_FUNCTIONS = {
    **dict.fromkeys(("div", "sqrt"), 8),
    **dict.fromkeys(("exp", "expm1", "tanh", "log", "log1p", "erf", "erfc"), 25),
    **dict.fromkeys(("sin", "cos", "pow", "philox", "quotient", "floor_div", "remainder"), 80),
}
_ACROSS_LANES, _LOOP = 16, 4


class LoopOrder:
    """The `outer` loops are over kept axes. Inside them, each level of reductions is a walk of the `inner` loops.

    No loop has a remainder or a mask for its tile's edge: where its step does not divide the tile, its last turn
    overlaps the one before. That computes some elements twice, which a sweep that runs in place must not.
    """

    def __init__(self, sweep: Sweep, tile: Dims, steps: list[Step], processor: Processor, may_overlap: bool) -> None:
        self._sweep, self._tile, self.steps = sweep, tile, steps
        self._processor, self._may_overlap = processor, may_overlap
        self.axes = [axis for axis, size in enumerate(tile) if size > 1] or [len(tile) - 1]
        self._reduced = [axis for axis in self.axes if axis in sweep.reduced]
        self._spread_reductions()
        self.column = min(reversed(self.axes), key=self._cost_along)
        """The axis along which vectors run."""
        self.lanes = self._lanes_along(self.column)
        """1 if no axis has room for a vector."""
        self._transposed = self._transposable(self.column)
        self.unrolled: dict[int, int] = {}
        """The copies of the body along each axis. Such an axis has no loop if they cover it."""
        self._fuse_products()
        self._unroll()
        self._widen()
        self.tables: dict[Step, int] = {}
        """The values that are kept in the frame for later loops, and how many of each."""
        self.outer, self.inner = self._loops()
        self.ragged = [axis for axis in self.axes if not self._divides(self._step(axis), axis)]

    def spacing(self, step: Step) -> Spacing:
        return Spacing.TRANSPOSED if step in self._transposed else step.spacing(self.column)

    def bypasses(self, step: Step) -> bool:
        """Whether this is a store that should go straight to memory."""
        if step.op != "store" or self.spacing(step) is not Spacing.ADJACENT or self.column in self.ragged:
            return False
        size, innermost = self.lanes * step.data.dtype.itemsize, (self.inner or self.outer)[-1]
        fills_lines = size >= CACHE_LINE or (size >= 16 and innermost == self.column and not self.unrolled)
        is_large = math.prod(self._sweep.dims[a] for a in step.data.axes) * step.data.dtype.itemsize >= _UNCACHED_BYTES
        is_new = self._may_overlap and step.data.buffer != LOCAL
        return fills_lines and is_large and is_new and self._processor.has("sse2")

    def prefetch_distance(self, step: Step) -> int:
        """How many bytes ahead a load or a store should prefetch. 0 if not at all."""
        spacing, access = self.spacing(step), step.data
        is_streamed = spacing in (Spacing.ADJACENT, Spacing.ALTERNATE) and not self.bypasses(step)
        if access.buffer == LOCAL or not self._is_hot(step) or not (is_streamed or spacing is Spacing.TRANSPOSED):
            return 0
        covered = self.lanes * access.dtype.itemsize * self._copies(step.axes)
        for axis in reversed((*self.outer, *self.inner)):
            if stride := access.strides[axis] * self._step(axis):
                turns = -(-_PREFETCH_BYTES // covered)
                covered *= self._turns(axis)
                if covered > 2 * _PREFETCH_BYTES:
                    return int(stride * turns)
        return 0

    def _size(self, axes: Iterable[int]) -> int:
        return math.prod(self._tile[axis] for axis in axes)

    def _step(self, axis: int) -> int:
        return self.lanes if axis == self.column else self.unrolled.get(axis, 1)

    def _turns(self, axis: int) -> int:
        return -(-self._tile[axis] // self._step(axis))

    def _divides(self, count: int, axis: int) -> bool:
        return not self._tile[axis] % count and not self._sweep.dims[axis] % count

    def _fits(self, count: int, axis: int, waste: float = 1) -> bool:
        """Whether a loop can take this many elements at a time, repeating at most this share of them."""
        size = self._tile[axis]
        if not self._may_overlap:
            return self._divides(count, axis)
        return count <= (self._sweep.dims[axis] % size or size) and padded(size, count) <= (1 + waste) * size

    def _lanes_along(self, axis: int) -> int:
        return next(lanes for lanes in (16, 8, 4, 2, 1) if lanes <= self._processor.lanes and self._fits(lanes, axis))

    def _spread_reductions(self) -> None:
        """A reduction is computed inside all the kept loops, so it counts as varying along them."""
        for step in self.steps:
            own = self._sweep.kept if step.op == "reduce" else step.axes.union(*[arg.axes for arg in step.args])
            step.axes = frozenset(own).intersection(self.axes)

    @staticmethod
    def _cost(step: Step, spacing: Spacing | None, lanes: int) -> int:
        if spacing in (Spacing.STRIDED, Spacing.SCATTERED):
            return lanes * (3 if step.op == "load" and step.args else 2)
        if spacing:
            return _TRANSFERS.get(spacing, 1)
        return _FUNCTIONS.get(step.data, 1) if step.op == "compute" else step.lane.size // 4 * (step.op == "reduce")

    def _own_cost(self, step: Step) -> int:
        return self._cost(step, self.spacing(step) if step.is_transfer else None, self.lanes)

    def _cost_along(self, column: int) -> float:
        if (lanes := self._lanes_along(column)) == 1:
            return math.inf
        vectors, transposed = -(-self._tile[column] // lanes), self._transposable(column)
        total = _LOOP * self._size(set(self.axes) - {column})
        for step in self.steps:
            axes, spacing = set(self.axes) if step.op == "reduce" else step.axes, None
            if step.is_transfer:
                spacing = Spacing.TRANSPOSED if step in transposed else step.spacing(column)
            total += self._cost(step, spacing, lanes) * self._size(axes - {column}) * (vectors if column in axes else 1)
            if step.op == "reduce" and column in self._reduced:
                total += _ACROSS_LANES * self._size(step.axes)
        return total

    def _transposable(self, column: int) -> dict[Step, int]:
        """The strided loads that are adjacent along one other axis, with that axis."""
        if self._taps(column) or reused_axes(self._sweep) or self._lanes_along(column) < 4:
            return {}
        plain = [step for step in self.steps if step.op == "load" and not step.args and self._is_hot(step)]
        strided = [step for step in plain if step.spacing(column) is Spacing.STRIDED]
        for axis in reversed(self.axes):
            if self._fits(4, axis) and (own := [s for s in strided if s.spacing(axis) is Spacing.ADJACENT]):
                return dict.fromkeys(own, axis)
        return {}

    def _taps(self, column: int) -> list[int]:
        """The reduced axes, if they are few enough to unroll entirely, as a window's are."""
        is_whole = all(self._tile[axis] == self._sweep.dims[axis] for axis in self._reduced)
        is_short = column not in self._reduced and self._size(self._reduced) <= MOST_TAPS
        return self._reduced if is_whole and is_short else []

    def _fuse_products(self) -> None:
        """A matrix product's or a convolution's sum is a chain of fused multiply-adds in f32, if that is short."""
        chain = self._size(self._reduced) // (self.lanes if self.column in self._reduced else 1)
        if chain <= _LONGEST_CHAIN and any(map(is_product, self._sweep.reductions)):
            for step in self.steps:
                if step.op == "reduce" and step.args[0].data == "mul" and step.data[1] == "add" and step.is_real:
                    step.args, step.data = (*step.args[0].args, number(0, Lane.REAL)), ("add_product", "add")
                    step.lane = Lane.REAL
            self.steps = ordered(step for step in self.steps if step.op == "store")

    def _body(self) -> int:
        """The instructions for one register's columns, in all the copies of the body."""
        varying = [step for step in self.steps if self.column in step.axes or step.op == "reduce"]
        return sum(self._own_cost(s) * self._copies(self.axes if s.op == "reduce" else s.axes) for s in varying)

    def _copies(self, axes: Iterable[int]) -> int:
        return math.prod(self.unrolled.get(axis, 1) for axis in axes)

    def _has_registers_for(self, times: int) -> bool:
        """Whether this many times the accumulators would leave half of the registers free."""
        totals = sum(step.lane.size // 4 * self._copies(step.axes) for step in self.steps if step.op == "reduce")
        return times * totals <= self._processor.registers // 2

    def _unroll(self) -> None:
        if self._transposed:
            (axis,) = set(self._transposed.values())
            self.unrolled[axis] = 4
            return
        if (taps := self._taps(self.column)) and self._body() * self._size(taps) <= 5 * _UNROLLED_BODY:
            self.unrolled |= {axis: self._tile[axis] for axis in taps}
            for step in self.steps:
                step.depth = 0  # no walk along the row is left
            return
        whole = [axis for axis in reused_axes(self._sweep) if self._tile[axis] == self._sweep.dims[axis]]
        self.unrolled |= {axis: self._tile[axis] for axis in whole if axis != self.column}
        # Several rows at once share the loads of a product's vector, or of accumulators that are in a table.
        others = [axis for axis in self.axes if axis != self.column and axis not in self.unrolled]
        if self.column in self._reduced:
            rows = [axis for axis in others if axis not in self._reduced and self._sweep.product]
        else:
            rows = [axis for axis in others if axis in self._reduced and self._has_long_columns()]
        for count in (4, 2) if rows else ():
            has_room = self.column not in self._reduced or self._has_registers_for(count)
            if has_room and self._fits(count, rows[-1], 1 / 8) and count * self._body() <= _UNROLLED_BODY:
                self.unrolled[rows[-1]] = count
                break

    def _has_long_columns(self) -> bool:
        """Whether a reduction down the columns is better off with its accumulators in memory."""
        has_windows = any(step.tests for step in self.steps if step.op == "load")
        return self._tile[self.column] > 2 * self._processor.lanes and self._size(self._reduced) > 4 and not has_windows

    def _widen(self) -> None:
        """LLVM splits a wider vector into several registers, which unrolls the loop along the columns."""
        if any(self._own_cost(s) > 4 or self.spacing(s) is Spacing.ALTERNATE for s in self.steps if self._is_hot(s)):
            return
        for times in (4, 2):
            is_light = times * self._body() <= _UNROLLED_BODY and self._has_registers_for(times)
            lanes = times * self.lanes
            is_even = self._divides(lanes, self.column) or not self._divides(self.lanes, self.column)
            if (
                is_light
                and is_even
                and lanes <= 2 * max(self._processor.lanes, 8)
                and self._fits(lanes, self.column, 1 / 8)
            ):
                self.lanes = lanes
                return

    def _is_hot(self, step: Step) -> bool:
        """Whether this is a load or a store that runs in most turns of the innermost loop."""
        return step.is_transfer and self._size(step.axes) * 16 > self._size(self.axes)

    def _loops(self) -> tuple[Dims, Dims]:
        column, columns = self.column, padded(self._tile[self.column], self.lanes)
        looped = [axis for axis in self.axes if axis != column and self.unrolled.get(axis) != self._sweep.dims[axis]]
        kept, reduced = [a for a in looped if a not in self._reduced], [a for a in looped if a in self._reduced]
        if column in self._reduced or reduced:
            is_inner = column in self._reduced or self._has_long_columns()
            outer, inner = (kept, [*reduced, column]) if is_inner else ([*kept, column], reduced)
            if is_inner and column not in self._reduced:
                reductions = [step for step in self.steps if step.op == "reduce"]
                self.tables = dict.fromkeys([*self._per_column(reduced), *reductions], columns)
            self._keep_between_walks(inner)
            return tuple(outer), tuple(inner)
        if columns == self.lanes:
            return (column, *kept), ()
        if kept and self._walks_down(kept[-1]):
            return (*kept[:-1], column, kept[-1]), ()
        tables = self._per_column(kept[-1:]) if kept and columns <= _LARGEST_TABLE else []
        if not tables:
            return (*kept, column), ()
        self.tables = dict.fromkeys(tables, columns)
        start = max((place + 1 for place, axis in enumerate(kept) if any(axis in s.axes for s in tables)), default=0)
        return tuple(kept[:start]), (*kept[start:], column)

    def _walks_down(self, row: int) -> bool:
        """Whether the loop over the rows goes inside that over the columns, to reuse masks or cache lines."""
        if self._transposed:
            return self._tile[row] <= self._tile[self.column]
        tests = (test for step in self.steps if step.op == "load" for test in step.tests)
        return self._tile[self.column] <= _SHORT_ROW and any(self.column in test.axes for test in tests)

    def _per_column(self, rows: list[int]) -> list[Step]:
        """The values that are the same in all these rows, and cost more than a load."""
        is_same = {step: step.axes.isdisjoint(rows) for step in self.steps}
        used = dict.fromkeys(a for s in self.steps if not is_same[s] or s.op == "reduce" for a in s.args if is_same[a])
        is_cheap = {step: step.op == "load" and step.spacing(self.column) is Spacing.ADJACENT for step in used}
        return [step for step in used if self.column in step.axes and not is_cheap[step]]

    def _keep_between_walks(self, inner: list[int]) -> None:
        """Keeps what is costly to compute, such as a softmax's exponentials, if a later walk needs it again."""
        if (entries := math.prod(map(self._turns, inner)) * self.lanes) > _LARGEST_TABLE:
            return
        walks: dict[Step, set[int]] = {step: set() for step in self.steps}
        for step in reversed(self.steps):
            own = {step.depth - 1} if step.op == "reduce" else {step.depth} if step.op == "store" else walks[step]
            is_full = step.axes >= {*inner, self.column} and step.op != "reduce"
            if len(own) > 1 and step.depth in own and is_full and self._own_cost(step) > _FUNCTIONS["div"]:
                self.tables[step], own = entries, {step.depth}
            for arg in step.args:
                walks[arg] |= own
