"""ONNX Runtime's attention operators.

`padding` is no attribute of theirs. It counts the places that `decoding.py` has put before the past keys and values,
and before the last axis of each mask and bias.
"""

from __future__ import annotations

import math
from typing import Any, Literal

from ...core.dtypes import DType
from ...core.errors import Unimplemented
from ...programs import functions as F
from ..values import Value
from .elementwise import largest
from .quantization import scaled_product
from .registry import operator
from .shapes import counting
from .transformers import by_head, by_token, plus, rotated
from .windows import Ints

_FILTER = -10_000.0


def _is_visible(mask: Value, batch: int, places: Value) -> Value:
    """A mask has a flag for each key, or for each query and key. A vector has each text's end, and then its start."""
    if len(mask.dims) in (2, 3):
        return F.unsqueeze(F.greater(mask, 0), [1, 2] if len(mask.dims) == 2 else 1)
    if mask.dims not in ((batch,), (2 * batch,)):
        raise Unimplemented(f"it takes no mask of dims {list(mask.dims)} for a batch of {batch}")
    ends, *starts = F.split(F.reshape(mask, [mask.dims[0], 1, 1, 1]), [batch] if mask.dims == (batch,) else 2)
    return F.logical_and(F.less(places, ends), F.greater_equal(places, starts[0]) if starts else True)


def _attended(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    attention_bias: Value | None,
    is_causal: int,
    filtered: float,
    scale: float,
    padding: Value | None,
) -> Value:
    """The mask lowers a score by `filtered`. So a query that sees no key attends to all."""
    (batch, _, queries, _), keys = query.dims, key.dims[2]
    places, scores = counting(keys), None
    if mask:
        scores = F.where(_is_visible(mask, batch, F.subtract(places, padding) if padding else places), 0.0, filtered)
    if is_causal and queries > 1:
        is_earlier = F.less_equal(places, F.unsqueeze(counting(queries, keys - queries), 1))
        scores = F.where(is_earlier, scores or 0.0, -largest(DType.F32))
    if attention_bias:
        scores = plus(F.widened(attention_bias), scores)
    if padding:
        scores = F.where(F.less(places, padding), -math.inf, scores or 0.0)
    return by_token(F.attention(query, key, value, scores, scale=scale or None))


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    heads: int,
    sizes: Ints | None,
    *options: Any,
) -> list[Value]:
    query, key, value = (by_head(own, heads) for own in F.split(projected, sizes or 3, 2))
    if past:
        key, value = (F.concat([F.index(past, half), own], 2) for half, own in enumerate((key, value)))
    y = _attended(query, key, value, mask, attention_bias, *options)
    return [y, F.stack([key, value])] if key.dims == value.dims else [y]


@operator("com.microsoft.Attention", results=2)
def _attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    padding: Value | None = None,
) -> list[Value]:
    projected, options = plus(F.matmul(x, weights), bias), (unidirectional, mask_filter_value, scale, padding)
    return _self_attention(projected, mask, past, attention_bias, num_heads, qkv_hidden_sizes, *options)


@operator("com.microsoft.QAttention", results=2)
def _quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    padding: Value | None = None,
) -> list[Value]:
    projected = scaled_product(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    options = unidirectional, mask_filter_value, scale, padding
    return _self_attention(projected, mask, past, None, num_heads, qkv_hidden_sizes, *options)


@operator("com.microsoft.MultiHeadAttention", results=3)
def _multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    padding: Value | None = None,
) -> list[Value]:
    """Keys and values of rank 4 come from an encoder, and already have their bias."""
    if not key or not value:
        raise Unimplemented("it takes the query, the key and the value apart, and not packed")
    width = query.dims[-1]
    biases = F.split(bias, [width, width, bias.dims[0] - 2 * width]) if bias else [None, None, None]
    query, key, value = (
        own if len(own.dims) == 4 else by_head(plus(own, term), num_heads)
        for own, term in zip((query, key, value), biases, strict=True)
    )
    if unidirectional and 1 < query.dims[2] != key.dims[2]:
        raise Unimplemented("with more or fewer new keys than queries, runtimes disagree on what is unidirectional")
    if past_key and past_value:
        key, value = F.concat([past_key, key], 2), F.concat([past_value, value], 2)
    y = _attended(query, key, value, mask, attention_bias, unidirectional, mask_filter_value, scale, padding)
    return [y, key, value]


@operator("com.microsoft.GroupQueryAttention", results=3)
def _group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total_length: int,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    causal: Literal[1] = 1,
    softcap: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = -1,
    qk_output: Literal[0] = 0,
    padding: Value | None = None,
) -> list[Value]:
    """Each text has its own length. Its new keys and values go right after its past ones, and zeros follow them."""
    if key and value:
        query, key, value = by_head(query, num_heads), by_head(key, kv_num_heads), by_head(value, kv_num_heads)
    else:
        query, key, value = F.split(by_head(query, num_heads + 2 * kv_num_heads), [num_heads, *[kv_num_heads] * 2], 1)
    (batch, _, queries, _), first = query.dims, padding or 0
    keys = max(total_length, past_key.dims[2] if past_key else 0)
    lengths = F.add(F.reshape(F.convert(last_places, DType.S64), [batch, 1, 1, 1]), 1)
    starts, ends = F.maximum(F.subtract(lengths, queries), 0), F.add(lengths, first)
    F.require(F.logical_and(F.greater(lengths, 0), F.less_equal(ends, keys)), "seqlens_k is outside the keys")
    if do_rotary and cosines and sines:
        angles = position_ids or F.add(F.flatten(starts, 1), counting(queries))
        query, key = (rotated(own, angles, cosines, sines, rotary_interleaved) for own in (query, key))
    starts, places = F.add(starts, first), counting(keys)
    key, value = _appended(past_key, key, starts, keys), _appended(past_value, value, starts, keys)
    bounds = F.add(starts, F.unsqueeze(counting(queries, 1), 1))
    earliest = F.maximum(F.subtract(bounds, local_window_size), first) if local_window_size > 0 else first
    mask = F.logical_and(F.less(places, F.minimum(bounds, ends)), F.greater_equal(places, earliest))
    if attention_bias:
        mask = F.where(mask, F.pad(attention_bias, [(0, keys - attention_bias.dims[-1])]), -math.inf)
    return [by_token(F.attention(query, key, value, mask, scale=scale or None)), key, value]


def _appended(past: Value | None, new: Value, starts: Value, length: int) -> Value:
    batch, heads, count, width = new.dims
    offsets = F.subtract(F.unsqueeze(counting(length), 1), starts)
    if count > 1:
        new = F.take_along_axis(new, F.broadcast_to(F.clip(offsets, 0, count - 1), [batch, heads, length, width]), 2)
    present = F.where(F.less(offsets, count), new, 0)
    return F.where(F.less(offsets, 0), F.pad(past, [(0, length - past.dims[2]), 0]) if past else 0, present)
