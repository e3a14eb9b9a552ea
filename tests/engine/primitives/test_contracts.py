"""What a valid descriptor resolves to: its id, its arguments and their defaults."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.primitives.contract.attribute_rules import ATTRIBUTES
from tensorwire_engine.programs.binding import check_arguments, resolve_json
from tensorwire_engine.runtime.tensor import Tensor

from ..descriptors import BINARY_POST_OP, RELU, SUM, VALID, tensor, valid
from ..harness import run

BLOCKED = tensor(2, 6, 3, 3, dtype="bf16", format="nChw4c")

SPELLINGS = [
    (valid("eltwise"), dict(reversed(valid("eltwise").items()))),
    (valid("eltwise"), valid("eltwise", prop="forward_inference", alpha=-0.0, post_ops=[], dropout=False, scales={})),
    (valid("eltwise"), valid("eltwise", src=tensor(2, 6, dtype="float32", format="nc"), dst={"strides": [6, 1]})),
    (valid("eltwise"), valid("eltwise", src=tensor(2, 6, format="any"), dst={"format": "any"})),
    (valid("eltwise"), valid("eltwise", src=tensor(2, 6, format="aB3b"))),
    (valid("eltwise"), valid("eltwise", diff_dst={"dtype": "bf16"}, diff_src=tensor(7))),
    (valid("eltwise", alpha=0.1), valid("eltwise", alpha=float(np.float32(0.1)))),
    (valid("eltwise", algorithm="hardswish"), valid("eltwise", algorithm="hardswish", alpha=1 / 6, beta=0.5)),
    (valid("eltwise", prop="backward"), valid("eltwise", prop="backward_data", diff_dst=tensor(2, 6))),
    (valid("eltwise", post_ops=[SUM]), valid("eltwise", post_ops=[SUM | {"scale": 1, "dtype": "f32"}])),
    (valid("eltwise", post_ops=[RELU]), valid("eltwise", post_ops=[RELU | {"alpha": 0, "scale": 1}])),
    (valid("reorder", src=tensor(1, 5, 1, 1)), valid("reorder", src=tensor(1, 5, 1, 1, format="nhwc"))),
    (valid("reorder", scales={"src": {}, "dst": {}}), valid("reorder", scales={"dst": {"mask": 0}, "src": {}})),
    (valid("softmax"), valid("softmax", axis=1, algorithm="accurate")),
    (valid("softmax", axis=0), valid("softmax", axis=-2)),
    (valid("transpose"), valid("transpose", permutation=[-1, -2])),
    (valid("shuffle"), valid("shuffle", axis=-1)),
    (valid("cross_entropy"), valid("cross_entropy", axis=-1, labels=tensor(2, dtype="s64"), ignore_index=-100)),
    (valid("batch_normalization"), valid("batch_normalization", epsilon=1e-5, use_scale=False)),
]

_MEMORY = [{"dtype": "f16"}, {"dtype": "bf16"}, {"format": "aB4b"}, {"strides": [16, 2]}]
_POST_OPS = [
    *([SUM | change] for change in ({}, {"scale": 2}, {"zero_point": 1}, {"dtype": "s32"})),
    *([RELU | change] for change in ({}, {"algorithm": "tanh"}, {"alpha": 1}, {"beta": 1}, {"scale": 2})),
    *([BINARY_POST_OP | change] for change in ({}, {"algorithm": "mul"}, {"src_1": tensor(2, 1)})),
    *([BINARY_POST_OP | {"algorithm": "select", "src_2": tensor(1, 1, dtype=dtype)}] for dtype in ("s8", "u8")),
    *([{"kind": "prelu", "mask": mask}] for mask in (0, 1)),
    [SUM, RELU],
    [RELU, SUM],
]
_FLAGS = ("use_global_stats", "use_scale", "use_shift", "fuse_norm_relu", "fuse_norm_add_relu", "dropout", "nesterov")
OTHER_VALUES = {
    **{flag: [True] for flag in _FLAGS},
    **{name: [0.25, 0.5] for name in ("alpha", "beta", "eps", "epsilon", "label_smoothing", "weight_decay")},
    "prop": ["forward_training"],
    "wrap": [True],
    "math_mode": ["tf32", "bf16", "f16"],
    "post_ops": _POST_OPS,
    "scales": [{"src": {}}, {"dst": {}}, {"src": {"mask": 1}}],
    "zero_points": [{"src": {}}, {"dst": {}}],
    "algorithm": ["tanh", "mul", "log"],
    "axis": [0],
    "p": [3],
    "permutation": [[0, 1]],
    "group_size": [3],
    "momentum": [0.25],
    "ignore_index": [0],
    "reduction": ["sum", "none"],
    "labels": [{"dtype": "s32"}],
    "bias": [tensor(1, 3), tensor(2, 1)],
    "src_2": [tensor(2, 1, dtype="u8")],
}
# Under one of these, every field of a kind has a meaning.
CONTEXTS = [
    {},
    {"prop": "backward"},
    {"momentum": 0.5},
    {"prop": "forward_training"},
    {"fuse_norm_add_relu": True, "prop": "backward"},
    {"algorithm": "select", "src_2": tensor(1, 1, dtype="u8")},
    {"src": tensor(2, 6, dtype="s8"), "weights": tensor(6, 3, dtype="s8")},
    {"src": tensor(2, 6, dtype="s8")},
    {"src": tensor(2, 6, dtype="s8"), "src_1": tensor(1, 6, dtype="s8")},
]


def key_or_none(descriptor):
    try:
        return resolve_json(descriptor).key
    except (InvalidArguments, Unimplemented):
        return None


def arguments(descriptor):
    return {name: argument.role for name, argument in resolve_json(descriptor).arguments.items()}


def desc_of(argument, descriptor, **bindings):
    return resolve_json(descriptor, bindings).arguments[argument].desc


@pytest.mark.parametrize(("one", "other"), SPELLINGS)
def test_two_spellings_have_one_id(one, other):
    assert resolve_json(one).id_on("cpu") == resolve_json(other).id_on("cpu") != resolve_json(one).id_on("opencl:0")


def test_another_process_gives_the_same_ids():
    program = (
        "import json, sys; from tensorwire_engine.programs.binding import resolve_json;"
        "print(*(resolve_json(descriptor).id_on('cpu') for descriptor in json.load(sys.stdin)))"
    )
    ids = subprocess.check_output(
        [sys.executable, "-c", program],
        input=json.dumps([other for _, other in SPELLINGS]),
        env=os.environ | {"PYTHONHASHSEED": "random"},
        text=True,
    )
    assert ids.split() == [resolve_json(one).id_on("cpu") for one, _ in SPELLINGS]


def accepted_fields(kind):
    refused = set(ATTRIBUTES) - set(KINDS[kind]._attributes)
    return [field for field in KINDS[kind].model_fields if field not in (*refused, "kind")]


@pytest.mark.parametrize(("kind", "field"), [(kind, field) for kind in VALID for field in accepted_fields(kind)])
def test_every_field_changes_the_id(kind, field):
    def tells_all_apart(base):
        values = OTHER_VALUES.get(field) or [base.get(field, {}) | change for change in _MEMORY]
        keys = list(filter(None, (key_or_none(base | {field: value}) for value in values)))
        return keys and len({resolve_json(base).key, *keys}) == len(keys) + 1

    assert any(map(tells_all_apart, filter(key_or_none, (valid(kind, **context) for context in CONTEXTS))))


@pytest.mark.parametrize(
    ("descriptor", "dst"),
    [
        *((valid(kind, src=BLOCKED), BLOCKED) for kind in ("eltwise", "shuffle", "softmax", "batch_normalization")),
        (valid("prelu", src=BLOCKED, weights=tensor(1, 6, 1, 1)), BLOCKED),
        (valid("eltwise", src=tensor(2, 6, strides=[2, 5])), tensor(2, 6, format="ba")),
        (valid("eltwise", src=BLOCKED, dst={"dtype": "s8"}), BLOCKED | {"dtype": "s8"}),
        (valid("eltwise", src=BLOCKED, dst={"format": "nhwc"}), BLOCKED | {"format": "nhwc"}),
        (valid("eltwise", src=BLOCKED, dst={"format": "any"}), BLOCKED),
        (valid("eltwise", src=BLOCKED, dst=tensor(2, 6, 3, 3)), BLOCKED),
        (valid("binary", src=BLOCKED, src_1=tensor(1, 6, 1, 1)), BLOCKED),
        (valid("binary", src=BLOCKED | tensor(1, 6, 3, 3), src_1=BLOCKED), tensor(2, 6, 3, 3, dtype="bf16")),
        (valid("binary", src=tensor(1, 1), algorithm="select", src_2=tensor(4, 1, dtype="s8")), tensor(4, 6)),
        (valid("binary", src=tensor(1, 6), src_1=tensor(0, 1)), tensor(0, 6)),
        (valid("reorder", src=BLOCKED), tensor(2, 6, 3, 3, dtype="bf16")),
        (valid("reduction", src=BLOCKED, dst=tensor(2, 6, 1, 3)), tensor(2, 6, 1, 3, dtype="bf16")),
        (valid("matmul", src=tensor(2, 6, dtype="f16", format="ba")), tensor(2, 3, dtype="f16")),
        (valid("matmul", src=tensor(2, 6, dtype="f8_e4m3")), tensor(2, 3)),
        (valid("matmul", src=tensor(2, 6, dtype="u8"), weights=tensor(6, 3, dtype="s8")), tensor(2, 3)),
        (valid("matmul", src=tensor(4, 1, 2, 6), weights=tensor(1, 5, 6, 3)), tensor(4, 5, 2, 3)),
    ],
)
def test_what_dst_leaves_out(descriptor, dst):
    assert desc_of("dst", descriptor) == MemoryDesc(**dst)


def test_what_a_gradient_leaves_out_comes_from_its_tensor():
    src, dst = tensor(2, 6, strides=[2, 5]), tensor(2, 6, dtype="f16", format="aB4b")
    backward = valid("eltwise", prop="backward", src=src, dst=dst)
    assert desc_of("diff_src", backward) == MemoryDesc(**src)
    assert desc_of("diff_dst", backward) == MemoryDesc(**dst)
    assert desc_of("diff_src", backward | {"diff_src": {"dtype": "bf16"}}) == MemoryDesc(**src, dtype="bf16")
    assert desc_of("diff_dst", backward | {"diff_dst": {"format": "ba"}}) == MemoryDesc([2, 6], "f16", "ba")


def test_any_takes_the_layout_of_a_bound_tensor():
    bound = MemoryDesc([6, 3], format="ba")
    assert desc_of("weights", valid("matmul", weights=tensor(6, 3, format="any")), weights=bound) == bound


def test_equal_layouts_of_src_may_still_give_dst_two():
    """Like src keeps blocks, but not gaps."""
    blocked, strided = MemoryDesc([2, 3], format="aB4b"), MemoryDesc([2, 3], strides=[4, 1])
    assert blocked == strided
    assert [desc_of("dst", RELU, src=src).format for src in (blocked, strided)] == ["aB4b", "ab"]


def test_the_arguments_that_attributes_bring():
    select = {"kind": "binary", "algorithm": "select", "src_1": tensor(1, 1, 1), "src_2": tensor(4, 1, 1, dtype="u8")}
    descriptor = valid(
        "matmul",
        src=tensor(4, 2, 6, dtype="u8"),
        weights=tensor(1, 6, 3, dtype="s8"),
        dst={"format": "aCb2c"},
        dropout=True,
        scales={"weights": {"mask": 4}},
        zero_points={"src": {}},
        post_ops=[SUM, select, {"kind": "prelu", "mask": 6}],
    )
    assert {name: f"{role} {desc}" for name, (desc, role) in resolve_json(descriptor).arguments.items()} == {
        "src": "input [4, 2, 6] u8 abc",
        "weights": "input [1, 6, 3] s8 abc",
        "dst": "inout [4, 2, 3] f32 aCb2c",
        "scales_weights": "input [3] f32 a",
        "zero_points_src": "input [1] s32 a",
        "dropout_probability": "input [1] f32 a",
        "dropout_seed": "input [1] s64 a",
        "dropout_offset": "input [1] s64 a",
        "dropout_mask": "output [4, 2, 3] u8 aCb2c",
        "post_op_1_src_1": "input [1, 1, 1] f32 abc",
        "post_op_1_src_2": "input [4, 1, 1] u8 abc",
        "post_op_2_weights": "input [1, 2, 3] f32 acb",
    }


_ALL_FLAGS = dict.fromkeys(("use_scale", "use_shift", "fuse_norm_add_relu"), True)


@pytest.mark.parametrize(
    ("kind", "fields", "prop", "inputs", "outputs"),
    [
        ("eltwise", {}, "backward", "src diff_dst", "diff_src"),
        ("eltwise", {"algorithm": "exp_use_dst_for_bwd"}, "backward_data", "dst diff_dst", "diff_src"),
        ("prelu", {}, "backward", "src weights diff_dst", "diff_src diff_weights"),
        ("shuffle", {}, "backward_data", "diff_dst", "diff_src"),
        ("softmax", {}, "backward", "dst diff_dst", "diff_src"),
        ("matmul", {"bias": tensor(1, 3)}, "forward_training", "src weights bias", "dst"),
        ("batch_normalization", {}, "forward_inference", "src", "dst"),
        ("batch_normalization", {"post_ops": [RELU]}, "forward_training", "src", "dst mean variance"),
        ("batch_normalization", {"use_global_stats": True}, "forward_training", "src mean variance", "dst"),
        ("batch_normalization", _ALL_FLAGS, "forward_inference", "src src_1 scale shift", "dst"),
        ("batch_normalization", _ALL_FLAGS, "forward_training", "src src_1 scale shift", "dst mean variance workspace"),
        (
            "batch_normalization",
            _ALL_FLAGS,
            "backward",
            "src mean variance scale workspace diff_dst",
            "diff_src diff_src_1 diff_scale diff_shift",
        ),
        (
            "batch_normalization",
            _ALL_FLAGS,
            "backward_data",
            "src mean variance scale workspace diff_dst",
            "diff_src diff_src_1",
        ),
    ],
)
def test_the_arguments_of_each_prop(kind, fields, prop, inputs, outputs):
    roles = dict.fromkeys(inputs.split(), "input") | dict.fromkeys(outputs.split(), "output")
    assert arguments(valid(kind, prop=prop, **fields)) == roles


@pytest.mark.parametrize("kind", ["eltwise", "prelu", "shuffle", "softmax", "batch_normalization", "cross_entropy"])
def test_a_backward_is_the_canonical_forward_with_its_prop_changed(kind):
    forward = valid(kind, prop="forward_training", src=tensor(2, 6, dtype="f16", format="any"), dst={"dtype": "bf16"})
    canonical = resolve_json(forward).descriptor.to_json()
    assert resolve_json(canonical | {"prop": "backward"}).key == resolve_json(forward | {"prop": "backward"}).key


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ({}, True),
        ({"prop": "backward_data"}, True),
        ({"diff_dst": {"dtype": "bf16", "format": "ba"}, "diff_src": {"format": "aB4b"}}, True),
        ({"src": tensor(2, 6, format="ba")}, False),
        ({"src": tensor(6, 2)}, False),
        ({"epsilon": 0.5}, False),
        ({"use_shift": True}, False),
    ],
)
def test_a_workspace_is_good_for_its_own_backward_alone(change, fits):
    forward = valid("batch_normalization", prop="forward_training", fuse_norm_relu=True)
    backward = resolve_json(forward | {"prop": "backward"} | change)
    tensors = {name: Tensor(desc) for name, (desc, _) in backward.arguments.items()}
    tensors["workspace"] = Tensor(desc_of("workspace", forward), resolve_json(forward).workspace_key)
    names = {name: name for name in tensors}
    if fits:
        check_arguments(backward, names, tensors)
    else:
        with pytest.raises(InvalidArguments, match="workspace was written for another descriptor"):
            check_arguments(backward, names, tensors)


@pytest.mark.parametrize("kind", KINDS)
def test_the_example_of_each_kind_runs(kind):
    example = KINDS[kind]._example
    inputs = {
        name: np.array(given["data"], DType(given.get("dtype", "f32")).numpy)
        for name, given in example["inputs"].items()
    }
    outputs = run("cpu", {"kind": kind, **example["fields"]}, **inputs)
    assert all(np.isfinite(values).all() for values in outputs.values())
