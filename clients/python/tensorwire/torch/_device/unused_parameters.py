"""`DistributedDataParallel(find_unused_parameters=True)` on the device.

PyTorch's own version asks for pinned memory, which a device written in Python cannot give. Here the backward pass
reaches every parameter instead, and afterwards drops the gradients that no process has computed.
"""

from __future__ import annotations

import inspect
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from tensorwire_engine.core.errors import Unimplemented

from .memory import NAME

_after_backward = torch.autograd.Variable._execution_engine.queue_callback


def support_unused_parameters() -> None:
    original = DistributedDataParallel.__init__
    signature = inspect.signature(original)

    @wraps(original)
    def init(self: DistributedDataParallel, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(self, module, *args, **kwargs)
        is_ours = any(own.device.type == NAME for own in module.parameters())
        if is_ours and call.arguments.get("static_graph"):
            raise Unimplemented(f"the {NAME} device has no static_graph: use find_unused_parameters, if any are")
        finds_unused = is_ours and call.arguments.pop("find_unused_parameters", False)
        original(*call.args, **call.kwargs)
        if finds_unused:
            self.register_forward_hook(_reach_every_parameter)

    DistributedDataParallel.__init__ = init  # type: ignore[method-assign]


def _reach_every_parameter(model: DistributedDataParallel, inputs: object, output: Any) -> Any:
    leaves, structure = pytree.tree_flatten(output)
    places = [index for index, own in enumerate(leaves) if isinstance(own, torch.Tensor) and own.requires_grad]
    if not (places and torch.is_grad_enabled() and model.require_backward_grad_sync):
        return output
    parameters = [own for own in model._module_parameters if own.requires_grad]
    results = _Reach.apply(model.process_group, len(places), *(leaves[index] for index in places), *parameters)
    for index, result in zip(places, results, strict=True):
        leaves[index] = result
    return pytree.tree_unflatten(leaves, structure)


class _Reach(torch.autograd.Function):
    """Passes on the first `count` tensors. The others get no gradient from it, but their hooks run."""

    @staticmethod
    def forward(context: Any, group: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.set_materialize_grads(False)
        context.group, context.parameters = group, tensors[count:]
        return tuple(own.clone() for own in tensors[:count])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _after_backward(partial(_count_users, context.group, context.parameters))
        return None, None, *gradients, *[None] * len(context.parameters)


def _count_users(group: Any, parameters: tuple[torch.Tensor, ...]) -> None:
    """It runs before `DistributedDataParallel` stores the averages. Only a process that lacks a gradient waits."""
    is_used = [own.grad is not None for own in parameters]
    users = torch.tensor(is_used, dtype=torch.int32, device=NAME)
    dist.all_reduce(users, group=group)

    def drop_unused() -> None:
        for parameter, count in zip(parameters, users.tolist(), strict=True):
            if not count:
                parameter.grad = None

    if not all(is_used):
        _after_backward(drop_unused)
