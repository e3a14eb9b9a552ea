"""Steps in flight: a loss that waits only when it is read, and failures and lost answers among those steps."""

import copy
import io
import json
import pickle
import random
import subprocess
import sys
from collections import Counter
from unittest.mock import Mock

import httpx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorwire as tw
import tensorwire.torch as twt
from tensorwire_engine.runtime.job import Job
from tests.sdk.proxy import cut_answer, drop_answer, drop_request, gateway_timeout, refusal
from tests.sdk.requests.test_bound_calls import assert_same_cost, cost
from tests.sdk.test_disturbed_training import Unreliable
from tests.sdk.torch.comparing import assert_close, local_step, sgd
from tests.sdk.transport.test_retries import ctrl_c, ctrl_c_after  # noqa: F401
from tests.service.conftest import stalled  # noqa: F401


def batch(seed, rows=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)


def spoiled(seed):
    x, labels = batch(seed)
    return x, labels + 3


class Twins:
    """A trainer that has taken its first step, and a local model to hold it against."""

    def __init__(self, session):
        torch.manual_seed(0)
        self.model = nn.Linear(4, 3)
        self.local = copy.deepcopy(self.model)
        self._optimizer = sgd(self.local)
        self.trainer = twt.Trainer(session, self.model, F.cross_entropy, sgd(self.model), *batch(0))
        self.step(0)

    def expect(self, *seeds):
        """The loss of a local step on these batches together."""
        x, labels = map(torch.cat, zip(*map(batch, seeds), strict=True))
        return local_step(self.local, F.cross_entropy, self._optimizer, (x, labels))

    def step(self, seed):
        return self.trainer.step(*batch(seed)), self.expect(seed)

    def check(self):
        assert_close(self.model.state_dict(), self.local.state_dict())


def test_the_cost_of_a_call_does_not_grow_with_the_weights(proxy, proxied):
    def measured(depth):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)), nn.BatchNorm1d(4), nn.Dropout(0.1))
        trainer = twt.Trainer(proxied, model, F.cross_entropy, torch.optim.AdamW(model.parameters()), *batch(0))
        batches = [batch(0, rows) for rows in (6, 7)]
        return (
            cost(proxy, lambda: [trainer.step(*own).item() for own in batches]),
            cost(proxy, lambda: [trainer.predict(x) for x, _ in batches]),
            cost(proxy, lambda: [call(*batches[0]).item() for call in (trainer.accumulate, trainer.step)]),
        )

    for few, many in zip(measured(1), measured(22), strict=True):
        assert_same_cost(few, many)


@pytest.mark.parametrize("through_httpx", [False, True])
def test_steps_do_not_wait_for_the_device(connect, stalled, usage, eventually, through_httpx):  # noqa: F811
    with httpx.Client(trust_env=False) as client, connect(http_client=client if through_httpx else None) as session:
        twins, total, pairs = Twins(session), 0.0, []
        with stalled():
            for seed in range(8):
                pairs.append(twins.step(seed))
                total += pairs[-1][0].detach() / 8
            session.flush()
            assert pairs[0][0].shape == () and pairs[0][0].dtype is torch.float32
            eventually(lambda: usage(session.id)["pending"] == 8)
        losses, expected = map(torch.stack, zip(*pairs, strict=True))
        assert_close((losses, total), (expected, expected.mean()))
        twins.check()


def test_a_long_loop_holds_a_bounded_number_of_steps(session, usage):
    twins, total, expected = Twins(session), 0, 0
    for seed in range(60):
        loss, local = twins.step(seed)
        total, expected = total + loss, expected + local
        assert len(session._queue.default_stream.unanswered()) <= 8 and len(total._value._unknown()) <= 16
    assert_close(total, expected)
    assert usage(session.id)["tensors"] < 10


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def scaled_in_place(loss):
    alias, earlier = loss.detach(), loss + 0
    loss *= 2
    loss.add_(1)
    return torch.stack([alias, earlier])


USES = [
    *(float, int, bool, str, repr, "{:.3f}".format, "{}".format, torch.Tensor.item, torch.Tensor.tolist),
    *(np.asarray, torch.Tensor.numpy, torch.isnan, torch.exp, torch.as_tensor, copy.deepcopy, saved, scaled_in_place),
    lambda loss: torch.tensor(loss),
    lambda loss: torch.tensor([loss, loss]),
    lambda loss: np.mean([loss, loss]),
    lambda loss: json.dumps(loss.item()),
    lambda loss: pickle.loads(pickle.dumps(loss)),
    lambda loss: (loss < 1, loss >= 1, loss == loss, min(loss, 9), sum([loss, loss]), -loss, loss**2),
    lambda loss: (2 - loss, 2 / loss, loss * np.float64(2), loss + torch.ones(2), torch.ones(()).double() * loss),
    lambda loss: torch.zeros(()).add_(loss),
    lambda loss: loss.detach().cpu().double(),
    lambda loss: (loss.requires_grad, loss.device, loss.ndim, isinstance(loss, torch.Tensor)),
]


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_deferred_loss_acts_as_a_plain_tensor(session):
    model = nn.Linear(4, 3)
    trainer = twt.Trainer(session, model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0), *batch(0))
    plain = torch.tensor(trainer.step(*batch(0)).item())
    for use in USES:
        assert repr(use(trainer.step(*batch(0)))) == repr(use(plain.clone()))


@pytest.mark.parametrize("fault", [drop_request, drop_answer, cut_answer, gateway_timeout])
def test_a_retry_applies_a_step_once_and_with_the_batch_as_it_was(proxy, proxied, fault):
    twins, (x, labels), pairs = Twins(proxied), batch(0), []
    proxy.faults.extend([fault] * 5)
    for seed in range(6):
        x[:], labels[:] = batch(seed)
        pairs.append((twins.trainer.step(x, labels), twins.expect(seed)))
        x.fill_(torch.nan)
    assert_close(*zip(*pairs, strict=True))
    twins.check()


def test_an_interrupted_call_lets_go_of_its_input(proxy, proxied, ctrl_c):  # noqa: F811
    norm, x = nn.BatchNorm1d(4, momentum=1.0), torch.ones(6, 4)
    remote = twt.load(proxied, norm, x)
    proxy.faults.append(ctrl_c_after(drop_request))
    with ctrl_c:
        remote(x)
    x.zero_()
    assert norm.running_mean.tolist() == [1] * 4 and norm.num_batches_tracked == 1


@pytest.mark.parametrize("failure", ["while it runs", "by refusal"])
def test_a_failed_step_is_raised_once_and_spares_the_steps_around_it(proxy, proxied, failure):
    twins, errors = Twins(proxied), []
    calls = [lambda seed=seed: twins.trainer.step(*batch(seed)) for seed in range(1, 7)]
    if failure == "by refusal":
        proxy.faults.append(refusal(413, "limit_exceeded"))
    for call in [lambda: twins.trainer.step(*spoiled(0)), *calls, proxied.wait, proxied.wait]:
        try:
            call()
        except tw.TensorwireError as error:
            errors.append(error)
    (error,) = errors
    assert type(error) is (tw.LimitExceeded if failure == "by refusal" else tw.IndexOutOfRange)
    assert str(error).startswith("step 2 of Linear failed: ")
    for seed in range(1, 7):
        twins.expect(seed)
    twins.check()


def test_each_loss_raises_the_failure_of_its_own_step(session, stalled):  # noqa: F811
    twins = Twins(session)
    with stalled():
        bad, (good, expected) = twins.trainer.step(*spoiled(1)), twins.step(2)
        total = bad + good
    assert_close(good, expected)
    for loss in (total, bad, bad):
        with pytest.raises(tw.IndexOutOfRange, match=r"step 2 .* labels"):
            loss.item()
    session.wait()


def test_closing_raises_every_failure_that_nobody_has_seen_and_keeps_the_weights(session, stalled):  # noqa: F811
    twins = Twins(session)
    with stalled():
        twins.trainer.step(*spoiled(1))
        twins.step(2)
        twins.trainer.step(*spoiled(3))
    with pytest.raises(tw.IndexOutOfRange, match="step 2 ") as raised:
        session.close()
    assert [note[:6] for note in raised.value.__notes__] == ["step 4"]
    twins.check()


def test_a_failed_first_step_gives_the_optimizer_no_state(session):
    model = nn.Linear(4, 3)
    trainer = twt.Trainer(session, model, F.cross_entropy, optimizer := sgd(model), *batch(0))
    with pytest.raises(tw.IndexOutOfRange):
        trainer.step(*spoiled(0))
    assert not optimizer.state


def test_micro_batches_outlive_a_step_that_fails_in_flight(session, stalled):  # noqa: F811
    twins = Twins(session)
    trainer = twins.trainer
    trainer.accumulate(*batch(6))
    trainer.step(*batch(7)).item()
    twins.expect(6, 7)
    with stalled():
        trainer.accumulate(*batch(1))
        trainer.accumulate(*spoiled(2))
        trainer.step(*spoiled(3))
    with pytest.raises(tw.IndexOutOfRange, match="a micro-batch before step 3"):
        trainer.step(*batch(4))
    twins.expect(1, 4)
    twins.step(5)
    twins.check()


def test_a_call_on_resident_data_and_its_small_result_take_one_request(proxy, proxied):
    twins, resident = Twins(proxied), [proxied.upload(own) for own in batch(1)]
    for _ in range(2):
        proxy.seen.clear()
        loss = twins.trainer.step(*resident)
        assert isinstance(loss, tw.Tensor) and loss.item() == pytest.approx(twins.expect(1).item(), rel=1e-5)
    assert len(proxy.seen) == 1
    assert loss.assign(0.5).item() == 0.5
    for _ in range(2):
        proxy.seen.clear()
        assert_close(torch.from_numpy(twins.trainer.predict(resident[0]).numpy()), twins.local(batch(1)[0]))
    assert len(proxy.seen) == 1


def test_so_does_a_larger_result_while_each_is_read(proxy, proxied):
    model, x = nn.Linear(4, 8192), torch.ones(2, 4)
    remote, resident = twt.load(proxied, model, x), proxied.upload(x)
    counts = []
    for is_read in True, True, False, True, True:
        proxied.wait()
        proxy.seen.clear()
        result = remote(resident)
        if is_read:
            assert_close(torch.tensor(result.numpy()), model(x))
            counts.append(len(proxy.seen))
    assert counts == [2, 1, 2, 1]


def test_the_norm_is_fetched_when_it_is_read_and_outlives_the_session(connect, engine_name):
    model, batch = nn.Linear(4, 3), (torch.ones(2, 4), torch.zeros(2, 3))
    local, session = copy.deepcopy(model), connect(engine=engine_name)
    trainer = twt.Trainer(session, model, F.mse_loss, sgd(model), *batch, max_grad_norm=1e9)
    optimizer = sgd(local)
    for is_read in False, True, True, False, False:
        optimizer.zero_grad()
        F.mse_loss(local(batch[0]), batch[1]).backward()
        norm = nn.utils.clip_grad_norm_(local.parameters(), 1e9).item()
        optimizer.step()
        trainer.step(*batch).item()
        assert not is_read or trainer.grad_norm() == pytest.approx(norm, rel=1e-4)
    session.close()
    assert trainer.grad_norm() == pytest.approx(norm, rel=1e-4)


@pytest.mark.opencl
def test_close_raises_a_failure_that_came_after_the_last_loss(connect, monkeypatch):
    twins = Twins(session := connect(engine="opencl"))
    twins.step(1)[0].item()
    session.wait()
    monkeypatch.setattr(Job, "_commit", Mock(side_effect=tw.OutOfMemory("no room")))
    twins.trainer.step(*batch(2)).item()
    with pytest.raises(tw.OutOfMemory, match=r"the last step failed.*no room"):
        session.close()
    twins.check()


def test_with_a_deadline_a_loss_arrives_only_at_the_end_of_its_step(connect, proxy):
    twins = Twins(connect(proxy.url, deadline_seconds=30))
    proxy.seen.clear()
    twins.step(1)[0].item()
    assert proxy.seen[-1].fields["wait"] is True


@pytest.mark.opencl
def test_a_bad_label_fails_its_own_step_even_if_only_the_gradient_reads_it(connect):
    device = twt.device(connect(engine="opencl"))
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(20)], nn.Linear(4, 3)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, labels):
        logits = model(x.to(device))
        top = logits.detach().max()
        F.cross_entropy(logits, labels.to(device)).backward()
        del logits
        optimizer.step()
        optimizer.zero_grad()
        return top.item()

    for seed in range(6):
        step(*batch(seed))
    with pytest.raises(tw.IndexOutOfRange):
        step(*spoiled(0))


def test_a_renamed_key_is_a_change(session):
    class Named(nn.Module):
        def forward(self, x):
            return {name: x * gain for name, gain in self.gains.items()}

    model, x = Named(), torch.ones(2)
    model.gains = {"old": 2}
    remote = twt.load(session, model, x)
    model.gains["new"] = model.gains.pop("old")
    assert_close(remote(x), model(x))


def test_a_call_that_was_sent_before_a_change_was_noticed_leaves_no_trace(session):
    class Lookup(nn.Module):
        def forward(self, indices):
            return self.table(indices - self.first)

    model, indices = Lookup(), torch.tensor([0, 2])
    model.table, model.first = nn.Embedding(3, 2), 0
    expected, remote = model(indices).detach(), twt.load(session, model, indices)
    for first in (0, 0, 10, 10, 0):  # the old program fails on the new indices
        model.first = first
        assert_close(remote(indices + first), expected)
    session.wait()


def test_a_call_fits_any_limits(limited):
    twins = Twins(limited(max_inputs=1, max_fetches=1))
    assert_close(*twins.step(1))
    twins.check()


@pytest.mark.slow
def test_a_run_ends_on_the_same_bits_through_a_proxy_that_drops_cuts_and_delays(proxy, connect):
    def train(session):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
        trainer = twt.Trainer(session, model, F.cross_entropy, torch.optim.AdamW(model.parameters()), *batch(0))
        losses = [trainer.step(*batch(seed, 6 + seed % 3)) for seed in range(100)]
        return torch.stack(losses).tolist(), [own.tolist() for own in model.state_dict().values()]

    proxy.RequestHandlerClass, proxy.random, proxy.counts = Unreliable, random.Random(0), Counter()
    assert train(connect(proxy.url)) == train(connect())
    assert len(proxy.counts) == 7


@pytest.mark.slow
def test_a_script_that_ends_on_a_failed_step_says_so():
    script = """if True:
        import torch, tensorwire as tw, tensorwire.torch as twt
        model, x, labels = torch.nn.Linear(4, 3), torch.ones(2, 4), torch.tensor([0, 1])
        optimizer, loss_fn = torch.optim.SGD(model.parameters()), torch.nn.CrossEntropyLoss()
        twt.Trainer(tw.connect(engine="numpy"), model, loss_fn, optimizer, x, labels).step(x, labels + 3)
    """
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "IndexOutOfRange: step 1 of Linear failed" in errors
