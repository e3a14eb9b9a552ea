"""Holds `tensorwire.torch` against local PyTorch."""

import copy

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

import tensorwire.torch as twt


def error(ours, theirs):
    """The largest difference, relative to the largest magnitude. Infinities and NaN must be in the same places."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = ours.detach().double(), theirs.detach().double()
    finite = theirs.isfinite()
    torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True)
    if not finite.any():
        return 0.0
    return float((ours - theirs)[finite].abs().max() / theirs[finite].abs().max().clamp(min=1e-30))


def errors(ours, theirs):
    (ours, structure), (theirs, expected) = map(tree_flatten_with_path, (ours, theirs))
    assert structure == expected
    pairs = zip(ours, theirs, strict=True)
    return {
        keystr(path): error(own, other) for (path, own), (_, other) in pairs if own is not None or other is not None
    }


def assert_close(ours, theirs, tolerance=1e-5):
    found = errors(ours, theirs)
    assert found
    beyond = {path: value for path, value in found.items() if not value <= tolerance}
    assert not beyond, beyond


def called(function, inputs):
    return function(**inputs) if isinstance(inputs, dict) else function(*inputs)


def check_outputs(session, model, *batches, tolerance=1e-5, **options):
    remote = twt.load(session, model, batches[0], **options)
    for inputs in batches:
        assert_close(called(remote, inputs), called(model, inputs), tolerance)
    return remote


def local_step(model, loss_fn, optimizer, inputs, max_grad_norm=None):
    optimizer.zero_grad()
    loss = loss_fn(model(*inputs[:-1]), inputs[-1]) if loss_fn else called(model, inputs)["loss"]
    loss.backward()
    if max_grad_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    optimizer.step()
    return loss.detach()


def trainer_for(session, model, loss_fn, optimizer, inputs, **options):
    examples = (inputs[:-1], inputs[-1]) if loss_fn else (inputs,)
    return twt.Trainer(session, model, loss_fn, optimizer, *examples, **options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def check_training(session, model, loss_fn, batches, optimizer=sgd, tolerance=1e-4, **options):
    """Compares each loss, and then how far each weight has moved, against the furthest that any has."""
    local, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    trainer = trainer_for(session, model, loss_fn, optimizer(model), batches[0], **options)
    local_optimizer = optimizer(local)
    for inputs in batches:
        expected = local_step(local, loss_fn, local_optimizer, inputs, options.get("max_grad_norm"))
        assert_close(called(trainer.step, inputs), expected, tolerance)
    ours, theirs = trainer.state_dict(), local.state_dict()
    assert list(ours) == list(theirs)
    for names in (dict(local.named_parameters()), dict(local.named_buffers()).keys() & theirs.keys()):
        if names:
            moved = (torch.cat([(state[name] - before[name]).flatten() for name in names]) for state in (ours, theirs))
            assert_close(*moved, tolerance)
    return trainer
