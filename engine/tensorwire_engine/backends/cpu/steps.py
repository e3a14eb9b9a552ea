"""Lowers a sweep's formulas to steps, each of which is one operation on vectors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...compiler.expression import REDUCTIONS, Expr, Type
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.dtypes import INT8S, DType
from ...core.layout import Dims
from .loops.lanes import Lane
from .loops.vectors import Spacing

_EXACT = 2**23  # integers up to this are computed in f32, which is faster and has a vector division
_SHORT_SUM = 16  # longer sums are accumulated in f64
_LANES = {Type.REAL: Lane.REAL, Type.WHOLE: Lane.WHOLE, Type.TRUTH: Lane.TRUTH}
_MERGES = {"sum": "add", "product": "mul", "largest": "max", "smallest": "min"}
_NUMPY_TYPES = {Type.REAL: np.float32, Type.WHOLE: np.int64, Type.TRUTH: np.bool_, Type.BITS: np.uint64}


class Access(NamedTuple):
    """A strided access to a buffer, in bytes. With no buffer, it generates positions instead."""

    buffer: str
    dtype: DType
    offset: int
    strides: Dims
    end: int = 0
    """The buffer has at least this many bytes."""
    is_per_row: bool = False
    """Marks a per-row store. If a row is reduced in parts, each part stores to its own slot."""

    @property
    def axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride]


@dataclass(eq=False, slots=True)
class Step:
    """One operation. `op` is its kind, and `data` is its function, number, access or axes.

    The `args` of a `load` that may be out of bounds are the fill value, the bounds tests, and optionally a byte offset.
    The `args` of a `reduce` are the value and the identity, and its `data` is the functions that accumulate an element
    and merge two results.
    """

    op: str
    lane: Lane
    args: tuple[Step, ...]
    data: Any
    axes: frozenset[int]
    """The axes along which the value varies."""
    depth: int = 0
    """The number of walks along a row that must finish before the value is known."""
    magnitude: float = math.inf
    """A bound on the magnitude, for a value in an f32 lane that is known to be an integer."""

    @property
    def is_transfer(self) -> bool:
        return self.op in ("load", "store")

    @property
    def is_real(self) -> bool:
        return self.lane in (Lane.REAL, Lane.DOUBLE)

    @property
    def tests(self) -> list[Step]:
        return [arg for arg in self.args[1:] if arg.lane is Lane.TRUTH]

    @property
    def offset(self) -> Step | None:
        return self.args[-1] if len(self.args) > 1 and self.args[-1].lane is Lane.WHOLE else None

    def spacing(self, axis: int) -> Spacing:
        """The access pattern of a load or a store along an axis."""
        stride, size = self.data.strides[axis], self.data.dtype.itemsize
        if axis not in self.axes:
            return Spacing.SAME
        if self.offset and axis in self.offset.axes:
            return Spacing.SCATTERED
        return {size: Spacing.ADJACENT, 2 * size: Spacing.ALTERNATE}.get(stride, Spacing.STRIDED)


def steps_of(sweep: Sweep) -> list[Step]:
    """The sweep's steps, in topological order and without repeats."""
    lowering = _Lowering(sweep)
    first: dict[Hashable, Step] = {}
    same: dict[Step, Step] = {}
    for step in ordered([lowering.store(view, value) for view, value in sweep.stores]):
        step.args = tuple(same[arg] for arg in step.args)
        same[step] = first.setdefault((step.op, step.lane, step.args, step.data), step)
    return list(first.values())


def ordered(roots: Iterable[Step]) -> list[Step]:
    """The steps that `roots` depend on, each after its arguments."""
    order: dict[Step, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        step, is_ready = stack.pop()
        if is_ready:
            order.setdefault(step)
        elif step not in order:
            stack += [(step, True), *((arg, False) for arg in reversed(step.args))]
    return list(order)


def _step(op: str, lane: Lane, args: tuple[Step, ...], data: Any, strides: Dims = ()) -> Step:
    axes = frozenset([axis for axis, stride in enumerate(strides) if stride]).union(*[arg.axes for arg in args])
    return Step(op, lane, args, data, axes, max([arg.depth for arg in args], default=0))


def _computed(function: str, *args: Step, lane: Lane | None = None) -> Step:
    return _step("compute", lane or args[-1].lane, args, function)


def number(value: float, lane: Lane, magnitude: float = math.inf, op: str = "constant") -> Step:
    """A compiled loop nest has each `constant` in its code, and takes each `parameter` as data."""
    dtype = f"{'f' if lane in (Lane.REAL, Lane.DOUBLE) else 'i'}{lane.size}"
    with np.errstate(over="ignore"):
        word = np.full(2, -value if lane is Lane.TRUTH else value).astype(dtype).view(np.int64)[0]
    return Step(op, lane, (), int(word), frozenset(), magnitude=magnitude)


def _integer(value: int, op: str = "parameter") -> Step:
    is_exact = int(np.float32(value)) == value
    return number(value, Lane.REAL, abs(value), op) if is_exact else number(value, Lane.WHOLE, op=op)


def _as(lane: Lane, step: Step) -> Step:
    if step.lane is lane:
        return step
    # Only 32-bit integers have a vector conversion on every processor.
    is_small = lane is Lane.WHOLE and step.magnitude <= _EXACT
    return _computed("to_small_whole" if is_small else f"to_{lane.name.lower()}", step, lane=lane)


def _integer_op(function: str, *args: Step, lane: Lane | None = None) -> Step:
    """An integer operation. It stays in f32 lanes if all its operands are there and the result is provably exact."""
    numbers = args[function == "select" :]
    sizes = [each.magnitude for each in numbers]
    magnitude = max(sizes)
    if magnitude < math.inf and function in ("add", "sub", "mul", "quotient"):
        magnitude = math.prod(sizes) if function == "mul" else sum(sizes)
        magnitude = magnitude if magnitude <= _EXACT else math.inf
    if magnitude == math.inf or function in ("philox", "floor_div", "remainder", "pow", "and"):
        return _computed(function, *args[: -len(numbers)], *(_as(Lane.WHOLE, arg) for arg in numbers), lane=lane)
    function = {"max": "greater", "min": "lesser"}.get(function, function)  # integers are never NaN
    step = (
        _computed("floor", _computed("div", *args)) if function == "quotient" else _computed(function, *args, lane=lane)
    )
    step.magnitude = magnitude
    return step


def access_of(view: View) -> Access:
    size = view.dtype.itemsize if view.buffer else 1
    strides = tuple(stride * size for stride in view.strides)
    return Access(view.buffer, view.dtype, view.offset * size, strides, (span(view)[1] + 1) * size)


def span(view: View) -> tuple[int, int]:
    """The smallest and the largest offset that a view reaches."""
    moves = [(extent - 1) * stride for axis in (*view.axes, view.indexed) for extent, stride in axis]
    return view.offset + sum(min(move, 0) for move in moves), view.offset + sum(max(move, 0) for move in moves)


class _Lowering:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        is_long = any(view.dtype.itemsize == 8 for view, value in sweep.stores if value.type is Type.BITS)
        self._lanes = _LANES | {Type.BITS: Lane.LONG_BITS if is_long else Lane.BITS}
        self._steps: dict[Expr, Any] = {}  # a moments node has a list of three steps
        for node in sweep.nodes:
            self._steps[node] = self._lowered(node, *[self._steps[arg] for arg in node.args])

    def store(self, view: View, value: Expr) -> Step:
        step = self._real(value) if value.type is Type.WHOLE and view.dtype.is_floating else self._steps[value]
        if value.type is Type.WHOLE and view.dtype is DType.S64:
            step = _as(Lane.WHOLE, step)
        access = access_of(view)._replace(is_per_row=self._sweep.is_per_row(view))
        return _step("store", step.lane, (step,), access, view.strides)

    def _lowered(self, node: Expr, *args: Any) -> Any:
        is_whole = node.type is Type.WHOLE
        match node.op:
            case "constant" | "parameter":
                with np.errstate(over="ignore"):
                    value: Any = np.full(1, node.data, _NUMPY_TYPES[node.type]).item()
                if is_whole:
                    return _integer(value, node.op)
                is_integer = node.op == "constant" and node.type is Type.REAL and value > 0 and value.is_integer()
                return number(value, self._lanes[node.type], value if is_integer else math.inf, node.op)
            case "position":
                step = _step("position", Lane.WHOLE, (), access_of(node.data), node.data.strides)
                if node.data.end <= _EXACT:
                    step.lane, step.magnitude = Lane.REAL, node.data.end
                return step
            case "load" | "gather":
                return self._load(node, *args)
            case "cast" if node.type is Type.REAL:
                return self._real(node.args[0])
            case "cast" if is_whole and args[0].lane is Lane.REAL and args[0].magnitude < math.inf:
                return args[0]
            case "select" if node.type is Type.REAL:
                step = _computed("select", *args)
                step.magnitude = max(args[1].magnitude, args[2].magnitude)
                return step
            case "cast" if is_whole:
                step = _as(Lane.REAL if args[0].lane is Lane.TRUTH else Lane.WHOLE, args[0])
                step.magnitude = 1 if step.lane is Lane.REAL else math.inf
                return step
            case "field":
                return args[0][node.data]
            case "moments":
                return self._moments(*args)
            case "merged_moments":
                return self._merged_moments(*args)
            case op if op in REDUCTIONS:
                return self._integer_reduction(op, *args) if is_whole else self._real_reduction(op, *args)
        compute = _integer_op if node.args[-1].type is Type.WHOLE else _computed
        return compute(node.op, *args, lane=Lane.TRUTH if node.type is Type.TRUTH else None)

    def _real(self, node: Expr) -> Step:
        step: Step = self._steps[node]
        if node.type is Type.WHOLE and step.lane is Lane.REAL:
            real = _computed("add", step, number(0, Lane.REAL))  # turns −0 into 0, as an integer has no −0
            real.magnitude = step.magnitude
            return real
        return _as(Lane.REAL, step)

    def _load(self, node: Expr, outside: Step | None = None, *indices: Step) -> Step:
        """Lowers a load or gather. Affine indices become strides, and get a bounds test only if they can be outside."""
        view, lane, magnitude = node.data, self._lanes[node.type], math.inf
        if node.type is Type.WHOLE and view.dtype in (*INT8S, DType.BOOL):
            magnitude = max(255, outside.magnitude if outside else 0)
            lane = Lane.REAL if magnitude < math.inf else lane
        access, tests, offsets = access_of(view), [], []
        for source, index, (extent, stride) in zip(node.args[1:], indices, view.indexed, strict=True):
            stride *= view.dtype.itemsize
            if source.op == "position":
                strides = tuple(own + stride * step for own, step in zip(access.strides, index.data.strides))  # noqa: B905
                access = access._replace(offset=access.offset + stride * index.data.offset, strides=strides)
                least, greatest = span(source.data)
                if least >= 0 and greatest < extent:
                    continue
                if max(source.data.end, extent) < 2**31:
                    tests.append(_step("is_inside", Lane.TRUTH, (), (index.data, extent), index.data.strides))
                    continue
            else:
                offsets.append(_integer_op("mul", index, _integer(stride)))
            tests.append(_integer_op("within", index, _integer(extent), lane=Lane.TRUTH))
        args: tuple[Step, ...] = (_as(lane, outside), *tests) if outside and tests else ()
        if offsets:
            args += (_as(Lane.WHOLE, reduce(lambda a, b: _integer_op("add", a, b), offsets)),)
        step = _step("load", lane, args, access, access.strides)
        step.magnitude = magnitude
        return step

    def _reduced(self, take: str, merge: str, identity: Step, value: Step) -> Step:
        axes = frozenset(self._sweep.kept) & value.axes
        return Step("reduce", identity.lane, (value, identity), (take, merge), axes, value.depth + 1)

    def _real_reduction(self, op: str, value: Step) -> Step:
        if op == "sum" and self._sweep.row_length > _SHORT_SUM:
            return _as(Lane.REAL, self._reduced("add_widened", "add", number(0, Lane.DOUBLE), value))
        if op in ("largest", "smallest") and value.magnitude < math.inf:
            return self._integer_reduction(op, value)
        identity = {"sum": 0, "product": 1, "largest": -math.inf, "smallest": math.inf}[op]
        return self._reduced(_MERGES[op], _MERGES[op], number(identity, Lane.REAL), value)

    def _integer_reduction(self, op: str, value: Step) -> Step:
        if op in ("largest", "smallest") and value.lane is Lane.REAL:
            # Integers are never NaN.
            take, identity = ("greater", -math.inf) if op == "largest" else ("lesser", math.inf)
            step = self._reduced(take, take, number(identity, Lane.REAL), value)
            step.magnitude = value.magnitude
            return step
        identity = {"sum": 0, "product": 1, "largest": -(2**63), "smallest": 2**63 - 1}[op]
        return self._reduced(_MERGES[op], _MERGES[op], number(identity, Lane.WHOLE), _as(Lane.WHOLE, value))

    def _moments(self, value: Step) -> list[Step]:
        """Computes moments from Σx and Σx² in f64. Its 29 extra bits absorb the cancellation, because x has been
        shifted by one of the row's elements.
        """
        zero = number(0, Lane.DOUBLE)
        total, squares = (self._reduced(take, "add", zero, value) for take in ("add_widened", "add_square"))
        count = _step("count", Lane.DOUBLE, (), self._sweep.reduced)
        mean = _computed("div", total, count)
        spread = _computed("max", _computed("sub", squares, _computed("mul", total, mean)), zero)
        return [_as(Lane.REAL, step) for step in (count, mean, spread)]

    def _merged_moments(self, counts: Step, means: Step, spreads: Step) -> list[Step]:
        count = self._real_reduction("sum", counts)
        mean = _computed("div", self._real_reduction("sum", _computed("mul", counts, means)), count)
        distance = _computed("sub", means, mean)
        shares = _computed("add", spreads, _computed("mul", counts, _computed("mul", distance, distance)))
        return [count, mean, self._real_reduction("sum", shares)]
