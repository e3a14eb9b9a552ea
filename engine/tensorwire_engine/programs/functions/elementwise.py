"""Functions of each element, with NumPy's broadcasting and PyTorch's dtypes. Any operand but one may be a number."""

from __future__ import annotations

import math
from typing import Protocol

from ...core.dtypes import FLOAT8S, INTEGERS, DType, accumulator
from ...core.errors import InvalidArguments
from ...primitives import Binary, Eltwise, PReLU, Reorder
from ...primitives.contract.algorithms import BinaryAlgorithm, BitwiseAlgorithm, EltwiseAlgorithm
from .operand import Scalar, X, apply, floating, full_like, operand_among, rank_of, require, result_type
from .shapes import broadcast_dims, convert, reshape, widened, with_rank, wrapped

_COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
_LOGICAL = ("and", "or", "xor")
_OVERFLOWING = ("add", "sub", "mul", "floor_div", "pow", "bit_and", "bit_or", "bit_xor")
_DIVISION_BY_ZERO = "integer division by zero"


class _OfOne(Protocol):
    def __call__(self, x: X) -> X: ...


class _OfTwo(Protocol):
    def __call__(self, a: X | Scalar, b: X | Scalar) -> X: ...


def binary(algorithm: BinaryAlgorithm | BitwiseAlgorithm, a: X | Scalar, b: X | Scalar) -> X:
    """Any algorithm of the kind `binary` but `select`. Integers wrap around, and dividing one by 0 is an error."""
    common = floating(result_type(a, b)) if algorithm in ("div", "atan2") else result_type(a, b)
    # As in PyTorch, a number keeps its digits in arithmetic, and is rounded like the tensor in a comparison.
    number = DType.S64 if not common.is_floating else common if algorithm in _COMPARISONS else accumulator(common)
    src, src_1 = _aligned(number, a, b)
    if algorithm in ("floor_div", "remainder") and not common.is_floating and 0 not in src.desc.dims:
        if not isinstance(b, Scalar):
            require(b, _DIVISION_BY_ZERO)
        elif not b:
            raise InvalidArguments(_DIVISION_BY_ZERO)
    dtype = DType.BOOL if algorithm in _COMPARISONS + _LOGICAL else common
    wrap = algorithm in _OVERFLOWING and dtype in INTEGERS
    return apply(Binary(algorithm=algorithm, wrap=wrap, dst={"dtype": dtype}), src=src, src_1=src_1)


def where(condition: X, a: X | Scalar, b: X | Scalar) -> X:
    """`a` where the condition is not 0, and else `b`."""
    dtype = result_type(a, b)
    src, src_1, src_2 = _aligned(dtype, a, b, convert(condition, DType.BOOL))
    return apply(Binary(algorithm="select", dst={"dtype": dtype}), src=src, src_1=src_1, src_2=src_2)


def eltwise(algorithm: EltwiseAlgorithm, x: X, alpha: float | None = None, beta: float | None = None) -> X:
    """Any algorithm of the kind `eltwise`. Whole numbers become f32."""
    return apply(Eltwise(algorithm=algorithm, alpha=alpha, beta=beta), src=as_floating(x))


def as_floating(x: X) -> X:
    return convert(x, floating(x.desc.dtype))


def cast(x: X, dtype: DType | str) -> X:
    """Floats become integers by dropping their fraction, as in NumPy. What is out of range saturates."""
    target = DType(dtype)
    if x.desc.dtype is target is DType.F32:  # stays in the program, since under `compute_dtype` x may be narrower
        return apply(Reorder(), src=x)
    return convert(x if target.is_floating or target is DType.BOOL else trunc(x), target)


def cast_wrapping(x: X, dtype: DType) -> X:
    """The cast of PyTorch and ONNX Runtime: integers keep their low bits, and floats first drop their fraction.

    C leaves the result open for NaN and for a float beyond s32 (for s64: beyond s64). This gives what x86 gives, the
    lowest value of that type.
    """
    if not x.desc.dtype.is_floating or dtype.is_floating or dtype is DType.BOOL:
        return wrapped(x, dtype)
    whole = DType.S64 if dtype is DType.S64 else DType.S32
    x, limit = widened(x), 2.0 ** (8 * whole.itemsize - 1)
    return wrapped(cast(where(less(x, limit), x, -limit), whole), dtype)


def _aligned(number: DType, *values: X | Scalar) -> list[X]:
    """The operands with equal ranks, and with numbers as tensors of the dtype `number`."""
    operand = operand_among(*values)
    rank = len(broadcast_dims(*(value.desc.dims for value in values if not isinstance(value, Scalar))))
    operands = [full_like(operand, v, [1] * rank, number) if isinstance(v, Scalar) else v for v in values]
    # Ops take no f8. An f64 operand of rank 0 does not promote the others, and must not make the op compute in f64.
    as_f32 = FLOAT8S if number is DType.F64 else (*FLOAT8S, DType.F64)
    return [with_rank(convert(x, DType.F32) if x.desc.dtype in as_f32 else x, rank) for x in operands]


def _of_two(name: str, algorithm: BinaryAlgorithm | BitwiseAlgorithm) -> _OfTwo:
    def function(a: X | Scalar, b: X | Scalar) -> X:
        return binary(algorithm, a, b)

    function.__name__ = function.__qualname__ = name
    return function


def _of_one(name: str, algorithm: EltwiseAlgorithm) -> _OfOne:
    def function(x: X) -> X:
        return eltwise(algorithm, x)

    function.__name__ = function.__qualname__ = name
    return function


add = _of_two("add", "add")
subtract = _of_two("subtract", "sub")
multiply = _of_two("multiply", "mul")
divide = _of_two("divide", "div")
floor_divide = _of_two("floor_divide", "floor_div")
remainder = _of_two("remainder", "remainder")
maximum = _of_two("maximum", "max")
minimum = _of_two("minimum", "min")
equal = _of_two("equal", "eq")
not_equal = _of_two("not_equal", "ne")
less = _of_two("less", "lt")
less_equal = _of_two("less_equal", "le")
greater = _of_two("greater", "gt")
greater_equal = _of_two("greater_equal", "ge")
logical_and = _of_two("logical_and", "and")
logical_or = _of_two("logical_or", "or")
logical_xor = _of_two("logical_xor", "xor")
bitwise_and = _of_two("bitwise_and", "bit_and")
bitwise_or = _of_two("bitwise_or", "bit_or")
bitwise_xor = _of_two("bitwise_xor", "bit_xor")
atan2 = _of_two("atan2", "atan2")

exp = _of_one("exp", "exp")
expm1 = _of_one("expm1", "expm1")
log = _of_one("log", "log")
log1p = _of_one("log1p", "log1p")
sqrt = _of_one("sqrt", "sqrt")
sin = _of_one("sin", "sin")
cos = _of_one("cos", "cos")
asin = _of_one("asin", "asin")
acos = _of_one("acos", "acos")
atan = _of_one("atan", "atan")
asinh = _of_one("asinh", "asinh")
acosh = _of_one("acosh", "acosh")
atanh = _of_one("atanh", "atanh")
erf = _of_one("erf", "erf")
erfc = _of_one("erfc", "erfc")
lgamma = _of_one("lgamma", "lgamma")
digamma = _of_one("digamma", "digamma")
tanh = _of_one("tanh", "tanh")
sigmoid = _of_one("sigmoid", "logistic")
silu = _of_one("silu", "swish")
mish = _of_one("mish", "mish")
softplus = _of_one("softplus", "soft_relu")
hardsigmoid = _of_one("hardsigmoid", "hardsigmoid")
hardswish = _of_one("hardswish", "hardswish")


def negative(x: X) -> X:
    return subtract(0, x) if x.desc.dtype in INTEGERS else apply(Eltwise(algorithm="neg"), src=x)


def abs(x: X) -> X:
    if x.desc.dtype in (DType.S8, DType.S32):  # the lowest value wraps around to itself
        return maximum(x, negative(x))
    return apply(Eltwise(algorithm="abs"), src=x)


def logical_not(x: X) -> X:
    return apply(Eltwise(algorithm="not", dst={"dtype": DType.BOOL}), src=x)


def square(x: X) -> X:
    return eltwise("square", x) if x.desc.dtype.is_floating else multiply(x, x)


def floor(x: X) -> X:
    return eltwise("floor", x) if x.desc.dtype.is_floating else x


def ceil(x: X) -> X:
    return negative(floor(negative(x))) if x.desc.dtype.is_floating else x


def trunc(x: X) -> X:
    return where(less(x, 0), ceil(x), floor(x)) if x.desc.dtype.is_floating else x


def round(x: X) -> X:
    """To the nearest whole number, ties to even."""
    return x._run(Eltwise(algorithm="round"), {"src": x}, detach=True)["dst"] if x.desc.dtype.is_floating else x


def sign(x: X) -> X:
    return apply(Binary(algorithm="sub", dst={"dtype": x.desc.dtype}), src=greater(x, 0), src_1=less(x, 0))


def relu(x: X) -> X:
    return eltwise("relu", x) if x.desc.dtype.is_floating else maximum(x, 0)


def leaky_relu(x: X, slope: float = 0.01) -> X:
    return eltwise("relu", x, slope)


def elu(x: X, alpha: float = 1.0) -> X:
    return eltwise("elu", x, alpha)


def gelu(x: X, approximate: str = "none") -> X:
    """`approximate` is `none` or `tanh`."""
    if approximate not in ("none", "tanh"):
        raise InvalidArguments(f"approximate: needs none or tanh, got {approximate!r}")
    return eltwise("gelu_tanh" if approximate == "tanh" else "gelu_erf", x)


def prelu(x: X, weight: X) -> X:
    """A `weight` of rank 1 has a slope for each channel, as in PyTorch. Any other broadcasts to `x`."""
    if rank_of(weight) == 1:
        weight = reshape(weight, weight.desc.dims + (1,) * (rank_of(x) - 2))
    return apply(PReLU(), src=x, weights=with_rank(weight, rank_of(x)))


def clip(x: X, low: X | Scalar | None = None, high: X | Scalar | None = None) -> X:
    """Limits `x` from below, and then from above. At a bound that is a number, the gradient is 0."""
    least, most = -math.inf if low is None else low, math.inf if high is None else high
    if x.desc.dtype.is_floating and isinstance(least, Scalar) and isinstance(most, Scalar):
        return eltwise("clip_v2", x, float(min(least, most)), float(most))
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def power(base: X | Scalar, exponent: X | Scalar) -> X:
    """Powers of whole numbers are exact, and wrap around like other integer arithmetic."""
    dtype = result_type(base, exponent)
    if isinstance(exponent, Scalar) and dtype.is_floating and math.isfinite(exponent):
        x = convert(operand_among(base), dtype)
        return square(x) if exponent == 2 else eltwise("pow", x, beta=float(exponent))
    if isinstance(exponent, Scalar) and not dtype.is_floating and exponent < 0:
        raise InvalidArguments(f"whole numbers have no negative powers, got {exponent}: cast them to a float first")
    return binary("pow", base, exponent)
