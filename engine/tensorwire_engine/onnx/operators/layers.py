"""Products and normalizations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from typing import Literal

from ...core.errors import InvalidArguments, LimitExceeded, Unimplemented, brief
from ...programs import functions as F
from ..values import Value
from .elementwise import rounded_once
from .registry import operator
from .shapes import counting

_Labelled = tuple[Value, list[str]]
_LARGEST_DETERMINANT = 64  # each row takes a dozen ops


@operator("MatMul")
def _matmul(a: Value, b: Value) -> Value:
    return F.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 0,
) -> Value:
    y = F.matmul(F.swapaxes(a, -1, -2) if transA and len(a.dims) > 1 else a, F.transpose(b) if transB else b)
    y = y if alpha == 1 else F.multiply(y, alpha)
    if c is not None and beta != 0:
        y = F.add(y, c if beta == 1 else F.multiply(c, beta))
    return y if y.dtype is a.dtype else F.cast(y, a.dtype)


@operator("Einsum")
def _einsum(*xs: Value, equation: str) -> Value:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, len(x.dims)) for term, x in zip(left.split(","), xs, strict=True)]
    counts = Counter(label for term in terms for label in term)
    spanned = sum(label.startswith(".") for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    wanted = _labels(right, len(right.replace("...", "")) + spanned * ("..." in right))
    if not set(wanted) <= counts.keys():
        raise InvalidArguments(f"the result of {brief(equation)} has an index that no operand has")
    result, *rest = (_diagonals(x, term) for x, term in zip(xs, terms, strict=True))
    for place, operand in enumerate(rest):
        result = _contracted(result, operand, {*wanted, *(label for _, later in rest[place + 1 :] for label in later)})
    x, labels = _summed(result, wanted)
    return F.wrapped(F.transpose(x, [labels.index(label) for label in wanted]), xs[0].dtype)


def _labels(term: str, rank: int) -> list[str]:
    """An ellipsis becomes labels that count from its end, as broadcasting aligns them."""
    before, ellipsis, after = term.partition("...")
    spanned = rank - len(before) - len(after)
    if spanned < 0 or (spanned and not ellipsis):
        raise InvalidArguments(f"{brief(term)} does not fit a tensor of rank {rank}")
    return [*before, *(f".{place}" for place in range(spanned, 0, -1)), *after]


def _diagonals(x: Value, labels: list[str]) -> _Labelled:
    for label, count in Counter(labels).items():
        if count > 1:
            order = sorted(range(len(labels)), key=lambda axis: labels[axis] != label)
            x = F.index(F.transpose(x, order), (counting(x.dims[order[0]]),) * count)
            labels = [labels[axis] for axis in order[count - 1 :]]
    return x, labels


def _summed(operand: _Labelled, kept: Collection[str]) -> _Labelled:
    x, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return F.sum(x, axes) if axes else x, [label for label in labels if label in kept]


def _contracted(first: _Labelled, second: _Labelled, kept: set[str]) -> _Labelled:
    """Contracts two operands in one batched matrix product."""
    (a, left), (b, right) = _summed(first, {*kept, *second[1]}), _summed(second, {*kept, *first[1]})
    sizes = dict(zip(left, a.dims, strict=True))
    sizes |= {label: size for label, size in zip(right, b.dims, strict=True) if sizes.get(label, 1) == 1}
    batch, inner = ([label for label in left if label in right and (label in kept) == stays] for stays in (True, False))
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]

    def grouped(x: Value, labels: list[str], *groups: list[str]) -> Value:
        whole = F.broadcast_to(x, [sizes[label] for label in labels])
        moved = F.transpose(whole, [labels.index(label) for group in groups for label in group])
        return F.reshape(moved, [math.prod(sizes[label] for label in group) for group in groups])

    product = F.matmul(grouped(a, left, batch, rows, inner), grouped(b, right, batch, inner, columns))
    return F.reshape(product, [sizes[label] for label in batch + rows + columns]), batch + rows + columns


@operator("Det")
@rounded_once
def _det(x: Value) -> Value:
    """Gaussian elimination with partial pivoting. Each step leaves a matrix that is one row and column smaller."""
    if (size := x.dims[-1]) > _LARGEST_DETERMINANT:
        raise LimitExceeded(f"it takes at most {_LARGEST_DETERMINANT} rows, got {size}", limit=_LARGEST_DETERMINANT)
    result = F.full_like(x, 1, [*x.dims[:-2], 1, 1])
    for left in range(size, 0, -1):
        chosen = F.argmax(F.abs(F.slice_axis(x, -1, 0, 1)), -2, keepdims=True)
        is_chosen = F.equal(F.unsqueeze(counting(left), 1), chosen)
        row = F.sum(F.where(is_chosen, x, 0), -2, keepdims=True)
        pivot, others = F.slice_axis(row, -1, 0, 1), F.where(is_chosen, F.slice_axis(x, -2, 0, 1), x)
        result = F.multiply(result, F.where(F.equal(chosen, 0), pivot, F.negative(pivot)))
        factors = F.divide(F.slice_axis(others, -1, 0, 1), F.where(F.equal(pivot, 0), 1, pivot))
        x = F.index(F.subtract(others, F.multiply(factors, row)), (..., slice(1, None), slice(1, None)))
    return F.reshape(result, result.dims[:-2])


@operator("BatchNormalization", results=3)
def _batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    outputs: int,
    is_test: int = 1,
    training_mode: int = 0,
) -> list[Value]:
    if not training_mode:
        if outputs > 1:
            raise Unimplemented("before opset 14, it is supported only for inference")
        return [F.batch_norm(x, scale, bias, mean, variance, eps=epsilon)]
    wide, axes = F.widened(x), [0, *range(2, len(x.dims))]
    running = (
        F.convert(F.add(F.multiply(old, momentum), F.multiply(new, 1 - momentum)), old.dtype)
        for old, new in ((mean, F.mean(wide, axes)), (variance, F.var(wide, axes)))
    )
    return [F.batch_norm(x, scale, bias, eps=epsilon), *running]


@operator("InstanceNormalization")
def _instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return F.group_norm(x, x.dims[1], scale, bias, eps=epsilon)


@operator("GroupNormalization")
def _group_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int) -> Value:
    # Opset 18 has a scale and a bias for each group.
    scale, bias = (F.flatten(F.tile(F.unsqueeze(own, 1), [x.dims[1] // own.dims[0]])) for own in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("LayerNormalization", results=3)
def _layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, outputs: int
) -> list[Value]:
    if all(is_per_feature(own, x, axis) for own in (scale, bias) if own):
        y = F.layer_norm(x, features(scale, x, axis), bias and features(bias, x, axis), axis=axis, eps=epsilon)
    else:
        y = F.add(F.multiply(F.layer_norm(x, axis=axis, eps=epsilon), scale), bias or 0)
    if outputs == 1:
        return [y]
    wide, axes = F.widened(x), range(F.axis_of(x, axis), len(x.dims))
    return [y, F.mean(wide, axes, keepdims=True), F.rsqrt(F.add(F.var(wide, axes, keepdims=True), epsilon))]


@operator("RMSNormalization")
def rms_normalization(x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    if is_per_feature(scale, x, axis):
        return F.convert(F.rms_norm(x, features(scale, x, axis), axis=axis, eps=epsilon), scale.dtype)
    return F.convert(F.multiply(F.rms_norm(x, axis=axis, eps=epsilon), scale), scale.dtype)


def is_per_feature(weight: Value, x: Value, axis: int) -> bool:
    """Whether it varies only along the axes of `x` from `axis` on."""
    return math.prod(weight.dims[: -len(x.dims[axis:])]) == 1


def features(weight: Value, x: Value, axis: int) -> Value:
    return F.reshape(weight, weight.dims[-len(x.dims[axis:]) :])


@operator("MeanVarianceNormalization")
@rounded_once
def _mean_variance_normalization(x: Value, *, axes: list[int], epsilon: float = 1e-9) -> Value:
    deviation = F.sqrt(F.var(x, axes or None, keepdims=True))
    return F.divide(F.subtract(x, F.mean(x, axes or None, keepdims=True)), F.add(deviation, epsilon))


@operator("LRN")
def _lrn(x: Value, *, alpha: float, beta: float, bias: float, size: Literal[1, 3, 5, 7, 9, 11, 13, 15]) -> Value:
    return F.local_response_norm(x, size, alpha, beta, bias)
