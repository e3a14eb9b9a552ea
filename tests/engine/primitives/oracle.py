"""Holds a kind, forward and through its gradient ops, against a function of PyTorch tensors in float64."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from tensorwire_engine.backends.cpu import product, tiling
from tensorwire_engine.lowering import batches
from tests.engine.bounds import SUM_ULPS, ULP, Bounds, assert_within
from tests.engine.draws import Draw
from tests.engine.harness import poisoned_engine, run
from tests.engine.model import _attributes

WEIGHTED_PROPS = ("backward_data", "backward_weights")


@pytest.fixture
def draws(request, engine_name):
    count = int(os.environ.get("RANDOM_EXAMPLES", 30 if engine_name == "cpu" else 1))
    return [Draw(f"{request.node.name} {index}") for index in range(count)]


@pytest.fixture(params=["as small", "as if large"])
def engine(request, engine_name, monkeypatch):
    """With its thresholds lowered, an engine tiles, tunes, and cuts into parts and pieces even small tensors."""
    if request.param == "as small":
        return poisoned_engine(engine_name)
    engine = poisoned_engine(engine_name, purpose="windows as if large")
    monkeypatch.setattr(batches, "_PIECE_ELEMENTS", 100)
    if engine_name == "cpu":
        for name, size in {"TILE_ELEMENTS": 400, "_LARGEST_TILE": 12, "_SHORTEST_RUN": 2, "_WIDEST_PARTIAL": 4}.items():
            monkeypatch.setattr(tiling, name, size)
        for name, size in {"_SIDE": 20, "_DEPTH": 15}.items():
            monkeypatch.setattr(product, name, size)
    else:
        engine.device.tuning = replace(engine.device.tuning, tuned_from=0, fewest_steps=2, compute_units=132)
    return engine


def derive(function, arrays, diff_dst=None):
    """`dst`, and with a `diff_dst` the gradient of each array."""
    leaves = {name: torch.tensor(array.astype(np.float64), requires_grad=True) for name, array in arrays.items()}
    dst = function(**leaves)
    if diff_dst is not None and dst.requires_grad:
        dst.backward(torch.tensor(diff_dst.astype(np.float64)))
    found = {name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for name, leaf in leaves.items()}
    return {"dst": dst.detach().numpy()} | {f"diff_{name}": gradient.numpy() for name, gradient in found.items()}


def sums_of_products(function, arrays, diff_dst=None, ulps=SUM_ULPS):
    """The bounds of what `derive` gives. The same function of the magnitudes is each sum's Σ|term|."""
    magnitudes = {name: np.abs(array.astype(np.float64)) for name, array in arrays.items()}
    sizes = derive(function, magnitudes, None if diff_dst is None else np.abs(diff_dst))
    values = derive(function, arrays, diff_dst)
    return {name: Bounds.around(value, ulps * ULP * sizes[name]) for name, value in values.items()}


def arrays_of(inputs):
    return {name: getattr(given, "values", given) for name, given in inputs.items()}


def check(engine, op, inputs, bounds):
    """`bounds` has `dst` as it is before the attributes."""
    try:
        outputs = run(engine, op, **inputs)
        with np.errstate(all="ignore"):
            bounds = bounds | _attributes(op, arrays_of(inputs), bounds["dst"])
        for name in outputs.keys() - {"workspace"}:
            assert outputs[name].shape == np.shape(bounds[name].low)
            assert_within(outputs[name], bounds[name], name)
    except Exception as error:
        error.add_note(f"descriptor: {op}\ninputs: { {name: getattr(x, 'spec', x) for name, x in inputs.items()} }")
        raise
    return outputs
