"""Encodes a sweep's work on one tile as a routine: the words that `loops.interpreter` runs."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ...compiler.expression import Expr, load
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ...core.layout import Dims
from ..numpy.device import CACHE_LINE
from ..numpy.tiling import Tiling
from .blocks import Block, block_of, padded
from .fusion import fused
from .listing import Instruction, Loop, Place, Register, listing
from .loops import interpreter
from .loops.interpreter import AXIS_BYTES, FIRST_AXIS, NO_BUFFER, OWN_MEMORY, WORD
from .loops.library import library
from .steps import Access, span, steps_of

_SHORTEST_SHARE = 64
LOCAL = "(local)"
"""Each thread's private buffer. A view of it holds only the current tile."""


def routine_of(sweep: Sweep, tile: Dims, buffers: list[str]) -> Routine:
    """Compiles a sweep for one tile shape: lowers it to steps, fuses them, picks a block, and encodes the loops."""
    sweep, tiles = _with_merged_axes(sweep.with_nodes(plain_load), tile)
    steps = fused(steps_of(sweep))
    block = block_of(steps, tiles.shape, sweep.reduced)
    return Routine(listing(steps, *tiles, sweep.reduced, block), tiles, block, buffers, sweep.reduced)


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


class Routine:
    """An encoded loop nest. It refers to buffers by index in `buffers`, and appends new ones. Its last axis has
    size 1.
    """

    def __init__(self, root: Loop, tiles: Tiling, block: Block, buffers: list[str], reduced: Dims = ()) -> None:
        self._block, self._rank = block, len(tiles.dims)
        self._accesses = [place for place in _places(root) if isinstance(place, Access)]
        buffers += dict.fromkeys(each.buffer for each in self._accesses if each.buffer not in (*buffers, LOCAL, ""))
        first = FIRST_AXIS + self._rank * AXIS_BYTES
        self._cursors = {access: first + index * WORD for index, access in enumerate(self._accesses)}
        self._frame_cursor = first + len(self._accesses) * WORD
        self.frame_bytes = padded(self._frame_cursor + WORD, CACHE_LINE)
        self._registers: dict[Register, int] = {}
        self._free: defaultdict[tuple[int, bool, bool], list[int]] = defaultdict(list)
        self._allocate(root)
        self.tiles = math.prod(tiles.counts)
        self.words = array("q", [*self._header(tiles, buffers, reduced), *self._instructions(root), 0])

    def _header(self, tiles: Tiling, buffers: list[str], reduced: Dims) -> Iterator[int]:
        yield from (self._rank, len(self._accesses))
        for access in self._accesses:
            yield from (
                {LOCAL: OWN_MEMORY, "": NO_BUFFER}.get(access.buffer) or buffers.index(access.buffer),
                access.offset,
            )
        counts = tiles.counts
        results = math.prod(dim for axis, dim in enumerate(tiles.dims) if axis not in reduced)
        for axis in reversed(range(self._rank)):
            yield from (tiles.dims[axis], tiles.shape[axis], self._block.along(axis), counts[axis])
            for access in self._accesses:
                if access.buffer == LOCAL or counts[axis] == 1:
                    yield 0
                elif axis in reduced and access.is_per_row:
                    yield results * access.dtype.itemsize
                else:
                    yield access.strides[axis] * tiles.shape[axis]
            results *= counts[axis] if axis in reduced else 1

    def _instructions(self, loop: Loop, outer: Dims = ()) -> list[int]:
        axes = outer if loop.axis is None else (loop.axis, *outer)
        words, block, loops = [], self._block, library()
        absent, nothing = self._axis(self._rank - 1), (self._frame_cursor, 0, 0, 0)
        ahead = self._prefetches(loop, axes)
        for item in loop.body:
            if isinstance(item, Loop):
                words += self._instructions(item, axes)
                continue
            words.append(loops.address(item.write, *item.variant))
            words.append(self._axis(block.row_axis) if item.has_rows else absent)
            words.append(self._axis(block.column_axis) if item.has_columns else absent)
            words += ahead.pop() if ahead and self._is_full(item) else nothing
            for place in item.operands:
                words += self._operand(place)
            words += item.words
            for group in item.extents:
                words += [len(group), *map(self._axis, group)]
        if loop.axis is not None:
            used = [place for place in _places(loop) if isinstance(place, Access) and place.strides[loop.axis]]
            moves = [word for access in used for word in (self._cursors[access], access.strides[loop.axis])]
            head = [loops.address(interpreter.repeat), absent, absent, *nothing, self._axis(loop.axis)]
            words += [*head, block.along(loop.axis), len(words) * WORD, len(used), *moves]
        return words

    def _prefetches(self, loop: Loop, axes: Dims) -> list[tuple[int, int, int, int]]:
        """The blocks to prefetch: for each tensor that the loop's instructions stream through, the next uncached block.

        A wide block is divided among several instructions, so that memory stays busy throughout.
        """
        block, operands = self._block, []
        carriers = sum(isinstance(item, Instruction) and self._is_full(item) for item in loop.body)
        own = (place for item in loop.body if isinstance(item, Instruction) for place in item.operands)
        for access in dict.fromkeys(place for place in own if isinstance(place, Access)):
            cursor, _, row_step, column_step = self._operand(access)
            if access.buffer in ("", LOCAL) or not 0 < column_step <= 2 * access.dtype.itemsize:
                continue
            size = max(abs(row_step) * block.rows, column_step * block.columns)
            moves = ((axis, access.strides[axis] * block.along(axis)) for axis in axes)
            far = (move for axis, move in moves if abs(move) >= size or (move and axis == block.column_axis))
            if distance := next(far, 0):
                operands.append((cursor, distance, row_step, column_step))
        most = min(carriers // max(len(operands), 1), block.columns // _SHORTEST_SHARE)
        shares = 4 if most >= 4 else 2 if most >= 2 else 1
        return [
            (cursor, distance + share * block.columns * column_step // shares, row_step, column_step // shares)
            for share in range(shares)
            for cursor, distance, row_step, column_step in operands
        ][::-1]

    def _is_full(self, instruction: Instruction) -> bool:
        return instruction.has_columns and (instruction.has_rows or self._block.rows == 1)

    def _axis(self, axis: int) -> int:
        return FIRST_AXIS + (self._rank - 1 - axis) * AXIS_BYTES

    def _operand(self, place: Place) -> tuple[int, int, int, int]:
        if isinstance(place, Access):
            return self._cursors[place], 0, place.strides[self._block.row_axis], place.strides[self._block.column_axis]
        steps = (self._row_bytes(place) * place.has_rows, place.lane.size * place.has_columns)
        return self._frame_cursor, self._registers[place], *steps

    def _row_bytes(self, register: Register) -> int:
        return padded(self._block.columns if register.has_columns else 1) * register.lane.size

    def _allocate(self, loop: Loop) -> None:
        """Allocates registers. Each is freed at its last use in its own loop, and that instruction's result may reuse
        it.
        """
        uses = [_places(item) if isinstance(item, Loop) else item.operands for item in loop.body]
        last = {place: index for index, places in enumerate(uses) for place in places}
        own: set[Register] = set()
        for index, item in enumerate(loop.body):
            if isinstance(item, Loop):
                self._allocate(item)
            ending = [
                p for p in dict.fromkeys(uses[index]) if isinstance(p, Register) and p in own and last[p] == index
            ]
            is_in_place = isinstance(item, Instruction) and item.is_in_place
            self._release(ending if is_in_place else [])
            target = None if isinstance(item, Loop) else item.operands[0]
            if isinstance(target, Register) and target not in self._registers:
                own.add(target)
                self._registers[target] = self._offset_for(target)
            self._release([] if is_in_place else ending)

    def _release(self, registers: list[Register]) -> None:
        for register in registers:
            self._free[_kind(register)].append(self._registers[register])

    def _offset_for(self, register: Register) -> int:
        if free := self._free[_kind(register)]:
            return free.pop()
        start = self.frame_bytes
        self.frame_bytes += self._row_bytes(register) * (self._block.rows if register.has_rows else 1)
        return start


def _kind(register: Register) -> tuple[int, bool, bool]:
    return register.lane.size, register.has_rows, register.has_columns


def _places(loop: Loop) -> list[Place]:
    inside = (_places(item) if isinstance(item, Loop) else item.operands for item in loop.body)
    return list(dict.fromkeys(place for places in inside for place in places))
