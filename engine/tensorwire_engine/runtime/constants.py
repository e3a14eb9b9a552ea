"""Prepared constants: what a program computes from its constant inputs alone, such as repacked weights.

Each is cached on the first tensor that it is computed from, and is freed with that tensor. The pool may also reclaim it
when memory runs short, and then the next request that needs it computes it again.
"""

from __future__ import annotations

import weakref
from functools import partial

from ..compiler.primitive import Primitive
from ..core.lru import LRU
from .pool import Pool, Use
from .tensor import Tensor
from .work import Step

_MOST_KEPT = 16  # on one tensor; only constants that also depend on a changing shape come near it


class Constants:
    """Finds or schedules the prepared constants of one request."""

    def __init__(self) -> None:
        self._made: dict[tuple[Tensor, str], tuple[Tensor, Use]] = {}

    def prepare(self, primitive: Primitive, reads: dict[str, Tensor], op: int | None, use: Use) -> list[Step]:
        """Adds the prepared constants to `reads`, and returns the steps that compute those not cached."""
        steps, made = [], self._made
        for preparation in primitive.outline.preparations:
            sources, key, serials, owner = preparation.sources, preparation.key, {}, None
            for name, source in sources.items():
                serials[name], owner = reads[source].serial, owner or reads[source]
            assert owner
            tensor = made[owner, key][0] if made and (owner, key) in made else None
            if tensor is None or tensor.made_from != serials:
                tensor = _finished(owner, key)
                if tensor and tensor.made_from == serials:
                    tensor.block.last_use = use
                else:
                    tensor = Tensor(preparation.primitive.operation.arguments["dst"].desc)
                    tensor.made_from, made[owner, key] = serials, (tensor, use)
                    own_reads = {name: reads[source] for name, source in sources.items()}
                    steps.append(Step(preparation.primitive, own_reads, {"dst": tensor}, {}, op, prepares=True))
            reads[preparation.buffer] = tensor
        return steps

    def keep(self, pool: Pool) -> None:
        """Caches the new constants, once their memory has been allocated."""
        for (owner, key), (tensor, use) in self._made.items():
            if owner.prepared is None:
                owner.prepared = LRU(_MOST_KEPT)
            earlier = owner.prepared.get(key)
            if earlier and earlier.made_from == tensor.made_from and earlier.written and not earlier.written.is_set():
                continue  # another request is computing the same, and will finish first
            owner.prepared[key] = tensor
            tensor.block.last_use = use
            pool.allow_reclaim(tensor.block, partial(_drop, weakref.ref(owner.prepared), key))


def _finished(owner: Tensor, key: str) -> Tensor | None:
    """One that is still being computed is not used: if its request failed, this one would too."""
    tensor = None if owner.prepared is None else owner.prepared.get(key)
    return tensor if tensor and tensor.written and tensor.written.is_set() and not tensor.cause else None


def _drop(cache: weakref.ref[LRU[str, Tensor]], key: str) -> None:
    if (prepared := cache()) is not None:
        prepared.pop(key)
