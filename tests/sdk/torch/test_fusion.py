"""How many steps whole models take once they are fused as for a GPU, and which spelled-out attention becomes one op."""

import copy
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorwire.torch as twt
from tensorwire_engine.compiler.fusion import GPU
from tensorwire_engine.lowering import IMPLEMENTATIONS
from tensorwire_engine.lowering import program as lowering

from . import models
from .comparing import assert_close, called, local_step, sgd, trainer_for

pytestmark = pytest.mark.slow


@pytest.fixture
def steps(monkeypatch):
    """Gives the kinds of the main ops of the largest program that the server has built."""
    built, build = [], lowering.program

    def noting(op, plan):
        build(op, plan)
        built.append(Counter(stage.operation.descriptor.kind for stage in plan.outline.stages))

    monkeypatch.setattr(lowering, "CPU", GPU)
    monkeypatch.setitem(IMPLEMENTATIONS, "program", [IMPLEMENTATIONS["program"][0]._replace(build=noting)])
    return lambda: max(built, key=Counter.total)


def assert_trains_alike(session, model, loss_fn, batch):
    """One step in bf16 has the loss and the gradient of a local one in f32."""
    local, before = copy.deepcopy(model), copy.deepcopy(dict(model.named_parameters()))
    trainer = trainer_for(session, model, loss_fn, sgd(model), batch, dtype=torch.bfloat16)
    assert_close(called(trainer.step, batch), local_step(local, loss_fn, sgd(local), batch), 0.02)
    states = trainer.state_dict(), local.state_dict()
    ours, theirs = (torch.cat([(state[name] - old).flatten() for name, old in before.items()]) for state in states)
    assert F.cosine_similarity(ours, theirs, 0) > 0.99


@pytest.mark.parametrize(("name", "most"), [("bert", 60), ("llama", 53), ("resnet", 39)])
@pytest.mark.sample(every=2)
def test_a_training_step_has_few_steps(connect, steps, name, most):
    torch.manual_seed(0)
    model, loss_fn, batch = {
        "bert": lambda: (models.bert(), None, models.text(3, 6, "classes")),
        "llama": lambda: (models.llama(), None, models.text(3, 6, "tokens")),
        "resnet": lambda: (models.resnet(), F.cross_entropy, models.images(6)),
    }[name]()
    assert_trains_alike(connect(engine="numpy"), model, loss_fn, batch)
    assert steps().total() <= most, steps()


class Spelled(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.project, self.bias, self.masked = nn.Linear(8, 24), nn.Parameter(torch.randn(5, 5)), masked
        self.register_buffer("allowed", torch.ones(1, 1, 5, 5).tril())

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)
        scores = self.masked(self, query @ key.transpose(-2, -1) / math.sqrt(2))
        return F.softmax(scores, -1, dtype=torch.float32).to(value.dtype) @ value


MASKS = {
    "none": (lambda _, scores: scores, True),
    "filled": (lambda self, scores: scores.masked_fill(self.allowed == 0, -math.inf), True),
    "added": (lambda self, scores: scores * 0.5 + (self.allowed - 1) * 3, True),
    "learned": (lambda self, scores: scores + self.bias, False),
    "scaled after": (lambda self, scores: (scores + self.allowed) * 2, False),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sample(every=2)
def test_attention_that_is_spelled_out(connect, steps, name):
    torch.manual_seed(0)
    masked, is_fused = MASKS[name]
    batch = torch.randn(2, 3, 5, 8) * 2, torch.randn(2, 3, 5, 8)
    assert_trains_alike(connect(engine="numpy"), Spelled(masked), F.mse_loss, batch)
    assert (steps()["attention"], steps()["softmax"]) == ((2, 0) if is_fused else (0, 2))


def test_inference_fuses_a_learned_bias_and_a_mask(connect, steps):
    torch.manual_seed(0)
    model = Spelled(
        lambda self, scores: scores + self.bias + (1 - self.allowed) * torch.finfo(torch.float32).min
    ).eval()
    x = torch.randn(2, 3, 5, 8)
    with torch.no_grad():
        assert_close(twt.load(connect(engine="numpy"), model, x, dtype=torch.bfloat16)(x), model(x), 0.02)
    assert (steps()["attention"], steps()["softmax"]) == (1, 0)


def test_multihead_attention_copies_no_head(connect, steps):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, norm_first=True), torch.randn(5, 3, 16)
    assert_close(twt.load(connect(engine="numpy"), layer.eval(), x)(x), layer(x))
    assert steps() == {"layer_normalization": 2, "inner_product": 4, "attention": 1}
