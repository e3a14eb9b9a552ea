"""`Trainer` over servers in processes of their own, some of which die or hang."""

import copy
import signal
from contextlib import ExitStack

import pytest
import torch
from torch.nn import functional as F

import tensorwire as tw
from tests.sdk.torch import models
from tests.sdk.torch.comparing import assert_close, local_step, trainer_for
from tests.sdk.torch.parallel.replicas import assert_identical
from tests.service.helpers import Client, eventually, served_as_peers

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


class Run:
    """A trainer over new servers, and the same training in PyTorch."""

    def __init__(self, stack, count, **options):
        self.servers = stack.enter_context(served_as_peers(count, "--cpu-threads", 1, "--drain-seconds", 0))
        self.sessions = [stack.enter_context(tw.connect(own.url, engine="cpu")) for own in self.servers]
        self.model = models.mlp()
        self.local = copy.deepcopy(self.model)
        self.optimizer, self.local_optimizer = (torch.optim.AdamW(own.parameters()) for own in (self.model, self.local))
        self.trainer = trainer_for(self.sessions, self.model, F.cross_entropy, self.optimizer, self.batch(), **options)

    def batch(self):
        return models.points(24)

    def train(self, steps):
        batches = [self.batch() for _ in range(steps)]
        losses = [self.trainer.step(*batch) for batch in batches]
        for loss, batch in zip(losses, batches, strict=True):
            assert_close(loss, local_step(self.local, F.cross_entropy, self.local_optimizer, batch))

    def check(self):
        assert_close(self.model.state_dict(), self.local.state_dict())
        assert_close(self.optimizer.state_dict()["state"], self.local_optimizer.state_dict()["state"])


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda count, **options: Run(stack, count, **options)


@pytest.mark.parametrize(
    ("count", "victim"), [(2, 0), pytest.param(4, 0, marks=exhaustive), pytest.param(4, 2, marks=exhaustive)]
)
def test_twenty_steps_match_one_device_and_survive_a_death_in_mid_step(start, count, victim):
    run = start(count, timeout_seconds=3600)
    run.train(20)
    assert_identical(run.trainer)
    survivors = [own for own in run.sessions if own is not run.sessions[victim]]

    run.servers[victim].send_signal(signal.SIGSTOP)
    loss = run.trainer.step(*run.batch())
    with Client(run.servers[victim - 1].url) as client:
        eventually(lambda: client.get(f"/v1/sessions/{run.sessions[victim - 1].id}").json()["pending"])
    run.servers[victim].kill()
    with pytest.raises(tw.GroupFailed, match=f"step 21 of Sequential failed: lost .*{run.servers[victim].url}"):
        loss.item()
    assert run.trainer.sessions == survivors
    run.check()
    run.train(3)
    run.check()
    if len(survivors) > 1:
        assert_identical(run.trainer)


@exhaustive
@pytest.mark.parametrize("victim", [0, 1])
def test_a_loop_that_reads_no_loss_learns_of_a_hung_member(start, victim):
    run = start(3, timeout_seconds=10)
    run.train(2)
    run.servers[victim].send_signal(signal.SIGSTOP)
    with pytest.raises(tw.GroupFailed, match="step 3 of Sequential failed: lost"):
        for _ in range(1000):
            run.trainer.step(*run.batch())
    run.train(2)
    run.servers[victim].send_signal(signal.SIGCONT)
    run.train(2)
    run.check()
    assert_identical(run.trainer)


@exhaustive
@pytest.mark.parametrize(
    ("fault", "victim", "call"),
    [("SIGKILL", 0, "build"), ("SIGSTOP", 1, "build"), ("SIGSTOP", 0, "evaluate"), ("SIGSTOP", 0, "save")],
)
def test_a_member_that_is_lost_between_steps_is_found_by_the_next_call(start, tmp_path, fault, victim, call):
    run = start(2, timeout_seconds=10)
    run.train(2)
    run.servers[victim].send_signal(signal.Signals[fault])
    calls = {
        "build": lambda: run.trainer.step(*models.points(10)),
        "evaluate": lambda: run.trainer.evaluate(*run.batch()),
        "save": lambda: run.trainer.save(tmp_path / "run.safetensors"),
    }
    with pytest.raises(tw.GroupFailed, match="lost"):
        calls[call]()
    run.train(2)
    run.check()


@exhaustive
@pytest.mark.parametrize("order", [1, -1])
def test_closing_takes_the_weights_from_a_survivor(start, order):
    run = start(2, timeout_seconds=10)
    run.train(2)
    run.trainer.sessions[1].wait()
    run.servers[0].kill()
    run.servers[0].wait()
    for session in run.sessions[::order]:
        session.close()
    run.check()


@exhaustive
def test_a_server_stops_cleanly_while_its_member_waits(start):
    run = start(2, timeout_seconds=3600)
    run.train(1)
    run.trainer.state_dict()
    tw.ops.run(tw.AllReduce(members=2), src=run.sessions[1].upload([1.0]))
    run.sessions[1].flush()
    run.servers[1].terminate()
    assert run.servers[1].wait(30) == 0
    with pytest.raises(tw.GroupFailed, match="lost"):
        run.train(1)
