"""Works through a batch in pieces, so that the copies and partial sums in the scratchpad do not grow with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..compiler.builder import Plan
from ..compiler.expression import Expr, load
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.memory import unblocked

_PIECE_ELEMENTS = 2**24  # of its largest tensor: enough to keep a GPU busy
_MOST_PIECES = 256  # bounds the time to build


class Piece(NamedTuple):
    """A run of samples along axis 0."""

    start: int
    samples: int

    def of(self, view: View) -> View:
        return view.narrowed(0, self.start, self.samples)


def pieces(views: Sequence[View], *, may_cut: bool = True) -> list[Piece]:
    """The first view has the whole batch; the others may broadcast along it. No block is cut."""
    batch, largest = views[0].dims[0], max(math.prod(view.dims[1:]) for view in views)
    if not (may_cut and batch and largest):
        return [Piece(0, batch)]
    block = math.lcm(*(view.block(0) for view in views))
    length = block * max(_PIECE_ELEMENTS // (largest * block), -(-batch // (block * _MOST_PIECES)))
    starts = (index * length for index in range(-(-batch // length)))
    return [Piece(start, min(length, batch - start)) for start in starts]


def summed(plan: Plan, output: str, over: Sequence[Piece]) -> Iterator[tuple[Piece, Callable[[Expr], list[Store]]]]:
    """Each piece, with the stores that add its share to `output`. The running sum is rounded once."""
    sums = [plan.scratch(unblocked(plan.desc(output), plan.real)) for _ in over[1:3]]
    before = None
    for index, piece in enumerate(over):
        after = plan.view(output) if piece == over[-1] else sums[index % 2]
        with plan.scope():
            yield piece, partial(_added, before, after)
        before = after


def _added(before: View | None, after: View, share: Expr) -> list[Store]:
    return [Store(after, load(before) + share if before else share)]
