"""cross_entropy and sgd promise PyTorch's semantics, so PyTorch in float64 is their reference."""

import numpy as np
import pytest

from tensorwire_engine.core.errors import IndexOutOfRange

from ..bounds import FUNCTION_ULPS, ULP, Bounds, assert_within
from ..draws import Draw, normal
from ..harness import NUMPY, Laid, run

torch = pytest.importorskip("torch")


def check_cross_entropy(engine, src, labels, axis=1, **fields):
    op = {"kind": "cross_entropy", "axis": axis, **fields}
    logits = torch.tensor(src.values.astype(np.float64), requires_grad=True)
    classes_second = logits.movedim(axis, min(1, logits.ndim - 1))
    loss = torch.nn.functional.cross_entropy(classes_second, torch.tensor(labels.values).long(), **fields)
    upstream = Draw(0).values(tuple(loss.shape), positive=True)
    loss.backward(torch.tensor(upstream))

    # A loss is the log of a sum near 1 at the least, and a slope the difference of two numbers up to 1.
    count = max(np.sum(labels.values != fields.get("ignore_index", -100)), 1)
    reduction = fields.get("reduction", "mean")
    wanted, terms = loss.detach().numpy(), count if reduction == "sum" else 1
    got = run(engine, op, src=src, labels=labels)["dst"]
    assert got.shape == wanted.shape
    assert_within(got, Bounds.around(wanted, FUNCTION_ULPS * ULP * (np.abs(wanted) + terms)), "the loss")
    slopes = run(engine, op | {"prop": "backward"}, src=src, labels=labels, diff_dst=upstream)["diff_src"]
    error = FUNCTION_ULPS * ULP * upstream.max(initial=0) / (count if reduction == "mean" else 1)
    assert_within(slopes, Bounds.around(logits.grad.numpy(), error), "the gradient")


def labels_for(dims, axis=1, ignored=-100):
    numbers, samples = np.random.default_rng(0), np.delete(dims, axis)
    return np.where(numbers.random(samples) < 0.25, ignored, numbers.integers(0, dims[axis], samples))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
def test_cross_entropy(engine_name, reduction, smoothing):
    for dims, ignored in [([9, 10], -100), ([40, 10], 3), ([0, 10], -100)]:
        fields = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": ignored}
        check_cross_entropy(engine_name, normal(dims), Laid(labels_for(dims, 1, ignored)), **fields)


@pytest.mark.opencl_sample()
def test_cross_entropy_on_any_axis_layout_and_dtype(engine_name):
    for draw in map(Draw, range(60 if engine_name == "cpu" else 3)):
        dims = [dim or 1 for dim in draw.dims(1, 5)]
        axis = draw.randrange(-len(dims), len(dims))
        labels = labels_for(dims, axis, 99).astype(NUMPY[draw.choice(["s64", "s32", "s8", "u8"])])
        fields = {"reduction": draw.choice(["mean", "sum", "none"]), "label_smoothing": draw.choice([0, 0.3])}
        labels = Laid(labels, draw.layout(labels.shape))
        check_cross_entropy(engine_name, draw.tensor(dims), labels, axis, ignore_index=99, **fields)


@pytest.mark.opencl_sample(0)
@pytest.mark.slow
@pytest.mark.parametrize("dims", [[3, 300_000], [300_000, 3], [64, 5003], [4, 21, 96, 96]], ids=str)
@pytest.mark.sample(every=3)
def test_cross_entropy_of_many_classes_or_samples(engine_name, dims):
    check_cross_entropy(engine_name, normal(dims), Laid(labels_for(dims)), label_smoothing=0.1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_every_label_ignored(engine_name, reduction):
    check_cross_entropy(engine_name, normal([9, 10]), Laid(np.full(9, -100)), reduction=reduction)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_of_masked_and_huge_logits(engine_name, smoothing):
    logits = np.array([[0, -np.inf, 1], [0, -np.inf, 1], [1e4, -1e4, 0], [1e30, 1e30, 1e30]], np.float32)
    labels = Laid(np.array([0, 1, 1, 2]))
    check_cross_entropy(engine_name, Laid(logits), labels, reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("label", [10, -1, 2**32, -(2**63)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_bad_label_is_reported(engine_name, label, reduction):
    op = {"kind": "cross_entropy", "reduction": reduction}
    inputs = {"src": normal([9, 10]), "labels": np.array([0] * 8 + [label])}
    with pytest.raises(IndexOutOfRange, match="labels from 0 to 9"):
        run(engine_name, op, **inputs)
    with pytest.raises(IndexOutOfRange, match="labels from 0 to 9"):
        run(engine_name, op | {"prop": "backward"}, diff_dst=[1] * 9 if reduction == "none" else 1, **inputs)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"weight_decay": 0.1},
        {"momentum": 0.9},
        {"momentum": 0.9, "nesterov": True},
        {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1},
    ],
    ids=str,
)
def test_sgd_over_several_steps(engine_name, fields):
    dims, layouts = [5, 7], {"weights": "aB4b", "momentum_buffer": "ba"}
    state = {"weights": normal(dims).values}
    if "momentum" in fields:
        state["momentum_buffer"] = np.zeros(dims, np.float32)
    weights = torch.tensor(state["weights"], dtype=torch.float64)
    optimizer = torch.optim.SGD([weights], **fields)
    for step, rate in enumerate([0.5, 0.25, 0.125, 0, 0.0625], start=1):
        gradient = normal(dims, "bf16", seed=step)
        weights.grad, optimizer.param_groups[0]["lr"] = torch.tensor(gradient.values.astype(np.float64)), rate
        optimizer.step()
        laid = {name: Laid(values, layouts[name]) for name, values in state.items()}
        state = run(engine_name, {"kind": "sgd", **fields}, diff_weights=gradient, learning_rate=[rate], **laid)
        # A step rounds up to eight times, by half an ulp of numbers below 8.
        assert_within(state["weights"], Bounds.around(weights.numpy(), step * 32 * ULP))
