"""Replaces the few parts of PyTorch and its libraries that assume more of a device than this one has."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import module
from .memory import LOCK, NAME, Storage, new_tensor, storage_of
from .transfers import on_cpu, storage_from_cpu


def patch_pytorch() -> None:
    _replace_storage_methods()
    _print_from_cpu()
    torch._C._accelerator_isAllocatorInitialized = lambda: False  # so `torch.accelerator.empty_cache` does nothing
    torch._C._accelerator_synchronizeDevice = module.synchronize  # type: ignore[assignment]
    torch.backends.mha.set_fastpath_enabled(False)  # else `nn.Transformer` calls fused kernels in eval mode


def patch_hub_kernels() -> None:
    """A pretrained model of Transformers calls `kernels` in `train()` and `eval()`, which refuses an unknown device.

    Once past that check, it finds no kernels for this device, and leaves the model's own PyTorch code in place.
    """
    if not any(importlib.metadata.distributions(name="kernels")):  # a script's own kernels.py must not be run
        return
    try:
        owner: Any = sys.modules[importlib.import_module("kernels").kernelize.__module__]
        check = owner._validate_device_type
    except (ImportError, AttributeError):
        return
    owner._validate_device_type = lambda device_type: None if device_type == NAME else check(device_type)


def _replace_storage_methods() -> None:
    """`deepcopy` and `pickle` call these, whose C++ needs an allocator. Storages of other devices are not affected."""

    def clone(storage: Storage) -> Storage:
        with LOCK:
            return storage_of(new_tensor(storage.contents))

    def write_file(storage: Any, *args: Any) -> None:
        storage.cpu()._write_file(*args)

    def set_from_file(storage: Any, *args: Any) -> Any:
        values: Any = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
        storage.contents = storage_from_cpu(values._set_from_file(*args)).contents
        return storage

    def either(own: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda storage, *args: (own if hasattr(storage, "contents") else original)(storage, *args)

    for name, own in (("clone", clone), ("_write_file", write_file), ("_set_from_file", set_from_file)):
        setattr(torch.UntypedStorage, name, either(own, getattr(torch.UntypedStorage, name)))


def _print_from_cpu() -> None:
    """PyTorch formats a tensor with a dozen operators, each of which would be a request."""
    original = torch._tensor_str._tensor_str

    def formatted(tensor: torch.Tensor, indent: int) -> Any:
        is_here = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == NAME
        return original(on_cpu(tensor) if is_here else tensor, indent)  # type: ignore[no-untyped-call]

    torch._tensor_str._tensor_str = formatted
