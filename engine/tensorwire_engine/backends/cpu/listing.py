"""Arranges a sweep's steps into a loop nest over a tile's blocks, hoisting each step as far out as possible."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.dtypes import DType
from ...core.layout import Dims
from .blocks import Block, is_transposed
from .loops import arithmetic, transfers
from .loops.code import LANES, Value
from .loops.lanes import Lane
from .loops.vectors import Spacing
from .steps import Access, Step


@dataclass(eq=False, slots=True)
class Register:
    """A block's temporary values, kept in the thread's frame. It broadcasts along an axis that it lacks."""

    lane: Lane
    has_rows: bool
    has_columns: bool


Place = Register | Access


class Instruction(NamedTuple):
    """One call of a vector loop. `write` generates that loop's code, specialized on `variant`."""

    write: Callable[..., Value]
    variant: tuple[Hashable, ...]
    has_rows: bool
    has_columns: bool
    operands: tuple[Place, ...]
    """The first operand is the destination."""
    words: tuple[int, ...] = ()
    extents: tuple[Dims, ...] = ()
    """Lists of axes whose extents the instruction needs. They are encoded after `words`."""

    @property
    def is_in_place(self) -> bool:
        """Whether the instruction's result may reuse an operand's register."""
        return self.write is arithmetic.compute


@dataclass(eq=False)
class Loop:
    """A loop over the blocks along one axis. The root of the nest runs once, and its `axis` is None."""

    axis: int | None
    body: list[Instruction | Loop] = field(default_factory=list)


class _Known(NamedTuple):
    place: Place
    level: int
    """The depth of the loop that computes the value."""


def listing(steps: Sequence[Step], dims: Dims, tile: Dims, reduced: Dims, block: Block) -> Loop:
    """The loop nest for one tile: the kept axes outside, and inside them a walk for each level of reductions."""
    writer = _Writer(steps, dims, tile, block)
    inner = (block.row_axis, block.column_axis)
    order = [
        axis for axis in (*(a for a in range(len(tile)) if a not in inner), *inner) if tile[axis] > block.along(axis)
    ]
    with writer.inside([axis for axis in order if axis not in reduced]):
        for depth in range(max(step.depth for step in steps) + 1):
            stores = [step for step in steps if step.op == "store" and step.depth == depth]
            reductions = [step for step in steps if step.op == "reduce" and step.depth == depth + 1]
            writer.walk_rows(stores, reductions, reduced, [axis for axis in order if axis in reduced])
    return writer.root


class _Writer:
    def __init__(self, steps: Sequence[Step], dims: Dims, tile: Dims, block: Block) -> None:
        self.root = Loop(None)
        self._steps, self._block = steps, block
        self._uses = Counter(arg for step in steps for arg in step.args)
        self._has_whole_vectors = not dims[block.column_axis] % LANES and not tile[block.column_axis] % LANES
        self._open = [self.root]
        self._known: dict[Step, _Known] = {}

    @contextmanager
    def inside(self, axes: Sequence[int]) -> Iterator[None]:
        """Opens nested loops. Each is appended to its parent when it closes, so it follows whatever was hoisted out of
        it.
        """
        outer = len(self._open)
        self._open += map(Loop, axes)
        yield
        while len(self._open) > outer:
            if (loop := self._open.pop()).body:
                self._open[-1].body.append(loop)
        self._known = {step: known for step, known in self._known.items() if known.level < outer}

    def walk_rows(self, stores: list[Step], reductions: list[Step], reduced: Dims, loops: list[int]) -> None:
        """Emits one walk along the rows, which performs these stores and reductions."""
        level, results = len(self._open) - 1, {}
        needed = {*stores, *(arg for step in reductions for arg in step.args)}
        for step in reversed(self._steps):
            if step in needed and step not in self._known:
                needed.update(step.args)
        direct = {store.args[0]: store for store in stores if self._is_direct_store(store)}
        with self.inside(loops):
            for step in self._steps:
                if step in reductions:
                    results[step] = self._reduce(step, reduced, level)
                elif step in needed and step not in self._known:
                    if store := direct.get(step):
                        self._known[store] = self._write(step, store.data)
                    else:
                        self._known[step] = self._write(step)
        self._known |= {step: _Known(place, level) for step, place in results.items()}

    def _shape(self, step: Step) -> tuple[bool, bool]:
        return self._block.row_axis in step.axes, self._block.column_axis in step.axes

    def _is_direct(self, step: Step) -> bool:
        """Whether other loops can use the tensor directly as an operand, with no load or store instruction."""
        is_adjacent = step.spacing(self._block.column_axis) is Spacing.ADJACENT
        return is_adjacent and self._has_whole_vectors and step.lane.is_stored_as(step.data.dtype)

    def _is_direct_store(self, store: Step) -> bool:
        (value,) = store.args
        is_own = self._uses[value] == 1 and value.axes == store.axes and value.op in ("compute", "load")
        if value.op == "load" and is_own:
            is_own = not (self._is_direct(value) and not value.args)
        return is_own and self._is_direct(store)

    def _write(self, step: Step, target: Place | None = None) -> _Known:
        args = [self._known[arg] for arg in step.args]
        own = [level for level, loop in enumerate(self._open) if loop.axis in step.axes]
        level = max([0, *own, *[arg.level for arg in args]])
        if step.op == "load" and not args and self._is_direct(step):
            return _Known(step.data, level)
        shape = self._shape(step)
        target = step.data if step.op == "store" else target or Register(step.lane, *shape)
        self._open[level].body.append(self._instruction(step, shape, target, [arg.place for arg in args]))
        return _Known(target, level)

    def _instruction(self, step: Step, shape: tuple[bool, bool], target: Place, args: list[Place]) -> Instruction:
        lane, data = step.lane, step.data
        match step.op:
            case "compute":
                variant = (data, lane, *[arg.lane for arg in step.args])
                return Instruction(arithmetic.compute, variant, *shape, (target, *args))
            case "constant" | "parameter":
                return Instruction(arithmetic.fill, (lane,), *shape, (target,), (data,))
            case "position":
                return Instruction(arithmetic.position, (lane,), *shape, (target, data))
            case "is_inside":
                return Instruction(arithmetic.is_inside, (), *shape, (target, data[0]), data[1:])
            case "count":
                return Instruction(arithmetic.count_elements, (), *shape, (target,), extents=(data,))
            case "load" if is_transposed(step, self._block):
                return Instruction(transfers.load_transposed, (data.dtype, lane), *shape, (target, data))
            case "store" if is_transposed(step, self._block):
                return Instruction(transfers.store_transposed, (data.dtype, lane), *shape, (target, *args))
            case "store":
                variant = (data.dtype, lane, step.spacing(self._block.column_axis) is Spacing.ADJACENT)
                return Instruction(transfers.store, variant, *shape, (target, *args))
        return self._load(step, target, args)

    def _load(self, step: Step, target: Place, args: list[Place]) -> Instruction:
        access, column = step.data, self._block.column_axis
        tests = tuple(column in test.axes for test in step.tests)
        along = step.spacing(column)
        if along is Spacing.STRIDED and self._block.columns < LANES * 3 // 4:
            along = Spacing.SCATTERED
        loading = transfers.Loading(access.dtype, step.lane, along, tests, bool(step.offset))
        buffer = Access(access.buffer, DType.U8, 0, (0,) * len(access.strides))
        return Instruction(
            transfers.load, (loading,), *self._shape(step), (target, access, buffer, *args), (access.end,)
        )

    def _reduce(self, step: Step, reduced: Dims, level: int) -> Place:
        """Emits the reduction of one block, and merges it into the result of the earlier blocks."""
        (take, merge), (value, identity), block = step.data, step.args, self._block
        place, lanes = self._known[value].place, (step.lane, value.lane)
        (has_rows, has_columns), start = self._shape(value), self._known[identity].place
        total, body = Register(step.lane, *self._shape(step)), self._open[-1].body
        if is_looped := len(self._open) - 1 > level:
            clearing = Instruction(arithmetic.fill, (step.lane,), *self._shape(step), (total,), (identity.data,))
            self._open[level].body.append(clearing)
        if block.column_axis in reduced:
            folded, variant = Register(step.lane, has_rows, False), (take, merge, *lanes)
            body.append(Instruction(arithmetic.fold_columns, variant, has_rows, True, (folded, place, start)))
            if not is_looped and block.row_axis not in reduced:
                return folded
            take, place, lanes, has_columns = merge, folded, (step.lane, step.lane), False
        operands = (total, place, total if is_looped else start)
        if block.row_axis in reduced:
            body.append(Instruction(arithmetic.fold_rows, (take, *lanes), True, has_columns, operands))
        else:
            body.append(Instruction(arithmetic.compute, (take, *lanes, step.lane), has_rows, has_columns, operands))
        return total
