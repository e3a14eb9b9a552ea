"""Turns an operation into oneDNN's primitive descriptor and argument numbers, for the kinds that are timed."""

from __future__ import annotations

import ctypes
import re
from typing import Any

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.contract.operation import Operation

from .library import Handle, call, engine, memory_desc

_ALGORITHMS = {"relu": 0x20, "gelu_erf": 0x31, "add": 0x1FFF0, "mul": 0x1FFF1, "accurate": 0x30000}
_ALGORITHMS |= {"max": 0x1FF, "avg_include_padding": 0x2FF}
_DIRECT_CONVOLUTION = 1
_PROPS = {"forward_training": 64, "forward_inference": 96, "backward": 128}
_FLAGS = ("use_global_stats", "use_scale", "use_shift", "fuse_norm_relu")  # by bit
_ARGUMENTS = {"src": 1, "src_1": 2, "dst": 17, "weights": 33, "bias": 41, "workspace": 64, "diff_scale": 255}
_ARGUMENTS |= {"mean": 49, "variance": 50, "scale": 51, "shift": 52, "diff_shift": 256}
_DIFF, _POST_OP = 128, 32768

# The memory descriptors that each constructor takes.
_TENSORS = {
    "batch_normalization_forward": "src dst",
    "batch_normalization_backward": "diff_src diff_dst src",
    "binary": "src src_1 dst",
    "convolution_forward": "src weights bias dst",
    "convolution_backward_data": "diff_src weights diff_dst",
    "convolution_backward_weights": "src diff_weights diff_bias diff_dst",
    "eltwise_forward": "src dst",
    "eltwise_backward": "diff_src diff_dst src",
    "layer_normalization_forward": "src dst variance",
    "layer_normalization_backward": "diff_src diff_dst src variance",
    "matmul": "src weights bias dst",
    "pooling_forward": "src dst",
    "pooling_backward": "diff_src diff_dst",
    "prelu_forward": "src weights dst",
    "prelu_backward": "src weights diff_src diff_weights diff_dst",
    "shuffle_forward": "src dst",
    "shuffle_backward": "diff_src diff_dst",
    "softmax_forward": "src dst",
    "softmax_backward": "diff_src diff_dst dst",
}


def argument_number(name: str) -> int:
    if match := re.fullmatch(r"post_op_(\d+)_(\w+)", name):
        return _POST_OP * (int(match[1]) + 1) + _ARGUMENTS[match[2]]
    return _ARGUMENTS.get(name) or _DIFF + _ARGUMENTS[name.removeprefix("diff_")]


def primitive_desc(operation: Operation, forward: Handle | None) -> Handle:
    """The library chooses the layouts of a convolution's tensors, and of a matrix product's weights."""
    op = operation.descriptor
    descs = {name: argument.desc for name, argument in operation.arguments.items() if name != "workspace"}
    if op.kind == "reorder":
        return reorder_desc(memory_desc(descs["src"]), memory_desc(descs["dst"]))
    free = descs if op.kind == "convolution" else ["weights"] if op.kind == "matmul" else []
    mds = {name: memory_desc(desc, any_layout=name in free) for name, desc in descs.items()}

    stage = "forward" if forward is None else op.prop if op.kind == "convolution" else "backward"
    name = op.kind if op.kind in _TENSORS else f"{op.kind}_{stage}"
    head: list[Any] = [engine()]
    if name.endswith(("forward", "normalization_backward")):
        head.append(_PROPS[op.prop])
    if op.kind == "convolution" or hasattr(op, "algorithm"):
        head.append(_DIRECT_CONVOLUTION if op.kind == "convolution" else _ALGORITHMS[op.algorithm])
    arguments = [*head, *map(mds.get, _TENSORS[name].split()), *_parameters(op), *([forward] if forward else [])]
    return Handle("primitive_desc", f"{name}_primitive_desc_create", *arguments, _attributes(op, descs))


def reorder_desc(source: Handle, target: Handle) -> Handle:
    return Handle("primitive_desc", "reorder_primitive_desc_create", source, engine(), target, engine(), None)


def _parameters(op: Any) -> list[Any]:
    """What follows the memory descriptors in a constructor."""
    match op.kind:
        case "convolution" | "pooling":
            is_pooling = op.kind == "pooling"
            windows = op._windows(len(op.src.dims) if is_pooling else op.weights.dims[2:])
            fields = ["stride", *["taps"] * is_pooling, "dilation", "before", "after"]
            return [[getattr(window, field) - (field == "dilation") for window in windows] for field in fields]
        case "batch_normalization" | "layer_normalization":
            return [float(op.epsilon), sum(1 << bit for bit, flag in enumerate(_FLAGS) if getattr(op, flag, False))]
        case "shuffle":
            return [op.axis, ctypes.c_int64(op.group_size)]
        case "softmax":
            return [op.axis % len(op.src.dims)]
    return [0.0, 0.0] if op.kind == "eltwise" else []


def _attributes(op: Any, descs: dict[str, MemoryDesc]) -> Handle:
    attributes, chain = Handle("primitive_attr", "primitive_attr_create"), Handle("post_ops", "post_ops_create")
    for index, post_op in enumerate(op.post_ops):
        rest = [0.0, 0.0] if post_op.kind == "eltwise" else [memory_desc(descs[f"post_op_{index}_src_1"])]
        call(f"post_ops_append_{post_op.kind}", chain, _ALGORITHMS[post_op.algorithm], *rest)
    call("primitive_attr_set_post_ops", attributes, chain)
    return attributes
