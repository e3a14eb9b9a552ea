"""`copy_`, `clone` and `to`, which need no op where they pass on a whole storage."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .memory import LOCK, NAME, empty, is_whole, layout_of, storage_of
from .operators import operator_for
from .tape import RECORDER
from .transfers import on_cpu, shared_copy, to_device, upload_into

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd
"""That kernel of `_to_copy` allocates, and then calls `copy_`."""


def _copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if target.device.type != NAME:
        return target.copy_(on_cpu(source))
    if source.device.type != NAME:
        source.expand(target.shape)  # raises if the shapes do not fit
        return target if upload_into(target, source.cpu()) else _copy(to_device(source.cpu()), target)
    seen = layout_of(target)
    with LOCK:
        if is_whole(source, seen) and layout_of(source) is seen and is_whole(target, seen):
            storage_of(target).contents = storage_of(source).contents
            return target
    has_flags = any(own.is_conj() or own.is_neg() for own in (source, target))
    if has_flags or operator_for(aten.copy_.default).on_server((target, source), {}) is NotImplemented:
        _copy_on_client(source, target)
    return target


def _copy_on_client(source: torch.Tensor, target: torch.Tensor) -> None:
    """For complex numbers, which never leave the client, and for arguments on which PyTorch raises."""
    whole = torch.empty(0, dtype=target.dtype, device=target.device).set_(storage_of(target))
    values = on_cpu(whole).clone()
    part = values.as_strided(target.shape, target.stride(), target.storage_offset())
    part = part.conj() if target.is_conj() else part
    (torch._neg_view(part) if target.is_neg() else part).copy_(on_cpu(source))
    RECORDER.store(storage_of(whole), layout_of(whole), values)


def _clone(tensor: torch.Tensor, *, memory_format: Any = None) -> Any:
    keeps_layout = memory_format in (None, torch.preserve_format)
    if keeps_layout and (copy := shared_copy(tensor)) is not None:
        return copy
    return _recorded(aten.clone.default, tensor, {"memory_format": memory_format})


def _to_copy(tensor: torch.Tensor, *, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """A download always waits, and nothing is pinned."""
    options.pop("pin_memory", None)
    source, target = tensor.device, device or tensor.device
    if source.type == target.type and not target.index:
        return _recorded(aten._to_copy.default, tensor, options)
    return aten._to_copy.default._op_dk(_COMPOSITE, tensor, device=device, **options)


def _recorded(overload: Any, tensor: torch.Tensor, options: dict[str, Any]) -> Any:
    has_flags = tensor.is_conj() or tensor.is_neg()
    result = NotImplemented if has_flags else operator_for(overload).on_server((tensor,), options)
    if result is NotImplemented:
        return _copy(tensor, empty(layout_of(overload(layout_of(tensor).meta(), **options))))
    return result


KERNELS: dict[Any, Callable[..., Any]] = {
    aten._copy_from.default: _copy,
    aten._copy_from_and_resize.default: lambda source, target: _copy(source, target.resize_(source.shape)),
    aten.clone.default: _clone,
    aten._to_copy.default: _to_copy,
}
