"""Interprets a Triton `config.pbtxt`.

Each key is honoured, or is ignored because it only tunes Triton's speed or metrics, or stops the model from loading.
A key that this module does not list belongs to the last group, so none can change an answer unnoticed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.layout import Dims

from . import triton_schema
from .signature import Declaration

_QUEUE_POLICY = "dynamic_batching.default_queue_policy"
_HONOURED = {"platform", "backend", "version_policy", "default_model_filename", "max_batch_size", "model_warmup"}
# Messages whose own fields are sorted into the three groups.
_NESTED = {"input", "output", "instance_group", "dynamic_batching", "default_queue_policy", "model_transaction_policy"}
_NESTED |= {"ensemble_scheduling", "step"}
_HONOURED |= {f"{side}.{key}" for side in ("input", "output") for key in ("name", "data_type", "dims", "reshape")}
_HONOURED |= {f"instance_group.{key}" for key in ("count", "kind", "gpus")}
_HONOURED |= {f"dynamic_batching.{key}" for key in ("max_queue_delay_microseconds", "preferred_batch_size")}
_HONOURED |= {f"{_QUEUE_POLICY}.{key}" for key in ("default_timeout_microseconds", "max_queue_size", "timeout_action")}
_HONOURED |= {f"ensemble_scheduling.step.{key}" for key in ("model_name", "model_version", "input_map", "output_map")}
# Under Triton too, the folder names the model, and labels serve only the classification extension.
_WITHOUT_EFFECT = {"name", "input.format", "output.label_filename", "instance_group.name"}
_TUNING = {"optimization", "parameters", "response_cache", "metric_tags", "model_metrics"}
_TUNING |= {f"instance_group.{key}" for key in ("rate_limiter", "secondary_devices", "profile", "host_policy")}
_TUNING |= {f"dynamic_batching.{key}" for key in ("priority_levels", "default_priority_level")}
_TUNING |= {f"dynamic_batching.{key}" for key in ("priority_queue_policy", "preserve_ordering")}
_TUNING |= {f"{_QUEUE_POLICY}.allow_timeout_override", "ensemble_scheduling.max_inflight_requests"}

_ONNX = {"platform": ("", "onnxruntime_onnx", "onnx_onnxv1"), "backend": ("", "onnxruntime", "tensorwire")}
_KIND_CPU = triton_schema.ENUMS["InstanceKind"].split().index("KIND_CPU")


class Step(NamedTuple):
    """One step of an ensemble. `inputs` and `outputs` map the model's names to those of the ensemble's tensors."""

    model: str
    version: str | None
    inputs: dict[str, str]
    outputs: dict[str, str]


class TritonConfig:
    """A parsed `config.pbtxt`. An empty text gives Triton's defaults, for a model that has no such file."""

    def __init__(self, text: str = "") -> None:
        self._message = message = triton_schema.parse(text)
        keys = dict.fromkeys(_keys(message))
        if refused := [key for key in keys if key not in _HONOURED | _WITHOUT_EFFECT | _TUNING]:
            raise ValueError(f"{', '.join(refused)} would change the model's answers, and is not supported")
        self.steps = list(map(_step, message.ensemble_scheduling.step))
        if (message.platform == "ensemble") != bool(self.steps):
            raise ValueError('an ensemble needs both the platform "ensemble" and steps in its ensemble_scheduling')
        for key, values in _ONNX.items():
            if getattr(message, key) not in values and not self.steps:
                raise ValueError(
                    f"{key} is {brief(getattr(message, key))}, but only ONNX models and their ensembles can be served"
                )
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
        self.warm_up_samples = [(sample.name, self._shapes_of(sample)) for sample in message.model_warmup]
        groups = message.instance_group
        if len({own for group in groups for own in (["cpu"] if group.kind == _KIND_CPU else group.gpus or [0])}) > 1:
            self.ignored_keys.append("all devices of instance_group but one")

    @classmethod
    def read(cls, path: Path) -> TritonConfig:
        try:
            return cls(path.read_text("utf-8-sig") if path.exists() or path.is_symlink() else "")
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

    def settings(self, gpus: Callable[[], list[str]]) -> dict[str, Any]:
        """The keys that have a counterpart in `config.toml`, under its names. `gpus` lists the ids of those engines."""
        settings: dict[str, Any] = {"outputs": list(self.outputs)} if self.outputs else {}
        if self.max_batch_size and self._message.HasField("dynamic_batching"):
            batching, queue = self._message.dynamic_batching, self._message.dynamic_batching.default_queue_policy
            is_rejected = not queue.timeout_action  # under DELAY, a request that is late still runs
            settings["batching"] = {
                "max_batch_size": self.max_batch_size,
                "max_delay_seconds": batching.max_queue_delay_microseconds / 1e6,
                "preferred_batch_sizes": list(batching.preferred_batch_size),
                "max_queue_size": queue.max_queue_size or None,
                "timeout_seconds": is_rejected * queue.default_timeout_microseconds / 1e6 or None,
            }
        if groups := self._message.instance_group:
            on_gpus = [group for group in groups if group.kind != _KIND_CPU]
            settings["concurrency"] = sum(group.count or 1 for group in on_gpus or groups)
            if not on_gpus:
                settings["engine"] = "cpu"
            elif number := next(iter(on_gpus[0].gpus), 0):  # `auto` is the first GPU
                ids = gpus()
                if not 0 <= number < len(ids):
                    raise InvalidArguments(f"instance_group asks for GPU {number}, but the server has {len(ids)} GPUs")
                settings["engine"] = ids[number]
        return settings

    def _shapes_of(self, sample: Any) -> dict[str, Dims]:
        batch_axis = (sample.batch_size or 1,) if self.max_batch_size else ()
        shapes = {name: (*batch_axis, *own.dims) for name, own in sample.inputs.items()}
        if any(size < 0 for shape in shapes.values() for size in shape):
            raise ValueError(f"the model_warmup {brief(sample.name)} needs dims without a variable size")
        return shapes


def _step(step: Any) -> Step:
    version = str(step.model_version) if step.model_version > 0 else None
    return Step(step.model_name, version, dict(sorted(step.input_map.items())), dict(sorted(step.output_map.items())))


def _keys(message: Any, prefix: str = "") -> Iterator[str]:
    """The dotted names of the fields that differ from their defaults."""
    for field, value in message.ListFields():
        if field.name in _NESTED:
            for entry in value if isinstance(value, Sequence) else [value]:
                yield from _keys(entry, f"{prefix}{field.name}.")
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
