"""A new length costs work for each distinct op alone, and gives the plan and the numbers of a first build."""

import copy
from collections import Counter

import pytest
import torch

from tensorwire.torch import _lowering
from tensorwire_engine.compiler.schedule import Schedule
from tensorwire_engine.compiler.stages import Templates
from tensorwire_engine.core.shape_cache import ShapeCache
from tensorwire_engine.lowering import program
from tensorwire_engine.programs import binding
from tests.sdk.torch import models
from tests.sdk.torch.comparing import assert_close, check_training, local_step, sgd, trainer_for


class Blocks(torch.nn.Sequential):
    def __init__(self, layers):
        layer = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
        super().__init__(*(copy.deepcopy(layer) for _ in range(layers)))


@pytest.fixture
def work(monkeypatch):
    """Counts the calls that a new shape should need few of. The test's server is in this process."""
    counts = Counter()

    def count(name, holder, attribute):
        function = getattr(holder, attribute)
        monkeypatch.setattr(holder, attribute, lambda *args: counts.update([name]) or function(*args))

    count("rules", _lowering, "_applied")
    count("descriptors", binding, "parse_descriptor")
    count("plans", program, "plan_program")
    count("sweeps", Schedule, "add")
    monkeypatch.setattr(program, "_PLANS", ShapeCache())
    return counts


@pytest.mark.slow
def test_the_work_for_a_new_length_does_not_grow_with_the_layers(session, work, monkeypatch):
    monkeypatch.setattr(Templates, "share", lambda _: None)  # or the second model would reuse the first one's work
    found, loss, lengths = [], torch.nn.functional.mse_loss, (5, 11, 7)
    for layers in (3, 5):
        binding._resolve_small.cache_clear()
        model, batches = Blocks(layers), [(torch.randn(3, length, 16),) * 2 for length in lengths]
        twin, trainer = copy.deepcopy(model), trainer_for(session, model, loss, sgd(model), batches[0])
        optimizer = sgd(twin)
        for batch in batches:
            work.clear()
            assert_close(trainer.step(*batch), local_step(twin, loss, optimizer, batch), 1e-4)
        found.append(dict(work))
    assert found[0] == found[1]
    assert found[0].keys() == {"rules", "descriptors", "sweeps"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "labels"), [(models.bert, "classes"), pytest.param(models.llama, "tokens", marks=pytest.mark.exhaustive)]
)
def test_a_replayed_plan_trains_as_pytorch_does(session, work, make, labels):
    shapes = [(3, 7), (3, 12), (3, 9), (3, 8), (3, 16), (3, 3), (2, 5), (4, 11), (5, 6), (2, 2), (3, 13), (3, 14)]
    check_training(session, make(), None, [models.text(*shape, labels) for shape in shapes])
    assert work["plans"] < len(shapes)
