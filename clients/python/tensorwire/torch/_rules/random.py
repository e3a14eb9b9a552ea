"""Random numbers. They have PyTorch's distributions, and are all built from dropout, the server's only generator."""

from __future__ import annotations

import math

import numpy as np
import torch

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.programs import functions as F

from .._dtypes import stored_as
from .._values import Value
from .elementwise import scaled
from .table import rule

_MANTISSA_BITS = {DType.BF16: 7, DType.F16: 10}


@rule("bernoulli.p")
def _bernoulli_with(x: Value, p: float, _: object) -> Value:
    return coins(x, x.dims, p)


@rule("exponential")
def _exponential(x: Value, rate: float, _: object) -> Value:
    return F.divide(F.log(_uniform(x)), -rate)


@rule("randn_like")
def _randn_like(x: Value, *_: object) -> Value:
    return _normal(x)


@rule("normal_functional")
def _normal_with(x: Value, mean: float, deviation: float, _: object) -> Value:
    spread: Value = scaled(_normal(x), deviation)
    return F.add(spread, mean)


@rule("native_dropout")
def _dropout(x: Value, p: float, train: bool | None) -> tuple[Value, None]:
    """PyTorch multiplies by 0 if it drops everything, which keeps NaN."""
    trains = train is not False
    return F.multiply(x, 0) if trains and p == 1 else F.dropout(x, p, training=trains), None


@rule("rand_like")
def _rand_like(x: Value, dtype: torch.dtype | None, *_: object) -> Value:
    return _uniform(x, stored_as(dtype) if dtype else x.dtype)


@rule("uniform")
def _uniform_between(x: Value, low: float, high: float, _: object) -> Value:
    if low > high:
        raise InvalidArguments(f"needs a lower bound no greater than the upper, got {low} and {high}")
    return F.add(F.multiply(_uniform(x, x.dtype), high - low), low)


@rule("bernoulli")
def _bernoulli(p: Value, _: object) -> Value:
    F.require(F.logical_and(F.greater_equal(p, 0), F.less_equal(p, 1)), "bernoulli needs probabilities from 0 to 1")
    return F.less(_uniform(p), p)


def whole_numbers(like: Value, low: int, high: int | None) -> Value:
    """From `low` up to but not including `high`. With 24 spare bits, the remainder favours no number measurably."""
    bits = (high - low).bit_length() + 24 if high is not None and high > low else math.inf
    holds = not like.dtype.is_floating or max(abs(low), abs(high or 0)) <= 2 ** _MANTISSA_BITS.get(like.dtype, 23)
    if bits > 62 or high is None or not holds:
        raise Unimplemented("over this range")
    F.full_like(like, high - 1, ()), F.full_like(like, low, ())  # raise if the dtype cannot hold them
    digits = F.multiply(coins(like, (*like.dims, int(bits)), 0.5), like.constant(1 << np.arange(int(bits)), DType.S64))
    return F.add(F.remainder(F.sum(digits, -1), high - low), low)


def coins(beside: Value, dims: tuple[int, ...], probability: float) -> Value:
    return F.not_equal(F.dropout(F.full_like(beside, 1, dims, DType.F32), 1 - probability), 0)


def _uniform(like: Value, rounded_to: DType = DType.F32) -> Value:
    """f32 numbers that lie strictly between 0 and 1, also after they are rounded. Each bit is one coin."""
    bits = _MANTISSA_BITS.get(rounded_to, 23)
    digits = F.multiply(coins(like, (*like.dims, bits), 0.5), like.constant(0.5 ** np.arange(1, bits + 1), DType.F32))
    return F.add(F.sum(digits, -1), 0.5 ** (bits + 1))


def _normal(like: Value) -> Value:
    """The Box-Muller transform."""
    radius = F.sqrt(F.multiply(F.log(_uniform(like)), -2))
    return F.multiply(radius, F.cos(F.multiply(_uniform(like), 2 * math.pi)))
