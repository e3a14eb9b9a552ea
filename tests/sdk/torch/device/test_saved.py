"""Writes between a forward pass and its backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .comparing import check


def test_writes_to_operands_that_pytorch_does_not_save(device):
    def gradient(device):
        x, frozen = torch.randn(2, 3, 4).to(device).requires_grad_(), nn.Linear(4, 4).to(device).requires_grad_(False)
        hidden = x * 2
        hidden += frozen(hidden)
        larger, logits = F.interpolate(hidden, scale_factor=2.0), hidden.flatten(1)[:, 1:]
        loss = F.cross_entropy(logits, torch.tensor([1, 5]).to(device)) + larger.square().mean()
        with torch.no_grad():
            logits[:, 0] = -9
        loss.backward()
        return x.grad

    check(gradient, device)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_step_before_the_backward_pass_is_refused(device, kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    loss = model(torch.ones(2, device=device)).sum()
    loss.backward(retain_graph=True)
    kind(model.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_second_gradients_through_a_changed_operand_and_a_second_pass_are_refused(device):
    x, weight = (torch.ones(2, 2, device=device, requires_grad=True) for _ in range(2))
    loss = F.linear(hidden := x + 1, weight).sum()
    hidden += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, weight, create_graph=True)
    assert torch.autograd.grad(loss, weight)[0].tolist() == [[4, 4], [4, 4]]
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(loss, weight)


def test_batches_of_gradients(device):
    def jacobians(device):
        layer, x = nn.Linear(4, 3).to(device), torch.randn(4).to(device).requires_grad_()
        y = layer(x)
        rows = torch.func.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(torch.eye(3).to(device))
        return rows, torch.autograd.functional.jacobian(layer, x, vectorize=True)

    check(jacobians, device)
