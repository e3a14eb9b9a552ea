"""Expands an op's post-ops, scales and dropout into separate ops, so that each can be differentiated.

The values between those ops keep the precision that they had inside the fused op.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.dtypes import DType
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc, unblocked
from ...primitives import Binary, Descriptor, Eltwise, PReLU, Reshape
from ...primitives.contract.attributes import BinaryPostOp, EltwisePostOp, PReLUPostOp, SumPostOp, masked_dims
from ...primitives.contract.operation import resolve
from .nodes import Node, Value, Writer, has_f64

_DROPOUT_INPUTS = ("dropout_probability", "dropout_seed", "dropout_offset")

_Step = tuple[Descriptor, dict[str, Value]]
"""An op, and its operands other than the result of the previous step."""


def has_expandable_attributes(node: Node) -> bool:
    op = node.op
    return bool(op.post_ops or op.scales or op.zero_points or (op.dropout and op.kind != "eltwise"))


def expand(node: Node, writer: Writer) -> None:
    op, dst = node.op, node.writes["dst"]
    if op.zero_points or any(isinstance(step, SumPostOp) and step.dtype for step in op.post_ops):
        raise InvalidArguments(f"{op.kind} has no gradient with zero points, or with a sum that reinterprets dst")
    writer.attribute_to(node)
    reads = dict(node.reads)
    fields: dict[str, object] = {"post_ops": (), "scales": {}, "dropout": False, "dst": _wide(dst.desc, node)}
    for name in sorted(op.scales.keys() - {"dst"}):
        scaled = Value(_wide(reads[name].desc, node))
        reads[name] = writer.apply(Binary(algorithm="mul"), scaled, src=reads[name], src_1=_scale(node, name, writer))
        fields[name] = scaled.desc
    others = {name: value for name, value in node.writes.items() if name not in ("dst", "dropout_mask")}
    value = writer.add(resolve(op.model_copy(update=fields)), reads, others)["dst"]

    if op.dropout:
        draw = {"src": value} | {name: reads[name] for name in _DROPOUT_INPUTS}
        dropout = resolve(Eltwise(algorithm="linear", dropout=True, src=value.desc))
        value = writer.add(dropout, draw, {"dropout_mask": node.writes["dropout_mask"]})["dst"]
    steps = list(_steps(node, writer))
    for index, (descriptor, operands) in enumerate(steps):
        is_last = index == len(steps) - 1 and not node.rounds
        value = writer.apply(descriptor, dst if is_last else None, src=value, **operands)
    if value is not dst:
        writer.copy(value, dst, node.rounds)


def _steps(node: Node, writer: Writer) -> Iterator[_Step]:
    for index, post_op in enumerate(node.op.post_ops):
        match post_op:
            case SumPostOp(scale=scale, zero_point=zero_point):
                old = node.reads["dst"]
                for alpha, beta in ((1, -zero_point), (scale, 0)):
                    if (alpha, beta) != (1, 0):
                        old = writer.apply(_linear(alpha, beta), Value(_wide(old.desc, node)), src=old)
                yield Binary(algorithm="add"), {"src_1": old}
            case EltwisePostOp():
                yield Eltwise(algorithm=post_op.algorithm, alpha=post_op.alpha, beta=post_op.beta), {}
                if post_op.scale != 1:
                    yield _linear(post_op.scale, 0), {}
            case BinaryPostOp():
                yield Binary(algorithm=post_op.algorithm), node.operands_of(index)
            case PReLUPostOp():
                yield PReLU(), node.operands_of(index)
    if "dst" in node.op.scales:
        yield Binary(algorithm="div"), {"src_1": _scale(node, "dst", writer)}


def _scale(node: Node, tensor: str, writer: Writer) -> Value:
    op: Any = node.op
    dims = masked_dims(getattr(op, tensor).dims, op.scales[tensor].mask)
    return writer.apply(Reshape(dst=MemoryDesc(dims)), src=node.reads[f"scales_{tensor}"])


def _linear(alpha: float, beta: float) -> Eltwise:
    return Eltwise(algorithm="linear", alpha=alpha, beta=beta)


def _wide(desc: MemoryDesc, node: Node) -> MemoryDesc:
    """In the dtype in which the node computes."""
    return unblocked(desc, DType.F64 if has_f64(node.operation) else DType.F32)
