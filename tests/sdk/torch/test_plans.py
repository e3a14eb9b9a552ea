"""What imported models cost on the server: fused ops under autocast, and memory that is linear in a loop's steps."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorwire.torch as twt
from tensorwire_engine.lowering import program as lowering

from . import models
from .comparing import check_training


@pytest.fixture
def planned(monkeypatch):
    """Gives the nodes of the largest program that the server has planned."""
    plans, plan = [], lowering.plan_program
    monkeypatch.setattr(lowering, "plan_program", lambda program: plans.append(plan(program)) or plans[-1])
    return lambda: max((own.nodes for own in plans), key=len)


def test_autocast_keeps_fused_ops_and_casts_no_weight_at_run_time(session, planned):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.gain = nn.Linear(8, 8), nn.Parameter(torch.ones(8))

        def forward(self, x):
            h = self.up(x)
            h = 0.5 * h * (1 + torch.tanh(0.7978845608028654 * (h + 0.044715 * h.pow(3))))
            h = self.gain * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))
            keys = h[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, 5, 8)
            return F.scaled_dot_product_attention(torch.cat([x, x], 1), keys, keys)

    with torch.no_grad():
        twt.load(session, Block().eval(), torch.randn(2, 2, 5, 8), dtype=torch.bfloat16)
    ops = {node.op.kind: node.op for node in planned()}
    assert Counter(node.op.kind for node in planned())["reorder"] <= 4  # of the activations
    assert ops.keys() == {"inner_product", "eltwise", "layer_normalization", "concat", "attention", "reorder"}
    assert ops["eltwise"].algorithm == "gelu_tanh"
    assert (ops["inner_product"].weights.dtype, ops["inner_product"].bias.dtype) == ("bf16", "f32")
    assert (ops["attention"].key.dims[1], ops["attention"].key.dtype) == (2, "bf16")


def test_the_loss_reads_its_logits_narrow(session, planned):
    def loss(logits, labels):
        return F.cross_entropy(logits.float().view(-1, 3), labels.view(-1))

    model, inputs, labels = models.mlp(), torch.randn(2, 7, 4), torch.randint(3, (2, 7))
    twt.Trainer(session, model, loss, torch.optim.SGD(model.parameters(), 0.1), inputs, labels, dtype=torch.bfloat16)
    assert [node.op.src.dtype for node in planned() if node.op.kind == "cross_entropy"] == ["bf16", "bf16"]


def test_loops_over_steps(session, planned):
    steps, width = 20, 32

    class Loops(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, steps, width))

        def forward(self, x):
            x = x * self.weight
            out = torch.zeros_like(x)
            for t, (step, part) in enumerate(zip(x.unbind(1), (2 * x).split(1, 1), strict=True)):
                out[:, t] = torch.tanh(out[:, t - 1] + step * part[:, 0])
            return out

    check_training(session, Loops(), F.mse_loss, [(torch.randn(2, steps, width), torch.randn(2, steps, width))])
    sizes = [value.desc.size_bytes for node in planned() for value in node.writes.values()]
    assert sum(size > 2 * 2 * width * 4 for size in sizes) < steps  # few ops write more than a step's worth
