"""Sums the gradients that reach one value from its uses, in time and memory that are linear in their sizes.

The gradient of a slice or a gather is as large as its source, and mostly zeros. A loop over `x[t]` would write T of
those, so they are collected as they are, and expanded together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ...core.dtypes import DType, accumulator
from ...core.memory import MemoryDesc, like, unblocked
from ...core.ranges import Range
from ...primitives import Binary, Broadcast, Descriptor, Embedding, Fill, Gather, Iota, Reshape, Slice
from ...primitives.contract.operation import resolve
from ...primitives.kinds.gather import INDICES
from .concats import concatenated
from .nodes import Node, Value, Writer

SPARSE_KINDS = ("slice", "gather", "embedding")
"""The kinds whose gradient `GradientSum.add_sparse` takes."""

_MOST_PENDING = 2
"""Sparse terms are expanded once they hold this many times the value's elements, which bounds their memory."""
_MOST_PADDED = 8
"""Up to this many overlapping slices are each padded with zeros and added. More are scattered, which needs a sort."""
_MOST_ORIGINS = 4
"""How many of the slices or gathers a plan names for each op that expands them."""

_Box = Sequence[Range]
"""The indices on each axis."""


class _Patch(NamedTuple):
    box: _Box
    gradient: Value


class GradientSum:
    """The gradient of a value with the descriptor `desc`, while its terms arrive."""

    def __init__(self, desc: MemoryDesc, writer: Writer) -> None:
        self._desc, self._writer = desc, writer
        self._sum: Value | None = None
        self._patches: list[_Patch] = []
        self._gathers: dict[object, list[tuple[Node, Value]]] = defaultdict(list)
        self._pending = 0
        self._origins: dict[str, None] = {}

    def add(self, term: Value) -> None:
        """Adds at once, so that no term stays alive for long."""
        self._sum = self._added(self._sum, term) if self._sum else term

    def add_sparse(self, node: Node, gradient: Value) -> None:
        """Takes the gradient of the `dst` of a slice, gather or embedding that reads this value."""
        if 0 in gradient.desc.dims:
            return
        if node.op.kind == "slice":
            self._patches.append(_Patch(node.op._indices(self._desc.dims), gradient))
        else:
            self._gathers[_batch_key(node)].append((node, gradient))
        self._origins |= dict.fromkeys(self._writer.origins)
        self._pending += math.prod(gradient.desc.dims)
        if self._pending > _MOST_PENDING * math.prod(self._desc.dims):
            self._expand_pending()

    def total(self) -> Value:
        self._expand_pending()
        return self._writer.converted(self._sum, self._desc) if self._sum else self._writer.apply(Fill(dst=self._desc))

    def _expand_pending(self) -> None:
        origins, self._writer.origins = self._writer.origins, tuple(self._origins)[:_MOST_ORIGINS]
        if self._patches:
            self.add(self._assembled(self._patches, [*map(Range.whole, self._desc.dims)]))
        for gathers in self._gathers.values():
            self.add(self._gathers_gradient(gathers))
        self._writer.origins = origins
        self._patches, self._gathers, self._pending, self._origins = [], defaultdict(list), 0, {}

    def _added(self, left: Value, right: Value) -> Value:
        """Partial sums are at least f32: in bf16, a sum of equal terms stops growing at 256 of them."""
        result = Value(like(unblocked(self._desc), left.desc.dims, accumulator(self._desc.dtype)))
        return self._writer.apply(Binary(algorithm="add"), result, src=left, src_1=right)

    def _assembled(self, patches: Sequence[_Patch], region: _Box) -> Value:
        """The sum of the patches within this region. Groups of them that do not overlap are concatenated."""
        for axis, extent in enumerate(region if len(patches) > 1 else ()):
            if len(groups := _groups(patches, axis, extent)) > 1:
                parts = [self._assembled(own, [*region[:axis], span, *region[axis + 1 :]]) for span, own in groups]
                return concatenated(parts, axis, self._writer, Value(self._desc_of(region)))
        if not patches:
            return self._writer.apply(Fill(dst=self._desc_of(region)))
        if len(patches) > _MOST_PADDED:
            return self._scattered(patches, region)
        return reduce(self._added, (self._padded(patch, region) for patch in patches))

    def _padded(self, patch: _Patch, region: _Box) -> Value:
        if list(patch.box) == list(region):
            return patch.gradient
        return self._backward(_slice(patch.box, region), {"src": self._desc_of(region)}, {}, patch.gradient)

    def _scattered(self, patches: Sequence[_Patch], region: _Box) -> Value:
        """As the gradient of one gather from the flattened region."""
        writer, desc = self._writer, self._desc_of(region)
        flat = MemoryDesc([math.prod(desc.dims)], desc.dtype)
        places = self._reshaped(writer.apply(Iota(dst=MemoryDesc(flat.dims, DType.S64))), desc.dims)
        indices = self._flattened(writer.apply(_slice(patch.box, region), src=places) for patch in patches)
        gradients = self._flattened(patch.gradient for patch in patches)
        return self._reshaped(self._backward(Gather(), {"src": flat}, {"indices": indices}, gradients), desc.dims)

    def _gathers_gradient(self, gathers: Sequence[tuple[Node, Value]]) -> Value:
        """Gathers with equal fields are one gather by all their indices."""
        first, gradient = gathers[0]
        op, writer, dims = first.op, self._writer, self._desc.dims
        indices = {name: first.reads[name] for name in INDICES if name in first.reads}
        source = {"weights" if op.kind == "embedding" else "src": self._desc}
        axis = 0 if op.kind == "embedding" else op.axis % len(dims)
        if len(gathers) > 1 and _picks_elements(op):
            indices = {"indices": concatenated([node.reads["indices"] for node, _ in gathers], axis, writer)}
            gradient = concatenated([own for _, own in gathers], axis, writer)
        elif len(gathers) > 1:
            before, after = dims[:axis], dims[axis + len(indices) :]
            picked = [own.desc.dims[axis : len(own.desc.dims) - len(after)] for _, own in gathers]
            pairs = list(zip(gathers, picked, strict=True))
            for name in indices:
                indices[name] = self._flattened(self._broadcast(node.reads[name], own) for (node, _), own in pairs)
            rows = [self._reshaped(term, [*before, math.prod(own), *after]) for (_, term), own in pairs]
            gradient = concatenated(rows, axis, writer)
        if op.kind == "embedding":
            return self._backward(Embedding(padding_index=op.padding_index), source, indices, gradient)
        gather = Gather(algorithm=op.algorithm, axis=op.axis, wrap_negative=op.wrap_negative)
        return self._backward(gather, source, indices, gradient)

    def _backward(
        self, forward: Descriptor, source: Mapping[str, MemoryDesc], indices: Mapping[str, Value], gradient: Value
    ) -> Value:
        """Writes the backward op of a slice, gather or embedding, and returns the gradient of its source."""
        descs = {**source, "dst": gradient.desc} | {name: value.desc for name, value in indices.items()}
        operation = resolve(forward.model_copy(update={**descs, "prop": next(iter(forward._backward_props))}))
        (result,) = self._writer.add(operation, {**indices, "diff_dst": gradient}).values()
        return result

    def _desc_of(self, region: _Box) -> MemoryDesc:
        return like(unblocked(self._desc), (indices.count for indices in region))

    def _flattened(self, values: Iterable[Value]) -> Value:
        return concatenated([self._reshaped(value, [math.prod(value.desc.dims)]) for value in values], 0, self._writer)

    def _reshaped(self, value: Value, dims: Sequence[int]) -> Value:
        if value.desc.dims == tuple(dims):
            return value
        return self._writer.apply(Reshape(dst=MemoryDesc(dims, value.desc.dtype)), src=value)

    def _broadcast(self, value: Value, dims: Sequence[int]) -> Value:
        if math.prod(value.desc.dims) == math.prod(dims):
            return value
        value = self._reshaped(value, (1,) * (len(dims) - len(value.desc.dims)) + value.desc.dims)
        return self._writer.apply(Broadcast(dst=MemoryDesc(dims, value.desc.dtype)), src=value)


def _batch_key(node: Node) -> object:
    """Equal for the gathers of one source that can run as one."""
    op = node.op
    dtypes = op.dst.dtype, *(node.reads[name].desc.dtype for name in INDICES if name in node.reads)
    if op.kind == "embedding":
        return dtypes, op.padding_index
    axis = op.axis % len(op.src.dims)
    other_dims = op.dst.dims[:axis] + op.dst.dims[axis + 1 :] if _picks_elements(op) else None
    return dtypes, axis, op.wrap_negative, other_dims


def _picks_elements(op: Any) -> bool:
    return bool(op.kind == "gather" and op.algorithm == "elements")


def _groups(patches: Sequence[_Patch], axis: int, extent: Range) -> list[tuple[Range, list[_Patch]]]:
    """Cuts the extent into spans that no patch crosses, each with its patches. A gap is a span with none."""
    groups: list[tuple[Range, list[_Patch]]] = []
    end = extent.start
    for patch in sorted(patches, key=lambda patch: _span(patch.box[axis]).start):
        span = _span(patch.box[axis])
        if span.start > end:
            groups.append((Range.between(end, span.start), []))
        if span.start >= end:
            groups.append((span, []))
        end = max(end, span.stop)
        first, members = groups[-1]
        members.append(patch)
        groups[-1] = Range.between(first.start, end), members
    return [*groups, (Range.between(end, extent.stop), [])] if end < extent.stop else groups


def _span(indices: Range) -> Range:
    low, high = sorted((indices.start, indices.last))
    return Range.between(low, high + 1)


def _slice(box: _Box, region: _Box) -> Slice:
    """The slice that takes this box from a tensor that holds the region."""
    pairs = list(zip(box, region, strict=True))
    starts, stops = [own.start - part.start for own, part in pairs], [own.stop - part.start for own, part in pairs]
    return Slice(starts=starts, stops=[stop if stop >= 0 else None for stop in stops], steps=[own.step for own in box])
