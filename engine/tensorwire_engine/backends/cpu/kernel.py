"""Turns a sweep into routines, and encodes the routines of one launch as the words that `loops.tasks` runs."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...compiler.expression import Expr, Type, load
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.layout import Digit, Dims
from ..numpy.tiling import Tiling
from .bytecode import Bytecode
from .loop_order import LoopOrder
from .loops.library import library
from .nest import CompiledNest
from .routine import Routine
from .steps import span, steps_of
from .tiling import tiling

COMPILED_FROM = 2**17
"""Work from which a sweep is compiled. Below it, LLVM would take as long as a thousand interpreted runs."""
_MOST_STEPS = 300  # in a compiled nest, as LLVM's time grows faster than the formula
_ELEMENTS_FOR_A_THREAD = 2**15  # less work than this is faster than waking a thread
_NODES_OF_A_SIMPLE_SWEEP = 8
_FEWEST_CHANNELS = 8


class Kernel:
    """One launch's code. Each tile of `last` is a task, which first runs the `first` routines at each step along k."""

    def __init__(
        self,
        buffers: list[str],
        elements: int,
        last: Routine,
        first: Sequence[Routine] = (),
        parts: int = 1,
        local_bytes: int = 0,
    ) -> None:
        """`elements` estimates the work, as the number of elements in a simple sweep that takes as long."""
        routines = [last, *first]
        self.name = "product" if first else "tiles"
        self.buffers = buffers
        self.is_brief = elements < _ELEMENTS_FOR_A_THREAD
        self.threads = min(last.tiles, max(elements // _ELEMENTS_FOR_A_THREAD, 1))
        self.memory_bytes = local_bytes + max(routine.frame_bytes for routine in routines)
        self._routines = routines  # they own their words and their machine code
        last_address, *addresses = (address_of(routine.words) for routine in routines)
        steps = first[0].tiles * parts // last.tiles if first else 0
        head = [last.tiles, parts, steps, -(-steps // parts), local_bytes]
        self._words = array("q", [*head, last_address, len(first), *addresses])
        self.address = address_of(self._words)

    @classmethod
    def of(cls, sweep: Sweep, in_place: bool) -> Kernel:
        buffers: list[str] = []
        work = work_of(sweep)
        return cls(buffers, work, routine_of(sweep, tiling(sweep).shape, buffers, work, in_place))


def address_of(words: array[int]) -> int:
    return words.buffer_info()[0]


def work_of(sweep: Sweep) -> int:
    """The number of elements in a simple sweep that takes as long."""
    walks = max(sweep.depth.values())
    return sweep.rows * sweep.row_length * (-(-len(sweep.nodes) // _NODES_OF_A_SIMPLE_SWEEP) + max(walks - 1, 0))


def routine_of(sweep: Sweep, tile: Dims, buffers: list[str], work: int, in_place: bool = False) -> Routine:
    """Compiles a sweep for one tile shape, if its launch has enough `work`. Otherwise the sweep is interpreted."""
    sweep, tiles = _with_merged_axes(sweep.with_nodes(plain_load).with_nodes(partial(_with_channels, tile)), tile)
    if work >= COMPILED_FROM and len(steps := steps_of(sweep)) <= _MOST_STEPS:
        order = LoopOrder(sweep, tiles.shape, steps, library().processor, in_place)
        if order.lanes > 1:
            return CompiledNest(order, tiles, buffers, sweep.reduced)
    return Bytecode.of(steps_of(sweep), tiles, buffers, sweep.reduced)


def plain_load(node: Expr) -> Expr | None:
    """Rewrites a gather as a strided load, if it is a window that never reaches the padding."""
    if node.op != "gather":
        return None
    view: View = node.data
    dims, strides, offset = view.dims, view.strides, view.offset
    for index, (extent, stride) in zip(node.args[1:], view.indexed, strict=True):
        if index.op != "position" or not all(0 <= end < extent for end in span(index.data)):
            return None
        dims, offset = tuple(map(max, dims, index.data.dims)), offset + stride * index.data.offset
        strides = tuple(own + stride * step for own, step in zip(strides, index.data.strides, strict=True))
    return load(view._replace(indexed=()).strided(dims, strides, offset), node.type)


def _with_channels(tile: Dims, node: Expr) -> Expr | None:
    """Makes a window index single elements, not pixels, if a pixel has too few channels to fill a vector.

    The channels can then merge with the window's innermost axis.
    """
    view = node.view
    if node.op != "gather" or not view or 1 not in view.strides or any(a.op != "position" for a in node.args[1:]):
        return None
    axis = view.strides.index(1)
    count, pitches = view.dims[axis], [stride for _, stride in view.indexed]
    if count >= _FEWEST_CHANNELS or count != tile[axis] or count not in pitches:
        return None
    place = pitches.index(count)
    pixel: View = node.args[1 + place].data
    if pixel.strides[axis] or not axis or pixel.strides[axis - 1] != 1:
        return None
    dims = [count if own == axis else dim for own, dim in enumerate(pixel.dims)]
    steps = [1 if own == axis else count * step for own, step in enumerate(pixel.strides)]
    args, indexed = list(node.args), list(view.indexed)
    args[1 + place] = Expr("position", Type.WHOLE, data=pixel.strided(dims, steps, count * pixel.offset))
    indexed[place] = Digit(count * indexed[place].extent, 1)
    return Expr("gather", node.type, tuple(args), view.at(axis, 0)._replace(indexed=tuple(indexed)))


def _with_merged_axes(sweep: Sweep, tile: Dims) -> tuple[Sweep, Tiling]:
    """Merges contiguous axes, keeping the tiles' numbering. Appends a spare axis of size 1, for absent rows or
    columns.
    """
    strides = {view: view.strides for view in sweep.views}
    axes: list[int] = []
    dims: list[int] = []
    shape: list[int] = []
    for axis, (dim, size) in enumerate(zip(sweep.dims, tile, strict=True)):
        is_alike = axis and size == dim and (axis in sweep.reduced) == (axis - 1 in sweep.reduced)
        if is_alike and all(own[axis - 1] == own[axis] * dim for own in strides.values()):
            axes[-1], dims[-1], shape[-1] = axis, dims[-1] * dim, shape[-1] * dim
        else:
            axes.append(axis)
            dims.append(dim)
            shape.append(size)
    tiles = Tiling((*dims, 1), (*shape, 1))
    merged = sweep.with_views(
        lambda view: view.strided(tiles.dims, [*(strides[view][a] for a in axes), 0], view.offset)
    )
    reduced = tuple(place for place, axis in enumerate(axes) if axis in sweep.reduced)
    return replace(merged, dims=tiles.dims, reduced=reduced), tiles
