"""Attention, against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch

from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.lowering import attention
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json
from tests.engine.draws import FLOATS, Draw, dropout_inputs
from tests.engine.formulas import dropout_draws
from tests.engine.harness import Laid, memory, poisoned_engine, run

from .gradients import gradients
from .sequences import as_double, assert_close, train, with_gradients

ATTENTION = {"kind": "attention"}


def reference(op, inputs, upstream):
    floats = {name: laid for name, laid in inputs.items() if laid.values.dtype != bool and "dropout" not in name}
    tensors = as_double(floats)
    query, key, value = (tensors[name] for name in ("query", "key", "value"))
    key, value = (each.repeat_interleave(query.shape[1] // max(key.shape[1], 1), 1) for each in (key, value))
    dims = (*query.shape[:3], key.shape[2])
    mask = tensors.get("mask", query.new_zeros(())).expand(dims)
    if "mask" in inputs.keys() - tensors.keys():
        mask = mask.masked_fill(~torch.from_numpy(inputs["mask"].values), -math.inf)
    if op.get("causal"):
        mask = mask.masked_fill(torch.ones(dims[2:], dtype=bool).triu(1), -math.inf)

    def attend(value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=op.get("scale"))

    if not op.get("use_dropout"):
        return with_gradients({"dst": attend(value)}, tensors, upstream)
    probability, seed, offset = (inputs[f"dropout_{name}"].values.item() for name in ("probability", "seed", "offset"))
    kept = dropout_draws(math.prod(dims), seed, offset).reshape(dims) > (2**32 - 1) * probability
    p = attend(torch.eye(dims[3]).double().expand(*dims[:2], -1, -1))
    return with_gradients({"dst": (p * torch.from_numpy(kept) / (1 - probability)) @ value}, tensors, upstream)


def check(engine, op, inputs, upstream):
    expected, got = reference(op, inputs, upstream), train(engine, op, inputs, upstream)
    assert got.keys() == expected.keys()
    assert_close(got, expected)
    assert_close(run(engine, op, **inputs), expected)
    return got


def drawn(draw, sizes, mask=None, mask_dims=None, dtypes=("f32",), any_layout=False, **fields):
    """A descriptor, its inputs and `diff_dst`. `mask` is "bool" or "float"."""
    samples, key_heads, group, queries, keys, width, value_width = sizes
    heads, op = key_heads * group, ATTENTION | fields

    def tensor(dims):
        values = draw.values(dims, draw.choice(dtypes))
        return Laid((values / 1.5).astype(values.dtype), draw.layout(dims) if any_layout else None)

    inputs = {
        "query": tensor([samples, heads, queries, width]),
        "key": tensor([samples, key_heads, keys, width]),
        "value": tensor([samples, key_heads, keys, value_width]),
    }
    if mask:
        dims = mask_dims or draw.broadcast([samples, heads, queries, keys])
        inputs["mask"], seen = tensor(dims), draw.values(dims) > -1
        inputs["mask"].values[~seen] = -np.inf
        if mask == "bool":
            inputs["mask"] = inputs["mask"]._replace(values=seen)
    upstream = tensor([samples, heads, queries, value_width])
    if any_layout:
        op |= {f"diff_{name}": draw.memory(laid.values.shape, dtypes) for name, laid in inputs.items()}
        op["dst"] = draw.memory(upstream.values.shape, dtypes)
    if op.get("use_dropout"):
        counters = dropout_inputs(draw.uniform(0.1, 0.6), draw.getrandbits(63), draw.choice([0, 1, 2**40]))
        inputs |= {name: Laid(values) for name, values in counters.items()}
    return op, inputs, {"diff_dst": upstream}


def exercise(engine):
    check(engine, *drawn(Draw(0), (2, 3, 2, 5, 7, 3, 9), "float", [1, 6, 5, 7], causal=True, use_dropout=True))
    check(engine, *drawn(Draw(1), (2, 3, 1, 5, 7, 3, 9), "bool", [2, 1, 5, 7]))


def test_every_option(engine_name):
    exercise(engine_name)


def cut_finely(monkeypatch, engine_name, scores, queries):
    """An engine on which tiny tensors take many blocks."""
    monkeypatch.setattr(attention, "_MOST_SCORES", scores)
    monkeypatch.setattr(attention, "_FEWEST_QUERIES", queries)
    return poisoned_engine(engine_name, purpose=f"blocks of {scores} scores and {queries} queries")


@pytest.mark.parametrize("seed", range(45))
@pytest.mark.sample(every=2)
def test_random_descriptors(seed, monkeypatch):
    draw = Draw(seed)
    engine = cut_finely(monkeypatch, "cpu", *[(2**24, 128), (20, 2), (90, 3)][seed % 3])
    sizes = [draw.randint(1, most) for most in (3, 3, 3, 7, 7, 5, 5)]
    fields = {"causal": draw.chance(0.5), "use_dropout": draw.chance(0.4), "scale": draw.choice([None, 0.5, -0.25])}
    check(engine, *drawn(draw, sizes, draw.choice([None, "bool", "float", "float"]), None, FLOATS, True, **fields))


@pytest.mark.opencl_sample()
def test_many_blocks_of_narrow_dtypes(engine_name, monkeypatch):
    job = drawn(Draw(3), (2, 2, 2, 6, 8, 3, 5), "float", [1, 4, 6, 8], ["bf16"], causal=True, use_dropout=True)
    check(cut_finely(monkeypatch, engine_name, 72, 3), *job)


@pytest.mark.parametrize("empty", range(7))
@pytest.mark.parametrize("causal", [False, True])
def test_empty_tensors(empty, causal):
    sizes = [0 if axis == empty else 2 for axis in range(7)]
    check("cpu", *drawn(Draw(0), sizes, "float", [1, 1, 1, 1], causal=causal, scale=1))


@pytest.mark.opencl_sample()
@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "fields"), [((1, 2, 2, 384, 384, 64, 32), {"causal": True}), ((1, 1, 1, 2, 300_000, 4, 4), {})]
)
def test_large_sizes(engine_name, sizes, fields):
    check(engine_name, *drawn(Draw(0), sizes, **fields))


@pytest.mark.parametrize("mask", ["bool", "float"])
def test_a_row_masked_whole_gives_zeros(engine_name, mask):
    op, inputs, upstream = drawn(Draw(1), (2, 3, 1, 5, 7, 3, 9), mask, [2, 1, 5, 7])
    inputs["mask"].values[0, 0, 2] = inputs["mask"].values[1] = False if mask == "bool" else -np.inf
    got = check(engine_name, op, inputs, upstream)
    assert not any(values[1].any() for values in got.values())
    assert not any(got[name][0, :, 2].any() for name in ("dst", "diff_query"))


def test_the_lowest_f32_is_a_finite_mask_beside_bf16():
    """It swallows every score of its row, which is then uniform, in backward too."""
    op, inputs, upstream = drawn(Draw(0), (1, 2, 1, 3, 4, 2, 2), dtypes=["bf16"])
    inputs["mask"] = Laid(np.full((1, 1, 3, 4), np.finfo(np.float32).min))
    got = train("cpu", op, inputs, upstream)
    value, diff_dst = (laid.values.astype(np.float64) for laid in (inputs["value"], upstream["diff_dst"]))
    expected = {
        "dst": value.mean(2, keepdims=True).repeat(3, 2),
        "diff_value": diff_dst.sum(2, keepdims=True).repeat(4, 2) / 4,
    }
    assert_close({name: got[name] for name in expected}, expected)


def test_nan_stays_in_its_row(engine_name):
    op, inputs, _ = drawn(Draw(1), (2, 3, 1, 5, 7, 3, 9), "bool", [2, 1, 5, 7])
    inputs["query"].values[1, 2, 3, 0] = np.nan
    dst = run(engine_name, op, **inputs)["dst"]
    assert np.isnan(dst[1, 2, 3]).all()
    assert np.isnan(dst).sum() == 9


@pytest.mark.parametrize("wanted", [["query", "key", "value"], ["mask"]])
def test_the_gradient_as_ops_draws_the_same_dropout(wanted):
    op, inputs, upstream = drawn(Draw(2), (2, 1, 2, 3, 4, 5, 6), "float", [1, 2, 3, 4], use_dropout=True)
    _, got = gradients("cpu", op, inputs, {"diff_dst": upstream["diff_dst"].values}, wanted)
    assert_close({f"diff_{name}": got[name] for name in wanted}, reference(op, inputs, upstream))


def test_the_example():
    example = KINDS["attention"]._example
    got = run("cpu", ATTENTION | example["fields"], **{name: x["data"] for name, x in example["inputs"].items()})
    assert_close(got, {"dst": np.array(example["outputs"]["dst"])})


def described(length=5, **fields):
    shared = memory([1, 2, length, 16])
    return ATTENTION | {"query": memory([1, 4, length, 16]), "key": shared, "value": shared} | fields


@pytest.mark.slow
@pytest.mark.parametrize("prop", ["forward_training", "backward"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.sample(every=3)
def test_memory_is_linear_in_the_length(prop, causal):
    def size(length):
        mask = memory([1, 1, 1, length])
        operation = resolve_json(described(length, prop=prop, causal=causal, use_dropout=True, mask=mask))
        arguments = sum(desc.size_bytes for desc, _ in operation.arguments.values())
        return arguments + poisoned_engine("cpu").primitive(operation).scratchpad_bytes

    assert size(16384) <= 4 * size(4096)
    assert size(16384) < 16384**2 * 4 / 3, "a third of one head's scores"


def test_causality_skips_the_hidden_keys():
    blocks = attention._blocks((2, 4, 1, 2048, 2048), causal=True)
    assert sum(math.prod(block.dims) for block in blocks) <= 9 / 16 * 8 * 2048**2


def test_spellings_and_props():
    def resolved(**fields):
        return resolve_json(described(**fields))

    assert resolved(scale=0.25).key == resolved().key != resolved(scale=0.5).key
    assert resolved(prop="backward_data").key == resolved(prop="backward").key
    assert "diff_mask" not in resolved(prop="backward_data", mask=memory([1, 1, 5, 5])).arguments
    assert resolved(query=memory([1, 4, 5, 16], "f16", "acbd")).arguments["dst"].desc.format == "acbd"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": memory([4, 5, 16])}, "needs rank 4"),
        ({"key": memory([1, 3, 5, 16])}, r"key: attention needs \[1, a divisor of 4, S, 16\].*got \[1, 3, 5, 16\]"),
        ({"key": memory([1, 0, 5, 16])}, "a divisor of 4"),
        ({"key": memory([1, 2, 5, 8])}, "a divisor of 4, S, 16"),
        ({"value": memory([1, 2, 6, 16])}, r"value: attention needs the dims of key, \[1, 2, 5, 16\]"),
        ({"mask": memory([1, 2, 5, 5])}, r"broadcast to \[1, 4, 5, 5\]"),
        ({"mask": memory([1, 1, 5, 5], "s32")}, "got s32"),
        ({"dropout": True}, "use_dropout drops its probabilities"),
        ({"scale": math.inf}, "finite"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(InvalidArguments, match=message):
        resolve_json(described(**change))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dims", [(1, 32, 1, 2**17, 2**17), (1, 8, 4, 2**17, 2**17), (2**23, 1, 1, 256, 256)])
def test_the_largest_attention_has_few_enough_blocks_to_build(dims, causal):
    assert sum(1 for _ in attention._blocks(dims, causal)) <= 4096


@pytest.mark.parametrize(("queries", "keys"), [(2**24, 2**24), (2**40, 0)])
def test_too_many_scores_are_refused(queries, keys):
    key = {"dims": [1, 1, keys, 0]}
    with pytest.raises(InvalidArguments, match="N · H · L · S of at most"):
        resolve_json({**ATTENTION, "query": {"dims": [1, 1, queries, 0]}, "key": key, "value": key})
