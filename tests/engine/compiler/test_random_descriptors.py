"""Seeded random descriptors of every kind against the model, each tensor in a layout and a dtype of its own."""

import os
from dataclasses import replace

import pytest

from tensorwire_engine.backends.cpu import product, tiling

from ..draws import DTYPES, FLOAT8S, FLOATS, INTEGERS, Draw
from ..formulas import BINARY, FUNCTIONS, SLOPES, USE_DST
from ..harness import poisoned_engine
from ..model import check, check_training_step

pytestmark = pytest.mark.slow

NUMBERS = FLOATS + INTEGERS
REDUCTIONS = ("sum", "mul", "max", "min", "mean")
NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")


@pytest.fixture(params=["as small", "as if large"])
def engine(request, engine_name, monkeypatch):
    """With its thresholds lowered, an engine tiles, vectorizes and cuts into parts even these small tensors."""
    if request.param == "as small":
        return poisoned_engine(engine_name)
    engine = poisoned_engine(engine_name, purpose=request.param)
    if engine_name == "cpu":
        for name, size in {"TILE_ELEMENTS": 48, "_LARGEST_TILE": 12, "_SHORTEST_RUN": 2, "_WIDEST_PARTIAL": 4}.items():
            monkeypatch.setattr(tiling, name, size)
        for name, size in {"_SIDE": 7, "_DEPTH": 5}.items():
            monkeypatch.setattr(product, name, size)
    else:
        engine.device.tuning = replace(engine.device.tuning, tuned_from=0, fewest_steps=2, compute_units=132)
    return engine


@pytest.fixture
def draws(request, engine_name):
    """Nearly every example is a new kernel to OpenCL, so it gets few. RANDOM_EXAMPLES sets the number for a soak."""
    count = int(os.environ.get("RANDOM_EXAMPLES", 60 if engine_name == "cpu" else 2))
    return [Draw(f"{request.node.name} {index}") for index in range(count)]


def needs_positive(algorithm):
    return algorithm.removesuffix(USE_DST) in ("sqrt", "log", "pow")


def test_eltwise(engine, draws):
    for draw in draws:
        dims, algorithm = draw.dims(), draw.choice([*FUNCTIONS, *SLOPES])
        op = {"kind": "eltwise", "algorithm": algorithm, "dst": draw.memory(dims, NUMBERS + FLOAT8S)}
        inputs = {"src": draw.tensor(dims, NUMBERS + FLOAT8S, needs_positive(algorithm))}
        draw.dropout(op, inputs)
        draw.post_ops(op, inputs)
        check(engine, op | draw.parameters(algorithm), **inputs)


def test_eltwise_backward(engine, draws):
    for draw in draws:
        dims, algorithm = draw.dims(), draw.choice(list(SLOPES))
        known = draw.tensor(dims, positive=needs_positive(algorithm))
        op = {"kind": "eltwise", "prop": "backward", "algorithm": algorithm, "diff_src": draw.memory(dims)}
        if algorithm.endswith(USE_DST):
            op["src"] = draw.memory(dims)
        inputs = {"dst" if algorithm.endswith(USE_DST) else "src": known, "diff_dst": draw.tensor(dims)}
        check(engine, op | draw.parameters(algorithm), **inputs)


def test_chains_of_32_post_ops(engine, draws):
    for draw in draws[::4]:
        dims = draw.dims(1, 5, elements=200)
        op = {"kind": "eltwise", "algorithm": "linear", "dst": draw.memory(dims, ["f32"])}
        inputs = {"src": draw.tensor(dims)}
        draw.post_ops(op, inputs, length=32)
        check(engine, op, **inputs)


def test_binary(engine, draws):
    for draw in draws:
        dims, algorithm = draw.dims(), draw.choice([*BINARY, "select"])
        own = draw.broadcast(dims) if draw.chance(0.5) else dims
        other = [1 if dim == size and draw.chance(0.4) else dim for size, dim in zip(own, dims, strict=True)]
        op = {"kind": "binary", "algorithm": algorithm, "dst": draw.memory(dims, NUMBERS)}
        inputs = {"src": draw.tensor(own, NUMBERS), "src_1": draw.tensor(other, NUMBERS, algorithm == "div")}
        if algorithm == "select":
            inputs["src_2"] = draw.condition(draw.broadcast(dims))
        for name in ("src", "src_1"):
            draw.quantization(op, inputs, "scales", name, dims)
        draw.post_ops(op, inputs)
        check(engine, op, **inputs)


def test_prelu(engine, draws):
    for draw in draws:
        dims = draw.dims(1, 5)
        op = {"kind": "prelu", "dst": draw.memory(dims, NUMBERS)}
        check(engine, op, src=draw.tensor(dims, NUMBERS), weights=draw.tensor(draw.broadcast(dims), NUMBERS))


def test_prelu_backward(engine, draws):
    for draw in draws:
        dims = draw.dims(1, 5)
        own = draw.broadcast(dims)
        op = {"kind": "prelu", "prop": "backward", "diff_src": draw.memory(dims), "diff_weights": draw.memory(own)}
        check(engine, op, src=draw.tensor(dims), weights=draw.tensor(own), diff_dst=draw.tensor(dims))


def test_shuffle(engine, draws):
    for draw in draws:
        dims = draw.dims(1)
        axis = draw.randrange(-len(dims), len(dims))
        group = draw.choice([size for size in range(1, 33) if dims[axis] % size == 0])
        op = {"kind": "shuffle", "axis": axis, "group_size": group}
        check(engine, op | {"dst": draw.memory(dims, DTYPES)}, src=draw.tensor(dims, DTYPES))
        check(engine, op | {"prop": "backward", "src": draw.memory(dims)}, diff_dst=draw.tensor(dims))


def test_reorder(engine, draws):
    for draw in draws:
        dims = draw.dims()
        op, inputs = {"kind": "reorder", "dst": draw.memory(dims, DTYPES)}, {"src": draw.tensor(dims, DTYPES)}
        for name, spec in {"src": inputs["src"].spec, "dst": op["dst"]}.items():
            draw.quantization(op, inputs, "scales", name, dims, range(2 ** len(dims)))
            if spec["dtype"] in INTEGERS:
                draw.quantization(op, inputs, "zero_points", name, dims, range(2 ** len(dims)))
        if draw.chance(0.3):
            draw.post_op(op, inputs, "sum")
        check(engine, op, **inputs)


def test_transpose(engine, draws):
    for draw in draws:
        src = draw.tensor(draw.dims(), DTYPES)
        order = draw.sample(range(src.values.ndim), src.values.ndim)
        dst = draw.memory(src.values.transpose(order).shape, [src.spec["dtype"]])
        check(engine, {"kind": "transpose", "permutation": order, "dst": dst}, src=src)


def test_reduction(engine, draws):
    for draw in draws:
        algorithm = draw.choice(REDUCTIONS + NORMS)
        dims = draw.dims(1, elements=24 if algorithm == "mul" else 1500)
        kept = [own if dim else 0 for own, dim in zip(draw.broadcast(dims), dims, strict=True)]
        op = {"kind": "reduction", "algorithm": algorithm, "dst": draw.memory(kept, NUMBERS)}
        inputs = {"src": draw.tensor(dims, FLOATS if algorithm in NORMS else NUMBERS)}
        if algorithm in NORMS:
            op |= {"p": draw.choice([1, 1.5, 2, 3]), "eps": draw.choice([0, 2.5])}
        draw.post_ops(op, inputs)
        check(engine, op, **inputs)


def test_matmul(engine, draws):
    for draw in draws:
        batch = draw.dims(0, 10, elements=12)
        m, k, n = (draw.choice([0] if draw.chance(0.04) else [1, 2, 3, 8, 16, 17, 33]) for _ in range(3))
        left, right = draw.broadcast(batch), draw.broadcast(batch)
        dims = [*(other if own == 1 else own for own, other in zip(left, right, strict=True)), m, n]
        dtypes = draw.choice([FLOATS, FLOATS + FLOAT8S, ("s8", "u8")])
        op = {"kind": "matmul", "dst": draw.memory(dims, NUMBERS)}
        inputs = {"src": draw.tensor([*left, m, k], dtypes), "weights": draw.tensor([*right, k, n], dtypes)}
        for name, spec in {"src": inputs["src"].spec, "weights": inputs["weights"].spec, "dst": op["dst"]}.items():
            masks = (0, 1 << len(dims) - 1) if name == "weights" else (0,)
            draw.quantization(op, inputs, "scales", name, spec["dims"], masks)
            if spec["dtype"] in INTEGERS:
                draw.quantization(op, inputs, "zero_points", name, spec["dims"])
        if draw.chance(0.5):
            inputs["bias"] = draw.tensor(draw.broadcast(dims))
        draw.dropout(op, inputs)
        draw.post_ops(op, inputs)
        check(engine, op, **inputs)


@pytest.mark.opencl_sample(0)
def test_softmax(engine, draws):
    for draw in draws:
        dims = draw.dims(1)
        axis = draw.randrange(-len(dims), len(dims))
        op = {"kind": "softmax", "algorithm": draw.choice(["accurate", "log"]), "axis": axis}
        backward = op | {"prop": "backward", "src": draw.memory(dims)}
        check(engine, backward, dst=draw.tensor(dims), diff_dst=draw.tensor(dims))
        op["dst"], inputs = draw.memory(dims), {"src": draw.tensor(dims)}
        draw.dropout(op, inputs)
        draw.post_ops(op, inputs)
        check(engine, op, **inputs)


def batch_normalization(draw):
    dims = draw.dims(2, 5)
    flags = [flag for flag in ("use_global_stats", "use_scale", "use_shift") if draw.chance(0.5)]
    flags += draw.choice([[], ["fuse_norm_relu"], ["fuse_norm_add_relu"]])
    op = {"kind": "batch_normalization", "epsilon": draw.choice([1e-5, 0.1]), "dst": draw.memory(dims)}
    inputs = {"src": draw.tensor(dims)}
    for name, flag in {"mean": "global_stats", "variance": "global_stats", "scale": "scale", "shift": "shift"}.items():
        if f"use_{flag}" in flags:
            inputs[name] = draw.values(dims[1:2], positive=name == "variance")
    if "fuse_norm_add_relu" in flags:
        inputs["src_1"] = draw.tensor(dims)
    return dims, op | dict.fromkeys(flags, True), inputs


def test_batch_normalization_inference(engine, draws):
    for draw in draws:
        _, op, inputs = batch_normalization(draw)
        if draw.chance(0.5):
            op["post_ops"] = [{"kind": "eltwise", "algorithm": "relu", "alpha": draw.choice([0, -0.5, 0.25])}]
        check(engine, op, **inputs)


@pytest.mark.opencl_sample(0)
def test_batch_normalization_training(engine, draws):
    for draw in draws:
        dims, op, inputs = batch_normalization(draw)
        backward = {"prop": draw.choice(["backward", "backward_data"]), "diff_src": draw.memory(dims)}
        if "src_1" in inputs:
            backward["diff_src_1"] = draw.memory(dims)
        check_training_step(engine, op, draw.tensor(dims), backward, **inputs)
