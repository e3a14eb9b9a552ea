"""The register-to-register loops. They process whole vectors, so lanes past the last column hold garbage."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .code import F64, I32, LANES, Code, Scalar, Value, Variable
from .functions import FUNCTIONS
from .interpreter import Instruction, Operand
from .lanes import Lane

Formula = int | tuple[Any, ...]
"""An operand's index, or a tuple of a function's name and the formulas of its arguments."""


@contextmanager
def _each_vector(code: Code, instruction: Instruction) -> Iterator[tuple[Value, Value]]:
    with code.count(instruction.rows) as row, code.count(instruction.columns, LANES) as column:
        instruction.prefetch_ahead(row, column)
        yield row, column


def compute(code: Code, formula: Formula, result: Lane, *lanes: Lane) -> Value:
    """Evaluates an elementwise formula over a block."""
    instruction = Instruction(code)
    target, value = instruction.operand(), _reader(instruction, formula, lanes)
    with _each_vector(code, instruction) as (row, column):
        result.write(target.start + row * target.row_step + column * result.size, value(row, column))
    return instruction.address


def _reader(instruction: Instruction, formula: Formula, lanes: Sequence[Lane]) -> Callable[[Value, Value], Value]:
    """Returns a function that evaluates the formula, on the instruction's next operands, at a row and a column."""
    sources = [(lane, instruction.operand()) for lane in lanes]
    # Without AVX-512, LLVM packs and unpacks a mask that spans two registers before it combines masks. Evaluating each
    # half separately avoids that.
    is_split = "'or'" in str(formula) and not instruction.frame.code.processor.has("avx512f")
    width = LANES // 2 if is_split else LANES

    def value(row: Value, column: Value) -> Value:
        first, *second = (
            _evaluated(
                formula, [lane.read(source.at(row, column) + start * lane.size, width) for lane, source in sources]
            )
            for start in range(0, LANES, width)
        )
        return first.shuffled(range(LANES), *second)

    return value


def _evaluated(formula: Formula, operands: list[Value]) -> Value:
    if isinstance(formula, int):
        return operands[formula]
    name, *arguments = formula
    return FUNCTIONS[name](*[_evaluated(argument, operands) for argument in arguments])


def fill(code: Code, lane: Lane) -> Value:
    """Fills a register with a scalar, which is stored at the start of the instruction's last word."""
    instruction = Instruction(code)
    target, number = instruction.operand(), instruction.address.load(lane.scalar).spread()
    with _each_vector(code, instruction) as place:
        target.at(*place).store(number)
    instruction.next()
    return instruction.address


def position(code: Code, lane: Lane) -> Value:
    """Fills a register with positions. The source operand's "address" is the position, and no memory is read."""
    instruction = Instruction(code)
    target, positions = instruction.operand(), _positions(code, instruction.operand(), lane.scalar)
    with _each_vector(code, instruction) as place:
        target.at(*place).store(positions(*place))
    return instruction.address


def is_inside(code: Code) -> Value:
    """Tests whether each position, which must fit in 32 bits, is in the range from 0 to the instruction's last word."""
    instruction = Instruction(code)
    target, positions = instruction.operand(), _positions(code, instruction.operand(), I32)
    extent = instruction.next().to(I32).spread()
    with _each_vector(code, instruction) as place:
        Lane.TRUTH.write(target.at(*place), FUNCTIONS["within"](positions(*place), extent))
    return instruction.address


def _positions(code: Code, source: Operand, scalar: Scalar) -> Callable[[Value, Value], Value]:
    ramp = code.vector(range(LANES), scalar) * source.column_step.to(scalar).spread()
    return lambda row, column: source.at(row, column).to(scalar).spread() + ramp


def count_elements(code: Code) -> Value:
    """Computes the product of the tile's extents along some axes, as f64."""
    instruction = Instruction(code)
    instruction.operand().start.store(instruction.elements().to(F64).spread())
    return instruction.address


def fold_rows(code: Code, take: str, formula: Formula, result: Lane, *lanes: Lane) -> Value:
    """Reduces each column of a formula with `take(element, accumulator)`. The last operand is the initial
    accumulator.
    """
    instruction = Instruction(code)
    target, value, start = instruction.operand(), _reader(instruction, formula, lanes), instruction.operand()
    with code.count(instruction.columns, LANES) as column:
        total = Variable(result.read(start.at(code.constant(0), column)))
        with code.count(instruction.rows) as row:
            instruction.prefetch_ahead(row, column)
            total.set(FUNCTIONS[take](value(row, column), total.get()))
        result.write(target.at(code.constant(0), column), total.get())
    return instruction.address


def fold_columns(code: Code, take: str, merge: str, formula: Formula, result: Lane, *lanes: Lane) -> Value:
    """Reduces each row of a formula, starting from the identity. `merge` combines the lanes' partial results."""
    instruction = Instruction(code)
    target, value, identity = instruction.operand(), _reader(instruction, formula, lanes), instruction.operand()
    whole = instruction.columns & -LANES
    last_lanes = code.lanes_below(instruction.columns - whole)
    with code.count(instruction.rows) as row:
        total = Variable(result.read(identity.start))
        with code.count(whole, LANES) as column:
            instruction.prefetch_ahead(row, column)
            total.set(FUNCTIONS[take](value(row, column), total.get()))
        with code.when(whole < instruction.columns):
            total.set(last_lanes.select(FUNCTIONS[take](value(row, whole), total.get()), total.get()))
        halves = total.get()
        while (half := halves.lanes // 2) > 1:
            halves = FUNCTIONS[merge](halves.shuffled(range(half)), halves.shuffled(range(half, 2 * half)))
        merged = FUNCTIONS[merge](halves[0], halves[1])
        result.write(target.at(row, code.constant(0)), merged.spread())
    return instruction.address
