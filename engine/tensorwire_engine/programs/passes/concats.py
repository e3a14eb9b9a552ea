"""Joins a chain of slices and concats once, where its result is read.

`out[t] = y` is a concat of `out[:t]`, `y` and `out[t + 1:]`, so a loop of T such writes would copy `out` T times, and
its gradient as often. This pass keeps each version of `out` as a list of pieces instead.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from ...core.ranges import Range
from ...primitives import Concat, Slice
from ...primitives.contract.sources import SOURCES
from .nodes import Graph, Node, Value, Writer, uses


class _Piece(NamedTuple):
    """`size` elements of a value from `start` on, along the axis of the concat."""

    value: Value
    start: int
    size: int


def concatenated(values: Sequence[Value], axis: int, writer: Writer, into: Value | None = None) -> Value:
    """Writes a concat of any number of values."""
    most = len(SOURCES)
    while len(values) > most:
        values = [concatenated(values[start : start + most], axis, writer) for start in range(0, len(values), most)]
    if len(values) == 1 and not into:
        return values[0]
    return writer.apply(Concat(axis=axis), into, **dict(zip(SOURCES, values, strict=False)))


def defer_concats(graph: Graph) -> Graph:
    axes = {node: axis for node in graph.nodes if (axis := _axis(node)) is not None}
    reader_axes: dict[Value, set[int | None]] = defaultdict(set, {value: {None} for value in graph.results.values()})
    for node in graph.nodes:
        for value in node.reads.values():
            reader_axes[value].add(axes.get(node))

    writer, unread = Writer(), uses(axes)
    deferred: dict[Value, list[_Piece]] = {}
    for node in graph.nodes:
        axis = axes.get(node)
        can_wait = axis is not None and reader_axes[node.writes["dst"]] == {axis}
        reads_pieces = not deferred.keys().isdisjoint(node.reads.values())
        if axis is None or not (reads_pieces or (can_wait and node.op.kind == "concat")):
            writer.nodes.append(node)
            continue
        sources, dst = [node.reads[name] for name in SOURCES if name in node.reads], node.writes["dst"]
        pieces: list[_Piece] = []
        for source in sources:
            pieces += deferred.get(source) or [_Piece(source, 0, source.desc.dims[axis])]
        if node.op.kind == "slice":
            before, pieces, after = _split(pieces, node.op._indices(node.op.src.dims)[axis])
            if not can_wait:  # later slices reuse this one, or a loop over `out[:t]` would join t pieces at each step
                deferred[sources[0]] = [*before, _Piece(dst, 0, dst.desc.dims[axis]), *after]
        if can_wait:
            deferred[dst] = pieces
        else:
            writer.attribute_to(node)
            _write(pieces, axis, dst, writer)
        unread.subtract(sources)
        for source in sources:
            if not unread[source]:
                deferred.pop(source, None)
    return graph._replace(nodes=writer.nodes)


def _axis(node: Node) -> int | None:
    """The axis of a concat, or of a slice that takes a contiguous part of one axis. None for any other node."""
    if not node.is_plain("concat", "slice") or node.is_detached:
        return None
    op = node.op
    if any(
        value.desc.dtype != op.dst.dtype or 0 in value.desc.dims for value in (*node.reads.values(), node.writes["dst"])
    ):
        return None
    if op.kind == "concat":
        return int(op.axis) % len(op.dst.dims)
    cut = [axis for axis, size in enumerate(op.dst.dims) if size != op.src.dims[axis]]
    return cut[0] if len(cut) == 1 and set(op.steps) == {1} else None


def _split(pieces: list[_Piece], taken: Range) -> tuple[list[_Piece], list[_Piece], list[_Piece]]:
    """The pieces before, within and after these indices."""
    rest, after = _cut(pieces, taken.stop)
    return *_cut(rest, taken.start), after


def _cut(pieces: list[_Piece], index: int) -> tuple[list[_Piece], list[_Piece]]:
    ends = list(accumulate(map(attrgetter("size"), pieces), initial=0))
    place = bisect_right(ends, index) - 1
    if not (head := index - ends[place]):
        return pieces[:place], pieces[place:]
    value, start, size = pieces[place]
    return [*pieces[:place], _Piece(value, start, head)], [
        _Piece(value, start + head, size - head),
        *pieces[place + 1 :],
    ]


def _write(pieces: Sequence[_Piece], axis: int, dst: Value, writer: Writer) -> None:
    def sliced(piece: _Piece, into: Value | None = None) -> Value:
        value, start, size = piece
        if size == value.desc.dims[axis] and not into:
            return value
        whole = [None] * axis
        return writer.apply(Slice(starts=[*whole, start], stops=[*whole, start + size]), into, src=value)

    if len(pieces) == 1:
        sliced(pieces[0], dst)
    else:
        concatenated([sliced(piece) for piece in pieces], axis, writer, dst)
