"""Finds the norms, activations, softmaxes and attentions that exporters take apart, by looking back from each result.

A pattern is a tuple of an operator and the patterns of its inputs; a list of alternatives; a number, for a constant
that close to it; or a name, for any value, and the same wherever the name recurs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import FLOATS, DType
from ..programs import functions as F
from .operators.elementwise import largest
from .operators.layers import features, is_per_feature
from .values import Origin, Value

Found = dict[str, Value]

_COMMUTING = ("Add", "Mul")
_CLOSE = {DType.F16: 2**-10, DType.BF16: 2**-7, DType.F64: 1e-14}
_ABSORBING = -1e30  # in f32, to add a score to this gives what putting it in the score's place does


def _times(pattern: Any, factor: float) -> list[Any]:
    return [("Mul", pattern, factor), ("Div", pattern, 1 / factor)]


def _halved_product(gate: Any) -> list[Any]:
    return [*_times(("Mul", "x", gate), 0.5), ("Mul", _times("x", 0.5), gate), ("Mul", "x", _times(gate, 0.5))]


_CUBE = [("Pow", "x", 3.0), ("Mul", "x", [("Mul", "x", "x"), ("Pow", "x", 2.0)])]
_CUBIC = _times(("Add", "x", _times(_CUBE, 0.044715)), math.sqrt(2 / math.pi))
_ACTIVATIONS: dict[Any, Any] = {
    "gelu_erf": _halved_product(("Add", ("Erf", _times("x", math.sqrt(0.5))), 1.0)),
    "gelu_tanh": _halved_product(("Add", ("Tanh", _CUBIC), 1.0)),
    "swish": ("Mul", "x", ("Sigmoid", "x")),
}
_DEVIATION = ("Sqrt", ("Add", "variance", "epsilon"))
_NORMALIZED = [("Div", "x", _DEVIATION), ("Mul", "x", [("Reciprocal", _DEVIATION), ("Div", 1.0, _DEVIATION)])]
_WEIGHED = ("MatMul", [("Where", [("IsNaN", "weights"), "is_blind"], 0.0, "weights"), "weights"], "value")
_SOFTMAXES: dict[Any, Any] = {
    F.softmax: ("Div", "weights", "total"),
    F.log_softmax: ("Sub", "shifted", ("Log", "total")),
}


def fused(value: Value) -> Value:
    """Returns the value as computed by one fused primitive if a pattern matches, and else as it is."""
    if value.dtype in FLOATS and value.origin and value.origin.op_type in ("Add", "Sub", "Mul", "Div", "MatMul"):
        for candidates in (_activations, _norms, _affine_norms, _softmaxes, _attentions):
            for candidate in candidates(value):
                if (candidate.dims, candidate.dtype) == (value.dims, value.dtype):
                    candidate.origin = candidate.origin or value.origin
                    return candidate
    return value


def _matches(pattern: Any, value: Value, found: Found) -> Iterator[Found]:
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from _matches(alternative, value, found)
    elif isinstance(pattern, str):
        if found.get(pattern, value).uncast is value.uncast:
            yield found | {pattern: value}
    elif isinstance(pattern, float):
        if value.number is not None and math.isclose(value.number, pattern, rel_tol=_CLOSE.get(value.dtype, 1e-6)):
            yield found
    elif value.origin and value.origin.op_type == pattern[0]:
        inputs = value.origin.inputs
        for order in (inputs, inputs[::-1]) if pattern[0] in _COMMUTING else (inputs,):
            yield from _all_match(pattern[1:], order, found)


def _all_match(patterns: Sequence[Any], values: Sequence[Value], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
    else:
        for more in _matches(patterns[0], values[0], found):
            yield from _all_match(patterns[1:], values[1:], more)


def _activations(value: Value) -> Iterator[Value]:
    for algorithm, pattern in _ACTIVATIONS.items():
        for found in _matches(pattern, value, {}):
            yield F.eltwise(algorithm, found["x"])


def _norms(value: Value) -> Iterator[Value]:
    for found in _matches(_NORMALIZED, value, {}):
        x, variance, epsilon = found["x"], found["variance"], found["epsilon"].number
        is_mean_square = any(_matches(("ReduceMean", [("Pow", "x", 2.0), ("Mul", "x", "x")]), variance, found))
        if is_mean_square and (epsilon or 0) > 0 and (axis := _first_reduced_axis(variance, x)) is not None:
            for centred in _matches(("Sub", "x", "mean"), x, {}):
                mean = centred["mean"]
                if mean.dims == variance.dims and any(_matches(("ReduceMean", "x"), mean, centred)):
                    yield _norm(centred["x"], axis=axis, eps=epsilon, is_centred=True)
            yield _norm(x, axis=axis, eps=epsilon, is_centred=False)


def _first_reduced_axis(mean: Value, x: Value) -> int | None:
    """The axis from which on `mean` reduces all axes of `x`, keeping them with size 1. None if there is none."""
    axes = reversed(range(len(x.dims)))
    return next((axis for axis in axes if mean.dims == x.dims[:axis] + (1,) * (len(x.dims) - axis)), None)


def _norm(x: Value, *affine: Value, axis: int, eps: float, is_centred: bool) -> Value:
    y = (F.layer_norm if is_centred else F.rms_norm)(x, *(features(own, x, axis) for own in affine), axis=axis, eps=eps)
    stage = ("Norm", "ScaledNorm", "ShiftedNorm")[len(affine)]
    y.origin = Origin(stage, [x, *affine], {"axis": axis, "eps": eps, "is_centred": is_centred})
    return y


def _affine_norms(value: Value) -> Iterator[Value]:
    for op_type, stage in (("Mul", "Norm"), ("Add", "ScaledNorm")):
        for found in _matches((op_type, "norm", "weight"), value, {}):
            norm, weight = found["norm"], found["weight"]
            if norm.origin and norm.origin.op_type == stage and norm.dims == value.dims:
                _, inputs, fields = norm.origin
                if is_per_feature(weight, norm, fields["axis"]) and (stage == "Norm" or fields["is_centred"]):
                    yield _norm(*inputs, weight, **fields)


def _softmaxes(value: Value) -> Iterator[Value]:
    steps = [("ReduceSum", "weights"), ("Exp", "shifted"), ("Sub", "x", "top"), ("ReduceMax", "x")]
    for function, pattern in _SOFTMAXES.items():
        for found in _matches(pattern, value, {}):
            for name, step in zip(("total", "weights", "shifted", "top"), steps, strict=True):
                found = found and next(_matches(step, found[name], found), {})
            if found and found["top"].dims == found["total"].dims and len(found["top"].dims) == len(value.dims):
                axes = [axis for axis, size in enumerate(found["top"].dims) if size != value.dims[axis]]
                if len(axes) == 1:
                    yield function(found["x"], axes[0])


class _Scores(NamedTuple):
    """scale · query × keys + mask."""

    query: Value
    keys: Value
    scale: float
    mask: Value | None = None

    def masked(self, mask: Value) -> _Scores:
        return self._replace(mask=F.add(F.widened(self.mask), mask) if self.mask else mask)


def _attentions(result: Value) -> Iterator[Value]:
    for found in _matches(_WEIGHED, result, {}):
        weights, value = found["weights"], found["value"]
        origin, rank, is_blind = weights.origin, len(weights.dims), found.get("is_blind")
        if is_blind and is_blind.dims[-1:] != (1,):  # only whole rows can be zeroed afterwards
            continue
        if origin and origin.op_type == "Softmax" and rank > 2 and origin.attributes["axis"] in (-1, rank - 1):
            for query, keys, scale, mask in _scores(origin.inputs[0], steps=5):
                if query.dims[:-2] == keys.dims[:-2] == value.dims[:-2] == weights.dims[:-2] and 0 not in weights.dims:
                    is_nan_zeroed = (
                        not is_blind and result.origin and result.origin.inputs[0].uncast is not weights.uncast
                    )
                    mask = mask if is_nan_zeroed or not mask else _with_nan_rows(mask)
                    y = F.attention(query, F.swapaxes(keys, -1, -2), value, mask, scale=scale)
                    yield F.where(is_blind, 0.0, y) if is_blind else y


def _with_nan_rows(mask: Value) -> Value:
    """A softmax over nothing but −∞ is NaN, but the attention primitive gives zeros for such a row."""
    if _leaves_a_key(mask):
        return mask
    if not mask.with_nan_rows:
        rows = F.with_rank(mask, 1)
        mask.with_nan_rows = F.where(F.equal(F.max(rows, -1, keepdims=True), -math.inf), math.nan, rows)
    return mask.with_nan_rows


def _leaves_a_key(mask: Value) -> bool:
    """Whether each row is sure to hold a number above −∞. False may also mean that this is unknown."""
    if mask.known is not None:
        return bool((np.atleast_1d(mask.known) != -math.inf).any(-1).all())
    return _lower_bound(mask, steps=4) >= -largest(mask.dtype)


def _lower_bound(value: Value, steps: int) -> float:
    if value.known is not None:
        return float(value.known.min(initial=0))
    algorithm = value.call and getattr(value.call.operation.descriptor, "algorithm", None)
    if not value.call or not steps or algorithm not in ("select", "add"):
        return -math.inf
    bounds = [_lower_bound(value.call.args[name], steps - 1) for name in ("src", "src_1")]
    return min(bounds) if algorithm == "select" else sum(bounds)


def _scores(value: Value, steps: int) -> Iterator[_Scores]:
    """Finds the query-key product behind `value`, through at most `steps` scalings and maskings."""
    for found in _matches(("MatMul", "query", "keys"), value, {}):
        (query, first), (keys, second) = _unscaled(found["query"]), _unscaled(found["keys"])
        yield _Scores(query, keys, first * second)
    if not steps or not value.origin:
        return

    def before(inner: Value) -> Iterator[_Scores]:
        return _scores(inner, steps - 1) if inner.dims == value.dims else iter(())

    inner, factor = _unscaled(value)
    if inner is not value:
        yield from (scores._replace(scale=scores.scale * factor) for scores in before(inner) if not scores.mask)
    for found in _matches(("Add", "inner", "mask"), value, {}):
        yield from (scores.masked(found["mask"]) for scores in before(found["inner"]))
    if value.origin.op_type == "Where":
        condition, first_choice, second_choice = value.origin.inputs
        for inner, fill in ((first_choice, second_choice), (second_choice, first_choice)):
            if fill.number is not None and fill.number <= _ABSORBING:
                for scores in before(inner):
                    choices = (scores.mask or 0.0, fill.number)[:: 1 if inner is first_choice else -1]
                    yield scores._replace(mask=F.where(condition, *choices))


def _unscaled(value: Value) -> tuple[Value, float]:
    for op_type, power in (("Mul", 1), ("Div", -1)):
        for found in _matches((op_type, "x", "factor"), value, {}):
            if 1e-9 < (found["factor"].number or 0) < 1e9 and found["x"].dims == value.dims:
                return found["x"], found["factor"].number ** power
    return value, 1.0
