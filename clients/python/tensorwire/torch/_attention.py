"""Finds attention that a model spells out as matmul, mask, softmax, dropout and matmul, and makes it one op.

It is rewritten only where the fused kernel can run it: in bf16 or f16, with a mask that needs no gradient.
"""

from __future__ import annotations

import math
import operator
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Node, map_arg

from ._sizes import are_equal

aten = torch.ops.aten
_WIDTHS = range(8, 129, 8)


def fuse_attention(result: Node, differentiates: bool) -> None:
    """Rewrites the matmul `result` in place, if it is the last step of attention."""
    node, value = _past_casts(result.args[0]), result.args[1]
    dropout, scale, biases, hidden = 0.0, 1.0, [], None
    if _is_step(node, operator.getitem) and _is_step(node.args[0], aten.native_dropout.default) and not node.args[1]:
        source, probability, trains = node.args[0].args
        node, dropout = _past_casts(source), probability * (trains is not False)
    if not _is_step(node, aten._softmax.default) or node.args[1] not in (-1, 3):
        return
    dims, node = _dims(node), _past_casts(node.args[0])
    if _is_step(node, aten.where.self) and _is_minus_infinity(node.args[1]):
        hidden, node = node.args[0], _past_casts(node.args[2])
    while not hidden and _is_step(node, aten.add.Tensor) and not node.kwargs and _is_floating(node.args[1]):
        biases.append(node.args[1])
        node = _past_casts(node.args[0])
    while _is_step(node, aten.mul.Tensor, aten.div.Tensor) and type(factor := node.args[1]) in (int, float) and factor:
        scale, node = scale * factor if node.target is aten.mul.Tensor else scale / factor, _past_casts(node.args[0])
    if not (
        _is_step(node, aten.matmul.default)
        and are_equal(_dims(node), dims)
        and _fits(node.args[0], node.args[1], value)
        and not (differentiates and any(map(_reads_a_parameter, biases)))
    ):
        return
    query, turned = node.args
    key = _inserted(result, aten.permute.default, turned, [0, 1, 3, 2])
    mask = _inserted(result, aten.logical_not.default, hidden) if hidden else _summed(result, biases)
    result.target = aten.scaled_dot_product_attention.default
    result.args, result.kwargs = (query, key, value, mask, dropout), {"scale": scale}


def _is_step(node: Any, *targets: object) -> bool:
    """Whether it is one of these operators, and only the next step reads its result."""
    if not (isinstance(node, Node) and node.target in targets):
        return False
    return sum(user.target is not aten._assert_tensor_metadata.default for user in node.users) == 1


def _past_casts(node: Any) -> Any:
    while _is_step(node, aten._to_copy.default) and all(
        own.meta["val"].is_floating_point() for own in (node, node.args[0])
    ):
        node = node.args[0]
    return node


def _is_minus_infinity(node: Any) -> bool:
    return isinstance(node, Node) and node.target is aten.scalar_tensor.default and node.args == (-math.inf,)


def _is_floating(node: Any) -> bool:
    return isinstance(node, Node) and getattr(node.meta["val"], "dtype", torch.int64).is_floating_point


def _reads_a_parameter(bias: Node) -> bool:
    seen, pending = {bias}, [bias]
    while pending:
        node = pending.pop()
        if node.op == "placeholder" and node.name.startswith("p_"):  # as `torch.export` names parameters
            return True
        if node.target is not aten.sym_size.int:
            pending += (own for own in node.all_input_nodes if own not in seen)
            seen.update(node.all_input_nodes)
    return False


def _fits(query: Any, turned_key: Any, value: Any) -> bool:
    operands = query, turned_key, value
    if {own.meta["val"].dtype for own in operands} not in ({torch.bfloat16}, {torch.float16}):
        return False
    if not all(len(_dims(own)) == 4 and are_equal(_dims(own)[:2], _dims(query)[:2]) for own in operands):
        return False
    return all(isinstance(width, int) and width in _WIDTHS for width in (_dims(query)[3], _dims(value)[3]))


def _summed(before: Node, biases: list[Any]) -> Any:
    """In f32 at least, where a position's bias cannot push a mask's lowest number to −∞."""
    if len(biases) < 2:
        return biases[0] if biases else None
    dtype = torch.promote_types(biases[0].meta["val"].dtype, torch.float32)
    first = _inserted(before, aten._to_copy.default, biases[0], dtype=dtype)
    return reduce(partial(_inserted, before, aten.add.Tensor), biases[1:], first)


def _inserted(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = args[0].meta | {"val": target(*map_arg(args, lambda own: own.meta["val"]), **kwargs)}
    return node


def _dims(node: Any) -> tuple[Any, ...]:
    return tuple(node.meta["val"].shape)
