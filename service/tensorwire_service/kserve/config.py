"""A served model's settings, from its TOML file. docs/serving.md describes each."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError

from tensorwire_engine.core.errors import InvalidArguments, from_validation
from tensorwire_engine.core.memory import Model

from ..settings import Count, Seconds, SecondsOrZero


class Batching(Model):
    max_batch_size: Count
    max_delay_seconds: Annotated[SecondsOrZero, Field(le=60)] = 0.002
    preferred_batch_sizes: list[Count] = Field(default_factory=list)
    max_queue_size: Count | None = None
    timeout_seconds: Seconds | None = None


class Padding(Model):
    axis: str
    """The model's name for the size that differs between requests, such as `sequence_length`."""
    lengths: Annotated[list[Count], Field(min_length=1), AfterValidator(sorted)] | None = None
    values: dict[str, int | float] = Field(default_factory=dict)


class MaskedPadding(Padding):
    """Padding that the server chose. It is applied only to texts that fit its `lengths` and mask nothing themselves."""


class Config(Model):
    engine: str = "auto"
    compute_dtype: Literal["bf16", "f16"] | None = None
    outputs: list[str] | None = None
    concurrency: Count = 2
    warm_up: bool = False
    batching: Batching | None = None
    padding: Padding | None = None


def read_config(path: Path, from_triton: Mapping[str, Any]) -> Config:
    """The settings in `path`, if it exists, override those from `config.pbtxt`."""
    try:
        text = path.read_text("utf-8-sig") if path.exists() or path.is_symlink() else ""
        return Config.model_validate({**from_triton, **tomllib.loads(text)})
    except ValidationError as error:
        source = path if text else path.with_suffix(".pbtxt")
        raise InvalidArguments(f"{source}: {from_validation(error).detail}") from None
    except ValueError as error:
        raise InvalidArguments(f"{path}: {error}") from None
