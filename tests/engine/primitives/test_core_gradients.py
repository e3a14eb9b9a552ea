"""The gradients that the core kinds give as ops, against PyTorch in float64."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.primitives.gradient import differentiate
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.bounds import FLUSHED, FUNCTION_ULPS, SUM_ULPS, ULP
from tests.engine.descriptors import tensor
from tests.engine.draws import FLOATS, Draw, dropout_inputs
from tests.engine.harness import NUMPY, Laid, dtype_of, run

from .gradients import gradients


def as_torch(values):
    return torch.tensor(values.astype(np.float64))


def check(engine, draw, op, inputs, reference, dtypes, wanted=None, scale=None):
    """A gradient may be off by one rounding to its dtype, and by f32 errors in proportion to the terms that it sums.

    `scale` bounds the magnitudes of those terms, given those of `diff_dst`. Without it, terms do not cancel each other
    but by the signs of `diff_dst` and of the inputs.
    """
    wanted = wanted or list(inputs)

    def slopes(change, upstream=None):
        leaves = {name: as_torch(laid.values) for name, laid in inputs.items()}
        leaves |= {name: change(leaves[name]).requires_grad_() for name in wanted}
        result = reference(*leaves.values())
        if upstream is None:
            return list(result.shape)
        found = torch.autograd.grad(result, [leaves[name] for name in wanted], change(upstream))
        return dict(zip(wanted, (slope.numpy() for slope in found), strict=True))

    dims = slopes(torch.clone)
    op = {"dst": draw.memory(dims, dtypes)} | op
    upstream = draw.values(dims, op["dst"]["dtype"])
    _, found = gradients(engine, op, inputs, {"diff_dst": upstream}, wanted)
    expected, magnitudes = slopes(torch.clone, as_torch(upstream)), slopes(torch.abs, as_torch(upstream))
    for name in wanted:
        assert found[name].dtype == inputs[name].values.dtype
        assert found[name].shape == expected[name].shape
        limits, exact = ml_dtypes.finfo(found[name].dtype), expected[name]
        terms = scale(np.abs(upstream.astype(np.float64))) if scale else np.abs(magnitudes[name]) + np.abs(exact)
        slack = (FUNCTION_ULPS + SUM_ULPS) * ULP * terms + max(FLUSHED, float(limits.smallest_subnormal))
        is_close = np.abs(found[name].astype(np.float64) - exact) <= float(limits.eps) / 2 * np.abs(exact) + slack
        assert (is_close | (found[name] == exact.astype(found[name].dtype))).all(), (name, op, found[name], exact)


def halves(draw, dims, dtypes, least=-4):
    """Few distinct values, so that there are ties and zeros, and comparisons and their sums are exact."""
    values = np.random.default_rng(draw.getrandbits(32)).integers(least, 5, dims) / 2
    return Laid(np.asarray(values).astype(NUMPY[draw.choice(dtypes)]), draw.layout(dims))


BINARY = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "remainder")},
    "floor_div": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "max": torch.maximum,
    "min": torch.minimum,
    "select": lambda a, b, condition: torch.where(condition != 0, a, b),
}


def binary(engine, draw, dtypes, algorithm):
    dims = draw.dims(elements=200)
    inputs = {"src": halves(draw, draw.broadcast(dims), dtypes)}
    inputs["src_1"] = halves(
        draw, draw.broadcast(dims), dtypes, 1 if "div" in algorithm or algorithm == "remainder" else -4
    )
    if algorithm == "select":
        inputs["src_2"] = draw.condition(draw.broadcast(dims))
    op = {"kind": "binary", "algorithm": algorithm}
    # Which terms these sum depends on signs, so none is left out of the bound. No slope is above 4.
    scale = (lambda upstream: 4 * upstream.sum()) if algorithm in ("max", "min", "remainder") else None
    check(engine, draw, op, inputs, BINARY[algorithm], dtypes, ["src", "src_1"], scale)


def reduction(engine, draw, dtypes, algorithm):
    dims = [dim or 1 for dim in draw.dims(1, elements=24 if algorithm == "mul" else 200)]
    axes = draw.sample(range(len(dims)), draw.randint(1, len(dims)))
    p, eps = draw.choice([1, 1.5, 2, 2, 3]), draw.choice([0, 0, 2.3])

    def reference(x):
        if algorithm == "mul":
            for axis in axes:
                x = x.prod(axis, keepdim=True)
            return x
        if not algorithm.startswith("norm"):
            return getattr(x, {"max": "amax", "min": "amin"}.get(algorithm, algorithm))(axes, keepdim=True)
        if not eps and "power" not in algorithm:
            return torch.linalg.vector_norm(x, p, axes, keepdim=True)
        powers = (x.abs() ** p).sum(axes, keepdim=True)
        return (powers.clamp_min(eps) if algorithm.endswith("max") else powers + eps) ** (
            1 if "power" in algorithm else 1 / p
        )

    op = {"kind": "reduction", "algorithm": algorithm, "p": p, "eps": eps}
    check(engine, draw, op, {"src": halves(draw, dims, dtypes)}, reference, dtypes)


def matmul(engine, draw, dtypes):
    batch, (m, k, n) = draw.dims(0, 3, 24), (draw.choice([0, 1, 2, 3, 3, 5, 8, 17]) for _ in range(3))
    shapes = {"src": [*draw.broadcast(batch), m, k], "weights": [*draw.broadcast(batch), k, n]}
    if draw.chance(0.6):
        shapes["bias"] = draw.broadcast([*np.broadcast_shapes(shapes["src"][:-2], shapes["weights"][:-2]), m, n])
    inputs = {name: draw.tensor(dims, dtypes) for name, dims in shapes.items()}
    check(engine, draw, {"kind": "matmul"}, inputs, lambda src, weights, bias=0: src @ weights + bias, dtypes)


def reorder(engine, draw, dtypes):
    check(engine, draw, {"kind": "reorder"}, {"src": draw.tensor(draw.dims(), dtypes)}, torch.clone, dtypes)


def transpose(engine, draw, dtypes):
    src = draw.tensor(draw.dims(), dtypes)
    order = draw.sample(range(src.values.ndim), src.values.ndim)
    op = {"kind": "transpose", "permutation": order}
    check(engine, draw, op, {"src": src}, lambda x: x.permute(order), [dtype_of(src.values)])


def prelu(engine, draw, dtypes):
    dims = draw.dims(1, 5, 200)
    inputs = {"src": draw.tensor(dims, dtypes), "weights": draw.tensor(draw.broadcast(dims), dtypes)}
    largest = max(np.abs(laid.values.astype(np.float64)).max(initial=1) for laid in inputs.values())
    reference = lambda x, w: torch.where(x > 0, x, w * x)  # noqa: E731
    check(engine, draw, {"kind": "prelu"}, inputs, reference, dtypes, scale=lambda upstream: largest * upstream.sum())


def shuffle(engine, draw, dtypes):
    op = {"kind": "shuffle", "group_size": 2}
    inputs = {"src": draw.tensor([2, 6, 3], dtypes)}
    check(engine, draw, op, inputs, lambda x: x[:, [0, 2, 4, 1, 3, 5]], dtypes)


def softmax(engine, draw, dtypes, algorithm):
    op, reference = (
        {"kind": "softmax", "algorithm": algorithm},
        torch.log_softmax if algorithm == "log" else torch.softmax,
    )
    inputs = {"src": draw.tensor([3, 7], dtypes)}
    check(engine, draw, op, inputs, lambda x: reference(x, -1), ["f32"], scale=lambda g: g.sum(-1, keepdims=True))


def cross_entropy(engine, draw, dtypes):
    fields = {"reduction": draw.choice(["mean", "sum", "none"]), "label_smoothing": draw.choice([0, 0.25])}
    inputs = {"src": draw.tensor([3, 7], dtypes), "labels": Laid(np.array([6, -100, 0]))}
    reference = lambda x, labels: functional.cross_entropy(x, labels.long(), **fields)  # noqa: E731
    check(engine, draw, {"kind": "cross_entropy", **fields}, inputs, reference, dtypes, ["src"], np.max)


ELTWISE = {"sin": torch.sin, "exp_use_dst_for_bwd": torch.exp, "linear": torch.clone, "round": torch.round}


def eltwise(engine, draw, dtypes, algorithm):
    src, op, kept = draw.tensor(draw.dims(elements=200), dtypes), {"kind": "eltwise", "algorithm": algorithm}, 1
    inputs = {"src": src}
    if draw.chance(0.6):
        op["dropout"] = True
        inputs |= {name: Laid(values) for name, values in dropout_inputs(0.25, draw.getrandbits(32), 1).items()}
        kept = as_torch(run("cpu", op, **inputs)["dropout_mask"]) / 0.75
    results = ["f32"] if "use_dst" in algorithm and "dropout" not in op else dtypes
    check(engine, draw, op, inputs, lambda x, *_: ELTWISE[algorithm](x) * kept, results, ["src"])


NORMS = ("norm_lp_max", "norm_lp_sum", "norm_lp_power_p_max", "norm_lp_power_p_sum")
CASES = [
    *((binary, algorithm) for algorithm in BINARY),
    *((reduction, algorithm) for algorithm in ("sum", "mean", "max", "min", "mul", *NORMS)),
    *((eltwise, algorithm) for algorithm in ELTWISE),
    *((softmax, algorithm) for algorithm in ("accurate", "log")),
    *((case,) for case in (matmul, reorder, transpose, prelu, shuffle, cross_entropy)),
]
ON_EVERY_ENGINE = [
    (binary, "max"),
    (binary, "div"),
    (reduction, "mul"),
    (reduction, NORMS[0]),
    (eltwise, "sin"),
    (matmul,),
]


def exercise(engine):
    for case, *algorithm in ON_EVERY_ENGINE:
        case(engine, Draw(5), ["f32"], *algorithm)


@pytest.mark.opencl_sample()
def test_the_longest_gradients_on_each_engine(engine_name):
    exercise(engine_name)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0].__name__, *case[1:]]))
@pytest.mark.sample(every=3)
def test_random_descriptors(case):
    function, *algorithm = case
    for seed in range(50 if function is matmul else 12):
        function("cpu", Draw(f"{seed} {algorithm}"), FLOATS, *algorithm)


def test_nan_and_infinity_flow_as_in_pytorch():
    left, right = np.float32([1, 2, 2, np.nan, 3]), np.float32([2, 1, 2, 1, np.nan])
    upstream = np.float32([math.inf, math.inf, 4, 5, 6])
    op = {"kind": "binary", "algorithm": "max"}
    _, found = gradients("cpu", op, {"src": left, "src_1": right}, {"diff_dst": upstream}, ["src", "src_1"])
    leaves = [torch.tensor(values, requires_grad=True) for values in (left, right)]
    expected = torch.autograd.grad(torch.maximum(*leaves), leaves, torch.tensor(upstream))
    assert [slope.tolist() for slope in found.values()] == [slope.tolist() for slope in expected]


def test_an_extreme_is_found_though_dst_has_rounded_it():
    op = {"kind": "reduction", "algorithm": "max", "dst": tensor(1, dtype="bf16")}
    inputs, upstream = {"src": np.float32([1, 1.001])}, {"diff_dst": np.ones(1, NUMPY["bf16"])}
    assert gradients("cpu", op, inputs, upstream, ["src"])[1]["src"].tolist() == [0, 1]


def test_the_gradient_of_a_shared_matrix_is_one_product_and_moves_no_byte():
    op = {"kind": "matmul", "prop": "forward_training", "src": tensor(4, 5, 6), "weights": tensor(1, 6, 7)}
    *views, product = (step.operation for step in differentiate(resolve_json(op), ["weights"]).ops)
    assert product.arguments["src"].desc.dims == (1, 6, 20)
    for view in views:
        src, dst = (view.arguments[name].desc for name in ("src", "dst"))
        assert (src.format, dst.format) == ("abc", "acb" if view.descriptor.kind == "transpose" else "abc")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"src": tensor(2, dtype="s32"), "dst": {"dtype": "f32"}}, "with respect to src, which is s32"),
        ({"src": tensor(2), "dst": {"dtype": "s8"}}, "of dst, which is s8"),
        ({"src": tensor(2), "scales": {"src": {}}}, "once its scales"),
    ],
)
def test_what_has_no_gradient_is_refused(fields, message):
    with pytest.raises(InvalidArguments, match=message):
        differentiate(resolve_json({"kind": "reorder", "prop": "forward_training", **fields}), ["src"])
