"""The algorithms that primitives and post-ops share, with the rules for their parameters."""

from __future__ import annotations

import math
from typing import Literal

from ...core.errors import InvalidArguments
from .fields import is_default

EltwiseAlgorithm = Literal[
    "relu", "elu", "tanh", "logistic", "square", "abs", "sqrt", "exp", "log", "linear", "pow", "soft_relu", "swish",
    "mish", "gelu_erf", "gelu_tanh", "hardsigmoid", "hardswish", "clip", "clip_v2", "round",
    "floor", "expm1", "log1p", "sin", "cos", "erf", "neg", "not",
    "asin", "acos", "atan", "asinh", "acosh", "atanh", "erfc", "lgamma", "digamma",
    "relu_use_dst_for_bwd", "elu_use_dst_for_bwd", "tanh_use_dst_for_bwd", "sqrt_use_dst_for_bwd",
    "logistic_use_dst_for_bwd", "exp_use_dst_for_bwd", "clip_v2_use_dst_for_bwd",
]  # fmt: skip
BinaryAlgorithm = Literal[
    "add", "sub", "mul", "div", "floor_div", "remainder", "pow", "atan2", "max", "min",
    "ge", "gt", "le", "lt", "eq", "ne", "and", "or", "xor", "select",
]  # fmt: skip
BitwiseAlgorithm = Literal["bit_and", "bit_or", "bit_xor"]

USE_DST = "_use_dst_for_bwd"

_DEFAULTS = {
    "elu": (1.0, 0.0),
    "linear": (1.0, 0.0),
    "pow": (1.0, 1.0),
    "soft_relu": (1.0, 0.0),
    "swish": (1.0, 0.0),
    "hardsigmoid": (1 / 6, 0.5),
    "hardswish": (1 / 6, 0.5),
}


def eltwise_parameters(algorithm: str, alpha: float | None, beta: float | None) -> tuple[float, float]:
    """α and β, with the algorithm's defaults for those left out."""
    function = algorithm.removesuffix(USE_DST)
    default_alpha, default_beta = _DEFAULTS.get(function, (0.0, 0.0))
    alpha, beta = default_alpha if alpha is None else alpha, default_beta if beta is None else beta
    if function.startswith("clip"):
        if alpha > beta:
            raise InvalidArguments(f"{algorithm} needs alpha <= beta, got {alpha:g} and {beta:g}")
    elif math.isinf(alpha) or math.isinf(beta):
        raise InvalidArguments(f"{algorithm} needs alpha and beta that are finite in f32, got {alpha:g} and {beta:g}")
    if function == "soft_relu" and alpha == 0:
        raise InvalidArguments("soft_relu needs an alpha other than 0")
    if function in ("relu", "elu") and function != algorithm and alpha < 0:
        raise InvalidArguments(f"{algorithm} needs alpha >= 0, so that dst shows the sign of src; got {alpha:g}")
    return alpha, beta


def canonical_parameters(algorithm: str, alpha: float | None, beta: float | None) -> dict[str, float | None]:
    """The fields `alpha` and `beta`, left out where they are at the algorithm's default."""
    given = eltwise_parameters(algorithm, alpha, beta)
    defaults = _DEFAULTS.get(algorithm.removesuffix(USE_DST), (0.0, 0.0))
    pairs = zip(("alpha", "beta"), given, defaults, strict=True)
    return {name: None if is_default(value, default) else value for name, value, default in pairs}
