"""Chooses the block: the part of a tile that each vector loop processes in turn, sized to stay in the L1 cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...core.layout import Dims
from .loops.code import LANES
from .loops.vectors import Spacing
from .steps import Step
from .tiling import padded

BLOCK_ELEMENTS = 512
_LONGEST_ROW = 4096  # a row up to this long is reduced in one block, so that later walks along it recompute nothing
_FOLDED_ROWS, _TRANSPOSED_ROWS = 4, 8

# Rough costs, in cycles.
_INSTRUCTION, _ROW, _VECTOR, _ELEMENT = 20, 2, 1.5, 1.3
_TRANSPOSED_VECTOR, _FOLDED_ROW, _DISTANT_ROW = 8, 12, 8


class Block(NamedTuple):
    """A block's two axes, and its size along each. Vectors run along `column_axis`."""

    row_axis: int
    column_axis: int
    rows: int
    columns: int

    def along(self, axis: int) -> int:
        return self.columns if axis == self.column_axis else self.rows if axis == self.row_axis else 1


def even_share(length: int, most: int, unit: int = LANES) -> int:
    """The chunk size, at most about `most`, that splits `length` evenly into multiples of `unit` with no tiny
    remainder.
    """
    most = max(most // unit, 1) * unit
    return min(padded(-(-length // -(-length // most)), unit), length)


def is_transposed(step: Step, block: Block) -> bool:
    """Whether a load or store should move square tiles and transpose them in registers."""
    return min(block.rows, block.columns) >= 4 and _can_transpose(step, block.row_axis, block.column_axis)


def _can_transpose(step: Step, row_axis: int, column_axis: int) -> bool:
    is_plain = step.op == "store" or not step.args
    return is_plain and step.spacing(column_axis) is Spacing.STRIDED and step.spacing(row_axis) is Spacing.ADJACENT


def block_of(steps: Sequence[Step], tile: Dims, reduced: Dims) -> Block:
    """The cheapest block for these steps. `tile` has at least two axes, and the last is a spare one of size 1."""
    transfers = [step for step in steps if step.is_transfer]
    others = Counter(step.args[0].axes if step.op == "reduce" else step.axes for step in steps if step not in transfers)
    folds = sum(step.op == "reduce" for step in steps)

    # Windowed loads have a high cost per block, so they get larger blocks.
    has_windows = any(step.tests for step in transfers)
    elements = BLOCK_ELEMENTS * (1 + has_windows)

    def fitted(row: int, column: int) -> Block:
        widest, unit = elements, 1
        if reduced == (column,) and tile[column] <= _LONGEST_ROW:
            widest = _LONGEST_ROW
        elif any(_can_transpose(step, row, column) for step in transfers):
            widest, unit = elements // _TRANSPOSED_ROWS, _TRANSPOSED_ROWS
        elif row in reduced:
            widest = elements // _FOLDED_ROWS
        width = even_share(tile[column], widest)
        return Block(row, column, even_share(tile[row], elements // padded(width), unit), width)

    def cost(block: Block) -> float:
        """The estimated cycles per element."""
        row, column, rows, columns = block
        vectors = padded(columns) // LANES

        def looped(axes: frozenset[int], each_row: float) -> float:
            return _INSTRUCTION + (rows if row in axes else 1) * (_ROW + (each_row if column in axes else _VECTOR))

        total = sum(count * looped(axes, vectors * _VECTOR) for axes, count in others.items() if axes)
        for step in transfers:
            each_row = vectors * _VECTOR
            if step.spacing(column) in (Spacing.STRIDED, Spacing.SCATTERED):
                each_row = columns / LANES * _TRANSPOSED_VECTOR if is_transposed(step, block) else columns * _ELEMENT
            is_distant = abs(step.data.strides[row]) > 4 * columns * abs(step.data.strides[column])
            total += looped(step.axes, each_row + _DISTANT_ROW * is_distant)
        return (total + (column in reduced) * folds * rows * _FOLDED_ROW) / (rows * columns)

    spare, *inside_out = reversed(range(len(tile)))
    axes = [axis for axis in inside_out if tile[axis] > 1]
    if len(axes) < 2:
        return fitted(spare, (axes or inside_out)[0])
    return min((fitted(row, column) for column in axes for row in axes if row != column), key=cost)
