"""Whether a joined sweep still suits a device's kernels, and what it costs there."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..expression import APPROXIMATE, DOT, REDUCTIONS, Expr, Type, is_product, nodes
from ..sweep import Sweep
from ..view import View
from .alignment import loops_of

_MOST_NODES = 192
_MOST_VIEWS = 32
_MOST_REDUCTIONS = 5
_MOST_PASSES = 3
_EPILOGUE_LOAD = 12  # steps, for an operand as large as the product's result
_CACHED_ROW = 2**14  # elements; a contiguous row up to this long is read from memory once, however many its passes
_STEPS = {
    **dict.fromkeys(("load", "gather", "constant", "parameter", "position", "field"), 0),
    **dict.fromkeys(("div", "sqrt", "exp", "quotient"), 5),
    **dict.fromkeys(("log", "log1p", "expm1", "tanh", "erf", "erfc"), 20),
    **dict.fromkeys(("sin", "cos", "pow", "remainder", "floor_div"), 40),
    "philox": 60,
}
"""Roughly how many instructions each operation takes for one element. The others take one."""


class Costs(NamedTuple):
    """A kind of device. The first four fields are times, in a unit of its own."""

    launch: int
    byte: int
    step: int
    strided_step: int
    """A step inside a sum down columns, where few threads hide each other's waits."""
    longest_epilogue: int
    """In steps. Tensor cores wait while a product's epilogue runs."""
    needs_plain_matrices: bool
    """Whether a product slows down when its epilogue transposes, or keeps axes from merging."""
    shares_launches: bool
    """Whether independent sweeps gain from running in one launch."""
    has_cores: bool = False
    """Whether it has tensor cores, for which some ops are lowered differently."""

    def of(self, sweep: Sweep) -> int:
        """Leaves out a product's own work, which no join changes."""
        steps = moved = 0
        is_cached = has_cached_rows(sweep)
        for size, work, reduces in _traversals(sweep):
            steps += size * _steps(work) * (self.strided_step if reduces and not is_cached else self.step)
            moved += _bytes(view for node in work if (view := node.view))
        if is_cached:
            moved = _bytes(sweep.sources)
        return self.launch + steps + self.byte * (moved + _bytes(store.view for store in sweep.stores))

    def allows(self, host: Sweep, joined: Sweep) -> bool:
        """Whether the sweep that grew from `host` can run as well as that did."""
        moved_sizes = {view.dtype.itemsize for view, value in joined.stores if value.type is Type.BITS}
        if len(joined.nodes) > _MOST_NODES or len(joined.views) > _MOST_VIEWS or len(moved_sizes) > 1:
            return False
        if not host.reductions:
            return not joined.reductions
        if len(joined.reductions) < len(host.reductions) or not _reductions_span(joined):
            return False
        if len(joined.reductions) > _MOST_REDUCTIONS or max(joined.depth.values()) > _MOST_PASSES:
            return False
        if not any(map(is_product, joined.reductions)):
            before, after = _inner_axes(host, host.dims), _inner_axes(joined, joined.dims)
            walks_rows = before and before <= {*host.reduced}
            return len(after) <= len(before) and bool(walks_rows or _rows_agree(host, joined))
        if joined.dims != host.dims or (len(joined.reductions) > 1 and not self.joins_sums_of(joined)):
            return False
        epilogue = _traversals(joined)[-1].work
        matrices = {view for node in epilogue if (view := node.view) and view.dims == joined.row_dims}
        length = _steps(epilogue) + _EPILOGUE_LOAD * len(matrices)
        is_short = length <= self.longest_epilogue and all(joined.is_per_row(own) for own, _ in joined.stores)
        is_plain = not self.needs_plain_matrices or (_rank(joined) <= _rank(host) and _rows_agree(host, joined))
        return is_short and is_plain

    def joins_sums_of(self, sweep: Sweep) -> bool:
        """Whether it multiplies matrices by vectors, on a device whose kernel for that takes several sums."""
        is_one_row = sum(sweep.dims[axis] > 1 for axis in sweep.kept) == 1
        return self.shares_launches and is_one_row and {node.data is DOT for node in sweep.reductions} == {True}


CPU = Costs(
    launch=10**5,
    byte=1,
    step=1,
    strided_step=1,
    longest_epilogue=2**10,
    needs_plain_matrices=False,
    shares_launches=False,
)
GPU = Costs(
    launch=2**27, byte=16, step=1, strided_step=4, longest_epilogue=60, needs_plain_matrices=True, shares_launches=True
)


class _Traversal(NamedTuple):
    size: int
    work: list[Expr]
    """The nodes that are computed anew in each iteration."""
    reduces: bool


def _traversals(sweep: Sweep) -> list[_Traversal]:
    """Each loop that the kernel makes along a row, and then the work that it does once for each row."""
    size = math.prod(sweep.dims)
    per_row = [value for view, value in sweep.stores if sweep.is_per_row(view)]
    walks: dict[int, list[Expr]] = {}
    for view, value in sweep.stores:
        if not sweep.is_per_row(view):
            walks.setdefault(sweep.depth[value], []).append(value)
    for node in sweep.reductions:
        if not is_product(node):
            walks.setdefault(sweep.depth[node] - 1, []).extend(node.args)
    along = {view for view in sweep.views if not sweep.is_per_row(view)}
    anywhere = {view for view in sweep.views if view.elements > 1}
    deepest = max(sweep.depth.values())
    found = [_Traversal(size, _varying(roots, along, False), depth < deepest) for depth, roots in walks.items()]
    return [*found, _Traversal(sweep.rows, _varying(per_row, anywhere, True), False)]


def _varying(roots: list[Expr], views: set[View], with_reductions: bool) -> list[Expr]:
    varying: dict[Expr, None] = {}
    for node in nodes(roots, lambda node: node.op in REDUCTIONS):
        if with_reductions if node.op in REDUCTIONS else node.view in views or not varying.keys().isdisjoint(node.args):
            varying[node] = None
    return list(varying)


def _steps(work: list[Expr]) -> int:
    return sum(2 if node.data is APPROXIMATE else _STEPS.get(node.op, 1) for node in work)


def _bytes(views: Iterable[View]) -> int:
    return sum(view.elements * view.dtype.itemsize for view in set(views) if view.buffer)


def has_cached_rows(sweep: Sweep) -> bool:
    is_short = bool(sweep.reductions) and sweep.row_length <= _CACHED_ROW
    return (
        is_short and not any(map(is_product, sweep.reductions)) and _inner_axes(sweep, sweep.dims) <= {*sweep.reduced}
    )


def _inner_axes(sweep: Sweep, dims: tuple[int, ...]) -> set[int]:
    """The innermost axis of each operand that has these dims. More than one means a transposition."""
    views = (view for view in sweep.views if view.buffer and view.dims == dims and view.elements > 1)
    return {min((abs(stride), axis) for axis, stride in enumerate(view.strides) if stride)[1] for view in views}


def _rows_agree(host: Sweep, joined: Sweep) -> bool:
    """Whether the operands with one element a row need no transposition that the host did not have."""
    before, after = _inner_axes(host, host.row_dims), _inner_axes(joined, joined.row_dims)
    return after <= before if joined.dims == host.dims else len(after) <= len(before)


def _reductions_span(sweep: Sweep) -> bool:
    """Kernels take it that each reduction's terms vary along every axis."""
    axes: dict[Expr, int] = {}
    for node in sweep.nodes:
        mask = sum(1 << axis for axis, digits in enumerate(view.axes) if digits) if (view := node.view) else 0
        for arg in node.args:
            mask |= axes[arg]
        axes[node] = mask & ~sum(1 << axis for axis in sweep.reduced) if node.op in REDUCTIONS else mask
    whole = sum(1 << axis for axis, dim in enumerate(sweep.dims) if dim > 1)
    return all(axes[node.args[0]] == whole for node in sweep.reductions)


def _rank(sweep: Sweep) -> int:
    return sum(not loop.is_reduced for loop in loops_of(sweep, sweep.stores[0].view))
