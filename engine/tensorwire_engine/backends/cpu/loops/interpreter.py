"""Runs a routine, which is a list of instructions, on one tile. All the data here is in 64-bit words.

A thread's frame holds the task's current step along k, an `Axis` for each axis, the cursors, and then the registers. A
cursor is the address, or the position, of the current block's first element.
"""

from __future__ import annotations

from typing import NamedTuple

from .code import Code, Value, Variable

WORD = 8
AXIS_BYTES = 3 * WORD
FIRST_AXIS = WORD
OWN_MEMORY, NO_BUFFER = -1, -2
"""Special buffer indices: the thread's private memory, and no memory at all, for a cursor that tracks a position."""


class Words:
    """Reads consecutive words from an address."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def next(self) -> Value:
        word = self.address.load()
        self.address += WORD
        return word


class Axis(NamedTuple):
    """The addresses of one axis' three counters in the frame."""

    span: Value
    """The number of elements in the current block."""
    done: Value
    """The number of the tile's elements before the current block."""
    extent: Value
    """The number of elements in the tile."""

    @classmethod
    def at(cls, address: Value) -> Axis:
        return cls(address, address + WORD, address + 2 * WORD)


class Operand(NamedTuple):
    """A block in a register or a tensor. The steps are in bytes, and are 0 along a broadcast axis."""

    start: Value
    row_step: Value
    column_step: Value

    def at(self, row: Value, column: Value) -> Value:
        return self.start + row * self.row_step + column * self.column_step


class Instruction(Words):
    """Decodes an instruction. Its header has its loop's address, and its row and column axes."""

    def __init__(self, code: Code) -> None:
        address, self.frame = code.arguments
        super().__init__(address + WORD)
        self.rows, self.columns = self.axis().span.load(), self.axis().span.load()

    def axis(self) -> Axis:
        return Axis.at(self.frame + self.next())

    def operand(self) -> Operand:
        """Reads an operand: a cursor, an offset from it, and the row and column steps."""
        return Operand((self.frame + self.next()).load() + self.next(), self.next(), self.next())

    def elements(self) -> Value:
        """Reads a count and that many axes, and multiplies the tile's extents along them."""
        code, count = self.frame.code, self.next()
        product = Variable(code.constant(1))
        with code.count(count) as index:
            product.set(product.get() * Axis.at(self.frame + (self.address + index * WORD).load()).extent.load())
        self.address += count * WORD
        return product.get()


def repeat(code: Code) -> Value:
    """Closes a loop over the blocks along an axis. It advances and jumps back, or else rewinds and falls through."""
    instruction = Instruction(code)
    axis, step, body_bytes, moves = instruction.axis(), instruction.next(), instruction.next(), instruction.next()
    before, extent = axis.done.load(), axis.extent.load()
    goes_on = before + step < extent
    done = goes_on.select(before + step, 0)
    axis.done.store(done)
    axis.span.store((extent - done).at_most(step))
    with code.count(moves) as index:
        move = Words(instruction.address + index * 2 * WORD)
        cursor = instruction.frame + move.next()
        cursor.store(cursor.load() + (done - before) * move.next())
    return goes_on.select(code.arguments[0] - body_bytes, instruction.address + moves * 2 * WORD)


class Workplace(NamedTuple):
    """The addresses with which one thread runs routines."""

    buffers: Value
    """The table of buffer addresses. The two words before it must be readable, since the special indices load them."""
    memory: Value
    frame: Value


def run_routine(code: Code, routine: Value, tile: Value, workplace: Workplace) -> None:
    """Runs a routine on one tile. The routine's words are:

    - the number of axes and of cursors;
    - for each cursor, its buffer and its offset;
    - for each axis, innermost first: its size, the tile size, the block size, the number of tiles, and how far each
      cursor moves per tile;
    - the instructions, and then 0.
    """
    instruction = Variable(_enter_tile(code, Words(routine), tile, workplace))
    has_more = Variable(code.constant(0).equals(0))
    with code.repeat_while(has_more):
        instruction.set(instruction.get().load()(instruction.get(), workplace.frame))
        has_more.set(~instruction.get().load().equals(0))


def _enter_tile(code: Code, routine: Words, tile: Value, workplace: Workplace) -> Value:
    """Initializes the frame for a tile, and returns the first instruction. An extra last cursor points at the frame."""
    buffers, memory, frame = workplace
    rank, count = routine.next(), routine.next()
    cursors = frame + FIRST_AXIS + rank * AXIS_BYTES
    (cursors + count * WORD).store(frame)
    with code.count(count) as index:
        origin = Words(routine.address + index * 2 * WORD)
        number = origin.next()
        base = (number < 0).select(number.equals(OWN_MEMORY).select(memory, 0), (buffers + number * WORD).load())
        (cursors + index * WORD).store(base + origin.next())
    axes, axis_bytes, outer = routine.address + count * 2 * WORD, (count + 4) * WORD, Variable(tile)
    with code.count(rank) as number:
        words, axis = Words(axes + number * axis_bytes), Axis.at(frame + FIRST_AXIS + number * AXIS_BYTES)
        dim, size, block, tiles = (words.next() for _ in range(4))
        further = outer.get() / tiles
        place = outer.get() - further * tiles
        outer.set(further)
        axis.extent.store((dim - place * size).at_most(size))
        axis.span.store(axis.extent.load().at_most(block))
        axis.done.store(code.constant(0))
        with code.count(count) as index:
            cursor = cursors + index * WORD
            cursor.store(cursor.load() + place * (words.address + index * WORD).load())
    return axes + rank * axis_bytes
