"""The depthwise kernel in all three directions, against PyTorch. Small whole numbers make every sum exact."""

from functools import partial

import numpy as np
import pytest

from tests.engine.descriptors import RELU
from tests.engine.harness import memory, run
from tests.engine.primitives.oracle import derive
from tests.engine.primitives.test_convolution import reference

from .cores import engine_with, has_cores, kernels
from .test_products import check_infinite_weight_over_padding, whole

pytestmark = [pytest.mark.opencl, pytest.mark.slow]

# The dims of src; the taps, stride, dilation and padding; and a group's input and output channels, unless both are 1.
CASES = {
    "3x3, ragged": ([3, 12, 9, 11], (3, 3), 1, 1, 1),
    "stride 2": ([2, 6, 13, 10], (2, 5), 2, 1, 2),
    "7x7": ([5, 96, 14, 14], (7, 7), 1, 1, 3),
    "dilated, odd channels": ([2, 5, 17, 19], (3, 3), 1, 3, 2),
    "one axis, many taps": ([4, 8, 101], (31,), 1, 1, 15),
    "three axes": ([2, 8, 5, 9, 12], (3, 3, 3), 2, 1, 1),
    "no padding": ([70, 16, 23, 37], (3, 3), 2, 1, 0),
    "groups of 4": ([2, 20, 9, 11], (3, 3), 1, 1, 1, 4, 4),
    "groups of 8, stride 2": ([3, 32, 12, 13], (3, 3), 2, 1, 1, 8, 8),
    "groups of 3 to 6": ([2, 15, 40], (5,), 1, 2, 2, 3, 6),
    "groups of 2": ([2, 8, 9, 11], (3, 3), 1, 1, 1, 2, 2),
}
ON_ANY_DEVICE = ("3x3, ragged", "stride 2", "groups of 4")


@pytest.mark.parametrize("case", CASES)
def test_every_direction(monkeypatch, case):
    if case not in ON_ANY_DEVICE and not has_cores():
        pytest.skip("too slow to compile without a GPU")
    src, taps, stride, dilation, padding, inputs_each, outputs_each = (*CASES[case], 1, 1)[:7]
    groups = src[1] // inputs_each
    engine, rank = engine_with(monkeypatch, "portable"), len(taps)
    layout = "a" + "cde"[:rank] + "b"
    sizes = [
        (size + 2 * padding - (own - 1) * dilation - 1) // stride + 1 for size, own in zip(src[2:], taps, strict=True)
    ]
    dst = [src[0], groups * outputs_each, *sizes]
    op = {
        "kind": "convolution",
        "strides": [stride] * rank,
        "padding_l": [padding] * rank,
        "dilation": [dilation] * rank,
    }
    weights = whole([groups, outputs_each, inputs_each, *taps], "bf16", seed=1)
    inputs = {"src": whole(src, "bf16", layout), "weights": weights}
    diff_dst = whole(dst, "bf16", layout, seed=2)
    arrays = {name: laid.values for name, laid in inputs.items()}
    expected = derive(partial(reference, op | {"dst": memory(dst)}), arrays, diff_dst.values)
    expected["dst"] = np.maximum(expected["dst"], 0)
    specs = {name: laid.spec for name, laid in inputs.items()}
    for result, fields, given in [
        ("dst", {"post_ops": [RELU]}, inputs),
        ("diff_src", {"prop": "backward_data", **specs}, {"weights": inputs["weights"], "diff_dst": diff_dst}),
        ("diff_weights", {"prop": "backward_weights", **specs}, {"src": inputs["src"], "diff_dst": diff_dst}),
    ]:
        target = memory(expected[result].shape, "f32", None if result == "diff_weights" else layout)
        outputs = run(engine, op | fields | {result: target}, **given)
        np.testing.assert_array_equal(outputs[result], expected[result], result)
        assert "tuned_depthwise" in kernels(outputs)


def test_an_infinite_weight_over_padding(monkeypatch):
    engine = engine_with(monkeypatch, "portable")
    assert "tuned_depthwise" in kernels(check_infinite_weight_over_padding(engine, whole([136, 1, 1, 3, 3], "bf16")))
