"""Attention on tensor cores, against PyTorch in float64.

It rounds probabilities, and the gradients of scores, to the tensors' dtype before it multiplies them. So each result
may be off by that rounding times the magnitudes of its terms, which the same formulas give from absolute values.
"""

import numpy as np
import pytest

from tensorwire_engine.primitives.kinds.attention import default_scale
from tests.engine.bounds import FLOAT_FORMATS, Bounds, assert_within
from tests.engine.draws import Draw
from tests.engine.harness import Laid, run
from tests.engine.primitives.test_attention import drawn, reference

from .cores import engine_with, has_cores, kernels

pytestmark = [pytest.mark.opencl, pytest.mark.slow]

# Samples, heads of keys, heads of queries for each, queries, keys, and the widths of keys and values.
CASES = {
    "plain": ((1, 2, 1, 70, 150, 64, 64), None, "bf16", {}),
    "every option": ((2, 1, 2, 131, 77, 24, 72), "float", "f16", {"causal": True, "use_dropout": True}),
    "causal": ((2, 3, 1, 300, 300, 64, 64), None, "bf16", {"causal": True}),
    "more keys than a causal mask shows": ((1, 2, 2, 65, 333, 128, 128), None, "bf16", {"causal": True}),
    "bool mask": ((3, 2, 1, 200, 129, 32, 32), "bool", "bf16", {"use_dropout": True}),
    "dropout in whole draws": ((2, 2, 2, 130, 200, 64, 64), None, "bf16", {"causal": True, "use_dropout": True}),
    "negative scale": ((1, 2, 1, 1, 257, 128, 64), None, "f16", {"scale": -0.25}),
}
EMULATED = ("plain", "every option")


def magnitudes(op, inputs, upstream):
    """For each result, Σ|term|."""
    query, key, value, diff_dst = (
        np.abs((inputs | upstream)[name].values.astype(np.float64)) for name in ("query", "key", "value", "diff_dst")
    )
    (samples, key_heads, keys, _), group = key.shape, query.shape[1] // key.shape[1]
    identity = {"value": Laid(np.broadcast_to(np.eye(keys), (samples, key_heads, keys, keys)).copy())}
    nothing = {"diff_dst": Laid(np.zeros((*query.shape[:3], keys)))}
    p, weights = (reference(own, inputs | identity, nothing)["dst"] for own in (op | {"use_dropout": False}, op))
    key, value = key.repeat(group, 1), value.repeat(group, 1)
    terms = weights * (diff_dst @ value.mT)
    diff_scores = (terms + p * terms.sum(-1, keepdims=True)) * abs(op.get("scale", default_scale(key.shape[-1])))

    def of_keys(terms):
        return terms.reshape(samples, key_heads, group, keys, -1).sum(2)

    sizes = {"dst": weights @ value, "diff_query": diff_scores @ key}
    return sizes | {"diff_key": of_keys(diff_scores.mT @ query), "diff_value": of_keys(weights.mT @ diff_dst)}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("loop", ["wgmma", "mma"])
@pytest.mark.sample(every=2)
def test_forward_and_backward(monkeypatch, loop, case):
    if case not in EMULATED and not has_cores():
        pytest.skip("too slow to compile without a GPU")
    sizes, mask, dtype, fields = CASES[case]
    engine = engine_with(monkeypatch, loop)
    op, inputs, upstream = drawn(Draw(case), sizes, mask, [sizes[0], 1, *sizes[3:5]], [dtype], **fields)
    inputs["query"] = inputs["query"]._replace(layout="acbd")
    if mask:
        inputs["mask"].values[0, 0, 2] = False if mask == "bool" else -np.inf
    forward = run(engine, op | {"prop": "forward_training"}, **inputs)
    backward = run(engine, op | {"prop": "backward_data"}, **inputs, **upstream, **forward)
    assert kernels(forward) == [f"{loop}_attention"]
    assert kernels(backward)[1:] == [f"{loop}_attention"] * 2
    assert_within_roundings(op, inputs, upstream, forward | backward, sizes, dtype)


@pytest.mark.parametrize("loop", ["wgmma", "mma"])
def test_wide_heads_and_a_trained_mask_still_multiply_on_the_cores(monkeypatch, loop):
    engine, sizes = engine_with(monkeypatch, loop), (2, 2, 1, 40, 49, 136, 136)
    op, inputs, upstream = drawn(Draw(0), sizes, "float", [1, 2, 40, 49], ["bf16"])
    forward = run(engine, op | {"prop": "forward_training"}, **inputs)
    backward = run(engine, op | {"prop": "backward"}, **inputs, **upstream, **forward)
    products = [kernel for kernel in kernels(forward) + kernels(backward) if kernel.endswith("product")]
    assert len(products) == 7
    assert all(kernel.startswith(loop) for kernel in products)
    assert_within_roundings(op, inputs, upstream, forward | backward, sizes, "bf16")
    expected = reference(op, inputs, upstream)["diff_mask"]
    assert np.linalg.norm(backward["diff_mask"].astype(np.float64) - expected) < 2**-7 * np.linalg.norm(expected)


def assert_within_roundings(op, inputs, upstream, results, sizes, dtype):
    expected, (precision, least_exponent, _) = reference(op, inputs, upstream), FLOAT_FORMATS[dtype]
    for name, size in magnitudes(op, inputs, upstream).items():
        got, rounding = results[name], 2.0 ** -(precision + 1)
        roundings = 3 if name in ("diff_query", "diff_key") else 1  # those also read the rounded dst
        error = roundings * rounding * (size + (size > 0) * 2.0**least_exponent * max(sizes[3:5]))
        assert_within(got, Bounds.around(expected[name], error), name)
        assert np.linalg.norm(got.astype(np.float64) - expected[name]) < 2 * rounding * np.linalg.norm(expected[name])
