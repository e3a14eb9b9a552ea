"""Runs and trains PyTorch models on a server. Needs the extra `torch`."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'tensorwire.torch needs PyTorch: run pip install ".[torch]" in your clone of tensorwire', name="torch"
    ) from error

from ._buckets import pad_to_bucket
from ._device import FallbackWarning, device, lightning_strategy
from ._model import RemoteModel, load
from ._parallel.trainer import Trainer

__all__ = ["FallbackWarning", "RemoteModel", "Trainer", "device", "lightning_strategy", "load", "pad_to_bucket"]
