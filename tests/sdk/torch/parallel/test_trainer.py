"""`Trainer` over sessions of the shared server, against PyTorch on one device."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tensorwire as tw
import tensorwire.torch as twt
from tests.sdk.torch import models
from tests.sdk.torch.comparing import assert_close, check_training, local_step, sgd, trainer_for
from tests.sdk.torch.parallel.replicas import assert_identical


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


@pytest.mark.opencl_sample()
def test_uneven_and_short_batches_with_ignored_labels_and_clipping(sessions, engine_name):
    batches = [models.points(count) for count in (7, 7, 2, 7)]
    batches[1][1][:3] = -100  # the first member has no label at all
    group = [*sessions(1, engine=engine_name), *sessions(2)] if engine_name != "cpu" else sessions(3)
    trainer = check_training(group, models.mlp(), F.cross_entropy, batches, adamw, max_grad_norm=0.1)
    assert trainer.grad_norm() > 0.1
    if engine_name == "cpu":
        assert_identical(trainer)


@pytest.mark.exhaustive
def test_a_loss_of_means_sums_penalties_and_constants(sessions):
    model = models.mlp()

    def loss_fn(logits, labels):
        mean, total = F.cross_entropy(logits, labels), logits.square().sum()
        return mean + 0.01 * total + logits.abs().mean() + 2 + labels.float().mean()

    check_training(sessions(2), model, loss_fn, [models.points(5), models.points(5), models.points(1)])


@pytest.mark.exhaustive
def test_a_loss_that_overflows_is_infinite(sessions):
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    assert trainer_for(sessions(2), model, F.mse_loss, sgd(model), (x, x)).step(x, x * 1e30).item() == torch.inf


def test_accumulation_gives_the_gradient_of_the_whole_batch(sessions):
    model = models.mlp()
    local = copy.deepcopy(model)
    trainer = trainer_for(sessions(2), model, F.cross_entropy, sgd(model), models.points(4))
    optimizer = sgd(local)
    for _ in range(2):
        x, y = models.points(9)
        assert_close(trainer.accumulate(x[:5], y[:5]), F.cross_entropy(local(x[:5]), y[:5]).detach())
        trainer.step(x[5:], y[5:])
        local_step(local, F.cross_entropy, optimizer, (x, y))
    assert_close(model.state_dict(), local.state_dict())
    assert_identical(trainer)


@pytest.mark.exhaustive
def test_a_run_resumes_on_another_number_of_devices(sessions, tmp_path):
    local, batches = models.mlp(), [models.points(6) for _ in range(6)]
    optimizer, path = adamw(local), tmp_path / "run.safetensors"
    for index, group in enumerate([sessions(2), sessions(3), sessions(1)[0]]):
        model = models.mlp() if index else copy.deepcopy(local)
        trainer = trainer_for(group, model, F.cross_entropy, adamw(model), batches[0])
        if index:
            assert trainer.resume(path) == {"done": str(index)}
        for batch in batches[2 * index : 2 * index + 2]:
            assert_close(trainer.step(*batch), local_step(local, F.cross_entropy, optimizer, batch))
        trainer.save(path, metadata={"done": str(index + 1)})
    assert_close(model.state_dict(), local.state_dict())


@pytest.mark.exhaustive
def test_batch_norm_uses_each_shards_statistics_and_keeps_the_first_ones(sessions):
    model = models.mlp(nn.BatchNorm1d(6))
    local = copy.deepcopy(model)
    trainer = trainer_for(sessions(2), model, F.cross_entropy, sgd(model), models.points(8))
    optimizer = sgd(local)

    def sharded(x):
        first, buffers = local(x[:4]), {name: own.clone() for name, own in local.named_buffers()}
        return torch.cat([first, torch.func.functional_call(local, buffers, x[4:])]) if len(x) > 4 else first

    for x, y in models.points(8), models.points(3):  # three rows are too few to split
        assert_close(trainer.step(x, y), local_step(sharded, F.cross_entropy, optimizer, (x, y)))
    assert_identical(trainer)
    assert_close(model.state_dict(), local.state_dict())


@pytest.mark.exhaustive
def test_local_writes_and_another_trainers_steps_reach_every_member(sessions):
    group, model, batch = sessions(2), models.mlp(), models.points(4)
    local = copy.deepcopy(model)
    optimizer, local_optimizer = sgd(model), sgd(local)
    together, alone = (trainer_for(own, model, F.cross_entropy, optimizer, batch) for own in (group, group[0]))
    for trainer in together, together, alone, together, None, together:
        if trainer:
            assert_close(trainer.step(*batch), local_step(local, F.cross_entropy, local_optimizer, batch))
        else:
            for own in model, local:
                own[0].weight.data.mul_(0.5)
    assert_identical(together)
    assert_close(together.predict(batch[0]), local(batch[0]).detach())


@pytest.mark.exhaustive
def test_the_client_uploads_each_weight_once_and_then_transfers_none(sessions, monkeypatch):
    group, model, batch = sessions(2), models.mlp(), models.points(4)
    sent, send = [], twt._mirrors.Replica._send
    monkeypatch.setattr(twt._mirrors.Replica, "_send", lambda own: sent.append(own.session) or send(own))
    trainer = trainer_for(group, model, F.cross_entropy, adamw(model), batch)
    assert [sent.count(own) for own in group] == [5, 1]  # with the optimizer's step counts
    monkeypatch.setattr(tw.Session, "fetch", None)
    monkeypatch.setattr(twt._mirrors.Replica, "_send", None)
    losses = [trainer.step(*batch) for _ in range(12)]
    assert losses[-1] < losses[0]
    monkeypatch.undo()


@pytest.mark.exhaustive
def test_members_draw_their_own_dropout_and_a_seed_repeats_the_run(sessions):
    group, batch = sessions(2), (torch.ones(2, 256), torch.zeros(2))

    def run():
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(256, 1, bias=False))
        nn.init.zeros_(model[1].weight)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        group[0].seed(1)
        trainer_for(group, model, lambda out, _: -out.mean(), optimizer, batch).step(*batch).item()
        return model[1].weight.detach().clone()

    assert torch.equal(kept := run(), run())
    assert kept.unique().tolist() == [0, 1, 2]


@pytest.mark.exhaustive
def test_gradients_may_travel_as_bf16(sessions):
    model, batches = models.mlp(), [models.points(6) for _ in range(2)]
    assert_identical(
        check_training(sessions(2), model, F.cross_entropy, batches, tolerance=2**-7, gradient_dtype=torch.bfloat16)
    )


def test_buckets_start_during_the_backward_pass_and_end_before_the_update(sessions):
    group, model = sessions(2), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 600), nn.Linear(600, 600))
    batch = models.points(4)
    trainer = trainer_for(group, model, F.cross_entropy, sgd(model), batch)
    with group[0].profile() as profile:
        trainer.step(*batch).item()
    (program,) = [own for own in profile.timings if own["kind"] == "program"]
    steps = [(own["kind"], "backward" in own["prop"]) for own in program["steps"]]
    order = "".join(
        "r" if kind == "all_reduce" else "b" if back else "u" if kind == "sgd" else "" for kind, back in steps
    )
    assert "brb" in order and order.endswith("rrru"), order


@pytest.mark.exhaustive
def test_trainers_share_a_group_or_take_turns_and_one_failure_does_not_recur(sessions):
    (a, b, c), batch = sessions(3), models.points(4)
    runs = []
    for group in [a, b], [a, b], [c, a]:
        local = copy.deepcopy(model := models.mlp())
        runs.append((trainer_for(group, model, F.cross_entropy, sgd(model), batch), local, sgd(local)))
    with pytest.raises(tw.IndexOutOfRange):
        runs[0][0].step(batch[0], batch[1] + 9).item()
    results = [
        (trainer.step(*batch), local_step(local, F.cross_entropy, optimizer, batch))
        for trainer, local, optimizer in runs * 2
    ]
    for ours, theirs in results:
        assert_close(ours, theirs)


def test_a_bad_label_in_one_shard_fails_the_step_on_all_and_training_goes_on(sessions):
    model, good = models.mlp(), models.points(6)
    local = copy.deepcopy(model)
    trainer, optimizer = trainer_for(sessions(3), model, F.cross_entropy, adamw(model), good), adamw(local)
    for _ in range(2):
        with pytest.raises(tw.IndexOutOfRange, match=r"step \d of Sequential failed"):
            trainer.step(good[0], torch.tensor([0, 0, 0, 0, 0, 9])).item()
        assert_close(trainer.step(*good), local_step(local, F.cross_entropy, optimizer, good))
    assert_identical(trainer)
    assert_close(model.state_dict(), local.state_dict())


def test_a_member_that_skips_a_step_never_mixes_two_batches(sessions):
    """As when its server refuses one request, and accepts the next."""
    model, batch = models.mlp(), models.points(4)
    trainer = trainer_for(sessions(2), model, F.cross_entropy, sgd(model), batch)
    trainer.step(*batch).item()
    before, follower = trainer.state_dict(), trainer._members[1]
    follower.queue = lambda call, serial, label: type(follower).queue(follower, call, serial + 1, label)
    with pytest.raises(tw.CheckFailed, match="skipped a step"):
        trainer.step(*batch).item()
    assert_close(trainer.state_dict(), before, 0)


@pytest.mark.exhaustive
def test_a_failure_says_that_it_discards_micro_batches(sessions):
    model, (x, y) = models.mlp(), models.points(4)
    local = copy.deepcopy(model)
    trainer = trainer_for(sessions(2), model, F.cross_entropy, sgd(model), (x, y))
    trainer.accumulate(x + 1, y)
    with pytest.raises(tw.IndexOutOfRange, match="micro-batches since the last completed step are discarded"):
        trainer.step(x, y + 9).item()
    trainer.step(x, y)
    local_step(local, F.cross_entropy, sgd(local), (x, y))
    assert_close(model.state_dict(), local.state_dict())


@pytest.mark.exhaustive
def test_inputs_that_cannot_be_split_are_refused(sessions):
    group, model, (x, y) = sessions(2), models.mlp(), models.points(4)
    trainer = trainer_for(group, model, F.cross_entropy, sgd(model), (x, y))
    with pytest.raises(tw.InvalidArguments, match=r"batch size or 1; got \[4, 4\], \[3\]"):
        trainer.step(x, y[:3])
    with pytest.raises(tw.InvalidArguments, match="local tensors"):
        trainer.step(group[0].upload(x), y)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model", "labels"), [(models.bert, "classes"), (models.llama, "tokens")])
def test_transformers_on_ragged_text(sessions, model, labels):
    batches = [models.text(count, 6, labels) for count in (6, 5, 3)]
    assert_identical(check_training(sessions(3), model(), None, batches))


@pytest.mark.exhaustive
def test_float64_keeps_its_digits(sessions):
    batches = [(x.double(), y) for x, y in (models.points(7), models.points(2))]
    check_training(sessions(3), models.mlp().double(), F.cross_entropy, batches, tolerance=1e-12)


@pytest.mark.exhaustive
def test_convolutions_in_mixed_precision_match_one_session(sessions, engine_name):
    first = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)
    )
    second, batch, group = copy.deepcopy(first), models.images(4, 8), sessions(2, engine=engine_name)
    together, alone = (
        trainer_for(own, model, F.cross_entropy, sgd(model), batch, dtype=torch.bfloat16)
        for own, model in ((group, first), (group[0], second))
    )
    for _ in range(3):
        assert_close(together.step(*batch), alone.step(*batch), 2**-8)
    assert_identical(together)


@pytest.mark.exhaustive
def test_a_model_that_changes_its_input_changes_the_callers_batch(sessions):
    model, (x, y) = nn.Sequential(nn.ReLU(inplace=True), models.mlp()), models.points(5)
    expected = x.relu()
    trainer_for(sessions(2), model, F.cross_entropy, sgd(model), (x.clone(), y)).step(x, y)
    assert torch.equal(x, expected)


@pytest.mark.exhaustive
def test_a_scheduler_that_changes_the_momentum_too(sessions):
    model, batch = models.mlp(), models.points(4)
    local = copy.deepcopy(model)
    optimizers = adamw(model), adamw(local)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(own, 0.1, total_steps=8) for own in optimizers]
    trainer = trainer_for(sessions(2), model, F.cross_entropy, optimizers[0], batch)
    for _ in range(6):
        assert_close(trainer.step(*batch), local_step(local, F.cross_entropy, optimizers[1], batch))
        for scheduler in schedulers:
            scheduler.step()
    assert_identical(trainer)


@pytest.mark.exhaustive
def test_tied_frozen_and_unused_parameters_with_class_weights(sessions):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), models.mlp())
    model[2].weight, model.unused = model[0].weight, nn.Parameter(torch.ones(3))
    model[0].bias.requires_grad_(False)
    loss_fn = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 5]), label_smoothing=0.1)
    assert_identical(check_training(sessions(3), model, loss_fn, [models.points(7), models.points(2)], adamw))
