"""Products, normalizations, attention, dropout and losses. Weights have PyTorch's shapes."""

from __future__ import annotations

import math
from typing import Any

from ...core.dtypes import INT8S, DType, accumulator
from ...core.errors import InvalidArguments
from ...primitives import (
    LRN,
    MSE,
    Attention,
    BatchNormalization,
    CrossEntropy,
    Eltwise,
    GroupNormalization,
    InnerProduct,
    LayerNormalization,
    Matmul,
)
from . import reductions
from .elementwise import add, as_floating, multiply
from .operand import Scalar, X, apply, axis_of, promoted, rank_of
from .shapes import broadcast_dims, broadcast_to, convert, flatten, reshape, unsqueeze, widened, with_rank, wrapped

_MOST_TERMS_IN_S32 = 2**31 // 255**2


def matmul(a: X, b: X) -> X:
    """With NumPy's rules for vectors and batches. Whole numbers are summed exactly; 8-bit ones give s32."""
    left, right = a.desc.dims, b.desc.dims
    if not left or not right or left[-1] != right[-2:][0]:
        raise InvalidArguments(f"matmul cannot multiply dims {list(left)} by {list(right)}")
    dims = broadcast_dims(left[:-2], right[:-2]) + left[-2:-1] + (right[-1:] if len(right) > 1 else ())
    if len(right) <= 2:  # one tall product is quicker than a batch of them
        a, b = _rows(a), b if len(right) == 2 else unsqueeze(b, 1)
    a, b = with_rank(a, rank_of(b)), with_rank(b, rank_of(a))
    dtype = promoted(a.desc.dtype, b.desc.dtype)
    if dtype.is_floating:
        a, b = (x if x.desc.dtype.is_floating else convert(x, dtype) for x in (a, b))
        product = apply(Matmul(dst=None if dtype.itemsize == 1 else {"dtype": dtype}), src=a, weights=b)
    else:
        are_bytes = a.desc.dtype in INT8S and b.desc.dtype in INT8S
        sums = DType.S32 if are_bytes and left[-1] <= _MOST_TERMS_IN_S32 else DType.S64
        a, b = (convert(x, DType.U8) if x.desc.dtype is DType.BOOL else x for x in (a, b))
        product = wrapped(apply(Matmul(dst={"dtype": sums}), src=a, weights=b), DType.S32 if are_bytes else dtype)
    return reshape(product, dims)


def linear(x: X, weight: X, bias: X | None = None) -> X:
    """`x @ weight.T + bias`, for a `weight` of `[outputs, inputs]`."""
    product = apply(InnerProduct(), src=_rows(as_floating(x)), weights=weight, bias=bias)
    return reshape(product, x.desc.dims[:-1] + weight.desc.dims[:1])


def batch_norm(
    x: X,
    weight: X | None = None,
    bias: X | None = None,
    running_mean: X | None = None,
    running_var: X | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> X:
    """Normalizes by the running statistics, or by the batch's own in `training` or where none are given.

    Training updates the running statistics in place.
    """
    if (running_mean is None) != (running_var is None):
        raise InvalidArguments("batch_norm needs both running statistics, or neither")
    fields, args = _affine(x, weight, bias, eps)
    if running_mean is not None and training:
        fields |= {"prop": "forward_training", "momentum": momentum}
        args |= {"running_mean": running_mean, "running_variance": running_var}
    elif running_mean is not None:
        fields |= {"use_global_stats": True}
        args |= {"mean": _as_statistic(running_mean, x), "variance": _as_statistic(running_var, x)}
    return apply(BatchNormalization(**fields), src=x, **args)


def layer_norm(x: X, weight: X | None = None, bias: X | None = None, *, axis: int = -1, eps: float = 1e-5) -> X:
    """Normalizes over all axes from `axis` on."""
    return _layer_norm(x, weight, bias, axis, eps, rms=False)


def rms_norm(x: X, weight: X | None = None, *, axis: int = -1, eps: float = 1e-5) -> X:
    """Normalizes over all axes from `axis` on."""
    return _layer_norm(x, weight, None, axis, eps, rms=True)


def _layer_norm(x: X, weight: X | None, bias: X | None, axis: int, eps: float, rms: bool) -> X:
    dims = x.desc.dims[axis_of(x, axis) :]
    weight, bias = (None if own is None else flatten(broadcast_to(own, dims)) for own in (weight, bias))
    fields, args = _affine(x, weight, bias, eps)
    rows = _rows(flatten(x, axis))
    return reshape(apply(LayerNormalization(rms_norm=rms, **fields), src=rows, **args), x.desc.dims)


def group_norm(x: X, groups: int, weight: X | None = None, bias: X | None = None, *, eps: float = 1e-5) -> X:
    """As many `groups` as channels make it instance normalization."""
    fields, args = _affine(x, weight, bias, eps)
    return apply(GroupNormalization(groups=groups, **fields), src=x, **args)


def local_response_norm(x: X, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> X:
    return apply(LRN(local_size=size, alpha=alpha, beta=beta, k=k), src=x)


def attention(
    query: X,
    key: X,
    value: X,
    mask: X | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: X | float = 0.0,
) -> X:
    """PyTorch's `scaled_dot_product_attention` of `[..., heads, length, width]`. Heads of the query may share a key."""
    rank = max(map(rank_of, (query, key, value)))
    if min(map(rank_of, (query, key, value))) < 2:
        raise InvalidArguments("attention needs a query, a key and a value of rank 2 or more")
    batch = broadcast_dims((1,), *(x.desc.dims[:-3] for x in (query, key, value)))

    def of_rank_4(x: X) -> X:
        x = with_rank(x, len(batch) + 3)
        return flatten(broadcast_to(x, batch + x.desc.dims[-3:]), 0, -4)

    args: dict[str, Any] = {"query": of_rank_4(query), "key": of_rank_4(key), "value": of_rank_4(value)}
    if mask is not None:
        args["mask"] = with_rank(mask, 4) if len(batch) == 1 else of_rank_4(mask)
    if drops := _drops(dropout):
        args |= _dropout_arguments(query, dropout)
    result: X = apply(Attention(scale=scale, causal=causal, use_dropout=drops), **args)
    return reshape(result, (batch + result.desc.dims[1:])[-rank:])


def dropout(x: X, p: X | float = 0.5, *, training: bool = True) -> X:
    """Zeroes each element with probability `p`, and scales the others by 1 / (1 − p). Each run draws anew."""
    if not _drops(p) or not training:
        return x
    result: X = apply(Eltwise(algorithm="linear", dropout=True), src=as_floating(x), **_dropout_arguments(x, p))
    return result


def cross_entropy(
    logits: X,
    labels: X,
    *,
    axis: int | None = None,
    reduction: Any = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> X:
    """`labels` are class indices or, if floating, probabilities. The classes lie along axis 1 unless given."""
    descriptor = CrossEntropy(
        axis=axis, reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    if not labels.desc.dtype.is_floating:
        return apply(descriptor, src=logits, labels=labels)
    if labels.desc.dims != logits.desc.dims:
        rule = f"floating labels are probabilities, and need the dims of the logits, {list(logits.desc.dims)}"
        raise InvalidArguments(f"{rule}; got {list(labels.desc.dims)}. Class indices are whole numbers")
    axis = axis_of(logits, descriptor._class_axis(rank_of(logits)))
    negated = add(multiply(labels, label_smoothing - 1.0), -label_smoothing / max(logits.desc.dims[axis], 1))
    losses = reductions.sum(multiply(reductions.log_softmax(widened(logits), axis), negated), axis)
    return losses if reduction == "none" else reductions.mean(losses) if reduction == "mean" else reductions.sum(losses)


def mse_loss(x: X, target: X, *, reduction: Any = "mean") -> X:
    """`target` has the dims of `x`. `reduction` is `mean`, `sum` or `none`."""
    return apply(MSE(reduction=reduction), src=as_floating(x), target=as_floating(target))


def _rows(x: X) -> X:
    return reshape(x, [math.prod(x.desc.dims[:-1]), x.desc.dims[axis_of(x, -1)]])


def _as_statistic(value: X | None, x: X) -> X | None:
    """A norm takes its statistics, scale and shift in f32, or in f64 beside an f64 input."""
    return None if value is None else convert(value, accumulator(x.desc.dtype))


def _affine(x: X, weight: X | None, bias: X | None, eps: float) -> tuple[dict[str, Any], dict[str, X | None]]:
    fields = {"epsilon": eps, "use_scale": weight is not None, "use_shift": bias is not None}
    return fields, {"scale": _as_statistic(weight, x), "shift": _as_statistic(bias, x)}


def _drops(probability: X | float) -> bool:
    if isinstance(probability, Scalar) and not 0 <= probability <= 1:
        raise InvalidArguments(f"dropout needs a probability from 0 to 1, got {probability}")
    return not isinstance(probability, Scalar) or probability > 0


def _dropout_arguments(x: X, probability: X | float) -> dict[str, Any]:
    given = float(probability) if isinstance(probability, Scalar) else reshape(convert(probability, DType.F32), 1)
    return dict(x._dropout_arguments(given))
