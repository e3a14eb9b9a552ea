"""A few rows times large weights on tensor cores, against float64."""

import numpy as np
import pytest

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import QuantizedMatmul
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Builder
from tests.engine.harness import NUMPY, Laid, run
from tests.engine.primitives.test_generation import normal

from .cores import engine_with, kernels

pytestmark = [pytest.mark.opencl, pytest.mark.slow]

THIN, OUTPUTS = "tuned_thin_product", 69


@pytest.fixture
def engine(monkeypatch):
    return engine_with(monkeypatch, "mma", thin_outputs=OUTPUTS)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-6 * abs(wanted[np.isfinite(wanted)]).max())


def rare(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(("rows", "dtype"), [(29, "bf16"), rare(2, "bf16"), rare(11, "f16")])
def test_ragged_sizes_with_an_epilogue(engine, rows, dtype):
    src, weights = normal(0, rows, 1096, dtype=dtype), normal(1, OUTPUTS, 1096, dtype=dtype)
    weights[3, -1] = np.inf
    bias, residual = normal(2, OUTPUTS), normal(3, rows, OUTPUTS)
    descriptor = {
        "kind": "inner_product",
        "post_ops": [{"kind": "binary", "algorithm": "add"}],
        "dst": {"dtype": "f32"},
    }
    outputs = run(engine, descriptor, src=Laid(src, [1104, 1]), weights=weights, bias=bias, post_op_0_src_1=residual)
    assert kernels(outputs) == [THIN]
    assert_close(outputs["dst"], src.astype(float) @ weights.astype(float).T + bias + residual)


def test_rows_that_are_not_aligned_take_another_kernel(engine):
    src, weights = normal(0, 2, 64, dtype="bf16"), normal(1, OUTPUTS, 64, dtype="bf16")
    outputs = run(engine, {"kind": "inner_product", "dst": {"dtype": "f32"}}, src=Laid(src, [68, 1]), weights=weights)
    assert THIN not in kernels(outputs)
    assert_close(outputs["dst"], src.astype(float) @ weights.astype(float).T)


def quantized(seed, bits, stored, group, has_zero_points, inputs, dtype):
    """The arguments, and the weights that they stand for."""
    numbers, lowest = np.random.default_rng(seed), -128 * (stored == "s8")
    codes = lowest + numbers.integers(0, 2**bits, (OUTPUTS, inputs // group, group))
    scales, zero_points = normal(seed, *codes.shape[:2], dtype=dtype), np.array(lowest + 2 ** (bits - 1))
    packed = codes if bits == 8 else codes[..., : group // 2] + 16 * codes[..., group // 2 :]
    arrays = {"weights": packed.astype(NUMPY[stored]).reshape(OUTPUTS, -1), "weight_scales": scales}
    if has_zero_points:
        zero_points = lowest + numbers.integers(0, 256, scales.shape)
        arrays["weight_zero_points"] = zero_points.astype(NUMPY[stored])
    weights = (scales.astype(float)[..., None] * (codes - zero_points[..., None])).reshape(OUTPUTS, inputs)
    return arrays, weights if group == inputs else weights.astype(NUMPY[dtype]).astype(float)


def test_a_gated_layer_of_one_row_is_one_launch(engine):
    builder, arrays, sums, products = Builder(), {"x": normal(0, 1, 2112, dtype="bf16")}, [], []
    x = builder.input("x", MemoryDesc([1, 2112], "bf16"))
    for seed in range(2):
        given, weights = quantized(seed, 4, "u8", 32, True, 2112, "bf16")
        inputs = {name: builder.input(f"{name}{seed}", MemoryDesc(**Laid(own).spec)) for name, own in given.items()}
        arrays |= {f"{name}{seed}": own for name, own in given.items()}
        sums.append(F.apply(QuantizedMatmul(bits=4, dst={"dtype": "f32"}), src=x, **inputs))
        products.append(arrays["x"].astype(float) @ weights.T)
    outputs = run(engine, builder.program({"y": F.multiply(F.relu(sums[0]), sums[1])}).to_json(), **arrays)
    assert kernels(outputs) == [THIN]
    assert_close(outputs["y"], np.maximum(products[0], 0) * products[1])


@pytest.mark.parametrize(
    ("bits", "stored", "group", "has_zero_points", "rows", "dtype"),
    [
        rare(4, "u8", 32, True, 2, "bf16"),
        (8, "s8", 1536, False, 1, "bf16"),
        (4, "u8", 64, True, 35, "f16"),
        rare(4, "u8", 512, False, 9, "bf16"),
        rare(8, "u8", 16, True, 3, "bf16"),
        rare(8, "u8", 128, False, 3, "f16"),
        rare(8, "s8", 32, True, 17, "f16"),
    ],
)
def test_quantized_weights_are_unpacked_exactly(engine, bits, stored, group, has_zero_points, rows, dtype):
    src = normal(2, rows, 1536, dtype=dtype)
    arrays, weights = quantized(0, bits, stored, group, has_zero_points, 1536, dtype)
    outputs = run(engine, {"kind": "quantized_matmul", "bits": bits, "dst": {"dtype": "f32"}}, src=src, **arrays)
    assert kernels(outputs) == [THIN]
    assert_close(outputs["dst"], src.astype(float) @ weights.T)


def test_strided_codes_take_another_kernel_and_round_alike(engine):
    src, (arrays, weights) = normal(2, 3, 64, dtype="bf16"), quantized(0, 4, "u8", 32, True, 64, "bf16")
    arrays["weights"] = Laid(arrays["weights"], "ba")
    outputs = run(engine, {"kind": "quantized_matmul", "bits": 4, "dst": {"dtype": "f32"}}, src=src, **arrays)
    assert THIN not in kernels(outputs)
    assert_close(outputs["dst"], src.astype(float) @ weights.T)
