"""Operators whose inputs or meaning changed between opsets 6 and 11.

Where an attribute only became an input, the current function takes both, and there is nothing here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from ...programs import functions as F
from ..values import Value
from .registry import OPERATORS, operator
from .resize import resize


def _broadcasting_at_an_axis(current: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """Before opset 7, `axis` named the axis of `a` at which the dims of `b` begin."""

    def binary(a: Value, b: Value, *, broadcast: int, axis: int | None = None) -> Value:
        if broadcast and axis is not None:
            b = F.reshape(b, b.dims + (1,) * (len(a.dims) - F.axis_of(a, axis) - len(b.dims)))
        return current(a, b)

    return binary


for _name in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"):
    operator(_name, before=7)(_broadcasting_at_an_axis(OPERATORS[_name].function))


@operator("PRelu", before=7)
def _prelu(x: Value, slope: Value) -> Value:
    """A vector of slopes ran along the channels, and not along the last axis."""
    return F.prelu(x, slope)


@operator("Dropout", before=7)
def _dropout(x: Value, *, is_test: Literal[1], ratio: float) -> Value:
    return x


@operator("Clip", before=11)
def _clip(x: Value, *, min: float, max: float) -> Value:
    return F.clip(x, min, max)


@operator("Scatter", before=11)
def _scatter(x: Value, indices: Value, updates: Value, *, axis: int) -> Value:
    return F.put_along_axis(x, indices, updates, axis)


@operator("Resize", before=11)
@operator("Upsample", before=10)
def _resize(x: Value, scales: list[float], *, mode: Literal["nearest", "linear"]) -> Value:
    """As in ONNX Runtime, `nearest` rounds down on an axis that grows, and up on one that shrinks."""
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=None)
