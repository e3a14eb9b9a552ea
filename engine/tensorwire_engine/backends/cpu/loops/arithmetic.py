"""The interpreter's arithmetic loops. They process whole vectors, so lanes past the last column hold garbage."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .code import F64, I32, LANES, Code, Scalar, Value, Variable
from .functions import FUNCTIONS, across_lanes
from .interpreter import Instruction, Operand
from .lanes import Lane


@contextmanager
def _each_vector(code: Code, instruction: Instruction) -> Iterator[tuple[Value, Value]]:
    with code.count(instruction.rows) as row, code.count(instruction.columns, LANES) as column:
        yield row, column


def compute(code: Code, function: str, result: Lane, *lanes: Lane) -> Value:
    """Applies an elementwise function to a block."""
    instruction = Instruction(code)
    target, sources = instruction.operand(), [(lane, instruction.operand()) for lane in lanes]
    with _each_vector(code, instruction) as (row, column):
        value = FUNCTIONS[function](*[lane.read(source.at(row, column)) for lane, source in sources])
        result.write(target.start + row * target.row_step + column * result.size, value)
    return instruction.address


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


def fold_rows(code: Code, take: str, result: Lane, lane: Lane) -> Value:
    """Reduces each column with `take(element, accumulator)`. The last operand is the initial accumulator."""
    instruction = Instruction(code)
    target, source, start = (instruction.operand() for _ in range(3))
    with code.count(instruction.columns, LANES) as column:
        total = Variable(result.read(start.at(code.constant(0), column)))
        with code.count(instruction.rows) as row:
            total.set(FUNCTIONS[take](lane.read(source.at(row, column)), total.get()))
        result.write(target.at(code.constant(0), column), total.get())
    return instruction.address


def fold_columns(code: Code, take: str, merge: str, result: Lane, lane: Lane) -> Value:
    """Reduces each row, starting from the identity. `merge` combines the lanes' partial results."""
    instruction = Instruction(code)
    target, source, identity = (instruction.operand() for _ in range(3))
    with code.count(instruction.rows) as row:
        total = Variable(result.read(identity.start))
        with code.count(instruction.columns, LANES) as column:
            taken = FUNCTIONS[take](lane.read(source.at(row, column)), total.get())
            total.set(code.lanes_below(instruction.columns - column).select(taken, total.get()))
        result.write(target.at(row, code.constant(0)), across_lanes(merge, total.get()).spread())
    return instruction.address
