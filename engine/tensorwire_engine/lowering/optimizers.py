"""Each tensor's step is a sweep of the same formula, so that a device can put many in one launch."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, expm1, load, maximum, parameter, sqrt
from ..compiler.sweep import Store
from ..core.memory import MemoryDesc
from ..primitives.contract.fields import to_json
from ..primitives.kinds.adamw import AdamW
from ..primitives.kinds.sgd import SGD


def sgd(op: SGD, plan: Plan) -> None:
    plan.sweep_independent(_sgd_step(op, plan, suffix) for suffix in op._suffixes)


def _sgd_step(op: SGD, plan: Plan, suffix: str) -> list[Store]:
    weights, step = load(plan.view_before(f"weights{suffix}")), plan.load(f"diff_weights{suffix}")
    if op.weight_decay:
        step += parameter(op.weight_decay) * weights
    state = []
    if op.momentum:
        velocity = parameter(op.momentum) * load(plan.view_before(f"momentum_buffer{suffix}")) + step
        state.append(plan.store(f"momentum_buffer{suffix}", velocity))
        step = step + parameter(op.momentum) * velocity if op.nesterov else velocity
    return [plan.store(f"weights{suffix}", weights - plan.load("learning_rate") * step), *state]


class _Average(NamedTuple):
    """An exponential moving average that starts from zero."""

    beta: float

    @classmethod
    def of(cls, field: float) -> _Average:
        """Reads β as the decimal that was written: from its f32, 1 − 0.999 would be off in the fifth digit."""
        return cls(to_json(field))

    def moved(self, old: Expr, new: Expr) -> Expr:
        return parameter(self.beta) * old + parameter(1 - self.beta) * new

    def weight_so_far(self, step: Expr) -> Expr:
        """1 − β^step, without the cancellation."""
        return -expm1(step * parameter(math.log(self.beta) if self.beta else -math.inf))


def adamw(op: AdamW, plan: Plan) -> None:
    first, second = _Average.of(op.beta1), _Average.of(op.beta2)
    step, rate = plan.load("step", Type.WHOLE), plan.load("learning_rate")
    # What is the same for every element is computed once, in the launch that checks the step.
    step_size, unbias = (plan.scratch(MemoryDesc([1], plan.real)) for _ in range(2))
    factors = [
        Store(step_size, rate / first.weight_so_far(step.to(Type.REAL))),
        Store(unbias, 1 / sqrt(second.weight_so_far(step.to(Type.REAL)))),
    ]
    plan.sweep([plan.status(step < 1), *factors], over=[0])

    def stores(suffix: str) -> list[Store]:
        old = {name: load(plan.view_before(name + suffix)) for name in ("weights", *op._state)}
        gradient, decay = plan.load(f"diff_weights{suffix}"), parameter(op.weight_decay) * old["weights"]
        if op.coupled_weight_decay:
            gradient += decay
        mean, square = first.moved(old["exp_avg"], gradient), second.moved(old["exp_avg_sq"], gradient * gradient)
        new = {"exp_avg": mean, "exp_avg_sq": square}
        if op.amsgrad:
            new["max_exp_avg_sq"] = square = maximum(old["max_exp_avg_sq"], square)
        change = load(step_size) * (mean / (sqrt(square) * load(unbias) + parameter(op.epsilon)))
        if op.weight_decay and not op.coupled_weight_decay:
            change += rate * decay  # not as a factor 1 − rate · weight_decay, which f32 would round to 1
        return [plan.store(name + suffix, value) for name, value in {"weights": old["weights"] - change, **new}.items()]

    plan.sweep_independent(map(stores, op._suffixes))
