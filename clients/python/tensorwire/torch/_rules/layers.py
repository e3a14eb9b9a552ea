"""Products, normalizations, attention, recurrent layers and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.primitives import LBRGRU, LSTM, Matmul, VanillaRNN
from tensorwire_engine.primitives.kinds.recurrent import Direction
from tensorwire_engine.programs import functions as F

from .. import _tracing  # noqa: F401 (it defines the recurrent operator)
from .._values import Constant, Value
from .elementwise import scaled
from .table import RULES, rule, rules

_REDUCTIONS = ("none", "mean", "sum")

rules(
    {
        "mm bmm mv dot matmul": F.matmul,
        "layer_norm": lambda x, dims, weight, bias, eps, _: F.layer_norm(x, weight, bias, axis=-len(dims), eps=eps),
        "group_norm": lambda x, groups, weight, bias, eps, _: F.group_norm(x, groups, weight, bias, eps=eps),
        "_native_batch_norm_legit.no_stats": lambda x, weight, bias, *rest: (
            F.batch_norm(x, weight, bias, eps=rest[-1]),
            None,
            None,
        ),
        "_native_batch_norm_legit_no_training": lambda *args: (F.batch_norm(*args[:5], eps=args[-1]), None, None),
    }
)


@rule("linear")
def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    if len(weight.dims) == 2 and (bias is None or bias.dims == weight.dims[:1]):
        return F.linear(x, weight, bias)
    product = F.matmul(x, F.transpose(weight))
    return product if bias is None else F.add(product, bias)


@rule("addmm")
def _addmm(bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    if alpha == beta == 1 and a.dtype.is_floating:
        return F.apply(Matmul(), src=a, weights=b, bias=F.with_rank(bias, 2))
    product: Value = scaled(F.matmul(a, b), alpha)
    return F.add(product, scaled(bias, beta)) if beta else product


@rule("rms_norm")
def _rms_norm(x: Value, dims: Sequence[int], weight: Value | None, eps: float | None) -> Value:
    return F.rms_norm(x, weight, axis=-len(dims), eps=torch.finfo(torch.float32).eps if eps is None else eps)


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Value, weight: Any, bias: Any, mean: Value, variance: Value, training: bool, momentum: float, eps: float
) -> tuple[Value | None, ...]:
    mean, variance = (F.convert(own, DType.F32).copy() for own in (mean, variance))  # the op updates them in place
    result = F.batch_norm(x, weight, bias, mean, variance, training=training, momentum=momentum, eps=eps)
    return result, None, None, mean, variance


@rule("scaled_dot_product_attention")
def _attention(
    query: Value, key: Value, value: Value, masks: Any, dropout: float, causal: bool, scale: float | None, _: bool
) -> Value:
    """`masks` is a list, as `_patterns` leaves it: one mask, or several that must all allow a key."""
    left = []
    for mask in masks:
        allowed = _allowed(mask)
        if allowed is not None and _is_causal(allowed, query, key):
            causal = True
        elif allowed is None or not allowed.all():
            left.append(mask.compact())
    joined = reduce(F.logical_and, left) if left else None
    return F.attention(query, key, value, joined, causal=causal, scale=scale, dropout=dropout)


def _allowed(mask: Value) -> Any:
    """Where a query may see a key, if that is known here, and is all that the mask says."""
    if not isinstance(mask, Constant):
        return None
    if mask.dtype is DType.BOOL:
        return mask.array
    return mask.array == 0 if ((mask.array == 0) | (mask.array == -math.inf)).all() else None


def _is_causal(allowed: Any, query: Value, key: Value) -> bool:
    lengths = query.dims[-2], key.dims[-2]
    return allowed.shape[-2:] == lengths and bool((allowed == np.tri(*lengths, dtype=bool)).all())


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
    return _reduced(F.square(F.subtract(x, target)), _REDUCTIONS[reduction])


@rule("binary_cross_entropy")
def _binary_cross_entropy(x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    """With PyTorch's gradient, which stays finite where a sigmoid has reached 0 or 1."""
    x = F.convert(x, DType.F32)
    fixed = F.detach(x)
    of_one, of_zero = (F.maximum(own, -100) for own in (F.log(fixed), F.log1p(F.negative(fixed))))
    losses = F.subtract(F.multiply(F.subtract(target, 1), of_zero), F.multiply(target, of_one))
    slope = F.divide(F.subtract(fixed, F.detach(target)), F.maximum(F.multiply(F.subtract(1, fixed), fixed), 1e-12))
    losses = F.add(losses, F.multiply(F.subtract(x, fixed), slope))  # adds 0, whose gradient is the slope
    return _reduced(losses if weight is None else F.multiply(losses, weight), _REDUCTIONS[reduction])


@rule("multilabel_margin_loss_forward")
def _multilabel_margin_loss(x: Value, labels: Value, reduction: int) -> tuple[Value, None]:
    """PyTorch's own decomposition also counts the labels from the first -1 on."""
    classes = x.dims[-1]
    counts = F.equal(F.cumsum(F.convert(F.less(labels, 0), DType.S64), -1), 0)
    is_listed = F.equal(F.unsqueeze(F.where(counts, labels, -1), -1), x.constant(np.arange(classes)))
    chosen = F.take_along_axis(x, F.where(counts, labels, 0), -1)
    shortfalls = F.relu(F.add(F.subtract(F.unsqueeze(x, -2), F.unsqueeze(chosen, -1)), 1))
    is_pair = F.logical_and(F.unsqueeze(counts, -1), F.logical_not(F.any(is_listed, -2, True)))
    return _reduced(F.divide(F.sum(F.where(is_pair, shortfalls, 0), (-2, -1)), classes), _REDUCTIONS[reduction]), None


def _reduced(losses: Value, kind: str) -> Value:
    return losses if kind == "none" else F.mean(losses) if kind == "mean" else F.sum(losses)


def _recurrent(cell: str, steps: Value, states: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
    directions, _, width = states[-1].dims
    direction: Direction = "bidirectional_concat" if directions == 2 else "unidirectional_left2right"
    each = len(weights) // directions
    stacked = [F.unsqueeze(F.stack(weights[place::each]), 0) for place in range(each)]
    projection = F.swapaxes(stacked.pop(), 2, 3) if each % 2 else None
    by_gate = [F.reshape(own, (1, directions, -1, width, *own.dims[3:])) for own in stacked]
    if cell == "gru":  # PyTorch's gates are reset, update and new; ours are update, reset and new
        by_gate = [F.concat([F.flip(F.slice_axis(own, 2, 0, 2), 2), F.slice_axis(own, 2, 2, 3)], 2) for own in by_gate]
    layer, recurrence = (F.transpose(own, (0, 1, 4, 2, 3)) for own in by_gate[:2])
    bias = F.add(*by_gate[2:]) if by_gate[2:] else None
    if bias and cell == "gru":
        bias = F.concat([F.slice_axis(bias, 2, 0, 2), *(F.slice_axis(own, 2, 2, 3) for own in by_gate[2:])], 2)
    descriptors = {
        "lstm": LSTM(direction=direction),
        "gru": LBRGRU(direction=direction),
        "rnn_tanh": VanillaRNN(direction=direction),
        "rnn_relu": VanillaRNN(direction=direction, activation="relu"),
    }
    first = {name: F.unsqueeze(state, 0) for name, state in zip(("src_iter", "src_iter_c"), states, strict=False)}
    args = {"weights_layer": layer, "weights_iter": recurrence, "bias": bias, "weights_projection": projection}
    results = F.run(descriptors[cell], src_layer=steps, **args, **first)
    return [results["dst_layer"], *(F.squeeze(results[name.replace("src", "dst")], 0) for name in first)]


RULES[torch.ops.tensorwire.recurrent.default] = _recurrent
