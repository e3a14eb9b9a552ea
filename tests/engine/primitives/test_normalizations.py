"""Layer and group normalization, batch normalization's running statistics and mse, against PyTorch in float64."""

import math
import re

import numpy as np
import pytest

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.bounds import SUM_ULPS, ULP, Bounds, assert_within
from tests.engine.descriptors import tensor
from tests.engine.draws import Draw, normal
from tests.engine.harness import Laid, run
from tests.engine.model import _attributes

from .gradients import gradients

torch = pytest.importorskip("torch")

LAYER, GROUP = {"kind": "layer_normalization"}, {"kind": "group_normalization"}
BATCH = {"kind": "batch_normalization", "prop": "forward_training"}
AFFINE = {"use_scale": True, "use_shift": True}


def exact(given):
    return torch.tensor((given.values if isinstance(given, Laid) else given).astype(np.float64))


def near(wanted, size):
    """Two sums' worth of rounding, of terms whose magnitudes add up to `size`."""
    return Bounds.around(wanted.detach().numpy(), 2 * SUM_ULPS * ULP * size.detach().numpy())


def shapes(op, dims):
    """The dims of the statistics, and those of the scale as it broadcasts."""
    if op["kind"] == "layer_normalization":
        return dims[:-1], [dims[-1]]
    return (dims[0], op["groups"]), [dims[1], *[1] * (len(dims) - 2)]


def expected(op, inputs, diff_dst):
    x, g, epsilon = exact(inputs["src"]).requires_grad_(), exact(diff_dst), 1e-5
    sets, channels = shapes(op, x.shape)
    scale = exact(inputs.get("scale", np.ones(channels[0]))).requires_grad_()
    shift = exact(inputs.get("shift", np.zeros(channels[0]))).requires_grad_()

    def average(values):
        return values.reshape(*sets, -1).mean(-1)

    def spread(statistic):
        return statistic.flatten().repeat_interleave(x.numel() // statistic.numel()).reshape(x.shape)

    if op.get("use_global_stats"):
        mean, variance = exact(inputs.get("mean", np.zeros(sets))), exact(inputs["variance"])
        y = (x - spread(mean)) * spread(variance + epsilon).rsqrt() * scale.view(channels) + shift.view(channels)
    else:
        mean = average(x) * (not op.get("rms_norm"))
        variance = average((x - spread(mean)) ** 2)
        if "groups" in op:
            y = torch.group_norm(x, op["groups"], scale, shift, epsilon)
        elif op.get("rms_norm"):
            y = torch.rms_norm(x, channels, scale, epsilon) + shift
        else:
            y = torch.layer_norm(x, channels, scale, shift, epsilon)
    y.backward(g)

    # The mean is rounded to f32, and is otherwise as good as a sum of distances from it.
    mean_size, r = mean.abs() / (2 * SUM_ULPS) + variance.sqrt(), spread(variance + epsilon).rsqrt()
    n, h = ((x - spread(mean)).abs() + spread(mean_size)) * r, (g * scale.view(channels)).abs()
    return {
        "dst": near(y, n * scale.view(channels).abs() + shift.view(channels).abs()),
        "mean": near(mean, mean_size),
        "variance": near(variance, variance),
        "diff_src": near(x.grad, r * (h + spread(average(h)) + n * spread(average(h * n)))),
        "diff_scale": near(scale.grad, (g.abs() * n).sum_to_size(channels).flatten()),
        "diff_shift": near(shift.grad, g.abs().sum_to_size(channels).flatten()),
    }


def with_parameters(op, src):
    draw, (sets, channels) = Draw(0), shapes(op, src.values.shape)
    inputs = {"src": src} | {name: draw.values(channels[:1]) for name in ("scale", "shift") if op.get(f"use_{name}")}
    if op.get("use_global_stats"):
        inputs["variance"] = draw.values(sets, positive=True)
        if not op.get("rms_norm"):
            inputs["mean"] = draw.values(sets)
    return inputs


def check_both_ways(engine, op, src, diff_dst, prop="backward"):
    inputs = with_parameters(op, src)
    wanted = expected(op, inputs, diff_dst)
    outputs = run(engine, op | {"prop": "forward_training"}, **inputs)
    read = {name: values for name, values in (inputs | outputs).items() if name not in ("dst", "shift")}
    outputs |= run(engine, op | {"prop": prop}, diff_dst=diff_dst, **read)
    statistics = set() if op.get("use_global_stats") else {"variance"} if op.get("rms_norm") else {"mean", "variance"}
    learned = {f"diff_{name}" for name in ("scale", "shift") if name in inputs and prop == "backward"}
    assert outputs.keys() == {"dst", "diff_src", *statistics, *learned}
    for name, values in outputs.items():
        assert_within(values, wanted[name], f"{name} of {op} on {src.spec}")


def exercise(engine):
    for op in (LAYER, LAYER | {"rms_norm": True}, GROUP | {"groups": 3}):
        check_both_ways(engine, op | AFFINE, normal([3, 9, 5], "bf16", "aBc4b"), normal([3, 9, 5], seed=1))
    check_running_statistics(engine, normal([3, 5, 7]), 0.1)
    check_mse(engine, {}, normal([3, 7], "f16"), normal([3, 7], layout="ba", seed=1))


def seeds(engine_name, on_cpu, on_opencl):
    return range(on_cpu if engine_name == "cpu" else on_opencl)


def filled_dims(draw):
    return [dim or 3 for dim in draw.dims(2, 5)]


def drawn_normalization(draw, dims):
    op = LAYER | {"rms_norm": draw.chance(0.4)}
    if draw.chance(0.5):
        op = GROUP | {"groups": draw.choice([groups for groups in range(1, dims[1] + 1) if not dims[1] % groups])}
    return op | {"use_scale": draw.chance(0.6), "use_shift": draw.chance(0.6), "use_global_stats": draw.chance(0.2)}


def test_a_little_of_each(engine_name):
    exercise(engine_name)


@pytest.mark.opencl_sample()
def test_random_normalizations(engine_name):
    for draw in map(Draw, seeds(engine_name, 120, 4)):
        dims = filled_dims(draw)
        op = drawn_normalization(draw, dims) | {"dst": draw.memory(dims), "diff_src": draw.memory(dims)}
        prop = draw.choice(["backward", "backward", "backward_data"])
        check_both_ways(engine_name, op, draw.tensor(dims), draw.tensor(dims), prop)


def test_random_post_ops(engine_name):
    for draw in map(Draw, seeds(engine_name, 80, 3)):
        dims = filled_dims(draw)
        op = drawn_normalization(draw, dims) | {"dst": draw.memory(dims)}
        inputs = with_parameters(op, draw.tensor(dims))
        before = expected(op, inputs, np.zeros(dims))["dst"]
        draw.post_ops(op, inputs, draw.randint(1, 3))
        arrays = {name: given.values if isinstance(given, Laid) else given for name, given in inputs.items()}
        (dst,) = run(engine_name, op, **inputs).values()
        assert_within(dst, _attributes(op, arrays, before)["dst"], str(op))


@pytest.mark.opencl_sample(0)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "dims", "layout"),
    [(LAYER, [700, 768], "ab"), (LAYER, [2, 300_000], "ab"), (GROUP | {"groups": 2}, [2, 8, 300, 300], "nhwc")],
)
def test_large_sets_whose_mean_is_far_above_the_deviation(engine_name, op, dims, layout):
    check_both_ways(
        engine_name, op | AFFINE, normal(dims, layout=layout, mean=1e4), normal(dims, "f32", layout, seed=1)
    )


@pytest.mark.parametrize("op", [LAYER, LAYER | {"rms_norm": True}, GROUP | {"groups": 2}])
@pytest.mark.parametrize("dims", [[0, 4, 3], [2, 0, 3], [2, 4, 0]])
def test_statistics_and_sums_of_nothing_are_zero(op, dims):
    op, src = op | AFFINE | {"epsilon": 0}, normal(dims)
    outputs, slopes = gradients(
        "cpu", op, with_parameters(op, src), {"diff_dst": src.values}, ["src", "scale", "shift"]
    )
    assert outputs["variance"].shape == tuple(shapes(op, dims)[0])
    assert not any(values.any() for values in [*outputs.values(), *slopes.values()])


@pytest.mark.parametrize("op", [LAYER, LAYER | {"rms_norm": True}, GROUP | {"groups": 1}])
def test_a_nan_spoils_its_own_set_alone(op):
    src = normal([3, 6]).values
    src[1, 4] = np.nan
    np.testing.assert_array_equal(np.isnan(run("cpu", op, src=src)["dst"]).sum(1), [0, 6, 0])


@pytest.mark.parametrize("op", [LAYER, LAYER | {"rms_norm": True}, GROUP | {"groups": 2}])
@pytest.mark.parametrize("wanted", [["src"], ["src", "scale", "shift"]])
def test_the_gradient_as_ops(op, wanted):
    inputs, diff_dst = with_parameters(op | AFFINE, normal([3, 4, 5], "f16", "acb")), normal([3, 4, 5], "f16", seed=1)
    _, slopes = gradients("cpu", op | AFFINE, inputs, {"diff_dst": diff_dst.values}, wanted)
    for name in wanted:
        assert_within(slopes[name], expected(op, inputs, diff_dst)[f"diff_{name}"], name)


def check_running_statistics(engine, src, momentum, **fields):
    x, draw = exact(src), Draw(0)
    old = {name: draw.values(x.shape[1:2], positive=True) for name in ("running_mean", "running_variance")}
    outputs = run(engine, BATCH | fields | {"momentum": momentum}, src=src, **old)
    mean, variance = map(exact, old.values())
    torch.nn.functional.batch_norm(x, mean, variance, training=True, momentum=float(np.float32(momentum)))
    size = exact(old["running_mean"]) + (x.abs().max() if x.numel() else 0)
    assert_within(outputs["running_mean"], near(mean, size), "running_mean")
    assert_within(outputs["running_variance"], near(variance, variance), "running_variance")
    return outputs


def test_random_running_statistics(engine_name):
    for draw in map(Draw, seeds(engine_name, 60, 1)):
        dims = draw.dims(2, 5)
        if dims[0] * math.prod(dims[2:]) != 1 and dims[1]:
            momentum = draw.choice([0, 0.1, 0.7, 1])
            check_running_statistics(engine_name, draw.tensor(dims), momentum, fuse_norm_relu=draw.chance(0.5))


@pytest.mark.parametrize("dims", [[4, 3, 5, 5], pytest.param([8, 4, 200, 200], marks=pytest.mark.slow)])
def test_running_statistics_cost_no_launch(engine_name, dims):
    src = normal(dims, mean=3)
    outputs, without = check_running_statistics(engine_name, src, 0.1), run(engine_name, BATCH, src=src)
    assert len(outputs.primitive.launches) == len(without.primitive.launches)
    np.testing.assert_allclose(outputs["dst"], without["dst"], rtol=0, atol=4 * ULP * np.abs(src.values).max())


@pytest.mark.parametrize("change", [{"prop": "forward_inference"}, {"prop": "backward"}, {"use_global_stats": True}])
def test_momentum_is_ignored_elsewhere(change):
    op = BATCH | {"src": tensor(2, 6)} | change
    assert resolve_json(op | {"momentum": 0.1}).key == resolve_json(op).key


@pytest.mark.parametrize("use_global_stats", [False, True])
def test_momentum_keeps_the_workspace_good(use_global_stats):
    op = BATCH | {"src": tensor(2, 6), "fuse_norm_relu": True, "momentum": 0.1, "use_global_stats": use_global_stats}
    assert resolve_json(op).workspace_key == resolve_json(op | {"prop": "backward"}).workspace_key


def check_mse(engine, fields, src, target):
    op, x, t = {"kind": "mse", **fields}, exact(src).requires_grad_(), exact(target).requires_grad_()
    loss = torch.nn.functional.mse_loss(x, t, reduction=op.get("reduction", "mean"))
    upstream = Draw(0).values(tuple(loss.shape))
    loss.backward(exact(upstream))
    outputs, slopes = gradients(engine, op, {"src": src, "target": target}, {"diff_dst": upstream}, ["src", "target"])
    assert outputs["dst"].shape == loss.shape
    assert np.isnan(outputs["dst"]).any() == loss.isnan().any()
    assert_within(outputs["dst"], near(loss, loss), f"the loss of {op}")
    assert_within(slopes["src"], near(x.grad, x.grad.abs()), "diff_src")
    assert_within(slopes["target"], near(t.grad, t.grad.abs()), "diff_target")


def test_random_mse(engine_name):
    for draw in map(Draw, seeds(engine_name, 120, 3)):
        dims = draw.dims()
        check_mse(
            engine_name, {"reduction": draw.choice(["mean", "sum", "none"])}, draw.tensor(dims), draw.tensor(dims)
        )


@pytest.mark.parametrize("dims", [[], [0, 3], pytest.param([1500, 1001], marks=pytest.mark.slow)])
def test_the_mean_squared_error_of_one_none_and_many(engine_name, dims):
    check_mse(engine_name, {}, normal(dims), normal(dims, seed=1))


def test_backward_data_spares_the_gradient_of_the_target():
    assert [*resolve_json({"kind": "mse", "prop": "backward_data", "src": tensor(3)}).outputs] == ["diff_src"]


@pytest.mark.parametrize("kind", ["batch_normalization", "layer_normalization", "group_normalization", "mse"])
def test_the_examples(kind):
    example = KINDS[kind]._example
    inputs = {name: given["data"] for name, given in example["inputs"].items()}
    outputs = run("cpu", {"kind": kind, **example["fields"]}, **inputs)
    assert {name: values.tolist() for name, values in outputs.items()} == example["outputs"]


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (LAYER | {"src": tensor(6)}, "needs rank 2 to 5"),
        (LAYER | {"fuse_norm_relu": True}, "fuse_norm_relu: unknown field"),
        (LAYER | {"dropout": True}, "takes no dropout"),
        (GROUP | {"groups": 4}, "groups that divide 6 channels, got 4"),
        (GROUP | {"groups": 0}, "groups: input should be greater than or equal to 1"),
        (BATCH | {"momentum": 1.5}, "momentum: input should be less than or equal to 1"),
        (BATCH | {"momentum": 0.1, "src": tensor(1, 6, 1)}, "more than one value in each channel, got dims [1, 6, 1]"),
        ({"kind": "mse", "target": tensor(2, 1)}, "target: mse needs dims [2, 6], got [2, 1]"),
    ],
)
def test_a_broken_rule_is_named(op, cause):
    with pytest.raises(InvalidArguments, match=re.escape(cause)):
        resolve_json({"src": tensor(2, 6)} | op)
