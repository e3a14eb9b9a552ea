"""Tensors of the device. PyTorch keeps their shapes, strides and aliasing, and each storage points to its contents.

Contents never change. An operator that writes a tensor in place gives its storage new ones.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from tensorwire_engine.core.cached import cached_property
from tensorwire_engine.core.errors import TensorwireError
from tensorwire_engine.core.layout import MAX_RANK
from tensorwire_engine.core.memory import MemoryDesc

from ..._core.scope import AnyTensor
from .._dtypes import stored_as

NAME = "tensorwire"
LOCK = threading.RLock()
"""Held while an operator is recorded. Autograd runs the backward pass on a thread of its own."""
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
"""The CPU's kernels for views change only metadata, so they serve any device."""

_FEWEST_GUARDED = 16
_Guard: Any = torch._C._dynamo.guards.TensorGuards
set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_new_tensor = torch._C._acc.create_empty_tensor
_new_storage = torch._C._construct_storage_from_data_pointer
_swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)  # not in PyTorch 2.11


class Layout:
    """A tensor's shape, strides and dtype. `layout` gives one object for equal ones, so that they hash quickly."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.strides, self.dtype = tuple(shape), strides, dtype
        self.count = math.prod(shape)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if self.count else 0
        self.span_bytes = span * dtype.itemsize
        self.order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        """The axes, outermost in memory first."""
        long = [axis for axis in self.order if shape[axis] > 1]
        self.is_dense = not self.count or all(
            strides[axis] == math.prod(shape[inner] for inner in long[place + 1 :]) for place, axis in enumerate(long)
        )
        """Whether its elements fill their span, once each."""
        self.is_row_major = strides == row_major_strides(shape)

    @cached_property
    def dense(self) -> Layout:
        """The layout of a `clone`."""
        return self if self.is_dense else layout_of(torch.empty_like(self.meta()))

    @cached_property
    def desc(self) -> MemoryDesc:
        """On the server, a tensor is row-major whatever its strides are here."""
        return MemoryDesc(self.shape, stored_as(self.dtype))

    @property
    def fits_server(self) -> bool:
        return not self.dtype.is_complex and len(self.shape) <= MAX_RANK

    @property
    def repeats(self) -> bool:
        """Whether it is expanded along some axis."""
        return self.count > 0 and any(size > 1 and not own for size, own in zip(self.shape, self.strides, strict=True))

    def meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


layout = lru_cache(2**16)(Layout)


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(max(own, 1) for own in shape[axis + 1 :]) for axis in range(len(shape))])


def layout_of(tensor: torch.Tensor) -> Layout:
    return layout(tensor.shape, tensor.stride(), tensor.dtype)


def layouts_of(tensors: Sequence[torch.Tensor]) -> tuple[Layout, ...]:
    """A model's long lists recur at every step, and Dynamo's guard recognizes one in a sixth of the time."""
    if len(tensors) < _FEWEST_GUARDED:
        return tuple(map(layout_of, tensors))
    known = _known_lists(len(tensors))
    for guard, layouts in tuple(known):
        if guard.check(*tensors):
            return layouts
    layouts = tuple(map(layout_of, tensors))
    sizes, strides = [list(own.shape) for own in layouts], [list(own.strides) for own in layouts]
    known.appendleft((_Guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides), layouts))
    return layouts


@lru_cache(64)
def _known_lists(length: int) -> deque[tuple[Any, tuple[Layout, ...]]]:
    return deque(maxlen=16)


class Contents:
    """All the elements of a storage, as one tensor with a dense `layout`. Those of `torch.empty` are nowhere."""

    __slots__ = ("__weakref__", "error", "host", "index", "layout", "origin", "remote", "tape")

    def __init__(self, layout: Layout, tape: int = -1, index: int = 0, origin: int = 0) -> None:
        self.layout = layout
        self.tape, self.index = tape, index
        """The last tape that has used it, and its number there. On the current tape, a result's is 0 or more."""
        self.origin = origin
        """If below 0, the number of the tape's input from which writes in place have led to it."""
        self.remote: AnyTensor | None = None
        self.host: torch.Tensor | None = None
        """A copy on the client, with the strides of `layout`. Nothing may write to it."""
        self.error: TensorwireError | None = None

    @property
    def is_undefined(self) -> bool:
        return self.tape < 0 and self.host is None and self.remote is None


class Storage(torch.UntypedStorage):
    """For annotations only. PyTorch insists on its own class, whose instances get this attribute."""

    contents: Contents


class _Addresses:
    """Libraries compare `data_ptr()` to find shared memory. No process has memory this high."""

    next = 1 << 60
    device: torch.device


def set_device(device: torch.device) -> None:
    _Addresses.device = device


def new_tensor(contents: Contents, seen: Layout | None = None) -> torch.Tensor:
    """A tensor with a storage of its own. The caller holds `LOCK`."""
    own = seen or contents.layout
    storage: Any = _new_storage(_Addresses.next, _Addresses.device, own.span_bytes)
    _Addresses.next += (own.span_bytes | 511) + 1
    if own.is_row_major and _swap_memory:  # takes a third of the time
        tensor = _new_tensor(own.shape, own.dtype)
        memory, storage = storage, storage_of(tensor)
        _swap_memory(storage, memory)
    else:
        tensor = _new_tensor((), own.dtype)
        set_storage(CPU_KERNELS, tensor, storage, 0, own.shape, own.strides)
    storage.contents = contents
    return tensor


def grown(storage: Storage, larger: Storage) -> Storage:
    """Gives a storage the memory of a larger one, so that its views follow it. Where PyTorch cannot, gives `larger`."""
    if not _swap_memory:
        return larger
    _swap_memory(storage, _new_storage(0, _Addresses.device, 0))
    _swap_memory(storage, larger)
    storage.contents = larger.contents
    return storage


def empty(seen: Layout) -> torch.Tensor:
    stored = seen if seen.is_dense else layout((seen.span_bytes // seen.dtype.itemsize,), (1,), seen.dtype)
    with LOCK:
        return new_tensor(Contents(stored), seen)


storage_of: Callable[[torch.Tensor], Storage] = torch._C.TensorBase.untyped_storage  # type: ignore[assignment]


def is_whole(tensor: torch.Tensor, seen: Layout) -> bool:
    """Whether the tensor is all of its storage, in the layout of the contents."""
    return storage_of(tensor).contents.layout is seen and not (tensor.is_conj() or tensor.is_neg())
