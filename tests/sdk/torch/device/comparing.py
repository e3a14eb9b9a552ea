"""Holds the device against PyTorch on the CPU."""

import torch
from torch.utils._pytree import tree_map_only

from ..comparing import assert_close


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda own: own.detach().to(device), tree)


def check(function, device, tolerance=1e-5):
    """`function(device)` gives tensors. They must be the same as for the CPU."""
    results = []
    for each in (device, torch.device("cpu")):
        torch.manual_seed(0)
        results.append(moved(function(each), "cpu"))
    assert_close(*results, tolerance)


def flat(tensors):
    return torch.cat([own.detach().cpu().flatten() for own in tensors])
