"""Evaluates a sweep's formulas over one tile, with an array for each node."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...compiler.device import Buffers
from ...compiler.expression import Expr, Type, WindowedTerm, nodes
from ...compiler.sweep import Store, Sweep
from ...compiler.view import View
from ...core.dtypes import Array, DType, convert
from .functions import FUNCTIONS
from .tiling import Box

Values = dict[Expr, Array]


class Tile:
    """The values of one tile. Each node's array has the sweep's rank, with size 1 on the axes along which it is
    constant.
    """

    def __init__(self, sweep: Sweep, box: Box, buffers: Buffers, known: Values) -> None:
        """`known` holds the finished reductions of the tile's rows."""
        self.sweep = sweep
        self.box = box
        self.shape = tuple(map(len, box))
        self._buffers = buffers
        self._values = dict(known)

    def __getitem__(self, formula: Expr) -> Array:
        for node in nodes([formula], self._values.__contains__):
            if node not in self._values:
                self._values[node] = self._evaluated(node, *(self._values[arg] for arg in node.args))
        return self._values[formula]

    def part(self, box: Box) -> Tile:
        return Tile(self.sweep, box, self._buffers, {})

    def store(self, store: Store) -> None:
        view, formula = store
        target = self._elements(view)
        if formula.type is Type.BITS:
            _bits(target)[...] = self[formula]
        else:
            target[...] = convert(self[formula], view.dtype)

    def _is_inside(self, gather: Expr) -> Array:
        """A mask of the elements for which all of a gather's indices are in bounds."""
        inside = np.ones((1,) * len(self.box), np.bool_)
        for index, (extent, _) in zip(gather.args[1:], gather.data.indexed, strict=True):
            inside = inside & (self[index] >= 0) & (self[index] < extent)
        return inside

    def _evaluated(self, node: Expr, *args: Array) -> Array:
        match node.op:
            case "constant" | "parameter":
                return np.full((1,) * len(self.box), node.data, self._dtype(node))
            case "position":
                return self._offsets(node.data)
            case "load":
                return self._widened(node, self._elements(node.data))
            case "gather":
                return self._gathered(node, *args)
            case "mul" if term := WindowedTerm.of(node):
                return np.where(self._is_inside(term.window), args[0] * args[1], 0)
            case "field":
                return np.asarray(args[0][node.data])
            case "cast":
                return args[0].astype(self._dtype(node))
        result = FUNCTIONS[node.op](*args)
        return result if node.type is Type.BITS else result.astype(self._dtype(node), copy=False)

    def _dtype(self, node: Expr) -> np.dtype[Any]:
        return np.dtype(np.uint8) if node.type is Type.BITS else node.type.dtype(self.sweep.real).numpy

    def _widened(self, node: Expr, stored: Array) -> Array:
        if node.type is Type.BITS:
            return _bits(stored)
        if node.data.dtype is DType.BOOL:
            stored = _bits(stored) != 0  # a client may have sent any byte
        return stored.astype(self._dtype(node), copy=False)

    def _elements(self, view: View) -> Array:
        """The part of a tensor that this tile covers, without a copy."""
        return strided(view, self._buffers)[tuple(slice(own.start, own.stop) for own in self._spans(view))]

    def _spans(self, view: View) -> Box:
        return tuple(indices if stride else range(1) for indices, stride in zip(self.box, view.strides, strict=True))

    def _offsets(self, view: View) -> Array:
        """The offset in `view` of each of the tile's elements."""
        grid = np.ix_(*(np.arange(span.start, span.stop) for span in self._spans(view)))
        return np.asarray(sum((index * stride for index, stride in zip(grid, view.strides, strict=True)), view.offset))

    def _gathered(self, node: Expr, outside: Array, *indices: Array) -> Array:
        view, inside = node.data, self._is_inside(node)
        moves = sum(index * stride for index, (_, stride) in zip(indices, view.indexed, strict=True))
        memory = self._buffers[view.buffer]
        elements = np.frombuffer(memory, view.dtype.numpy, len(memory) // view.dtype.itemsize)
        picked = elements[np.where(inside, self._offsets(view) + moves, 0)]
        return np.where(inside, self._widened(node, picked), outside)


def strided(view: View, buffers: Buffers) -> Array:
    """A view as an array. NumPy checks that it lies inside its buffer."""
    size = view.dtype.itemsize
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.dims, view.dtype.numpy, buffers[view.buffer], view.offset * size, strides)


def _bits(elements: Array) -> Array:
    return elements.view(f"u{elements.itemsize}")
