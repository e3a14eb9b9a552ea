"""A descriptor that breaks a rule is refused with the cause, and nothing that a client sends gets any other error."""

import copy
import json
import math
import re

import pytest

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, Unimplemented
from tensorwire_engine.primitives import KINDS
from tensorwire_engine.programs.binding import resolve_json

from ..descriptors import BINARY_POST_OP, RELU, SUM, VALID, tensor, valid
from ..draws import Draw
from ..harness import poisoned_engine

RULES = {
    "eltwise": [
        ({"kind": "nothing"}, "kind: needs one of"),
        ({"algorithm": "sine"}, "algorithm: input should be 'relu'"),
        ({"alfa": 1}, "alfa: unknown field"),
        ({"prop": "sideways"}, "prop: input should be"),
        ({"prop": "backward_weights"}, "got backward_weights"),
        ({"math_mode": "f8"}, "math_mode: input should be"),
        ({"alpha": math.nan}, "alpha: needs a number, got NaN"),
        ({"alpha": True}, "alpha: needs a number, got true"),
        ({"alpha": 1e39}, "finite in f32"),
        ({"algorithm": "soft_relu", "alpha": 0}, "alpha other than 0"),
        ({"algorithm": "soft_relu", "alpha": 1e-50}, "alpha other than 0"),
        ({"algorithm": "clip", "alpha": 2, "beta": 1}, "clip needs alpha <= beta, got 2 and 1"),
        ({"algorithm": "clip_v2", "alpha": 2}, "clip_v2 needs alpha <= beta"),
        ({"algorithm": "clip_v2_use_dst_for_bwd", "beta": -1}, "needs alpha <= beta"),
        ({"algorithm": "relu_use_dst_for_bwd", "alpha": -1}, "needs alpha >= 0"),
        ({"algorithm": "elu_use_dst_for_bwd", "alpha": -1}, "needs alpha >= 0"),
        ({"algorithm": "round", "prop": "backward"}, "round has no backward"),
        ({"src": None}, "src: eltwise needs its dims"),
        ({"src": tensor(*[1] * 13)}, "src.dims: tuple should have at most 12 items"),
        ({"src": tensor(2, -3)}, "src.dims[1]: input should be greater than or equal to 0, got -3"),
        ({"src": tensor(2, 1.5)}, "src.dims[1]: input should be a valid integer"),
        ({"src": tensor(2, size=1)}, "src.size: unknown field"),
        ({"src": tensor(2, dtype="s64")}, "got s64"),
        ({"src": tensor(2, dtype="bool")}, "got bool"),
        ({"src": tensor(2, dtype="s8"), "prop": "backward"}, "src: eltwise backward takes f32, bf16, f16, f64, got s8"),
        ({"src": tensor(2, format="any", strides=[1])}, "format or strides, not both"),
        ({"dst": tensor(6, 2)}, "dst: eltwise needs dims [2, 6], got [6, 2]"),
        ({"dst": {"format": "abc"}}, "dst: format 'abc' names 3 axes"),
        ({"prop": "backward", "diff_dst": tensor(1, 6)}, "diff_dst: eltwise needs dims [2, 6]"),
        ({"prop": "backward", "diff_src": {"dtype": "s32"}}, "diff_src: eltwise backward takes"),
        ({"scales": {"src": {}}}, "eltwise takes no scales"),
        ({"post_ops": [RELU] * 33}, "at most 32"),
        ({"post_ops": [SUM, RELU, SUM]}, "at most one sum"),
        ({"post_ops": [{"kind": "conv"}]}, "post_ops[0]: input tag 'conv'"),
        ({"post_ops": [SUM | {"dtype": "f16"}]}, "post_ops[0]: sum needs a dtype as wide as that of dst"),
        ({"post_ops": [RELU, RELU | {"algorithm": "clip", "alpha": 1}]}, "post_ops[1]: clip needs alpha <= beta"),
        ({"post_ops": [{"kind": "prelu", "mask": 4}]}, "post_ops[0]: mask 4 names an axis"),
        ({"post_ops": [BINARY_POST_OP | {"src_1": tensor(6)}]}, "post_op_0_src_1: eltwise needs dims that broadcast"),
        ({"post_ops": [BINARY_POST_OP | {"src_1": tensor(1, 6, dtype="f8_e4m3")}]}, "got f8_e4m3"),
        ({"post_ops": [BINARY_POST_OP | {"algorithm": "select"}]}, "post_op_0_src_2: eltwise needs its dims"),
        ({"post_ops": [BINARY_POST_OP | {"src_2": tensor(1, 1)}]}, "only select has a src_2"),
        ({"src": tensor(1, 6), "post_ops": [BINARY_POST_OP | {"src_1": tensor(2, 6)}]}, "broadcast to [1, 6]"),
    ],
    "binary": [
        ({"prop": "backward"}, "binary takes the props forward_inference, forward_training; got backward"),
        ({"src_1": tensor(6)}, "src_1: binary needs dims of equal rank"),
        ({"src_1": tensor(2, 3)}, "broadcast with those of src, [2, 6]; got [2, 3]"),
        ({"src_1": tensor(0, 6)}, "got [0, 6]"),
        ({"src_1": tensor(1, 1, dtype="f8_e5m2")}, "got f8_e5m2"),
        ({"src_2": tensor(1, 1, dtype="u8")}, "src_2: only select has a condition"),
        ({"algorithm": "select"}, "src_2: binary needs its dims"),
        ({"algorithm": "select", "src_2": tensor(2, 6)}, "takes s8, u8, bool, got f32"),
        ({"dst": tensor(1, 6)}, "dst: binary needs dims [2, 6]"),
        ({"dropout": True}, "binary takes no dropout"),
        ({"scales": {"dst": {}}}, "takes scales for src, src_1, got 'dst'"),
        ({"scales": {"src": {"mask": 1}}}, "scales.src: binary takes mask 0, got 1"),
        ({"zero_points": {"src": {}}}, "binary takes no zero_points"),
    ],
    "prelu": [
        ({"prop": "backward_data"}, "got backward_data"),
        ({"src": tensor(), "weights": tensor()}, "needs rank 1 to 5"),
        ({"src": tensor(*[1] * 6), "weights": tensor(*[1] * 6)}, "needs rank 1 to 5"),
        ({"weights": tensor(1, 7)}, "weights: prelu needs dims that broadcast to [2, 6], got [1, 7]"),
        ({"weights": tensor(6)}, "broadcast to [2, 6], got [6]"),
        ({"src": tensor(2, 1)}, "broadcast to [2, 1], got [1, 6]"),
        ({"prop": "backward", "diff_weights": tensor(2, 6)}, "diff_weights: prelu needs dims [1, 6]"),
        ({"post_ops": [RELU]}, "prelu takes no post_ops"),
    ],
    "shuffle": [
        ({"group_size": 4}, "divides axis 1 of [2, 6], got 4"),
        ({"group_size": 0}, "group_size: input should be greater than or equal to 1"),
        ({"axis": 2}, "axis 2 is outside dims [2, 6]"),
        ({"axis": -3}, "axis -3 is outside"),
        ({"src": tensor(6)}, "axis 1 is outside dims [6]"),
        ({"post_ops": [SUM]}, "shuffle takes no post_ops"),
    ],
    "reorder": [
        ({"dst": tensor(12)}, "dst: reorder needs dims [2, 6]"),
        ({"post_ops": [RELU]}, "reorder takes one sum"),
        ({"post_ops": [SUM, SUM]}, "at most one sum"),
        ({"scales": {"weights": {}}}, "got 'weights'"),
        ({"scales": {"dst": {"mask": 4}}}, "scales.dst: mask 4 names an axis"),
        ({"scales": {"dst": {"mask": -1}}}, "scales.dst.mask: input should be greater"),
        ({"zero_points": {"src": {}}}, "zero points are for integer tensors, but src is f32"),
        ({"dropout": True}, "reorder takes no dropout"),
    ],
    "reduction": [
        ({"dst": None}, "needs dst.dims"),
        ({"dst": {"dtype": "f16"}}, "needs dst.dims"),
        ({"dst": tensor(2)}, "broadcast to [2, 6], got [2]"),
        ({"dst": tensor(2, 3)}, "broadcast to [2, 6], got [2, 3]"),
        ({"src": tensor(), "dst": tensor()}, "needs rank 1 to 12"),
        ({"src": tensor(2, 0)}, "cannot reduce an axis of size 0"),
        ({"p": 0.5}, "p: input should be greater than or equal to 1"),
        ({"p": math.inf}, "p: needs a number that is finite"),
        ({"algorithm": "norm_lp_sum", "src": tensor(2, 6, dtype="s32")}, "takes f32, bf16, f16, f64, got s32"),
    ],
    "batch_normalization": [
        ({"src": tensor(6)}, "needs rank 2 to 5"),
        ({"src": tensor(*[1] * 6)}, "needs rank 2 to 5"),
        ({"src": tensor(2, 6, dtype="s8")}, "got s8"),
        ({"epsilon": -1}, "epsilon: input should be greater than or equal to 0"),
        ({"fuse_norm_relu": True, "fuse_norm_add_relu": True}, "not both"),
        ({"src_1": tensor(2, 6)}, "only with fuse_norm_add_relu"),
        ({"fuse_norm_add_relu": True, "src_1": tensor(1, 6)}, "src_1: batch_normalization needs dims [2, 6]"),
        ({"mean": tensor(6)}, "mean: unknown field"),
        ({"post_ops": [RELU, RELU]}, "takes one eltwise relu"),
        ({"post_ops": [RELU | {"algorithm": "tanh"}]}, "takes one eltwise relu"),
        ({"post_ops": [SUM]}, "takes one eltwise relu"),
    ],
    "matmul": [
        ({"prop": "backward_weights"}, "got backward_weights"),
        ({"src": tensor(6)}, "src: matmul needs rank 2 to 12"),
        ({"weights": tensor(1, 6, 3)}, "weights: matmul needs rank 2"),
        ({"weights": tensor(5, 3)}, "needs 6 rows, as src is [2, 6]; got [5, 3]"),
        ({"weights": tensor(1, 3)}, "needs 6 rows"),
        ({"src": tensor(2, 2, 6), "weights": tensor(3, 6, 3)}, "batch axes"),
        ({"bias": tensor(3)}, "bias: matmul needs dims that broadcast to [2, 3]"),
        ({"src": tensor(2, 6, dtype="s8")}, "two integer operands or none"),
        ({"src": tensor(2, 6, dtype="bool"), "weights": tensor(6, 3, dtype="bool")}, "got bool"),
        ({"dst": {"dtype": "f8_e4m3"}}, "got f8_e4m3"),
        ({"scales": {"weights": {"mask": 1}}}, "takes mask 0 or 2, got 1"),
        ({"scales": {"dst": {"mask": 2}}}, "takes mask 0, got 2"),
        ({"scales": {"bias": {}}}, "got 'bias'"),
        ({"dst": {"dtype": "s8"}, "zero_points": {"dst": {"mask": 2}}}, "zero_points.dst: matmul takes mask 0"),
    ],
    "softmax": [
        ({"src": tensor()}, "needs rank 1 to 12"),
        ({"axis": 2}, "axis 2 is outside"),
        ({"dst": {"dtype": "u8"}}, "got u8"),
        ({"scales": {"dst": {}}}, "softmax takes no scales"),
    ],
    "cross_entropy": [
        ({"labels": tensor(6)}, "labels: cross_entropy needs dims [2]"),
        ({"labels": {"dtype": "f32"}}, "got f32"),
        ({"src": tensor(2, 0)}, "at least one class"),
        ({"label_smoothing": 1.5}, "label_smoothing: input should be less than or equal to 1"),
        ({"dst": tensor(2)}, "dst: cross_entropy needs dims []"),
    ],
    "sgd": [
        ({"nesterov": True}, "momentum above 0 for nesterov"),
        ({"momentum": -0.5}, "momentum: input should be greater than or equal to 0"),
        ({"momentum_buffer": tensor(2, 6)}, "only with a momentum above 0"),
        ({"diff_weights": tensor(1, 6)}, "diff_weights: sgd needs dims [2, 6]"),
    ],
    "transpose": [
        ({"permutation": [0, 0]}, "needs a permutation of its 2 axes, got [0, 0]"),
        ({"permutation": [1, -4]}, "needs a permutation"),
        ({"dst": {"dtype": "f16"}}, "takes f32, got f16"),
    ],
}


@pytest.mark.parametrize(("kind", "change", "cause"), [(kind, *rule) for kind in RULES for rule in RULES[kind]])
def test_a_broken_rule_is_named(kind, change, cause):
    resolve_json(valid(kind))
    with pytest.raises(InvalidArguments, match=re.escape(cause)):
        resolve_json(valid(kind, **change))


@pytest.mark.parametrize("kind", ["eltwise", "prelu", "shuffle", "batch_normalization", "softmax"])
@pytest.mark.parametrize(
    ("name", "value"), [("post_ops", [RELU]), ("dropout", True), ("scales", {"src": {}}), ("zero_points", {"src": {}})]
)
def test_a_backward_never_ignores_an_attribute(kind, name, value):
    with pytest.raises(Unimplemented, match=name):
        resolve_json(valid(kind, prop="backward", **{name: value}))


NUMBERS = [0, 1, -1, 2, 3, 12, 2**31, 2**58, 2**63, -(2**63), 10**400, 0.5, 1e-46, 3e38, 1e39, math.nan, -math.inf]
SIZES = [[], [0], [1, 1], [0, 6], [2, 0], [1, 2], [12, 2], [0, 2**58], [2**29, 2**29], [1] * 12]
TENSORS = [{}, {"format": "any"}, tensor(), tensor(2, 6), tensor(0, 6, format="aB4b"), tensor(2, 6, dtype="u8")]
PLAUSIBLE = {
    **dict.fromkeys(["axis", "alpha", "beta", "p", "mask", "epsilon", "momentum", "ignore_index"], NUMBERS),
    **dict.fromkeys(["dims", "strides", "permutation"], SIZES),
    **dict.fromkeys(["dst", "diff_dst", "diff_src", "diff_weights", "src_1", "src_2", "bias", "labels"], TENSORS),
    **dict.fromkeys(["dropout", "fuse_norm_add_relu", "use_global_stats"], (True, False)),
    **dict.fromkeys(["scales", "zero_points"], ({"src": {}}, {"dst": {"mask": 3}})),
    "dtype": ["s8", "s64", "bool", "f8_e4m3", "bf16"],
    "format": ["", "any", "ba", "Ab3a", "bA1a", "AB999999999a999999999b"],
    "prop": ["backward", "backward_data", "forward_training"],
    "algorithm": ["select", "pow", "clip", "norm_lp_max", "log"],
    "post_ops": [[SUM], [RELU], [BINARY_POST_OP], [{"kind": "prelu", "mask": 3}]],
    "self": [None, [[]], [None], "NaN", "\ud800", {"\ud800": 1}, "x" * 9999],
}
ANYTHING = [value for values in PLAUSIBLE.values() for value in values]


def mutate(draw, node, fields):
    """Changes one value somewhere in `node`: mostly to one of the right type, so that the rules get to see it."""
    entries = node.values() if isinstance(node, dict) else node
    children = [child for child in entries if child and isinstance(child, dict | list)]
    if children and draw.chance(0.5):
        mutate(draw, draw.choice(children), ["dims", "dtype", "format", "strides"])
        return
    if isinstance(node, list):
        key, values = draw.randrange(len(node)), NUMBERS
    else:
        key = draw.choice(fields if draw.chance(0.8) else [*node, *PLAUSIBLE])
        values = PLAUSIBLE.get(key, NUMBERS)
    node[key] = copy.deepcopy(draw.choice(values if draw.chance(0.75) else ANYTHING))


@pytest.mark.parametrize("kind", VALID)
def test_a_mangled_descriptor_builds_or_is_refused(kind):
    engine, built = poisoned_engine("cpu"), 0
    for draw in (Draw(f"{kind} {index}") for index in range(800)):
        descriptor = copy.deepcopy(valid(kind))
        for _ in range(draw.choice([1, 1, 2, 3])):
            mutate(draw, descriptor, list(KINDS[kind].model_fields))
        try:
            operation = resolve_json(descriptor)
            engine.primitive(operation)
        except TensorwireError as error:
            assert error.code in ("invalid_arguments", "unimplemented", "limit_exceeded"), descriptor
            assert len(error.detail.encode()) < 2000, descriptor
        else:
            canonical = json.loads(json.dumps(operation.descriptor.to_json(), allow_nan=False))
            assert resolve_json(canonical).key == operation.key, descriptor
            built += 1
    assert built > 20
