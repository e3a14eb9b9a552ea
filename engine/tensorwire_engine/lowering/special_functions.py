"""Inverse trigonometric, inverse hyperbolic and gamma functions, as formulas of the operations that every engine has.

Each series is long enough for f64, so one formula serves both precisions.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

from ..compiler.expression import Expr, constant, cos, log, log1p, maximum, minimum, rint, select, sin, sqrt

_HUGE = 1e9
"""Beyond it, x² + 1 rounds to x² even in f64."""
_ASYMPTOTIC = 10
"""From here on, the series in `_BERNOULLI` have converged."""
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_EULER_GAMMA = 0.5772156649015329


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    *lower, highest = coefficients
    return reduce(lambda higher, own: higher * x + own, reversed(lower), constant(highest))


def _is_negative(x: Expr) -> Expr:
    """Also true for −0."""
    return (x < 0) | (1 / x < 0)


def _with_sign_of(x: Expr, size: Expr) -> Expr:
    return select(_is_negative(x), -size, size)


def atan2(y: Expr, x: Expr) -> Expr:
    """Reduces the slope to the first octant, and then to within 1/4 of 0, 1/2 or 1."""
    rise, run = abs(y), abs(x)
    slope = select(rise.equals(run), select(rise > 0, 1, 0), minimum(rise, run) / maximum(rise, run))
    centre = rint(2 * slope) * 0.5
    rest = (slope - centre) / (1 + slope * centre)
    angle = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(13)])
    angle += select(centre > 0.5, math.pi / 4, centre * (2 * math.atan(0.5)))
    angle = select(rise > run, math.pi / 2 - angle, angle)
    return _with_sign_of(y, select(_is_negative(x), math.pi - angle, angle))


def other_leg(x: Expr) -> Expr:
    """√(1 − x²), without cancellation near ±1."""
    return sqrt((1 - x) * (1 + x))


def hypotenuse(x: Expr) -> Expr:
    """√(1 + x²), without overflow."""
    return select(abs(x) > _HUGE, abs(x), sqrt(1 + x * x))


def asinh(x: Expr) -> Expr:
    size = abs(x)
    return _with_sign_of(x, _log1p_or_of_twice(size, size + size * size / (1 + hypotenuse(x))))


def acosh(x: Expr) -> Expr:
    return _log1p_or_of_twice(x, (x - 1) + sqrt(x - 1) * sqrt(x + 1))


def _log1p_or_of_twice(x: Expr, grown: Expr) -> Expr:
    """ln(1 + `grown`), where `grown` tends to 2x and may overflow."""
    return log1p(select(x > _HUGE, x - 1, grown)) + select(x > _HUGE, math.log(2), 0)


def atanh(x: Expr) -> Expr:
    size = abs(x)
    return _with_sign_of(x, select(size > 1, math.nan, 0.5 * log1p(2 * size / (1 - size))))


def _zeta_less_one(power: int) -> float:
    """ζ(power) − 1: the terms below n, and the Euler-Maclaurin formula for the others."""
    n = 30
    tail = n ** (1 - power) / (power - 1) + n**-power / 2
    tail += sum(b * math.comb(power + k - 2, k - 1) / k * n ** (1 - power - k) for k, b in _BERNOULLI.items())
    return math.fsum([*(term**-power for term in range(2, n)), tail])


_LGAMMA_ABOUT_2 = [1 - _EULER_GAMMA, *((-1) ** k * _zeta_less_one(k) / k for k in range(2, 26))]


def _lgamma_of_positive(x: Expr) -> Expr:
    """Γ(x + 1) = xΓ(x) moves a small x to within 1/2 of 2, where a Taylor series is accurate even beside the zeros."""
    whole = rint(x)
    rest = x - whole
    near_two = rest * _polynomial(rest, _LGAMMA_ABOUT_2)
    factors = reduce(operator.mul, (select(whole > step, rest + step, 1) for step in range(2, _ASYMPTOTIC)))
    logarithm = log(select((whole > 1) & (x < _ASYMPTOTIC), factors, x))
    shifted = near_two + select(whole > 1, logarithm, -logarithm - select(whole > 0, 0, log1p(x)))
    series = _polynomial(1 / (x * x), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / x
    stirling = (x - 0.5) * (logarithm - 1) + (series + (math.log(2 * math.pi) - 1) / 2)
    return select(x < _ASYMPTOTIC, shifted, stirling)


def _turn(x: Expr) -> Expr:
    """πx less the nearest multiple of π, which is exact before the product."""
    return math.pi * (x - rint(x))


def lgamma(x: Expr) -> Expr:
    """ln |Γ(x)|. A negative x is reflected: Γ(x)Γ(−x) = −π / (x sin πx)."""
    of_size = _lgamma_of_positive(abs(x))
    reflected = -log(abs(sin(_turn(x)) / math.pi)) - (log(-x) + of_size)
    return select(x < 0, select(x.equals(rint(x)), math.inf, reflected), of_size)


def _shifted_up(x: Expr) -> tuple[list[Expr], Expr]:
    """For x, or for 1 − x if x is negative: the reciprocals of it and its next successors, and the first one beyond."""
    start = select(x < 0, 1 - x, x)
    return [*(1 / (start + step) for step in reversed(range(1, _ASYMPTOTIC))), 1 / start], start + _ASYMPTOTIC


def _sum(terms: Sequence[Expr]) -> Expr:
    return reduce(operator.add, terms)


def digamma(x: Expr) -> Expr:
    steps, far = _shifted_up(x)
    inverse = 1 / (far * far)
    series = inverse * _polynomial(inverse, [b / k for k, b in _BERNOULLI.items()])
    value = log(far) - _sum([series, 0.5 / far, *steps])
    reflected = value - math.pi * cos(_turn(x)) / sin(_turn(x))
    return select(x < 0, select(x.equals(rint(x)), math.nan, reflected), value)


def trigamma(x: Expr) -> Expr:
    steps, far = _shifted_up(x)
    inverse = 1 / (far * far)
    value = _sum([_polynomial(inverse, [1, *_BERNOULLI.values()]) / far, 0.5 * inverse, *(own * own for own in steps)])
    pole = math.pi / sin(_turn(x))
    return select(x < 0, pole * pole - value, value)
