"""Moves vectors of raw elements from and to memory. A lane outside its mask never faults."""

from __future__ import annotations

from enum import Enum, auto

from ...numpy.device import CACHE_LINE
from .code import I1, I8, I32, I64, Scalar, Value, Variable, concatenated, size_of

_PAGE = 4096


class Spacing(Enum):
    """The access pattern of a row's elements in a tensor."""

    SAME = auto()
    ADJACENT = auto()
    ALTERNATE = auto()
    STRIDED = auto()
    SCATTERED = auto()
    """Each element has an offset of its own."""
    TRANSPOSED = auto()
    """Strided, but neighbouring rows are adjacent, so that several are loaded at once and transposed in registers."""


def load_adjacent(start: Value, offset: Value, bits: Scalar, lanes: int, mask: Value | None) -> Value:
    """The lanes outside the mask hold garbage."""
    code = start.code
    if not mask:
        return start.load(bits, lanes, offset)
    if code.processor.has("avx512bw") or (code.processor.has("avx2") and size_of(bits) >= 4):
        return start.load_masked(bits, mask, offset)
    # A whole vector is safe to read if it lies in the same page as one of its valid lanes.
    address, loaded = start + offset, Variable(code.constant(0, bits, lanes))
    with code.either(mask.any() & ((address & _PAGE - 1) <= _PAGE - lanes * size_of(bits))) as (whole, by_lane):
        with whole:
            loaded.set(address.load(bits, lanes))
        with by_lane:
            copy, flags = Variable(loaded.get()), Variable(mask.to(I8)).address
            with code.count(code.constant(lanes)) as lane, code.when(flags.load(I8, offset=lane) < 0):
                copy.address.store(address.load(bits, offset=lane * size_of(bits)), lane * size_of(bits))
            loaded.set(copy.get())
    return loaded.get()


def load_alternate(start: Value, offset: Value, bits: Scalar, lanes: int, mask: Value | None) -> Value:
    """Every other element, from two vectors that overlap by one, so that nothing past the last is read."""
    places = offset, offset + (lanes - 1) * size_of(bits)
    low, high = (
        load_adjacent(start, place, bits, lanes, mask and _on_even_elements(mask, first))
        for place, first in zip(places, (0, lanes - 1), strict=True)
    )
    return low.shuffled([*range(0, lanes, 2), *range(lanes + 1, 2 * lanes, 2)], high)


def _on_even_elements(mask: Value, first: int) -> Value:
    """Spreads a mask over every other element of memory, and returns the vector that starts at `first`."""
    elements = range(first, first + mask.lanes)
    return mask.shuffled([mask.lanes if element % 2 else element // 2 for element in elements], mask.like(0))


def store_alternate(start: Value, elements: Value, offset: Value) -> None:
    """Writes every other element, and none of those between."""
    code, lanes = start.code, elements.lanes
    if code.processor.has("avx512bw"):
        doubled = elements.shuffled([lane // 2 for lane in range(2 * lanes)])
        start.store_masked(doubled, code.vector([1, 0] * lanes, I1), offset)
    else:  # AVX2's masked stores are slow on some processors
        for lane in range(lanes):
            start.store(elements[lane], offset + 2 * lane * size_of(elements.scalar))


def store_past_cache(start: Value, elements: Value, offset: Value) -> None:
    """Spares the processor from reading the line first. Such stores must be aligned, and be followed by a fence."""
    size = min(elements.lanes * size_of(elements.scalar), CACHE_LINE)
    with start.code.either((start & size - 1).equals(0)) as (is_aligned, is_not):
        with is_aligned:
            start.store_nontemporal(elements, offset, size)
        with is_not:
            start.store(elements, offset)


def gathered(addresses: Value, bits: Scalar, mask: Value) -> Value:
    """Loads each lane from its own address. The lanes outside the mask are 0."""
    code = addresses.code
    addresses = mask.select(addresses, Variable(code.constant(0)).address.spread(mask.lanes))
    places = Variable(addresses).address  # reading a lane back from memory is cheaper than extracting it
    return code.joined([places.load(offset=8 * lane).load(bits) for lane in range(addresses.lanes)], addresses.lanes)


def rows_of(columns: list[Value]) -> list[Value]:
    """Transposes short vectors, one for each lane, into as many long vectors as each has elements."""
    side, bits = columns[0].lanes, columns[0].scalar
    wide = I64 if size_of(bits) == 8 else I32  # narrower lanes have slower shuffles
    lines = [concatenated(columns[first::side]).to(wide, signed=False) for first in range(side)]
    return [row.to(bits) for row in transposed(lines)]


def transposed(lines: list[Value]) -> list[Value]:
    """Transposes each square of the vectors. A round swaps one bit of the vector's index with that of the lane's."""
    lanes, bit = lines[0].lanes, len(lines)
    while bit := bit // 2:
        lower = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        upper = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        lines = [lines[i & ~bit].shuffled(upper if i & bit else lower, lines[i | bit]) for i in range(len(lines))]
    return lines
