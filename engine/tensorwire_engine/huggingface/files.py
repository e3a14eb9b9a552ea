"""Reads a folder's JSON files. A key that could change the results is either implemented or refused by name."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ..core.cached import cached_property
from ..core.errors import InvalidArguments, Unimplemented, brief, from_validation


def read_json(path: Path, *, optional: bool = False) -> Any:
    """An `optional` file that is missing reads as an empty object."""
    if optional and not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InvalidArguments(f"{path.name} is not valid JSON: {error}") from None


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if not isinstance(fields := read_json(path, optional=optional), dict):
        raise InvalidArguments(f"{path.name} needs a JSON object, got {brief(fields)}")
    return fields


class Config(BaseModel):
    """The keys that are implemented. Any other must be `harmless`, or be switched off: null, false or empty.

    So a key that is on by default must be a field, even if only its default is implemented.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False, ignored_types=(cached_property,))

    harmless: ClassVar[str] = ""
    """A regular expression for the keys that do not affect inference."""

    @classmethod
    def parse(cls, fields: dict[str, Any], where: str) -> Self:
        known = {own.validation_alias or key for key, own in cls.model_fields.items()}
        for key, value in fields.items():
            is_off = value is None or value is False or value in ([], {})
            if not (is_off or key in known or re.fullmatch(cls.harmless, key)):
                raise Unimplemented(f"{where}: the key {brief(key)} is not implemented; it is {brief(value)}")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidArguments(f"{where}: {from_validation(error).detail}") from None
