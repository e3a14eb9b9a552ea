"""The recurrent kinds, against their formulas and PyTorch's modules in float64."""

import numpy as np
import pytest
import torch

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.draws import FLOATS, Draw
from tests.engine.harness import Laid, memory, poisoned_engine, run

from .gradients import gradients
from .sequences import as_double, assert_close, train, with_gradients

GATES = {"vanilla_rnn": 1, "lstm": 4, "gru": 3, "lbr_gru": 3}
DIRECTIONS = ("unidirectional_left2right", "unidirectional_right2left", "bidirectional_concat", "bidirectional_sum")
OPTIONAL = ("src_iter", "bias", "src_iter_c", "weights_peephole", "weights_projection")


def shapes(kind, direction, steps, samples, channels, hidden, layers=1, width=None, optional=OPTIONAL):
    """The dims of the inputs, and of the outputs."""
    optional = [name for name in optional if kind == "lstm" or name in OPTIONAL[:2]]
    width = width if "weights_projection" in optional and width is not None else hidden
    channels = width if layers > 1 else channels
    stack, gates = [layers, 1 + direction.startswith("bi")], GATES[kind]
    inputs = {
        "src_layer": [steps, samples, channels],
        "weights_layer": [*stack, channels, gates, hidden],
        "weights_iter": [*stack, width, gates, hidden],
        "src_iter": [*stack, samples, width],
        "bias": [*stack, gates + (kind == "lbr_gru"), hidden],
        "src_iter_c": [*stack, samples, hidden],
        "weights_peephole": [*stack, 3, hidden],
        "weights_projection": [*stack, hidden, width],
    }
    outputs = {"dst_layer": [steps, samples, width * (1 + direction.endswith("concat"))]}
    outputs |= {"dst_iter": inputs["src_iter"]} | ({"dst_iter_c": inputs["src_iter_c"]} if kind == "lstm" else {})
    return {name: dims for name, dims in inputs.items() if name in optional or name not in OPTIONAL}, outputs


def step(op, own, x, h, c):
    def product(vectors, matrix):
        return torch.einsum("nk,kgh->gnh", vectors, own[matrix])

    bias = own.get("bias", x.new_zeros(4, 1))[:, None]
    inflow, feedback = product(x, "weights_layer") + bias[: GATES[op["kind"]]], product(h, "weights_iter")
    a = inflow + feedback
    if op["kind"] == "vanilla_rnn":
        relu = torch.nn.LeakyReLU(float(np.float32(op.get("alpha", 0))))
        return {"tanh": torch.tanh, "logistic": torch.sigmoid, "relu": relu}[op.get("activation", "tanh")](a[0]), c
    if op["kind"] == "lstm":
        peephole = own.get("weights_peephole", [0, 0, 0])
        c = (a[1] + peephole[1] * c).sigmoid() * c + (a[0] + peephole[0] * c).sigmoid() * a[2].tanh()
        h = (a[3] + peephole[2] * c).sigmoid() * c.tanh()
        return h @ own["weights_projection"] if "weights_projection" in own else h, c
    update, reset = a[0].sigmoid(), a[1].sigmoid()
    late = product(reset * h, "weights_iter")[2] if op["kind"] == "gru" else reset * (feedback[2] + bias[3])
    return update * h + (1 - update) * (inflow[2] + late).tanh(), c


def reference(op, tensors):
    src = tensors["src_layer"]
    layers, directions, width, _, hidden = tensors["weights_iter"].shape
    last_h, last_c = (src.new_zeros(layers, directions, src.shape[1], size) for size in (width, hidden))
    tops = []
    for direction in range(directions):
        order = -1 if direction or op["direction"] == "unidirectional_right2left" else 1
        sequence = list(src)[::order]
        for layer in range(layers):
            own = {name: tensor[layer, direction] for name, tensor in tensors.items() if name != "src_layer"}
            h, c = own.get("src_iter", torch.zeros_like(last_h[0, 0])), own.get("src_iter_c", 0)
            for t, x in enumerate(sequence):
                h, c = step(op, own, x, h, c)
                sequence[t] = h
            last_h[layer, direction], last_c[layer, direction] = h, c
        tops.append(torch.stack(sequence[::order]) if sequence else src.new_zeros(0, src.shape[1], width))
    dst = torch.cat(tops, 2) if op["direction"].endswith("concat") else sum(tops)
    return {"dst_layer": dst, "dst_iter": last_h} | ({"dst_iter_c": last_c} if op["kind"] == "lstm" else {})


def drawn(draw, op, sizes, dtypes=("f32",), any_layout=False, **more):
    """A descriptor, its inputs and the gradients of its outputs. The weights keep the state from growing."""

    def tensor(name, dims):
        values = draw.values(dims, draw.choice(dtypes))
        shrink = 2 * max(dims[2], 1) ** 0.5 if name.startswith("weights") else 1.5
        return Laid((values / shrink).astype(values.dtype), draw.layout(dims) if any_layout else None)

    sources, results = shapes(op["kind"], op["direction"], *sizes, **more)
    if any_layout:
        written = results | {f"diff_{name}": dims for name, dims in sources.items()}
        op = op | {name: draw.memory(dims, dtypes) for name, dims in written.items()}
    inputs = {name: tensor(name, dims) for name, dims in sources.items()}
    return op, inputs, {f"diff_{name}": tensor(name, dims) for name, dims in results.items()}


def check(engine, op, inputs, upstream):
    tensors = as_double(inputs)
    expected, got = with_gradients(reference(op, tensors), tensors, upstream), train(engine, op, inputs, upstream)
    assert got.keys() == expected.keys()
    assert_close(got, expected)
    assert_close(run(engine, op, **inputs), expected)


def exercise(engine):
    for kind, direction in zip(GATES, DIRECTIONS[::-1], strict=True):
        check(engine, *drawn(Draw(0), {"kind": kind, "direction": direction}, (2, 3, 7, 5), layers=2, width=3))


def test_every_kind(engine_name):
    exercise(engine_name)


def check_random(engine, seed):
    draw = Draw(seed)
    op = {"kind": list(GATES)[seed % 4], "direction": draw.choice(DIRECTIONS)}
    if op["kind"] == "vanilla_rnn":
        op |= {"activation": draw.choice(["tanh", "relu", "logistic"]), "alpha": draw.choice([0, 0.25])}
    *sizes, width = (0 if draw.chance(0.04) else draw.choice([1, 2, 3, 4, 5]) for _ in range(5))
    optional = [name for name in OPTIONAL if draw.chance(0.6)]
    check(engine, *drawn(draw, op, sizes, FLOATS, True, layers=draw.randint(1, 3), width=width, optional=optional))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sample(every=2)
def test_random_descriptors(seed):
    check_random("cpu", seed)


@pytest.mark.opencl
def test_a_random_descriptor_on_opencl():
    check_random("opencl", 4)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("empty", range(4))
def test_empty_tensors(kind, empty):
    sizes = [0 if axis == empty else 2 for axis in range(4)]
    check("cpu", *drawn(Draw(0), {"kind": kind, "direction": "bidirectional_concat"}, sizes))


@pytest.mark.opencl_sample()
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_large_sizes(engine_name, kind):
    op = {"kind": kind, "direction": "bidirectional_sum"}
    check(engine_name, *drawn(Draw(0), op, (3, 20, 70, 520), optional=["bias"]))


@pytest.mark.parametrize(
    ("kind", "module", "order"),
    [("vanilla_rnn", torch.nn.RNN, [0]), ("lstm", torch.nn.LSTM, [0, 1, 2, 3]), ("lbr_gru", torch.nn.GRU, [1, 0, 2])],
)
def test_pytorchs_modules(kind, module, order):
    op = {"kind": kind, "direction": "bidirectional_concat"}
    _, inputs, _ = drawn(Draw(1), op, (6, 2, 3, 4), optional=["bias"])
    tensors, state = as_double(inputs), {}
    for direction, suffix in enumerate(["l0", "l0_reverse"]):
        for theirs, ours in {"ih": "weights_layer", "hh": "weights_iter"}.items():
            state[f"weight_{theirs}_{suffix}"] = tensors[ours][0, direction][:, order].flatten(1).T
        bias = tensors["bias"][0, direction]
        late = torch.zeros_like(bias[order])
        if kind == "lbr_gru":
            late[2] = bias[3]
        state |= {f"bias_ih_{suffix}": bias[order].flatten(), f"bias_hh_{suffix}": late.flatten()}
    network = module(3, 4, bidirectional=True).double()
    network.load_state_dict(state)
    expected = network(tensors["src_layer"])[0].detach().numpy()
    assert_close({"dst_layer": run("cpu", op, **inputs)["dst_layer"]}, {"dst_layer": expected})


@pytest.mark.parametrize("kind", GATES)
def test_the_gradient_as_ops(kind):
    op, inputs, upstream = drawn(Draw(2), {"kind": kind, "direction": "bidirectional_sum"}, (3, 2, 4, 5), width=3)
    tensors = as_double(inputs)
    _, got = gradients("cpu", op, inputs, {name: laid.values for name, laid in upstream.items()}, list(inputs))
    expected = with_gradients(reference(op, tensors), tensors, upstream)
    assert_close({f"diff_{name}": got[name] for name in inputs}, expected)


@pytest.mark.parametrize("kind", GATES)
def test_the_example(kind):
    example = KINDS[kind]._example
    got = run("cpu", {"kind": kind, **example["fields"]}, **{name: x["data"] for name, x in example["inputs"].items()})
    assert_close(got, {name: np.array(values) for name, values in example["outputs"].items()})


def described(kind, steps=3, **fields):
    inputs, _ = shapes(kind, DIRECTIONS[2], steps, 2, 3, 4, optional=[])
    return {"kind": kind, "direction": DIRECTIONS[2]} | {name: memory(dims) for name, dims in inputs.items()} | fields


@pytest.mark.parametrize(
    ("kind", "forward", "backward"), [("vanilla_rnn", 1, 1), ("lstm", 2, 1), ("gru", 2, 2), ("lbr_gru", 2, 1)]
)
def test_launches_a_step_for_both_directions(kind, forward, backward):
    def launches(steps, prop):
        return len(poisoned_engine("cpu").primitive(resolve_json(described(kind, steps, prop=prop))).launches)

    assert [launches(6, prop) - launches(5, prop) for prop in ("forward_training", "backward")] == [forward, backward]


@pytest.mark.opencl
def test_more_steps_compile_nothing():
    engine = poisoned_engine("opencl")
    engine.primitive(resolve_json(described("lstm", 3)))
    before = engine.device.kernel_cache.compilations
    engine.primitive(resolve_json(described("lstm", 40)))
    assert engine.device.kernel_cache.compilations == before


def test_only_relu_has_an_alpha():
    def key(**fields):
        return resolve_json(described("vanilla_rnn", **fields)).key

    assert key(alpha=0.5) == key()
    assert key(activation="relu", alpha=0.5) != key(activation="relu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prop": "backward_data"}, "takes the props"),
        ({"src_layer": memory([3, 2])}, "needs rank 3"),
        ({"direction": DIRECTIONS[0]}, r"needs \[L, 1, 3, 4, H\].*got \[1, 2, 3, 4, 4\]"),
        ({"weights_layer": memory([0, 2, 3, 4, 4])}, "L from 1"),
        ({"weights_layer": memory([2, 2, 3, 4, 4])}, "2 layers needs as many channels as its state has, 4; got 3"),
        ({"weights_projection": memory([1, 2, 4, 5])}, r"weights_iter: lstm needs dims \[1, 2, 5, 4, 4\]"),
        ({"weights_projection": memory([1, 2, 5, 4])}, r"weights_projection: lstm needs dims \[1, 2, 4, 4\]"),
        ({"bias": memory([1, 2, 3, 4])}, r"bias: lstm needs dims \[1, 2, 4, 4\]"),
        ({"dst_layer": memory([3, 2, 4])}, r"dst_layer: lstm needs dims \[3, 2, 8\]"),
        ({"src_layer": memory([3, 2, 3], "s8")}, "got s8"),
        ({"dropout": True}, "takes no dropout"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(InvalidArguments, match=message):
        resolve_json(described("lstm", **change))
