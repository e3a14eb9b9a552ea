"""Mixed precision: products run narrow, and their results stay so until an op needs the digits or the range."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ...core.dtypes import DType
from ...primitives.contract.algorithms import USE_DST
from ...primitives.contract.operation import Operation

_WEIGHTED = ("src", "weights")
_FACTORS = {
    "attention": ("query", "key", "value"),
    **dict.fromkeys(("convolution", "deconvolution", "inner_product", "matmul"), _WEIGHTED),
}
_FOLLOWERS = frozenset(
    {"batch_normalization", "group_normalization", "layer_normalization", "lrn", "pooling", "prelu", "resampling"}
    | {"binary", "eltwise", "sum"}
    | {"broadcast", "concat", "gather", "pad", "reorder", "reshape", "shuffle", "slice", "transpose"}
)
_WIDE_FUNCTIONS = frozenset({"exp", "log", "pow", "square", "sqrt"})
_OPERAND = re.compile(r"(post_op_\d+_)?src(_\d+)?")


def narrowed(operation: Operation, read: Mapping[str, DType], narrow: DType) -> list[str]:
    """The f32 arguments of a forward op that become `narrow`, given the dtypes in which its inputs arrive."""
    op, arguments = operation.descriptor, operation.arguments
    factors = [name for name in _FACTORS.get(op.kind, ()) if arguments[name].desc.dtype is DType.F32]
    dtypes = {**read, **dict.fromkeys(factors, narrow)}
    if not factors and op.kind not in _FOLLOWERS:
        return []
    algorithms = {getattr(step, "algorithm", "").removesuffix(USE_DST) for step in (op, *op.post_ops)}
    operands = [name for name in dtypes if _OPERAND.fullmatch(name) or name in factors]
    # A mask of −3.4e38 would round to −∞, and a row of those to NaN: so an f32 operand keeps the result in f32.
    wide = [name for name in operands if dtypes[name] is DType.F32]
    if "select" not in algorithms:
        wide = [name for name in wide if math.prod(arguments[name].desc.dims) != 1]
    follows = any(dtypes[name] != arguments[name].desc.dtype for name in operands)
    is_f32 = arguments["dst"] == (arguments["dst"].desc, "output") and arguments["dst"].desc.dtype is DType.F32
    return [*factors, *["dst"] * (is_f32 and follows and not wide and not algorithms & _WIDE_FUNCTIONS)]
