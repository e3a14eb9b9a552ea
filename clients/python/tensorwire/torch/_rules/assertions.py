"""A model's assertions about the values of its tensors. The device checks them at each call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tensorwire_engine.programs import functions as F

from .table import rules

aten = torch.ops.aten

torch.fx.node.has_side_effect(aten._assert_async.default)  # or an export removes it as dead code

rules(
    {
        "_assert_async": lambda condition: F.require(condition, "torch._assert_async failed"),
        "_assert_async.msg _assert_scalar": lambda condition, message: F.require(condition, message[:500]),
        "_is_all_true": F.all,
        "_is_any_true": F.any,
    }
)

ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    aten._local_scalar_dense.default: lambda x: F.reshape(x if x.dtype.is_floating else F.convert(x, "s64"), ()),
    operator.add: F.add, operator.sub: F.subtract, operator.mul: F.multiply, operator.truediv: F.divide,
    operator.floordiv: F.floor_divide, operator.mod: F.remainder, operator.neg: F.negative,
    operator.eq: F.equal, operator.ne: F.not_equal, operator.lt: F.less, operator.le: F.less_equal,
    operator.gt: F.greater, operator.ge: F.greater_equal,
    operator.and_: F.logical_and, operator.or_: F.logical_or, torch.sym_not: F.logical_not, torch.sym_ite: F.where,
}  # fmt: skip
"""For a condition such as `torch._check(x.max().item() < n)`, whose numbers stay on the device as tensors of rank 0."""


def is_assertion(node: Node) -> bool:
    """Assertions about sizes alone do not count, since the export's guards cover them."""
    if node.target is aten._assert_scalar.default:
        return _comes_from_item(node)
    return node.target in (aten._assert_async.default, aten._assert_async.msg)


def _comes_from_item(node: Node) -> bool:
    numbers = (own for own in node.all_input_nodes if not isinstance(own.meta.get("val"), torch.Tensor))
    return node.target is aten._local_scalar_dense.default or any(map(_comes_from_item, numbers))
