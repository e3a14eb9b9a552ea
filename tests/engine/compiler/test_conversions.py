"""Rounding into every dtype, and the whole numbers that are never rounded."""

import itertools

import numpy as np
import pytest

from tensorwire_engine.core.dtypes import DType, convert

from ..bounds import FLOAT_FORMATS, Bounds, assert_within
from ..draws import DTYPES
from ..formulas import BINARY
from ..harness import NUMPY, Laid, run

NARROW_FLOATS = ("bf16", "f16", "f8_e5m2", "f8_e4m3")
WHOLE = ("s64", "s32", "s8", "u8", "bool")
_LEAST_NORMAL = 2.0**-126  # below it, f32 and bf16 may flush


def every_value(dtype):
    size = np.dtype(NUMPY[dtype]).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(NUMPY[dtype])


def without_subnormals(values):
    with np.errstate(invalid="ignore"):
        size = np.abs(values.astype(np.float32))
        return values[~((size > 0) & (size < _LEAST_NORMAL))]


def boundaries(dtype):
    """Each value of the dtype, each midpoint between two, and the f32 on either side of those."""
    if dtype in FLOAT_FORMATS:
        grid = np.unique(Bounds.exactly(every_value(dtype)).low)
        grid = grid[np.isfinite(grid)]
        beyond = 2 * grid[-1] - grid[-2]
        grid = np.concatenate([[-beyond], grid, [beyond]])
    else:
        grid = np.concatenate([np.arange(-300, 300), *(np.arange(-2, 3) + edge for edge in (2**23, 2**24))])
    extremes = [2.0**power * sign for power in (-100, 31, 32, 63, 64, 127, np.inf) for sign in (1, -1)]
    with np.errstate(over="ignore"):
        points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, extremes, [-0.0]]).astype(np.float32)
        around = [np.nextafter(points, np.float32(towards)) for towards in (-np.inf, np.inf)]
    nans = np.array([0x7FC00000, 0xFFFFFFFF, 0x7FFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    return without_subnormals(np.concatenate([points, *around, nans]))


def reordered(engine, values, dtype):
    return run(engine, {"kind": "reorder", "dst": {"dtype": dtype}}, src=values)["dst"]


@pytest.mark.opencl_sample(0, 1)
@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, *WHOLE])
@pytest.mark.sample(every=2)
def test_rounding_at_every_boundary(engine_name, dtype):
    values = boundaries(dtype)
    # Devices take other paths for a few values, for many, and for a multiple of their vector width.
    for some in (values[-999:], np.resize(values, (len(values) + 2**16) | 1), np.resize(values, 2**19)):
        assert_within(reordered(engine_name, some, dtype), Bounds.exactly(some))


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, *WHOLE])
@pytest.mark.parametrize("source", ["<f4", ">f4", "<f8"])
def test_the_host_rounds_alike(source, dtype):
    with np.errstate(invalid="ignore"):
        values = boundaries(dtype).astype(source)
    assert_within(convert(values, DType(dtype)), Bounds.exactly(values))


@pytest.mark.opencl_sample(0, 1, 2)
@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, "s8", "u8"])
def test_widening_every_value(engine_name, dtype):
    values = without_subnormals(every_value(dtype))
    for some in (values, np.resize(values, 2**17)):
        widened = reordered(engine_name, some, "f32")
        assert_within(widened, Bounds.exactly(some))
        assert np.array_equal(np.signbit(widened[widened == 0]), some[widened == 0].view(f"u{some.itemsize}") != 0)


def test_every_narrow_value_into_every_dtype():
    for source, target in itertools.product([*NARROW_FLOATS, "s8", "u8"], DTYPES):
        values = without_subnormals(every_value(source))
        assert_within(reordered("cpu", values, target), Bounds.exactly(values), f"{source} as {target}")
        assert_within(convert(values, DType(target)), Bounds.exactly(values), f"{source} as {target} on the host")


def test_worked_examples(engine_name):
    assert reordered(engine_name, [127.5, -129, 2.5, np.nan], "s8").tolist() == [127, -128, 2, 0]
    assert reordered(engine_name, [np.inf, -np.inf, 2**31], "s32").tolist() == [2**31 - 1, -(2**31), 2**31 - 1]
    assert reordered(engine_name, [np.inf, -np.inf, 2**63], "s64").tolist() == [2**63 - 1, -(2**63), 2**63 - 1]
    np.testing.assert_equal(reordered(engine_name, [464, 464.1, np.inf], "f8_e4m3").astype(float), [448, *[np.nan] * 2])


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16", "f8_e4m3", "s64"])
def test_a_move_keeps_every_bit(engine_name, dtype):
    bits = np.random.default_rng(0).bytes(64 * 66 * np.dtype(NUMPY[dtype]).itemsize)
    values = np.frombuffer(bits, NUMPY[dtype]).reshape(64, 66)
    assert run(engine_name, {"kind": "reorder"}, src=Laid(values, "Ba4b"))["dst"].tobytes() == bits
    assert run(engine_name, {"kind": "shuffle", "group_size": 1}, src=Laid(values, "Ba4b"))["dst"].tobytes() == bits


def saturated(numbers, dtype):
    if dtype == "bool":
        return [bool(number) for number in numbers]
    limits = np.iinfo(NUMPY[dtype])
    return [min(max(int(number), limits.min), limits.max) for number in numbers]


LARGE = [0, 1, -1, 255, 256, -129, 2**24 + 1, 2**31 - 1, 2**31, -(2**31) - 1, 2**32, 2**53 + 1, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize(
    ("source", "target"), [*(("s64", target) for target in WHOLE[1:]), ("s32", "s64"), ("s8", "u8"), ("u8", "s8")]
)
def test_whole_numbers_saturate_and_are_never_rounded(engine_name, source, target):
    values = np.array(saturated(LARGE, source), NUMPY[source])
    assert reordered(engine_name, values, target).tolist() == saturated(values.tolist(), target)
    assert convert(values, DType(target)).tolist() == saturated(values.tolist(), target)


@pytest.mark.parametrize(
    ("algorithm", "dtype"),
    [("add", "s64"), ("sub", "s32"), ("mul", "s64"), ("max", "s64"), ("min", "s64"), ("gt", "bool"), ("eq", "u8")],
)
def test_binary_on_whole_numbers_is_exact(engine_name, algorithm, dtype):
    left = np.array([2**31 - 1, 2**31 - 1, 2**24 + 1, -(2**31), 2**24 + 1], np.int32)
    right = np.array([2**31 - 2, 2**31 - 1, 2**24, 2**31 + 1, -(2**33) - 1], np.int64)
    op = {"kind": "binary", "algorithm": algorithm, "dst": {"dtype": dtype}}
    exact = BINARY[algorithm](left.astype(object), right.astype(object))
    assert run(engine_name, op, src=left, src_1=right)["dst"].tolist() == saturated(exact, dtype)


def test_integers_divide_in_f32_and_round_to_even(engine_name):
    """Each tie must be hit exactly, by a quotient that is correctly rounded."""
    left, right = np.arange(-600, 600, dtype=np.int32)[:, None], np.arange(1, 200, dtype=np.int32)[None]
    op = {"kind": "binary", "algorithm": "div"}
    np.testing.assert_equal(run(engine_name, op, src=left, src_1=right)["dst"], np.rint(left / right))
    by_zero = run(engine_name, op, src=np.array([7, -7, 0], np.int32), src_1=np.zeros(1, np.int32))
    assert by_zero["dst"].tolist() == [2**31 - 1, -(2**31), 0]


@pytest.mark.parametrize("algorithm", ["sum", "max", "min"])
def test_reductions_of_whole_numbers_are_exact(engine_name, algorithm):
    op = {"kind": "reduction", "algorithm": algorithm, "dst": {"dims": [2, 1]}}
    for length in (5, 300_000):
        values = np.random.default_rng(0).integers(2**40, 2**41, (2, length)) * [[1], [-1]]
        assert run(engine_name, op, src=values)["dst"][:, 0].tolist() == getattr(values, algorithm)(1).tolist()


def test_a_sum_saturates_only_at_its_end(engine_name):
    op = {"kind": "reduction", "algorithm": "sum", "dst": {"dims": [2, 1]}}
    values = np.array([[127, 127, -128, -120], [127, 127, 127, -128]], np.int8)
    assert run(engine_name, op, src=values)["dst"].tolist() == [[6], [127]]


def test_int8_products_are_summed_exactly(engine_name):
    numbers = np.random.default_rng(0)
    left, right = numbers.integers(200, 256, (3, 5000), np.uint8), numbers.integers(100, 128, (5000, 4), np.int8)
    outputs = run(engine_name, {"kind": "matmul", "dst": {"dtype": "s32"}}, src=left, weights=right)
    np.testing.assert_equal(outputs["dst"], left.astype(np.int64) @ right)


def test_any_byte_but_zero_is_true(engine_name):
    truths = np.array([0, 1, 2, 128, 255], np.uint8).view(np.bool_)
    assert reordered(engine_name, truths, "f32").tolist() == [0, 1, 1, 1, 1]
    count = {"kind": "reduction", "algorithm": "sum", "dst": {"dims": [1], "dtype": "s32"}}
    assert run(engine_name, count, src=truths)["dst"].tolist() == [4]
    either = run(engine_name, {"kind": "binary", "algorithm": "add"}, src=truths, src_1=truths)["dst"]
    assert either.view(np.uint8).tolist() == [0, 1, 1, 1, 1]
    large = np.array([2**53 + 1], np.int64)
    chosen = run(engine_name, {"kind": "binary", "algorithm": "select"}, src=large, src_1=-large, src_2=truths)["dst"]
    assert chosen.tolist() == [-(2**53) - 1, *[2**53 + 1] * 4]
