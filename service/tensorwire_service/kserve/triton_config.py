"""Interprets a Triton `config.pbtxt`.

Each key is honoured, or is ignored because it only tunes Triton's speed or metrics, or stops the model from loading.
A key that this module does not list belongs to the last group, so none can change an answer unnoticed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path, PurePath
from typing import Any

from tensorwire_engine.core.errors import InvalidArguments, brief

from . import triton_schema
from .signature import Declaration

_HONOURED = {"platform", "backend", "version_policy", "default_model_filename", "max_batch_size"}
# Messages whose own fields are sorted into the three groups.
_NESTED = {"input", "output", "dynamic_batching", "model_transaction_policy"}
_HONOURED |= {f"{side}.{key}" for side in ("input", "output") for key in ("name", "data_type", "dims", "reshape")}
_HONOURED |= {"dynamic_batching.max_queue_delay_microseconds"}
# Under Triton too, the folder names the model, and labels serve only the classification extension.
_WITHOUT_EFFECT = {"name", "input.format", "output.label_filename"}
_TUNING = {"instance_group", "optimization", "parameters", "model_warmup", "response_cache", "metric_tags"}
_TUNING |= {"model_metrics", "dynamic_batching.preferred_batch_size", "dynamic_batching.preserve_ordering"}
_TUNING |= {f"dynamic_batching.{key}" for key in ("priority_levels", "default_priority_level")}
_TUNING |= {f"dynamic_batching.{key}_queue_policy" for key in ("default", "priority")}

_ONNX = {"platform": ("", "onnxruntime_onnx", "onnx_onnxv1"), "backend": ("", "onnxruntime", "tensorwire")}


class TritonConfig:
    """A parsed `config.pbtxt`. An empty text gives Triton's defaults, for a model that has no such file."""

    def __init__(self, text: str = "") -> None:
        self._message = message = triton_schema.parse(text)
        keys = dict.fromkeys(_keys(message))
        if refused := [key for key in keys if key not in _HONOURED | _WITHOUT_EFFECT | _TUNING]:
            raise ValueError(f"{', '.join(refused)} would change the model's answers, and is not supported")
        for key, values in _ONNX.items():
            if getattr(message, key) not in values:
                raise ValueError(f"{key} is {brief(getattr(message, key))}, but only ONNX models can be served")
        self.ignored_keys = [key for key in keys if key in _TUNING]
        self.model_filename: str = message.default_model_filename or "model.onnx"
        if PurePath(self.model_filename).is_absolute() or ".." in PurePath(self.model_filename).parts:
            raise ValueError(
                f"default_model_filename needs a name within the version's folder, got {brief(self.model_filename)}"
            )
        self.max_batch_size: int = message.max_batch_size
        if self.max_batch_size < 0:
            raise ValueError(f"max_batch_size needs a number from 0 up, got {self.max_batch_size}")
        if len(message.version_policy.ListFields()) > 1:
            raise ValueError("version_policy takes only one of latest, all and specific")
        self.inputs, self.outputs = _declarations("input", message.input), _declarations("output", message.output)

    @classmethod
    def read(cls, path: Path) -> TritonConfig:
        try:
            return cls(path.read_bytes().decode("utf-8-sig") if path.exists() or path.is_symlink() else "")
        except ValueError as error:
            raise InvalidArguments(f"{path}: {error}") from None

    def versions(self, present: Collection[int]) -> list[int]:
        """The versions to serve, in rising order. A pinned version is listed even if its folder is missing."""
        policy = self._message.version_policy
        if policy.HasField("specific"):
            chosen = sorted(set(policy.specific.versions))
        elif policy.HasField("all"):
            chosen = sorted(present)
        else:
            count = policy.latest.num_versions if policy.HasField("latest") else 1
            chosen = sorted(present)[max(0, len(present) - count) :]
        if not chosen:
            raise InvalidArguments("the version_policy in config.pbtxt selects no version")
        return chosen

    def settings(self) -> dict[str, Any]:
        """The keys that have a counterpart in `config.toml`, under its names."""
        settings: dict[str, Any] = {"outputs": list(self.outputs)} if self.outputs else {}
        if self.max_batch_size and self._message.HasField("dynamic_batching"):
            seconds = self._message.dynamic_batching.max_queue_delay_microseconds / 1e6
            settings["batching"] = {"max_batch_size": self.max_batch_size, "max_delay_seconds": seconds}
        return settings


def _keys(message: Any, prefix: str = "") -> Iterator[str]:
    """The dotted names of the fields that differ from their defaults."""
    for field, value in message.ListFields():
        if field.name in _NESTED:
            for entry in value if field.name in ("input", "output") else [value]:
                yield from _keys(entry, f"{field.name}.")
        else:
            yield prefix + field.name


def _declarations(side: str, entries: Any) -> dict[str, Declaration]:
    datatypes = triton_schema.ENUMS["DataType"].replace("TYPE_", "").split()
    declarations = {}
    for entry in entries:
        if entry.name in declarations:
            raise ValueError(f"the {side} {brief(entry.name)} is listed twice")
        if not 0 <= entry.data_type < len(datatypes):
            raise ValueError(f"the {side} {brief(entry.name)} has the unknown data_type {entry.data_type}")
        reshape = tuple(entry.reshape.shape) if entry.HasField("reshape") else None
        datatype = datatypes[entry.data_type] if entry.data_type else None
        declarations[entry.name] = Declaration(datatype, tuple(entry.dims), reshape)
    return declarations
