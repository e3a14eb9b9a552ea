"""The fused operators that ONNX Runtime's optimizers write, apart from attention."""

from __future__ import annotations

from typing import Any, Literal

from ...core.dtypes import DType
from ...core.errors import Unimplemented
from ...programs import functions as F
from ..values import Value
from .elementwise import rounded_once
from .layers import gemm, rms_normalization
from .registry import operator
from .shapes import counting
from .windows import AutoPad, Ints, conv

_Activation = Literal["Relu", "LeakyRelu", "Tanh", "Sigmoid", "HardSigmoid", "Clip"]
_ALGORITHMS: dict[str, Any] = {
    "Relu": "relu", "LeakyRelu": "relu", "Tanh": "tanh", "Sigmoid": "logistic", "HardSigmoid": "hardsigmoid",
    "Clip": "clip_v2",
}  # fmt: skip


def plus(x: Value, *terms: Value | None) -> Value:
    for term in filter(None, terms):
        x = F.add(x, term)
    return x


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
@rounded_once
def _gelu(x: Value, bias: Value | None = None) -> Value:
    return F.gelu(plus(x, bias))


@operator("com.microsoft.FastGelu")
@rounded_once
def _fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return F.gelu(plus(x, bias), "tanh")


@operator("com.microsoft.QuickGelu")
def _quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return F.eltwise("swish", x, alpha)


@operator("com.microsoft.FusedMatMul")
def _fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        rank = len(x.dims)
        x = F.transpose(x, [*range(1, rank - 1), 0, rank - 1]) if has_rows_first else x
        return F.swapaxes(x, -1, -2) if is_transposed and rank > 1 else x

    y = F.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else F.multiply(y, alpha)


@operator("com.microsoft.FusedGemm")
def _fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: _Activation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return F.eltwise(_ALGORITHMS[activation], y, activation_alpha, activation_beta)


@operator("com.microsoft.FusedConv")
def _fused_conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: _Activation | None = None,
    activation_params: list[float] | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    dilations: Ints | None = None,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    y = plus(
        conv(x, weight, bias, auto_pad=auto_pad, group=group, dilations=dilations, pads=pads, strides=strides), residual
    )
    return F.eltwise(_ALGORITHMS[activation], y, *activation_params or ()) if activation else y


@operator("SimplifiedLayerNormalization")
def _simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon)


@operator("com.microsoft.SkipLayerNormalization", results=4)
def _skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(F.widened(x), bias, skip)
    inverse_deviation = F.rsqrt(F.add(F.var(total, -1, keepdims=True), epsilon))
    y = F.convert(F.layer_norm(total, scale, shift, eps=epsilon), x.dtype)
    return [y, F.mean(total, -1, keepdims=True), inverse_deviation, F.convert(total, x.dtype)]


@operator("com.microsoft.SkipSimplifiedLayerNormalization", results=4)
def _skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(F.widened(x), bias, skip)
    inverse_size = F.rsqrt(F.add(F.mean(F.square(total), -1, keepdims=True), epsilon))
    y = F.convert(F.rms_norm(total, scale, eps=epsilon), x.dtype)
    return [y, F.full_like(inverse_size, 0), inverse_size, F.convert(total, x.dtype)]


@operator("com.microsoft.EmbedLayerNormalization", results=3)
def _embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    """The second result is each text's length, which `Attention` takes as its mask."""
    lookups = [(words, ids), (places, position_ids or counting(ids.dims[1])), (segments, segment_ids)]
    total = plus(*(F.widened(F.gather(table, own, wrap_negative=False)) for table, own in lookups if table and own))
    lengths = F.sum(F.equal(mask, 1), 1) if mask else F.full_like(ids, 0, ids.dims[:1])
    y = F.layer_norm(total, scale, shift, eps=epsilon)
    return [F.convert(y, words.dtype), F.convert(lengths, DType.S32), F.convert(total, words.dtype)]


def rotated(x: Value, places: Value, cosines: Value, sines: Value, is_interleaved: int) -> Value:
    """Rotates pairs of features of `[batch, heads, length, width]` by the angles of `places`, `[batch, length]`."""
    cos, sin = (F.unsqueeze(F.gather(own, places, wrap_negative=False), 1) for own in (cosines, sines))
    pairs, axis = cos.dims[-1], -1 if is_interleaved else -2
    turning = F.widened(F.slice_axis(x, -1, 0, 2 * pairs))
    paired = F.reshape(turning, x.dims[:-1] + ((pairs, 2) if is_interleaved else (2, pairs)))
    signed = F.stack([F.negative(sin), sin], axis)
    y = F.add(F.multiply(paired, F.unsqueeze(cos, axis)), F.multiply(F.flip(paired, axis), signed))
    y = F.convert(F.reshape(y, turning.dims), x.dtype)
    return y if y.dims == x.dims else F.concat([y, F.slice_axis(x, -1, 2 * pairs, None)], -1)


def by_head(x: Value, heads: int) -> Value:
    """`[batch, length, heads · width]` as `[batch, heads, length, width]`."""
    if len(x.dims) != 3:
        raise Unimplemented(f"it takes operands of [batch, length, features], got dims {list(x.dims)}")
    return F.swapaxes(F.reshape(x, [*x.dims[:2], heads, x.dims[2] // heads]), 1, 2)


def by_token(x: Value) -> Value:
    return F.flatten(F.swapaxes(x, 1, 2), 2)


@operator("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    x: Value,
    places: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: Literal[0] = 0,
    scale: Literal[1] = 1,
) -> Value:
    """A single place is that of the first token."""
    if rotary_embedding_dim:
        cosines, sines = (F.slice_axis(own, 1, 0, rotary_embedding_dim // 2) for own in (cosines, sines))
    if len(places.dims) < 2:
        places = F.add(F.with_rank(places, 2), counting(x.dims[-2]))
    if len(x.dims) == 4:
        return rotated(x, places, cosines, sines, interleaved)
    heads = num_heads if rotary_embedding_dim else x.dims[2] // (2 * cosines.dims[1])
    return by_token(rotated(by_head(x, heads), places, cosines, sines, interleaved))
