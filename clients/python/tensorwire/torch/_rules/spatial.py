"""Convolution, pooling and interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tensorwire_engine.core.dtypes import accumulator
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.programs import functions as F

from .._dtypes import TORCH_DTYPES
from .._values import Value
from .table import rule


def _each(sizes: Sequence[int]) -> Any:
    """One size stands for every axis, and none for the default."""
    return sizes[0] if len(sizes) == 1 else list(sizes) or None


@rule("convolution")
def _convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    options = {"stride": _each(stride), "padding": _each(padding), "dilation": _each(dilation), "groups": groups}
    if transposed:
        return F.conv_transpose(x, weight, bias, output_padding=_each(output_padding), **options)
    return F.conv(x, weight, bias, **options)


def _max_pool(x: Value, *geometry: Any) -> Value:
    return _pooled(F.max_pool, x, *geometry) if x.dtype.is_floating else _max_pool_with_indices(x, *geometry)[0]


def _max_pool_with_indices(x: Value, *geometry: Any) -> list[Value]:
    """The op would round large integers to f32, so those are picked by their indices."""
    indices = _pooled(F.max_pool_indices, x, *geometry)
    return [_pooled(F.max_pool, x, *geometry) if x.dtype.is_floating else _picked(x, indices), indices]


def _pooled(
    pool: Callable[..., Value], x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Value:
    return pool(x, _each(kernel), _each(stride), _each(padding), dilation=_each(dilation), ceil_mode=ceil)


def _picked(x: Value, indices: Value) -> Value:
    return F.reshape(F.take_along_axis(F.flatten(x, 2), F.flatten(indices, 2)), indices.dims)


def _avg_pool(x: Value, kernel: Any, stride: Any, padding: Any, ceil: bool, counts: bool, divisor: Any = None) -> Value:
    if divisor is None:
        return F.avg_pool(x, _each(kernel), _each(stride), _each(padding), ceil_mode=ceil, count_include_pad=counts)
    if not divisor:
        raise InvalidArguments("needs a divisor other than 0")
    rank, means = len(x.dims) - 2, _avg_pool(F.widened(x), kernel, stride, padding, ceil, False)
    geometry = (
        own if len(own) == rank else own * rank for own in (list(kernel), list(stride or kernel), list(padding))
    )
    for axis, (taps, step, before) in enumerate(zip(*geometry, strict=True), start=2):
        starts = np.arange(means.dims[axis]) * step - before
        sizes = np.minimum(starts + taps, x.dims[axis]) - np.maximum(starts, 0)
        means = F.multiply(means, x.constant(np.reshape(sizes, [-1] + [1] * (rank + 1 - axis))))
    return F.divide(means, divisor)


def _adaptive_max_pool(x: Value, sizes: Sequence[int]) -> list[Value]:
    indices, pairs = F.adaptive_max_pool_indices(x, sizes), list(zip(x.dims[2:], sizes, strict=True))
    if all(new and not old % new for old, new in pairs):
        return [F.max_pool(x, [old // new for old, new in pairs]), indices]
    return [_picked(x, indices), indices]


def _batched(pool: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """PyTorch also pools one sample that has no batch axis."""

    def batched(x: Value, *options: Any) -> Any:
        pooled = pool(F.with_rank(x, rank + 2), *options)
        if isinstance(pooled, list):
            return [F.reshape(own, own.dims[-len(x.dims) :]) for own in pooled]
        return F.reshape(pooled, pooled.dims[-len(x.dims) :])

    return batched


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(_batched(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices")(_batched(_max_pool_with_indices, _rank))
    rule(f"avg_pool{_rank}d")(_batched(_avg_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d")(_batched(F.adaptive_avg_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(_batched(_adaptive_max_pool, _rank))


def _interpolation(name: str, mode: str) -> None:
    operator = getattr(torch.ops.aten, name).vec

    @rule(f"{name}.vec")
    def interpolate(x: Value, sizes: Sequence[int] | None, *options: Any) -> Value:
        *flags, factors = options
        olds = x.dims[2:]
        news = list(sizes or (math.floor(old * factor) for old, factor in zip(olds, factors, strict=True)))
        is_exact = not factors or all(old * factor == new for old, factor, new in zip(olds, factors, news, strict=True))
        is_multiple = not any(new % old for old, new in zip(olds, news, strict=True))
        if (
            is_exact
            and x.dtype.is_floating
            and (is_multiple if mode == "nearest" else mode == "linear" and not any(flags))
        ):
            return F.resize(x, news, mode)

        for place, (old, new) in enumerate(zip(olds, news, strict=True)):
            axis, resample = place + 2, partial(_on_one_axis, operator, len(olds), place, new, flags, factors)
            sources, weights = _taps(resample, old, new, TORCH_DTYPES[accumulator(x.dtype)])
            if mode == "nearest":
                x = F.gather(x, x.constant(sources[:, 0]), axis)
            else:
                weights = weights.view(*weights.shape, *[1] * (len(x.dims) - axis - 1))
                x = F.sum(F.multiply(F.gather(x, x.constant(sources), axis), x.constant(weights)), axis + 1)
        return x


def _on_one_axis(
    operator: Any, rank: int, place: int, new: int, flags: Any, factors: Any, rows: torch.Tensor
) -> torch.Tensor:
    """Has PyTorch interpolate each row as spatial axis `place`. The other axes have size 2 and keep it."""
    count, old = rows.shape
    images = rows.view(1, count, old, *[1] * (rank - 1)).expand(1, count, old, *[2] * (rank - 1)).movedim(2, place + 2)
    sizes = None if factors else [new if axis == place else 2 for axis in range(rank)]
    scales = factors and [factor if axis == place else 1.0 for axis, factor in enumerate(factors)]
    results: torch.Tensor = operator(images.contiguous(), sizes, *flags, scales)
    return results.movedim(place + 2, 2).reshape(count, new, -1)[..., 0]


def _taps(
    resample: Callable[[torch.Tensor], torch.Tensor], old: int, new: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each output element, the indices and weights of the inputs that it reads, as `[new, taps]`.

    Every mode is linear, so PyTorch's result for a comb of ones is a weight, if the teeth are so far apart that an
    output reads at most one. A comb of NaN shows which it reads, even with a weight of 0.
    """
    period = min(8 * math.ceil(old / new) + 5, old)
    combs = torch.arange(old) % period == torch.arange(period)[:, None]
    starts = (torch.arange(new) * old // new - period // 2).clamp(0, old - period)
    nearby = starts[:, None] + torch.arange(period)
    weights, marks = (
        resample(combs.to(dtype).masked_fill(combs, own)).T.gather(1, nearby % period) for own in (1, math.nan)
    )
    counts = marks.isnan().sum(1, keepdim=True)
    order = marks.isnan().argsort(dim=1, descending=True, stable=True)[:, : int(counts.max())]
    # An output with fewer taps repeats its largest and shares out its weight, since a weight of 0 would turn ∞ to NaN.
    largest = weights.argmax(1, keepdim=True)
    order = order.where(torch.arange(order.shape[1]) < counts, largest)
    shares = (order == largest).sum(1, keepdim=True).where(order == largest, 1)
    return nearby.gather(1, order), weights.gather(1, order) / shares


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _interpolation(f"upsample_nearest{_rank}d", "nearest")
    _interpolation(f"_upsample_nearest_exact{_rank}d", "nearest")
    _interpolation(f"upsample_{_linear}{_rank}d", "linear")
for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _interpolation(_name, "filter")
