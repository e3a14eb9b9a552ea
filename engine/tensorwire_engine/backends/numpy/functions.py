"""The NumPy implementation of each elementwise operation. The caller rounds the result to its node's type."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...core.dtypes import Array, DType, convert

_WORD = 2**32 - 1


def _in_f64(function: Callable[..., Array]) -> Callable[..., Array]:
    """Evaluates in f64, because NumPy's f32 functions are a few ulps off and differ between processors."""
    return lambda *args: function(*(arg.astype(np.float64, copy=False) for arg in args))


def _power(base: Array, exponent: Array) -> Array:
    """Integer powers wrap around, and a negative one is 0 unless the base is ±1."""
    if base.dtype.kind == "f":
        return np.asarray(np.float_power(base, exponent))
    return np.where(exponent < 0, (abs(base) == 1) * base ** (exponent & 1), base ** np.maximum(exponent, 0))


def _philox(index: Array, seed: Array, offset: Array) -> Array:
    """The word of Philox4x32-10 that dropout draws for each index, as docs/primitives.md defines it."""
    index, seed, offset = (whole.astype(np.uint64) for whole in (index, seed, offset))
    base = index - index % 4
    low = base & _WORD
    with_offset = (offset & _WORD, offset >> 32, low, base >> 32, seed & _WORD, seed >> 32)
    without = (low, low + 1, low, low + 3, seed & _WORD, seed & _WORD)
    c0, c1, c2, c3, k0, k1 = (np.where(offset != 0, *pair) for pair in zip(with_offset, without, strict=True))
    for _ in range(10):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = ((q >> 32) ^ c1 ^ k0) & _WORD, q & _WORD, ((p >> 32) ^ c3 ^ k1) & _WORD, p & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return np.asarray(np.choose(np.where(offset != 0, index % 4, 2).astype(np.intp), [c0, c1, c2, c3]))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "quotient": np.floor_divide,
    "floor_div": np.floor_divide,
    "remainder": np.remainder,
    "pow": _power,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
    "rint": np.rint,
    "floor": np.floor,
    "round_bf16": partial(convert, dtype=DType.BF16),
    "round_f16": partial(convert, dtype=DType.F16),
    "exp": _in_f64(np.exp),
    "expm1": _in_f64(np.expm1),
    "log": _in_f64(np.log),
    "log1p": _in_f64(np.log1p),
    "sin": _in_f64(np.sin),
    "cos": _in_f64(np.cos),
    "tanh": _in_f64(np.tanh),
    "erf": np.vectorize(math.erf, [np.float64]),
    "erfc": np.vectorize(math.erfc, [np.float64]),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.logical_not,
    "select": np.where,
    "philox": _philox,
}
