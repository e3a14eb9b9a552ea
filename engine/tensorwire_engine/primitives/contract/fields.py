"""The types of a descriptor's fields."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import cache
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, GetCoreSchemaHandler, GetPydanticSchema, WrapValidator
from pydantic_core import CoreSchema, core_schema

from ...core.memory import MemoryDesc, MemorySpec, Model, NotBoolean
from ...core.symbolic import Symbol


class _F32(float):
    """A parameter that has been rounded to f32, so that fewer digits spell it."""


def f32(value: float) -> float:
    """Rounds to the nearest f32, with one spelling of zero."""
    return _F32(ctypes.c_float(value).value + 0.0)


def is_default(value: object, default: object) -> bool:
    """A parameter that has been rounded to f32 is compared with the default rounded likewise."""
    return value == (f32(default) if isinstance(value, _F32) and isinstance(default, float) else default)


def _bound(value: float) -> float:
    if math.isnan(value):
        raise ValueError("needs a number, got NaN")
    return value + 0.0


def _real(value: float) -> float:
    if not math.isfinite(f32(value)):
        raise ValueError(f"needs a number that is finite in f32, got {value}")
    return value + 0.0


def _below_one(value: float) -> float:
    if f32(value) == 1:
        raise ValueError(f"input should be less than 1 in f32, got {value}")
    return value + 0.0


def _or_symbol(value: object, validate: Callable[[object], int]) -> object:
    """A pass that runs on symbolic sizes may put one in a descriptor."""
    return value if type(value) is Symbol else validate(value)


def _memory_schema(_: object, handler: GetCoreSchemaHandler) -> CoreSchema:
    return core_schema.no_info_wrap_validator_function(
        lambda value, validate: value if isinstance(value, MemoryDesc) else validate(value),
        handler(MemorySpec | None),
        serialization=core_schema.plain_serializer_function_ser_schema(to_json),
    )


# A real parameter keeps its digits here. `resolve` rounds it to f32, unless the op has an f64 tensor.
# Limits come before validators: only there do they reach the JSON schema.
Real = Annotated[float, NotBoolean, AfterValidator(_real)]
NonNegative = Annotated[float, Field(ge=0), NotBoolean, AfterValidator(_real)]
Share = Annotated[float, Field(ge=0, le=1), NotBoolean, AfterValidator(_real)]
Decay = Annotated[float, Field(ge=0, lt=1), NotBoolean, AfterValidator(_below_one)]
Power = Annotated[float, Field(ge=1), NotBoolean, AfterValidator(_real)]
PowerOrInfinity = Annotated[float, Field(ge=1), NotBoolean, AfterValidator(_bound)]
Bound = Annotated[float, NotBoolean, AfterValidator(_bound)]
Whole = Annotated[int, Field(ge=-(2**63), lt=2**63), NotBoolean, WrapValidator(_or_symbol)]
Positive = Annotated[int, Field(ge=1, lt=2**63), NotBoolean]
Memory = Annotated[MemoryDesc | MemorySpec | Mapping[str, Any] | None, GetPydanticSchema(_memory_schema)]


def to_json(value: object) -> Any:
    """A descriptor or one of its fields as JSON values, without the fields that are at their default."""
    match value:
        case MemoryDesc():
            return value.to_json()
        case Model():
            return {name: to_json(field) for name, field in changed_fields(value).items()}
        case dict():
            return {name: to_json(entry) for name, entry in value.items()}
        case tuple():
            return [to_json(entry) for entry in value]
        case StrEnum():
            return value.value
        case float() if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
        case _F32():
            shortest = float(str(np.float32(value)))
            return shortest if f32(shortest) == value else float(value)
    return value


def changed_fields(model: Model) -> dict[str, Any]:
    defaults = _defaults(type(model))
    return {
        name: value
        for name, value in vars(model).items()
        if name == "kind" or (value is not defaults[name] and not is_default(value, defaults[name]))
    }


@cache
def _defaults(model: type[Model]) -> dict[str, Any]:
    return {name: field.get_default(call_default_factory=True) for name, field in model.model_fields.items()}
