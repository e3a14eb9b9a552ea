"""sgd, adamw and clipping by global norm over many tensors, against PyTorch in float64."""

import math
import re

import numpy as np
import pytest

from tensorwire_engine.core.errors import IndexOutOfRange, InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import KINDS, SGD
from tensorwire_engine.primitives.contract.operation import resolve
from tensorwire_engine.primitives.contract.tensor_lists import MAX_TENSORS, suffixes
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.backends.opencl.workload import retuned_engine
from tests.engine.bounds import FUNCTION_ULPS, ULP, Bounds, assert_within
from tests.engine.descriptors import tensor
from tests.engine.draws import Draw, normal
from tests.engine.harness import Laid, run

torch = pytest.importorskip("torch")

RATE = 0.125
CLIP = {"kind": "clip_by_global_norm"}
MIXED = [[size] for size in range(1, 41)] + [[3, 5, 7], [64, 65], [], [0, 2], [5000], [12, 1001]]
MIXED += [[256, 256], [300, 400], [2, 256, 256], [70_001]]


def numbered(name, values):
    return {name + suffix: each for suffix, each in zip(suffixes(len(values)), values, strict=True)}


def exact(laid):
    return torch.tensor(laid.values.astype(np.float64))


def assert_near(got, wanted, error, name):
    assert_within(got, Bounds.around(wanted.detach().numpy(), np.asarray(error)), name)


def check_step(engine, op, weights, gradients, step=1, layout=lambda _: None):
    """One step from a drawn state. Every sign agrees, so that each result is good relative to itself."""
    draw, fields = Draw(step), {name: value for name, value in op.items() if name != "kind"}
    parameters = [exact(each).requires_grad_() for each in weights]
    inputs = numbered("weights", weights) | numbered("diff_weights", gradients) | {"learning_rate": [RATE]}
    if op["kind"] == "sgd":
        optimizer, names = torch.optim.SGD(parameters, RATE, **fields), ["momentum_buffer"] * ("momentum" in op)
    else:
        betas = fields.pop("beta1", 0.9), fields.pop("beta2", 0.999)
        kind = torch.optim.Adam if fields.pop("coupled_weight_decay", False) else torch.optim.AdamW
        optimizer = kind(parameters, RATE, betas, fields.pop("epsilon", 1e-8), **fields)
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * op.get("amsgrad", False)]
        inputs["step"] = np.array([step], np.int64)
    for suffix, parameter, gradient in zip(suffixes(len(weights)), parameters, gradients, strict=True):
        dims, parameter.grad = parameter.shape, exact(gradient)
        optimizer.state[parameter]["step"] = torch.tensor(step - 1, dtype=torch.float64)
        for name in names:
            values = draw.values(dims, positive=True) if step > 1 else np.zeros(dims, np.float32)
            inputs[name + suffix] = Laid(values, layout(dims))
            optimizer.state[parameter][name] = exact(inputs[name + suffix])
    optimizer.step()

    outputs = run(engine, op, **inputs)
    assert len(outputs) == len(weights) * (1 + len(names))
    for suffix, parameter, before in zip(suffixes(len(weights)), parameters, weights, strict=True):
        change = (parameter - exact(before)).abs().detach()
        assert_near(outputs[f"weights{suffix}"], parameter, FUNCTION_ULPS * ULP * change, f"weights{suffix} of {op}")
        for name in names:
            state = optimizer.state[parameter][name]
            assert_near(outputs[name + suffix], state, 4 * ULP * state, f"{name}{suffix} of {op}")
    return outputs.primitive


def check_clipping(engine, sources, max_norm, **fields):
    parameters = [torch.zeros(source.values.shape, dtype=torch.float64) for source in sources]
    for parameter, source in zip(parameters, sources, strict=True):
        parameter.grad = exact(source)
    filled = [parameter for parameter in parameters if parameter.numel()]
    norm = torch.nn.utils.clip_grad_norm_(filled, float(np.float32(max_norm)), fields.get("p", 2))
    outputs = run(engine, CLIP | fields, max_norm=[max_norm], **numbered("src", sources))
    assert_near(outputs["norm"], norm, FUNCTION_ULPS * ULP * norm, "norm")
    for name, parameter in numbered("dst", parameters).items():
        assert_near(outputs[name], parameter.grad, FUNCTION_ULPS * ULP * parameter.grad.abs(), name)
    return outputs


def positives(shapes, dtype="f32", seed=0):
    draw = Draw(seed)
    return [Laid(draw.values(dims, dtype, positive=True)) for dims in shapes]


def exercise(engine):
    shapes = [[3, 7], [1], [5, 1, 3], [301]]
    weights, gradients = positives(shapes), positives(shapes, "bf16", seed=1)
    check_step(engine, {"kind": "sgd", "momentum": 0.9}, weights, gradients, step=2)
    check_step(engine, {"kind": "adamw"}, weights, gradients, step=2)
    check_clipping(engine, [*weights, normal([4099]), normal([7, 601]), normal([3, 5], layout="aB4b")], 1)


def test_a_little_of_each(engine_name):
    exercise(engine_name)


@pytest.mark.opencl
@pytest.mark.parametrize("tuning", ["tuned", "wide"])
def test_shared_launches_on_the_paths_of_large_tensors(tuning):
    shapes = [[4 * size] for size in range(1, 40)]
    weights = [*positives(shapes), Laid(positives([[3, 5]])[0].values, "aB4b")]
    check_step(retuned_engine(tuning), {"kind": "sgd"}, weights, positives([*shapes, [3, 5]], seed=1))


def test_random_steps(engine_name):
    for draw in map(Draw, range(120 if engine_name == "cpu" else 3)):
        decay = {"weight_decay": draw.choice([0, 0.01, 0.5])}
        sgd = {"kind": "sgd"} | draw.choice([{}, {"momentum": 0.9}, {"momentum": 0.5, "nesterov": True}])
        adamw = {"kind": "adamw", "beta1": draw.choice([0.0, 0.9]), "beta2": draw.choice([0.0, 0.95, 0.9999])}
        adamw |= {"epsilon": draw.choice([0, 0.1]), "amsgrad": draw.chance(0.3)}
        adamw |= {"coupled_weight_decay": draw.chance(0.4)}
        shapes = [draw.dims(elements=300) for _ in range(draw.randint(1, 3))]
        weights, gradients = ([draw.tensor(dims, positive=True) for dims in shapes] for _ in range(2))
        op = draw.choice([sgd, adamw]) | decay
        check_step(engine_name, op, weights, gradients, draw.choice([1, 2, 50]), draw.layout)


@pytest.mark.parametrize("step", [1, 2, 1000, 10**6, 2**40])
@pytest.mark.parametrize("beta2", [0.999, 0.999999])
def test_bias_correction_is_accurate_at_any_step(engine_name, step, beta2):
    zeros = [Laid(np.zeros(33, np.float32))]  # so that the result is the step itself
    check_step(engine_name, {"kind": "adamw", "beta2": beta2}, zeros, positives([[33]], "bf16"), step)


def test_adamw_follows_pytorch_over_many_steps():
    start = normal([50]).values
    parameter = exact(Laid(start)).requires_grad_()
    optimizer, state = torch.optim.AdamW([parameter]), {"weights": start, "exp_avg": 0 * start, "exp_avg_sq": 0 * start}
    for step in range(1, 31):
        gradient, rate = normal([50], "f16", seed=step), np.float32(0.01 / step)
        parameter.grad, optimizer.param_groups[0]["lr"] = exact(gradient), float(rate)
        optimizer.step()
        counters = {"learning_rate": [rate], "step": np.array([step], np.int64)}
        state = run("cpu", {"kind": "adamw"}, diff_weights=gradient, **counters, **state)
    assert_near(state["weights"], parameter, 30 * ULP * (np.abs(start) + 0.1), "weights")


@pytest.mark.parametrize("step", [0, -1])
def test_a_step_below_one_is_an_error(engine_name, step):
    tensors = {name: [1.0] for name in ("weights", "exp_avg", "exp_avg_sq", "diff_weights", "learning_rate")}
    with pytest.raises(IndexOutOfRange, match="adamw needs a step of 1 or more"):
        run(engine_name, {"kind": "adamw"}, step=np.array([step], np.int64), **tensors)


@pytest.mark.parametrize(("op", "launches"), [({"kind": "sgd", "momentum": 0.9}, 4), ({"kind": "adamw"}, 6)])
def test_fifty_tensors_step_in_a_few_launches(engine_name, op, launches):
    primitive = check_step(engine_name, op, positives(MIXED), positives(MIXED, "bf16", seed=1), step=3)
    assert engine_name == "cpu" or len(primitive.launches) <= launches


def test_fifty_tensors_are_clipped_in_a_few_launches(engine_name):
    sources = [normal(dims, seed=seed) for seed, dims in enumerate(MIXED)]
    primitive = check_clipping(engine_name, sources, 1).primitive
    assert engine_name == "cpu" or len(primitive.launches) <= 3 + 4 + 4  # to gather, reduce and scale
    assert primitive.scratchpad_bytes < sum(source.values.nbytes for source in sources) / 8


@pytest.mark.opencl_sample()
def test_random_clipping(engine_name):
    for draw in map(Draw, range(80 if engine_name == "cpu" else 2)):
        sources = [draw.tensor(draw.dims(elements=20_000)) for _ in range(draw.randint(1, 4))]
        fields = {"p": draw.choice([1, 2, 2, 3.5, math.inf])} | draw.choice([{}, {"dst": {"dtype": "f32"}}])
        check_clipping(engine_name, sources, draw.choice([0, 0.5, 1e4, math.inf]), **fields)


@pytest.mark.parametrize("size", [1e30, 1e-30, 0])
def test_a_norm_is_right_where_its_squares_are_out_of_range(engine_name, size):
    check_clipping(engine_name, [Laid(normal(dims).values * np.float32(size)) for dims in ([7], [4099], [9, 500])], 1)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, -1])
def test_clipping_what_is_not_finite(engine_name, fault, place):
    sources = [normal(dims) for dims in ([7], [4099], [9, 500])]
    sources[1].values[place] = fault
    outputs = check_clipping(engine_name, sources, 1)
    np.testing.assert_array_equal(outputs["norm"], fault)
    np.testing.assert_array_equal(outputs["dst"], np.full(7, 1 / fault))


@pytest.mark.opencl_sample()
@pytest.mark.slow
def test_the_norm_of_millions_does_not_drift(engine_name):
    check_clipping(engine_name, [Laid(np.full(size, 0.1, np.float32)) for size in (2**22, 2**21)], 1)


def test_the_norm_of_nothing_is_zero():
    assert run("cpu", CLIP, src=normal([0, 3]), max_norm=[1])["norm"] == 0


def test_every_spelling_of_a_list_has_one_key():
    descs = [MemoryDesc([2, 3], format="ba"), MemoryDesc([4])]
    halves = [MemoryDesc(desc.dims, "bf16", desc.format) for desc in descs]
    listed = resolve(SGD(weights=descs, diff_weights=halves, momentum=0.9))
    bound = numbered("weights", descs) | numbered("diff_weights", halves)
    others = [
        resolve(SGD(weights=descs, diff_weights={"dtype": "bf16"}, momentum=0.9)),
        resolve(SGD(momentum=0.9), bound),
        resolve_json(listed.descriptor.to_json()),
    ]
    assert {other.key for other in others} == {listed.key} != {resolve(SGD(weights=descs, momentum=0.9)).key}
    assert resolve(SGD(weights=descs[:1])).key == resolve(SGD(weights=descs[0])).key
    assert listed.arguments["momentum_buffer_1"] == (descs[1], "inout")


def test_the_most_tensors():
    bound = numbered("weights", [MemoryDesc([size]) for size in range(MAX_TENSORS + 1)])
    with pytest.raises(InvalidArguments, match="weights_1024: sgd takes at most 1,024 tensors"):
        resolve(SGD(), bound)
    bound.popitem()
    assert resolve(SGD(), bound).arguments["diff_weights_1023"].desc.dims == (1023,)


@pytest.mark.parametrize("kind", ["sgd", "adamw", "clip_by_global_norm"])
def test_the_examples(kind):
    example = KINDS[kind]._example
    inputs = {
        name: np.array(given["data"], "i8" if name == "step" else "f4") for name, given in example["inputs"].items()
    }
    outputs = run("cpu", {"kind": kind, **example["fields"]}, **inputs)
    assert outputs.keys() == example["outputs"].keys()
    for name, values in outputs.items():
        np.testing.assert_allclose(values, example["outputs"][name], rtol=4 * ULP)


ADAMW = {"kind": "adamw", "weights": [tensor(2), tensor(3)]}


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (ADAMW | {"beta1": 1}, "beta1: input should be less than 1"),
        (ADAMW | {"beta2": 1 - 1e-9}, "beta2: input should be less than 1"),
        (ADAMW | {"max_exp_avg_sq": {}}, "only with amsgrad"),
        (ADAMW | {"exp_avg": [{}]}, "exp_avg: adamw needs 2 entries, as weights has; got 1"),
        (ADAMW | {"diff_weights": tensor(2)}, "diff_weights_1: adamw needs dims [3], got [2]"),
        (ADAMW | {"weights": [tensor(2), None]}, "weights_1: adamw needs its dims"),
        (ADAMW | {"weights": [tensor(2), tensor(2, dtype="s8")]}, "weights_1: adamw forward_inference takes f32"),
        (ADAMW | {"weights": [tensor(2), tensor(-1)]}, "weights[1].dims[0]: input should be greater"),
        (ADAMW | {"weights": tensor(-1)}, "weights.dims[0]: input should be greater"),
        (ADAMW | {"weights": []}, "at least 1 item"),
        (ADAMW | {"weights": [{}] * 1025}, "at most 1024 items"),
        (ADAMW | {"prop": "backward"}, "got backward"),
        (CLIP | {"src": tensor(2), "p": 0.5}, "p: input should be greater than or equal to 1"),
        (CLIP | {"src": [tensor(2), tensor(3)], "dst": [None, tensor(2)]}, "dst_1: clip_by_global_norm needs dims [3]"),
    ],
)
def test_a_broken_rule_is_named(op, cause):
    with pytest.raises(InvalidArguments, match=re.escape(cause)):
        resolve_json(op)
