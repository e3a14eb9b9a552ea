"""A field that stands for an element of a tensor of any dtype, and so is not rounded to f32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, ValidationError, WrapValidator

from ...core.dtypes import DType, convert
from ...core.errors import brief
from .fields import Whole

Spelled = int | float | Literal["NaN", "-0"]


def _spelled(value: Spelled) -> Spelled:
    """A whole number becomes an `int`, which JSON keeps exact, and NaN and −0 strings, which equal only themselves."""
    if not isinstance(value, float):
        return value
    if math.isnan(value):
        return "NaN"
    if value == 0 and math.copysign(1, value) < 0:
        return "-0"
    return int(value) if value.is_integer() and -(2**63) <= value < 2**63 else value


def _validated(value: object, validate: Callable[[object], Spelled]) -> Spelled:
    try:
        return _spelled(validate(int(value) if isinstance(value, np.integer) else value))  # else it becomes a float
    except ValidationError:  # which has a fault for each member of the union
        raise ValueError(f"needs a number, got {brief(value)}") from None


Number = Annotated[Whole | float, WrapValidator(_validated), AfterValidator(lambda own: 0 if own == "-0" else own)]
Scalar = Annotated[Whole | float | Literal["NaN", "-0"], WrapValidator(_validated)]


def as_stored(value: Spelled, dtype: DType) -> Spelled:
    """The element that a tensor of this dtype holds for `value`."""
    stored = convert(np.array(value if isinstance(value, int) else float(value)), dtype)
    return _spelled(float(stored)) if dtype.is_floating else int(stored)
