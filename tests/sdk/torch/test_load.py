"""What `load` takes and gives, and what it refuses."""

import threading
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire.torch import _progress
from tests.sdk.test_docs import examples
from tests.sdk.torch import models
from tests.sdk.torch.comparing import assert_close, check_outputs

pytestmark = pytest.mark.slow

Pair = namedtuple("Pair", "first second")


@dataclass
class Result:
    pair: Pair
    rest: dict


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def test_keywords_settings_and_structures(session):
    def forward(x, *, others, negate=False):
        return Result(Pair(-x if negate else x, others["a"][0].bfloat16()), {"rows": x.shape[0], "none": None})

    remote = twt.load(session, Function(forward), {"x": torch.ones(2, 3), "others": {"a": [torch.ones(1)]}})
    x, other = torch.randn(3, 5).T, torch.randn(1)
    for negate in (False, True):
        result = remote(others={"a": [other.numpy()]}, x=x, **{"negate": True} if negate else {})
        assert_close(result.pair, Pair(-x if negate else x, other.bfloat16()), 0)
        assert (type(result), result.rest) == (Result, {"rows": 5, "none": None})


def test_a_choice_of_outputs(session):
    model, x = Function(lambda x: Pair(x + 1, x.nonzero())), torch.randn(2)
    assert_close(twt.load(session, model, x, outputs=["first"])(x), {"first": x + 1})
    with pytest.raises(tw.InvalidArguments, match="gives no 'third'; it has first, second"):
        twt.load(session, model, x, outputs="third")


def test_a_shape_that_takes_another_branch_is_exported_anew(session, exports):
    model = Function(lambda x: x.squeeze(0) * x.shape[1] if x.shape[0] < 5 else x.flatten() + torch.arange(x.numel()))
    shapes = [(2, 3), (4, 3), (6, 3), (7, 3), (3, 3), (1, 3), (2, 5), (3, 7)]
    check_outputs(session, model, *((torch.randn(dims),) for dims in shapes))
    assert len(exports) == 4


def test_a_call_is_one_request_and_tensors_of_the_session_stay_there(proxied, proxy):
    model, (x, _) = models.mlp(), models.points()
    remote = twt.load(proxied, model, x)
    proxy.seen.clear()
    assert_close(remote(x), model(x))
    assert len(proxy.seen) == 1
    assert len(proxy.executions[0].fields["inputs"]) == 1
    result = remote(proxied.upload(x))
    assert isinstance(result, tw.Tensor)
    assert_close(torch.from_numpy(result.numpy()), model(x))


def test_it_follows_the_mode_and_updates_buffers(session):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)
            self.register_buffer("total", torch.zeros(4))
            self.register_buffer("latest", torch.zeros(4))

        def forward(self, x):
            self.total += self.latest
            before, self.latest = self.latest, x.sum(0)
            return self.norm(x), before

    model, local = Counting(), Counting()
    remote = twt.load(session, model, torch.randn(5, 4))
    for training in (True, True, False):
        model.train(training), local.train(training)
        x = torch.randn(5, 4)
        assert_close(remote(x), local(x))
    assert_close(remote.state_dict(), local.state_dict())
    assert_close(model.state_dict(), local.state_dict())


def test_draws_have_their_distributions_and_follow_the_seed(session):
    def forward(x):
        return F.dropout(x, 0.25), F.dropout1d(x, 0.5), torch.rand(x.shape), torch.randn_like(x), (x / 10).bernoulli()

    x = torch.ones(1, 200, 50)
    remote = twt.load(session, Function(forward), x)
    session.seed(1)
    dropped, channels, uniform, normal, coins = first = remote(x)
    assert_close(dropped.unique(), torch.tensor([0, 4 / 3]))
    assert channels.std(2).max() == 0 < channels.std(1).min()
    moments = [dropped.mean(), uniform.mean(), uniform.var(), normal.mean(), normal.var(), coins.mean()]
    assert moments == pytest.approx([1, 1 / 2, 1 / 12, 0, 1, 0.1], rel=0.03, abs=0.02)
    assert not any(map(torch.equal, first, remote(x)))
    session.seed(1)
    assert all(map(torch.equal, first, remote(x)))


def test_every_missing_operator_is_listed_before_anything_is_uploaded(session, usage):
    model = nn.Sequential(nn.Linear(2, 2), Function(lambda x: x.i0().i0() + x.nextafter(x) + x.sum().item()))
    with pytest.raises(tw.Unimplemented, match=r"aten._local_scalar_dense, aten.i0 \(2 times\), aten.nextafter$"):
        twt.load(session, model, torch.ones(2))
    assert not usage(session.id)["tensors"]


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = torch.zeros(2)

    def forward(self, x):
        self.state = self.state + x
        return self.state


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("model", "x", "error", "message"),
    [
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            torch.ones(2),
            tw.Unimplemented,
            r"branches.*test_load.py.*x.sum",
        ),
        (nn.Linear(3, 2), torch.ones(2, 4), tw.InvalidArguments, r"fails on inputs of torch.float32 \[2, 4\]"),
        (nn.Linear(3, 2, False), torch.ones(3).long(), tw.InvalidArguments, "needs floating inputs, got torch.int64"),
        (nn.Softmax(0), torch.ones(3).long(), tw.InvalidArguments, "needs floating inputs"),
        (nn.Linear(3, 2, device="meta"), torch.ones(3), tw.InvalidArguments, "weight has no values"),
        (nn.Linear(3, 2), [1.0, 2.0, 3.0], tw.InvalidArguments, "needs at least one tensor"),
        (Function(lambda x: object()), torch.ones(2), tw.InvalidArguments, "outputs must be tensors"),
        (
            nn.Sequential(nn.EmbeddingBag(2, 2, mode="max")),
            torch.ones(1, 2).long(),
            tw.Unimplemented,
            "in model.0: with",
        ),
        (Function(lambda x: torch.native_dropout(x, 0.5, True)), torch.ones(2), tw.Unimplemented, "result 1 of"),
        (Remembering(), torch.ones(2), tw.Unimplemented, "reads model.state and then replaces it"),
        (Function(lambda x: setattr(x, "data", -x)), torch.ones(2), tw.Unimplemented, "assigns to a tensor's .data"),
        (torch.relu, torch.ones(2), tw.InvalidArguments, "must be a torch.nn.Module"),
    ],
)
def test_refusals(session, model, x, error, message):
    with pytest.raises(error, match=message):
        twt.load(session, model, x)


def test_keywords_keep_their_order(session):
    model, a, b = Function(lambda **parts: torch.cat(list(parts.values()))), torch.zeros(2), torch.ones(2)
    check_outputs(session, model, {"b": b, "a": a}, {"a": a, "b": b})


def test_a_transformer_whose_causal_mask_comes_without_a_hint(session):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    check_outputs(session, model, (torch.randn(1, 3, 4), nn.Transformer.generate_square_subsequent_mask(3)))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_what_takes_long_shows_progress(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(_progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    earlier = set(threading.enumerate())
    for enabled in (True, False):
        with _progress.progress("uploading", enabled, total_bytes=2000) as advance:
            advance(1000)
            for timer in (thread for thread in set(threading.enumerate()) - earlier if type(thread) is threading.Timer):
                timer.join()
        printed = capsys.readouterr().err
        assert ("tensorwire: uploading" in printed, "1.0/2.0 kB" in printed) == (enabled, enabled and is_terminal)


def test_the_page(capsys):
    (source, printed), *_ = examples("pytorch-export.md", "python")
    exec(source, {})
    assert capsys.readouterr().out == printed


def test_padding_to_a_bucket():
    batch = models.text(2, 5, "tokens") | {"weights": torch.ones(2, 5, 3), "classes": torch.ones(2, 5)}
    padded = twt.pad_to_bucket(batch, [16, 4, 8], pad_token_id=9, fills={"weights": 0.5})
    for name, fill in {"input_ids": 9, "attention_mask": 0, "labels": -100, "weights": 0.5}.items():
        assert torch.equal(padded[name][:, :5], batch[name])
        assert (padded[name].shape[1], padded[name][:, 5:].unique().item()) == (8, fill)
    assert padded["classes"] is batch["classes"]
    assert_close(twt.pad_to_bucket(batch, [4]), batch, 0)
    with pytest.raises(tw.InvalidArguments, match="return_tensors"):
        twt.pad_to_bucket({"input_ids": [[1]], "attention_mask": [[1]]})
