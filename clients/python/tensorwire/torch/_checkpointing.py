"""Gradient checkpointing: numbers the calls of `torch.utils.checkpoint` in an export, for the server to recompute."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.fx import Node
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils import checkpoint

from ._autocast import in_this_thread

_KEY = "tensorwire_region"


@contextmanager
def marking_regions() -> Iterator[None]:
    """Models import `checkpoint` by name, so this replaces what each of its two variants runs the function with."""
    numbers = itertools.count(1)

    @contextmanager
    def region(_: object = None) -> Iterator[None]:
        with preserve_node_meta(), annotate({_KEY: next(numbers)}):
            yield

    def run_reentrant(function: Callable[..., Any], _: bool, *args: Any) -> Any:
        """As in PyTorch, nothing inside gets a gradient unless an argument requires one."""
        checkpoint.check_backward_validity(args)
        has_gradient = torch.is_grad_enabled() and any(torch.is_tensor(own) and own.requires_grad for own in args)
        with region(), torch.set_grad_enabled(has_gradient):
            return function(*args)

    reentrant = checkpoint.CheckpointFunction
    with (
        patch.object(checkpoint, "_checkpoint_hook", in_this_thread(region, checkpoint._checkpoint_hook)),
        patch.object(reentrant, "apply", in_this_thread(run_reentrant, reentrant.apply)),
    ):
        yield


def region_of(node: Node) -> int:
    """The number of the innermost call of `checkpoint` around the node, or 0."""
    return int(node.meta.get("custom", {}).get(_KEY, 0))
