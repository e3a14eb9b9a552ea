"""Mixed precision: decides which f32 tensors a program's `compute_dtype` narrows.

Products run in the narrow dtype, and their results stay narrow until an op needs the digits or the range. A `reorder`
gives the dtype that it names. Products that compute positions stay f32, because bf16 cannot count past 256.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...core.dtypes import DType
from ...primitives.contract.algorithms import USE_DST
from ..definition import ProgramOp
from .nodes import has_f64
from .views import is_view

_FACTORS = {
    "attention": ("query", "key", "value"),
    **dict.fromkeys(("convolution", "deconvolution", "inner_product", "matmul"), ("src", "weights")),
}
_KEEP_NARROW = frozenset(
    {"batch_normalization", "group_normalization", "layer_normalization", "lrn", "pooling", "prelu", "resampling"}
    | {"binary", "eltwise", "sum"}
    | {"broadcast", "concat", "gather", "pad", "reorder", "reshape", "shuffle", "slice", "transpose"}
)
"""The kinds whose result is narrow if their operands are."""
_WIDE_FUNCTIONS = frozenset({"exp", "log", "pow", "square", "sqrt", "asin", "acos", "lgamma", "digamma"})
_PERIODIC_FUNCTIONS = frozenset({"sin", "cos"})
_OPERAND = re.compile(r"(post_op_\d+_)?src(_\d+)?")


class MixedPrecision:
    """The policy for one program. Call `narrowed` for each of its ops, in order."""

    def __init__(self, ops: Sequence[ProgramOp], dtype: DType) -> None:
        self.dtype = dtype
        # Each set holds names of the program's values.
        self._angles = _angles(ops)
        self._rounded: set[str] = set()
        """Computed from the result of a narrow product."""
        self._features: set[str] = set()
        """Computed from the result of any product or table look-up."""
        self._positions: set[str] = set()
        """Floats computed from s32 or s64 values or from an iota, and from no feature."""
        self._casts: set[str] = set()
        """Results of an explicit cast to f32, and views of them."""

    def narrowed(self, op: ProgramOp, arriving: Mapping[str, DType]) -> list[str]:
        """The op's f32 arguments that take the narrow dtype, given the dtypes in which its inputs arrive."""
        descriptor, arguments = op.primitive.descriptor, op.primitive.arguments
        is_product = descriptor.kind in _FACTORS
        is_narrow = is_product and not self._needs_f32(op)
        keeps_narrow = is_narrow or (descriptor.kind in _KEEP_NARROW and not _is_cast(op))
        factors = [name for name in _FACTORS.get(descriptor.kind, ()) if arguments[name].desc.dtype is DType.F32]
        narrowed = []
        if keeps_narrow and descriptor.prop.startswith("forward"):
            dtypes = {**arriving, **dict.fromkeys(factors, self.dtype)}
            narrowed = factors + ["dst"] * self._has_narrow_result(op, dtypes, factors)
        self._classify_results(op, is_narrow)
        return narrowed

    def _needs_f32(self, product: ProgramOp) -> bool:
        descriptor = product.primitive.descriptor
        factors = _FACTORS[descriptor.kind]
        names = {product.args.get(factor, "") for factor in factors}
        # An outer product sums nothing, so it is no faster in a narrow dtype.
        is_outer_product = descriptor.kind in ("matmul", "inner_product") and _sums_one_term(descriptor)
        is_angle = product.args.get("dst") in self._angles or _is_periodic(descriptor)
        return (
            is_outer_product
            or (is_angle and names.isdisjoint(self._rounded))
            or any(self._is_position(product, factor) for factor in factors)
            or names <= self._casts
            or has_f64(product.primitive)
        )

    def _has_narrow_result(self, op: ProgramOp, dtypes: Mapping[str, DType], factors: Sequence[str]) -> bool:
        arguments, algorithms = op.primitive.arguments, _algorithms(op.primitive.descriptor)
        dst, role = arguments["dst"]
        if dst.dtype is not DType.F32 or role != "output" or algorithms & _WIDE_FUNCTIONS:
            return False

        def widens(name: str) -> bool:
            """A mask of −3.4e38 would round to −∞, and a row of those gives NaN. A scale factor needs no such care."""
            is_number = math.prod(arguments[name].desc.dims) == 1 and "select" not in algorithms
            return dtypes[name] is DType.F32 and (not is_number or self._is_position(op, name))

        operands = [name for name in dtypes if _OPERAND.fullmatch(name) or name in factors]
        return any(dtypes[name] != arguments[name].desc.dtype for name in operands) and not any(map(widens, operands))

    def _is_position(self, op: ProgramOp, argument: str) -> bool:
        name, is_counter = op.args.get(argument), op.primitive.arguments[argument].desc.dtype in (DType.S32, DType.S64)
        return name in self._positions or (is_counter and name not in self._features)

    def _classify_results(self, op: ProgramOp, is_narrow_product: bool) -> None:
        descriptor = op.primitive.descriptor
        reads, writes = _names(op, op.primitive.inputs), _names(op, op.primitive.written)
        reads_positions = any(self._is_position(op, name) for name in op.primitive.inputs if _OPERAND.fullmatch(name))
        is_look_up = descriptor.kind in ("embedding", "gather") and not reads_positions
        if is_narrow_product or not reads.isdisjoint(self._rounded):
            self._rounded |= writes
        if descriptor.kind in (*_FACTORS, "program") or is_look_up or not reads.isdisjoint(self._features):
            self._features |= writes
        elif (reads_positions or descriptor.kind == "iota") and not _is_periodic(descriptor):
            results = [name for name, desc in op.primitive.written.items() if desc.dtype is DType.F32]
            self._positions |= _names(op, results)
        if _is_cast(op) or (is_view(descriptor) and reads <= self._casts):
            self._casts |= writes


def _angles(ops: Sequence[ProgramOp]) -> set[str]:
    """The values that reach a sine or a cosine without passing through a product."""
    angles: set[str] = set()
    for op in reversed(ops):
        descriptor = op.primitive.descriptor
        leads_to_one = _is_periodic(descriptor) or not angles.isdisjoint(_names(op, op.primitive.written))
        if leads_to_one and descriptor.kind not in (*_FACTORS, "program"):
            angles |= _names(op, op.primitive.inputs)
    return angles


def _sums_one_term(product: Any) -> bool:
    dims = product.src.dims
    return math.prod(dims[-1:] if product.kind == "matmul" else dims[1:]) == 1


def _is_cast(op: ProgramOp) -> bool:
    """A detached reorder is how a program stops a gradient, so it keeps the dtype that arrives."""
    return op.primitive.descriptor.kind == "reorder" and not op.detach


def _is_periodic(descriptor: Any) -> bool:
    return not _PERIODIC_FUNCTIONS.isdisjoint(_algorithms(descriptor))


def _algorithms(descriptor: Any) -> set[str]:
    return {getattr(step, "algorithm", "").removesuffix(USE_DST) for step in (descriptor, *descriptor.post_ops)}


def _names(op: ProgramOp, arguments: Iterable[str]) -> set[str]:
    return {op.args[argument] for argument in arguments if argument in op.args}
