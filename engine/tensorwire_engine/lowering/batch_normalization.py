from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, load, maximum, parameter, select
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.memory import unblocked
from ..primitives import BatchNormalization
from .attributes import results
from .normalizer import Normalizer


def batch_normalization(op: BatchNormalization, plan: Plan) -> None:
    src = plan.view("src")
    norm = Normalizer(op, plan, src, axes=[0, *range(2, len(src.dims))], channel_axes=[1])
    plan.sweep(_forward(op, plan, norm) if plan.forward else _backward(op, plan, norm), over=norm.axes)


def _forward(op: BatchNormalization, plan: Plan, norm: Normalizer) -> list[Store]:
    y, stores = norm.normalized(), norm.saved_statistics()
    if op.momentum is not None:
        stores += _running_statistics(plan, norm, op.momentum)
    if op.fuse_norm_add_relu:
        y += plan.load("src_1")
    if plan.has("workspace"):
        stores.append(Store(_passed(plan), ~(y <= 0)))
    if op.fuse_norm_relu or op.fuse_norm_add_relu:
        y = maximum(y, 0)
    return [*results(op, plan, y), *stores]


def _running_statistics(plan: Plan, norm: Normalizer, momentum: float) -> list[Store]:
    def moved(argument: str, towards: Expr, correction: float = 1) -> Store:
        value = load(norm.per_channel(plan.view_before(argument)))
        if norm.size:
            value = parameter(1 - momentum) * value + parameter(momentum * correction) * towards
        return Store(norm.per_channel(plan.view(argument)), value)

    mean, variance = norm.statistics
    assert mean
    return [moved("running_mean", mean), moved("running_variance", variance, norm.size / (norm.size - 1))]


def _backward(op: BatchNormalization, plan: Plan, norm: Normalizer) -> list[Store]:
    """The scale is the same all over a set, so the sums that `diff_src` needs are the other two gradients."""
    gradient = plan.load("diff_dst")
    if plan.has("workspace"):
        gradient = select(load(_passed(plan), Type.TRUTH), gradient, 0)
    diff_shift, diff_scale = norm.sums(gradient)
    own_share = norm.own_share(gradient, diff_shift, diff_scale)
    stores = [plan.store("diff_src", own_share * norm.scaled(norm.inverse_deviation))]
    if op.fuse_norm_add_relu:
        stores.append(plan.store("diff_src_1", gradient))
    return stores + norm.learned(diff_scale=diff_scale, diff_shift=diff_shift)


def _passed(plan: Plan) -> View:
    """The workspace: a byte for each element, in the order of `src`, that says whether the ReLU let it through."""
    return plan.view("workspace", unblocked(plan.desc("src"), DType.U8))
