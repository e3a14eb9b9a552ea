"""Operators written in terms of other operators: PyTorch's own decompositions, and the device's.

Where a result's shape depends on values, the decomposition reads one count from the server, as CUDA does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from .._rules import DECOMPOSITIONS as OF_EXPORTS
from .detection import BY_NAME

aten = torch.ops.aten
Function = Callable[..., Any]


def _nonzero(x: Tensor) -> Tensor:
    count = int((x != 0).sum())
    return torch.nonzero_static(x, size=count) if count and x.ndim else x.new_empty((count, x.ndim), dtype=torch.int64)


def _without_masks(indices: Sequence[Tensor | None], shape: Sequence[int]) -> list[Tensor | None] | None:
    """Each mask as the indices of its elements. None if there is no mask, or one does not fit."""
    spelled: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            spelled.append(index)
        elif index.shape == shape[len(spelled) : len(spelled) + index.ndim]:
            spelled += index.nonzero().unbind(1)
        else:
            return None
    return None if list(map(id, spelled)) == list(map(id, indices)) else spelled


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    spelled = _without_masks(indices, x.shape)
    return NotImplemented if spelled is None else aten.index.Tensor(x, spelled)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: Any) -> Any:
    spelled = _without_masks(indices, x.shape)
    return NotImplemented if spelled is None else aten.index_put.default(x, spelled, values.to(x.dtype), accumulate)


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype is not torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    return x.flatten().index_select(0, mask.flatten().nonzero()[:, 0])


def _runs(values: Tensor, shape: Sequence[int], inverse: bool, counts: bool, order: Tensor | None) -> Any:
    """The runs of equal rows in `values`, which are the input's rows in this order."""
    if not len(values) or not values.numel():
        return NotImplemented
    differs = (values[1:] != values[:-1]).reshape(len(values) - 1, values[0].numel()).any(1)
    is_first = torch.cat([differs.new_ones(1), differs])
    starts, runs = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    runs = runs if order is None else torch.empty_like(runs).scatter(0, order, runs)
    lengths = torch.cat([starts[1:], starts.new_full([1], len(values))]) - starts
    return (
        values[starts],
        runs.reshape(shape) if inverse else runs.new_empty(0),
        lengths if counts else runs.new_empty(0),
    )


def _unique(x: Tensor, _: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    values, order = x.flatten().sort(stable=True)
    return _runs(values, x.shape, inverse, counts, order)


def _unique_without_counts(x: Tensor, _: bool = True, inverse: bool = False) -> Any:
    results = _unique(x, True, inverse)
    return results if results is NotImplemented else results[:2]


def _unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, axis: int | None = None) -> Any:
    return _runs(x.flatten(), x.shape, inverse, counts, None) if axis is None else NotImplemented


def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if repeats.ndim != 1 or repeats.dtype not in (torch.int32, torch.int64) or not len(repeats):
        return NotImplemented
    ends = repeats.cumsum(0)
    torch._assert_async((repeats >= 0).all(), "repeats can not be negative")
    if output_size is not None:
        torch._assert_async(ends[-1] == output_size, "output_size is not the sum of the repeats")
    places = torch.arange(max(int(ends[-1]), 0) if output_size is None else output_size, device=repeats.device)
    return torch.searchsorted(ends, places, right=True).to(repeats.dtype)


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    is_whole = not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool)
    if not (is_whole and x.ndim == 1 and len(x) and minlength >= 0 and (weights is None or weights.shape == x.shape)):
        return NotImplemented
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(int(x.max()) + 1, minlength)).index_add(0, x.long(), weights)


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: None = None) -> Any:
    if weights.ndim not in (1, 2) or not weights.is_floating_point() or not weights.numel() or count < 1:
        return NotImplemented
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    is_valid = ((weights >= 0) & (weights < torch.inf)).all() & (weights.sum(-1) > 0).all()
    torch._assert_async(is_valid, "multinomial needs finite weights that are not negative, and not all 0")
    if count > 1 and replacement:
        ends = weights.cumsum(-1)
        draws = torch.rand(*weights.shape[:-1], count, device=weights.device) * ends[..., -1:]
        return torch.searchsorted(ends, draws).clamp(max=weights.shape[-1] - 1)
    if count > weights.shape[-1]:
        return NotImplemented
    scores = weights / torch.empty_like(weights).exponential_()  # the first of several exponential clocks to ring
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


def _normal(mean: Tensor | float, deviation: Tensor, *, generator: None = None) -> Any:
    torch._assert_async((deviation >= 0).all(), "normal expects all elements of std >= 0.0")
    return decomposition_table[aten.normal.Tensor_Tensor](mean, deviation)


def _unscale(gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    if gradients:
        are_finite = torch.stack([(own.abs() < torch.inf).all() for own in gradients]).all()
        found.masked_fill_(~are_finite, 1)
        torch._foreach_mul_(list(gradients), factor.reshape(()))


def _update_scale(scale: Tensor, streak: Tensor, found: Tensor, growth: float, backoff: float, interval: int) -> Tensor:
    has_overflowed, grown = found.reshape(()) != 0, scale * growth
    grows = streak + 1 == interval
    scale.copy_(torch.where(has_overflowed, scale * backoff, torch.where(grows & (grown < torch.inf), grown, scale)))
    streak.copy_(torch.where(has_overflowed | grows, 0, streak + 1))
    return scale


def _addbmm(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _addr(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Any:
    dtype = torch.promote_types(torch.result_type(a, b), x.dtype)
    return decomposition_table[aten.addr.default](x.to(dtype), a.to(dtype), b.to(dtype), **factors)


def _as_element(value: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch reads a fill value as a number, and refuses one that the dtype cannot hold."""
    if dtype is torch.float16 or (dtype is not torch.bool and torch.promote_types(value.dtype, dtype) != dtype):
        if dtype.is_floating_point:
            wide = value if value.is_floating_point() else value.float()
            fits = (wide.abs() <= torch.finfo(dtype).max) | ~wide.isfinite()
        elif value.is_floating_point():
            fits = (value >= torch.iinfo(dtype).min) & (value < torch.iinfo(dtype).max + 1.0)
        else:  # a negative integer wraps around to an unsigned one
            top = torch.iinfo(dtype).max
            fits = (value.long() >= (torch.iinfo(dtype).min or -top)) & (value.long() <= top)
        torch._assert_async(fits, f"value cannot be converted to type {dtype} without overflow")
    return value.to(dtype)


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, _as_element(value, x.dtype), x)


def _index_fill(x: Tensor, axis: int, index: Tensor, value: Tensor) -> Any:
    return decomposition_table[aten.index_fill.int_Tensor](x, axis, index, _as_element(value, x.dtype))


def _of_floats_only(decomposition: Function) -> Function:
    """For uint8 images, PyTorch's kernel interpolates in fixed point, and rounds otherwise than its decomposition."""
    return lambda x, *rest, **options: decomposition(x, *rest, **options) if x.is_floating_point() else NotImplemented


BY_VALUES: dict[Any, Function] = {
    aten.nonzero.default: _nonzero,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten._index_put_impl.default: _index_put,
    aten.masked_select.default: _masked_select,
    aten._unique.default: _unique_without_counts,
    aten._unique2.default: _unique,
    aten.unique_consecutive.default: _unique_consecutive,
    aten.repeat_interleave.Tensor: _repeat_interleave,
    aten.bincount.default: _bincount,
    aten.equal.default: _equal,
}
"""PyTorch cannot tell these results' shapes without the values. So they check their own arguments."""

OWN: dict[Any, Function] = {
    **{
        own: _of_floats_only(decomposition_table[own])
        for own in (aten.upsample_bilinear2d.default, aten.upsample_bicubic2d.default)
    },
    # PyTorch's generic kernels for these two promote the result to the parameters' dtype.
    **{own: decomposition_table[own] for own in (aten.native_group_norm.default, aten.native_layer_norm.default)},
    aten.addbmm.default: _addbmm,
    aten.addr.default: _addr,
    aten.index_fill.int_Tensor: _index_fill,
    aten.masked_fill.Tensor: _masked_fill,
    aten.multinomial.default: _multinomial,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.float_Tensor: _normal,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten._amp_update_scale_.default: _update_scale,
}

_ALL: dict[Any, Function] = {**decomposition_table, **OF_EXPORTS, **BY_VALUES, **OWN}


def decomposition_of(overload: Any) -> Function | None:
    return _ALL.get(overload) or BY_NAME.get(overload.name())


def needs_values(overload: Any) -> bool:
    return overload in BY_VALUES or overload.name() == "torchvision::nms"
