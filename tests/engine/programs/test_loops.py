"""Loops over parts of a tensor: their gradients equal PyTorch's, and their cost grows linearly with the steps."""

import random

import numpy as np
import pytest
import torch

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Builder

from .workbench import Workbench

WIDTH = 64


class Ours:
    tanh, concat, add, multiply = map(staticmethod, (F.tanh, F.concat, F.add, F.multiply))
    index, reshape, transpose, sum = map(staticmethod, (F.index, F.reshape, F.transpose, F.sum))
    take_along_axis, embedding = staticmethod(F.take_along_axis), staticmethod(F.embedding)


class Theirs:
    tanh, concat, add, multiply = torch.tanh, torch.cat, torch.add, torch.mul
    index, reshape, transpose, sum = torch.Tensor.__getitem__, torch.reshape, torch.t, torch.sum
    embedding = staticmethod(torch.nn.functional.embedding)
    take_along_axis = staticmethod(lambda x, indices, axis: torch.gather(x, axis, indices))


def summed(part):
    """A loop that adds up a function of one part at each step."""

    def loop(f, x, at, steps):
        total = 0.0
        for t in range(steps):
            total = f.add(f.sum(f.tanh(f.multiply(part(f, x, f.index(at, t), t, steps), 1 + t / steps))), total)
        return total

    return loop


def writes(f, x, _, steps):
    """`out[t] = tanh(out[t - 1] + x[t])`."""
    out = f.multiply(x, 0.5)
    for t in range(1, steps):
        row = f.tanh(f.add(f.index(out, slice(t - 1, t)), f.index(x, slice(t, t + 1))))
        parts = [f.index(out, slice(t)), row, f.index(out, slice(t + 1, None))]
        out = f.concat(parts if t + 1 < steps else parts[:2])
    return f.sum(f.tanh(out))


def appends(f, x, _, steps):
    out = f.index(x, slice(1))
    for t in range(1, steps):
        out = f.concat([out, f.tanh(f.add(f.index(out, slice(t - 1, t)), f.index(x, slice(t, t + 1))))])
    return f.sum(f.tanh(out))


LOOPS = {
    "rows": summed(lambda f, x, i, t, n: f.index(x, t)),
    "a transpose at each step": summed(lambda f, x, i, t, n: f.index(f.transpose(x), (slice(None), t))),
    "elements": summed(lambda f, x, i, t, n: f.index(x, (t, t % WIDTH))),
    "windows": summed(lambda f, x, i, t, n: f.index(x, slice(t, t + 3))),
    "interleaved": summed(lambda f, x, i, t, n: f.index(f.reshape(x, [-1]), slice(t, None, n))),
    "gather": summed(lambda f, x, i, t, n: f.index(x, i)),
    "gather on two axes": summed(lambda f, x, i, t, n: f.index(x, (f.reshape(i, [2, 1]), f.index(i, slice(1))))),
    "take_along_axis": summed(lambda f, x, i, t, n: f.take_along_axis(x, f.reshape(i, [1, 2]), 0)),
    "embedding": summed(lambda f, x, i, t, n: f.embedding(i, x)),
    "writes": writes,
    "appends": appends,
}


def checked_cost(loop, steps, engine="cpu", **fields):
    """Compares the loss and its gradient with PyTorch's. Returns the bytes written and the most that are alive."""
    rng = np.random.default_rng(steps)
    x, at = rng.normal(size=(steps, WIDTH)).astype(np.float32), rng.integers(steps, size=(steps, 2))
    builder = Builder()
    symbols = builder.input("x", MemoryDesc(x.shape)), builder.input("at", MemoryDesc(at.shape, "s64"))
    model = builder.program({"loss": loop(Ours, *symbols, steps)}, wrt=["x"], **fields).to_json()
    bench = Workbench(engine, x=x, at=at)
    results = bench.train(model, loss=1)

    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    loss = loop(Theirs, leaf, torch.tensor(at), steps)
    np.testing.assert_allclose(results["loss"], loss.item(), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(results["diff_x"], torch.autograd.grad(loss, leaf)[0], rtol=1e-5, atol=1e-5)

    outlines = [bench.primitive(model | {"prop": prop}).outline for prop in ("forward_training", "backward")]
    stages = [stage.operation for outline in outlines for stage in outline.stages]
    written = sum(desc.size_bytes for own in stages for name, desc in own.written.items() if name != "workspace")
    return written, max(outline.live_bytes for outline in outlines)


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.sample(every=4)
def test_a_loop_costs_no_more_than_its_steps(name):
    steps = 48
    written, live = checked_cost(LOOPS[name], steps)
    size = steps * WIDTH * 4  # a gradient of the whole of x at each step would write 48 times this, and more
    assert written < 40 * size
    assert live < 20 * size


@pytest.mark.opencl_sample(2)
@pytest.mark.parametrize("name", ["rows", "windows", "writes"])
def test_loops_on_every_engine(engine_name, name):
    checked_cost(LOOPS[name], 12, engine_name)


def test_the_gradients_of_many_uses_are_not_all_kept():
    def loop(f, x, _, steps):
        h = x
        for _ in range(100):
            h = f.tanh(f.multiply(f.add(h, x), 0.5))
        return f.sum(h)

    assert checked_cost(loop, 16)[1] < 40 * 16 * WIDTH * 4


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sample(every=3)
def test_random_slices_and_writes(seed):
    def loop(f, x, _, steps):
        draw, total, versions = random.Random(seed), 0.0, [x]

        def span(size, step=1):
            start = draw.randrange(size)
            return slice(start, draw.randint(start + 1, min(size, start + draw.choice([2, size]))), step)

        for _ in range(draw.choice([3, 24])):
            source = draw.choice(versions[-2:])
            if draw.random() < seed % 3 / 3:
                rows = span(steps)
                new = f.tanh(f.index(draw.choice(versions), rows))
                versions.append(
                    f.concat([f.index(source, slice(rows.start)), new, f.index(source, slice(rows.stop, None))])
                )
            else:
                columns = span(WIDTH, draw.choice([1, 3])) if draw.random() < seed % 2 / 2 else slice(None)
                total = f.add(f.sum(f.tanh(f.index(source, (span(steps), columns)))), total)
        return f.add(f.sum(f.tanh(f.index(versions[-1], span(steps)))), total)

    checked_cost(loop, 12, fuse=seed % 5 != 0)


def test_reversed_slices():
    builder = Builder()
    x = builder.input("x", MemoryDesc([30]))
    keys = [slice(start, stop, -step) for start, stop in ((9, None), (29, 12), (25, 11)) for step in (1, 2, 3, 4, 5)]
    model = builder.program({"y": F.concat([F.index(x, key) for key in keys])}, wrt=["x"]).to_json()
    taken = np.concatenate([np.arange(30)[key] for key in keys])
    seed = np.arange(len(taken))
    results = Workbench(x=np.zeros(30, np.float32)).train(model, y=seed)
    np.testing.assert_array_equal(results["diff_x"], np.bincount(taken, seed, 30))


def test_narrow_gradients_are_summed_in_f32():
    """In bf16, 256 + 1 is 256."""
    builder = Builder()
    x = builder.input("x", MemoryDesc([2], "bf16"))
    model = builder.program({"y": F.concat([x] * 320)}, wrt=["x"], fuse=False).to_json()
    bench = Workbench(x=np.zeros(2, x.desc.dtype.numpy))
    np.testing.assert_array_equal(bench.train(model, y=np.ones(640))["diff_x"].astype(float), [320, 320])
