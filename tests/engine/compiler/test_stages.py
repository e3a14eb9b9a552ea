"""A program's repeated ops are lowered once, and relocated."""

from dataclasses import replace

import numpy as np
import pytest

from tensorwire_engine.compiler.device import Address
from tensorwire_engine.compiler.schedule import Schedule
from tensorwire_engine.compiler.stages import Placeholders
from tensorwire_engine.core.errors import IndexOutOfRange
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.programs.workbench import Workbench, op, program

RANDOM = np.random.default_rng(0)


def stack(layers, **fields):
    ops = []
    for i in range(layers):
        ops.append(op("softmax", f"src=x{i} dst=s{i}"))
        ops.append(op("cumsum", f"src=s{i} dst=x{i + 1}", axis=1))
    return program(["x0"], ops, [f"x{layers}"], **fields)


def expected(x, layers):
    for _ in range(layers):
        x = np.cumsum(np.exp(x) / np.exp(x).sum(1, keepdims=True), 1)
    return x


@pytest.fixture
def scheduled(monkeypatch):
    """The sweeps that have been scheduled."""
    sweeps, add = [], Schedule.add
    monkeypatch.setattr(Schedule, "add", lambda self, sweep: (sweeps.append(sweep), add(self, sweep)))
    return sweeps


@pytest.mark.parametrize("engine", ["cpu", "numpy", pytest.param("opencl", marks=pytest.mark.opencl)])
def test_more_layers_schedule_no_more_sweeps(engine, scheduled):
    counts = []
    for layers, rows in ((3, 37), (9, 41)):
        x = RANDOM.normal(size=(rows, 5)).astype(np.float32)
        scheduled.clear()
        result = Workbench(engine, x0=x).run(stack(layers))[f"x{layers}"]
        np.testing.assert_allclose(result, expected(x.astype(np.float64), layers), rtol=1e-5)
        counts.append(len(scheduled))
    assert 0 < counts[0] == counts[1]


def test_another_program_reuses_the_lowered_ops_and_is_charged_for_them(scheduled):
    bench = Workbench(x0=np.ones((43, 5), np.float32))
    first = bench.primitive(stack(2) | {"fuse": False})
    scheduled.clear()
    second = bench.primitive(stack(6) | {"fuse": False})
    assert not scheduled
    assert (second.work, len(second.launches)) == (3 * first.work, 3 * len(first.launches))


def test_each_relocated_check_has_its_own_flag_and_names_its_own_op():
    ops = [op("gather", f"src=table indices={name} dst=from_{name}") for name in "abc"]
    descriptor = program(["table", *"abc"], ops, [f"from_{name}" for name in "abc"])
    for place, broken in enumerate("abc"):
        indices = {name: np.array([0, 9 if name == broken else 1]) for name in "abc"}
        with pytest.raises(IndexOutOfRange, match=rf"{broken}: ops\[{place}\]"):
            Workbench(table=np.ones((3, 2), np.float32), **indices).run(descriptor)


def test_a_tensor_that_starts_at_a_single_element_keeps_its_misalignment():
    """As in `x[1] * x[1:9]`. A kernel that took the slice for aligned would load it as vectors, and fault on a GPU."""
    operation = resolve_json({"kind": "binary", "algorithm": "mul", "src": {"dims": [1]}, "src_1": {"dims": [8]}})
    real = {"src": Address("x", 4), "src_1": Address("x", 4), "dst": Address("y")}
    placeholders = Placeholders.of(operation, real)
    lowered = placeholders.locations(real)
    assert lowered["src_1"].offset == 4
    for name, (placeholder, offset) in lowered.items():
        buffer, start = placeholders.moves[placeholder]
        assert (buffer, start + offset) == real[name]


@pytest.mark.opencl
def test_a_stage_far_into_the_scratchpad_keeps_its_kernel_with_32_bit_indices(monkeypatch):
    x = RANDOM.normal(size=(47, 50)).astype(np.float32)
    bench = Workbench("opencl", x0=x)
    monkeypatch.setattr(bench.engine.device, "tuning", replace(bench.engine.device.tuning, wide_from=4000))
    ops = [op("softmax", f"src=x{i} dst=x{i + 1}") for i in range(4)]
    result = bench.run(program(["x0"], ops, ["x4"]))["x4"]
    for _ in ops:
        x = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(result, x, rtol=1e-5)
    launches = bench.primitive(program(["x0"], ops, ["x4"])).launches
    assert len({id(launch.command.kernel) for launch in launches}) == 1
