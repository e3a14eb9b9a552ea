"""The formulas of batch, layer and group normalization, which differ in the sets that they normalize."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..compiler.builder import Plan
from ..compiler.expression import Expr, constant, inverse_root, load, maximum, minimum, moments, parameter, total
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.cached import cached_property
from ..primitives.kinds.normalization import Normalization
from .formulas import clamp


class Statistics(NamedTuple):
    mean: Expr | None
    """None where it is taken as 0."""
    variance: Expr


@dataclass(frozen=True)
class Normalizer:
    """Works in the axes of `src`, which may be a split of the argument's own."""

    op: Normalization
    plan: Plan
    src: View
    axes: Sequence[int]
    """Along which a set runs."""
    channel_axes: Sequence[int]
    """Along which `scale` and `shift` vary."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.src.dims[axis] for axis in self.axes)

    @cached_property
    def x(self) -> Expr:
        return load(self.src)

    @cached_property
    def statistics(self) -> Statistics:
        has_mean = "mean" in self.op._statistics
        if self.op.use_global_stats or not self.plan.forward:
            return Statistics(load(self._per_set("mean")) if has_mean else None, load(self._per_set("variance")))
        if not has_mean:
            return Statistics(None, total(self.x * self.x) / self._count)
        # Distances from a typical value of the set are exact where the mean is far above the deviation.
        pivot = self._typical()
        distance, spread = moments(self.x - pivot)
        return Statistics(pivot + distance, spread / self._count)

    @cached_property
    def centred(self) -> Expr:
        return self.x - self.statistics.mean if self.statistics.mean else self.x

    @cached_property
    def inverse_deviation(self) -> Expr:
        return inverse_root(self.statistics.variance + parameter(self.op.epsilon))

    def normalized(self) -> Expr:
        y = self.centred * self.scaled(self.inverse_deviation)
        return y + load(self.per_channel(self.plan.view("shift"))) if self.op.use_shift else y

    def scaled(self, value: Expr) -> Expr:
        return load(self.per_channel(self.plan.view("scale"))) * value if self.op.use_scale else value

    def saved_statistics(self) -> list[Store]:
        computed = {} if self.op.use_global_stats else self.statistics._asdict()
        return [Store(self._per_set(name), value) for name, value in computed.items() if self.plan.has(name)]

    def sums(self, gradient: Expr) -> tuple[Expr, Expr]:
        """Over each set, of the gradient and of its product with the normalized value."""
        weighted = total(gradient * self.centred)
        # A sum of nothing is 0, even where the inverse is infinite.
        return total(gradient), weighted * self.inverse_deviation if self.src.elements else weighted

    def own_share(self, gradient: Expr, plain_sum: Expr, weighted_sum: Expr) -> Expr:
        """The gradient, less what the statistics take back of it."""
        if self.op.use_global_stats:
            return gradient
        if self.statistics.mean:
            gradient -= plain_sum / self._count
        return gradient - self.centred * (self.inverse_deviation * weighted_sum / self._count)

    def learned(self, *, diff_scale: Expr, diff_shift: Expr) -> list[Store]:
        """The stores of those that this prop writes."""
        values = {"diff_scale": diff_scale, "diff_shift": diff_shift}
        return [Store(self.per_channel(self.plan.view(name)), values[name]) for name in filter(self.plan.has, values)]

    def per_channel(self, view: View) -> View:
        return view.reshaped(tuple(dim if axis in self.channel_axes else 1 for axis, dim in enumerate(self.src.dims)))

    def _per_set(self, argument: str) -> View:
        dims = tuple(1 if axis in self.axes else dim for axis, dim in enumerate(self.src.dims))
        return self.plan.view(argument).reshaped(dims)

    @cached_property
    def _count(self) -> Expr:
        return parameter(max(self.size, 1))

    def _typical(self) -> Expr:
        """The median of three of each set's values: distances from an outlier would lose their lowest bits."""
        if not self.src.elements:
            return constant(0)

        def sample(share: float) -> Expr:
            view, place = self.src, int(share * self.size)
            for axis in reversed(self.axes):
                place, index = divmod(place, self.src.dims[axis])
                view = view.at(axis, index)
            return load(view)

        a, b, c = map(sample, (0.2, 0.5, 0.8))
        return clamp(c, minimum(a, b), maximum(a, b))
