"""Rules for operators that only the device meets. An export decomposes these, or has the server derive them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.programs import functions as F

from .._pullback import Pullback
from .._values import Value
from .elementwise import in_common_dtype, scaled
from .random import coins, whole_numbers
from .table import DEVICE_RULES, LAYER_RULES, RULES, overload_of, rule, rules

device_rule = partial(rule, table=DEVICE_RULES)
layer_rule = partial(rule, table=LAYER_RULES)


def shared(name: str) -> Callable[..., Any]:
    return RULES[overload_of(name)]


def as_element(value: Any, like: Value) -> Value:
    """A number, or a tensor of one element, in the dtype of `like`."""
    if isinstance(value, Value):
        return F.cast_wrapping(F.reshape(value, ()), like.dtype)
    return F.full_like(like, value, ())


def filled(x: Value, value: Any) -> Value:
    return F.broadcast_to(as_element(value, x), x.dims)


def _wide(x: Any) -> Any:
    return F.widened(x) if isinstance(x, Value) and x.dtype.is_floating else x


def lerp(start: Value, end: Value, weight: Any) -> Value:
    """From the nearer end, as in PyTorch, so that the weights 0 and 1 are exact."""
    gap = F.subtract(_wide(end), start)
    if not isinstance(weight, Value):
        return F.add(start, F.multiply(gap, weight)) if abs(weight) < 0.5 else F.add(end, F.multiply(gap, weight - 1))
    is_near = F.less(F.abs(weight := _wide(weight)), 0.5)
    return F.add(F.where(is_near, start, end), F.multiply(gap, F.where(is_near, weight, F.subtract(weight, 1))))


def addcmul(x: Value, a: Value, b: Value, factor: Any) -> Value:
    x, a, b = in_common_dtype(x, a, b)
    product: Value = F.multiply(scaled(_wide(a), factor), b)
    return F.add(x, product)


def addcdiv(x: Value, a: Value, b: Value, factor: Any) -> Value:
    return F.add(x, F.divide(scaled(_wide(a), factor), b))


rules(
    {
        "fill.Scalar fill.Tensor": filled,
        "zero": lambda x: filled(x, 0),
        "masked_fill.Scalar": lambda x, mask, value: F.where(mask, as_element(value, x), x),
        "rsub.Scalar rsub.Tensor": lambda a, b, alpha: shared("sub.Tensor")(b, a, alpha),
        "lerp.Scalar lerp.Tensor": lerp,
        "addcmul": addcmul,
        "addcdiv": addcdiv,
        "clamp_min": lambda x, low: shared("clamp")(x, low, None),
        "clamp_max": lambda x, high: shared("clamp")(x, None, high),
        "tril": F.tril,
        "triu": F.triu,
        "sgn": F.sign,
        "nonzero_static": F.nonzero,
        "_index_put_impl": lambda *args: shared("index_put")(*args[:4]),
        "_adaptive_avg_pool2d": shared("adaptive_avg_pool2d"),
        "_adaptive_avg_pool3d": shared("adaptive_avg_pool3d"),
        "random.from": lambda x, low, high, _: whole_numbers(x, low, high),
        "random.to": lambda x, high, _: whole_numbers(x, 0, high),
        "log_sigmoid_forward": lambda x: (shared("log_sigmoid_forward")(x)[0], F.exp(F.negative(F.abs(x)))),
    },
    DEVICE_RULES,
)


@device_rule("native_dropout")
def _dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False or not p:
        return x, F.full_like(x, 1, dtype=DType.BOOL)
    kept = coins(x, x.dims, 1 - p)
    return _masked_and_scaled(x, kept, 0 if p == 1 else 1 / (1 - p)), kept


@device_rule("native_dropout_backward")
def _masked_and_scaled(x: Value, kept: Value, factor: float) -> Value:
    return F.multiply(F.multiply(x, kept), factor)


def _derived(forward: Callable[..., Value]) -> Callable[..., Value]:
    """The rule for a backward operator whose arguments are a gradient, and then those of this forward rule."""

    def backward(gradient: Value, x: Value, *options: Any) -> Value:
        return Pullback(lambda own: [forward(own, *options)], [x], [0], is_checked=True)(gradient)[0]

    return backward


_DERIVED = "gelu silu mish avg_pool2d avg_pool3d reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d"
_DERIVED += " replication_pad2d replication_pad3d"

rules({f"{name}_backward": _derived(shared(name)) for name in _DERIVED.split()}, DEVICE_RULES)
rules(
    {
        "threshold_backward": lambda gradient, x, threshold: F.where(F.less_equal(x, threshold), 0, gradient),
        "hardshrink_backward": lambda gradient, x, bound: F.where(F.less_equal(F.abs(x), bound), 0, gradient),
        "tanh_backward": lambda gradient, y: F.multiply(gradient, F.subtract(1, F.square(_wide(y)))),
        "sigmoid_backward": lambda gradient, y: F.multiply(F.multiply(gradient, F.subtract(1, _wide(y))), y),
        "_adaptive_avg_pool2d_backward": lambda own, x: _derived(shared("adaptive_avg_pool2d"))(own, x, own.dims[-2:]),
        "_adaptive_avg_pool3d_backward": lambda own, x: _derived(shared("adaptive_avg_pool3d"))(own, x, own.dims[-3:]),
    },
    DEVICE_RULES,
)


@device_rule("embedding_dense_backward")
def _embedding_backward(gradient: Value, indices: Value, rows: int, padding_index: int, by_frequency: bool) -> Value:
    def look_up(weight: Value, own: Value) -> list[Value]:
        return [shared("embedding")(weight, own, padding_index, by_frequency, False)]

    return Pullback(look_up, [F.full_like(gradient, 0, (rows, gradient.dims[-1])), indices], [0])(gradient)[0]


@device_rule("convolution_backward")
def _convolution_backward(gradient: Value, x: Value, weight: Value, _: object, *options: Any) -> list[Value]:
    *geometry, is_wanted = options
    wrt = [place for place in (0, 1) if is_wanted[place]]
    results = (
        Pullback(lambda *own: [shared("convolution")(*own, None, *geometry)], [x, weight], wrt)(gradient) if wrt else []
    )
    return results + [F.sum(gradient, [0, *range(2, len(x.dims))]) for _ in range(is_wanted[2])]


def _max_pool_backward(rank: int, gradient: Value, x: Value, *options: Any) -> Value:
    rows, indices, gradient = (F.flatten(own, -rank) for own in (F.full_like(x, 0), options[-1], gradient))
    return F.reshape(F.put_along_axis(rows, indices, gradient, combine="add"), x.dims)


for _rank in (2, 3):
    device_rule(f"max_pool{_rank}d_with_indices_backward adaptive_max_pool{_rank}d_backward")(
        partial(_max_pool_backward, _rank)
    )


LAYER_RULES.update(
    (overload, function)
    for overload, function in RULES.items()
    if overload._opname.lstrip("_").startswith(("upsample_", "adaptive_avg_pool"))
    or overload._opname in ("linear", "layer_norm", "group_norm", "rms_norm", "cross_entropy_loss", "recurrent")
    or overload._opname in ("max_pool1d", "max_pool2d", "max_pool3d")
)


@layer_rule("conv1d conv2d conv3d")
def _convolution(x: Value, weight: Value, bias: Value | None, stride: Any, padding: Any, *rest: Any) -> Value:
    if len(x.dims) != len(weight.dims):
        raise Unimplemented("without a batch axis")
    dilation, groups = rest
    sizes = [own if isinstance(own, Sequence) else [own] for own in (stride, padding, dilation)]
    result: Value = shared("convolution")(x, weight, bias, *sizes, False, [0], groups)
    return result


@layer_rule("batch_norm")
def _batch_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, trains: bool, *rest: Any) -> list[Value]:
    momentum, eps, _ = rest
    if mean is None and not trains:
        raise InvalidArguments("needs running statistics in evaluation mode")
    if mean is None or not trains:
        return [F.batch_norm(x, weight, bias, mean, variance, eps=eps)]
    results = shared("_native_batch_norm_legit_functional")(x, weight, bias, mean, variance, True, momentum, eps)
    return [results[0], *results[3:]]


@layer_rule("scaled_dot_product_attention")
def _attention(query: Value, key: Value, value: Value, mask: Value | None, *options: Any) -> Any:
    return shared("scaled_dot_product_attention")(query, key, value, [mask] if mask else [], *options)
