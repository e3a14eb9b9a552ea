"""Computes small ops on known values at import. That is how shape arithmetic becomes the dims of a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import numpy as np

from ..core.dtypes import Array, convert
from ..core.layout import Dims
from ..primitives.contract.algorithms import eltwise_parameters
from ..primitives.contract.operation import Operation

MOST_FOLDED = 4096
"""Elements in a result. A larger one is left to the device, which also computes it only once."""


def _power(base: Array, exponent: Array) -> Any:
    """NumPy refuses negative powers of integers. They are 0, unless the base is ±1."""
    if np.result_type(base, exponent).kind == "f":
        return base**exponent
    return np.where(exponent < 0, (abs(base) == 1) * base ** (exponent % 2), base ** np.maximum(exponent, 0))


_BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "floor_div": np.floor_divide,
    "remainder": np.remainder, "pow": _power,
    "max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal,
    "ge": np.greater_equal, "gt": np.greater, "le": np.less_equal, "lt": np.less, "and": np.logical_and,
    "or": np.logical_or, "xor": np.logical_xor, "select": lambda a, b, condition: np.where(condition, a, b),
}  # fmt: skip
_ELTWISE: dict[str, Callable[..., Any]] = {
    "neg": np.negative, "abs": np.abs, "not": np.logical_not, "floor": np.floor, "round": np.rint, "sqrt": np.sqrt,
    "square": np.square, "exp": np.exp, "log": np.log,
}  # fmt: skip
_REDUCTIONS: dict[str, Callable[..., Any]] = {"sum": np.sum, "mul": np.prod, "max": np.max, "min": np.min}


def folded(operation: Operation, dims: Dims, arrays: Mapping[str, Array]) -> Array | None:
    """The op's `dst`, or None if it is not one to fold."""
    if math.prod(dims) > MOST_FOLDED:
        return None
    with np.errstate(all="ignore"):
        result = _computed(operation.descriptor, dims, [arrays[name] for name in operation.arguments if name in arrays])
    if result is None:
        return None
    result, dtype = np.broadcast_to(result, dims), operation.arguments["dst"].desc.dtype
    return result.astype(dtype.numpy) if getattr(operation.descriptor, "wrap", False) else convert(result, dtype)


def _computed(op: Any, dims: Dims, operands: list[Array]) -> Any:
    match op.kind, operands:
        case "fill", []:
            return float(op.value) if isinstance(op.value, str) else op.value
        case "iota", []:
            counts = op.start + op.step * np.arange(dims[op.axis])
            return counts.reshape([size if axis == op.axis % len(dims) else 1 for axis, size in enumerate(dims)])
        case "reorder" | "broadcast", [x]:
            return x
        case "reshape", [x]:
            return x.reshape(dims)
        case "transpose", [x]:
            return x.transpose(op.permutation)
        case "slice", [x]:
            return x[tuple(slice(*bounds) for bounds in zip_longest(op.starts, op.stops, op.steps))]
        case "concat", _:
            return np.concatenate(operands, op.axis)
        case "gather", [x, indices] if op.algorithm == "slices":
            return np.take(x, indices, op.axis)
        case "binary", _ if op.algorithm in _BINARY:
            return _BINARY[op.algorithm](*map(_widened, operands))
        case "eltwise", [x] if op.algorithm in _ELTWISE:
            return _ELTWISE[op.algorithm](_widened(x))
        case "eltwise", [x] if op.algorithm == "pow":
            factor, exponent = eltwise_parameters(op.algorithm, op.alpha, op.beta)
            return factor * np.float_power(_widened(x), exponent)
        case "eltwise", [x] if op.algorithm == "clip_v2":
            return np.clip(_widened(x), *eltwise_parameters(op.algorithm, op.alpha, op.beta))
        case "reduction", [x] if op.algorithm in _REDUCTIONS and x.size <= MOST_FOLDED:
            axes = tuple(axis for axis, size in enumerate(dims) if size == 1)
            return _REDUCTIONS[op.algorithm](_widened(x), axes, keepdims=True)
    return None


def _widened(x: Array) -> Array:
    return x.astype(np.int64 if x.dtype.kind in "biu" else np.float64)
