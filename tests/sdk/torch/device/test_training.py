"""Training loops as people write them, against the same loops on the CPU."""

import copy
import json
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire.torch._device.tape import RECORDER
from tests.service.helpers import served

from ...proxy import drop_answer
from ...test_docs import examples
from .. import models
from ..comparing import assert_close
from .comparing import check, flat

OPTIMIZERS = {
    name: partial(kind, lr=0.01)
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
} | {
    "LBFGS": partial(torch.optim.LBFGS, lr=0.1, max_iter=2),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "one by one": partial(torch.optim.AdamW, lr=0.01, foreach=False),
    "tensor rate": partial(torch.optim.Adam, lr=torch.tensor(0.01), betas=(0.0, 0.9), amsgrad=True, weight_decay=0.1),
    "fused AdamW": partial(torch.optim.AdamW, lr=0.01, fused=True, weight_decay=0.3),
    "fused Adam": partial(torch.optim.Adam, lr=0.01, fused=True, amsgrad=True, weight_decay=0.1, maximize=True),
    "fused SGD": partial(torch.optim.SGD, lr=0.1, fused=True, momentum=0.9, dampening=0.2, weight_decay=0.1),
}


def batch(device, size=5):
    return torch.randn(size, 4).to(device), torch.randint(3, (size,)).to(device)


def steps(model, optimizer, device, count, after=lambda: None):
    losses = []
    for _ in range(count):
        x, y = batch(device)
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after()
        losses.append(loss.detach())
    return losses


@pytest.mark.parametrize(
    "name",
    [
        own if own in ("RMSprop", "fused AdamW") else pytest.param(own, marks=pytest.mark.exhaustive)
        for own in OPTIMIZERS
    ],
)
@pytest.mark.opencl_sample()
def test_every_optimizer(each_device, name):
    def train(device):
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False)).to(device)
        optimizer, before = OPTIMIZERS[name](model.parameters()), flat(model.parameters())
        x, y = torch.randn(32, 4).to(device), torch.randn(32, 3).to(device)

        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return flat(model.parameters()) - before

    check(train, each_device, 5e-2 if name == "Muon" else 2e-4)  # Muon orthogonalizes in bf16


def test_clipping_accumulation_a_scheduler_and_an_average(each_device):
    def train(device):
        model = models.mlp(nn.BatchNorm1d(6)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=9)
        average = torch.optim.swa_utils.AveragedModel(
            model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        )
        norms = []
        for _ in range(3):
            for x, y in (batch(device), batch(device)):
                F.cross_entropy(model(x), y).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            average.update_parameters(model)
        return norms, model.state_dict(), average.state_dict()

    check(train, each_device, 1e-4)


def test_a_gan_with_a_gradient_penalty(device):
    def train(device):
        generator = nn.Sequential(nn.ConvTranspose2d(2, 1, 4), nn.Tanh()).to(device)
        critic = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GELU(), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 1)).to(device)
        optimizers = [torch.optim.SGD(own.parameters(), 0.05) for own in (critic, generator)]
        real, fake = torch.randn(3, 1, 4, 4).to(device).requires_grad_(), generator(torch.randn(3, 2, 1, 1).to(device))
        (slopes,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        (critic(fake.detach()).mean() - critic(real).mean() + slopes.square().sum()).backward()
        optimizers[0].step()
        (-critic(fake).mean()).backward()
        optimizers[1].step()
        return flat(critic.parameters()), flat(own.grad for own in generator.parameters())

    check(train, device)


def test_a_step_that_repeats_is_one_small_request(proxy, proxied, builds):
    device = twt.device(proxied)
    model = nn.Sequential(nn.Linear(4, 300), nn.Dropout(), nn.Linear(300, 300), nn.Linear(300, 3)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)  # also changes β₁
    steps(model, optimizer, device, 4, scheduler.step)
    torch.tensorwire.synchronize()
    built, before = len(builds), len(proxy.executions)
    steps(model, optimizer, device, 6, scheduler.step)
    torch.tensorwire.synchronize()
    assert len(builds) == built <= 3
    assert len(proxy.executions) - before == 6 + 1  # and the wait
    assert max(len(json.dumps(own.fields)) for own in proxy.executions[before + 1 :]) < 2000


def test_reading_the_loss_before_backward_keeps_the_dropout_masks(device):
    def gradients(reads):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.3).to(device)
        loss = model(torch.randn(5, 2, 4).to(device))[..., 0].sum()
        if reads:
            loss.item()
        loss.backward()
        return flat(own.grad for own in model.parameters())

    assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_repeats_the_same_draws(device, is_reentrant):
    def gradients(call):
        torch.manual_seed(0)
        model, x = models.mlp(nn.Dropout()).to(device), batch(device)[0].requires_grad_()
        call(model, x).square().sum().backward()
        return flat([x.grad, *(own.grad for own in model.parameters())])

    assert_close(gradients(partial(checkpoint, use_reentrant=is_reentrant)), gradients(lambda model, x: model(x)))


def test_hooks_custom_functions_and_weights_swapped_through_data(device):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: -2 * gradient)

    def train(device):
        model, x, seen = models.mlp().to(device), batch(device)[0], []
        model[0].register_forward_hook(lambda module, inputs, result: Reversed.apply(result))
        model[0].weight.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.1, 0.1))
        loss = model(x).square().sum()
        model[2].weight.data.mul_(3)
        loss.backward()
        return seen, [own.grad for own in model.parameters()]

    check(train, device)


def test_autocast_follows_cudas_policies(device):
    model, (x, y) = models.mlp(), batch("cpu")
    F.cross_entropy(model(x), y).backward()
    remote = copy.deepcopy(model).to(device)
    with torch.autocast("tensorwire", torch.bfloat16):
        logits = remote(x.to(device))
        loss = F.cross_entropy(logits, y.to(device))
        dtypes = [own.dtype for own in (logits, loss, logits.softmax(1), loss[None, None] @ loss[None, None])]
    loss.backward()
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    assert_close(*(flat(own.grad for own in each.parameters()) for each in (remote, model)), 2e-2)


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_scaler_skips_the_step_that_overflows(device, fused):
    def train(device):
        model = nn.Linear(4, 3).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=fused)
        scaler, scales = torch.amp.GradScaler(device.type, growth_interval=2), []
        for factor in (1.0, 1e38, 1.0, 1.0):
            x, y = batch(device)
            scaler.scale(F.cross_entropy(model(x), y) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return torch.tensor(scales), model.state_dict()

    check(train, device)


def test_the_page(capsys):
    ((source, printed),) = examples("pytorch.md", "python")
    exec(source, {})
    RECORDER.server.session.close()
    assert capsys.readouterr().out == printed


def test_a_lost_answer_costs_nothing(proxy, proxied):
    def train(device):
        model = models.mlp().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        steps(model, optimizer, device, 2)
        if device.type != "cpu":
            proxy.faults.extend([drop_answer, drop_answer])
        return steps(model, optimizer, device, 3), model.state_dict()

    check(train, twt.device(proxied))
    assert not proxy.faults


@pytest.mark.exhaustive
def test_a_restart_of_the_server_costs_nothing(tmp_path):
    def train(device):
        model = models.mlp().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        losses = steps(model, optimizer, device, 4)
        if device.type != "cpu":
            first.terminate()
            first.wait()
            stack.enter_context(served("--port", first.url.rpartition(":")[2], "--state-dir", tmp_path))
        return losses + steps(model, optimizer, device, 3), model.state_dict()

    with ExitStack() as stack:
        first = stack.enter_context(served("--port", 0, "--state-dir", tmp_path))
        with tw.connect(first.url, engine="cpu") as session:
            check(train, twt.device(session), 1e-4)
