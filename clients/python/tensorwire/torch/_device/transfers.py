"""The operators that allocate, copy between devices, read values, or give a tensor another storage."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorwire_engine.core.errors import InvalidArguments

from .memory import (
    CPU_KERNELS,
    LOCK,
    NAME,
    Contents,
    Storage,
    empty,
    grown,
    is_whole,
    layout,
    layout_of,
    new_tensor,
    row_major_strides,
    set_storage,
    storage_of,
)
from .tape import RECORDER

aten = torch.ops.aten
_LARGEST_WHOLE_DOWNLOAD = 2**14


def to_device(values: torch.Tensor) -> torch.Tensor:
    seen = layout_of(values).dense
    tensor = empty(seen)
    RECORDER.store(storage_of(tensor), seen, values)
    return tensor


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Waits for the tensor's values. The result may be shared, and must not be changed."""
    contents = storage_of(tensor).contents
    is_small_part = contents.layout.span_bytes > max(_LARGEST_WHOLE_DOWNLOAD, 2 * tensor.nbytes)
    if is_small_part and contents.host is None and contents.layout.dtype is tensor.dtype and tensor.numel():
        with torch.no_grad():
            tensor = empty(layout_of(tensor).dense).copy_(tensor)
        contents = storage_of(tensor).contents
    storage = RECORDER.on_host(contents).untyped_storage()
    values = torch.empty(0, dtype=tensor.dtype, device="cpu")
    values.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    values = values.conj() if tensor.is_conj() else values
    return torch._neg_view(values) if tensor.is_neg() else values


def upload_into(target: torch.Tensor, values: torch.Tensor) -> bool:
    """Gives the target's storage the values of a CPU tensor, if the target is all of that storage."""
    seen, storage = layout_of(target), storage_of(target)
    if not seen.is_dense or seen.span_bytes != storage.nbytes() or target.is_conj() or target.is_neg():
        return False
    RECORDER.store(storage, seen, values)
    return True


def shared_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """Contents never change, so a copy of a whole storage costs nothing. None if the tensor is only a view."""
    with LOCK:
        return new_tensor(storage_of(tensor).contents) if is_whole(tensor, layout_of(tensor)) else None


def storage_from_cpu(values: torch.UntypedStorage) -> Storage:
    """The bytes stay on the client until an operator reads them, since only then is their dtype known."""
    contents = Contents(layout((values.nbytes(),), (1,), torch.uint8))
    contents.host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(values).clone()
    with LOCK:
        return storage_of(new_tensor(contents))


def _check_device(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise InvalidArguments(f"there is one device, {NAME}:0, since a session has one; got {device}")


def _empty(size: Sequence[int], *, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> Any:
    if memory_format in (None, torch.contiguous_format) and min(size, default=0) >= 0:
        strides = row_major_strides(size)
    else:
        strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, strides, dtype=dtype, device=device)


def _empty_strided(
    size: Sequence[int], stride: Sequence[int], *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    _check_device(device)
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        torch.empty_strided(size, stride, device="meta")  # raises PyTorch's own error
    return empty(layout(tuple(size), tuple(stride), dtype or torch.get_default_dtype()))


def _resize(tensor: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    storage, offset = storage_of(tensor), tensor.storage_offset()
    held, needed = storage.nbytes() // tensor.itemsize, offset + math.prod(size)
    if needed > held:
        larger = empty(layout((needed,), (1,), tensor.dtype))
        if held:
            larger[:held] = tensor.detach().as_strided((held,), (1,), 0)
        storage = grown(storage, storage_of(larger))
    set_storage(CPU_KERNELS, tensor, storage, offset, size, strides)
    return tensor


def _set_to_nothing(tensor: torch.Tensor) -> torch.Tensor:
    set_storage(CPU_KERNELS, tensor, storage_of(empty(layout((0,), (1,), tensor.dtype))), 0, (0,), (1,))
    return tensor


def can_assign_data(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """If so, `model.to(device)` keeps each parameter's identity, and with it tied weights and an optimizer's lists."""
    is_plain = not any(torch._C._dispatch_keys(own).has(torch._C.DispatchKey.Python) for own in (tensor, values))
    are_dense = all(
        own.layout is torch.strided and own.device.type in ("cpu", "cuda", NAME) for own in (tensor, values)
    )
    return (is_plain and are_dense) or torch._C._dispatch_keys(tensor) == torch._C._dispatch_keys(values)


KERNELS: dict[Any, Callable[..., Any]] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten.resize_.default: _resize,
    aten.set_.default: _set_to_nothing,
    aten._local_scalar_dense.default: lambda tensor: on_cpu(tensor).item(),
    aten._has_compatible_shallow_copy_type.default: can_assign_data,
    aten.record_stream.default: lambda tensor, stream: None,
}
METADATA_ONLY = """view as_strided _reshape_alias unfold view_as_real view_as_complex is_set_to set_.source_Storage
set_.source_Tensor set_.source_Storage_storage_offset"""
"""These touch no element, so the CPU's kernels serve."""
