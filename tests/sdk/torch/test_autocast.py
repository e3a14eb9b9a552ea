"""With `dtype`, a model's own casts and autocast regions hold as they do under PyTorch's autocast."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorwire.torch as twt

from .check_long_context import MARGIN, Llama, comparisons
from .comparing import assert_close, error

BF16, F16 = torch.bfloat16, torch.float16


class Probe(nn.Module):
    """Runs a function of its input and of an identity layer."""

    def __init__(self, function, width=2):
        super().__init__()
        self.function, self.linear = function, nn.Linear(width, width, bias=False)
        nn.init.eye_(self.linear.weight)

    def forward(self, x):
        return self.function(x, self.linear)


def remote(session, model, x, dtype):
    return twt.load(session, model, x, dtype=dtype)(x)


def under_autocast(model, x, dtype):
    with torch.autocast("cpu", dtype):
        return model(x)


@torch.autocast("cuda", enabled=False)
def decorated(x, linear):
    return linear(x)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_regions_hold_whichever_device_they_name(session, dtype):
    from transformers.utils.generic import maybe_autocast

    other = F16 if dtype is BF16 else BF16

    def regions(x, linear):
        results = [(linear(x), dtype), (decorated(x, linear), torch.float32)]
        for disabled in (
            torch.autocast(x.device.type, enabled=False),
            torch.autocast(device_type="cuda", enabled=False),
            torch.autocast("cuda", dtype=torch.float32),
            torch.cuda.amp.autocast(enabled=False),
            maybe_autocast(x.device.type, enabled=False),
        ):
            with disabled:
                results.append((linear(x), torch.float32))
        with torch.autocast("cpu", enabled=False):
            assert not torch.is_autocast_enabled()
            with torch.autocast("cuda", other):
                results.append((linear(x), other))
            with torch.autocast("cpu"):
                results.append((linear(x), torch.get_autocast_dtype("cpu")))
            results.append((linear(x), torch.float32))
        results.append((linear(x), dtype))
        return [(result.float(), x.to(expected).float()) for result, expected in results]

    for got, expected in remote(session, Probe(regions), torch.tensor([[257.0, 4099.0]]), dtype):
        assert got.tolist() == expected.tolist()


def test_positions_in_a_disabled_region(session):
    def rotary(x, _):
        with torch.autocast("cpu", enabled=False):
            return (torch.tensor([[1.0]]) @ x).cos()

    x = torch.tensor([[257.0, 511.0, 1001.0]])
    assert_close(remote(session, Probe(rotary), x, BF16), x.cos())


def test_the_model_sees_the_dtypes_of_autocast(session):
    def casts(x, linear):
        h = linear(x)
        wide, lowest = h.float(), torch.finfo(h.dtype).min
        normalized = wide / (wide * wide).mean().sqrt()
        return normalized, (x / 7).type_as(h), (x / 7).to(h.dtype), h.masked_fill(x < 0, lowest), h.half()

    model, x = Probe(casts), torch.tensor([[900.0, -300.0]])
    *widened, half = remote(session, model, x, F16)
    *expected, expected_half = under_autocast(model, x, F16)
    assert_close([*widened, half], [*(own.float() for own in expected), expected_half])
    assert widened[0][0].tolist() == pytest.approx([1.342, -0.447], abs=1e-3)


def test_operators_that_need_the_range_give_f32_as_on_a_gpu(session):
    def wide(x, linear):
        h = linear(x)
        return (h**2).mean(), (h / 64).exp(), h.abs().repeat(1, 100).sum(), h.norm(), F.mse_loss(h, -h)

    model, x = Probe(wide), torch.tensor([[896.0, -320.0]])
    assert_close(remote(session, model, x, F16), model(x))


def test_a_model_that_was_written_for_f32_alone_still_loads(session):
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.lstm, self.attention = nn.Linear(4, 4), nn.LSTM(4, 4), nn.MultiheadAttention(4, 2)
            self.register_buffer("state", torch.zeros(3, 4))

        def forward(self, x):
            h = self.linear(x + self.state)
            self.state = h.detach()
            out = torch.zeros_like(x).index_add_(0, torch.tensor([2, 0, 0]), h)
            out[torch.tensor([1])] = h[:1]
            with torch.autocast("cuda", enabled=False):
                out = out + self.linear(h)
            masked = h.masked_fill(x < 0, -1e9).softmax(-1)
            mask = torch.full((3, 3), torch.finfo(torch.float32).min).triu(1)
            attended = F.scaled_dot_product_attention(h[None], h[None], h[None], mask)
            return out, masked, attended, self.lstm(h)[0], self.attention(h, h, h)[0], torch.lerp(h, x, 0.5)

    model, x = Careless().eval(), torch.randn(3, 4).abs() * torch.tensor([1, -1, 1, 1])
    expected = copy.deepcopy(model)(x)
    assert_close(remote(session, model, x, F16), expected, 5e-3)


def test_gradients_follow_the_regions_and_casts(session):
    def function(x, linear):
        with torch.autocast("cpu", enabled=False):
            angles = linear(x)
        wide = linear(x / 512).float()
        return angles.cos() + wide / (wide * wide).mean().sqrt()

    model, x, target = Probe(function), torch.tensor([[257.0, 1001.0]]), torch.zeros(1, 2)
    local = copy.deepcopy(model)
    F.mse_loss(under_autocast(local, x, BF16), target).backward()
    trainer = twt.Trainer(session, model, F.mse_loss, torch.optim.SGD(model.parameters(), 1), x, target, dtype=BF16)
    trainer.step(x, target)
    assert error(torch.eye(2) - trainer.state_dict()["linear.weight"], local.linear.weight.grad) < 5e-3


def test_other_threads_keep_their_own_autocast(session):
    seen = []

    def look():
        seen.append(torch.is_autocast_enabled("cpu"))
        seen.append(under_autocast(nn.Linear(2, 2), torch.ones(2), F16).dtype)

    def function(x, linear):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return linear(x)

    remote(session, Probe(function), torch.ones(1, 2), BF16)
    assert seen == [False, F16]
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.slow
def test_a_llama_at_2048_tokens_is_as_close_to_f32_as_autocast(session, tmp_path):
    """Also as an ONNX model. An error far below autocast's would mean that nothing ran narrow."""
    found = list(comparisons(session, Llama(width=32, layers=1).eval(), tmp_path / "llama.onnx"))
    assert len(found) == 5
    assert not {what: ours / theirs for what, ours, theirs in found if not 0.2 * theirs < ours <= MARGIN * theirs}
