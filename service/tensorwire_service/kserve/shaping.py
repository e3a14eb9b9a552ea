"""Joins requests along their first axis, pads them to one of a few sizes, and splits the outputs again."""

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
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.onnx import Model

from .config import Config, MaskedPadding
from .runner import Arrays

_SHORTEST_LENGTH = 16
_TRIED_LENGTH = 32
_MEASURES_KEPT = 1024

_Measures = tuple[int, int, Hashable, bool]
"""The fields of a `Part` that follow its arrays."""


class Part(NamedTuple):
    """One request's share of a batch: its inputs, its number of rows, and its size on the padded axis."""

    arrays: Arrays
    rows: int
    length: int
    batch_key: Hashable
    """Requests can share a batch if this is equal: their dims apart from the batch and the padded axis."""
    may_be_padded: bool


class BatchShape(NamedTuple):
    """The sizes of a batch on its first axis and on the padded axis."""

    rows: int
    length: int


class Shaper:
    """Works out a model's batch shapes. Without batching, `rows` is always 1; without padding, `length` is 0."""

    def __init__(self, model: Model, config: Config) -> None:
        self._model = model
        self._batching, self._padding = config.batching, config.padding
        self._pads_by_mask = isinstance(config.padding, MaskedPadding)
        self._measures: LRU[Hashable, _Measures] = LRU(_MEASURES_KEPT)
        self.most_rows = config.batching.max_batch_size if config.batching else 1
        self._padded_axes: dict[str, list[int]] = {name: [] for name in model.inputs}
        self._trimmed_axes: dict[str, list[int]] = {name: [] for name in model.outputs}
        if model.deciding and (config.batching or config.padding or config.warm_up):
            rule = "so the model takes no batching, padding or warm_up"
            raise InvalidArguments(f"the elements of {brief(model.deciding[0])} decide dims, {rule}")
        if config.batching:
            self._check_batch_axes()
        if config.padding:
            self._find_padded_axes(config.padding.axis, config.padding.values)
            self._find_trimmed_axes(config.padding.lengths[-1] if config.padding.lengths else _TRIED_LENGTH)

    def part(self, arrays: Arrays) -> Part:
        # Padding can change the outputs at a text's own masked positions.
        is_masked = self._pads_by_mask and bool(np.count_nonzero(arrays["attention_mask"] != 1))
        key = is_masked, *[arrays[name].shape for name in self._model.inputs]
        return Part(arrays, *self._measures.get_or_make(key, lambda: self._measured(arrays, is_masked)))

    def _measured(self, arrays: Arrays, is_masked: bool) -> _Measures:
        rows = {array.shape[0] for array in arrays.values()} if self._batching else {1}
        if len(rows) > 1 or not 1 <= min(rows) <= self.most_rows:
            rule = f"the inputs need one batch size, from 1 to the model's max_batch_size, {self.most_rows}"
            raise InvalidArguments(f"{rule}; got {sorted(rows)}")
        lengths = {arrays[name].shape[axis] for name, axes in self._padded_axes.items() for axis in axes} or {0}
        if self._padding and len(lengths) > 1:
            raise InvalidArguments(f"the inputs need one {brief(self._padding.axis)}, got {sorted(lengths)}")
        length, may_be_padded = lengths.pop(), True
        if self._padding and self._padding.lengths:
            may_be_padded = length <= (longest := self._padding.lengths[-1])
            if self._pads_by_mask:
                may_be_padded = may_be_padded and length > 0 and not is_masked
            elif not may_be_padded:
                raise InvalidArguments(f"{brief(self._padding.axis)} may be at most {longest:,}, got {length:,}")
        common = BatchShape(0, -1 if may_be_padded else length)
        batch_key = tuple(self._dims(name, arrays[name].shape, common) for name in self._model.inputs)
        return rows.pop(), length, batch_key, may_be_padded

    def size(self, parts: Sequence[Part]) -> BatchShape:
        """The shape of a batch of these parts, rounded up because each shape needs its own program."""
        rows, length = sum(part.rows for part in parts), max(part.length for part in parts)
        padded = next(size for size in self._lengths() if size >= length) if parts[0].may_be_padded else length
        return BatchShape(next(size for size in self._row_counts() if size >= rows), padded)

    def all_dims(self) -> Iterator[dict[str, Dims]]:
        """The input dims of every program that the model can need, for warm-up."""
        if self._padding and not self._padding.lengths:
            raise InvalidArguments("warm_up needs the padding's lengths")
        for size in itertools.product(self._row_counts(), self._lengths()):
            yield self._declared(BatchShape(*size), "warm_up")

    def dims_alone(self, dims: Mapping[str, Dims]) -> dict[str, Dims]:
        """The dims with which a request of these dims runs, if no other joins it."""
        size = self.size([self.part({name: np.broadcast_to(1, own) for name, own in dims.items()})])
        return {name: self._dims(name, own, size) for name, own in dims.items()}

    def joined_bytes(self, part: Part, size: BatchShape) -> int:
        return sum(math.prod(self._dims(name, own.shape, size)) * own.itemsize for name, own in part.arrays.items())

    def joined(self, parts: Sequence[Part], size: BatchShape) -> Arrays:
        if len(parts) == 1 and size == (parts[0].rows, parts[0].length):
            return parts[0].arrays
        arrays = {}
        for name, first in parts[0].arrays.items():
            value = self._padding.values.get(name, 0) if self._padding else 0
            whole = arrays[name] = np.full(self._dims(name, first.shape, size), value, first.dtype)
            for part, place in self._places(parts, self._padded_axes[name]):
                whole[place] = part.arrays[name]
            if self._batching:  # spare rows repeat a real one: the model may fail on a row of pure padding
                whole[sum(part.rows for part in parts) :] = whole[0]
        return arrays

    def cut(self, outputs: Arrays, parts: Sequence[Part], size: BatchShape) -> list[dict[str, Array]]:
        """Gives views of the batch's outputs."""
        if len(parts) == 1 and size == (parts[0].rows, parts[0].length):
            return [dict(outputs)]
        cuts: list[dict[str, Array]] = [{} for _ in parts]
        for name, whole in outputs.items():
            axes = self._trimmed_axes[name]
            if (self._batching and whole.shape[:1] != (size.rows,)) or any(whole.shape[a] != size.length for a in axes):
                raise InvalidArguments(f"the output {brief(name)} does not follow the inputs' dims")
            for cut, (_, place) in zip(cuts, self._places(parts, axes), strict=True):
                cut[name] = whole[place]
        return cuts

    def _places(self, parts: Sequence[Part], axes: list[int]) -> Iterator[tuple[Part, tuple[slice, ...]]]:
        start, place = 0, [slice(None)] * (max(axes, default=-1) + 1)
        for part in parts:
            for axis in axes:
                place[axis] = slice(part.length)
            if self._batching:
                place[:1], start = [slice(start, start + part.rows)], start + part.rows
            yield part, tuple(place)

    def _dims(self, name: str, dims: Sequence[int], size: BatchShape) -> Dims:
        sizes = [size.length if axis in self._padded_axes[name] else own for axis, own in enumerate(dims)]
        return (size.rows, *sizes[1:]) if self._batching else tuple(sizes)

    def _declared(self, size: BatchShape, purpose: str, other: int = -1) -> dict[str, Dims]:
        """The input dims for a batch shape. Any other size that the model leaves open becomes `other`."""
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
            return (_SHORTEST_LENGTH * 2**power * halves // 2 for power in itertools.count() for halves in (2, 3))
        return iter((self._padding and self._padding.lengths) or [0])

    def _check_batch_axes(self) -> None:
        open_outputs = {name for name, port in self._model.outputs.items() if port.dims is None}
        for name, port in (*self._model.inputs.items(), *self._model.outputs.items()):
            first, *rest = port.dims or [0]
            if name not in open_outputs and (isinstance(first, int) or (first != "?" and first in rest)):
                rule = "batching needs a first axis of any size, and that size on no other axis"
                raise InvalidArguments(f"{rule}, but {brief(name)} has dims {brief(port.dims)}")

    def _find_padded_axes(self, symbol: str, values: Mapping[str, float]) -> None:
        for name, port in self._model.inputs.items():
            self._padded_axes[name] = [axis for axis, size in enumerate(port.dims or ()) if size == symbol]
        if not any(self._padded_axes.values()) or (
            self._batching and any(0 in axes for axes in self._padded_axes.values())
        ):
            declared = {name: port.dims for name, port in self._model.inputs.items()}
            raise InvalidArguments(
                f"padding.axis needs the name of a size other than the batch's, among {brief(declared)}"
            )
        for name, value in values.items():
            if not self._padded_axes.get(name):
                raise InvalidArguments(f"padding.values: {brief(name)} is no input with the axis {brief(symbol)}")
            dtype = self._model.inputs[name].dtype
            if misfits(np.array([value], np.float64), dtype).any():
                raise InvalidArguments(f"padding.values: {brief(name)}: {cannot_hold(dtype, value)}")

    def _find_trimmed_axes(self, length: int) -> None:
        """Finds the output axes that follow the padded size, by lowering the model for two shapes and comparing.

        The names of the output axes cannot be trusted, because exporters often get them wrong.
        """
        sizes = BatchShape(3 if self._batching else 2, length), BatchShape(2, length // 2 + 1)
        first, second = (self._model.lower(self._declared(size, "padding", 2), {}).output_dims for size in sizes)
        for name in first:
            pairs = list(zip(first[name], second[name], strict=True))
            if self._batching and pairs[:1] != [(3, 2)]:
                raise InvalidArguments(f"batching needs the first axis of the output {brief(name)} to be the batch's")
            for axis, pair in itertools.islice(enumerate(pairs), bool(self._batching), None):
                if pair == (sizes[0].length, sizes[1].length):
                    self._trimmed_axes[name].append(axis)
                elif pair[0] != pair[1]:
                    rule = "changes with the inputs' dims, but is not the padded size, so it cannot be trimmed"
                    raise InvalidArguments(f"axis {axis} of the output {brief(name)} {rule}")
