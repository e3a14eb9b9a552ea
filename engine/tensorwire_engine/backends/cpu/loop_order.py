"""Chooses the loops of a compiled nest: the axis of its vectors, the order of the others, and what is unrolled.

Every choice depends on nothing but the sweep, its tile and the processor, so a call gives the same bits each time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from ...compiler.sweep import Sweep
from ...core.layout import Dims
from .loops.code import Processor
from .loops.lanes import Lane
from .loops.vectors import Spacing
from .steps import Step, number, ordered
from .tiling import LONGEST_CHAIN, MOST_TAPS, is_contraction, padded, reused_axes

_LARGEST_TABLE = 2**16  # elements
_UNROLLED_BODY = 200  # instructions, beyond which unrolling gains nothing

# Rough costs, in instructions for one vector.
_TRANSFERS = {Spacing.ALTERNATE: 4, Spacing.TRANSPOSED: 4}
_FUNCTIONS = {
    **dict.fromkeys(("div", "sqrt"), 8),
    **dict.fromkeys(("exp", "expm1", "tanh", "log", "log1p", "erf", "erfc"), 25),
    **dict.fromkeys(("sin", "cos", "pow", "philox", "quotient", "floor_div", "remainder"), 80),
}
_ACROSS_LANES, _LOOP = 16, 4
_FUSED_SUM = ("add_product", "add")


class LoopOrder:
    """The `outer` loops are over kept axes. Inside them, each level of reductions is a walk of the `inner` loops.

    No loop has a remainder or a mask for its tile's edge: where its step does not divide the tile, its last turn
    overlaps the one before. That computes some elements twice, which a sweep that runs in place must not.
    """

    def __init__(self, sweep: Sweep, tile: Dims, steps: list[Step], processor: Processor, in_place: bool) -> None:
        self._sweep, self._tile, self.steps = sweep, tile, steps
        self.processor, self.in_place, self.dims = processor, in_place, sweep.dims
        self.axes = [axis for axis, size in enumerate(tile) if size > 1] or [len(tile) - 1]
        self._reduced = [axis for axis in self.axes if axis in sweep.reduced]
        self._is_contraction, self._reused = is_contraction(sweep), reused_axes(sweep)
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
        self.carries = any(step.data == _FUSED_SUM for step in self.steps) and self._chain() > LONGEST_CHAIN
        """Whether sums in f32 are added to totals in f64 every so often."""
        self.ragged = [axis for axis in self.axes if not self._divides(self.step(axis), axis)]

    def spacing(self, step: Step) -> Spacing:
        return Spacing.TRANSPOSED if step in self._transposed else step.spacing(self.column)

    def step(self, axis: int) -> int:
        """The elements that one turn of this axis' loop covers."""
        return self.lanes if axis == self.column else self.unrolled.get(axis, 1)

    def turns(self, axis: int) -> int:
        return -(-self._tile[axis] // self.step(axis))

    def is_hot(self, step: Step) -> bool:
        """Whether this is a load or a store that runs in many of the innermost loop's turns."""
        return step.is_transfer and self._size(step.axes) * 16 > self._size(self.axes)

    def is_slow_at(self, depth: int) -> bool:
        """Whether this walk computes a function that takes longer than memory does."""
        return any(step.depth == depth and self.column in step.axes and self._is_costly(step) for step in self.steps)

    @staticmethod
    def _is_costly(step: Step) -> bool:
        return step.op == "compute" and _FUNCTIONS.get(step.data, 1) > _FUNCTIONS["div"]

    def _size(self, axes: Iterable[int]) -> int:
        return math.prod(self._tile[axis] for axis in axes)

    def _divides(self, count: int, axis: int) -> bool:
        return not self._tile[axis] % count and not self.dims[axis] % count

    def _fits(self, count: int, axis: int, waste: float = 1) -> bool:
        """Whether a loop can take this many elements at a time, repeating at most this share of them."""
        size = self._tile[axis]
        if self.in_place:
            return self._divides(count, axis)
        return count <= (self.dims[axis] % size or size) and padded(size, count) <= (1 + waste) * size

    def _lanes_along(self, axis: int) -> int:
        return next(lanes for lanes in (16, 8, 4, 2, 1) if lanes <= self.processor.lanes and self._fits(lanes, axis))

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
        if self._taps(column) or self._reused or self._lanes_along(column) < 4:
            return {}
        plain = [step for step in self.steps if step.op == "load" and not step.args and self.is_hot(step)]
        strided = [step for step in plain if step.spacing(column) is Spacing.STRIDED]
        for axis in reversed(self.axes):
            if self._fits(4, axis) and (own := [s for s in strided if s.spacing(axis) is Spacing.ADJACENT]):
                return dict.fromkeys(own, axis)
        return {}

    def _taps(self, column: int) -> list[int]:
        """The reduced axes, if they are few enough to unroll entirely, as a window's are."""
        is_whole = all(self._tile[axis] == self.dims[axis] for axis in self._reduced)
        is_short = column not in self._reduced and self._sweep.row_length <= MOST_TAPS
        return self._reduced if is_whole and is_short else []

    def _chain(self) -> int:
        """The terms that each lane of an accumulator takes."""
        return self._size(self._reduced) // (self.lanes if self.column in self._reduced else 1)

    def _fuse_products(self) -> None:
        """A contraction sums by fused multiply-adds in f32. Only totals that are in registers can carry into f64."""
        if not self._is_contraction or (self._chain() > LONGEST_CHAIN and self.column not in self._reduced):
            return
        terms = {step for step in ordered(s for s in self.steps if s.op == "reduce") if step.lane is Lane.REAL}
        for step in self.steps:
            if step.op == "reduce" and step.is_real and step.args[0].data == "mul":
                step.args, step.data, step.lane = (*step.args[0].args, number(0, Lane.REAL)), _FUSED_SUM, Lane.REAL
            elif step in terms and step.data in ("add", "sub") and step.args[1].data == "mul":
                step.args, step.data = (*step.args[1].args, step.args[0]), f"{step.data}_product"
        self.steps = ordered(step for step in self.steps if step.op == "store")

    def _body(self) -> int:
        """The instructions for one register's columns, in all the copies of the body."""
        varying = [step for step in self.steps if self.column in step.axes or step.op == "reduce"]
        return sum(self._own_cost(s) * self._copies(self.axes if s.op == "reduce" else s.axes) for s in varying)

    def _copies(self, axes: Iterable[int]) -> int:
        return math.prod(self.unrolled.get(axis, 1) for axis in axes)

    def _has_registers_for(self, times: int, rows: bool = False) -> bool:
        """For this many times the accumulators. More `rows` of a plain product need little besides."""
        totals = sum(step.lane.size // 4 * self._copies(step.axes) for step in self.steps if step.op == "reduce")
        if rows and (product := self._sweep.product) and product.left.op == product.right.op == "load":
            return times * (totals + 1) < self.processor.registers
        return times * totals <= self.processor.registers // 2

    def _unroll(self) -> None:
        if self._transposed:
            (axis,) = set(self._transposed.values())
            # A square of 16 reads each cache line once. With shorter vectors, its shuffles cost more than that saves.
            is_square = self.lanes == 16 and self._fits(16, axis, 1 / 8) and self._has_registers_for(16)
            self.unrolled[axis] = 16 if is_square and 16 * self._body() <= 2 * _UNROLLED_BODY else 4
            return
        taps = self._taps(self.column)
        if has_taps := bool(taps) and self._body() * self._size(taps) <= 5 * _UNROLLED_BODY:
            self.unrolled |= {axis: self._tile[axis] for axis in taps}
            for step in self.steps:
                step.depth = 0  # no walk along the row is left
        else:
            whole = [axis for axis in self._reused if self._tile[axis] == self.dims[axis] and axis != self.column]
            self.unrolled |= {axis: self._tile[axis] for axis in whole}
            if whole and self.column in self._reduced and not self._has_registers_for(3, rows=True):
                self.unrolled[whole[-1]] = -(-self._tile[whole[-1]] // 2)
        # Several rows at once share the loads of a contraction's smaller factor, or of accumulators in a table.
        others = [axis for axis in self.axes if axis != self.column and axis not in self.unrolled]
        if has_taps or self.column in self._reduced:
            rows = [axis for axis in others if axis not in self._reduced and self._is_contraction]
        else:
            rows = [axis for axis in others if axis in self._reduced and self._has_long_columns()]
        for count in (4, 3, 2) if rows else ():
            has_room = self.column not in self._reduced or self._has_registers_for(count, rows=True)
            if has_room and self._fits(count, rows[-1], 1 / 6) and count * self._body() <= _UNROLLED_BODY:
                self.unrolled[rows[-1]] = count
                break

    def _has_long_columns(self) -> bool:
        """Whether a reduction down the columns is better off with its accumulators in memory."""
        is_long = self._tile[self.column] > 2 * self.processor.lanes and self._size(self._reduced) > 4
        tests = (test for step in self.steps if step.op == "load" for test in step.tests)
        return is_long and not any(self.column in test.axes for test in tests)

    def _widen(self) -> None:
        """LLVM splits a wider vector into several registers, which unrolls the loop along the columns."""
        if any(self._own_cost(s) > 4 or self.spacing(s) is Spacing.ALTERNATE for s in self.steps if self.is_hot(s)):
            return
        if self._transposed and self.lanes == 16:  # a cache set would not hold the lines of 32 rows
            return
        lanes, is_ragged = 2 * self.lanes, not self._divides(self.lanes, self.column)
        fits = self._fits(lanes, self.column, 1 / 8) if is_ragged else self._divides(lanes, self.column)
        if fits and 2 * self._body() <= _UNROLLED_BODY and self._has_registers_for(2):
            self.lanes = lanes

    def _loops(self) -> tuple[Dims, Dims]:
        column, columns = self.column, padded(self._tile[self.column], self.lanes)
        looped = [axis for axis in self.axes if axis != column and self.unrolled.get(axis) != self.dims[axis]]
        kept, reduced = [a for a in looped if a not in self._reduced], [a for a in looped if a in self._reduced]
        if column in self._reduced or reduced:
            kept.sort(key=self._reused.__contains__)  # innermost, where the factor that they share is still in cache
            is_inner = column in self._reduced or self._has_long_columns()
            outer, inner = (kept, [*reduced, column]) if is_inner else ([*kept, column], reduced)
            if is_inner and column not in self._reduced:
                reductions = [step for step in self.steps if step.op == "reduce"]
                self.tables = dict.fromkeys([*self._per_column(reduced), *reductions], columns)
            self._keep_between_walks(inner)
            return tuple(outer), tuple(inner)
        if columns == self.lanes:
            return (column, *kept), ()
        if kept and self._transposed and self._tile[kept[-1]] <= self._tile[column]:  # the shorter side goes inside
            return (*kept[:-1], column, kept[-1]), ()
        tables = self._per_column(kept[-1:]) if kept and columns <= _LARGEST_TABLE else []
        if not tables:
            return (*kept, column), ()
        self.tables = dict.fromkeys(tables, columns)
        start = max((place + 1 for place, axis in enumerate(kept) if any(axis in s.axes for s in tables)), default=0)
        return tuple(kept[:start]), (*kept[start:], column)

    def _per_column(self, rows: list[int]) -> list[Step]:
        """The values that are the same in all these rows, and cost more than a load."""
        is_same = {step: step.axes.isdisjoint(rows) for step in self.steps}
        used = dict.fromkeys(a for s in self.steps if not is_same[s] or s.op == "reduce" for a in s.args if is_same[a])
        is_cheap = {step: step.op == "load" and step.spacing(self.column) is Spacing.ADJACENT for step in used}
        return [step for step in used if self.column in step.axes and not is_cheap[step]]

    def _keep_between_walks(self, inner: list[int]) -> None:
        """Keeps what is costly to compute, such as a softmax's exponentials, if a later walk needs it again."""
        if (entries := math.prod(map(self.turns, inner)) * self.lanes) > _LARGEST_TABLE:
            return
        walks: dict[Step, set[int]] = {step: set() for step in self.steps}
        for step in reversed(self.steps):
            own = {step.depth - 1} if step.op == "reduce" else {step.depth} if step.op == "store" else walks[step]
            is_full = step.axes >= {*inner, self.column} and step.op != "reduce"
            if len(own) > 1 and step.depth in own and is_full and self._is_costly(step):
                self.tables[step], own = entries, {step.depth}
            for arg in step.args:
                walks[arg] |= own
