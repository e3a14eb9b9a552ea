"""What a program becomes: fused ops, free views, prepared constants and shared memory."""

import ml_dtypes
import numpy as np
import pytest

from tensorwire_engine.compiler.fusion import GPU
from tensorwire_engine.compiler.primitive import Primitive
from tensorwire_engine.lowering import program as lowering
from tests.engine.harness import Laid

from .workbench import Workbench, op, program

NORM = {"use_scale": True, "use_shift": True}


def normal(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).normal(size=dims).astype(np.float32)


def planned(bench, ops, outputs=("y",), **fields):
    """The stages, once the fused program is seen to give what the unfused one does."""
    names = {name for entry in ops for name in entry["args"].values()}
    fused = program(sorted(names & set(bench.session.tensors()) - set(outputs)), ops, list(outputs), **fields)
    expected = bench.run(fused | {"fuse": False})
    tolerance = 0.05 if "compute_dtype" in fields else 1e-5
    for name, values in bench.run(fused).items():
        np.testing.assert_allclose(values, expected[name], rtol=tolerance, atol=tolerance)
    return bench.stages(fused)


def residual_block():
    parameters = {name: normal(4, seed=seed) for seed, name in enumerate(("scale", "shift", "mean"))}
    bench = Workbench(x=normal(2, 4, 5, 5), w=normal(4, 4, 3, 3), variance=normal(4) ** 2 + 0.5, **parameters)
    statistics = "src=c scale=scale shift=shift mean=mean variance=variance dst=n"
    return bench, [
        op("convolution", "src=x weights=w dst=c", padding_l=1),
        op("batch_normalization", statistics, use_global_stats=True, **NORM),
        op("binary", "src=x src_1=n dst=s", algorithm="add"),
        op("eltwise", "src=s dst=y", algorithm="relu"),
    ]


def test_bias_activation_and_residual_become_an_epilogue():
    bench = Workbench(x=normal(3, 4), w=normal(4, 4), b=normal(1, 4))
    ops = [
        op("matmul", "src=x weights=w dst=h"),
        op("binary", "src=h src_1=b dst=hb", algorithm="add"),
        op("eltwise", "src=hb dst=a", algorithm="gelu_erf"),
        op("binary", "src=x src_1=a dst=y", algorithm="sub"),
    ]
    assert planned(bench, ops) == ["matmul+add+gelu_erf+sub"]
    unfused = program(["x", "w", "b"], ops, ["y"], fuse=False)
    assert bench.stages(unfused) == ["matmul", "binary", "eltwise", "binary"]


@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (3, 2)])
def test_a_gpu_runs_the_gate_and_up_products_of_one_row_together(monkeypatch, rows, launches):
    monkeypatch.setattr(lowering, "CPU", GPU)
    bench = Workbench("numpy", x=normal(rows, 6), gate=normal(5, 6), up=normal(5, 6, seed=1))
    ops = [
        op("inner_product", "src=x weights=gate dst=g"),
        op("inner_product", "src=x weights=up dst=u"),
        op("eltwise", "src=g dst=a", algorithm="tanh"),
        op("binary", "src=a src_1=u dst=y", algorithm="mul"),
    ]
    assert len(planned(bench, ops)) == launches


def test_an_image_is_widened_and_normalized_in_one_kernel():
    bench = Workbench(x=np.arange(24, dtype=np.uint8).reshape(2, 3, 4), mean=normal(1, 3, 1))
    ops = [
        op("reorder", "src=x dst=f", dst={"dtype": "f32"}),
        op("fill", "dst=range", value=255, dst={"dims": [1, 1, 1]}),
        op("binary", "src=f src_1=range dst=unit", algorithm="div"),
        op("binary", "src=unit src_1=mean dst=y", algorithm="sub"),
    ]
    assert planned(bench, ops) == ["binary+div"]


def test_a_value_with_two_uses_is_computed_once_and_dead_ops_not_at_all():
    ops = [
        op("eltwise", "src=x dst=a", algorithm="exp"),
        op("eltwise", "src=x dst=again", algorithm="exp"),
        op("softmax", "src=a dst=dead"),
        op("binary", "src=a src_1=again dst=y", algorithm="mul"),
    ]
    assert planned(Workbench(x=normal(3, 4)), ops) == ["binary+exp"]


@pytest.mark.parametrize("dtype", ["bf16", "s8", "f8_e4m3"])
def test_a_rounding_that_the_program_asks_for_happens(dtype):
    bench = Workbench(x=normal(50))
    ops = [
        op("eltwise", "src=x dst=a", algorithm="linear", alpha=3),
        op("reorder", "src=a dst=narrow", dst={"dtype": dtype}),
        op("reorder", "src=narrow dst=wide", dst={"dtype": "f32"}),
        op("eltwise", "src=wide dst=y", algorithm="linear", alpha=1 / 4),
    ]
    planned(bench, ops)
    assert np.abs(bench["y"] - bench["x"] * 0.75).max() > 1e-3


def test_batch_norm_takes_in_the_add_and_the_relu_and_so_does_its_backward():
    bench, ops = residual_block()
    ops[1] = op("batch_normalization", "src=c scale=scale shift=shift dst=n", **NORM)
    assert set(planned(bench, ops)) == {"convolution", "batch_normalization+add+relu"}
    model = program(["x", "w", "scale", "shift"], ops, ["y"], wrt=["w", "scale", "shift"])
    bench.train(model, y=normal(2, 4, 5, 5))
    assert "eltwise" not in bench.stages(model | {"prop": "backward"})


def test_constant_batch_norm_folds_into_the_convolution():
    bench, ops = residual_block()
    constants, fused = ["w", "scale", "shift", "mean", "variance"], "convolution+batch_normalization+add+relu"
    assert planned(bench, ops) == planned(bench, ops, constants=constants) == [fused]
    assert planned(bench, ops, constants=constants, compute_dtype="bf16") == ["reorder", fused]
    (stage,) = bench.primitive(program(["x", *constants], ops, ["y"], constants=constants)).outline.stages
    assert "bias" in stage.operation.arguments


def test_constants_are_prepared_once_for_each_value_and_shared_between_shapes(monkeypatch):
    bench, ops = residual_block()
    constants = ["w", "scale", "shift", "mean", "variance"]
    model = program(["x", *constants], ops, ["y"], constants=constants)
    executed, execute = [], Primitive.execute
    monkeypatch.setattr(Primitive, "execute", lambda *call: executed.append(1) or execute(*call))

    def preparations():
        expected = bench.request(ops, ["y"])["y"]
        executed.clear()
        np.testing.assert_allclose(bench.run(model)["y"], expected, atol=1e-5)
        return len(executed) - 1

    assert [preparations(), preparations()] == [2, 0]
    bench.put(x=normal(3, 4, 6, 6))
    assert preparations() == 0
    bench.put(shift=normal(4, seed=7))  # only the bias depends on it
    assert [preparations(), preparations()] == [1, 0]
    bench.put(variance=normal(4, seed=8) ** 2)
    assert [preparations(), preparations()] == [2, 0]
    for name in bench.session.tensors():
        bench.session.free(name)
    assert bench.session.used_bytes == bench.session.stream("default").scratchpad.size


def test_splitting_heads_and_joining_them_again_moves_no_byte():
    bench = Workbench(x=normal(2, 5, 8), w=normal(1, 8, 24), out=normal(1, 8, 8))
    ops = [op("matmul", "src=x weights=w dst=all")]
    for index, name in enumerate(("query", "key", "value")):
        ops += [
            op("slice", f"src=all dst={name}0", starts=[0, 0, 8 * index], stops=[2, 5, 8 * index + 8]),
            op("reshape", f"src={name}0 dst={name}1", dst={"dims": [2, 5, 2, 4]}),
            op("transpose", f"src={name}1 dst={name}", permutation=[0, 2, 1, 3]),
        ]
    ops += [
        op("attention", "query=query key=key value=value dst=heads", causal=True),
        op("transpose", "src=heads dst=turned", permutation=[0, 2, 1, 3]),
        op("reshape", "src=turned dst=joined", dst={"dims": [2, 5, 8]}),
        op("matmul", "src=joined weights=out dst=y"),
    ]
    assert planned(bench, ops) == ["matmul", "attention", "matmul"]


def test_convolutions_run_channels_last_and_the_last_writes_what_a_reshape_needs():
    bench = Workbench(x=normal(2, 4, 5, 5), w=normal(4, 4, 3, 3))
    ops = [
        op("convolution", "src=x weights=w dst=a", padding_l=1),
        op("convolution", "src=a weights=w dst=b", padding_l=1),
        op("reshape", "src=b dst=y", dst={"dims": [2, 100]}),
    ]
    assert planned(bench, ops) == ["convolution", "convolution"]
    stages = bench.primitive(program(["x", "w"], ops, ["y"])).outline.stages
    assert [stage.operation.descriptor.dst.format for stage in stages] == ["acdb", "abcd"]


def test_layouts_of_inputs_and_outputs():
    bench = Workbench(x=Laid(normal(2, 3, 4, 4), "nChw8c"))
    relu = [op("eltwise", "src=x dst=y", algorithm="relu")]
    asked = [op("eltwise", "src=x dst=y", algorithm="relu", dst={"format": "nhwc"})]
    for ops, outputs, layout in [
        (relu, ["y"], "abcd"),
        (asked, ["y"], "acdb"),
        (relu, {"y": {"format": "nChw4c"}}, "aBcd4b"),
    ]:
        np.testing.assert_array_equal(bench.run(program(["x"], ops, outputs))["y"], np.maximum(normal(2, 3, 4, 4), 0))
        assert bench.session.desc("y").format == layout
    image = {"x": {"dims": [2, 3, 4, 4], "format": "any"}, "w": {"dims": [3, 3, 1, 1]}}
    convolution = program(image, [op("convolution", "src=x weights=w dst=y")], ["y"])
    assert Workbench().operation(convolution).arguments["x"].desc.format == "acdb"


def test_intermediates_share_the_scratchpad():
    bench = Workbench(v0=normal(256, 256))
    ops = [op("softmax", f"src=v{index} dst=v{index + 1}", axis=index % 2) for index in range(20)]
    primitive = bench.primitive(program(["v0"], ops, ["v20"]))
    assert primitive.outline.live_bytes == 2 * 256 * 256 * 4
    assert primitive.scratchpad_bytes < 1.2 * primitive.outline.live_bytes


def test_mixed_precision_narrows_products_and_keeps_masks_and_losses_wide():
    mask = np.array([[0, -3.4028235e38], [-3.4028235e38, -3.4028235e38]], np.float32)
    bench = Workbench(x=normal(2, 4), w=normal(4, 4), v=normal(4, 2), mask=mask)
    ops = [
        op("matmul", "src=x weights=w dst=h"),
        op("eltwise", "src=h dst=a", algorithm="tanh"),
        op("matmul", "src=a weights=v dst=scores"),
        op("binary", "src=scores src_1=mask dst=masked", algorithm="add"),
        op("softmax", "src=masked dst=y"),
    ]
    model = program(["x", "w", "v", "mask"], ops, ["y"], compute_dtype="bf16", wrt=["w"])
    results = bench.train(model, y=normal(2, 2))
    np.testing.assert_array_equal(results["y"], [[1, 0], [0.5, 0.5]])
    assert results["diff_w"].dtype == np.float32
    for prop in ("forward_training", "backward"):
        stages = [stage.operation.descriptor for stage in bench.primitive(model | {"prop": prop}).outline.stages]
        assert {(own.src.dtype, own.weights.dtype) for own in stages if own.kind == "matmul"} == {("bf16", "bf16")}


def test_mixed_precision_rounds_the_factors_and_adds_in_f32():
    bench = Workbench(x=normal(3, 300), w=normal(300, 5))
    model = program(["x", "w"], [op("matmul", "src=x weights=w dst=y")], ["y"], compute_dtype="bf16")
    x, w = (bench[name].astype(ml_dtypes.bfloat16).astype(np.float64) for name in "xw")
    np.testing.assert_allclose(bench.run(model)["y"], x @ w, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "activation", "products"),
    [
        ({"compute_dtype": "bf16", "constants": ["a", "b", "c", "bias"]}, False, 1),
        ({"compute_dtype": "bf16", "constants": ["a", "b", "c", "bias"]}, True, 2),
        ({"compute_dtype": "bf16", "constants": ["a", "b"]}, False, 3),
        ({"constants": ["a", "b", "c", "bias"]}, False, 3),
    ],
    ids=["prepared", "one has an epilogue", "the bias may change", "a stack would be a second copy"],
)
def test_projections_of_one_source_are_one_product(fields, activation, products):
    weights = {name: normal(16, 8, seed=seed) for seed, name in enumerate("abc")}
    bench = Workbench(x=normal(5, 8), bias=normal(16), **weights)
    ops = [op("inner_product", f"src=x weights={name} bias=bias dst=of_{name}") for name in weights]
    ops.append(
        op("eltwise", "src=of_c dst=last", algorithm="relu") if activation else op("softmax", "src=of_c dst=last")
    )
    ops.append(op("concat", "src=of_b src_1=of_a src_2=last dst=y", axis=0))
    assert sum(stage.startswith("inner_product") for stage in planned(bench, ops, **fields)) == products
