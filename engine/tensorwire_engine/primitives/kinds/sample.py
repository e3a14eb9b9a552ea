"""The contract of `sample`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature

_WHOLE = (DType.S32, DType.S64)
_MOST_LOGITS = 2**24  # f32 counts so many exactly


class Sample(Descriptor):
    """Draws one token from each row of logits. `src` is `[N, V]`, and every other argument is `[N]`.

        dst[n] = the kept v at which src[n, v] / temperature[n] − log(−log(1 − u[n, v])) is largest

    With uniform u, that picks v with the probability softmax(src / temperature) among the kept tokens. A row whose
    temperature is not above 0 takes its first largest logit. `top_k` and then `top_p` decide which tokens are kept, as
    in Transformers. Tokens with equal logits are kept or dropped together. Each of the two costs a search of the row.

    u is (r + ½) / 2³², where r is the draw of [dropout](../primitives.md#dropout) for the element v, with the row's
    `seed` and the offset `position` + 1. So a row's token does not depend on the other rows, and a tiny change of the
    logits rarely changes it.
    """

    kind: Literal["sample"] = "sample"
    src: Memory = None
    temperature: Memory = None
    seed: Memory = None
    position: Memory = None
    """Counts the draws with one seed, from 0."""
    top_k: Memory = None
    """Optional. Keeps the k largest logits; 0 or less keeps all."""
    top_p: Memory = None
    """Optional. Keeps the fewest largest logits whose probabilities add up to p, and at least one; 1 keeps all."""
    dst: Memory = None
    """s64 unless given as s32."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {
            "src": {"data": [[1, 3, 2], [5, 4, 6]]},
            "temperature": {"data": [0, 0.7]},
            "seed": {"data": [0, 7], "dtype": "s64"},
            "position": {"data": [0, 0], "dtype": "s32"},
            "top_k": {"data": [0, 2], "dtype": "s32"},
            "top_p": {"data": [1, 0.5]},
        },
        "outputs": {"dst": [1, 2]},
    }

    def _declare(self, signature: Signature) -> None:
        rows, vocabulary = signature.source("src", ranks=range(2, 3)).dims
        if not 0 < vocabulary <= _MOST_LOGITS:
            raise invalid("src", f"sample needs rows of 1 to {_MOST_LOGITS:,} logits, got {vocabulary:,}")
        signature.reads("src")
        for name in ("temperature", "seed", "position", *filter(signature.has, ("top_k", "top_p"))):
            desc = signature.source(name) if name in ("temperature", "top_p") else signature.source(name, _WHOLE)
            if desc.dims != (rows,):
                raise invalid(name, f"sample needs dims {[rows]}, got {list(desc.dims)}")
            signature.reads(name)
        signature.result("dst", MemoryDesc([rows], DType.S64), _WHOLE)
        signature.writes("dst")
