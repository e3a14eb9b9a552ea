"""Random programs give what their ops give one by one, and what PyTorch does, gradients included."""

import numpy as np
import pytest
import torch

from .random_programs import RandomProgram
from .workbench import Workbench, op, program

pytestmark = pytest.mark.slow

CASES = [
    *(("cpu", seed) for seed in range(50)),
    *(pytest.param("cpu", seed, marks=pytest.mark.exhaustive) for seed in range(50, 150)),
    *(pytest.param("opencl", n, marks=pytest.mark.opencl) for n in (3, 11)),
]


def assert_close(actual, expected, tolerance=2e-5):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1), strict=False)
    assert actual.shape == expected.shape


@pytest.mark.parametrize(("engine", "seed"), CASES)
@pytest.mark.sample(every=3)
def test_a_program_equals_its_ops_run_one_by_one(engine, seed):
    drawn = RandomProgram(seed, length=14 if engine == "cpu" else 8)
    bench = Workbench(engine, **drawn.inputs)
    constants = [name for name in list(drawn.inputs)[1:] if drawn.draw.random() < 0.9]
    one_by_one = Workbench("cpu", **drawn.inputs).request(drawn.ops, drawn.outputs)
    variants = [{"constants": constants}] * 2 + [{}, {"fuse": False, "constants": constants}] * (engine == "cpu")
    for fields in variants:
        results = bench.run(drawn.descriptor(**fields))
        for name in drawn.outputs:
            assert_close(results[name], one_by_one[name], 5e-6)
            assert_close(results[name], drawn.values[name])


@pytest.mark.parametrize(("engine", "seed"), CASES)
@pytest.mark.sample(every=3)
def test_its_gradients_are_pytorch_s(engine, seed):
    drawn = RandomProgram(1000 + seed, length=10 if engine == "cpu" else 5)
    bench = Workbench(engine, **drawn.inputs)
    learnable = [name for name in drawn.inputs if drawn.values[name].requires_grad]
    wrt = [name for name in learnable if name == "in0" or drawn.draw.random() < 0.7]
    seeds = {name: drawn.noise.uniform(-1, 1, drawn.values[name].shape).astype(np.float32) for name in drawn.outputs}
    total = sum((drawn.values[name] * torch.from_numpy(seed)).sum() for name, seed in seeds.items())
    gradients = torch.autograd.grad(total, [drawn.values[name] for name in wrt], materialize_grads=True)
    expected = {f"diff_{name}": gradient for name, gradient in zip(wrt, gradients, strict=True)}
    expected |= {name: drawn.values[name] for name in drawn.outputs}

    model = drawn.descriptor(wrt=wrt, fuse=seed % 4 != 0, constants=sorted(set(drawn.inputs) - set(wrt)))
    apart = bench.train(model, **seeds)
    same = " ".join(f"{name}={name}" for name in [*drawn.inputs, "workspace"])
    halves = [
        op(args=" ".join([same, *(f"{name}={name}" for name in drawn.outputs)]), **model, prop="forward_training"),
        op(args=" ".join([same, *(f"diff_{name}=diff_{name}" for name in [*seeds, *wrt])]), **model, prop="backward"),
    ]
    inputs = [*drawn.inputs, *(f"diff_{name}" for name in seeds)]
    together = bench.run(program(inputs, halves, list(expected), fuse=model["fuse"], constants=model["constants"]))
    for name, values in expected.items():
        assert_close(apart[name], values)
        assert_close(together[name], values)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sample(every=3)
def test_mixed_precision_stays_near_f32_and_keeps_its_dtypes(seed):
    drawn = RandomProgram(2000 + seed, length=8)
    bench = Workbench("cpu", **drawn.inputs)
    wrt = [name for name in drawn.inputs if drawn.values[name].requires_grad]
    seeds = {name: np.ones(drawn.values[name].shape) for name in drawn.outputs}
    results = bench.train(drawn.descriptor(wrt=wrt, compute_dtype="bf16", fuse=seed % 4 != 0), **seeds)
    assert all(values.dtype == np.float32 and np.isfinite(values).all() for values in results.values())
    for name in drawn.outputs:
        assert_close(results[name], drawn.values[name], 0.05)
