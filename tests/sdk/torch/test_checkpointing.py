"""Gradient checkpointing gives the same steps in less memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tensorwire_engine.compiler.fusion import CPU, GPU
from tensorwire_engine.lowering import program as lowering
from tests.sdk.torch.comparing import assert_close, called, check_training, sgd, trainer_for
from tests.sdk.torch.models import text

pytestmark = pytest.mark.slow


class Blocks(nn.Module):
    def __init__(self, count, dropout=0.0):
        super().__init__()
        self.run = lambda block, x: block(x)
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 8))
                for _ in range(count)
            )
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + self.run(block, x)
        return x


def batch(rows=256):
    return torch.randn(rows, 8), torch.randint(8, (rows,))


def trained(connect, model, loss_fn, inputs, **options):
    """The loss and the weights after a step, and the bytes of the scratchpad."""
    session, model = connect(), copy.deepcopy(model)
    trainer = trainer_for(session, model, loss_fn, sgd(model), inputs, **options)
    torch.manual_seed(1)
    results = called(trainer.step, inputs).item(), trainer.state_dict()
    return (torch.tensor(results[0]), results[1]), max(own.scratchpad_bytes for own in session._built.values())


@pytest.mark.parametrize(("is_reentrant", "costs"), [(False, GPU), (True, CPU)])
def test_a_step_with_dropout_is_the_same_in_less_memory(connect, monkeypatch, is_reentrant, costs):
    monkeypatch.setattr(lowering, "CPU", costs)
    model, inputs = Blocks(6, dropout=0.3), batch()
    expected, plain_bytes = trained(connect, model, F.cross_entropy, inputs)
    model.run = lambda block, x: checkpoint(block, x, use_reentrant=is_reentrant)
    results, saving_bytes = trained(connect, model, F.cross_entropy, inputs)
    assert_close(results, expected)
    assert saving_bytes < 0.4 * plain_bytes


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested_regions_and_one_whose_arguments_need_no_gradient(session):
    class Model(Blocks):
        def forward(self, x):
            x = checkpoint(self.stem, x, use_reentrant=True)
            return checkpoint(lambda x: checkpoint_sequential(self.blocks, 2, x, False).sin(), x, use_reentrant=False)

    check_training(session, Model(3), F.cross_entropy, [batch(5), batch(7)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_hugging_face_model(connect, family, dtype):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, bos_token_id=1, eos_token_id=1, **sizes)
    model, inputs = transformers.AutoModelForCausalLM.from_config(config).train(), text(16, 12, "tokens")
    expected, plain_bytes = trained(connect, model, None, inputs, dtype=dtype)
    model.gradient_checkpointing_enable()
    results, saving_bytes = trained(connect, model, None, inputs, dtype=dtype)
    assert_close(results, expected, 5e-2 if dtype else 1e-4)
    assert saving_bytes < 0.6 * plain_bytes
