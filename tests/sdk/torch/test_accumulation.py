"""Micro-batches of unequal sizes give the gradient that PyTorch gives for the whole batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorwire as tw
from tests.sdk.torch import models
from tests.sdk.torch.comparing import assert_close, called, local_step, trainer_for

pytestmark = pytest.mark.slow

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


def targets(labels):
    return F.one_hot(labels.clamp(min=0), 3).float()


def masked_mean(output, labels):
    mask = (labels >= 0).float()
    return (F.cross_entropy(output, labels, reduction="none") * mask).sum() / mask.sum().clamp(min=1)


def focal(output, labels):
    losses = F.cross_entropy(output, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def composite(model):
    def loss(output, labels):
        means = F.cross_entropy(output, labels, CLASS_WEIGHTS) + 0.3 * F.mse_loss(output, targets(labels))
        return means - output.tanh().sum() / 50 + 0.1 * model.weight.square().sum()

    return loss


LOSSES = {
    "cross-entropy": lambda _: nn.CrossEntropyLoss(label_smoothing=0.1),
    "nll with weights": lambda _: lambda output, labels: F.nll_loss(output.log_softmax(1), labels, CLASS_WEIGHTS),
    "bce": lambda _: lambda output, labels: F.binary_cross_entropy_with_logits(output, targets(labels)),
    "sum": lambda _: nn.CrossEntropyLoss(reduction="sum"),
    "sum over len": lambda _: lambda output, labels: (output - targets(labels)).square().sum() / len(output),
    "sum over the labels' len": lambda _: lambda output, labels: output.square().sum() / len(labels),
    "squeezed": lambda _: (
        lambda output, labels: F.mse_loss(output.squeeze(), targets(labels).squeeze()) + output.abs().mean()
    ),
    "batchmean": lambda _: (
        lambda output, labels: F.kl_div(output.log_softmax(1), targets(labels), reduction="batchmean")
    ),
    "mean, then sum": lambda _: lambda output, _: output.square().mean(0).sum(),
    "sum, then mean": lambda _: lambda output, _: output.square().sum(0).mean(),
    "masked mean": lambda _: masked_mean,
    "guarded against no labels": lambda _: lambda output, labels: F.cross_entropy(output, labels).nan_to_num(),
    "times a reciprocal count": lambda _: (
        lambda output, labels: (
            F.cross_entropy(output, labels, reduction="sum") * (1 / torch.maximum((labels >= 0).sum(), torch.tensor(1)))
        )
    ),
    "composite": composite,
    "trained factor": lambda model: lambda output, _: model.bias[0].exp() * (output.square().mean() + 2),
    "focal": lambda _: focal,
}


def check(session, model, loss, parts, whole):
    twin = copy.deepcopy(model)
    before = copy.deepcopy(model.state_dict())
    trainer = trainer_for(session, model, loss(model), torch.optim.SGD(model.parameters(), 0.1), parts[0])
    for _ in range(2):
        for part in parts[:-1]:
            called(trainer.accumulate, part)
        called(trainer.step, parts[-1])
        local_step(twin, loss(twin), torch.optim.SGD(twin.parameters(), 0.1), whole)
    moved = (
        torch.cat([(own[name] - before[name]).flatten() for name in before])
        for own in (model.state_dict(), twin.state_dict())
    )
    assert_close(*moved, 1e-4)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sample(every=2)
def test_losses(session, name):
    """The second micro-batch has no label at all."""
    x, labels = torch.randn(9, 4), torch.tensor([0, 2, -100, 1, 1, -100, -100, 2, 0])
    sizes = [5, 2, 1, 1]
    check(
        session, nn.Linear(4, 3), LOSSES[name], list(zip(x.split(sizes), labels.split(sizes), strict=True)), (x, labels)
    )


def test_a_sum_over_the_batch_that_is_divided_by_the_length_stays_a_sum(session):
    x, y = torch.randn(5, 6, 4), torch.randn(5, 6, 3)

    def loss(output, target):
        return (output - target).square().sum() / output.shape[1]

    check(session, nn.Linear(4, 3), lambda _: loss, [(x[:3], y[:3]), (x[3:], y[3:])], (x, y))


@pytest.mark.parametrize(
    ("rows", "divisor"),
    [(1, lambda output: 6), (1, lambda output: output.shape[1]), (2, lambda output: 4 + 0 * len(output)), (2, len)],
    ids=["a constant beside one row", "the length of one row", "a multiple of a fixed size", "a fixed size"],
)
def test_a_divisor_that_only_resembles_the_batch_size(session, rows, divisor):
    x, y = torch.randn(3 * rows, 6, 4), torch.randn(3 * rows, 6, 3)

    def loss(output, target):
        return (output - target).square().sum() / divisor(output)

    check(session, nn.Linear(4, 3), lambda _: loss, list(zip(x.split(rows), y.split(rows), strict=True)), (x, y))


@pytest.mark.parametrize("lengths", [(6, 1), (1, 6)])
def test_a_length_of_one_keeps_a_mean_over_tokens_apart_from_one_over_rows(session, lengths):
    model, parts = nn.Linear(4, 2), [(torch.randn(4, length, 4), torch.randn(4, length)) for length in lengths]
    terms = [lambda out, y: (out[..., 0] - y).square(), lambda out, y: (out[:, 0, 1] - y[:, 0]).square()]
    whole = sum(torch.cat([term(model(x), y).flatten() for x, y in parts]).mean() for term in terms)
    expected = model.weight.detach() - torch.autograd.grad(whole, model.weight)[0]
    loss, optimizer = lambda *own: sum(term(*own).mean() for term in terms), torch.optim.SGD(model.parameters(), 1)
    trainer = trainer_for(session, model, loss, optimizer, parts[0])
    trainer.accumulate(*parts[0])
    trainer.step(*parts[1])
    assert_close(model.weight.detach(), expected, 1e-4)


class TwoHeads(nn.ModuleDict):
    def forward(self, x, **labels):
        return sum(F.cross_entropy(self[name](x), own) for name, own in labels.items())


@pytest.mark.parametrize("first", [("tag", "label"), ("tag",)])
def test_micro_batches_with_other_terms_are_refused(session, first):
    model = TwoHeads({"tag": nn.Linear(4, 3), "label": nn.Linear(4, 3)})
    inputs = {"x": torch.randn(3, 4)} | {name: torch.arange(3) for name in first}
    other = {"x": inputs["x"], "label": torch.arange(3)}
    trainer = trainer_for(session, model, None, torch.optim.SGD(model.parameters(), 1), inputs)
    trainer.accumulate(**inputs)
    for call in (trainer.accumulate, trainer.step):
        with pytest.raises(tw.Unimplemented, match="other terms than the earlier ones"):
            call(**other)
    trainer.step(**inputs)
    trainer.accumulate(**other)
    assert trainer.step(**other).isfinite()


class WithOptionalInput(nn.ModuleList):
    def forward(self, x, labels, extra=None):
        return {"loss": F.cross_entropy(self[0](x) if extra is None else self[0](x) + self[1](extra), labels)}


def test_an_optional_input_leaves_a_head_the_same(session):
    model = WithOptionalInput([nn.Linear(4, 3), nn.Linear(2, 3, bias=False)])
    x, labels, extra = torch.randn(5, 4), torch.arange(5) % 3, F.pad(torch.randn(3, 2), (0, 0, 0, 2))
    parts = [{"x": x[:3], "labels": labels[:3], "extra": extra[:3]}, {"x": x[3:], "labels": labels[3:]}]
    check(session, model, lambda _: None, parts, {"x": x, "labels": labels, "extra": extra})


def dice(output, labels):
    predicted, wanted = output.sigmoid(), targets(labels)
    return (1 - 2 * (predicted * wanted).sum(0) / (predicted + wanted).sum(0)).sum()


MIXING = {
    "Dice for each class": dice,
    "Dice at a fixed batch size": lambda output, labels: dice(output[: len(output)], labels),
    "root of a mean": lambda output, labels: F.mse_loss(output, targets(labels)).sqrt(),
    "largest of each column": lambda output, _: output.max(0).values.sum(),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_loss_that_mixes_samples_is_averaged_by_batch_size(session, name):
    """That is the gradient of PyTorch's usual accumulation loop."""
    model, loss, x, labels = nn.Linear(4, 3), MIXING[name], torch.randn(7, 4), torch.arange(7) % 3
    parts = list(zip(x.split([5, 2]), labels.split([5, 2]), strict=True))
    (expected,) = torch.autograd.grad(sum(loss(model(a), b) * len(a) / 7 for a, b in parts), model.weight)
    before = model.weight.detach().clone()
    trainer = trainer_for(session, model, loss, torch.optim.SGD(model.parameters(), 1), parts[0])
    trainer.accumulate(*parts[0])
    trainer.step(*parts[1])
    assert_close(before - model.weight, expected, 1e-4)


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.sample(every=2)
def test_hugging_faces_own_loss(session, is_counted):
    whole = models.text(5, 6, "tokens")
    count = {"num_items_in_batch": (whole["labels"][:, 1:] != -100).sum()} if is_counted else {}
    parts = [{name: own[rows] for name, own in whole.items()} | count for rows in (slice(2), slice(2, 5))]
    assert len({int(own["attention_mask"].sum()) for own in parts}) == 2
    check(session, models.gpt2(), lambda _: None, parts, whole)
