"""How much one request may hold, given the server's limits."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tensorwire_engine.core.conversion import check_fits
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import LimitExceeded
from tensorwire_engine.core.memory import MemoryDesc

from .batch import Batch, Reference

ENVELOPE_BYTES = 100
"""Enough for the JSON around the names of an op, or around a request's lists."""
TEMPORARY_JSON_BYTES = 250
"""Enough for the entries of a call's input or output in `inputs`, `fetch` and `free`."""

_MOST_TENSOR_BYTES = 32 * 2**20
_MOST_JSON_BYTES = 2**20
_SMALL_DESCRIPTOR_BYTES, _BYTES_A_LAUNCH = 4096, 64


class Load(NamedTuple):
    """What one piece of work adds to a request."""

    json_bytes: int = 0
    tensor_bytes: int = 0
    inputs: int = 0
    primitive: Reference | None = None

    def add_to(self, batch: Batch) -> None:
        batch.json_bytes += self.json_bytes
        batch.tensor_bytes += self.tensor_bytes
        if primitive := self.primitive:
            batch.work += primitive.work
            if primitive not in batch.pins:
                batch.launches += _launches(primitive)
                if primitive.descriptor:
                    batch.pins.add(primitive)


class Limits:
    def __init__(self, limits: Mapping[str, Any], engine: str) -> None:
        """`limits` is the server's answer to `GET /v1/limits`."""
        self._ops: int = limits["max_ops"]
        self._inputs: int = limits["max_inputs"]
        self._fetches: int = limits["max_fetches"]
        self._work: float = limits.get("max_cpu_work" if engine in ("cpu", "numpy") else "max_work", math.inf)
        self._pins: int = limits["max_primitives"]
        # All of a request's primitives must be built at once. Half leaves room for the request before it.
        self._launches: int = limits["max_built_launches"] // 2
        self._largest_tensor: int = limits["max_tensor_bytes"]
        # JSON and tensors each get half of a body, and half of the JSON is kept for the names of dropped tensors.
        self._half_body: int = limits["max_body_bytes"] // 2
        self.garbage_json_bytes: int = min(limits["max_json_bytes"], self._half_body, 2 * _MOST_JSON_BYTES) // 2
        self._json_bytes = self.garbage_json_bytes - ENVELOPE_BYTES
        self._tensor_bytes = min(self._half_body, _MOST_TENSOR_BYTES)

    def check_upload(self, desc: MemoryDesc, values: Array) -> None:
        if desc.size_bytes > (limit := self._largest_tensor):
            remedy = "the server's --max-tensor-bytes or TENSORWIRE_MAX_TENSOR_BYTES raises it"
            detail = f"the size in bytes of {desc} is {desc.size_bytes:,}, above the limit of {limit:,}; {remedy}"
            raise LimitExceeded(detail, limit=limit)
        check_fits(values, desc.dtype)

    def most_fetches(self, longest_name: int) -> int:
        return max(1, min(self._json_bytes // (longest_name + 3), self._fetches))

    def fits_one_request(self, inputs: Collection[MemoryDesc], fetches: int) -> bool:
        """Whether a call's inputs and fetches may all go with it."""
        return (
            len(inputs) <= self._inputs
            and fetches <= self._fetches
            and sum(desc.size_bytes for desc in inputs) <= self._half_body
            and (len(inputs) + fetches) * TEMPORARY_JSON_BYTES <= self._json_bytes
        )

    def has_room(self, batch: Batch, load: Load) -> bool:
        primitive = load.primitive
        if primitive and primitive.work and batch.work + primitive.work > self._work:
            return False
        if primitive and batch.ops and primitive not in batch.pins:
            if (launches := _launches(primitive)) and batch.launches + launches > self._launches:
                return False
            if primitive.descriptor and len(batch.pins) >= self._pins:
                return False
        return (
            len(batch.ops) < self._ops
            and len(batch.uploads) + max(load.inputs, 1) <= self._inputs
            and batch.json_bytes + load.json_bytes <= self._json_bytes
            and batch.tensor_bytes + load.tensor_bytes <= self._tensor_bytes
        )


def _launches(primitive: Reference) -> int:
    """For a program that an eager op carries as its descriptor, a generous estimate from the descriptor's size."""
    is_large_and_inline = not primitive.descriptor and primitive.json_bytes > _SMALL_DESCRIPTOR_BYTES
    return primitive.json_bytes // _BYTES_A_LAUNCH if is_large_and_inline else primitive.launches
