"""Random numbers, which the host draws at each call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...core.dtypes import Array, DType, accumulator, convert
from ...core.errors import LimitExceeded
from ...core.memory import MemoryDesc
from ...programs import functions as F
from ..structure import ELEMENT_TYPES, Node
from ..values import Value, drawn
from .registry import operator

_MOST_DRAWN = 2**26  # an input may choose the dims, and the draws take the host's memory

Seed = np.random.Generator | None
"""A node with the attribute `seed` has a generator of its own, which goes on from call to call."""


def is_random(node: Node) -> bool:
    return node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")


def _drawn(
    dims: Sequence[int], dtype: DType, seed: Seed, method: Callable[..., Array], scale: float, shift: float
) -> Value:
    if (count := math.prod(dims)) > _MOST_DRAWN:
        raise LimitExceeded(f"it draws at most {_MOST_DRAWN:,} numbers, got {count:,}", limit=_MOST_DRAWN)

    def draw(generator: np.random.Generator) -> Array:
        return convert(
            np.asarray(method(seed or generator, tuple(dims), accumulator(dtype).numpy) * scale + shift), dtype
        )

    return drawn(MemoryDesc(dims, dtype), draw)


@operator("RandomNormal")
def _random_normal(*, shape: list[int], dtype: int, mean: float, scale: float, seed: Seed = None) -> Value:
    return _drawn(shape, ELEMENT_TYPES[dtype], seed, np.random.Generator.standard_normal, scale, mean)


@operator("RandomNormalLike")
def _random_normal_like(x: Value, *, mean: float, scale: float, dtype: int = 0, seed: Seed = None) -> Value:
    return _drawn(x.dims, ELEMENT_TYPES.get(dtype, x.dtype), seed, np.random.Generator.standard_normal, scale, mean)


@operator("RandomUniform")
def _random_uniform(*, shape: list[int], dtype: int, low: float, high: float, seed: Seed = None) -> Value:
    return _drawn(shape, ELEMENT_TYPES[dtype], seed, np.random.Generator.random, high - low, low)


@operator("RandomUniformLike")
def _random_uniform_like(x: Value, *, low: float, high: float, dtype: int = 0, seed: Seed = None) -> Value:
    return _drawn(x.dims, ELEMENT_TYPES.get(dtype, x.dtype), seed, np.random.Generator.random, high - low, low)


@operator("Bernoulli")
def _bernoulli(p: Value, *, dtype: int = 0, seed: Seed = None) -> Value:
    uniform = _drawn(p.dims, accumulator(p.dtype), seed, np.random.Generator.random, 1, 0)
    return F.convert(F.less(uniform, p), ELEMENT_TYPES.get(dtype, p.dtype))


@operator("Multinomial")
def _multinomial(logits: Value, *, dtype: int, sample_size: int, seed: Seed = None) -> Value:
    bounds = F.cumsum(F.softmax(F.widened(logits)))
    uniform = _drawn([logits.dims[0], sample_size], bounds.dtype, seed, np.random.Generator.random, 1, 0)
    shares = F.multiply(uniform, F.slice_axis(bounds, 1, -1, None))
    return F.convert(F.searchsorted(F.slice_axis(bounds, 1, 0, -1), shares, right=True), ELEMENT_TYPES[dtype])
