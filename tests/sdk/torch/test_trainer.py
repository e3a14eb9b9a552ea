"""The trainer, step by step beside local PyTorch."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import tensorwire as tw
import tensorwire.torch as twt
from tests.sdk.torch.comparing import assert_close, local_step, sgd, trainer_for
from tests.sdk.torch.models import mlp, points

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Detected call")]


class Twins:
    """A model that trains on the server, and its copy that trains here."""

    def __init__(self, session, model, optimizer, loss_fn=F.cross_entropy, head_start=0, **options):
        self.models = model, copy.deepcopy(model)
        self.optimizers = [optimizer(own) for own in self.models]
        self.loss_fn, self.max_grad_norm = loss_fn, options.get("max_grad_norm")
        for batch in [points() for _ in range(head_start)]:
            for pair in zip(self.models, self.optimizers, strict=True):
                local_step(pair[0], loss_fn, pair[1], batch)
        self.trainer = trainer_for(session, model, loss_fn, self.optimizers[0], points(), **options)

    def step(self, batch=None):
        batch = batch or points()
        expected = local_step(self.models[1], self.loss_fn, self.optimizers[1], batch, self.max_grad_norm)
        assert_close(self.trainer.step(*batch), expected)
        assert_close(self.trainer.state_dict(), self.models[1].state_dict())


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.03, "weight_decay": 0.3}, {"params": model[-1].parameters()}]


@pytest.mark.parametrize(
    ("optimizer", "cycles"),
    [
        (lambda model: SGD(groups(model), 0.1, 0.9, nesterov=True), True),
        (lambda model: SGD(groups(model), 0.1, 0.8, dampening=0.3, maximize=True), False),
        (lambda model: Adam(groups(model), 0.01, (0.8, 0.5), amsgrad=True), True),
        (lambda model: AdamW(groups(model), 0.01), True),
    ],
)
def test_optimizers_with_groups_and_schedulers(session, optimizer, cycles):
    """A cycle changes the momentum too, so after a step of the primitive, the update is spelled out."""
    twins = Twins(session, mlp(), optimizer)
    schedulers = [OneCycleLR(own, [0.1, 0.2], 8) if cycles else StepLR(own, 2, 0.5) for own in twins.optimizers]
    for _ in range(7):
        twins.step()
        for scheduler in schedulers:
            scheduler.step()
    assert len(session._built) <= 4


def test_a_step_is_one_request_and_a_failed_one_changes_nothing(proxied, proxy):
    twins = Twins(proxied, nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), adam, head_start=2)
    x, labels = points()
    with pytest.raises(tw.IndexOutOfRange):
        twins.trainer.step(x, labels + 3).item()
    twins.step()
    proxy.seen.clear()
    twins.trainer.step(x, labels).item()
    assert len(proxy.seen) == 1


def adam(model):
    return AdamW(model.parameters(), 0.01)


def test_frozen_and_unused_parameters_stay_and_count_their_own_steps(session):
    model = mlp()
    model[0].requires_grad_(False)
    model.register_parameter("unused", nn.Parameter(torch.ones(2)))
    twins = Twins(session, model, adam)
    for step in range(4):
        twins.step()
        for own in twins.models:
            own[0].requires_grad_(step > 0)


def test_no_gradient_passes_no_grad_detach_or_data(session):
    class Teacher(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                target = F.linear(x, self.weight).tanh()
            return F.linear(x, self.weight) * target + F.linear(x, self.weight.data, self.bias.detach() * self.bias)

    Twins(session, Teacher(4, 3), sgd, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))).step()


def test_backward_drops_what_forward_dropped(session):
    """The loss is linear in the weights, so it is their product with its gradient."""
    model, ones = nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout(0.5)), torch.ones(1)
    trainer = twt.Trainer(session, model, lambda output, _: output.sum(), SGD(model.parameters(), 1), ones, ones)
    before = model[0].weight.clone()
    loss = trainer.step(ones, ones)
    gradient = (before - model[0].weight).round()
    assert gradient.unique().tolist() == [0, 2]
    assert_close(loss, (before * gradient).sum())


def test_micro_batches_are_averaged_and_then_clipped(session):
    twins = Twins(session, mlp(), sgd, max_grad_norm=0.1)
    trainer, local, optimizer = twins.trainer, twins.models[1], twins.optimizers[1]
    for count in (3, 2):
        batches = [points() for _ in range(count)]
        losses = [*(trainer.accumulate(*batch) for batch in batches[1:]), trainer.step(*batches[0])]
        expected = [F.cross_entropy(local(x), labels) for x, labels in (*batches[1:], batches[0])]
        optimizer.zero_grad()
        (sum(expected) / count).backward()
        norm = nn.utils.clip_grad_norm_(local.parameters(), 0.1)
        optimizer.step()
        assert_close(losses, expected)
        assert 0.1 < trainer.grad_norm() == pytest.approx(norm.item(), rel=1e-5)
        assert_close(trainer.state_dict(), local.state_dict())
    twins.step()


def test_a_resumed_run_repeats_the_uninterrupted_one(connect, tmp_path):
    def start():
        model, session = mlp(nn.BatchNorm1d(6), nn.Dropout(0.3)), connect()
        optimizer = adam(model)
        return model, optimizer, trainer_for(session, model, F.cross_entropy, optimizer, points())

    (model, optimizer, trainer), batches, path = start(), [points() for _ in range(4)], tmp_path / "run.safetensors"
    for batch in batches[:2]:
        trainer.step(*batch)
    optimizer.param_groups[0]["lr"] = 0.05
    trainer.save(path, metadata={"epoch": "1"})
    losses = [trainer.step(*batch) for batch in batches[2:]]
    *_, resumed = start()
    assert resumed.resume(path) == {"epoch": "1"}
    assert_close([resumed.step(*batch) for batch in batches[2:]], losses, 0)
    assert_close(resumed.state_dict(), trainer.state_dict(), 0)

    model.load_state_dict(trainer.state_dict())
    x, labels = points()
    assert_close(trainer.evaluate(x, labels), F.cross_entropy(copy.deepcopy(model).eval()(x), labels))
    assert model.training


def test_a_version_1_checkpoint_resumes(session):
    """The file is from two steps of this run."""
    model, batch = nn.Linear(2, 2), (torch.tensor([[1.0, -2], [0.5, 3]]), torch.arange(2))
    twin = copy.deepcopy(model)
    twin.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    optimizer, twin_optimizer = adam(model), adam(twin)
    trainer = trainer_for(session, model, F.cross_entropy, optimizer, batch)
    trainer.resume(Path(__file__).parents[1] / "golden" / "trainer-version-1.safetensors")
    for _ in range(2):
        local_step(twin, F.cross_entropy, twin_optimizer, batch)
    assert_close(model.state_dict(), twin.state_dict(), 1e-4)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_close(
            *(dict(sorted(own.items())) for own in (optimizer.state[ours], twin_optimizer.state[theirs])), 1e-4
        )


def test_a_checkpoint_that_does_not_fit_changes_nothing(session, tmp_path):
    twins, other, path = Twins(session, mlp(), sgd), nn.Sequential(nn.Linear(4, 3)), tmp_path / "run.safetensors"
    trainer_for(session, other, F.cross_entropy, sgd(other), points()).save(path)
    with pytest.raises(tw.InvalidArguments, match=r"model.0.weight is \[3, 4\] in the checkpoint, but \[6, 4\] here"):
        twins.trainer.resume(path)
    session.save(path, {"w": session.upload([1.0])})
    with pytest.raises(tw.InvalidArguments, match="no checkpoint of a Trainer"):
        twins.trainer.resume(path)
    twins.step()
    twins.trainer.accumulate(*points())
    with pytest.raises(tw.InvalidArguments, match="would lose the gradients"):
        twins.trainer.save(path)


def test_parameters_that_a_closure_holds_are_the_trained_ones(session):
    def penalized(model):
        held = list(model.parameters())
        return lambda output, labels: F.cross_entropy(output, labels) + sum(own.square().sum() for own in held)

    model, batch = mlp(), points()
    local = copy.deepcopy(model)
    trainer, optimizer = trainer_for(session, model, penalized(model), sgd(model), batch), sgd(local)
    for _ in range(2):
        assert_close(trainer.step(*batch), local_step(local, penalized(local), optimizer, batch))


def test_tensors_that_share_memory_are_refused_only_if_they_overlap(session):
    model, flat = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4, 4)
    model[0].weight, model[1].weight = map(nn.Parameter, flat)
    Twins(session, model, sgd).step()
    view = flat[1, 3]
    with pytest.raises(tw.Unimplemented, match=r"model\.1\.weight and .* share memory"):
        trainer_for(session, model, lambda output, _: (output * view).sum(), sgd(model), points())
    model[1].weight = nn.Parameter(model[0].weight.t())
    with pytest.raises(tw.Unimplemented, match=r"model\.0\.weight and model\.1\.weight share memory"):
        trainer_for(session, model, F.cross_entropy, sgd(model), points())


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_hooks_that_would_not_run_are_refused(session):
    twins = Twins(session, mlp(), sgd)
    weight, optimizer = twins.models[0][0].weight, twins.optimizers[0]
    of_weight = weight.register_hook, weight.register_post_accumulate_grad_hook
    for add in (*of_weight, optimizer.register_step_post_hook, twins.models[0][0].register_backward_hook):
        with add(print), pytest.raises(tw.Unimplemented, match="has a hook"):
            twins.trainer.step(*points())
    twins.step()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def clamping(output, labels):
    output.data.clamp_(-1, 1)
    return F.cross_entropy(output, labels)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"optimizer": lambda model: sgd(mlp())}, tw.InvalidArguments, "neither the model's"),
        ({"loss_fn": lambda output, _: output}, tw.InvalidArguments, r"one element, got torch.float32 \[5, 3\]"),
        ({"loss_fn": lambda output, _: output.sum().detach()}, tw.InvalidArguments, "depends on none"),
        ({"loss_fn": lambda output, _: Reversed.apply(output).sum()}, tw.Unimplemented, "Function.*Reversed"),
        ({"loss_fn": clamping}, tw.Unimplemented, "calls clamp_"),
        ({"loss_fn": lambda output, _: output.sum() * output.exp().detach_().sum()}, tw.Unimplemented, "detach_"),
        ({"loss_fn": lambda output, _: torch.autograd.grad(output.sum(), output)}, tw.Unimplemented, "gradient itself"),
        ({"loss_fn": None}, tw.InvalidArguments, "example_target"),
        ({"dtype": torch.float16}, tw.Unimplemented, "train with torch.bfloat16"),
    ],
)
def test_refusals(session, change, error, message):
    model, (x, labels), options = mlp(), points(), {"loss_fn": F.cross_entropy, "optimizer": sgd} | change
    options["optimizer"] = options["optimizer"](model)
    with pytest.raises(error, match=message):
        twt.Trainer(session, model, example_inputs=x, example_target=labels, **options)
