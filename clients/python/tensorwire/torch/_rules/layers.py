"""Products, normalizations, attention and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from tensorwire_engine.core.dtypes import DType, accumulator
from tensorwire_engine.primitives import LBRGRU, LSTM, Matmul, VanillaRNN
from tensorwire_engine.programs import functions as F

from .. import _tracing  # noqa: F401 (it defines the recurrent operator)
from .._values import Constant, Value
from .elementwise import scaled
from .table import RULES, rule, rules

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
    if weight.dtype.is_floating and len(weight.dims) == 2 and (bias is None or bias.dims == weight.dims[:1]):
        return F.linear(x, weight, bias)
    product = F.matmul(x, F.transpose(weight))
    return product if bias is None else F.add(product, bias)


@rule("addmm")
def _addmm(bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    if alpha == beta == 1 and a.dtype.is_floating:
        return F.apply(Matmul(), src=a, weights=b, bias=F.with_rank(bias, 2))
    return _scaled_sum(bias, a, b, beta, alpha)


@rule("baddbmm")
def _scaled_sum(bias: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    """`beta * bias + alpha * (a @ b)`, rounded only at the end."""
    if a.dtype.is_floating:
        product, bias = F.apply(Matmul(dst={"dtype": accumulator(a.dtype)}), src=a, weights=b), F.widened(bias)
    else:
        product = F.matmul(a, b)
    result: Value = scaled(product, alpha)
    return F.add(result, scaled(bias, beta)) if beta else result


@rule("_softmax_backward_data")
def _softmax_backward(gradient: Value, y: Value, axis: int, _: object) -> Value:
    weighted = F.multiply(F.widened(gradient), y)
    return F.multiply(F.subtract(gradient, F.sum(weighted, axis if y.dims else None, True)), y)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Value, y: Value, axis: int, _: object) -> Value:
    return F.subtract(
        gradient, F.multiply(F.exp(F.widened(y)), F.sum(F.widened(gradient), axis if y.dims else None, True))
    )


@rule("rms_norm")
def _rms_norm(x: Value, dims: Sequence[int], weight: Value | None, eps: float | None) -> Value:
    return F.rms_norm(
        x, weight, axis=-len(dims), eps=float(np.finfo(accumulator(x.dtype).numpy).eps) if eps is None else eps
    )


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Value, weight: Any, bias: Any, mean: Value, variance: Value, training: bool, momentum: float, eps: float
) -> tuple[Value | None, ...]:
    mean, variance = (
        F.convert(own, accumulator(x.dtype)).copy() for own in (mean, variance)
    )  # the op updates them in place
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
    """A constant mask as an array of bools. None if it is not constant, or adds numbers other than 0 and −∞."""
    if not isinstance(mask, Constant):
        return None
    if mask.dtype is DType.BOOL:
        return mask.array
    return mask.array == 0 if ((mask.array == 0) | (mask.array == -math.inf)).all() else None


def _is_causal(allowed: Any, query: Value, key: Value) -> bool:
    lengths = query.dims[-2], key.dims[-2]
    return allowed.shape[-2:] == lengths and bool((allowed == np.tri(*lengths, dtype=bool)).all())


def _recurrent(
    cell: str, steps: Value, states: Sequence[Value], weights: Sequence[Value], allows_tf32: bool
) -> list[Value]:
    directions, _, width = states[-1].dims
    direction = "bidirectional_concat" if directions == 2 else "unidirectional_left2right"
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
    fields: dict[str, Any] = {"direction": direction, "math_mode": "tf32" if allows_tf32 else "strict"}
    descriptors = {
        "lstm": LSTM(**fields),
        "gru": LBRGRU(**fields),
        "rnn_tanh": VanillaRNN(**fields),
        "rnn_relu": VanillaRNN(**fields, activation="relu"),
    }
    first = {name: F.unsqueeze(state, 0) for name, state in zip(("src_iter", "src_iter_c"), states, strict=False)}
    args = {"weights_layer": layer, "weights_iter": recurrence, "bias": bias, "weights_projection": projection}
    results = F.run(descriptors[cell], src_layer=steps, **args, **first)
    return [results["dst_layer"], *(F.squeeze(results[name.replace("src", "dst")], 0) for name in first)]


RULES[torch.ops.tensorwire.recurrent.default] = _recurrent
