"""The vector implementation of each formula operation. Float functions are within a few ulps over all of f32."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from ....core.dtypes import DType
from .code import F32, F64, I32, I64, Value, Variable, concatenated
from .floats import decoded, encoded, rounded_to_bf16

_LN2_HIGH = 0.693359375  # has so few bits that its integer multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = math.floor(math.pi * 2**30) / 2**30  # likewise, in f64
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the lowest bits
_UNDERFLOW, _OVERFLOW, _ERFC_VANISHES = -104, 89, 10.125
_WORD = 2**32 - 1
_ERF_SERIES = [(-1) ** n * 2 / math.sqrt(math.pi) / (math.factorial(n) * (2 * n + 1)) for n in reversed(range(7))]


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The coefficient of the highest power comes first."""
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.times_plus(x, coefficient)
    return result


def _long_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """As `_polynomial`, for an even number of coefficients. The odd and the even powers form chains that overlap."""
    odd, even = (_polynomial(x * x, coefficients[first::2]) for first in (0, 1))
    return odd.times_plus(x, even)


def _fitted(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """The f32 coefficients of the Chebyshev interpolant of `function` between `low` and `high`."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return [float(np.float32(each)) for each in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]]


@cache
def _expm1_coefficients() -> list[float]:
    """The polynomial for (eʳ − 1 − r) / r², for |r| ≤ ln(2) / 2."""
    return _fitted(lambda r: sum(r**n / math.factorial(n + 2) for n in range(12)), 4, -0.35, 0.35)


@cache
def _erfc_coefficients() -> list[float]:
    """The polynomial in t − ½ for erfc(z) · exp(z²) / t, with t = 1 / (1 + z / 2), wherever erfc does not underflow."""

    def scaled(centred: float) -> float:
        z = 2 / (centred + 0.5) - 2
        return math.erfc(z) * math.exp(z * z) / (centred + 0.5)

    return _fitted(scaled, 9, -0.34, 0.5)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Returns q and the integer n such that eˣ = (1 + q) · 2ⁿ."""
    rounded = x.times_plus(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    q = (r * r).times_plus(_polynomial(r, _expm1_coefficients()), r)
    return q, rounded.reinterpreted(I32) - x.like(_ROUNDER).reinterpreted(I32)


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).reinterpreted(F32)


def _exp(x: Value) -> Value:
    """Applies 2ⁿ in two halves, to reach subnormals and infinity. A zero result is selected, as underflow can be
    slow.
    """
    q, n = _split_exp(x.at_most(_OVERFLOW))
    half = (n + 254) >> 1
    first = _power_of_two(half)
    vanishes = x < _UNDERFLOW
    return vanishes.select(0, vanishes.select(0, q.times_plus(first, first)) * _power_of_two(n + 254 - half))


def _expm1(x: Value) -> Value:
    q, n = _split_exp(x.at_least(-20).at_most(_OVERFLOW))
    half_scale = _power_of_two(n + 126)
    return (abs(x) < 2**-25).select(x, q.times_plus(half_scale, half_scale - 0.5) * 2)


def _tanh(x: Value) -> Value:
    q, n = _split_exp(abs(x).at_most(10) * 2)
    scale = _power_of_two(n + 127)
    grown = q.times_plus(scale, scale - 1)
    return (grown / (grown + 2)).through("copysign", x)


def _log(x: Value) -> Value:
    """Writes x = m · 2ᵉ with m near 1, and uses ln m = 2 artanh s for s = (m − 1) / (m + 1)."""
    is_subnormal = x < 2**-126
    least = x.like(math.sqrt(0.5)).reinterpreted(I32)
    bits = is_subnormal.select(x * 2**23, x).reinterpreted(I32) - least + (127 << 23)
    e = (bits >> 23).to(F32) - is_subnormal.select(x.like(150), 127)
    f = ((bits & 2**23 - 1) + least).reinterpreted(F32) - 1
    s = f / (f + 2)
    near_one = s.times_plus((s * s).times_plus(_polynomial(s * s, [2 / 9, 2 / 7, 2 / 5, 2 / 3]), -f), f)
    result = e.times_plus(_LN2_HIGH, e.times_plus(_LN2_LOW, near_one))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _log1p(x: Value) -> Value:
    """Computes log(1 + x), and corrects for the rounding error of 1 + x."""
    u = x + 1
    lost = ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)
    return u.equals(1).select(x, _log(u) + lost)


def _erfc(x: Value) -> Value:
    """The polynomial and the exponential are independent, so they overlap. The final 2⁻⁶⁴ reaches the subnormals."""
    z = abs(x).at_most(_ERFC_VANISHES)
    t = 2 / (z + 2)
    q, n = _split_exp(z * -z)
    scale = _long_polynomial(t - 0.5, _erfc_coefficients()) * (t * _power_of_two(n + (127 + 64)))
    tail = q.times_plus(scale, scale) * (z < _ERFC_VANISHES).select(z.like(2**-64), 0)
    return (x < 0).select(2 - tail, tail)


def _erf(x: Value) -> Value:
    return (x * x < 0.36).select(x * _polynomial(x * x, _ERF_SERIES), 1 - _erfc(x))


def _unless_unusual(result: Value, is_usual: Value, function: str, x: Value, *others: Value) -> Value:
    """Falls back on the C library for the lanes where `is_usual` is false. It handles every case, but is scalar."""
    final = Variable(result)
    with x.code.when(~is_usual.all()):
        final.set(is_usual.select(result, x.through(function, *others)))
    return final.get()


def _wave(function: str, x: Value) -> Value:
    """Sine or cosine, from sin(r + nπ) = ±sin r in f64. For a cosine, n is an integer minus ½."""
    wide, shift = x.to(F64), 0.5 if function == "cos" else 0
    whole = wide.times_plus(1 / math.pi, shift).through("rint")
    r = (whole - shift).times_plus(-_PI_LOW, (whole - shift).times_plus(-_PI_HIGH, wide))
    sine = (r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(8))])).to(F32)
    result = (sine.reinterpreted(I32) ^ (whole.to(F32) + _ROUNDER).reinterpreted(I32) << 31).reinterpreted(F32)
    return _unless_unusual(result if shift else x.equals(0).select(x, result), abs(x) < 2**20, function, x)


def _pow(x: Value, y: Value) -> Value:
    """Computes exp(y ln |x|) in f64, accurately enough that any power which f32 can represent is exact."""
    least = x.like(math.sqrt(0.5)).reinterpreted(I32)
    bits = abs(x).reinterpreted(I32) - least + (127 << 23)
    m = ((bits & 2**23 - 1) + least).reinterpreted(F32).to(F64)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (n * math.log(2)) for n in range(13, 0, -2)])
    exponent = y.to(F64) * s.times_plus(series, ((bits >> 23) - 127).to(F64))
    rounded = exponent + _ROUNDER * 2**29
    r = (exponent - (rounded - _ROUNDER * 2**29)) * math.log(2)
    scale = ((rounded.reinterpreted(I64) + 1023) << 52).reinterpreted(F64)
    size = (_polynomial(r, [1 / math.factorial(n) for n in range(9, -1, -1)]) * scale).to(F32)
    is_odd = ~(y * 0.5).through("rint").equals(y * 0.5)
    is_usual = (
        (abs(x) >= 2**-126) & (abs(x) < math.inf) & (abs(exponent) < 1000) & ((x > 0) | y.through("rint").equals(y))
    )
    return _unless_unusual(is_odd.select(size.through("copysign", x), size), is_usual, "pow", x, y)


def _whole_pow(x: Value, y: Value) -> Value:
    """Integer power by repeated squaring, until no lane has exponent bits left."""
    result, square, bits = Variable(x.like(1)), Variable(x), Variable((y < 0).select(y & 1, y))
    going = Variable(~bits.get().equals(0).all())
    with x.code.when(going.get()), x.code.repeat_while(going):
        result.set((bits.get() & 1).equals(0).select(result.get(), result.get() * square.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
        going.set(~bits.get().equals(0).all())
    return ((y < 0) & ~abs(x).equals(1)).select(0, result.get())


def _philox(index: Value, seed: Value, offset: Value) -> Value:
    """The Philox4x32-10 word that dropout draws for each index. Four consecutive indices share a counter."""
    if (lanes := index.lanes) < 8:
        return _philox_apart(index, seed, offset) & _WORD
    code, word, quarter = index.code, Variable(index), lanes // 4
    is_in_order = index.equals((index[0] & ~3).spread(lanes) + code.vector(range(lanes), I64)).all()
    with code.either(is_in_order) as (in_order, apart):
        with in_order:
            words = _philox_words(*(each.shuffled(range(0, lanes, 4)) for each in (index, seed, offset)))
            word.set(concatenated(words).shuffled([lane % 4 * quarter + lane // 4 for lane in range(lanes)]))
        with apart:
            word.set(_philox_apart(index, seed, offset))
    return word.get() & _WORD


def _philox_apart(index: Value, seed: Value, offset: Value) -> Value:
    c0, c1, c2, c3 = _philox_words(index & ~3, seed, offset)
    is_even = (index & 1).equals(0)
    return (index & 2).equals(0).select(is_even.select(c0, c1), is_even.select(c2, c3))


def _philox_words(base: Value, seed: Value, offset: Value) -> list[Value]:
    """The four output words for each counter. Their high 32 bits are garbage."""
    low, has_offset = base & _WORD, ~offset.equals(0)
    with_offset = (offset & _WORD, offset >> 32, low, base >> 32, seed & _WORD, seed >> 32)
    without = (low, low + 1, low, low + 3, seed & _WORD, seed & _WORD)
    c0, c1, c2, c3, k0, k1 = map(has_offset.select, with_offset, without)
    for _ in range(10):
        p, q = (c0 & _WORD) * 0xD2511F53, (c2 & _WORD) * 0xCD9E8D57
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q, (p >> 32) ^ c3 ^ k1, p
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [has_offset.select(word, c2) for word in (c0, c1, c2, c3)]


def _safe_divisor(b: Value) -> Value:
    """Replaces the divisors on which integer division can trap: 0, and −1 (for the minimum integer)."""
    return (b.equals(0) | b.equals(-1)).select(1, b)


def _truncated_rest(a: Value, b: Value) -> tuple[Value, Value]:
    """C's remainder, and whether C's quotient is one more than Python's."""
    rest = a % (b if b.is_real else _safe_divisor(b))
    return rest, ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Value, b: Value) -> Value:
    rest, is_over = _truncated_rest(a, b)
    rest = is_over.select(rest + b, rest)
    return rest.equals(0).select(a.like(0).through("copysign", b), rest) if a.is_real else rest


def _floor_div(a: Value, b: Value) -> Value:
    rest, is_over = _truncated_rest(a, b)
    over = is_over.select(a.like(1), 0)
    if not a.is_real:
        return _safe_divisor(b).equals(b).select(a / _safe_divisor(b) - over, a * b)
    nearly = (a - rest) / b - over
    whole = nearly.through("floor")
    whole = nearly.equals(0).select(
        a.like(0).through("copysign", a / b), (nearly - whole > 0.5).select(whole + 1, whole)
    )
    return b.equals(0).select(a / b, whole)


def _extreme(wins: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """Builds a max or min that propagates NaN. Only `a` is tested, which keeps the test off the accumulator's path.

    Choosing the winner is one instruction. If the test for NaN chose `a` too, LLVM would merge both into slower code.
    """

    def extreme(a: Value, b: Value) -> Value:
        winner = wins(a, b).select(a, b)
        return a.is_nan().select(math.nan, winner) if a.is_real else winner

    return extreme


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "quotient": _floor_div,
    "floor_div": _floor_div,
    "remainder": _remainder,
    "neg": operator.neg,
    "abs": operator.abs,
    "max": _extreme(operator.gt),
    "min": _extreme(operator.lt),
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
    "sin": partial(_wave, "sin"),
    "cos": partial(_wave, "cos"),
    "pow": lambda x, y: _pow(x, y) if x.is_real else _whole_pow(x, y),
    "sqrt": lambda x: x.through("sqrt"),
    "rint": lambda x: x.through("rint"),
    "floor": lambda x: x.through("floor"),
    "round_bf16": rounded_to_bf16,
    "round_f16": lambda x: decoded(encoded(x, DType.F16), DType.F16),
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select": Value.select,
    "philox": _philox,
    # These occur in no formula. `steps.py` and `loop_order.py` introduce them.
    "within": lambda index, extent: (index >= 0) & (index < extent),
    "greater": lambda a, b: a.at_least(b),
    "lesser": lambda a, b: a.at_most(b),
    "to_real": lambda x: x.to(F32, signed=not x.is_truth),
    "to_whole": lambda x: x.to(I64, signed=not x.is_truth),
    "to_small_whole": lambda x: x.to(I32).to(I64),
    "to_double": lambda x: x.to(F64),
    "add_widened": lambda x, total: x.to(F64) + total,
    "add_product": lambda x, y, total: x.times_plus(y, total),
    "sub_product": lambda x, y, total: (-x).times_plus(y, total),
    "add_square": lambda x, total: x.to(F64).times_plus(x.to(F64), total),
}


def across_lanes(merge: str, vector: Value) -> Value:
    """Reduces a vector to a scalar, half against half."""
    while (half := vector.lanes // 2) > 1:
        vector = FUNCTIONS[merge](vector.shuffled(range(half)), vector.shuffled(range(half, 2 * half)))
    return FUNCTIONS[merge](vector[0], vector[1])
