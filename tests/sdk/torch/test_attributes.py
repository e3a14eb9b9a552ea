"""Changes to the Python state that a model reads reach the server, and other changes cost no export."""

import os
import random
import sys
from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tensorwire as tw
import tensorwire.torch as twt
from tests.sdk.torch.comparing import assert_close

pytestmark = pytest.mark.slow

OFFSET = BIAS = 0.0
X = torch.tensor([[1.0, -2.0], [0.5, 3.0]])


class Scaled(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.activation = nn.LeakyReLU(0.1)
        self.config, self.options = Namespace(gain=1.0, epoch=0), SimpleNamespace(shift=[0.0])
        self.table, self.array, self.history = torch.ones(2), np.ones(2, np.float32), []

    def forward(self, x):
        x = self.activation(x) ** self.power * self.config.gain + self.options.shift[0] + OFFSET
        return (x * self.table + torch.from_numpy(self.array)) * getattr(self, "late", 1)


def test_what_the_model_reads_is_followed(session, monkeypatch):
    model, hooks = Scaled(), []
    remote = twt.load(session, model, X)
    changes = [
        lambda: setattr(model.activation, "negative_slope", 0.5),
        lambda: vars(model.config).update(gain=2.0),
        lambda: model.options.shift.insert(0, 3.0),
        lambda: monkeypatch.setitem(globals(), "OFFSET", 1.0),
        lambda: monkeypatch.setattr(Scaled, "power", 2),
        lambda: model.array.fill(4),
        lambda: model.table.data.mul_(3),
        lambda: setattr(model, "late", -1),
        lambda: hooks.append(model.activation.register_forward_hook(lambda module, args, result: result * 5)),
        lambda: hooks.pop().remove(),
    ]
    for change in changes:
        before = model(X)
        change()
        assert not torch.equal(model(X), before)
        assert_close(remote(X), model(X))


class Settings:
    gain = shift = 1.0
    epoch = 0


class Table:
    def __getitem__(self, index):
        return Settings.shift


class Parent(nn.Module):
    def forward(self, x):
        return x + OFFSET


class Child(Parent):
    scale = 1.0

    def __init__(self):
        super().__init__()
        self.settings, self.table, self.source = Settings, Table(), sys.modules[__name__]

    @classmethod
    def scaled(cls, x):
        return x * cls.scale

    def forward(self, x):
        x = self.scaled(super().forward(x)) * self.settings.gain + self.table[0] + self.source.BIAS
        return x + len(os.environ.get("TENSORWIRE_TEST_PADDING", ""))


def test_members_of_classes_and_python_modules_are_followed(session, monkeypatch, exports):
    model = Child()
    remote = twt.load(session, model, X)
    monkeypatch.setattr(Settings, "epoch", 1)
    assert_close(remote(X), model(X))
    assert len(exports) == 1
    module = sys.modules[__name__]
    for owner, name in (
        (Settings, "gain"),
        (Settings, "shift"),
        (Child, "scale"),
        (module, "OFFSET"),
        (module, "BIAS"),
    ):
        monkeypatch.setattr(owner, name, 3.0)
        assert_close(remote(X), model(X))
    monkeypatch.setenv("TENSORWIRE_TEST_PADDING", "abc")
    assert_close(remote(X), model(X))


def test_other_changes_and_earlier_values_cost_no_export(session, exports):
    model = Scaled()
    remote = twt.load(session, model, X)
    for step, gain in enumerate((1.0, 2.0, float("1"), 2.0)):
        model.config.gain, model.config.epoch, model.steps = gain, step, step
        model.history.append(step)
        assert_close(remote(X), model(X))
    assert len(exports) == 2
    for _ in range(3):  # the first change makes the tensor an input
        model.table += 1
        assert_close(remote(X), model(X))
    assert len(exports) == 3


def test_a_loss_follows_its_closure_and_its_attributes(session):
    model, criterion, weight = nn.Linear(2, 2), nn.CrossEntropyLoss(), 1.0

    def loss_fn(output, labels):
        return weight * criterion(output, labels)

    labels = torch.arange(2)
    trainer = twt.Trainer(session, model, loss_fn, torch.optim.SGD(model.parameters(), 0.1), X, labels)
    for weight, criterion.label_smoothing in ((2.0, 0.0), (2.0, 0.3)):  # noqa: B007
        expected = loss_fn(model(X), labels)
        assert_close(trainer.step(X, labels), expected)


class Stateful(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.count, self.total, self.generator = body, 0, torch.zeros(2), np.random.default_rng(0)
        self.schedule = iter(range(100))

    def forward(self, x):
        return self.body(self, x)


def counting(self, x):
    self.count += 1
    return x * self.count


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (counting, "changes count"),
        (lambda self, x: x * next(self.schedule), "reads the iterator schedule"),
        (lambda self, x: x * random.random(), "draws from random"),
        (lambda self, x: x * np.random.rand(), "draws from numpy.random"),  # noqa: NPY002
        (lambda self, x: x * self.generator.random(), "draws from a Generator"),
    ],
)
def test_python_that_differs_at_each_call_is_refused(session, body, message):
    with pytest.raises(tw.Unimplemented, match=f"{message} at each call"):
        twt.load(session, Stateful(body), X)


def test_a_cache_is_accepted_and_a_plain_tensor_may_be_updated(session):
    def body(self, x):
        self.count = max(self.count, 2)
        return self.total.add_(x[0]) * self.count

    model, twin = Stateful(body), Stateful(body)
    remote = twt.load(session, model, X)
    for _ in range(2):
        assert_close(remote(X), twin(X))
    assert_close(model.total, twin.total)
