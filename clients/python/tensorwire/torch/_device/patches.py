"""Replaces the few parts of PyTorch that expect a device written in C++, or that would be slow on this one."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import compiling, module
from .memory import LOCK, NAME, Storage, new_tensor, storage_of
from .transfers import on_cpu, storage_from_cpu


def patch_pytorch() -> None:
    _replace_storage_methods()
    _print_from_cpu()
    _make_generators_on_cpu()
    _fuse_adam()
    _compile_by_default()
    torch._C._accelerator_isAllocatorInitialized = lambda: False  # so `torch.accelerator.empty_cache` does nothing
    torch._C._accelerator_synchronizeDevice = module.synchronize  # type: ignore[assignment]
    torch.backends.mha.set_fastpath_enabled(False)  # else `nn.Transformer` calls fused kernels in eval mode


def _replace_storage_methods() -> None:
    """`deepcopy`, `pickle` and a `DataLoader`'s workers call these, whose C++ crashes without an allocator."""
    construct: Any = torch.UntypedStorage.__new__

    def new(kind: type, *args: Any, **options: Any) -> Any:
        if (device := options.get("device")) is None or isinstance(device, int) or torch.device(device).type != NAME:
            return construct(kind, *args, **options)
        return storage_from_cpu(construct(kind, *args))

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

    torch.UntypedStorage.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
    methods: dict[str, Any] = {"clone": clone, "_write_file": write_file, "_set_from_file": set_from_file}
    for name, own in (methods | {"new": lambda like: new(type(like), device=NAME)}).items():
        setattr(torch.UntypedStorage, name, either(own, getattr(torch.UntypedStorage, name)))


def _make_generators_on_cpu() -> None:
    """Only C++ can make a device's generator. The device's operators take one of the CPU, so that stands in for it.

    The class is immutable, but its metaclass can be replaced in the versions that give it one of its own.
    """

    def construct(kind: type, *args: Any, **options: Any) -> Any:
        device = args[0] if args else options.get("device")
        is_here = isinstance(device, str | torch.device) and torch.device(device).type == NAME
        return type.__call__(kind) if is_here else type.__call__(kind, *args, **options)

    if (original := type(torch.Generator)) is not type:
        vars(object)["__class__"].__set__(torch.Generator, type("OnCpu", (original,), {"__call__": construct}))


def _fuse_adam() -> None:
    """By default, Adam and AdamW take eight passes over their lists. The fused operator takes a third of the time."""
    owner: Any = importlib.import_module("torch.optim.adam")
    original, device = owner._multi_tensor_adam, torch.device(NAME, 0)

    def step(params: list[torch.Tensor], *lists: Any, **options: Any) -> None:
        is_special = any(options[name] for name in ("has_complex", "capturable", "differentiable"))
        if is_special or torch.compiler.is_compiling() or {own.device for own in params} != {device}:
            original(params, *lists, **options)
        else:
            owner._fused_adam(params, *lists, **options)
            torch.autograd.graph.increment_version(params)

    owner._multi_tensor_adam = step


def _compile_by_default() -> None:
    """Inductor has no code for this device, so a plain `torch.compile` gives such graphs to the device's back end."""
    owner: Any = torch._TorchCompileInductorWrapper
    original = owner.__call__

    def compiled(wrapper: Any, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        values = tree_leaves([inputs, [node.meta.get("example_value") for node in graph.graph.nodes]])
        if any(isinstance(own, torch.Tensor) and own.device.type == NAME for own in values):
            return compiling.backend(graph, inputs)
        return original(wrapper, graph, inputs, **options)

    owner.__call__ = compiled


def _print_from_cpu() -> None:
    """PyTorch formats a tensor with a dozen operators, each of which would be a request."""
    original = torch._tensor_str._tensor_str

    def formatted(tensor: torch.Tensor, indent: int) -> Any:
        is_here = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == NAME
        return original(on_cpu(tensor) if is_here else tensor, indent)  # type: ignore[no-untyped-call]

    torch._tensor_str._tensor_str = formatted
