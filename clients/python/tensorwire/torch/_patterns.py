"""Finds GELU, RMS norm and grouped-query attention where a model spells them out, and fuses each into one op."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from ._attention import fuse_attention
from ._autocast import is_autocast
from ._sizes import are_equal

aten = torch.ops.aten
_ADD, _MUL, _POW = aten.add.Tensor, aten.mul.Tensor, aten.pow.Tensor_Scalar

# A pattern is an operator with its arguments. A string matches any value, and the same one wherever it recurs.
_CUBIC = (_ADD, "x", (_MUL, (_POW, "x", 3), 0.044715))
_GELU = (_MUL, (_MUL, "x", 0.5), (_ADD, (aten.tanh.default, (_MUL, _CUBIC, math.sqrt(2 / math.pi))), 1))
_RMS_NORM = (_MUL, "x", (aten.rsqrt.default, (_ADD, (aten.mean.dim, (_POW, "x", 2), [-1], True), "eps")))
_REPEATED_HEADS = (aten.view.default, (aten.expand.default, (aten.unsqueeze.default, "x", 2), "wide"), "dims")
_BIAS_POSITIONS = {aten.linear.default: 2, aten.convolution.default: 2, aten.addmm.default: 0}


def rewrite(graph: Graph, *, differentiates: bool) -> None:
    """Rewrites the graph in place. Nodes that are left unused stay in it."""
    for node in graph.nodes:
        node.target = aten.view.default if node.target is aten._unsafe_view.default else node.target
        is_whole = node.target is aten.slice.Tensor and node.args[2:] == (0, 2**63 - 1)
        if is_whole or node.target in (aten.clone.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    for node in reversed(graph.nodes):
        if node.target is aten.matmul.default:
            fuse_attention(node, differentiates)
        if node.target is aten.scaled_dot_product_attention.default:
            _simplify_attention(node)
        elif node.target is _MUL:
            _fuse(node)
        elif node.target in _BIAS_POSITIONS:
            _keep_bias_wide(node, _BIAS_POSITIONS[node.target])


def _fuse(node: Node) -> None:
    if found := _match(_GELU, node):
        node.target, node.args, node.kwargs = aten.gelu.default, (found["x"],), {"approximate": "tanh"}
    elif (found := _match((_MUL, "weight", _RMS_NORM), node) or _match(_RMS_NORM, node)) and _shape(found["x"]):
        weight, width = found.get("weight"), _shape(found["x"])[-1:]
        is_plain = isinstance(found["eps"], float) and isinstance(width[0], int)
        if is_plain and (weight is None or are_equal(_shape(weight), width)):
            node.target, node.args = aten.rms_norm.default, (found["x"], list(width), weight, found["eps"])


def _keep_bias_wide(node: Node, position: int) -> None:
    """Drops autocast's cast of a bias. A product adds its bias in f32, so the cast would only cost a launch."""
    if position < len(node.args):
        node.update_arg(position, _before_autocast(node.args[position]))


def _before_autocast(value: Any) -> Any:
    return value.args[0] if is_autocast(value) else value


def _simplify_attention(node: Node) -> None:
    """Passes attention its grouped keys and values without the repeat, and its mask as a list of masks."""
    query, key, value, *rest = node.args
    shared_key, shared_value = _unrepeated(key), _unrepeated(value)
    if are_equal(_shape(shared_key)[:-2], _shape(shared_value)[:-2]):
        key, value = shared_key, shared_value
    node.args = query, key, value, _conjuncts(rest[0] if rest else None), *rest[1:]


def _unrepeated(heads: Any) -> Any:
    if is_autocast(heads) and (shared := _unrepeated(heads.args[0])) is not heads.args[0]:
        with heads.graph.inserting_before(heads):
            cast = heads.graph.call_function(heads.target, (shared,), heads.kwargs)
        cast.meta = heads.meta | {"val": shared.meta["val"].to(heads.kwargs["dtype"])}
        return cast
    if (found := _match(_REPEATED_HEADS, heads)) and len(few := _shape(found["x"])) == len(many := _shape(heads)) == 4:
        return found["x"] if are_equal([few[0], *few[2:]], [many[0], *many[2:]]) else heads
    return heads


def _conjuncts(mask: Any) -> list[Any]:
    """Splits a boolean mask into the masks whose `and` it is."""
    if mask is None:
        return []
    if mask.target is aten.expand.default:
        return _conjuncts(mask.args[0])
    if mask.target in (aten.bitwise_and.Tensor, aten.logical_and.default):
        parts = [factor for part in mask.args for factor in _conjuncts(part)]
        return parts if all(part.meta["val"].dtype is torch.bool for part in parts) else [mask]
    return [mask]


def _match(pattern: Any, value: Any, found: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """Matches a pattern, and returns its bindings. It skips autocast's casts to f32, since a fused op computes in
    f32.
    """
    found = found or {}
    if is_autocast(value) and value.kwargs["dtype"] is torch.float32:
        value = value.args[0]
    if isinstance(pattern, str):
        return found | {pattern: value} if found.get(pattern, value) is value else None
    if isinstance(pattern, float):
        return found if isinstance(value, float) and math.isclose(value, pattern, rel_tol=1e-7) else None
    if not isinstance(pattern, tuple):
        return found if value == pattern else None
    target, *parts = pattern
    if not isinstance(value, Node) or value.target is not target or value.kwargs or len(value.args) != len(parts):
        return None
    for args in (value.args, value.args[::-1]) if target in (_ADD, _MUL) else (value.args,):
        matched: dict[str, Any] | None = found
        for part, argument in zip(parts, args, strict=True):
            matched = None if matched is None else _match(part, argument, matched)
        if matched is not None:
            return matched
    return None


def _shape(value: Any) -> tuple[Any, ...]:
    return tuple(getattr(value.meta["val"], "shape", ())) if isinstance(value, Node) else ()
