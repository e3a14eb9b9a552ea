"""f64 is f64 throughout: one rounding to f32, of a value or of a parameter, is 10^5 times these tolerances."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import Unimplemented
from tensorwire_engine.engines import Engines
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.backends.opencl.workload import retuned_engine
from tests.engine.draws import Draw, normal
from tests.engine.every_kind import assert_agree, compare_engines, varied
from tests.engine.harness import memory, run
from tests.engine.programs.workbench import Workbench, op, program

from .gradients import gradients

TOLERANCE = 1e-13
OPENCL = [pytest.mark.opencl, pytest.mark.slow]
LABELS = torch.tensor([2, 0, 1])
NORMALIZED = {"use_scale": True, "use_shift": True}


def eltwise(algorithm, **fields):
    return {"kind": "eltwise", "algorithm": algorithm, **fields}


CASES = {
    "gelu": (eltwise("gelu_erf"), {"src": [9]}, F.gelu),
    "hardswish": (eltwise("hardswish"), {"src": [9]}, lambda x: x * (x / 6 + 0.5).clamp(0, 1)),
    "elu": (eltwise("elu", alpha=0.1), {"src": [9]}, lambda x: F.elu(x, 0.1)),
    "expm1": (eltwise("expm1"), {"src": [9]}, torch.expm1),
    "linear": (eltwise("linear", alpha=2**-20, beta=0.1), {"src": [9]}, lambda x: x * 2**-20 + 0.1),
    "div": ({"kind": "binary", "algorithm": "div"}, {"src": [3, 4], "src_1": [1, 4]}, torch.div),
    "norm": (
        {"kind": "reduction", "algorithm": "norm_lp_sum", "p": 2.3, "dst": {"dims": [3, 1]}},
        {"src": [3, 4]},
        lambda x: x.norm(2.3, 1, keepdim=True),
    ),
    "matmul": ({"kind": "matmul"}, {"src": [5, 3000], "weights": [3000, 6]}, torch.matmul),
    "convolution": (
        {"kind": "convolution", "padding_l": 1},
        {"src": [2, 3, 5], "weights": [4, 3, 3], "bias": [4]},
        lambda *inputs: F.conv1d(*inputs, padding=1),
    ),
    "layer_normalization": (
        {"kind": "layer_normalization", **NORMALIZED},
        {"src": [2, 70_000], "scale": [70_000], "shift": [70_000]},
        lambda x, *learned: F.layer_norm(x, [70_000], *learned),
    ),
    "attention": (
        {"kind": "attention", "causal": True},
        dict.fromkeys(["query", "key", "value"], (1, 2, 5, 3)),
        lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=True),
    ),
    "cross_entropy": (
        {"kind": "cross_entropy", "label_smoothing": 0.1},
        {"src": [3, 4]},
        lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
    ),
    "lrn": ({"kind": "lrn", "local_size": 3}, {"src": [2, 4, 3]}, lambda x: F.local_response_norm(x, 3)),
    "cumsum": ({"kind": "cumsum"}, {"src": [2, 5000]}, lambda x: x.cumsum(-1)),
    "top_k": ({"kind": "top_k", "k": 3}, {"src": [2, 9]}, lambda x: x.topk(3).values),
}
ON_OPENCL = ("gelu", "linear", "matmul", "layer_normalization", "cumsum", "top_k")


def assert_close(got, wanted):
    wanted = wanted.detach().numpy()
    assert got.dtype == np.float64
    np.testing.assert_allclose(got, wanted, TOLERANCE, TOLERANCE * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("engine", "case"),
    [*(("cpu", case) for case in CASES), *(pytest.param("opencl", case, marks=OPENCL) for case in ON_OPENCL)],
)
@pytest.mark.sample(every=3)
def test_against_pytorch(engine, case):
    descriptor, dims, reference = CASES[case]
    torch.manual_seed(0)
    tensors = {name: torch.randn(own, dtype=torch.float64, requires_grad=True) for name, own in dims.items()}
    wanted = reference(*tensors.values())
    wanted.backward(upstream := torch.randn_like(wanted))
    inputs = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    inputs |= {"labels": LABELS.numpy()} if case == "cross_entropy" else {}
    outputs, slopes = gradients(engine, descriptor, inputs, {"diff_dst": upstream.numpy()}, list(dims))
    assert_close(outputs["dst"], wanted)
    for name, tensor in tensors.items():
        assert_close(slopes[name], tensor.grad)


def test_adamw_follows_pytorch():
    weights = torch.linspace(-1, 1, 7, dtype=torch.float64, requires_grad=True)
    inputs = {"weights": weights.detach().numpy().copy(), "exp_avg": np.zeros(7), "exp_avg_sq": np.zeros(7)}
    optimizer = torch.optim.AdamW([weights], lr=0.1)
    for step in (1, 2):
        weights.grad = weights.detach().cos() * step
        optimizer.step()
        given = {"diff_weights": weights.grad.numpy(), "learning_rate": np.array([0.1]), "step": np.array([step])}
        inputs = run("cpu", {"kind": "adamw"}, **inputs, **given)
    assert_close(inputs["weights"], weights)


@pytest.mark.parametrize("kind", KINDS)
def test_no_kind_passes_through_f32(kind, monkeypatch):
    engine, sweeps = Engines().get("numpy"), []
    compile = engine.device.compile
    monkeypatch.setattr(engine.device, "compile", lambda sweep: sweeps.append(sweep) or compile(sweep))
    for index in range(3):
        forward = varied(Draw(f"{kind} {index}"), kind, ["f64"])
        for prop in ["forward_inference", "forward_training", *KINDS[kind]._backward_props]:
            operation = resolve_json(forward | {"prop": prop})
            del sweeps[:]
            engine.primitive(operation)
            narrow = {view.buffer for sweep in sweeps for view in sweep.views if view.dtype is DType.F32}
            assert narrow <= {"dropout_probability", "scales_src", "scales_src_1"}, operation.descriptor
            assert operation.real is DType.F64 or kind in ("iota", "check")


@pytest.mark.parametrize("kind", ["pooling", "clip_by_global_norm", "prelu"])
@pytest.mark.parametrize("engine", [pytest.param("opencl", marks=OPENCL)])
def test_opencl_agrees_with_the_reference(engine, kind):
    compare_engines(Draw(f"{kind} 0"), kind, "numpy", engine, ["f64"])


@pytest.mark.opencl
@pytest.mark.slow
@pytest.mark.parametrize(
    ("descriptor", "inputs"),
    [
        ({"kind": "matmul"}, {"src": normal([68, 40], "f64"), "weights": normal([40, 36], "f64")}),
        (
            {"kind": "convolution", "padding_l": 1, "dst": {"dtype": "f64"}},
            {"src": normal([2, 8, 6, 6], "bf16", "acdb"), "weights": normal([8, 8, 3, 3], "bf16")},
        ),
        ({"kind": "batch_normalization", "prop": "forward_training"}, {"src": normal([4, 16, 6, 6], "f64", "acdb")}),
        (eltwise("tanh", dst={"format": "ba"}), {"src": normal([16, 32], "f64")}),
    ],
)
def test_the_kernels_for_large_tensors(descriptor, inputs):
    wanted, found = (run(engine, descriptor, **inputs) for engine in ("numpy", retuned_engine("tuned")))
    assert all(launch.kernel.startswith("tuned") for launch in found.primitive.launches)
    assert_agree(wanted, found, descriptor)


@pytest.mark.parametrize("fields", [{}, {"fuse": False}, {"compute_dtype": "bf16"}])
def test_a_program_and_its_gradients(fields):
    torch.manual_seed(0)
    tensors = {name: torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for name in "xw"}
    x, w = tensors.values()
    (y := F.leaky_relu(x @ w, 0.1) * x).sum().backward()
    ops = [
        op("matmul", "src=x weights=w dst=h"),
        op("eltwise", "src=h dst=a", algorithm="relu", alpha=0.1),
        op("binary", "src=a src_1=x dst=y", algorithm="mul"),
    ]
    bench = Workbench(**{name: tensor.detach().numpy() for name, tensor in tensors.items()})
    inputs = {name: memory([4, 4], "f64") for name in tensors}
    results = bench.train(program(inputs, ops, ["y"], wrt=["x", "w"], **fields), y=np.ones((4, 4)))
    for name, wanted in {"y": y, "diff_x": x.grad, "diff_w": w.grad}.items():
        assert_close(results[name], wanted)


def test_conversions_and_fills_keep_every_digit(engine_name):
    seconds = 1.7e9 + np.array([0, 1, 30])
    difference = run(engine_name, {"kind": "binary", "algorithm": "sub"}, src=seconds, src_1=seconds[:1])["dst"]
    assert difference.tolist() == [0, 1, 30]
    whole = np.array([2**53 - 1, -(2**40) - 1])
    wide = run(engine_name, {"kind": "reorder", "dst": {"dtype": "f64"}}, src=whole)["dst"]
    assert run(engine_name, {"kind": "reorder", "dst": {"dtype": "s64"}}, src=wide)["dst"].tolist() == whole.tolist()
    assert run(engine_name, {"kind": "fill", "value": 1e300, "dst": memory([1], "f64")})["dst"] == 1e300


@pytest.mark.parametrize("alpha", [0.1, float(np.float32(0.1)), 2**-20])
def test_a_parameter_survives_json_in_f64_and_is_rounded_in_f32(alpha):
    def resolved(dtype, alpha):
        return resolve_json(
            eltwise("elu", alpha=alpha, post_ops=[eltwise("relu", alpha=alpha)], src=memory([1], dtype))
        )

    spelled = resolved("f64", alpha).descriptor.to_json()
    assert spelled["alpha"] == spelled["post_ops"][0]["alpha"] == alpha
    assert resolved("f64", alpha).key != resolved("f64", alpha + 1e-15).key
    assert resolved("f32", alpha).key == resolved("f32", alpha + 1e-15).key


@pytest.mark.opencl
def test_a_device_without_f64_refuses_by_name(monkeypatch):
    engine = Engines().get("opencl")
    monkeypatch.setattr(engine.device, "driver_device", SimpleNamespace(name="Iris Xe", extensions="cl_khr_fp16"))
    with pytest.raises(Unimplemented, match="Iris Xe cannot compute in f64"):
        engine.primitive(resolve_json(eltwise("exp", src=memory([1], "f64"))))
