"""Memory descriptors: whole ones, and the partial ones that clients write."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler

from .docstrings import field_docstrings
from .dtypes import DType
from .errors import InvalidArguments
from .layout import MAX_RANK, Dims, Layout, Tag, by_stride, parse_tag, row_major, strided_layout, tagged_layout
from .symbolic import Symbol

ANY = "any"
_FIELDS_SET: set[str] = set()  # pydantic copies this before it adds to it, and nothing here reads it
_EXACT = (int, Symbol)
_MAX_ELEMENTS = 2**59  # keeps every offset in bytes inside a signed 64-bit integer


class MemoryDesc:
    """A tensor's dims, dtype and layout: `MemoryDesc([2, 17, 5, 5], "bf16", "nChw16c")`.

    The layout is a format tag, an alias or `strides`, and dense row-major by default. Two descriptors are equal when
    they put the same elements at the same offsets, however their layouts are spelled.
    """

    __slots__ = ("_dims", "_dtype", "_hash", "_identity", "_layout", "_size_bytes", "_strides", "_tag")

    def __init__(
        self,
        dims: Iterable[int],
        dtype: DType | str = DType.F32,
        format: str | Tag | None = None,
        strides: Iterable[int] | None = None,
    ) -> None:
        self._dims: Dims = _sizes(dims)
        self._dtype = dtype if isinstance(dtype, DType) else DType(dtype)
        self._strides: Dims | None = None if strides is None else _sizes(strides)
        self._tag, self._layout = _laid_out(self._dims, format, self._strides)
        self._identity = self._dims, self._dtype, self._layout
        self._hash = hash(self._identity)
        self._size_bytes = self._layout.size * self._dtype.itemsize

    @property
    def dims(self) -> Dims:
        """The size of each axis, in logical order."""
        return self._dims

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def format(self) -> str | None:
        """The layout as a tag in the letters a, b, c...; None where it was given as strides."""
        return _text(self._tag) if self._strides is None else None

    @property
    def strides(self) -> Dims | None:
        """The strides in elements, where the layout was given that way."""
        return self._strides

    @property
    def size_bytes(self) -> int:
        """The size in memory, padding included."""
        return self._size_bytes

    def to_json(self) -> dict[str, Any]:
        layout = {"format": self.format} if self._strides is None else {"strides": list(self._strides)}
        return {"dims": list(self._dims), "dtype": self._dtype.value, **layout}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MemoryDesc):
            return NotImplemented
        return self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryDesc, (self._dims, self._dtype, self.format, self._strides)

    def __str__(self) -> str:
        layout = self.format if self._strides is None else f"strides {list(self._strides)}"
        return f"{list(self._dims)} {self._dtype} {layout}".rstrip()

    def __repr__(self) -> str:
        return f"MemoryDesc({', '.join(f'{key}={value!r}' for key, value in self.to_json().items())})"


_text = lru_cache(1024)(Tag.__str__)


def _sizes(numbers: Iterable[int]) -> Dims:
    return tuple([number if type(number) in _EXACT else operator.index(number) for number in numbers])


def identities(descs: Iterable[MemoryDesc]) -> list[object]:
    """Equal where the descriptors are, and quick to compare by the hundred."""
    return [desc._identity for desc in descs]


@lru_cache(4096)
def _laid_out(dims: Dims, format: str | Tag | None, strides: Dims | None) -> tuple[Tag, Layout]:
    if any(dim < 0 for dim in dims):
        raise InvalidArguments(f"dims cannot be negative, got {list(dims)}")
    if strides is not None:
        if format is not None:
            raise InvalidArguments("give format or strides, not both")
        tag, layout = by_stride(strides), strided_layout(dims, strides)
    elif format == ANY:
        raise InvalidArguments('format "any" is for primitive descriptors only: a tensor needs a real layout')
    else:
        tag = parse_tag(format, len(dims)) if isinstance(format, str) else format or row_major(len(dims))
        layout = tagged_layout(dims, tag)
    if max(layout.size, math.prod(filter(None, dims))) > _MAX_ELEMENTS:
        raise InvalidArguments(f"dims {list(dims)} span more than 2^59 elements")
    return tag, layout


def layout_of(desc: MemoryDesc) -> Layout:
    return desc._layout


def tag_of(desc: MemoryDesc) -> Tag:
    """The axis order and blocks, also of a descriptor that has strides."""
    return desc._tag


def like(desc: MemoryDesc, dims: Iterable[int] | None = None, dtype: DType | None = None) -> MemoryDesc:
    """A dense tensor with the axis order and blocks of `desc`."""
    return MemoryDesc(desc.dims if dims is None else dims, dtype or desc.dtype, desc._tag)


def retyped(desc: MemoryDesc, dtype: DType) -> MemoryDesc:
    return MemoryDesc(desc.dims, dtype, desc.format, desc.strides)


def unblocked(desc: MemoryDesc, dtype: DType | None = None) -> MemoryDesc:
    """The dense layout without blocks that is nearest to that of `desc`, however that is spelled."""
    strides = (digits[0].stride if digits else _MAX_ELEMENTS for digits in desc._layout.axes)
    return MemoryDesc(desc.dims, dtype or desc.dtype, by_stride(strides))


def is_padded(desc: MemoryDesc) -> bool:
    return desc._layout.size != math.prod(desc.dims)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, got {str(value).lower()}")
    return value


NotBoolean = BeforeValidator(_not_boolean)
Size = Annotated[int, Field(ge=0, le=_MAX_ELEMENTS), NotBoolean]
Sizes = Annotated[tuple[Size, ...], Field(max_length=MAX_RANK)]
DTypeName = Annotated[DType, BeforeValidator(lambda name: DType(name))]


class Model(BaseModel):
    """The base of everything that clients write as JSON."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def _unchecked(cls, fields: dict[str, Any]) -> Self:
        """Takes every field, as it is. Several times faster than `model_construct`."""
        model = cls.__new__(cls)
        model.__setstate__({"__dict__": fields, "__pydantic_fields_set__": _FIELDS_SET})
        return model

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler, /) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for name, text in field_docstrings(cls).items():
            properties.get(name, {}).setdefault("description", text)
        return schema


class MemorySpec(Model):
    """A memory descriptor that may leave out what follows from its place, as `{"dtype": "bf16"}` does for a `dst`."""

    dims: Sizes | None = None
    """The size of each axis, in logical order."""
    dtype: DTypeName | None = None
    format: Annotated[str, Field(max_length=160)] | None = None
    """A tag (`acdb`, `aBcd16b`) or an alias (`nhwc`, `nChw16c`); in a primitive descriptor also `any`."""
    strides: Sizes | None = None
    """In elements, in place of `format`."""


def complete(spec: MemorySpec, default: MemoryDesc | None = None) -> MemoryDesc:
    """What `spec` leaves out comes from `default`, or is f32 and dense row-major."""
    if default is None:
        if spec.dims is None:
            raise InvalidArguments("dims are required")
        return MemoryDesc(spec.dims, spec.dtype or DType.F32, spec.format, spec.strides)
    dims, dtype = default.dims if spec.dims is None else spec.dims, spec.dtype or default.dtype
    if spec.format is not None or spec.strides is not None or dims != default.dims:
        return MemoryDesc(dims, dtype, spec.format, spec.strides)
    return retyped(default, dtype)
