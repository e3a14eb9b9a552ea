"""`nn.SyncBatchNorm` on the device. PyTorch's own uses operators that only GPUs have, and waits for the device."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules._functions import SyncBatchNorm

from .memory import NAME


def support_sync_batch_norm() -> None:
    original = SyncBatchNorm.apply

    def apply(x: torch.Tensor, *args: Any) -> Any:
        return (_normalized if x.device.type == NAME else original)(x, *args)

    SyncBatchNorm.apply = staticmethod(apply)


def _normalized(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_variance: torch.Tensor | None,
    epsilon: float,
    momentum: float,
    group: Any,
    world_size: int,
) -> torch.Tensor:
    axes, by_channel = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    totals = _Total.apply(torch.cat([wide.sum(axes), wide.new_full([1], x.numel() // x.shape[1])]), group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centred = wide - mean.view(by_channel)
    squares = _Total.apply(centred.square().sum(axes), group)
    with torch.no_grad():
        for running, new in (running_mean, mean), (running_variance, squares / (count - 1)):
            if running is not None:
                running.lerp_(new.to(running.dtype), momentum)
    scale = (squares / count + epsilon).rsqrt()
    result: torch.Tensor = centred * (scale if weight is None else scale * weight).view(by_channel)
    return (result if bias is None else result + bias.view(by_channel)).to(x.dtype)


class _Total(torch.autograd.Function):
    """The sum over the processes. Every process's loss depends on it, so its gradient is such a sum too."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        dist.all_reduce(total := own.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Total.apply(gradient, context.group), None
