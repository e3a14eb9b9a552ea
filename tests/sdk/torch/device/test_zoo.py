"""`make zoo` runs all of these. Nothing in them may fall back on the client's CPU."""

import copy

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from ..comparing import assert_close
from .comparing import flat, moved
from .zoo import ZOO

IN_CI = ("mixtral", "graph_attention")


def without_dropout(model):
    """The device's draws are not the CPU's. LayerDrop stays, since it draws on the CPU."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_dropout = name == "p" or ("drop" in name and "layerdrop" not in name)
            if is_dropout and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def inferred_and_trained(model, run, device):
    model = copy.deepcopy(model).to(device)
    torch.manual_seed(1)
    np.random.seed(1)  # noqa: NPY002 (wav2vec2 draws its masks from it)
    with torch.no_grad():
        inferred = moved(run(model.eval(), device), "cpu")
    first = tree_leaves(run(model.train(), device))[0]
    loss = first if first.ndim == 0 else (first * torch.randn(first.shape).to(device)).mean()
    loss.backward()
    gradients = {name: own.grad for name, own in model.named_parameters() if own.grad is not None}
    buffers = [own.float() for own in model.buffers()]
    return list(gradients), (inferred, loss.detach().cpu(), flat(gradients.values()), flat([torch.ones(1), *buffers]))


@pytest.mark.slow
@pytest.mark.opencl_sample()
@pytest.mark.parametrize(
    "name", [own if own in IN_CI else pytest.param(own, marks=pytest.mark.exhaustive) for own in ZOO]
)
def test_inference_and_gradients_match(each_device, name):
    model, run = ZOO[name]()
    (reached, ours), (expected, theirs) = (
        inferred_and_trained(without_dropout(model), run, device) for device in (each_device, "cpu")
    )
    assert reached == expected
    assert_close(ours, theirs, 2e-4)
