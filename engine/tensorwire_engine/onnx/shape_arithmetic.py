"""The operators with which exporters compute shapes and masks, in NumPy.

Most nodes of an export are these, on a few known numbers. Lowering one as an op and folding that op gives the same
result, but takes twenty times as long. A function raises for whatever it does not handle, and the operator then runs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..core.dtypes import FLOAT8S, Array, DType
from .operators import deciding_names
from .operators.shapes import slices_of
from .structure import ELEMENT_TYPES, Graph, Node
from .values import Value

LARGEST = 2**24
"""Elements in a result. A request's dims may choose their number."""
_FOR_DIMS = ("Shape", "Size")


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*xs: Array) -> Any:
        _require(np.broadcast(*xs).size <= LARGEST)
        return function(*xs)

    return checked


def _of_many(function: Callable[..., Any]) -> Callable[..., Any]:
    return _elementwise(lambda *xs: reduce(function, xs))


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    _require(a.min(initial=0) >= 0 and b.min(initial=1) > 0)
    return a // b


def _cast(x: Array, *, to: int, saturate: int = 1) -> Array:
    dtype = ELEMENT_TYPES[to]
    _require(
        x.size <= LARGEST
        and (dtype in (DType.F32, DType.F16, DType.BOOL) or (x.dtype.kind in "biu" and dtype not in FLOAT8S))
    )
    return x.astype(dtype.numpy)


def _gather(x: Array, indices: Array, *, axis: int) -> Any:
    _require(indices.size * x.size <= LARGEST * x.shape[axis])
    return x.take(indices, axis)


def _range(start: Array, limit: Array, delta: Array) -> Array:
    steps = range(start.item(), limit.item(), delta.item())
    _require(len(steps) <= LARGEST)
    return np.arange(steps.start, steps.start + len(steps) * steps.step, steps.step, dtype=start.dtype)


def _reshape(x: Array, dims: Array, *, allowzero: int = 0) -> Array:
    _require(dims.min(initial=0) >= -1 and x.size <= LARGEST)
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(dims.tolist())])


def _constant_of_shape(dims: Array, *, value: Value | None = None) -> Array:
    element = np.float32(0) if value is None or value.known is None else value.known.reshape(())
    return np.broadcast_to(element, dims.tolist())


def _listed(axes: Any) -> tuple[int, ...]:
    return tuple(np.ravel(axes).tolist())


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    bounds = (None if own is None else _listed(own) for own in (axes, steps))
    return x[tuple(slices_of(x.shape, _listed(starts), _listed(ends), *bounds))]


def _trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    _require(x.ndim > 1 and x.size <= LARGEST)
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def _is_small_s64(x: Array) -> bool:
    """Then a sum cannot overflow, and its order does not matter."""
    return x.dtype == np.int64 and x.size <= LARGEST and x.min(initial=0) > -(2**31) and x.max(initial=0) < 2**31


def _reduce_sum(x: Array, axes: Any = (), *, keepdims: int, noop_with_empty_axes: int = 0) -> Any:
    _require(_is_small_s64(x) and not noop_with_empty_axes)
    return x.sum(_listed(axes) or None, keepdims=bool(keepdims))


def _cumsum(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    _require(_is_small_s64(x) and not exclusive and not reverse)
    return x.cumsum(axis.item())


def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    _require(not batch_dims and indices.size * math.prod(x.shape[indices.shape[-1] :]) <= LARGEST)
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _concat(*xs: Array, axis: int) -> Array:
    _require(sum(x.size for x in xs) <= LARGEST)
    return np.concatenate(xs, axis)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _elementwise(np.add), "Sub": _elementwise(np.subtract), "Mul": _elementwise(np.multiply),
    "Div": _elementwise(_divide), "Min": _of_many(np.minimum), "Max": _of_many(np.maximum),
    "Equal": _elementwise(np.equal), "Less": _elementwise(np.less), "Greater": _elementwise(np.greater),
    "LessOrEqual": _elementwise(np.less_equal), "GreaterOrEqual": _elementwise(np.greater_equal),
    "And": _elementwise(np.logical_and), "Or": _elementwise(np.logical_or), "Not": _elementwise(np.logical_not),
    "Neg": _elementwise(np.negative), "Where": _elementwise(np.where), "Identity": lambda x: x,
    "Abs": _elementwise(np.abs), "Log": _elementwise(np.log), "Cast": _cast, "CumSum": _cumsum,
    "GatherND": _gather_nd, "ReduceSum": _reduce_sum,
    "Concat": _concat, "ConstantOfShape": _constant_of_shape, "Gather": _gather, "Range": _range, "Reshape": _reshape,
    "Slice": _slice, "Trilu": _trilu,
    "Expand": lambda x, dims: np.broadcast_to(x, np.broadcast_shapes(x.shape, dims.tolist())),
    "Flatten": lambda x, *, axis: _reshape(x, np.array([math.prod(x.shape[:axis]), -1])),
    "Squeeze": lambda x, axes=(): x.squeeze(_listed(axes) or None),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _listed(axes)),
}  # fmt: skip


def is_shape_arithmetic(node: Node) -> bool:
    return node.op_type in _FUNCTIONS


def computed(node: Node, arrays: Sequence[Array | None]) -> Array | None:
    """The node's result, which may be a view of an input, or None if this is left to the operator."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_FUNCTIONS[node.op_type](*arrays, **node.attributes))
    except (ValueError, LookupError, TypeError, ArithmeticError, AttributeError):
        return None


def deciding_inputs(graph: Graph, small: Collection[str], whole: Collection[str]) -> list[str]:
    """The `small` inputs that decide dims or branches, directly or, if they are `whole` numbers, by shape arithmetic.

    The importer computes with their elements. Any other input is data, even if dims depend on it.
    """
    sources = {name: {name} for name in whole if name in small}
    data = {name for name in graph.inputs if name not in sources}
    deciding: set[str] = set()
    for node in graph.all_nodes():
        deciding.update(source for name in deciding_names(node) for source in sources.get(name, [name]))
        if is_shape_arithmetic(node) and data.isdisjoint(node.inputs):
            sources[node.outputs[0]] = {source for name in node.inputs for source in sources.get(name, ())}
        elif node.op_type not in _FOR_DIMS:
            data.update(node.outputs)
    return [name for name in graph.inputs if name in small and name in deciding]
