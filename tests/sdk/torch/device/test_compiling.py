"""`torch.compile(backend="tensorwire")` gives what the device gives without it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import models
from ..comparing import assert_close
from .comparing import flat, moved


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def check_compiled(function, tolerance=1e-5):
    """`function(wrap)` gives tensors."""
    results = []
    for wrap in (lambda own: own, lambda own: torch.compile(own, backend="tensorwire")):
        torch.manual_seed(0)
        results.append(moved(function(wrap), "cpu"))
    assert_close(*results, tolerance)


def test_a_graph_is_one_operator_each_way_for_any_batch_size(device, builds):
    def train(wrap):
        model = models.mlp(nn.BatchNorm1d(6), nn.Dropout()).to(device)
        optimizer, forward = torch.optim.SGD(model.parameters(), 0.1), wrap(model)
        for size in (4, 5, 6):
            forward(torch.randn(size, 4).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    check_compiled(train)
    names = [kernel.name for kernel, _, _ in builds[-1].nodes]
    assert [own for own in names if "compiled" in own or "linear" in own] == [
        "a compiled graph",
        "the backward pass of a compiled graph",
    ]


def test_a_read_before_backward_two_backward_passes_and_autocast(device):
    def gradients(wrap):
        model = models.mlp(nn.Dropout()).to(device)
        with torch.autocast("tensorwire", torch.bfloat16):
            first, second = wrap(lambda x: (model(x).sum(), model(x).mean()))(torch.randn(5, 4).to(device))
        first.item()
        first.backward(retain_graph=True)
        second.backward()
        return first, flat(own.grad for own in model.parameters())

    check_compiled(gradients, 2**-7)  # what is computed again is rounded to bf16 at other points


def test_second_gradients(device):
    def gradients(wrap):
        model, x = models.mlp(nn.Dropout()).to(device), torch.randn(5, 4).to(device).requires_grad_()
        (slopes,) = torch.autograd.grad(wrap(model)(x).sum(), x, create_graph=True)
        slopes.square().sum().backward()
        return slopes, model[0].weight.grad

    check_compiled(gradients)


def test_breaks_views_of_inputs_and_draws_on_the_cpu(device):
    def function(x):
        x[0] += 1
        if x.sum() > 0:
            x = F.relu(x) * torch.rand(()).to(x.device)
        return x[1:]

    def results(wrap):
        x, wrapped = torch.ones(3, device=device), wrap(function)
        found = [wrapped(x), wrapped(x)]
        negative = -x
        wrapped(negative).zero_()
        return x, found, negative

    check_compiled(results)


def test_a_checkpoint_within_a_graph_repeats_its_draws(device):
    @torch.compile(backend="tensorwire")
    def squared(x):
        return checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)

    for _ in range(2):
        x = torch.ones(64, device=device, requires_grad=True)
        (y := squared(x)).sum().backward()
        assert torch.equal(x.grad, 2 * y) and 0 < y.count_nonzero() < 64


def test_inputs_are_read_through_their_strides_and_signs(device):
    def results(wrap):
        x, window = torch.arange(12.0, device=device), wrap(lambda x: x.as_strided((2,), (1,), 1) + 1)
        return window(x[3:9]), wrap(lambda x: x * 2)(torch._neg_view(x))

    check_compiled(results)


@pytest.mark.parametrize("options", [{}, {"backend": "tensorwire", "mode": "reduce-overhead"}])
def test_calls_written_for_inductor(device, builds, options):
    assert torch.compile(lambda x: x * 2 + 1, **options)(torch.ones(2).to(device)).tolist() == [3, 3]
    assert [kernel.name for kernel, _, _ in builds[-1].nodes] == ["a compiled graph"]


def test_a_dynamic_graph_is_one_operator_until_a_float_keeps_changing(device, builds):
    scaled, is_whole = torch.compile(lambda x, factor: x * factor + 1, backend="tensorwire", dynamic=True), []
    for size, factor in enumerate((0.5, 0.5, 1.5, 2.5, 0.5), 2):
        assert scaled(torch.ones(size).to(device), factor).tolist() == [factor + 1] * size
        is_whole.append(len(builds[-1].nodes) == 1)
    assert is_whole == [True, True, True, False, True]
