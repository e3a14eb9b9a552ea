"""The CPU engine's compiled loops: their accuracy, their bounds, their cache, and processors other than this one."""

import ctypes
import math
import mmap
import platform
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from tensorwire_engine.backends.cpu import threads
from tensorwire_engine.backends.cpu.loops import library
from tensorwire_engine.backends.cpu.loops.code import Code
from tensorwire_engine.backends.cpu.loops.library import host
from tensorwire_engine.backends.cpu.loops.products import multiply_narrow
from tensorwire_engine.compiler.scratch import SCRATCHPAD
from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.programs.binding import resolve_json

from ...compiler.test_conversions import boundaries, every_value, reordered
from ...draws import dropout_inputs, normal
from ...harness import NUMPY, memory, poisoned_engine, run
from ...model import check

RELU = {"kind": "eltwise", "algorithm": "relu"}


@pytest.mark.parametrize(
    ("algorithm", "exact", "ulps"),
    [
        ("exp", np.exp, 2),
        ("log", np.log, 2),
        ("sin", np.sin, 1),
        ("cos", np.cos, 1),
        ("pow", lambda x: x**3, 1),
        ("tanh", np.tanh, 4),
        ("erf", np.vectorize(math.erf), 4),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x)), 3),
        ("soft_relu", lambda x: np.logaddexp(x, 0), 4),
    ],
)
def test_functions_are_close_all_over_f32(algorithm, exact, ulps):
    x = np.arange(0, 2**32, 20_011, dtype=np.uint32).view(np.float32)
    got = run("cpu", {"kind": "eltwise", "algorithm": algorithm, "alpha": 1, "beta": 3}, src=x)["dst"]
    with np.errstate(all="ignore"):
        want = exact(x.astype(np.float64))
        rounded = want.astype(np.float32)
        is_finite = np.isfinite(rounded)
        assert (np.abs(got - want) / np.spacing(np.abs(rounded)))[is_finite].max() <= ulps
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite])


def test_what_f32_holds_comes_out_exact():
    whole = np.arange(-250, 250, dtype=np.float32)
    assert run("cpu", {"kind": "eltwise", "algorithm": "cos"}, src=[0])["dst"] == 1
    for src, beta, want in [(whole, 3, whole * whole * whole), (whole * whole, 0.5, np.abs(whole))]:
        got = run("cpu", {"kind": "eltwise", "algorithm": "pow", "alpha": 1, "beta": beta}, src=src)["dst"]
        np.testing.assert_array_equal(got, want)


def test_a_long_product_with_a_large_result_sums_in_chains():
    """Too many results to cut k into parts, and every rounding errs the same way."""
    k = 2**15 + 77
    src, weights = np.full([370, k], 0.1, NUMPY["bf16"]), np.full([k, 370], 0.7, NUMPY["bf16"])
    outputs = run("cpu", {"kind": "matmul", "dst": {"dtype": "f32"}}, src=src, weights=weights)
    assert not outputs.primitive.scratchpad_bytes
    np.testing.assert_allclose(outputs["dst"], k * float(src[0, 0]) * float(weights[0, 0]), rtol=2**-21)


@pytest.mark.parametrize("zero_point", [0, -128, 255, -300, 2**20, -(2**31)])
def test_whole_products_are_exact_on_both_sides_of_what_f32_holds(zero_point):
    random = np.random.default_rng(0)
    src, weights = random.integers(250, 256, [7, 600], np.uint8), random.integers(-128, 128, [600, 19], np.int8)
    weights[:, 0], weights[:, 1] = -127, np.resize([127, -127], 600)
    op = {"kind": "matmul", "dst": {"dtype": "s32"}, "zero_points": {"src": {}}}
    got = run("cpu", op, src=src, weights=weights, zero_points_src=np.array([zero_point], np.int32))["dst"]
    np.testing.assert_array_equal(got, np.clip((src.astype(np.int64) - zero_point) @ weights, -(2**31), 2**31 - 1))


@pytest.mark.parametrize("dtypes", [("u8", "s8"), ("s8", "u8"), ("s8", "s8"), ("u8", "u8"), ("bf16", "bf16")], ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(7, 301, 19), (370, 2**13 + 259, 370)], ids=["ragged", "in chains"])
def test_dot_products_are_exact_at_the_ends_of_their_range(dtypes, m, k, n):
    def drawn(dtype, dims):
        low, high = {"u8": (0, 255), "s8": (-128, 127), "bf16": (-16, 15)}[dtype]
        return np.random.default_rng(k).choice([low, high, high, 3], dims).astype(NUMPY[dtype])

    src, weights = drawn(dtypes[0], [m, k]), drawn(dtypes[1], [k, n])
    dst = {"dtype": "f32" if "bf16" in dtypes else "s64"}
    got = run("cpu", {"kind": "matmul", "dst": dst}, src=src, weights=weights)["dst"]
    np.testing.assert_array_equal(got, src.astype(np.float64) @ weights.astype(np.float64))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM may have no other target")
@pytest.mark.parametrize(
    ("name", "feature", "left", "right", "instruction"),
    [
        ("znver4", "avx512bf16", DType.BF16, DType.BF16, "vdpbf16ps"),
        ("znver4", "avx512vnni", DType.S8, DType.U8, "vpdpbusd"),
        ("alderlake", "avxvnni", DType.U8, DType.S8, "vpdpbusd"),
    ],
)
def test_dot_products_compile_for_processors_that_have_them(name, feature, left, right, instruction):
    code = Code("product", host()._replace(name=name, features=f"+{feature}"))
    module = llvm.parse_assembly(code.finish(multiply_narrow(code, left, right)))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    assert instruction in llvm.Target.from_default_triple().create_target_machine(name).emit_assembly(module)


def test_arms_dot_products_are_those_that_every_core_has(monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("Features\t: fp asimd asimddp i8mm\n\nFeatures\t: fp asimd asimddp svebf16\n")
    monkeypatch.setattr(library, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(neon=True))
    assert [host().has(name) for name in ("dotprod", "i8mm", "bf16")] == [True, False, False]


def fenced(size, at_end):
    """Bytes that end, or start, where any access is a fault."""
    pages = -(-size // mmap.PAGESIZE) + 2
    whole = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(whole.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    inside = whole[mmap.PAGESIZE : -mmap.PAGESIZE]
    return inside[len(inside) - size :] if at_end else inside[:size]


def ragged_work():
    for dtype, layout in [("f32", "nchw"), ("f32", "nhwc"), ("bf16", "nchw")]:
        images, window = memory([2, 19, 21, 37], dtype, layout), {"strides": 2, "padding_l": 1}
        pooling = {"kind": "pooling", "algorithm": "max", "kernel": 3, "src": images, **window}
        convolution = {"kind": "convolution", "src": images, "weights": memory([5, 19, 3, 3], dtype), **window}
        yield from (pooling | {"prop": prop} for prop in ("forward_training", "backward"))
        yield from (convolution | {"prop": prop} for prop in ("forward_training", "backward_data", "backward_weights"))
        yield {"kind": "reorder", "src": images, "dst": {"format": "nwch"}}
        yield {"kind": "batch_normalization", "prop": "forward_training", "fuse_norm_relu": True, "src": images}
    yield {"kind": "matmul", "src": memory([7, 33]), "weights": memory([33, 17], layout="ba")}
    yield RELU | {"src": memory([29], layout=[3])}


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_no_loop_touches_a_byte_outside_its_tensors(request, at_end, is_compiled):
    engine = request.getfixturevalue("compiling") if is_compiled else poisoned_engine("cpu")
    for descriptor in ragged_work():
        primitive = engine.primitive(operation := resolve_json(descriptor))
        buffers = {name: fenced(desc.size_bytes, at_end) for name, (desc, _) in operation.arguments.items()}
        result = "diff_weights" if "diff_weights" in buffers else "diff_src" if "diff_src" in buffers else "dst"
        buffers[result][:] = 0xFF
        with engine.device.queue() as queue:
            primitive.execute(queue, buffers | {SCRATCHPAD: fenced(primitive.scratchpad_bytes, at_end)})
        assert not buffers[result][-2:].any(), descriptor


def test_a_buffer_that_is_too_small_is_refused():
    engine = poisoned_engine("cpu")
    primitive = engine.primitive(resolve_json(RELU | {"src": memory([100])}))
    with engine.device.queue() as queue, pytest.raises(IndexError, match="dst has 399 bytes"):
        primitive.execute(queue, {"src": np.zeros(400, np.uint8), "dst": np.zeros(399, np.uint8)})


def test_a_program_that_outgrows_a_threads_memory_gets_its_own(monkeypatch):
    monkeypatch.setattr(threads, "_MEMORY_BYTES", 64)
    engine = poisoned_engine("cpu", purpose="little memory")
    check(engine, {"kind": "matmul"}, src=normal([200, 300]), weights=normal([300, 100], seed=1))


def test_streams_share_the_helpers():
    engine = poisoned_engine("cpu", 4)
    primitive = engine.primitive(resolve_json({"kind": "eltwise", "algorithm": "neg", "src": memory([300_000])}))

    def negate_often(seed):
        values = normal([300_000], seed=seed).values
        with engine.device.queue() as queue:
            for _ in range(100):
                result = np.zeros_like(values)
                primitive.execute(queue, {"src": values.view(np.uint8), "dst": result.view(np.uint8)})
                assert np.array_equal(result, -values)
                values = result

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(negate_often, range(3)))


def test_loops_are_compiled_once_and_a_damaged_file_again(engine_with, compiled, tmp_path):
    def compilations(*sizes):
        compiled.clear()
        engine = engine_with(tmp_path, host())
        for size in sizes:
            check(engine, RELU | {"alpha": 1 / size}, src=normal([size]))
        return len(compiled)

    cold = compilations(32)
    files = sorted(tmp_path.iterdir())
    assert cold == len(files) > 0
    assert compilations(32, 48, 320) == 0
    files[0].write_bytes(files[0].read_bytes()[:-1])
    assert compilations(32) == 1
    assert compilations(32) == 0


def test_a_cache_that_cannot_be_written(engine_with, tmp_path):
    (tmp_path / "file").touch()
    check(engine_with(tmp_path / "file/cache", host()), RELU, src=normal([32]))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the processors are of that family")
@pytest.mark.parametrize(
    "changes",
    [{"name": "x86-64", "features": ""}, {"features": f"{host().features},+avx512f,-avx512f"}],
    ids=["the oldest", "the shapes for AVX-512, without its instructions"],
)
def test_other_processors(engine_with, changes):
    engine = engine_with(library.FOLDER, host()._replace(**changes))
    check(engine, {"kind": "matmul"}, src=normal([21, 300]), weights=normal([300, 115], layout="ba", seed=1))
    gelu = {"kind": "eltwise", "algorithm": "gelu_erf", "dropout": True}
    check(engine, gelu, src=normal([5, 7]), **dropout_inputs(0.5, 7, 1))
    with np.errstate(all="ignore"):
        for values, dtype in [(every_value("f16"), "f32"), (boundaries("f16"), "f16")]:
            np.testing.assert_array_equal(reordered(engine, values, dtype), values.astype(NUMPY[dtype]))
