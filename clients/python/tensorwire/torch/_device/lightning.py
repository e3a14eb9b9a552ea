"""Lightning chooses among the accelerators that it knows, so the device comes to it as a strategy."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch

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
