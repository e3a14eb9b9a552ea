"""Libraries that know only a fixed list of devices."""

from __future__ import annotations

import importlib.metadata
import sys
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .memory import NAME


def lightning_strategy(device: torch.device) -> Any:
    """For `lightning.Trainer(strategy=...)`. It also serves the package's older name, `pytorch_lightning`."""
    is_older = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    package: Any = importlib.import_module("pytorch_lightning" if is_older else "lightning.pytorch")

    class Accelerator(package.accelerators.CPUAccelerator):  # type: ignore[misc]
        def setup_device(self, device: torch.device) -> None:
            pass

        @staticmethod
        def name() -> str:
            return NAME

    return package.strategies.SingleDeviceStrategy(device, accelerator=Accelerator())


def patch_libraries() -> None:
    patches = {"kernels": _patch_kernels, "safetensors": _patch_safetensors, "transformers": _patch_transformers}
    for name, patch in patches.items():
        if any(importlib.metadata.distributions(name=name)):  # a script's own kernels.py must not be imported
            with suppress(ImportError, AttributeError):
                patch()


def _patch_kernels() -> None:
    """A pretrained model of Transformers calls it in `train()` and `eval()`, and it refuses an unknown device.

    Once past that check, it finds no kernels for this device, and leaves the model's own PyTorch code in place.
    """
    owner: Any = sys.modules[importlib.import_module("kernels").kernelize.__module__]
    check = owner._validate_device_type
    owner._validate_device_type = lambda device_type: None if device_type == NAME else check(device_type)


def _patch_transformers() -> None:
    """`TrainingArguments(bf16=True)` asks only the devices on its own list whether they have bf16."""
    for owner in filter(
        None, (importlib.import_module("transformers.utils"), sys.modules.get("transformers.training_args"))
    ):
        vars(owner)["is_torch_bf16_gpu_available"] = lambda: True


def _patch_safetensors() -> None:
    """PEFT has `load_file` read an adapter straight to the accelerator."""
    owner: Any = importlib.import_module("safetensors.torch")
    original = owner.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] == NAME:
            return _FileForDevice(original(filename, framework, "cpu", **options))
        return original(filename, framework, device, **options)

    owner.safe_open = safe_open


class _FileForDevice:
    def __init__(self, file: Any) -> None:
        self._file = file

    def __enter__(self) -> _FileForDevice:
        self._file.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._file, name)
        return lambda *args: tree_map_only(torch.Tensor, lambda own: own.to(NAME), method(*args))
