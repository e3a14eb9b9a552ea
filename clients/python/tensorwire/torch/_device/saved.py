"""Keeps a recorded operator's operands for its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .memory import LOCK, Contents, Layout, empty, new_tensor, storage_of

Snapshot = tuple[Contents, Any]
"""A tensor's values at one moment, as its contents and its offset. Contents never change, so nothing is copied."""


def snapshot_of(tensor: torch.Tensor) -> Snapshot:
    return storage_of(tensor).contents, tensor.storage_offset()


def restored(tensor: torch.Tensor, snapshot: Snapshot, seen: Layout) -> torch.Tensor:
    """A stand-in for a tensor that has changed since. It has no history, so no second gradient can reach it."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise _modified(tensor)
    with LOCK:
        storage = storage_of(new_tensor(snapshot[0]))
    return empty(seen).set_(storage, snapshot[1], seen.shape, seen.strides)


class Saved:
    """Stands in for `save_for_backward`, which would refuse a later write to any operand.

    PyTorch saves only the operands that a gradient needs, so models do write to the others, as in
    `x += frozen_linear(x)`. The backward pass then gets the values that the forward pass had. Only a parameter that has
    changed is refused, which spares the server a second copy of the weights while an old graph is alive.
    """

    __slots__ = ("_snapshots", "_tensors", "_versions")

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors, self._versions = tensors, [own._version for own in tensors]
        self._snapshots = [None if type(own) is torch.nn.Parameter else snapshot_of(own) for own in tensors]

    def tensors(self, layouts: Sequence[Layout]) -> Sequence[torch.Tensor]:
        tensors = list(self._tensors)
        for place, own in enumerate(tensors):
            if own._version != self._versions[place]:
                if not (snapshot := self._snapshots[place]):
                    raise _modified(own)
                tensors[place] = restored(own, snapshot, layouts[place])
        return tensors


def take_call(ctx: Any) -> Any:
    """What the forward pass left in `ctx.call`. Unless the graph is retained, `ctx` drops it."""
    if (call := ctx.call) is None:
        raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True")
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.call = None
    return call


def saves_by_hooks() -> bool:
    """As under checkpointing or offloading, which must see each tensor that is saved."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _modified(tensor: torch.Tensor) -> RuntimeError:
    fact = "one of the variables needed for gradient computation has been modified by an inplace operation"
    return RuntimeError(f"{fact}: a tensor of {tensor.dtype} with the shape {list(tensor.shape)}")
