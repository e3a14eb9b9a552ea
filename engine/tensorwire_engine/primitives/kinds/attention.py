"""The contract of `attention`."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from ...core.dtypes import FLOATS, DType
from ...core.errors import invalid
from ...core.memory import like
from ..contract.common_fields import Prop
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, Real, is_default
from ..contract.signature import Signature

_RANK_4 = range(4, 5)
_MOST_SCORES = 2**39  # build time grows with the number of scores


def default_scale(width: int) -> float:
    return 1 / math.sqrt(max(width, 1))


class Attention(Descriptor):
    """Scaled dot-product attention, as PyTorch's `scaled_dot_product_attention` computes it.

        p[n, h, l, s] = softmax over s of (scale · Σ query[n, h, l, e] · key[n, h / G, s, e] + mask[n, h, l, s])
        dst[n, h, l, v] = Σ dropout(p)[n, h, l, s] · value[n, h / G, s, v]

    Each group of G consecutive heads of `query` shares one head of `key` and `value`. `dst` is `[N, H, L, V]`, laid out
    like `query`. A tensor stored as `[N, L, H, E]` is the format `acbd`. A query whose keys are all masked gives zeros,
    and no gradient.

    Memory is linear in L and S under every prop: p is never stored, and training writes only the log-sum-exp of each
    row to its `workspace`. The backward props read every input and output of `forward_training`, and `diff_dst`. Both
    write the gradients of `query`, `key` and `value`; `backward` also writes that of a floating `mask`.

    On NVIDIA's tensor cores the `fused` implementation keeps the scores in registers. It needs bf16 or f16 throughout,
    contiguous rows whose size is a multiple of 8 and at most 128, at least 2¹⁹ multiply-adds, and no gradient of a
    `mask`.

    Otherwise the `blocks` implementation computes f32 scores in the scratchpad, 2²⁴ at a time. Blocks grow up to 2²⁷
    scores if there would be more than 512 of them. A block holds at least 128 queries of G heads.

    Where either multiplies bf16 or f16 on tensor cores, it first rounds p and the gradient of the scores to that dtype,
    as PyTorch does on a GPU.

    N · H · L · S is at most 2³⁹: 32 heads of 131,072 queries and keys.
    """

    kind: Literal["attention"] = "attention"
    scale: Real | None = None
    """The factor on the scores. Defaults to 1 / √E."""
    causal: bool = False
    """Query l attends to keys 0 to l, even if L and S differ, as in PyTorch. A `mask` may hide more keys."""
    use_dropout: bool = False
    """Applies dropout to p, keyed by each element's row-major index in `[N, H, L, S]`. Adds the inputs
    `dropout_probability`, `dropout_seed` and `dropout_offset` to every prop. Backward regenerates the mask, so pass it
    the same values as forward. Unlike the attribute `dropout`, which acts on `dst`, this writes no `dropout_mask`.
    """
    query: Memory = None
    """`[N, H, L, E]`."""
    key: Memory = None
    """`[N, H / G, S, E]`."""
    value: Memory = None
    """`[N, H / G, S, V]`."""
    mask: Memory = None
    """Broadcasts to `[N, H, L, S]`. A `bool` is true where the query may see the key; a float is added, in f32."""
    dst: Memory = None
    diff_query: Memory = None
    diff_key: Memory = None
    diff_value: Memory = None
    diff_mask: Memory = None
    diff_dst: Memory = None

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward": "backward", "backward_data": "backward_data"}
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"causal": True},
        "inputs": {
            "query": {"data": [[[[1], [1]]]]},
            "key": {"data": [[[[0], [1]]]]},
            "value": {"data": [[[[1, 0], [0, 10]]]]},
        },
        "outputs": {"dst": [[[[1, 0], [0.26894142, 7.3105858]]]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {
            "kind": "attention",
            "use_dropout": True,
            "query": {"dims": [2, 4, 3, 8]},
            "key": {"dims": [2, 2, 5, 8]},
            "value": {"dims": [2, 2, 5, 6]},
            "mask": {"dims": [1, 4, 3, 5]},
        }
    ]

    @field_validator("dropout")
    @classmethod
    def _point_to_use_dropout(cls, dropout: bool) -> bool:
        if dropout:
            raise ValueError("attention takes no dropout of its dst; use_dropout drops its probabilities")
        return dropout

    def _declare(self, signature: Signature) -> None:
        inputs = ["query", "key", "value"]
        query, key, value = (signature.source(name, ranks=_RANK_4) for name in inputs)
        (samples, heads, queries, width), (_, key_heads, keys, _) = query.dims, key.dims
        if (key.dims[0], key.dims[3]) != (samples, width) or (heads % key_heads if key_heads else heads):
            rule = f"attention needs [{samples}, a divisor of {heads}, S, {width}] for a query of {list(query.dims)}"
            raise invalid("key", f"{rule}; got {list(key.dims)}")
        if value.dims[:3] != key.dims[:3]:
            rule = f"attention needs the dims of key, {list(key.dims)}, but for the last; got {list(value.dims)}"
            raise invalid("value", rule)
        if samples * heads * queries * max(keys, 1) > _MOST_SCORES:
            rule = f"attention needs N · H · L · S of at most {_MOST_SCORES:,}"
            raise invalid("query", f"{rule}; got {[samples, heads, queries, keys]}")
        signature.fields["scale"] = None if is_default(self.scale, default_scale(width)) else self.scale
        signature.result("dst", like(query, [samples, heads, queries, value.dims[3]]))
        # The workspace stores each row's log-sum-exp in two parts: the largest score, and the remainder. Added to a
        # score that is masked with −1e9, the remainder would be rounded away.
        signature.fixed("workspace", [samples, heads, queries, 2])
        signature.reads(*inputs)

        is_additive = False
        if signature.has("mask"):
            is_additive = signature.source("mask", (*FLOATS, DType.BOOL), ranks=_RANK_4).dtype.is_floating
            signature.require_broadcast("mask", (samples, heads, queries, keys))
            signature.reads("mask")
        if self.use_dropout:
            for name, dtype in {"probability": DType.F32, "seed": DType.S64, "offset": DType.S64}.items():
                signature.fixed(f"dropout_{name}", [1], dtype)
                signature.reads(f"dropout_{name}")

        if signature.forward:
            signature.writes("dst", *["workspace"] * signature.training)
            return
        signature.reads("dst", "workspace", "diff_dst")
        signature.writes(*(f"diff_{name}" for name in inputs))
        if not is_additive:
            signature.fields["prop"] = "backward"
        elif self.prop == "backward":
            signature.writes("diff_mask")
