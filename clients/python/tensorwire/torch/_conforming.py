"""Holds a rule's operands and results to the dtypes that PyTorch takes and gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.programs import functions

from ._dtypes import stored_as
from ._values import Value

_STORED_WIDER = (torch.int16, torch.uint16, torch.uint32)
_PRODUCTS = {
    "addmm",
    "baddbmm",
    "bmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "convolution",
    "dot",
    "linear",
    "matmul",
    "mm",
    "mv",
}
_SMOOTH = {"_log_softmax", "_softmax", "elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "silu", "softplus"}


def refuse_whole_numbers(operator: Any, operands: Sequence[torch.dtype], result: torch.dtype, place: str = "") -> None:
    """Eager PyTorch raises on these operators with integer inputs, but its shape functions accept them."""
    name = getattr(operator, "_opname", "").removesuffix("_")
    if name in ("sub", "rsub") and torch.bool in operands:
        raise InvalidArguments(f"aten.{name}{place} needs numbers, got torch.bool: invert a mask with ~")
    if name in _PRODUCTS and result is torch.bool:
        raise InvalidArguments(f"aten.{name}{place} needs numbers, got torch.bool")
    if name in ("index_reduce", "scatter_reduce") and result in _STORED_WIDER:
        raise Unimplemented(f"aten.{name}{place} of {result}: a mean's sum would not wrap around as in PyTorch")
    needs_floats = name in _SMOOTH or (name in _PRODUCTS and any(own.is_floating_point for own in operands))
    if needs_floats and not result.is_floating_point:
        raise InvalidArguments(f"aten.{name}{place} needs floating inputs, got {result}")


def promoted_for(operator: Any, args: Sequence[Any], result: torch.dtype | None) -> Sequence[Any]:
    """Where float64 is the default dtype, integers give it, and must not pass through f32 on the way."""
    if result is not torch.float64 or torch.Tag.pointwise not in operator.tags:
        return args
    return [functions.convert(own, DType.F64) if isinstance(own, Value) else own for own in args]


def conformed(result: Any, expected: Any) -> Any:
    """Converts a rule's results to the `dtype` of what is expected for each."""
    if isinstance(result, tuple | list):
        return [conformed(*pair) for pair in zip(result, expected, strict=True)]
    if result is None:
        return None
    dtype = stored_as(expected.dtype)
    if result.dtype.is_floating and not dtype.is_floating:
        raise Unimplemented(f"of {expected.dtype}: it is computed only in floating point")
    result = functions.wrapped(result, dtype)
    if expected.dtype is torch.uint64:
        functions.require(functions.greater_equal(result, 0), "a uint64 of 2^63 or more does not fit s64")
    elif expected.dtype in _STORED_WIDER:
        bounds = torch.iinfo(expected.dtype)
        above_lowest = functions.remainder(functions.subtract(result, bounds.min), bounds.max - bounds.min + 1)
        result = functions.add(above_lowest, bounds.min)
    return result
