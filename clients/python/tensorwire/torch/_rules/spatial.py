"""Convolution, pooling and interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorwire_engine.core.errors import Unimplemented
from tensorwire_engine.programs import functions as F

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


def _max_pool(x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Value:
    return F.max_pool(x, _each(kernel), _each(stride), _each(padding), dilation=_each(dilation), ceil_mode=ceil_mode)


def _avg_pool(x: Value, kernel: Any, stride: Any, padding: Any, ceil: bool, counts: bool, divisor: Any = None) -> Value:
    if divisor is not None:
        raise Unimplemented("with divisor_override")
    return F.avg_pool(x, _each(kernel), _each(stride), _each(padding), ceil_mode=ceil, count_include_pad=counts)


def _adaptive_max_pool(x: Value, sizes: Sequence[int]) -> Value:
    pairs = list(zip(x.dims[2:], sizes, strict=True))
    if not any(old % new for old, new in pairs):
        return F.max_pool(x, [old // new for old, new in pairs])
    for axis, (old, new) in reversed(list(enumerate(pairs, start=2))):
        runs = [F.slice_axis(x, axis, place * old // new, math.ceil((place + 1) * old / new)) for place in range(new)]
        x = F.concat([F.take_along_axis(run, F.argmax(run, axis, keepdims=True), axis) for run in runs], axis)
    return x


def _batched(pool: Callable[..., Value], rank: int, with_indices: bool = False) -> Callable[..., Any]:
    """PyTorch also pools one sample that has no batch axis."""

    def batched(x: Value, *options: Any) -> Any:
        pooled = pool(F.with_rank(x, rank + 2), *options)
        pooled = F.reshape(pooled, pooled.dims[-len(x.dims) :])
        return (pooled, None) if with_indices else pooled

    return batched


for _rank in (1, 2, 3):
    rule(f"max_pool{_rank}d")(_batched(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(_batched(_avg_pool, _rank))
    rule(f"adaptive_avg_pool{_rank}d")(_batched(F.adaptive_avg_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(_batched(_adaptive_max_pool, _rank, with_indices=True))


def _interpolation(name: str, mode: str) -> None:
    operator = getattr(torch.ops.aten, name).vec

    @rule(f"{name}.vec")
    def interpolate(x: Value, sizes: Sequence[int] | None, *options: Any) -> Value:
        *flags, factors = options
        olds = x.dims[2:]
        news = list(sizes or (math.floor(old * factor) for old, factor in zip(olds, factors, strict=True)))
        is_exact = not factors or all(old * factor == new for old, factor, new in zip(olds, factors, news, strict=True))
        is_multiple = not any(new % old for old, new in zip(olds, news, strict=True))
        if is_exact and (is_multiple if mode == "nearest" else mode == "linear" and not any(flags)):
            return F.resize(x, news, mode)

        # Every mode is linear and works axis by axis, so what it makes of the unit vectors is its matrix.
        for place, (old, new) in enumerate(zip(olds, news, strict=True)):
            dims = [old if axis == place else 2 for axis in range(len(olds))]
            units = torch.eye(old).view(1, old, *(old if axis == place else 1 for axis in range(len(olds))))
            wanted = [new if axis == place else 2 for axis in range(len(olds))]
            scales = factors and [factor if axis == place else 1.0 for axis, factor in enumerate(factors)]
            images = operator(units.expand(1, old, *dims).contiguous(), None if factors else wanted, *flags, scales)
            matrix = images.movedim(place + 2, 2).reshape(old, new, -1)[..., 0]
            if mode == "nearest":
                x = F.gather(x, x.constant(matrix.argmax(0)), place + 2)
            else:
                x = F.swapaxes(F.matmul(F.swapaxes(x, place + 2, -1), x.constant(matrix)), place + 2, -1)
        return x


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    _interpolation(f"upsample_nearest{_rank}d", "nearest")
    _interpolation(f"_upsample_nearest_exact{_rank}d", "nearest")
    _interpolation(f"upsample_{_linear}{_rank}d", "linear")
for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _interpolation(_name, "filter")
