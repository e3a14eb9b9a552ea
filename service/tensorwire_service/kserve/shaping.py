"""Joins requests along their first axis, pads them to one of a few sizes, and cuts the outputs apart again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorwire_engine.core.conversion import cannot_hold, misfits
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.layout import Dims
from tensorwire_engine.onnx import Model

from .config import Config
from .runner import Arrays

_SHORTEST = 16
_TRIED_LENGTH = 32


class Part(NamedTuple):
    """A request's inputs."""

    arrays: Arrays
    rows: int
    length: int
    kind: Hashable
    """Equal for those that can be joined."""


class Size(NamedTuple):
    rows: int
    length: int


class Shaper:
    """Without batching, `rows` is always 1; without padding, `length` is 0."""

    def __init__(self, model: Model, config: Config) -> None:
        self._model = model
        self._batching, self._padding = config.batching, config.padding
        self.most_rows = config.batching.max_batch_size if config.batching else 1
        self._ragged: dict[str, list[int]] = {name: [] for name in model.inputs}
        self._trimmed: dict[str, list[int]] = {name: [] for name in model.outputs}
        if model.deciding and (config.batching or config.padding or config.warm_up):
            rule = "so the model takes no batching, padding or warm_up"
            raise InvalidArguments(f"the elements of {brief(model.deciding[0])} decide dims, {rule}")
        if config.batching:
            self._check_batch_axes()
        if config.padding:
            self._find_ragged_axes(config.padding.axis, config.padding.values)
            self._find_trimmed_axes(config.padding.lengths[-1] if config.padding.lengths else _TRIED_LENGTH)

    def part(self, arrays: Arrays) -> Part:
        rows = {array.shape[0] for array in arrays.values()} if self._batching else {1}
        if len(rows) > 1 or not 1 <= min(rows) <= self.most_rows:
            rule = f"the inputs need one batch size, from 1 to the model's max_batch_size, {self.most_rows}"
            raise InvalidArguments(f"{rule}; got {sorted(rows)}")
        lengths = {arrays[name].shape[axis] for name, axes in self._ragged.items() for axis in axes} or {0}
        if self._padding and len(lengths) > 1:
            raise InvalidArguments(f"the inputs need one {brief(self._padding.axis)}, got {sorted(lengths)}")
        if self._padding and self._padding.lengths and min(lengths) > (longest := self._padding.lengths[-1]):
            raise InvalidArguments(f"{brief(self._padding.axis)} may be at most {longest:,}, got {min(lengths):,}")
        kind = tuple(self._dims(name, arrays[name].shape, Size(0, 0)) for name in self._model.inputs)
        return Part(arrays, rows.pop(), lengths.pop(), kind)

    def size(self, parts: Sequence[Part]) -> Size:
        """Rounded up, since each size needs a program."""
        rows, length = sum(part.rows for part in parts), max(part.length for part in parts)
        padded = next(size for size in self._lengths() if size >= length)
        return Size(next(size for size in self._row_counts() if size >= rows), padded)

    def all_dims(self) -> Iterator[dict[str, Dims]]:
        """Of every program that the model can need."""
        if self._padding and not self._padding.lengths:
            raise InvalidArguments("warm_up needs the padding's lengths")
        for size in itertools.product(self._row_counts(), self._lengths()):
            yield self._declared(Size(*size), "warm_up")

    def joined_bytes(self, part: Part, size: Size) -> int:
        return sum(math.prod(self._dims(name, own.shape, size)) * own.itemsize for name, own in part.arrays.items())

    def joined(self, parts: Sequence[Part], size: Size) -> Arrays:
        if len(parts) == 1 and size == (parts[0].rows, parts[0].length):
            return parts[0].arrays
        arrays = {}
        for name, first in parts[0].arrays.items():
            value = self._padding.values.get(name, 0) if self._padding else 0
            whole = arrays[name] = np.full(self._dims(name, first.shape, size), value, first.dtype)
            for part, place in self._places(parts, self._ragged[name]):
                whole[place] = part.arrays[name]
            if self._batching:  # spare rows repeat a real one, since the model may not take padding alone
                whole[sum(part.rows for part in parts) :] = whole[0]
        return arrays

    def cut(self, outputs: Arrays, parts: Sequence[Part], size: Size) -> list[dict[str, Array]]:
        if len(parts) == 1 and size == (parts[0].rows, parts[0].length):
            return [dict(outputs)]
        cuts: list[dict[str, Array]] = [{} for _ in parts]
        for name, whole in outputs.items():
            axes = self._trimmed[name]
            if (self._batching and whole.shape[:1] != (size.rows,)) or any(whole.shape[a] != size.length for a in axes):
                raise InvalidArguments(f"the output {brief(name)} does not follow the inputs' dims")
            for cut, (_, place) in zip(cuts, self._places(parts, axes), strict=True):
                cut[name] = whole[place].copy()  # or a slow reader would keep the whole batch alive
        return cuts

    def _places(self, parts: Sequence[Part], axes: list[int]) -> Iterator[tuple[Part, tuple[slice, ...]]]:
        start = 0
        for part in parts:
            place = [slice(part.length if axis in axes else None) for axis in range(max(axes, default=-1) + 1)]
            if self._batching:
                place[:1], start = [slice(start, start + part.rows)], start + part.rows
            yield part, tuple(place)

    def _dims(self, name: str, dims: Sequence[int], size: Size) -> Dims:
        sizes = [size.length if axis in self._ragged[name] else own for axis, own in enumerate(dims)]
        return (size.rows, *sizes[1:]) if self._batching else tuple(sizes)

    def _declared(self, size: Size, purpose: str, other: int = -1) -> dict[str, Dims]:
        """`other` stands for the sizes that are neither fixed, nor the first, nor the ragged one."""
        found = {}
        for name, port in self._model.inputs.items():
            sizes = [
                own if isinstance(own, int) else other if axis else size.rows
                for axis, own in enumerate(port.dims or ())
            ]
            found[name] = self._dims(name, sizes, size)
            if port.dims is None or -1 in found[name]:
                rule = f"{purpose} needs every size but the first to be fixed or padded"
                raise InvalidArguments(f"{rule}, but {brief(name)} has dims {brief(port.dims)}")
        return found

    def _row_counts(self) -> list[int]:
        return [2**power for power in range((self.most_rows - 1).bit_length())] + [self.most_rows]

    def _lengths(self) -> Iterator[int]:
        if self._padding and not self._padding.lengths:  # 16, 24, 32, 48...
            return (_SHORTEST * 2**power * halves // 2 for power in itertools.count() for halves in (2, 3))
        return iter((self._padding and self._padding.lengths) or [0])

    def _check_batch_axes(self) -> None:
        open_outputs = {name for name, port in self._model.outputs.items() if port.dims is None}
        for name, port in (*self._model.inputs.items(), *self._model.outputs.items()):
            first, *rest = port.dims or [0]
            if name not in open_outputs and (isinstance(first, int) or (first != "?" and first in rest)):
                rule = "batching needs a first axis of any size, and that size on no other axis"
                raise InvalidArguments(f"{rule}, but {brief(name)} has dims {brief(port.dims)}")

    def _find_ragged_axes(self, symbol: str, values: Mapping[str, float]) -> None:
        for name, port in self._model.inputs.items():
            self._ragged[name] = [axis for axis, size in enumerate(port.dims or ()) if size == symbol]
        if not any(self._ragged.values()) or (self._batching and any(0 in axes for axes in self._ragged.values())):
            declared = {name: port.dims for name, port in self._model.inputs.items()}
            raise InvalidArguments(
                f"padding.axis needs the name of a size other than the batch's, among {brief(declared)}"
            )
        for name, value in values.items():
            if not self._ragged.get(name):
                raise InvalidArguments(f"padding.values: {brief(name)} is no input with the axis {brief(symbol)}")
            dtype = self._model.inputs[name].dtype
            if misfits(np.array([value], np.float64), dtype).any():
                raise InvalidArguments(f"padding.values: {brief(name)}: {cannot_hold(dtype, value)}")

    def _find_trimmed_axes(self, length: int) -> None:
        """By importing the model for two sizes, since exporters often misname an output's."""
        sizes = Size(3 if self._batching else 2, length), Size(2, length // 2 + 1)
        first, second = (self._model.lower(self._declared(size, "padding", 2), {}).output_dims for size in sizes)
        for name in first:
            pairs = list(zip(first[name], second[name], strict=True))
            if self._batching and pairs[:1] != [(3, 2)]:
                raise InvalidArguments(f"batching needs the first axis of the output {brief(name)} to be the batch's")
            for axis, pair in itertools.islice(enumerate(pairs), bool(self._batching), None):
                if pair == (sizes[0].length, sizes[1].length):
                    self._trimmed[name].append(axis)
                elif pair[0] != pair[1]:
                    rule = "changes with the inputs' dims, but is not the padded size, so it cannot be trimmed"
                    raise InvalidArguments(f"axis {axis} of the output {brief(name)} {rule}")
