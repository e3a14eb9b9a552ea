"""Convolution and deconvolution as implicit matrix products: one factor is a window, read in place.

Each is the other's data gradient, so three sweeps serve all six directions. Channels are split into `[G, C/G]`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ..compiler.builder import Plan
from ..compiler.device import Declined
from ..compiler.expression import Expr, Type, constant, dot, gather, load, select, term, total
from ..compiler.sweep import Store, Sweep
from ..compiler.view import View
from ..primitives import Convolution, Deconvolution
from ..primitives.contract.windows import Window
from .attributes import Finish, product_type, quantization, rearranged, results
from .batches import Piece, pieces, summed
from .windows import Phase, covering, in_phase, phases, tap_place, whole, windows_of

_MOST_PHASES = 64
_MOST_SUMMED_WHOLE = 2**26  # elements, for a bias gradient, whose partial sums are small


class _Job(NamedTuple):
    """Computes `[N, G, O, sizes...]` from `image`, `[N, G, I, ...]`, and `weights`, `[G, O, I, K...]`."""

    plan: Plan
    image: View
    weights: View
    geometry: list[Window]
    sizes: Sequence[int]
    finish: Finish
    image_zero_point: View | None
    weights_zero_point: View | None
    type: Type
    """Of the value that `finish` takes."""

    def split(self, view: View) -> View:
        return view.split(1, *self.weights.dims[:2])

    def axes(self) -> tuple[range, int, list[int], range]:
        """The sweep's spatial axes, that of the input channel, those of the taps, and all that are reduced.

        The sum follows the image's memory order, so that its windows are read in runs.
        """
        count = len(self.geometry)
        reduced, strides = range(3 + count, 4 + 2 * count), self.image.strides[2:]
        channel, *taps = (
            reduced[sorted(range(count + 1), key=lambda a: -strides[a]).index(a)] for a in range(count + 1)
        )
        return range(3, 3 + count), channel, taps, reduced

    def sum(self, left: Expr, right: Expr) -> Expr:
        """Where each group has one output channel, nothing is reused that a matrix product could exploit."""
        return (dot(left, right) if self.weights.dims[1] > 1 else total(term(left, right))).to(self.type)


def by_phases(op: Convolution | Deconvolution, plan: Plan) -> None:
    _convolve(op, plan, _spread_by_phases)


def for_any_stride(op: Convolution | Deconvolution, plan: Plan) -> None:
    _convolve(op, plan, _spread_by_search)


def bias_gradient(plan: Plan) -> None:
    if plan.has("diff_bias"):
        gradient = plan.view("diff_dst")
        rank, is_huge = len(gradient.dims), gradient.elements > _MOST_SUMMED_WHOLE
        for piece, stores in summed(plan, "diff_bias", _pieces([gradient], has_partial_sums=is_huge)):
            channels_first = piece.of(gradient).permuted([1, 0, *range(2, rank)])
            plan.sweep(stores(total(load(channels_first))), over=range(1, rank))


def _convolve(op: Convolution | Deconvolution, plan: Plan, spread: Callable[[_Job], None]) -> None:
    if op.prop == "backward_weights":
        with plan.scope():
            _weights_gradient(op, plan)
        bias_gradient(plan)
        return
    source, target = ("src", "dst") if plan.forward else ("diff_dst", "diff_src")
    dims = plan.desc(target).dims
    weights = _grouped(plan.unblocked(plan.view("weights")), len(dims))
    if not plan.forward:
        weights = _transposed(weights)
    groups, outputs, inputs, *kernel = weights.dims
    of_image, of_weights = (quantization(op, plan, "zero_points", name) for name in ("src", "weights"))
    zero_points = (
        of_image.data.split(1, groups, inputs) if of_image else None,
        _grouped(of_weights.data, len(dims)) if of_weights else None,
    )
    compute = _correlate if plan.forward == isinstance(op, Convolution) else spread
    type = product_type(op, plan)

    def ending(value: Expr) -> Sweep:
        return Sweep.of(
            results(op, plan, _scaled_and_biased(op, plan, value)) if plan.forward else [plan.store(target, value)]
        )

    def stores(piece: Piece, value: Expr) -> list[Store]:
        return list(ending(value).with_views(piece.of).stores)

    for piece in _pieces([plan.view(source), *ending(constant(0)).views], outputs == 1 and inputs > 1):
        with plan.scope(), rearranged(plan, partial(stores, piece), type) as finish:
            image = plan.unblocked(piece.of(plan.view(source))).split(1, groups, inputs)
            compute(_Job(plan, image, weights, op._windows(tuple(kernel)), dims[2:], finish, *zero_points, type))


def _pieces(views: list[View], has_partial_sums: bool) -> list[Piece]:
    """The batch runs whole, unless its partial sums or its copies out of blocked layouts would grow with it."""
    return pieces(views, may_cut=has_partial_sums or any(view.is_blocked for view in views))


def _scaled_and_biased(op: Convolution | Deconvolution, plan: Plan, value: Expr) -> Expr:
    for name in ("src", "weights"):
        if name in op.scales:
            value *= load(plan.view(f"scales_{name}").expanded(0))
    return value + load(plan.view("bias").expanded(0)) if plan.has("bias") else value


def _correlate(job: _Job) -> None:
    """Each result is a window of the image times the weights."""
    spatial, channel, taps, reduced = job.axes()
    type = Type.REAL if job.image.dtype.is_floating else Type.WHOLE
    places = list(map(tap_place, job.geometry, job.sizes, spatial, taps))
    pixel = windows_of(job.image, [0, 1, channel, *places], type)
    if job.image_zero_point:
        pixel -= load(job.image_zero_point.placed([0, 1, channel]), type)
        for place, size in zip(places, job.image.dims[3:], strict=True):
            pixel = select((place >= 0) & (place < whole(size)), pixel, 0)
    weight = load(job.weights.placed([1, 2, channel, *taps]), type)
    if job.weights_zero_point:
        weight -= load(job.weights_zero_point.placed([1, 2, channel, *taps]), type)
    job.plan.sweep(job.finish(job.sum(pixel, weight), job.split), over=reduced)


def _spread_by_phases(job: _Job) -> None:
    """Each element of the image adds to a window of the result. A launch for each phase skips the gaps."""
    count = math.prod(min(window.stride, size) for window, size in zip(job.geometry, job.sizes, strict=True))
    if count > _MOST_PHASES:
        raise Declined(f"these strides make {count} phases, and each would be a launch")
    spatial, channel, taps, reduced = job.axes()

    def share(phase: tuple[Phase, ...], view: View) -> View:
        return in_phase(phase, spatial, job.split(view))

    for phase in itertools.product(*map(phases, job.geometry, job.sizes)):
        value, weights = constant(0), job.weights
        if all(own.taps for own in phase):
            for axis, own in zip(spatial, phase, strict=True):
                weights = weights.sliced(axis, own.taps.start, len(own.taps), own.taps.step)
            pixel = windows_of(job.image, [0, 1, channel, *map(Phase.window, phase, spatial, taps)])
            value = job.sum(pixel, load(weights.placed([1, 2, channel, *taps])))
        job.plan.sweep(job.finish(value, partial(share, phase)), over=reduced)


def _spread_by_search(job: _Job) -> None:
    """The same in one launch: each result works out which windows cover it."""
    spatial, channel, turns, reduced = job.axes()
    indices, taps = zip(*map(covering, job.geometry, job.sizes, job.image.dims[3:], spatial, turns), strict=True)
    used = [select(index >= 0, tap, -1) for index, tap in zip(indices, taps, strict=True)]  # else 0 · ∞ would be NaN
    value = job.sum(gather(job.image, [0, 1, channel, *indices]), gather(job.weights, [1, 2, channel, *used]))
    job.plan.sweep(job.finish(value, job.split), over=reduced)


def _weights_gradient(op: Convolution | Deconvolution, plan: Plan) -> None:
    """A sweep over `[G, O, I, K..., N, windows...]`: the windows of one tensor times the elements of the other."""
    rank, is_transposed = len(plan.desc("src").dims), isinstance(op, Deconvolution)

    def arranged(view: View) -> View:
        return _transposed(_grouped(view, rank)) if is_transposed else _grouped(view, rank)

    groups, outputs, inputs, *kernel = arranged(plan.view("diff_weights")).dims
    factors = [plan.view(name) for name in (("src", "diff_dst") if is_transposed else ("diff_dst", "src"))]
    batch, *spatial = reduced = range(rank + 1, 2 * rank)
    places = list(map(tap_place, op._windows(tuple(kernel)), factors[0].dims[2:], spatial, range(3, batch)))
    for piece, stores in summed(plan, "diff_weights", _pieces(factors, outputs == 1)):
        small, large = (plan.unblocked(piece.of(view)) for view in factors)
        element = load(small.split(1, groups, outputs).placed([batch, 0, 1, *spatial]))
        pixel = windows_of(large.split(1, groups, inputs), [batch, 0, 2, *places])
        with rearranged(plan, stores) as finish:
            value = dot(element, pixel) if outputs > 1 else total(term(element, pixel))
            plan.sweep(finish(value, arranged), over=reduced)


def _grouped(weights: View, rank: int) -> View:
    return weights.expanded(0) if len(weights.dims) == rank else weights


def _transposed(weights: View) -> View:
    return weights.permuted([0, 2, 1, *range(3, len(weights.dims))])
