"""Functions along axes. Where `axis` may be None, that stands for all of them."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc
from ...primitives import Argmax, Cumsum, Reduction, Softmax, TopK
from ...primitives.kinds.reduction import ReductionAlgorithm
from . import elementwise as each
from .operand import Axes, X, apply, axes_of, axis_of, floating, full_like, rank_of, run
from .shapes import concat, convert, detach, flatten, reshape, slice_axis, squeeze, widened, with_rank

_OF_AN_EMPTY_AXIS = {"sum": 0, "mul": 1, "mean": math.nan, "any": 0, "all": 1, "norm_lp_sum": 0}


def reduction(
    algorithm: ReductionAlgorithm, x: X, axis: Axes | None, keepdims: bool, dtype: DType, p: float = 2.0
) -> X:
    axes, dims = axes_of(x, axis), x.desc.dims
    kept = [1 if place in axes else size for place, size in enumerate(dims)]
    result = kept if keepdims else [size for place, size in enumerate(dims) if place not in axes]
    if 0 in (dims[place] for place in axes):
        if algorithm not in _OF_AN_EMPTY_AXIS:
            raise InvalidArguments(f"{algorithm} needs at least one element on axes {axes}, got {list(dims)}")
        return full_like(x, _OF_AN_EMPTY_AXIS[algorithm], result, dtype)
    descriptor = Reduction(algorithm=algorithm, p=p, dst=MemoryDesc(kept or [1], dtype))
    return reshape(apply(descriptor, src=with_rank(x, 1)), result)


def sum(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    """Whole numbers and `bool` give s64."""
    return reduction("sum", x, axis, keepdims, x.desc.dtype if x.desc.dtype.is_floating else DType.S64)


def prod(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    return reduction("mul", x, axis, keepdims, x.desc.dtype if x.desc.dtype.is_floating else DType.S64)


def mean(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    """Whole numbers and `bool` give f32."""
    return reduction("mean", x, axis, keepdims, floating(x.desc.dtype))


def max(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    return reduction("max", x, axis, keepdims, x.desc.dtype)


def min(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    return reduction("min", x, axis, keepdims, x.desc.dtype)


def any(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    return reduction("any", x, axis, keepdims, DType.BOOL)


def all(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    return reduction("all", x, axis, keepdims, DType.BOOL)


def norm(x: X, axis: Axes | None = None, keepdims: bool = False, *, p: float = 2.0) -> X:
    """The vector norm, for a `p` from 1 to infinity."""
    x = each.as_floating(x)
    if p == math.inf:
        return max(each.abs(x), axis, keepdims)
    return reduction("norm_lp_sum", x, axis, keepdims, x.desc.dtype, p)


def var(x: X, axis: Axes | None = None, keepdims: bool = False, *, correction: float = 0) -> X:
    """Divides by the count less `correction`, which is 0 as in NumPy; PyTorch's is 1."""
    wide, count = widened(x), math.prod(x.desc.dims[place] for place in axes_of(x, axis))
    squares = sum(each.square(each.subtract(wide, mean(wide, axis, keepdims=True))), axis, keepdims)
    return convert(each.divide(squares, count - correction if count > correction else 0), floating(x.desc.dtype))


def logsumexp(x: X, axis: Axes | None = None, keepdims: bool = False) -> X:
    wide = widened(x)
    if 0 in x.desc.dims:
        return each.log(sum(each.as_floating(x), axis, keepdims))
    top = detach(max(wide, axis, keepdims=True))
    top = each.where(each.equal(each.abs(top), math.inf), 0, top)
    total = each.add(each.log(sum(each.exp(each.subtract(wide, top)), axis, keepdims=True)), top)
    return convert(total if keepdims else squeeze(total, axes_of(x, axis)), floating(x.desc.dtype))


def argmax(x: X, axis: int | None = None, keepdims: bool = False) -> X:
    """The first index of the largest element. Without an `axis`, its index in the flattened tensor."""
    return _extreme(x, axis, keepdims, largest=True)


def argmin(x: X, axis: int | None = None, keepdims: bool = False) -> X:
    return _extreme(x, axis, keepdims, largest=False)


def _extreme(x: X, axis: int | None, keepdims: bool, largest: bool) -> X:
    if axis is None or not rank_of(x):
        return reshape(apply(Argmax(largest=largest), src=flatten(x)), [1] * rank_of(x) * keepdims)
    return apply(Argmax(axis=axis, largest=largest, keep_axis=keepdims), src=x)


def top_k(x: X, k: int, axis: int = -1, *, largest: bool = True) -> tuple[X, X]:
    """The values, in order, and their indices."""
    results = run(TopK(k=k, axis=axis, largest=largest), src=x)
    return results["dst"], results["indices"]


def cumsum(x: X, axis: int = -1, *, reverse: bool = False, exclusive: bool = False) -> X:
    return _along(Cumsum(axis=axis, reverse=reverse, exclusive=exclusive), x)


def cumprod(x: X, axis: int = -1) -> X:
    """Whole numbers and `bool` give s64. Nothing divides, so the gradient is also right where an element is 0."""
    wide = with_rank(widened(x) if x.desc.dtype.is_floating else convert(x, DType.S64), 1)
    (products,) = running(lambda earlier, later: [each.multiply(*earlier, *later)], [wide], axis)
    return reshape(convert(products, x.desc.dtype) if x.desc.dtype.is_floating else products, x.desc.dims)


def running(combine: Callable[[list[X], list[X]], list[X]], xs: list[X], axis: int) -> list[X]:
    """A scan of several tensors at once by any associative `combine(earlier, later)`, in log₂(length) rounds."""
    length, gap = xs[0].desc.dims[axis_of(xs[0], axis)], 1
    while gap < length:
        combined = combine(*([slice_axis(x, axis, *ends) for x in xs] for ends in ((0, -gap), (gap, None))))
        xs = [concat([slice_axis(x, axis, 0, gap), own], axis) for x, own in zip(xs, combined, strict=True)]
        gap *= 2
    return xs


def softmax(x: X, axis: int = -1) -> X:
    return _along(Softmax(axis=axis), each.as_floating(x))


def log_softmax(x: X, axis: int = -1) -> X:
    return _along(Softmax(algorithm="log", axis=axis), each.as_floating(x))


def _along(descriptor: Cumsum | Softmax, x: X) -> X:
    return reshape(apply(descriptor, src=with_rank(x, 1)), x.desc.dims)
