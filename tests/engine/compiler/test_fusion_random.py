"""Random programs give the same results fused as unfused. In f32 a join changes no operation, so the match is tight."""

import math
import random

import numpy as np
import pytest

from tensorwire_engine.compiler.fusion import GPU
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.lowering import program as lowering
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Builder
from tests.engine.programs.workbench import Workbench

pytestmark = pytest.mark.slow


class Drawn:
    """Each `step_` takes an f32 value, and returns another or None."""

    def __init__(self, seed, length, with_casts):
        self.draw, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.builder, self.arrays, self.with_casts = Builder(), {}, with_casts
        self.values = [self.input(self.draw.choices([1, 2, 3, 4, 4, 6], k=self.draw.choice([2, 3, 4, 4])))]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_binary] * 4 + [self.step_eltwise, self.step_cast]
        while len(self.values) <= length:
            x = self.values[-1] if self.draw.random() < 0.75 else self.draw.choice(self.values)
            result = self.draw.choice(steps)(x, x.desc.dims)
            if result is not None and result is not x and math.prod(result.desc.dims) <= 600:
                self.values.append(result)
        chosen = [self.values[-1], *self.draw.sample(self.values[1:-1], self.draw.choice([0, 1, 2]))]
        self.outputs = {f"y{index}": value for index, value in enumerate(chosen)}

    def input(self, dims):
        name = f"x{len(self.arrays)}"
        self.arrays[name] = self.noise.uniform(-1, 1, dims).astype(np.float32)
        return self.builder.input(name, MemoryDesc(dims))

    def operand(self, dims):
        """Something that broadcasts to these dims."""
        fitting = [own for own in self.values if len(own.desc.dims) == len(dims)]
        fitting = [own for own in fitting if all(a in (1, b) for a, b in zip(own.desc.dims, dims, strict=True))]
        if fitting and self.draw.random() < 0.7:
            return self.draw.choice(fitting)
        return self.input([self.draw.choice([dim, dim, 1]) for dim in dims])

    def axis(self, dims):
        return self.draw.randrange(len(dims))

    def step_eltwise(self, x, _):
        return self.draw.choice([F.relu, F.tanh, F.gelu, F.negative, F.sigmoid])(x)

    def step_binary(self, x, dims):
        pair = [x, self.operand(dims) if self.draw.random() < 0.85 else 0.75]
        self.draw.shuffle(pair)
        return F.binary(self.draw.choice(["add", "sub", "mul", "mul"]), *pair)

    def step_where(self, x, dims):
        return F.where(F.greater(x, self.operand(dims)), self.operand(dims), x)

    def step_cast(self, x, dims):
        if self.with_casts:
            narrow = F.cast(F.multiply(x, 3), self.draw.choice(["bf16", "bf16", "f16", "s8", "s64", "bool", "f8_e5m2"]))
            move = self.draw.choice([self.step_transpose, self.step_reshape, self.step_concat, lambda own, _: own])
            return F.cast(move(narrow, dims), "f32")
        return None

    def step_dropout(self, x, _):
        return F.dropout(x, 0.25)

    def step_reshape(self, x, old):
        dims, left = [], math.prod(old)
        for _ in range(self.draw.choice([1, 2, 3])):
            dims.append(self.draw.choice([dim for dim in range(1, 9) if not left % dim]))
            left //= dims[-1]
        return F.reshape(x, [*dims, left])

    def step_transpose(self, x, dims):
        return F.transpose(x, self.draw.sample(range(len(dims)), len(dims)))

    def step_slice(self, x, dims):
        axis = self.axis(dims)
        start, step = self.draw.choice([(dims[axis] // 2, 1), (0, 2), (None, -1)])
        return F.slice_axis(x, axis, start, None, step)

    def step_concat(self, x, dims):
        alike = [own for own in (*self.values, x) if (own.desc.dims, own.desc.dtype) == (dims, x.desc.dtype)]
        return F.concat([self.draw.choice(alike), x], self.axis(dims))

    def step_rotate(self, x, dims):
        axis = self.axis(dims)
        if half := dims[axis] // 2:
            turned = F.concat([F.negative(F.slice_axis(x, axis, half, None)), F.slice_axis(x, axis, 0, half)], axis)
            return F.add(F.multiply(x, self.operand(dims)), F.multiply(turned, self.operand(dims)))
        return None

    def step_broadcast(self, x, dims):
        return F.broadcast_to(x, [3 if dim == 1 else dim for dim in dims])

    def step_pad(self, x, dims):
        return F.pad(x, [(0, 0)] * (len(dims) - 1) + [(1, self.draw.choice([0, 1]))])

    def step_reduce(self, x, dims):
        axes = {self.axis(dims), self.axis(dims)}
        reduced = self.draw.choice([F.sum, F.mean, F.max])(x, sorted(axes), keepdims=True)
        return F.subtract(x, reduced) if self.draw.random() < 0.5 else reduced

    def step_softmax(self, x, dims):
        return F.softmax(x, self.axis(dims))

    def step_norm(self, x, dims):
        if math.prod(dims) > 2 * dims[1] and self.draw.random() < 0.5:
            return F.batch_norm(x, self.input(dims[1:2]), self.input(dims[1:2]), eps=0.125)
        return self.draw.choice([F.layer_norm, F.rms_norm])(x, self.input(dims[-1:]), eps=0.125)

    def step_linear(self, x, dims):
        width = self.draw.choice([2, dims[-1]])
        return F.linear(x, self.input([width, dims[-1]]), self.input([width]))

    def step_window(self, x, dims):
        if len(dims) == 4 and min(dims[2:]) > 1:
            groups, stride = self.draw.choice([1, dims[1]]), self.draw.choice([1, 2])
            if self.draw.random() < 0.3:
                return F.avg_pool(x, self.draw.choice([2, dims[2:]]), stride)
            return F.conv(x, self.input([dims[1], dims[1] // groups, 3, 3]), stride=stride, padding=1, groups=groups)
        return None


def results(engine, drawn, trains, fuse):
    fields = {"wrt": list(drawn.arrays)} if trains else {}
    model = drawn.builder.program(drawn.outputs, fuse=fuse, **fields).to_json()
    draws = {name: np.full(model["inputs"][name]["dims"], 7) for name in model["inputs"] if name not in drawn.arrays}
    bench = Workbench(engine, **drawn.arrays, **draws)
    seeds = {name: np.cos(np.arange(math.prod(y.desc.dims))).reshape(y.desc.dims) for name, y in drawn.outputs.items()}
    return bench.train(model, **seeds) if trains else bench.run(model)


def check(engine, seed, trains, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(lowering, "CPU", GPU)
    drawn = Drawn(seed, 8 if trains else 12, with_casts=not trains)
    expected, tolerance = results("numpy", drawn, trains, fuse=False), 1e-6 if engine == "numpy" else 2e-5
    for name, values in results(engine, drawn, trains, fuse=True).items():
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=tolerance * max(abs(expected[name]).max(), 1))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("engine", "seed"),
    [
        *(("numpy", seed) for seed in range(40)),
        *(pytest.param("numpy", seed, marks=pytest.mark.exhaustive) for seed in range(100, 400)),
        *(("cpu", seed) for seed in range(50, 56)),
        pytest.param("opencl", 61, marks=pytest.mark.opencl),
    ],
)
@pytest.mark.sample(every=2)
def test_fused_equals_unfused(engine, seed, trains, monkeypatch):
    check(engine, seed, trains, monkeypatch)
