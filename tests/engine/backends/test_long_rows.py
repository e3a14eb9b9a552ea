"""Sorts and scans of rows that are much longer than a tile are right, and take no memory that the ledger misses."""

import tracemalloc

import numpy as np
import pytest

from tensorwire_engine.compiler.scratch import SCRATCHPAD
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.harness import poisoned_engine

LENGTH = 2**21 + 77
MOST_UNBOOKED_BYTES = 10 * 2**20  # one s64 copy of the row takes 16 MiB
RANDOM = np.random.default_rng(0)


def execute(descriptor, **inputs):
    engine = poisoned_engine("cpu")
    operation = resolve_json(descriptor, {name: MemoryDesc(own.shape, own.dtype.name) for name, own in inputs.items()})
    primitive = engine.primitive(operation)
    outputs = {name: np.zeros(desc.dims, desc.dtype.numpy) for name, desc in operation.outputs.items()}
    buffers = {name: own.reshape(-1).view(np.uint8) for name, own in (inputs | outputs).items()}
    buffers |= {SCRATCHPAD: engine.device.allocate(primitive.scratchpad_bytes), "(status)": np.zeros(64, np.uint8)}
    tracemalloc.start()
    try:
        with engine.device.queue() as queue:
            primitive.execute(queue, buffers)
        assert tracemalloc.get_traced_memory()[1] < MOST_UNBOOKED_BYTES
    finally:
        tracemalloc.stop()
    return outputs


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_top_k(dtype):
    values = RANDOM.integers(-(2**63), 2**63, 5000) if dtype == "int64" else RANDOM.standard_normal(5000, np.float32)
    src = RANDOM.choice(values, LENGTH)  # with many ties, which keep their order
    order = np.argsort(src, kind="stable")
    for k in (1000, LENGTH - 5):
        outputs = execute({"kind": "top_k", "k": k, "axis": 0, "largest": False}, src=src)
        assert np.array_equal(outputs["indices"], order[:k]) and np.array_equal(outputs["dst"], src[order[:k]])


def test_the_gradient_of_an_embedding_with_runs_that_span_pieces():
    indices = RANDOM.choice(6, LENGTH, p=[0.5, 0.001, 0, 0.4, 0.00001, 0.09899])
    diff_dst = RANDOM.random((LENGTH, 2), np.float32)
    descriptor = {"kind": "embedding", "prop": "backward_weights", "weights": {"dims": [6, 2]}}
    (gradient,) = execute(descriptor, indices=indices, diff_dst=diff_dst).values()
    expected = np.stack([np.bincount(indices, column, 6) for column in diff_dst.T], axis=1)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)
