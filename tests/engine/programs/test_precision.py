"""What `compute_dtype` must leave in f32: positions, and what a program casts to f32."""

import numpy as np
import pytest

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Iota
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Builder

from .workbench import Workbench

pytestmark = pytest.mark.parametrize("narrow", ["bf16", "f16"])

RATES = (10_000 ** -np.linspace(0, 1, 16).reshape(2, 8)).astype(np.float32)
PAIRS = np.arange(4096).reshape(2048, 2)


def run(function, narrow, **arrays):
    """Returns the result, and the dtype of the factors of each product."""
    builder = Builder()
    symbols = {name: builder.input(name, MemoryDesc(own.shape, own.dtype.name)) for name, own in arrays.items()}
    model = builder.program({"y": function(**symbols)}, compute_dtype=narrow).to_json()
    bench = Workbench(**arrays)
    steps = [stage.operation.descriptor for stage in bench.primitive(model).outline.stages]
    return bench.run(model)["y"], [step.weights.dtype for step in steps if step.kind in ("matmul", "inner_product")]


def test_an_outer_product_stays_f32(narrow):
    one, positions = np.ones((1, 1), np.float32), np.array([[257, 511, 2049]], np.float32)
    np.testing.assert_array_equal(run(F.matmul, narrow, a=one, b=positions)[0], positions)


def test_a_product_of_whole_numbers_stays_f32(narrow):
    def from_input(ids, rates):
        return F.matmul(F.multiply(F.cast(ids, "f32"), 0.5), rates)

    def from_iota(rates):
        counts = rates.builder.apply(Iota(dst={"dims": [4096], "dtype": "f32"}))
        return F.linear(F.reshape(counts, [-1, 2]), F.transpose(rates))

    np.testing.assert_allclose(run(from_input, narrow, ids=PAIRS, rates=RATES)[0], PAIRS / 2 @ RATES, rtol=1e-6)
    np.testing.assert_allclose(run(from_iota, narrow, rates=RATES)[0], PAIRS @ RATES, rtol=1e-6)


def test_angles_stay_f32_and_the_layers_after_them_are_narrow(narrow):
    def model(times, rates, w):
        angles = F.multiply(F.matmul(times, rates), 0.5)
        return F.sin(F.matmul(F.matmul(F.cos(F.concat([angles, angles], 1)), w), w))

    identity = np.eye(16, dtype=np.float32)
    y, dtypes = run(model, narrow, times=PAIRS.astype(np.float32), rates=RATES, w=identity)
    np.testing.assert_allclose(y[:, :8], np.sin(np.cos(PAIRS @ RATES / 2)), atol=0.01)
    assert dtypes == ["f32", narrow, narrow]


def test_tokens_masks_and_pixels_are_no_positions(narrow):
    def masked(tokens, table):
        mask = F.unsqueeze(F.cast(tokens, "f32"), 1)
        return F.matmul(F.multiply(F.matmul(F.multiply(F.embedding(tokens, table), mask), table), mask), table)

    def pixels(image, table):
        return F.matmul(F.divide(F.cast(image, "f32"), 255), table)

    table = np.eye(4, dtype=np.float32)
    assert run(masked, narrow, tokens=np.array([0, 1, 1]), table=table)[1] == [narrow, narrow]
    assert run(pixels, narrow, image=np.ones((3, 4), np.uint8), table=table)[1] == [narrow]


def test_one_position_added_to_an_activation_keeps_its_digits(narrow):
    def model(x, step):
        return F.add(F.matmul(x, x), F.cast(step, "f32"))

    x = np.eye(2, dtype=np.float32)
    np.testing.assert_array_equal(run(model, narrow, x=x, step=np.array([4097]))[0], x + 4097)


def test_a_cast_to_f32_holds(narrow):
    def normalized(x, w):
        h = F.cast(F.matmul(x, w), "f32")
        return F.divide(h, F.sqrt(F.mean(F.multiply(h, h))))

    y, dtypes = run(normalized, narrow, x=np.array([[896, -320]], np.float32), w=np.eye(2, dtype=np.float32))
    np.testing.assert_allclose(y, np.array([[896, -320]]) / np.hypot(896, 320) * 2**0.5, rtol=1e-6)
    assert dtypes == [narrow]


def test_a_product_of_two_casts_stays_f32(narrow):
    x = np.array([[2049, 1], [0, 1]], np.float32)
    y, _ = run(lambda x: F.matmul(F.cast(x, "f32"), F.transpose(F.cast(x, "f32"))), narrow, x=x)
    np.testing.assert_array_equal(y, x @ x.T)


def test_f64_is_left_alone(narrow):
    def model(x, w):
        shifted = F.subtract(F.matmul(x, w), F.index(x, (0, 0)))
        return F.add(F.cast(shifted, "f32"), 0.5)

    y, dtypes = run(model, narrow, x=1.7e9 + np.array([[0.0, 1, 30]]), w=np.eye(3))
    np.testing.assert_array_equal(y, [[0.5, 1.5, 30.5]])
    assert dtypes == ["f64"]
