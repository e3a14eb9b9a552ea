"""The local model and the server's copy are one model. Each test runs beside a twin that never leaves PyTorch."""

import copy
import gc
import io
import pickle
import subprocess
import sys

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire.torch import _attaching, _stale
from tests.sdk.proxy import drop_request
from tests.sdk.torch.comparing import assert_close, local_step, sgd, trainer_for
from tests.sdk.torch.models import mlp, points

pytestmark = pytest.mark.slow


def normed():
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))


def adam(model):
    return AdamW(model.parameters(), 0.05)


class Twins:
    def __init__(self, session, model=None, optimizer=adam):
        self.model = model or normed()
        self.twin = copy.deepcopy(self.model)
        self.optimizer, self.twin_optimizer = optimizer(self.model), optimizer(self.twin)
        self.pairs = (self.model, self.optimizer), (self.twin, self.twin_optimizer)
        self.trainer = trainer_for(session, self.model, F.cross_entropy, self.optimizer, points())

    def step(self):
        batch = points()
        expected = local_step(self.twin, F.cross_entropy, self.twin_optimizer, batch)
        assert_close(self.trainer.step(*batch), expected, 1e-4)

    def check(self):
        assert_close(self.model.state_dict(), self.twin.state_dict(), 1e-4)
        assert_close(self.optimizer.state_dict()["state"], self.twin_optimizer.state_dict()["state"], 1e-4)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


X = torch.linspace(-1, 2, 12).reshape(3, 4).sin()
READS = {
    "state_dict": lambda model, _: model.state_dict(),
    "save": lambda model, _: saved(model.state_dict()),
    "save whole": lambda model, _: saved(model).state_dict(),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model[1].weight)),
    "safetensors": lambda model, _: dict(
        sorted(safetensors.torch.load(safetensors.torch.save(model.state_dict())).items())
    ),
    "deepcopy": lambda model, _: copy.deepcopy(model).state_dict(),
    "data": lambda model, _: model[1].weight.data,
    "numpy": lambda model, _: torch.tensor(model[0].running_mean.numpy()),
    "array": lambda model, _: torch.tensor(np.asarray(model[0].running_var)),
    "item": lambda model, _: torch.tensor(model[0].num_batches_tracked.item()),
    "forward": lambda model, _: model(X),
    "list": lambda model, _: torch.cat([model[1].bias, model[0].bias]),
    "Parameter": lambda model, _: nn.Parameter(model[1].weight),
    "average": lambda model, _: AveragedModel(model).module.state_dict(),
    "optimizer": lambda _, optimizer: saved(optimizer.state_dict())["state"],
    "moment": lambda model, optimizer: optimizer.state[model[1].bias]["exp_avg"].clone(),
}


def test_every_kind_of_read_sees_the_trained_values(session):
    twins = Twins(session)
    assert not twins.optimizer.state
    for name, read in READS.items():
        twins.step()
        print(name)
        assert_close(*(read(*pair) for pair in twins.pairs), 1e-4)


@pytest.mark.parametrize("case", ["own storage", "shared storage", "as in PyTorch 2.11"])
def test_a_read_that_pytorch_does_not_announce_is_refused(session, monkeypatch, case):
    model = normed()
    if case == "shared storage":
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
    elif case != "own storage":
        monkeypatch.setattr(_stale, "_CAN_UNBLOCK_STORAGE", False)
    twins, view = Twins(session, model), model[1].bias.detach()[1:]
    for _ in range(2):
        twins.step()
        for stale in (model[1].bias, view):
            with pytest.raises(RuntimeError, match="newest values are on a tensorwire server"):
                torch.as_tensor(stale, dtype=torch.float64)
        twins.check()
        assert_close(torch.as_tensor(view, dtype=torch.float64).float(), twins.twin[1].bias[1:], 1e-4)


def clamp(model, _):
    for parameter in model.parameters():
        parameter.data.clamp_(-0.3, 0.3)


def assign_data(model, _):
    model[1].weight.data = model[1].weight.data * 0.5


def write_through_numpy(model, _):
    model[1].bias.detach().numpy()[0] = 2


def replace_buffer(model, _):
    model[0].running_mean = torch.ones(4)


def edit_state(model, optimizer):
    optimizer.state[model[1].weight]["exp_avg"].zero_()
    optimizer.state[model[1].bias]["step"] += 5


def reload(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["step"] = torch.tensor(40.0)
    optimizer.load_state_dict(state)
    model.load_state_dict({name: own.new_ones(own.shape) for name, own in model.state_dict().items()}, strict=True)
    nn.init.eye_(model[1].weight)


WRITES = [
    clamp,
    assign_data,
    write_through_numpy,
    lambda model, _: nn.init.constant_(model[0].bias, 0.1),
    lambda model, _: model[0].reset_running_stats(),
    lambda model, _: model(X),
    lambda model, optimizer: local_step(model, F.cross_entropy, optimizer, (X, torch.arange(3))),
    lambda model, _: nn.utils.vector_to_parameters(torch.linspace(-1, 1, 23), model.parameters()),
    edit_state,
    reload,
    lambda _, optimizer: optimizer.state.clear(),
    replace_buffer,
]


def test_every_kind_of_write_reaches_the_server(session):
    twins = Twins(session)
    twins.step()
    for write in WRITES:
        for pair in twins.pairs:
            write(*pair)
        twins.step()
        twins.step()
        twins.check()


def test_float64_weights_and_state_lose_no_digits(session):
    model, (x, labels) = nn.Linear(4, 3).double(), points()
    twin, batch = copy.deepcopy(model), (x.double() / 3, labels)
    optimizers = adam(model), adam(twin)
    trainer = trainer_for(session, model, F.cross_entropy, optimizers[0], batch, max_grad_norm=0.1)
    for _ in range(2):
        assert_close(trainer.step(*batch), local_step(twin, F.cross_entropy, optimizers[1], batch, 0.1), 1e-12)
    assert_close(*(own.state_dict()["state"] for own in optimizers), 1e-12)


def test_sgd_knows_its_first_step_after_local_changes(session):
    twins = Twins(session, optimizer=lambda model: SGD(model.parameters(), 0.1, 0.9, dampening=0.5))
    for write in (WRITES[6], lambda _, optimizer: optimizer.state.clear(), lambda *_: None):
        for pair in twins.pairs:
            write(*pair)
        twins.step()
    twins.check()


@pytest.mark.parametrize("alias", [lambda own: own.detach(), lambda own: own.data[1], lambda own: own.detach().numpy()])
def test_aliases_held_from_before_see_steps_and_pass_writes_on(session, alias):
    model = normed()
    early = alias(model[1].weight)
    twins = Twins(session, model)
    twins.step()
    late, expected = alias(model[1].weight), alias(twins.twin[1].weight)
    for held in (early, late):
        twins.step()
        assert_close(torch.as_tensor(held).clone(), torch.as_tensor(expected), 1e-4)
        twins.step()
        held[0], expected[0] = 0.25, 0.25
        twins.step()
    twins.check()


def test_a_loaded_model_follows_writes_and_changes_of_structure(session):
    model, x = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(8, 3)), torch.randn(2, 2, 3, 3)
    remote = twt.load(session, model, x)
    changes = [
        lambda: model[0].weight.data.mul_(2),
        lambda: model[2].weight.data.lerp_(torch.ones(3, 8), 0.1),
        lambda: setattr(model[2], "bias", nn.Parameter(torch.ones(3))),
        lambda: model.__setitem__(2, nn.Linear(8, 5)),
        lambda: model.__delitem__(2),
    ]
    for change in changes:
        remote(x)
        change()
        assert_close(remote(x), model(x))
    model.half()
    assert_close(remote(x.half()), model(x.half()), 2e-3)


def test_a_loop_transfers_only_its_batches_and_a_read_only_what_it_reads(proxied, proxy):
    def bytes_of(action):
        proxy.seen.clear()
        action()
        return (
            len(proxy.seen),
            sum(len(own.fields.get("inputs", ())) for own in proxy.executions),
            sum(len(own.fields.get("fetch", ())) for own in proxy.executions),
        )

    model, batch = mlp(), points()
    held, graph, optimizer = model.state_dict(), model(batch[0]), adam(model)
    trainer = trainer_for(proxied, model, F.cross_entropy, optimizer, batch)

    def step():
        optimizer.zero_grad()
        model.train().requires_grad_(True)
        assert sum(own.numel() for own in model.parameters()) == 51
        trainer.step(*batch).item()

    step()
    one_step = (1, 3, 1)  # up go the points, the labels and the learning rate, and down comes the loss
    assert [bytes_of(step) for _ in range(3)] == [one_step] * 3
    assert bytes_of(held["0.bias"].sum) == (1, 0, 1)
    assert bytes_of(model[0].bias.sum) == (0, 0, 0)
    assert bytes_of(step) == one_step
    assert bytes_of(model[0].bias.data.zero_) == (0, 0, 0)
    assert bytes_of(step) == (2, 4, 1)
    fresh = mlp().state_dict()
    assert bytes_of(lambda: model.load_state_dict(fresh)) == (0, 0, 0)
    assert graph.requires_grad


@pytest.mark.parametrize("sessions", [1, 2])
def test_a_gan_shares_its_discriminator(connect, sessions):
    def losses(critic):
        return (lambda fake, _: -critic(fake).square().mean()), (lambda scores, signs: (scores * signs).mean())

    ours = nn.Linear(2, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
    twins, first = copy.deepcopy(ours), connect()
    batches = (torch.randn(5, 2), torch.zeros(5)), (torch.randn(5, 4), torch.randn(5, 1))
    optimizers, places = [sgd(own) for own in twins], (first, first if sessions == 1 else connect())
    trainers = [trainer_for(*own) for own in zip(places, ours, losses(ours[1]), map(sgd, ours), batches, strict=True)]
    sampler = twt.load(places[1], ours[0], batches[0][0])
    for _ in range(3):
        for trainer, *twin in zip(trainers, twins, losses(twins[1]), optimizers, batches, strict=True):
            assert_close(trainer.step(*twin[-1]), local_step(*twin), 1e-4)
        clamp(ours[1], None), clamp(twins[1], None)
        assert_close(sampler(batches[0][0]), twins[0](batches[0][0]), 1e-4)
    assert_close([own.state_dict() for own in ours], [own.state_dict() for own in twins], 1e-4)


def test_trainers_share_an_optimizer_and_models_share_memory(session):
    twins = Twins(session, mlp(), lambda model: Adam(model.parameters(), 0.01))
    follower = mlp()
    follower.load_state_dict(twins.model.state_dict(), assign=True)
    remote = twt.load(session, follower, X)
    trainers = twins.trainer, trainer_for(session, twins.model, F.cross_entropy, twins.optimizer, points())
    for twins.trainer in trainers * 2:
        twins.step()
        assert_close(remote(X), twins.twin(X), 1e-4)
    twins.check()


@pytest.mark.parametrize("ending", ["close", "exception", "dropped", "failed step"])
@pytest.mark.sample(every=2)
def test_trained_values_outlive_the_session(connect, ending):
    session = connect()
    twins = Twins(session)
    twins.step()
    if ending == "dropped":
        del twins.trainer
        gc.collect()
    if ending == "failed step":
        with pytest.raises(tw.IndexOutOfRange), session:
            twins.trainer.step(session.upload(X), torch.full((3,), 7))
    if ending == "exception":
        with pytest.raises(KeyboardInterrupt), session:
            raise KeyboardInterrupt
    session.close()
    assert {type(own) for own in twins.model.parameters()} == {nn.Parameter}
    twins.trainer = trainer_for(connect(), twins.model, F.cross_entropy, twins.optimizer, points())
    twins.step()
    twins.check()


def test_lost_values_cannot_be_read_but_can_be_overwritten(connect, server):
    session = connect()
    twins = Twins(session)
    twins.step()
    headers = {"Authorization": f"Bearer {server.token}"}
    httpx.delete(f"{server.url}/v1/sessions/{session.id}", headers=headers, trust_env=False).raise_for_status()
    for read in (twins.model.state_dict, session.close, twins.model.state_dict):
        with pytest.raises(tw.SessionNotFound):
            read()
    twins.model.load_state_dict(twins.twin.state_dict())
    assert_close(twins.model(X), twins.twin(X), 0)


def test_unreachable_servers_hold_back_no_other_weights_at_exit(connect, proxy, monkeypatch):
    sessions = connect(proxy.url, retry_seconds=0), connect(proxy.url, retry_seconds=0), connect()
    remote = twt.load(sessions[0], loaded := nn.Linear(4, 3), X)
    remote(X)
    lost, reachable = (Twins(own, nn.Linear(4, 3), sgd) for own in sessions[1:])
    lost.step()
    reachable.step()
    sessions[0]._queue.default_stream.may_be_running = True  # as on a GPU, which answers before a step's end
    proxy.faults.extend([drop_request] * 20)
    monkeypatch.setattr(_attaching, "SHOWS_PROGRESS", dict.fromkeys(sessions, False))
    with pytest.raises(tw.Unavailable):
        _attaching._detach_all()
    assert type(loaded.weight) is type(reachable.model.weight) is nn.Parameter
    reachable.check()
    proxy.faults.clear()
    for session in sessions:
        session.close()


def test_trained_values_outlive_the_interpreters_exit():
    source = """
import atexit, torch, tensorwire as tw, tensorwire.torch as twt
model, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1)
torch.nn.init.ones_(model.weight)
atexit.register(lambda: print(model.weight.item()))
optimizer = torch.optim.SGD(model.parameters(), 0.25)
trainer = twt.Trainer(tw.connect(engine="cpu"), model, lambda y, _: y.sum(), optimizer, x, x, progress=False)
trainer.step(x, x)
"""
    assert subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stdout == "0.75\n"


def test_a_dropped_trainer_frees_the_server_once_its_values_are_safe(session, usage, eventually):
    twins = Twins(session)
    twins.step()
    del twins.trainer
    gc.collect()
    twt.load(session, nn.Identity(), X)
    gc.collect()
    eventually(lambda: session.wait() or not usage(session.id)["tensors"])
    twins.check()


def test_a_result_refuses_a_gradient_and_otherwise_is_a_plain_tensor(session):
    model, x, head = nn.Linear(4, 4), X.clone().requires_grad_(), nn.Linear(4, 1)
    remote = twt.load(session, model, X)

    def stored(result):
        (buffer := torch.zeros(3, 4))[:] = result
        return buffer

    def added_to_a_view(result):
        (buffer := torch.zeros(4, 4))[1:].add_(result)
        return buffer

    for loss in (
        lambda: checkpoint(torch.tanh, remote(x), use_reentrant=True) + x,  # a custom autograd.Function
        lambda: torch.as_tensor(remote(x), dtype=torch.float64) + x,
        lambda: torch.autograd.functional.jacobian(remote, X),
        lambda: head(added_to_a_view(remote(X))),
        lambda: head(torch.fft.fft(remote(X)).abs()),
        lambda: remote(x) + x,
        lambda: head(remote(X).T.T.tanh()),
        lambda: stored(remote(x)) * x,
        lambda: remote(x),
    ):
        with pytest.raises(tw.Unimplemented, match="needs a gradient through a model that ran on a server"):
            loss().sum().backward()
    np.testing.assert_allclose(remote(x).softmax(1).numpy(), model(x).softmax(1).detach(), rtol=1e-5)
    torch.testing.assert_close(remote(X), model(X))
    assert type(saved(remote(X))) is type(copy.deepcopy(remote(X))) is torch.Tensor
    assert (repr(remote(X) * 0), f"{remote(X).sum() * 0:.1f}".strip("-")) == (repr(remote(X).detach() * 0), "0.0")
    with torch.no_grad():
        features = remote(X)
    head(features + remote(x).detach() + remote(x).argmax()).sum().backward()
    model.requires_grad_(False)
    head(remote(X)).sum().backward()
    assert head.bias.grad == 6


def test_a_result_serves_as_a_constant_of_a_loss(session):
    model, target = mlp(), twt.load(session, mlp(), X)(X)
    expected = F.mse_loss(model(X), target)
    trainer = twt.Trainer(session, model, lambda output, _: F.mse_loss(output, target), sgd(model), X, X)
    assert_close(trainer.step(X, X), expected)


def test_inputs_that_the_model_changes_come_back(session):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3))
    trainer = trainer_for(session, model, F.cross_entropy, sgd(model), (X, torch.arange(3)))
    remote = twt.load(session, model, X)
    for run in (remote, lambda x: trainer.step(x, torch.arange(3))):
        for x in (X.clone(), X.numpy().copy(), session.upload(X)):
            run(x)
            np.testing.assert_array_equal(x, X.relu())


def test_manual_seed_repeats_dropout(connect):
    model, x = nn.Dropout(0.5), torch.ones(64)
    draws = []
    for seed in (1, 1, 2):
        remote = twt.load(connect(), model, x)
        torch.manual_seed(seed)
        draws.append(torch.stack([remote(x), remote(x)]))
        torch.manual_seed(seed)
        assert torch.equal(remote(x), draws[-1][0])
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])
    assert not torch.equal(*draws[0])
