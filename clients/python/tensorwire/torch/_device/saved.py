"""Keeps a recorded operator's operands for its backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .memory import LOCK, Contents, Layout, new_tensor, storage_of


class Snapshot(NamedTuple):
    """A tensor's values at one moment. Contents never change, so it copies nothing."""

    contents: Contents
    offset: Any

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Snapshot:
        return cls(storage_of(tensor).contents, tensor.storage_offset())

    def restored(self, tensor: torch.Tensor, seen: Layout) -> torch.Tensor:
        """A stand-in for a tensor that has changed since. It has no history, so no second gradient can reach it."""
        if tensor.requires_grad and torch.is_grad_enabled():
            raise _modified(tensor)
        with LOCK:
            whole = new_tensor(self.contents)
        whole = whole if whole.dtype is seen.dtype else whole.new_empty(0, dtype=seen.dtype).set_(storage_of(whole))
        return whole.as_strided(seen.shape, seen.strides, self.offset)


class Saved:
    """Stands in for `save_for_backward`, which would refuse a later write to any operand.

    PyTorch saves only the operands that a gradient needs, so models do write to the others, as in
    `x += frozen_linear(x)`. The backward pass then gets the values that the forward pass had. Only a parameter that has
    changed is refused, which spares the server a second copy of the weights while an old graph is alive.
    """

    __slots__ = ("_snapshots", "_tensors", "_versions")

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors, self._versions = tensors, [own._version for own in tensors]
        self._snapshots = [None if type(own) is torch.nn.Parameter else Snapshot.of(own) for own in tensors]

    def tensors(self, layouts: Sequence[Layout]) -> Sequence[torch.Tensor]:
        tensors = list(self._tensors)
        for place, own in enumerate(tensors):
            if own._version != self._versions[place]:
                if not (snapshot := self._snapshots[place]):
                    raise _modified(own)
                tensors[place] = snapshot.restored(own, layouts[place])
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
