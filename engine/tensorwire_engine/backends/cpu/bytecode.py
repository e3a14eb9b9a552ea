"""Encodes a small sweep as a list of calls to precompiled vector loops, so that it needs no compilation of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ...core.layout import Dims
from ..numpy.tiling import Tiling
from .blocks import Block, block_of
from .listing import Instruction, Loop, Place, Register, listing
from .loops import interpreter
from .loops.interpreter import WORD
from .loops.library import library
from .routine import Routine
from .steps import Access, Step
from .tiling import padded


class Bytecode(Routine):
    def __init__(self, root: Loop, tiles: Tiling, block: Block, buffers: list[str], reduced: Dims = ()) -> None:
        accesses = (place for place in _places(root) if isinstance(place, Access))
        super().__init__(accesses, tiles, tuple(map(block.along, range(len(tiles.dims)))), buffers, reduced)
        self._block = block
        self._registers: dict[Register, int] = {}
        self._free: defaultdict[tuple[int, bool, bool], list[int]] = defaultdict(list)
        self._allocate(root)
        self.words.extend([*self._instructions(root), 0])

    @classmethod
    def of(cls, steps: Sequence[Step], tiles: Tiling, buffers: list[str], reduced: Dims) -> Bytecode:
        block = block_of(steps, tiles.shape, reduced)
        return cls(listing(steps, *tiles, reduced, block), tiles, block, buffers, reduced)

    def _instructions(self, loop: Loop) -> list[int]:
        words, block, loops = [], self._block, library()
        absent = self._axis(self._rank - 1)
        for item in loop.body:
            if isinstance(item, Loop):
                words += self._instructions(item)
                continue
            words.append(loops.address(item.write, *item.variant))
            words.append(self._axis(block.row_axis) if item.has_rows else absent)
            words.append(self._axis(block.column_axis) if item.has_columns else absent)
            for place in item.operands:
                words += self._operand(place)
            words += item.words
            for group in item.extents:
                words += [len(group), *map(self._axis, group)]
        if loop.axis is not None:
            used = [place for place in _places(loop) if isinstance(place, Access) and place.strides[loop.axis]]
            moves = [word for access in used for word in (self._cursors[access], access.strides[loop.axis])]
            head = [loops.address(interpreter.repeat), absent, absent, self._axis(loop.axis)]
            words += [*head, block.along(loop.axis), len(words) * WORD, len(used), *moves]
        return words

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
        return self._reserve(self._row_bytes(register) * (self._block.rows if register.has_rows else 1))


def _kind(register: Register) -> tuple[int, bool, bool]:
    return register.lane.size, register.has_rows, register.has_columns


def _places(loop: Loop) -> list[Place]:
    inside = (_places(item) if isinstance(item, Loop) else item.operands for item in loop.body)
    return list(dict.fromkeys(place for places in inside for place in places))
