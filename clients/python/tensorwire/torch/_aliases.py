"""Finds the local tensors that share memory: views, `.data`, the entries of a `state_dict`, NumPy arrays."""

from __future__ import annotations

import gc
from collections.abc import Collection, Mapping
from itertools import compress
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch

from tensorwire_engine.core.errors import Unimplemented

_GENERATIONS = range(3)
"""The garbage collector's generations, youngest first. An alias is usually young, and the oldest is slow to search."""


class Span(NamedTuple):
    """A range of bytes."""

    start: int
    stop: int

    @classmethod
    def of(cls, tensor: torch.Tensor, base: int = 0) -> Span:
        """The bytes from the tensor's first element to its last, in a storage that begins at `base`."""
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = base + int(tensor.storage_offset()) * tensor.element_size()
        return cls(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)

    def contains(self, other: Span) -> bool:
        return self.start <= other.start and other.stop <= self.stop

    def overlaps(self, other: Span) -> bool:
        return self.start < other.stop and other.start < self.stop


class Storage:
    """A PyTorch storage, with the tensors that are known to use it."""

    _all: ClassVar[WeakValueDictionary[int, Storage]] = WeakValueDictionary()

    def __init__(self, untyped: torch.UntypedStorage) -> None:
        self.untyped = untyped
        self._tensors: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._array_bases: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Storage:
        untyped = tensor.untyped_storage()
        storage = cls._all.setdefault(untyped._cdata, cls(untyped))
        storage._tensors[id(tensor)] = tensor
        return storage

    def tensors(self) -> list[torch.Tensor]:
        """The known tensors that still use this storage."""
        return [own for own in self._tensors.values() if _storage_id(own) == self.untyped._cdata]

    def is_under_array(self, tensor: torch.Tensor) -> bool:
        """Whether a NumPy array uses the tensor's memory. Nothing tells PyTorch when an array is read or written."""
        return id(tensor) in self._array_bases

    def _has_unknown_users(self) -> bool:
        return torch._C._storage_Use_Count(self.untyped._cdata) > len(self.tensors()) + 1  # the 1 is our own `untyped`


class Layout(NamedTuple):
    """Where a tensor's elements lie."""

    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: Span

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        offset = int(tensor.storage_offset())
        return cls(Storage.of(tensor), tensor.dtype, offset, tuple(tensor.shape), tensor.stride(), Span.of(tensor))


def find_aliases(storages: Collection[Storage]) -> None:
    """Completes each storage's `tensors`. It searches the heap only if a reference count shows that some are missing.

    The search finds nothing if the other user is an autograd graph, which is harmless.
    """
    unexplained: set[int] = set()
    for generation in _GENERATIONS:
        if incomplete := {own.untyped._cdata: own for own in storages if own._has_unknown_users()}:
            unexplained |= _search(generation, incomplete)
    # `numpy()` makes a storage non-resizable, and bases the array on a tensor that no Python container refers to.
    for generation in _GENERATIONS:
        if unexplained:
            unexplained.difference_update(map(id, gc.get_referents(*gc.get_objects(generation))))
    for storage in storages if unexplained else ():
        storage._array_bases.update({key: own for key, own in storage._tensors.items() if key in unexplained})


def _search(generation: int, storages: Mapping[int, Storage]) -> set[int]:
    """Adds one generation's tensors to their storages. Returns the ids of those that may back a NumPy array."""
    objects, suspects = gc.get_objects(generation), set()
    for tensor in compress(objects, map(_subclasses(torch.Tensor).__contains__, map(type, objects))):
        if (storage := storages.get(_storage_id(tensor))) and id(tensor) not in storage._tensors:
            storage._tensors[id(tensor)] = tensor
            if not storage.untyped.resizable():
                suspects.add(id(tensor))
    return suspects


def _subclasses(cls: Any) -> set[type]:
    return {cls}.union(*map(_subclasses, cls.__subclasses__()))


def _storage_id(tensor: torch.Tensor) -> int:
    try:
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined, no-any-return]
    except (RuntimeError, NotImplementedError):  # a sparse tensor, or one of `vmap`, has no storage
        return 0


def refuse_shared_memory(tensors: Mapping[str, torch.Tensor], changing: Collection[str]) -> None:
    """Refuses a program that changes one of two overlapping tensors, since the server would have two separate ones.

    One tensor under several names is a tied weight, and stays tied.
    """
    changes = {id(tensors[name]) for name in changing}
    dense = [name for name, tensor in tensors.items() if tensor.numel() and tensor.layout is torch.strided]
    distinct = {id(tensors[name]): name for name in reversed(dense)}
    spans = ((*Span.of(tensors[name], tensors[name].untyped_storage().data_ptr()), name) for name in distinct.values())
    open_spans: list[tuple[int, str]] = []
    for start, stop, name in sorted(spans):
        open_spans = [(end, other) for end, other in open_spans if end > start]
        for _, other in open_spans:
            if changes & {id(tensors[name]), id(tensors[other])}:
                fault = f"{other} and {name} share memory, which they would not on the server"
                raise Unimplemented(f"{fault}: keep one tensor and take its views in forward, or clone it")
        open_spans.append((stop, name))
