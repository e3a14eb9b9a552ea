"""Layer and group normalization: the two whose scale varies inside a set."""

from __future__ import annotations

from functools import partial

from ..compiler.builder import Plan
from ..compiler.expression import Expr, load, total
from ..compiler.view import View
from ..primitives.kinds.normalization import GroupNormalization, LayerNormalization
from .attributes import rearranged, results
from .normalizer import Normalizer


def layer_normalization(op: LayerNormalization, plan: Plan) -> None:
    src = plan.view("src")
    last = [len(src.dims) - 1]
    norm = Normalizer(op, plan, src, axes=last, channel_axes=last)
    if plan.forward:
        plan.sweep([*results(op, plan, norm.normalized()), *norm.saved_statistics()], over=norm.axes)
    else:
        gradient = plan.load("diff_dst")
        plan.sweep([plan.store("diff_src", _diff_src(norm, gradient))], over=norm.axes)
        _sweep_learned(norm, gradient)


def group_normalization(op: GroupNormalization, plan: Plan) -> None:
    dims = plan.desc("src").dims

    def grouped(view: View) -> View:
        return view.split(1, op.groups, dims[1] // op.groups)

    src = grouped(plan.unblocked(plan.view("src")))
    norm = Normalizer(op, plan, src, axes=range(2, len(src.dims)), channel_axes=[1, 2])
    if plan.forward:
        with rearranged(plan, partial(results, op, plan)) as finish:
            plan.sweep([*finish(norm.normalized(), grouped), *norm.saved_statistics()], over=norm.axes)
    else:
        gradient = load(grouped(plan.unblocked(plan.view("diff_dst"))))
        with rearranged(plan, lambda value: [plan.store("diff_src", value)]) as finish:
            plan.sweep(finish(_diff_src(norm, gradient), grouped), over=norm.axes)
        _sweep_learned(norm, gradient)


def _diff_src(norm: Normalizer, gradient: Expr) -> Expr:
    scaled = norm.scaled(gradient)
    return norm.own_share(scaled, *norm.sums(scaled)) * norm.inverse_deviation


def _sweep_learned(norm: Normalizer, gradient: Expr) -> None:
    weighted = gradient * (norm.centred * norm.inverse_deviation)
    if stores := norm.learned(diff_scale=total(weighted), diff_shift=total(gradient)):
        norm.plan.sweep(stores, over=[axis for axis in range(len(norm.src.dims)) if axis not in norm.channel_axes])
