"""Losses."""

from __future__ import annotations

import math

import numpy as np

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.programs import functions as F

from .._values import Value
from .elementwise import scaled, steep_zero
from .table import rule

_REDUCTIONS = ("none", "mean", "sum")


@rule("cross_entropy_loss")
def _cross_entropy(
    logits: Value, labels: Value, weight: Value | None, reduction: int, ignore_index: int, smoothing: float
) -> Value:
    kind, axis = _REDUCTIONS[reduction], min(1, len(logits.dims) - 1)
    if weight is None:
        return F.cross_entropy(logits, labels, reduction=kind, ignore_index=ignore_index, label_smoothing=smoothing)
    classes = logits.dims[axis]
    by_class = F.reshape(weight, (classes,) + (1,) * (len(logits.dims) - axis - 1))
    surprises = F.multiply(F.log_softmax(logits, axis), F.negative(by_class))
    if labels.dtype.is_floating:
        losses = F.sum(F.multiply(surprises, F.add(F.multiply(labels, 1 - smoothing), smoothing / classes)), axis)
        return _reduced(losses, kind)
    counts = F.not_equal(labels, ignore_index)
    weights = F.where(counts, F.gather(weight, F.where(counts, labels, 0), wrap_negative=False), 0)
    losses = F.multiply(F.cross_entropy(logits, labels, reduction="none", ignore_index=ignore_index), weights)
    if smoothing:
        losses = F.add(scaled(losses, 1 - smoothing), scaled(F.where(counts, F.mean(surprises, axis), 0), smoothing))
    return F.divide(F.sum(losses), F.sum(weights)) if kind == "mean" else _reduced(losses, kind)


@rule("mse_loss")
def _mse_loss(x: Value, target: Value, reduction: int) -> Value:
    return _reduced(F.square(F.subtract(F.widened(x), target)), _REDUCTIONS[reduction])


@rule("binary_cross_entropy")
def _binary_cross_entropy(x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    """Has PyTorch's gradients. Where a sigmoid has reached 0 or 1, that of `x` is finite and the target's is not."""
    for name, own in (("input", x), ("target", target)):
        is_probability = F.logical_and(F.greater_equal(own, 0), F.less_equal(own, 1))
        F.require(is_probability, f"binary_cross_entropy needs every element of its {name} between 0 and 1")
    x, target = F.widened(x), F.widened(target)
    fixed = F.detach(x)
    of_one, of_zero = (F.maximum(own, -100) for own in (F.log(fixed), F.log1p(F.negative(fixed))))
    losses = F.subtract(F.multiply(F.subtract(target, 1), of_zero), F.multiply(target, of_one))
    slope = F.divide(F.subtract(fixed, F.detach(target)), F.maximum(F.multiply(F.subtract(1, fixed), fixed), 1e-12))
    losses = F.add(losses, F.multiply(F.subtract(x, fixed), slope))  # adds 0, whose gradient is the slope
    side = F.subtract(F.convert(F.equal(fixed, 0), x.dtype), F.equal(fixed, 1))
    losses = F.add(losses, F.multiply(steep_zero(target, side), side))
    return _reduced(losses if weight is None else F.multiply(losses, weight), _REDUCTIONS[reduction])


@rule("multilabel_margin_loss_forward")
def _multilabel_margin_loss(x: Value, labels: Value, reduction: int) -> tuple[Value, None]:
    """PyTorch's own decomposition also counts the labels from the first -1 on."""
    x, labels = F.with_rank(x, 1), F.with_rank(labels, 1)
    classes = x.dims[-1]
    counts = F.equal(F.cumsum(F.convert(F.less(labels, 0), DType.S64), -1), 0)
    is_listed = F.equal(F.unsqueeze(F.where(counts, labels, -1), -1), x.constant(np.arange(classes)))
    chosen = F.take_along_axis(x, F.where(counts, labels, 0), -1)
    shortfalls = _positive_part(F.add(F.subtract(F.unsqueeze(x, -2), F.unsqueeze(chosen, -1)), 1))
    is_pair = F.logical_and(F.unsqueeze(counts, -1), F.logical_not(F.any(is_listed, -2, True)))
    return _reduced(F.divide(F.sum(F.where(is_pair, shortfalls, 0), (-2, -1)), classes), _REDUCTIONS[reduction]), None


@rule("multi_margin_loss")
def _multi_margin_loss(x: Value, labels: Value, p: int, margin: float, weight: Value | None, reduction: int) -> Value:
    """PyTorch's own decomposition has a gradient where the margin is just met, and its kernel has none."""
    rows, classes = F.with_rank(F.widened(x), 2), F.reshape(labels, (math.prod(labels.dims), 1))
    chosen = F.take_along_axis(rows, classes, 1, wrap_negative=False)
    shortfalls = _positive_part(F.add(F.subtract(rows, chosen), margin))
    is_label = F.equal(classes, x.constant(np.arange(rows.dims[1])))
    losses = F.mean(F.where(is_label, 0, shortfalls if p == 1 else F.square(shortfalls)), 1)
    losses = F.multiply(losses, F.gather(F.flatten(weight), F.flatten(labels))) if weight else losses
    return _reduced(F.reshape(losses, labels.dims), _REDUCTIONS[reduction])


def _positive_part(x: Value) -> Value:
    """Unlike `relu`, and like the kernels of PyTorch's margin losses, it takes NaN as 0."""
    return F.where(F.greater(x, 0), x, 0)


def _reduced(losses: Value, kind: str) -> Value:
    return losses if kind == "none" else F.mean(losses) if kind == "mean" else F.sum(losses)
