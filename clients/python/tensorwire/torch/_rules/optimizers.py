"""Rules for one element of the lists that the `_foreach` and `_fused` operators take.

A rule gives the operator's result, or the new value of each tensor that it writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tensorwire_engine.programs import functions as F

from .._values import Value
from .eager import addcdiv, addcmul, filled, lerp, shared
from .elementwise import scaled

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
    weight, given, mean, square, largest, step, rate, beta1, beta2, decay, eps, _, maximizes, scale, overflowed = args
    gradient = unscaled = F.widened(given) if scale is None else F.divide(F.widened(given), F.reshape(scale, ()))
    gradient, new = F.negative(gradient) if maximizes else gradient, F.widened(weight)
    rate, step = F.reshape(rate, ()) if isinstance(rate, Value) else rate, F.convert(F.reshape(step, ()), new.dtype)
    if decay and is_decoupled:
        new = F.subtract(new, scaled(new, scaled(rate, decay)))
    elif decay:
        gradient = F.add(gradient, scaled(new, decay))
    states = [lerp(mean, gradient, 1 - beta1), addcmul(scaled(F.widened(square), beta2), gradient, gradient, 1 - beta2)]
    states += [F.maximum(states[1], largest)] if largest else []
    first, second = (
        F.negative(F.expm1(F.multiply(step, math.log(beta) if beta else -math.inf))) for beta in (beta1, beta2)
    )
    spread = F.add(F.divide(F.sqrt(states[-1]), F.sqrt(second)), eps)
    new = F.subtract(new, F.divide(F.multiply(states[0], F.divide(rate, first)), spread))
    return _unless(overflowed, [weight, given, mean, square, largest], [new, unscaled, *states])


def _sgd(weight: Value, given: Value, velocity: Value | None, *options: Any) -> list[Value]:
    decay, momentum, rate, dampening, is_nesterov, maximizes, is_first, scale, overflowed = options
    gradient = unscaled = F.widened(given) if scale is None else F.divide(F.widened(given), F.reshape(scale, ()))
    gradient = F.negative(gradient) if maximizes else gradient
    gradient = F.add(gradient, scaled(F.widened(weight), decay)) if decay else gradient
    states = []
    if velocity:
        states = [
            gradient if is_first else F.add(scaled(F.widened(velocity), momentum), scaled(gradient, 1 - dampening))
        ]
        gradient = F.add(gradient, scaled(states[0], momentum)) if is_nesterov else states[0]
    new = F.subtract(weight, scaled(gradient, F.reshape(rate, ()) if isinstance(rate, Value) else rate))
    return _unless(overflowed, [weight, given, velocity], [new, unscaled, *states])


def _unless(overflowed: Value | None, olds: list[Any], news: list[Value]) -> list[Value]:
    """A `GradScaler` skips the step whose gradients have overflowed."""
    if overflowed is None:
        return news
    return [F.where(F.reshape(overflowed, ()), old, new) for old, new in zip(olds, news, strict=False)]


ELEMENT_RULES |= {"_fused_adam": partial(_adam, False), "_fused_adamw": partial(_adam, True), "_fused_sgd": _sgd}
