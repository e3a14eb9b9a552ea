"""The ops by which a member turns its shard's loss and gradients into those of the whole batch.

Shards add up as micro-batches do: each mean in the loss is a sum of numerators divided by a sum of counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tensorwire_engine.core.dtypes import DType, accumulator
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import AllReduce, Check, Fill
from tensorwire_engine.programs import functions as F

from ..._core.scope import AnyTensor, Feed
from ..._core.tensor import Tensor
from .._accumulation import Accumulator, Pending, SumKey, reciprocal
from .._export import Export
from .._loss_terms import LossTerms
from .._queued import Queued
from .._uploaded import UploadedModel
from .collectives import broadcast_in_place, buckets, exchanged

_CACHE_LINE = 64
_SERIALS = 2**16
"""Few enough that f32 adds up those of all the members exactly."""


@dataclass
class Role:
    """What a member's next program depends on, besides its inputs."""

    wire_dtype: Literal["bf16"] | None
    members: int = 1
    rows: int = 0
    serial: int = 0
    """Numbers the calls, so that members which have fallen out of step fail instead of mixing two batches."""
    terms: LossTerms = field(init=False)


class _AssumedPending(Pending):
    """Never waits to learn whether a call succeeded, since any failure in a group discards all the micro-batches."""

    def note(self, queued: Queued, added: frozenset[SumKey] | None) -> None:
        self._answered = self._since_step = frozenset() if added is None else self._since_step | added


class GroupAccumulator(Accumulator):
    def __init__(self, model: UploadedModel, zeros: Callable[[str], AnyTensor], role: Role) -> None:
        super().__init__(model, zeros)
        self.pending = _AssumedPending()
        self._role = role

    def finish(
        self, pending: frozenset[SumKey], export: Export, names: frozenset[str], inputs: Sequence[AnyTensor]
    ) -> tuple[Any, Any]:
        outputs, gradients = super().finish(pending, export, names, inputs)
        last_first = {name: gradients[name] for name in reversed(self._model.parameters) if name in gradients}
        for bucket in buckets(last_first):
            bucket.sort(key=lambda name: gradients[name].desc.size_bytes % _CACHE_LINE > 0)  # to keep most aligned
            own = [gradients[name] for name in bucket]
            wire_dtype = self._role.wire_dtype or (None if own[0].dtype is accumulator(own[0].dtype) else "f32")
            summed = exchanged(AllReduce(members=self._role.members, wire_dtype=wire_dtype), own)
            gradients.update(zip(bucket, summed, strict=True))
        return outputs, gradients

    def _terms_of(self, export: Export) -> LossTerms:
        return self._role.terms

    def _differentiate(
        self, export: Export, names: frozenset[str], inputs: Sequence[AnyTensor]
    ) -> tuple[Any, dict[SumKey, AnyTensor], dict[int, Any]]:
        outputs, gradients, counts = super()._differentiate(export, names, inputs)
        self._share_buffers(export)
        if self._role.rows:
            return outputs, gradients, counts
        return outputs, {key: F.full_like(own, 0) for key, own in gradients.items()}, dict.fromkeys(counts, 0)

    def _whole_counts(self, counts: dict[int, Any]) -> dict[int, Any]:
        dtype = accumulator(*(replica.remote.dtype for replica in self._model.replicas.values()))
        return dict(zip(sorted(counts), self._totals([counts[key] for key in sorted(counts)], dtype), strict=True))

    def _whole_loss(self, loss: AnyTensor, numerators: Sequence[AnyTensor], counts: Sequence[Any]) -> AnyTensor:
        """Terms without a gradient are in no numerator. They are averaged by rows, over the shards without NaN."""
        role, dtype = self._role, accumulator(loss.dtype)

        def combined(numerators: Sequence[AnyTensor], divisors: Sequence[Any]) -> Any:
            shares = (1 if count is None else reciprocal(own) for count, own in zip(counts, divisors, strict=True))
            return sum(own * share for own, share in zip(numerators, shares, strict=True))

        counts = [F.convert(own, dtype) if isinstance(own, Tensor) else own for own in counts]
        rest = F.convert(loss, dtype) - combined(numerators, counts)
        is_defined = F.equal(rest, rest)
        weighted = [F.where(is_defined, rest * role.rows, 0), F.convert(is_defined, dtype) * role.rows]
        own = [*weighted, *numerators, *(0 if count is None else count for count in counts)]
        serial = self._model.session._scope.fed(Feed(MemoryDesc([], dtype), lambda: role.serial % _SERIALS))
        serials, rests, rows, *totals = self._totals([serial, *(own if role.rows else [0] * len(own))], dtype)
        in_step = F.equal(serials, serial * role.members)
        self._model.session._scope.run(Check(message="another member has skipped a step"), {"src": in_step})
        terms = combined(totals[: len(counts)], totals[len(counts) :])
        whole: AnyTensor = F.where(F.equal(abs(terms), math.inf), terms, terms + rests / rows)
        return F.convert(whole, loss.dtype)

    def _share_buffers(self, export: Export) -> None:
        """Gives every member the first one's new buffers, such as batch norm's running statistics."""
        buffers = {name: self._model.replicas[name].remote for name in sorted(export.mutated_state)}
        for bucket in buckets(buffers):
            broadcast_in_place([buffers[name] for name in bucket], self._role.members)

    def _totals(self, scalars: Sequence[Any], dtype: DType) -> list[AnyTensor]:
        """The sum over the members of each of these numbers or tensors."""
        scope, desc = self._model.session._scope, MemoryDesc([], dtype)
        tensors = [
            scope.run(Fill(dst=desc, value=own), {})["dst"] if isinstance(own, int | float) else F.convert(own, dtype)
            for own in scalars
        ]
        return exchanged(AllReduce(members=self._role.members), tensors) if tensors else []
