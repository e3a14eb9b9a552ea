"""A plan that is replayed for new sizes is the plan that the planner makes for them."""

import pytest

from tensorwire_engine.compiler.fusion import CPU, GPU, fused_steps
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.core.shape_cache import ShapeCache
from tensorwire_engine.lowering import IMPLEMENTATIONS
from tensorwire_engine.primitives import QuantizedMatmul
from tensorwire_engine.primitives.contract.operation import resolve
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Builder
from tensorwire_engine.programs.planning import plan_program


def block(rows, length, prop):
    builder = Builder()
    x, w = builder.input("x", MemoryDesc([rows, length, 8])), builder.input("w", MemoryDesc([8, 8]))
    hidden = F.tanh(F.matmul(x, w))
    scores = F.softmax(F.matmul(hidden, F.swapaxes(hidden, 1, 2)), -1)
    joined = F.concat([F.matmul(scores, x), F.index(hidden, (slice(None), slice(1, None)))], 1)
    y = F.mean(F.reshape(joined, [-1, 8]), 0)
    return resolve(builder.program({"y": y}, prop=prop, wrt=["w", "x"], compute_dtype="bf16")).descriptor


def spelled(steps):
    """Without what only tells whether equal objects are one object."""
    return [
        (
            step.node.operation.key,
            step.origins,
            {name: (value.desc, value.slot, value.offset) for name, value in step.values.items()},
            [
                (sweep.dims, sweep.reduced, sweep.views, [(own.op, own.data) for own in sweep.nodes])
                for sweep in step.sweeps
            ],
        )
        for step in steps
    ]


@pytest.mark.parametrize("costs", [CPU, GPU])
@pytest.mark.parametrize("prop", ["forward_inference", "backward"])
def test_replayed_steps_equal_planned_ones(costs, prop):
    cache, calls = ShapeCache(), []

    def steps(program):
        return fused_steps(plan_program(program), IMPLEMENTATIONS, costs, is_strict=True)

    shapes = [(3, length) for length in (21, 37, 11, 30, 8, 64, 24, 3, 50, 17)] + [(5, 13), (7, 19), (6, 40), (9, 33)]
    for shape in shapes:
        program = block(*shape, prop)
        replayed = cache.get(None, lambda own: calls.append(own) or steps(own), program)
        assert spelled(replayed) == spelled(steps(program))
    assert len(calls) < len(shapes) * 3 / 4


def test_a_product_with_8_bit_weights_is_replayed_for_other_widths():
    cache, calls, widths = ShapeCache(), [], [160, 224, 352, 416, 544, 608, 40]

    def steps(program):
        return fused_steps(plan_program(program), IMPLEMENTATIONS, GPU._replace(has_cores=True), is_strict=True)

    for width in widths:
        builder = Builder()
        descs = {"src": ([3, width], "bf16"), "weights": ([7, width], "s8"), "weight_scales": ([7, 1], "f32")}
        inputs = {name: builder.input(name, MemoryDesc(*desc)) for name, desc in descs.items()}
        program = resolve(builder.program({"y": F.relu(F.apply(QuantizedMatmul(), **inputs))})).descriptor
        replayed = cache.get(None, lambda own: calls.append(own) or steps(own), program)
        assert spelled(replayed) == spelled(steps(program))
    assert len(calls) < len(widths)
