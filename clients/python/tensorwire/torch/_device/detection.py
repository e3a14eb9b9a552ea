"""torchvision's `nms` and `roi_align`. They are found by name, since torchvision may be imported later or never."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.programs import functions as F

from .._pullback import Pullback
from .._rules import DEVICE_RULES
from .._values import Value

_POOLING = "Tensor regions, float scale, int[] size, int ratio, bool aligned, int[] samples"


def _operator(schema: str, shape: Callable[..., Tensor], rule: Callable[..., Value]) -> Any:
    """Defines a step whose result has a shape that is known without the values."""
    name, _, signature = schema.partition("(")
    torch.library.define(f"tensorwire::{name}", f"({signature} -> Tensor")
    torch.library.impl(f"tensorwire::{name}", "Meta", shape)
    overload = getattr(torch.ops.tensorwire, name).default
    DEVICE_RULES[overload] = rule
    return overload


def _pooled(x: Value, regions: Value, scale: float, size: Any, ratio: int, aligned: bool, samples: Any) -> Value:
    images, boxes = F.cast(F.index(regions, (..., 0)), DType.S64), F.slice_axis(regions, 1, 1, None)
    return F.roi_align(
        x, boxes, images, tuple(size), sampling_ratio=ratio, scale=scale, aligned=aligned, most_samples=tuple(samples)
    )


def _pooled_backward(gradient: Value, x: Value, regions: Value, *options: Any) -> Value:
    return Pullback(lambda *own: [_pooled(*own, *options)], [x, regions], [0])(gradient)[0]


_padded_nms = _operator(
    "padded_nms(Tensor boxes, Tensor scores, float threshold)",
    lambda boxes, scores, _: torch.empty_like(scores, dtype=torch.int64),
    F.nms,
)
_count_samples = _operator(
    "roi_samples(Tensor boxes, float scale, int[] size, bool aligned)",
    lambda boxes, *_: boxes.new_empty(2, dtype=torch.int64),
    lambda boxes, scale, size, aligned: F.roi_samples(boxes, tuple(size), scale=scale, aligned=aligned),
)
_pool = _operator(
    f"roi_align(Tensor x, {_POOLING})",
    lambda x, regions, _, size, *__: x.new_empty(len(regions), x.shape[1], *size),
    _pooled,
)
_pool_backward = _operator(
    f"roi_align_backward(Tensor gradient, Tensor x, {_POOLING})",
    lambda gradient, x, *_: torch.empty_like(x),
    _pooled_backward,
)


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    if not len(scores):
        return scores.new_empty(0, dtype=torch.int64)
    kept = _padded_nms(boxes, scores, threshold)
    return kept[: int((kept >= 0).sum())]


def _options(regions: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool) -> tuple[Any, ...]:
    size = [height, width]
    samples = [ratio] * 2 if ratio > 0 else _count_samples(regions[:, 1:], scale, size, aligned).tolist()
    return regions, scale, size, ratio, aligned, samples


def _roi_align(x: Tensor, regions: Tensor, *options: Any) -> Any:
    return _pool(x, *_options(regions, *options))


def _roi_align_backward(gradient: Tensor, regions: Tensor, scale: float, height: int, width: int, *rest: Any) -> Any:
    zeros = gradient.new_zeros(rest[:4])
    return (
        _pool_backward(gradient, zeros, *_options(regions, scale, height, width, *rest[4:])) if len(regions) else zeros
    )


BY_NAME: dict[str, Callable[..., Any]] = {
    "torchvision::nms": _nms,
    "torchvision::roi_align": _roi_align,
    "torchvision::_roi_align_backward": _roi_align_backward,
}
