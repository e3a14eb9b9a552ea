"""A request: upload, execute, fetch and free, in that order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, PlainValidator, ValidationError, WrapValidator, model_validator

from ..core.errors import InvalidArguments, brief, from_validation
from ..core.memory import DTypeName, MemorySpec, Model, Sizes

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,254}")
_NAMES = re.compile(f"(?:{_NAME.pattern} )*+")
_FEW_ARGUMENTS = 16


def check_name(name: str) -> str:
    """The rule for the names of tensors and streams."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)) or name == "__metadata__":
        rule = (
            "is up to 255 letters, digits, '_', '.' and '-', starts with neither '.' nor '-', and is not __metadata__"
        )
        raise InvalidArguments(f"a name {rule}; got {brief(name)}")
    return name


def _id_or_descriptor(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError(f"needs a primitive's id or a descriptor, got {brief(value)}")
    return value


Name = Annotated[str, AfterValidator(check_name)]


def _names_at_once(args: Any, one_by_one: Callable[[Any], dict[str, str]]) -> dict[str, str]:
    """A program has hundreds."""
    with suppress(TypeError):
        if type(args) is dict and len(args) > _FEW_ARGUMENTS:
            text = " ".join([*args.values(), ""])
            if text.count(" ") == len(args) and "__metadata__" not in text and _NAMES.fullmatch(text):
                return args
    return one_by_one(args)


Arguments = Annotated[dict[str, Name], WrapValidator(_names_at_once)]


class Input(MemorySpec):
    """A tensor to upload."""

    name: Name
    data: Any = None
    """Nested or flat, in logical order. Left out in the binary form, where the bytes follow the JSON."""


class Op(Model):
    """One execution of a primitive."""

    # Left as it came, so that a descriptor seen before is not validated again.
    primitive: Annotated[str | dict[str, Any], PlainValidator(_id_or_descriptor, json_schema_input_type=str)]
    """An id, or a descriptor that may leave out the memory descriptors of its bound inputs."""
    args: Arguments
    """The tensor for each argument. An output that is left out is not kept."""
    call: Name | None = None
    """A bound call, whose arguments are added to `args`."""
    bind: Arguments | None = None
    """The arguments to store under the name `call`, for this op and later ones."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.bind is not None and self.call is None:
            raise ValueError("bind needs call, the name under which to store its arguments")
        return self


class Fetch(Model):
    """A tensor to download, converted on its way out where this says so."""

    name: Name
    dtype: DTypeName | None = None
    format: str | None = None
    strides: Sizes | None = None


def _as_fetch(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


class Request(Model):
    """Uploads, executes, downloads and frees, in that order. Each step is optional."""

    inputs: tuple[Input, ...] = ()
    ops: tuple[Op, ...] = ()
    fetch: tuple[Annotated[Fetch, BeforeValidator(_as_fetch, json_schema_input_type=str | Fetch)], ...] = ()
    free: tuple[Name, ...] = ()
    wait: bool | Literal["fetch"] = True
    """False answers 202 once the request is queued. "fetch" may answer once the tensors in `fetch` are computed."""
    profile: bool = False
    """Adds each op's implementation and device time to the answer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.wait and (self.fetch or self.profile):
            raise ValueError('"wait": false answers before there is a result, so it takes no fetch and no profile')
        for name, count in Counter(entry.name for entry in self.inputs).items():
            if count > 1:
                raise ValueError(f"inputs: {brief(name)} is given {count} times")
        return self


def parse_request(fields: object) -> Request:
    try:
        return Request.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None
