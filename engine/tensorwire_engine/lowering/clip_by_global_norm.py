"""A norm is the norm of its parts' norms. Maps, which share launches, gather those in one vector for one reduction."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ..compiler.builder import Plan
from ..compiler.expression import Expr, largest, load, maximum, minimum, parameter, power, sqrt, total
from ..compiler.sweep import Store
from ..core.layout import Dims
from ..core.memory import MemoryDesc, is_padded
from ..primitives.kinds.clip_by_global_norm import ClipByGlobalNorm
from .formulas import clamp

_FOLD = 16  # elements in a part
_ALIGNMENT = 8  # in elements, so that every slice moves as vectors
_FOLDED_FROM = 2**12
_EPSILON = 1e-6  # PyTorch's


class _Piece(NamedTuple):
    """Values that have the norm of some of a tensor's elements."""

    dims: Dims
    value: Expr


def clip_by_global_norm(op: ClipByGlobalNorm, plan: Plan) -> None:
    pieces = [piece for suffix in op._suffixes for piece in _pieces(op.p, plan, f"src{suffix}")]
    pieces.sort(key=lambda piece: math.prod(piece.dims) % _ALIGNMENT > 0)
    *starts, length = itertools.accumulate((math.prod(piece.dims) for piece in pieces), initial=0)
    parts, factor = plan.scratch(MemoryDesc([length], plan.real)), plan.scratch(MemoryDesc([1], plan.real))
    plan.sweep_independent(
        [Store(parts._replace(offset=parts.offset + start).reshaped(dims), value)]
        for start, (dims, value) in zip(starts, pieces, strict=True)
    )

    norm = _norm(plan, op.p, [load(parts)], largest, total)
    shrink = minimum(plan.load("max_norm") / (norm + _EPSILON), 1)
    plan.sweep([plan.store("norm", norm), Store(factor, shrink)], over=[0])
    plan.sweep_independent(
        [plan.store(f"dst{suffix}", plan.load(f"src{suffix}") * load(factor))] for suffix in op._suffixes
    )


def _pieces(p: float, plan: Plan, argument: str) -> list[_Piece]:
    src = plan.view(argument)
    if is_padded(plan.desc(argument)):
        return [_Piece(src.dims, load(src))]
    # Order does not matter to a norm, so a dense tensor is a vector whatever its layout.
    width = src.elements // (_FOLD * _ALIGNMENT) * _ALIGNMENT if src.elements >= _FOLDED_FROM else 0

    def run(start: int, length: int) -> Expr:
        return load(src.strided([length], [1], src.offset + start))

    pieces = []
    if width:
        pieces.append(_Piece((width,), _norm(plan, p, [run(row * width, width) for row in range(_FOLD)])))
    if rest := src.elements - _FOLD * width:
        pieces.append(_Piece((rest,), run(_FOLD * width, rest)))
    return pieces


def _norm(
    plan: Plan,
    p: float,
    values: Sequence[Expr],
    largest_of: Callable[[Expr], Expr] = lambda value: value,
    total_of: Callable[[Expr], Expr] = lambda value: value,
) -> Expr:
    """Of `values`, and along a row if given its reductions. In units of the largest, no power overflows."""
    magnitudes = [abs(value) for value in values]
    peak = largest_of(reduce(maximum, magnitudes))
    if math.isinf(p):
        return peak
    bounds = np.finfo(plan.real.numpy)
    unit = clamp(peak, float(bounds.smallest_normal), float(bounds.max))
    ratios = [magnitude / unit for magnitude in magnitudes]
    powers = total_of(reduce(operator.add, (x * x if p == 2 else power(x, parameter(p)) for x in ratios)))
    return unit * (sqrt(powers) if p == 2 else power(powers, parameter(1 / p)))
