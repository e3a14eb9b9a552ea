"""`load` and `Trainer` with a model on the device, or with an optimizer that only the device has."""

import copy

import pytest
import torch
from torch import nn

import tensorwire as tw
import tensorwire.torch as twt

from . import models
from .comparing import assert_close, check_outputs, local_step, trainer_for

pytestmark = pytest.mark.slow


def test_any_optimizer_trains_resumes_and_comes_back_to_the_cpu(session, tmp_path):
    model, loss_fn, batch = models.mlp(), nn.CrossEntropyLoss(), (torch.randn(5, 4), torch.randint(3, (5,)))
    local = copy.deepcopy(model)
    optimizer, local_optimizer = (torch.optim.RMSprop(own.parameters(), eps=1e-3) for own in (model, local))
    trainer = trainer_for(session, model, loss_fn, optimizer, batch, max_grad_norm=0.1)
    assert_close(trainer.step(*batch), local_step(local, loss_fn, local_optimizer, batch, 0.1))
    trainer.save(tmp_path / "run.safetensors", metadata={"step": "1"})
    trainer.step(*batch)
    assert trainer.resume(tmp_path / "run.safetensors") == {"step": "1"}
    assert_close(trainer.step(*batch), local_step(local, loss_fn, local_optimizer, batch, 0.1))
    assert_close(trainer.predict(batch[0]), local(batch[0]))
    with pytest.raises(tw.Unimplemented, match="accumulate needs"):
        trainer.accumulate(*batch)
    session.close()
    assert_close(model.state_dict(), local.state_dict())
    assert_close(optimizer.state_dict()["state"], local_optimizer.state_dict()["state"], 1e-4)


def test_a_model_on_the_device_is_loaded(session):
    device, model, x = twt.device(session), models.mlp(), torch.randn(5, 4)
    remote = twt.load(session, copy.deepcopy(model).to(device), x)
    assert_close(remote(x), model(x))
    assert remote(x.to(device)).device == device


def test_an_export_takes_inputs_from_the_device(session):
    model, x = models.mlp(), torch.randn(5, 4)
    assert_close(check_outputs(session, model, (x,))(x.to(twt.device(session))), model(x))


def test_a_later_hook_and_a_cpu_tensor_in_a_closure_count(session):
    def loss_fn(logits, labels):
        return nn.functional.cross_entropy(logits, labels, weights)

    model, batch, weights = models.mlp(), models.points(), torch.tensor([1.0, 2, 3])
    local = copy.deepcopy(model)
    optimizer, local_optimizer = (torch.optim.Adagrad(own.parameters(), 0.1, eps=1e-3) for own in (model, local))
    trainer = trainer_for(session, model, loss_fn, optimizer, batch)
    for _ in range(2):
        assert_close(trainer.step(*batch), local_step(local, loss_fn, local_optimizer, batch))
        weights[0] += 5
        for own in (model, local):
            own[0].register_forward_hook(lambda module, inputs, result: 3 * result)
