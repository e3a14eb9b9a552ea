"""A batch that is split gives PyTorch's answer for the whole batch, or is refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tensorwire as tw
from tests.sdk.torch.comparing import assert_close, check_training, sgd, trainer_for


class Flattening(nn.Linear):
    """Its `len` fixes the batch size in an export."""

    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def batch(rows, *length):
    return torch.randn(rows, *length, 4), torch.randn(rows, *length, 4)


def squares(out, y):
    return (out - y).square()


def focal(out, y):
    losses = F.cross_entropy(out, y.argmax(1), reduction="none")
    return ((1 - (-losses).exp()) * losses).mean()


def tokens(out, y, reduction="mean"):
    return F.cross_entropy(out.flatten(0, 1), y.argmax(2).flatten(), reduction=reduction)


SPLITTABLE = {
    "a constant like the rows": (Flattening, lambda out, y: squares(out, y).mean() + 0.5 * out.sum(), [batch(4)]),
    "a constant like one row": (nn.Linear, lambda out, y: squares(out, y).sum() / 4, [batch(2), batch(3)]),
    "a constant and the rows": (nn.Linear, lambda out, y: 0.5 * squares(out, y).sum() / len(y), [batch(4), batch(3)]),
    "a length": (nn.Linear, lambda out, y: squares(out, y).sum() / y.shape[1], [batch(4, 3), batch(2, 3)]),
    "sums without a gradient": (nn.Linear, lambda out, y: out.sum() + y.exp().sum() + 0.9 * y.numel(), [batch(5)]),
    "unreduced cross-entropy": (nn.Linear, focal, [batch(5)]),
    "a label for each row": (nn.Linear, lambda out, y: out[torch.arange(y.shape[0]), y.argmax(1)].mean(), [batch(5)]),
    "a mean for each column": (nn.Linear, lambda out, y: 2 * squares(out, y).mean(0).sum(), [batch(5)]),
    "one order": (nn.Linear, lambda out, y: F.mse_loss(out.T.flatten().tanh(), y.T.flatten()), [batch(5)]),
    "time-major tokens": (nn.Linear, lambda out, y: tokens(out.transpose(0, 1), y.transpose(0, 1)), [batch(4, 3)]),
    "tokens over the labels' len": (nn.Linear, lambda out, y: tokens(out, y, "sum") / len(y), [batch(4, 3)]),
    "twin inputs": (nn.Linear, lambda out, y: squares(*torch.cat([out, y]).tanh().chunk(2)).mean(), [batch(5)]),
}


@pytest.mark.sample(every=len(SPLITTABLE))
@pytest.mark.parametrize("name", SPLITTABLE)
def test_sums_and_means_are_told_apart(sessions, name):
    layer, loss_fn, batches = SPLITTABLE[name]
    check_training(sessions(2), layer(4, 4), loss_fn, batches)


@pytest.mark.exhaustive
def test_a_short_batch_leaves_a_session_idle_if_the_model_fails_on_one_row(sessions, caplog):
    def loss_fn(out, y):
        return F.binary_cross_entropy_with_logits(out.squeeze(), y[:, 0].sigmoid())

    check_training(sessions(2), nn.Linear(4, 1), loss_fn, [batch(4), batch(3), batch(2)])
    assert caplog.text.count("leave sessions idle") == 1


def test_sync_batch_norm_is_refused(sessions):
    with pytest.raises(tw.Unimplemented, match="SyncBatchNorm"):
        trainer_for(sessions(2), model := nn.SyncBatchNorm(4), F.mse_loss, sgd(model), batch(4))


RELATING = {
    "chosen and rejected halves": (lambda out, y: out[: y.shape[0] // 2].sum() - out.sum(), "slice.Tensor works along"),
    "mixup": (lambda out, y: F.mse_loss(out, y.flip(0)), "flip.default works along"),
    "shifted rows": (lambda out, y: F.mse_loss(out, y.roll(1, 0)), "works along"),
    "ranking": (lambda out, y: (out.log_softmax(0) * y).mean(), "softmax.default works along"),
    "hard examples": (lambda out, y: squares(out, y).sum(1).sort().values[-1], "sort.default works along"),
    "hard pixels": (lambda out, y: squares(out, y).flatten().topk(3).values.mean(), "topk.default works along"),
    "rows picked by value": (lambda out, y: out[y.argmax(1) % 2].mean(), "index.Tensor works along"),
    "centred rows": (lambda out, y: F.mse_loss(out - out.mean(0), y), "depends on aten.mean.dim of the whole batch"),
    "halves by a view": (lambda out, y: out.view(2, -1).prod(0).mean(), "cuts it into parts"),
    "positions": (lambda out, y: F.mse_loss(out + torch.eye(64, 4)[: y.shape[0]], y), "depend on its position"),
    "weights by position": (lambda out, y: (out.T * torch.linspace(0, 1, y.shape[0])).mean(), "depend on its position"),
    "positions from Python": (lambda out, y: (out.T * torch.tensor(range(len(y)))).mean(), "on its position"),
    "positions from a scan": (lambda out, y: (out * torch.ones_like(y).cumsum(0)).mean(), "on its position"),
    "the first tokens": (lambda out, y: out.flatten()[: y.shape[0]].mean(), "slice.Tensor works along"),
    "every other row": (lambda out, y: out.T.where(torch.arange(y.shape[0]) % 2 == 0, 0).mean(), "on its position"),
    "the batch size in a row": (lambda out, y: F.mse_loss(out / y.shape[0], y), "depend on the batch size"),
    "a fixed size in a row": (lambda out, y: F.mse_loss(out / len(y), y), "depend on the batch size"),
    "a shift of all tokens": (lambda out, y: F.mse_loss(out.flatten()[:-1], y.flatten()[1:]), "slice.Tensor works"),
    "tokens picked by value": (lambda out, y: out.flatten()[(y > 0).long()].mean(), "index.Tensor works along"),
    "a test of all rows": (lambda out, y: out.where((y > 2).any(), out / 2).mean(), "of the whole batch"),
    "a norm of all rows": (lambda out, y: F.mse_loss(F.layer_norm(out, out.shape), y), "layer_norm.default works"),
    "an instance of all rows": (lambda out, y: F.mse_loss(F.instance_norm(out.T[None]), y.T[None]), "works along"),
    "a window over rows": (lambda out, y: F.avg_pool1d(out.T[None], 3, 1, 1).mean(), "works along"),
    "two orders": (lambda out, y: F.mse_loss(out.T.flatten(), y.flatten()), "time-major operand|cuts it into"),
    "Dice": (lambda out, y: 1 - (out.sigmoid() * y).sum() / (out.sigmoid() + y).sum(), "no sum or mean over rows"),
    "the root of a mean": (lambda out, y: F.mse_loss(out, y).sqrt(), "no sum or mean over rows"),
    "contrastive": (lambda out, y: F.cross_entropy(out @ y.T, torch.arange(len(y))), "pairs each row"),
}


@pytest.mark.sample(every=len(RELATING) * 2 - 1)
@pytest.mark.parametrize("rows", [8, 2])
@pytest.mark.parametrize("name", RELATING)
def test_a_loss_that_relates_rows_is_refused(sessions, name, rows):
    (loss_fn, words), model = RELATING[name], nn.Linear(4, 4)
    with pytest.raises(tw.Unimplemented, match=words):
        trainer_for(sessions(2), model, loss_fn, sgd(model), batch(rows))


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", [2, 6])
@pytest.mark.parametrize(
    ("layer", "loss_fn", "words"),
    [
        (lambda: nn.GRU(4, 4), lambda out, y: F.mse_loss(out[0], y), "a recurrent layer"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0), F.mse_loss, "an attention layer"),
    ],
)
def test_time_major_inputs_are_refused(sessions, layer, loss_fn, words, length):
    with pytest.raises(tw.Unimplemented, match=words):
        trainer_for(sessions(2), model := layer(), loss_fn, sgd(model), batch(length, 5))


@pytest.mark.exhaustive
def test_tokens_may_be_sorted_and_counted_by_expert(sessions):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    model = MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=4)).bfloat16()
    tokens = torch.randint(64, (4, 6))
    expected = model(input_ids=tokens, labels=tokens).loss.detach()
    trainer = trainer_for(sessions(2), model, None, sgd(model), inputs := {"input_ids": tokens, "labels": tokens})
    assert_close(trainer.step(**inputs), expected, 2**-8)


@pytest.mark.exhaustive
def test_batch_first_sequences_are_split_even_if_their_length_is_the_shards_size(sessions):
    check_training(sessions(2), nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), F.mse_loss, [batch(6, 3)])
    check_training(sessions(2), nn.GRU(4, 4, batch_first=True), lambda out, y: F.mse_loss(out[0], y), [batch(6, 3)])
