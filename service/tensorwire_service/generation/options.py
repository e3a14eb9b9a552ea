"""A Hugging Face model's settings, from `generation.toml` in its folder. docs/generation.md describes each."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, from_validation
from tensorwire_engine.core.memory import Model
from tensorwire_engine.huggingface.families import saved_dtype
from tensorwire_engine.huggingface.family import Family
from tensorwire_engine.huggingface.network import Precision
from tensorwire_engine.runtime.engine import Engine

from ..settings import Bytes, Count

OPTIONS_FILE = "generation.toml"


class Options(Model):
    engine: str = "auto"
    dtype: Literal["f32", "bf16", "f16"] | None = None
    quantization: Literal["int8", "int4"] | None = None
    context_length: Count | None = None
    cache_size: Bytes | None = None
    max_batch_size: Annotated[Count, Field(le=1024)] = 64
    max_prefill_tokens: Annotated[Count, Field(ge=16)] | None = None
    base: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Options:
        path = folder / OPTIONS_FILE
        try:
            text = path.read_bytes().decode("utf-8-sig") if path.exists() or path.is_symlink() else ""
            return cls.model_validate(tomllib.loads(text))
        except ValidationError as error:
            raise InvalidArguments(f"{OPTIONS_FILE}: {from_validation(error).detail}") from None
        except ValueError as error:
            raise InvalidArguments(f"{OPTIONS_FILE}: {error}") from None

    def precision(self, family: Family, engine: Engine) -> Precision:
        """A CPU gains nothing from 16-bit activations."""
        default = DType.F32 if engine.device.is_host else saved_dtype(family)
        dtype = DType(self.dtype) if self.dtype else default
        return Precision(dtype, 8 if self.quantization == "int8" else 4 if self.quantization else None)

    def step_tokens(self, engine: Engine) -> int:
        return self.max_prefill_tokens or (512 if engine.device.is_host else 2048)
