"""The interpreter's transfers. Loads stay inside the tensor's buffer, and stores write only the block's elements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

from ....core.dtypes import DType
from .code import LANES, Code, Value
from .interpreter import Instruction, Operand
from .lanes import Lane, element_bits, narrowed, widened
from .vectors import Spacing, transposed

_SQUARE_SIDES = (8, 4, 1)


class Loading(NamedTuple):
    """The parameters on which a load loop is specialized."""

    dtype: DType
    lane: Lane
    spacing: Spacing
    tests: tuple[bool, ...] = ()
    """For each bounds test, whether it varies along a row."""
    is_indexed: bool = False


def load(code: Code, loading: Loading) -> Value:
    """Loads a block. The operands are a register, the tensor, and its buffer's start. The last word is the buffer's
    size.

    With bounds tests, further operands give the value for out-of-bounds elements, and the tests. An indexed load has
    one more operand, of byte offsets, which may vary along a row only with `Spacing.SCATTERED`.
    """
    dtype, lane, spacing, varies, is_indexed = loading
    instruction = Instruction(code)
    target, source, buffer = (instruction.operand() for _ in range(3))
    outside = lane.read(instruction.operand().start) if varies else None
    tests = [instruction.operand() for _ in varies]
    offsets = instruction.operand() if is_indexed else None
    end, columns, zero = buffer.start + instruction.next(), instruction.columns, code.constant(0)
    bits, gap = element_bits(dtype), 2 if spacing is Spacing.ALTERNATE else 1
    step = source.column_step if spacing is Spacing.STRIDED else code.constant(gap * dtype.itemsize)

    def exists(row: Value, column: Value, lanes: int, *, along_row: bool) -> Value | None:
        own = [test for test, test_varies in zip(tests, varies, strict=True) if test_varies == along_row]
        return reduce(operator.and_, [Lane.TRUTH.read(test.at(row, column), lanes) for test in own]) if own else None

    def put(row: Value, column: Value, value: Value) -> None:
        lane.write(target.start + row * target.row_step + column * lane.size, value)

    def element(row: Value, column: Value) -> Value:
        address = source.at(row, column) + offsets.at(row, column).load() if offsets else source.at(row, column)
        if outside and (is_there := exists(row, column, 1, along_row=True)):
            value = widened(is_there.select(address, instruction.frame).load(bits), dtype, lane)
            return is_there.select(value, outside[0])
        return widened(address.load(bits), dtype, lane)

    def move_elements(row: Value) -> None:
        with code.count(columns) as column:
            put(row, column, element(row, column))

    def vector(start: Value, column: Value) -> Value:
        if spacing is Spacing.STRIDED:
            return code.joined([(start + column * step).load(bits, offset=step * i) for i in range(LANES)])
        return start.load(bits, gap * LANES, column * step).shuffled(range(0, gap * LANES, gap))

    def move_row(row: Value) -> None:
        """Vector loads also read neighbouring bytes, so a row at either end of the buffer is loaded element by
        element.
        """
        if spacing is Spacing.SAME:
            return put(row, zero, element(row, zero).spread())
        if spacing is Spacing.SCATTERED:
            return move_elements(row)
        start = source.at(row, zero) + offsets.at(row, zero).load() if offsets else source.at(row, zero)
        reach = (((columns + (LANES - 1)) & -LANES) - 1) * step
        lowest, highest = buffer.start - reach.at_most(0), end - reach.at_least(0) - gap * dtype.itemsize
        with code.either((start >= lowest) & (start <= highest)) as (is_inside, is_at_an_end):
            with is_inside, code.count(columns, LANES) as column:
                value = widened(vector(start, column), dtype, lane)
                is_there = exists(row, column, LANES, along_row=True)
                put(row, column, is_there.select(value, outside) if outside and is_there else value)
            with is_at_an_end:
                return move_elements(row)

    if spacing is Spacing.SCATTERED:
        _clear_last_vectors(code, instruction, target, lane)
    with code.count(instruction.rows) as row:
        if outside and (is_there := exists(row, zero, 1, along_row=False)):
            with code.either(is_there) as (is_present, is_absent):
                with is_present:
                    move_row(row)
                with is_absent, code.count(columns, LANES) as column:
                    put(row, column, outside)
        else:
            move_row(row)
    return instruction.address


def store(code: Code, dtype: DType, lane: Lane, is_adjacent: bool) -> Value:
    """Rounds a register's block to `dtype`, and stores it in a tensor."""
    instruction = Instruction(code)
    target, source = instruction.operand(), instruction.operand()
    for width in _widest(code, (LANES, 4, 1) if is_adjacent else (4, 1), instruction.columns):
        with code.count(instruction.rows) as row, code.cover(instruction.columns, width) as column:
            elements = narrowed(lane.read(source.at(row, column), width), lane, dtype)
            if is_adjacent:
                (target.start + row * target.row_step + column * dtype.itemsize).store(elements)
            for index in range(0 if is_adjacent else width):
                target.at(row, column + index).store(elements[index])
    return instruction.address


def load_transposed(code: Code, dtype: DType, lane: Lane) -> Value:
    """Loads a block from a tensor in which columns are contiguous."""
    instruction = Instruction(code)
    target, source = instruction.operand(), instruction.operand()
    _clear_last_vectors(code, instruction, target, lane)
    _transpose(
        code,
        instruction.columns,
        instruction.rows,
        lambda column, row, side: widened(source.at(row, column).load(element_bits(dtype), side), dtype, lane),
        lambda row, column, line: lane.write(target.at(row, column), line),
    )
    return instruction.address


def store_transposed(code: Code, dtype: DType, lane: Lane) -> Value:
    """Stores a block into a tensor in which columns are contiguous."""
    instruction = Instruction(code)
    target, source = instruction.operand(), instruction.operand()
    _transpose(
        code,
        instruction.rows,
        instruction.columns,
        lambda row, column, side: lane.read(source.at(row, column), side),
        lambda column, row, line: target.at(row, column).store(narrowed(line, lane, dtype)),
    )
    return instruction.address


def _transpose(
    code: Code,
    lines: Value,
    length: Value,
    read: Callable[[Value, Value, int], Value],
    write: Callable[[Value, Value, Value], None],
) -> None:
    """Transposes in square tiles. `read` and `write` each take a line's index on their side, and an offset along it."""
    for side in _widest(code, _SQUARE_SIDES, lines.at_most(length)):
        with code.cover(lines, side) as line, code.cover(length, side) as place:
            for index, turned in enumerate(transposed([read(line + i, place, side) for i in range(side)])):
                write(place + index, line, turned)


def _widest(code: Code, widths: tuple[int, ...], room: Value) -> Iterator[int]:
    """Yields each width inside a branch, so that the caller's code runs for the widest that fits in `room`."""
    width, *narrower = widths
    if not narrower:
        yield width
        return
    with code.either(room >= width) as (fits, is_too_wide):
        with fits:
            yield width
        with is_too_wide:
            yield from _widest(code, tuple(narrower), room)


def _clear_last_vectors(code: Code, instruction: Instruction, register: Operand, lane: Lane) -> None:
    """Zeroes the lanes past the last column. Garbage there may be subnormal, which is slow on some processors."""
    whole = instruction.columns & -LANES
    with code.when(whole < instruction.columns), code.count(instruction.rows) as row:
        register.at(row, whole).store(code.constant(0, lane.scalar, LANES))
