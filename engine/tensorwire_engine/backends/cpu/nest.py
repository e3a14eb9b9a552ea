"""Encodes a large sweep as one call to a loop nest that is compiled for its formulas.

The nest is split from its numbers here, so that sweeps of other sizes, strides and parameters share its machine code.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ...core.dtypes import Array, convert
from ...core.layout import Dims
from ..numpy.tiling import Tiling
from .accesses import always_inside, bypasses_cache, prefetches, twins
from .loop_order import LoopOrder
from .loops.lanes import Lane
from .loops.library import library
from .loops.nest import loop_nest
from .loops.operands import Nest, Node, Operand
from .loops.vectors import Spacing
from .routine import Routine
from .steps import Access, Step


class CompiledNest(Routine):
    def __init__(self, order: LoopOrder, tiles: Tiling, buffers: list[str], reduced: Dims) -> None:
        accesses = (step.data[0] if step.op == "is_inside" else step.data for step in order.steps)
        super().__init__((each for each in accesses if isinstance(each, Access)), tiles, tiles.shape, buffers, reduced)
        self._order, self._tile = order, tiles.shape
        self._numbers = {axis: number for number, axis in enumerate(order.axes)}
        self._data = list(map(self._axis, order.axes))
        self._indices = {step: index for index, step in enumerate(order.steps)}
        unrolled = tuple((self._numbers[axis], count) for axis, count in order.unrolled.items())
        self._paddings: list[Array] = []
        nodes = tuple(map(self._node, order.steps))
        outer, inner, reduced, ragged = map(self._renumbered, (order.outer, order.inner, reduced, order.ragged))
        nest = Nest(
            nodes, outer, inner, reduced, ragged, unrolled, self._numbers[order.column], order.lanes, order.carries
        )
        self._function = library().function(loop_nest, nest)
        self.words.extend([self._function.address, 0, *self._data])
        del self._order, self._indices

    def _renumbered(self, axes: Iterable[int]) -> Dims:
        """Leaves out the axes along which a tile has one element."""
        return tuple(self._numbers[axis] for axis in axes if axis in self._numbers)

    def _word(self, value: int) -> int:
        self._data.append(value)
        return len(self._data) - 1

    def _node(self, step: Step) -> Node:
        order, data = self._order, step.data
        match step.op:
            case "parameter":
                data = self._word(data)
            case "position":
                data = self._operand(data)
            case "is_inside":
                data = self._operand(data[0]), self._word(data[1]), tuple(always_inside(order, step))
            case "count":
                data = self._renumbered(data)
            case "load" | "store":
                data = self._transfer(step)
        table = None
        if entries := order.tables.get(step):
            copies = math.prod(count for axis, count in order.unrolled.items() if axis in step.axes)
            table = self._word(self._reserve(entries * copies * step.lane.size))
        shared = tuple(twins(order, step).items()) if step.op == "load" else ()
        args = tuple(self._indices[arg] for arg in step.args)
        return Node(step.op, step.lane, args, data, self._renumbered(sorted(step.axes)), step.depth, table, shared)

    def _operand(self, access: Access) -> Operand:
        moves = [(number, access.strides[axis]) for axis, number in self._numbers.items()]
        strides = tuple((number, self._word(stride)) for number, stride in moves if stride)
        return Operand(access.dtype, self._word(self._cursors[access]), strides)

    def _transfer(self, step: Step) -> Operand:
        order = self._order
        operand = self._operand(step.data)._replace(
            spacing=order.spacing(step), bypasses_cache=bypasses_cache(order, step)
        )
        distance, copies = prefetches(order, step)
        if copies:
            operand = operand._replace(ahead=self._word(distance), prefetching=tuple(copies.items()))
        has_row_tests = step.op == "load" and any(order.column not in test.axes for test in step.tests)
        if has_row_tests and operand.spacing not in (Spacing.STRIDED, Spacing.SCATTERED):
            element, is_exact = _stored_outside(step)
            self._paddings.append(row := np.repeat(element, 2 * self._tile[order.column]))
            operand = operand._replace(padding=self._word(row.ctypes.data), is_padding_exact=is_exact)
        return operand


def _stored_outside(load: Step) -> tuple[Array, bool]:
    """The value that a load gives outside its tensor, in the tensor's dtype, and whether that holds it exactly."""
    outside, dtype = load.args[0], load.data.dtype
    if outside.op != "constant" or outside.lane is not Lane.REAL:
        return np.zeros(1, dtype.numpy), outside.op == "constant" and outside.data == 0
    value = np.array([outside.data]).view(np.float32)[:1]
    element = convert(value, dtype)
    return element, element.astype(np.float32).tobytes() == value.tobytes()
