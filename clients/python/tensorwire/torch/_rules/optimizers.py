"""Rules for one element of the lists that the `_foreach` and `_fused` operators take.

A rule gives the operator's result, or the new value of each tensor that it writes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorwire_engine.programs import functions as F

from .._values import Value
from .eager import addcdiv, addcmul, filled, lerp, shared

ELEMENT_RULES: dict[str, Callable[..., Any]] = {
    "_foreach_add": lambda a, b, alpha=1: shared("add.Tensor")(a, b, alpha),
    "_foreach_sub": lambda a, b, alpha=1: shared("sub.Tensor")(a, b, alpha),
    "_foreach_mul": F.multiply,
    "_foreach_div": F.divide,
    "_foreach_maximum": shared("maximum"),
    "_foreach_minimum": shared("minimum"),
    "_foreach_clamp_min": shared("maximum"),
    "_foreach_clamp_max": shared("minimum"),
    "_foreach_addcmul": addcmul,
    "_foreach_addcdiv": addcdiv,
    "_foreach_lerp": lerp,
    "_foreach_pow": lambda x, y: F.power(x, y) if isinstance(y, Value) else shared("pow.Tensor_Scalar")(x, y),
    "_foreach_norm": lambda x, p, dtype=None: shared("linalg_vector_norm")(x, p, None, False, dtype),
    "_foreach_zero": lambda x: filled(x, 0),
    **{f"_foreach_{name}": shared(name) for name in ("abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "exp")},
}


def _adam(is_decoupled: bool, *args: Any) -> list[Value]:
    """It gets 1 − β in the place of each β, since f32 would lose that difference's digits."""
    weight, given, mean, square, largest, *numbers, _, maximizes, scale, overflowed = args
    new = F.widened(weight)
    step, rate, share, square_share, decay, eps = (_scalar(own, new) for own in numbers)
    gradient = unscaled = F.widened(given) if scale is None else F.divide(F.widened(given), _scalar(scale, new))
    gradient = F.negative(gradient) if maximizes else gradient
    if is_decoupled:
        new = F.multiply(new, F.subtract(1, F.multiply(rate, decay)))
    else:
        gradient = F.add(gradient, F.multiply(new, decay))
    kept = F.multiply(F.widened(square), F.subtract(1, square_share))
    states = [lerp(mean, gradient, share), addcmul(kept, gradient, gradient, square_share)]
    states += [F.maximum(states[1], largest)] if largest else []
    first, second = (F.negative(F.expm1(F.multiply(step, F.log1p(F.negative(own))))) for own in (share, square_share))
    spread = F.add(F.divide(F.sqrt(states[-1]), F.sqrt(second)), eps)
    new = F.subtract(new, F.divide(F.multiply(states[0], F.divide(rate, first)), spread))
    return _unless(overflowed, scale, [weight, given, mean, square, largest], [new, unscaled, *states])


def _sgd(weight: Value, given: Value, velocity: Value | None, *options: Any) -> list[Value]:
    *numbers, is_nesterov, maximizes, is_first, scale, overflowed = options
    wide = F.widened(weight)
    decay, momentum, rate, dampening = (_scalar(own, wide) for own in numbers)
    gradient = unscaled = F.widened(given) if scale is None else F.divide(F.widened(given), _scalar(scale, wide))
    gradient, states = F.add(F.negative(gradient) if maximizes else gradient, F.multiply(wide, decay)), []
    if velocity:
        damped = F.multiply(gradient, F.subtract(1, dampening))
        states = [gradient if is_first else F.add(F.multiply(F.widened(velocity), momentum), damped)]
        gradient = F.add(gradient, F.multiply(states[0], momentum)) if is_nesterov else states[0]
    new = F.subtract(wide, F.multiply(gradient, rate))
    return _unless(overflowed, scale, [weight, given, velocity], [new, unscaled, *states])


def _scalar(number: Any, like: Value) -> Value:
    return F.convert(F.reshape(number, ()), like.dtype) if isinstance(number, Value) else F.full_like(like, number, ())


def _unless(overflowed: Value | None, scale: Value | None, olds: list[Any], news: list[Value]) -> list[Value]:
    """A `GradScaler` skips the step whose gradients have overflowed. Without its scale, they are not written."""
    if overflowed is not None:
        news = [F.where(F.reshape(overflowed, ()), old, new) for old, new in zip(olds, news, strict=False)]
    return [news[0], *news[2:]] if scale is None else news


ELEMENT_RULES |= {"_fused_adam": partial(_adam, False), "_fused_adamw": partial(_adam, True), "_fused_sgd": _sgd}
