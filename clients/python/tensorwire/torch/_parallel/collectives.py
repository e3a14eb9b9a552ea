"""Writes collectives over many tensors into the program that is being traced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.primitives import Descriptor, GroupBroadcast
from tensorwire_engine.primitives.contract.tensor_lists import MAX_TENSORS, suffixes

from ..._core.scope import AnyTensor

Key = TypeVar("Key")

_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 2**20, 25 * 2**20
"""A small first bucket puts the network to work early. These are `DistributedDataParallel`'s sizes too."""


def buckets(tensors: Mapping[Key, AnyTensor]) -> Iterator[list[Key]]:
    """Cuts the keys into lists of one dtype each. A list comes out as soon as it is full."""
    keys: defaultdict[DType, list[Key]] = defaultdict(list)
    sizes: defaultdict[DType, int] = defaultdict(int)
    limit = _FIRST_BUCKET_BYTES
    for key, tensor in tensors.items():
        keys[dtype := tensor.dtype].append(key)
        sizes[dtype] += tensor.desc.size_bytes
        if sizes[dtype] >= limit or len(keys[dtype]) == MAX_TENSORS:
            yield keys.pop(dtype)
            sizes[dtype], limit = 0, _BUCKET_BYTES
    yield from keys.values()


def exchanged(collective: Descriptor, sources: Sequence[AnyTensor]) -> list[AnyTensor]:
    endings = suffixes(len(sources))
    arguments = {f"src{suffix}": own for suffix, own in zip(endings, sources, strict=True)}
    results = sources[0]._scope.run(collective, arguments)
    return [results[f"dst{suffix}"] for suffix in endings]


def broadcast_in_place(bucket: Sequence[AnyTensor], members: int) -> None:
    """Gives these tensors the first member's values."""
    for tensor, shared in zip(bucket, exchanged(GroupBroadcast(members=members), bucket), strict=True):
        tensor.assign(shared)
