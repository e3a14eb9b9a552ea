"""The Hugging Face models in the `--models` folder. They are loaded, replaced and dropped as their files change."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from tensorwire_engine.core.errors import InvalidArguments, NotFound, brief
from tensorwire_engine.engines import Engines
from tensorwire_engine.huggingface import families, lora

from ..kserve.folder import FileStamp, stamps_of
from ..kserve.loading import reason_for
from ..settings import Settings
from ..threads import offload
from .models import Generator, Served, load_adapter, load_model
from .options import OPTIONS_FILE, Options

_log = logging.getLogger("tensorwire")

_READ_SUFFIXES = (".json", ".safetensors", ".jinja", ".toml")


class _Source(NamedTuple):
    """A model's folder, and the state of the files that loading reads."""

    path: Path
    stamps: frozenset[FileStamp]
    is_adapter: bool
    has_onnx: bool


class Catalog:
    """Created on any thread, which loads the models. After that, only the event loop uses it."""

    def __init__(self, settings: Settings, engines: Engines) -> None:
        self._settings, self._engines = settings, engines
        self._served: dict[str, Served] = {}
        self._failures: dict[str, str] = {}
        self._tried: dict[str, _Source] = {}
        self._polled_at = time.monotonic()
        self._seen = self._scan()
        for name, source in self._seen.items():
            self._swap(name, source, self._load(name, source, self._served))

    def __iter__(self) -> Iterator[tuple[str, Served]]:
        return iter(sorted(self._served.items()))

    def states(self) -> dict[str, bool]:
        """For each model, whether its files loaded. A folder with an ONNX export need not be one that we implement."""
        expected = (name for name, source in self._tried.items() if name in self._served or not source.has_onnx)
        return {name: name not in self._failures for name in expected}

    def find(self, name: str) -> Served:
        if name in self._served:
            return self._served[name]
        if name in self._failures:
            raise InvalidArguments(f"the model {brief(name)} did not load: {self._failures[name]}", argument="model")
        there = f"there are {brief(sorted(self._served))}" if self._settings.models else "the server has no --models"
        raise NotFound(f"there is no model {brief(name)}; {there}", argument="model")

    async def poll(self) -> None:
        """Applies each change that two scans agree on, since a copy may be under way. Called a few times a second."""
        seconds = self._settings.model_poll_seconds
        if not (self._settings.models and seconds) or time.monotonic() < self._polled_at + seconds:
            return
        with suppress(OSError):  # a network file system may come back
            earlier, self._seen = self._seen, await offload(self._scan)
            for name in self._tried.keys() - self._seen.keys() - earlier.keys():
                self._drop(name)
                _log.info("the model %a was unloaded, since its files are gone", name)
            for name, source in self._seen.items():
                if source == earlier.get(name) and source != self._tried.get(name):
                    await self._reload(name)
        self._polled_at = time.monotonic()

    async def _reload(self, name: str) -> None:
        """A model and its adapters are replaced at once, so that no request finds one of them missing."""
        outcomes = {name: await offload(partial(self._load, name, self._seen[name], self._served))}
        if isinstance(model := outcomes[name], Served):
            for adapter in filter(self._seen.__contains__, self._adapters_of(name)):
                load = partial(self._load, adapter, self._seen[adapter], self._served | {name: model})
                outcomes[adapter] = await offload(load)
        for own, outcome in outcomes.items():
            self._swap(own, self._seen[own], outcome)

    def _scan(self) -> dict[str, _Source]:
        """Adapters come last, after their bases."""
        folders = self._settings.models.iterdir() if self._settings.models else ()
        sources = filter(None, map(_source, sorted(path for path in folders if not path.name.startswith("."))))
        return {own.path.name: own for own in sorted(sources, key=lambda own: own.is_adapter)}

    def _load(self, name: str, source: _Source, bases: Mapping[str, Served]) -> Served | str:
        """The model, or why it cannot be served. Blocks."""
        try:
            if not source.has_onnx and (source.path / "config.toml").exists():
                raise InvalidArguments(f"config.toml is for ONNX models; this model's settings go in {OPTIONS_FILE}")
            if source.is_adapter:
                model: Served = load_adapter(source.path, _base_of(source.path, bases))
            else:
                model = load_model(source.path, self._engines, self._settings.verbose)
        except Exception as error:
            return reason_for(error, name, source.path)
        if _source(source.path) == source:
            return model
        model.retire()
        return "its files changed while they were read"

    def _swap(self, name: str, source: _Source, outcome: Served | str) -> None:
        """A model that is being served stays if its new files fail."""
        if isinstance(outcome, Served):
            self._drop(name)
            self._served[name] = outcome
            _log.info("the model %a is loaded, with a context of %d tokens", name, outcome.context_length)
            for waiting in [own for own in self._failures if self._tried[own].is_adapter and not source.is_adapter]:
                del self._tried[waiting], self._failures[waiting]
        else:
            self._failures[name] = outcome
            level = logging.INFO if source.has_onnx else logging.ERROR
            _log.log(level, "the model %a cannot be served by the OpenAI API: %a", name, outcome)
        self._tried[name] = source

    def _drop(self, name: str) -> None:
        """Also drops the model's adapters."""
        for adapter in self._adapters_of(name):
            self._drop(adapter)
        self._tried.pop(name, None)
        self._failures.pop(name, None)
        if model := self._served.pop(name, None):
            model.retire()

    def _adapters_of(self, name: str) -> list[str]:
        model = self._served.get(name)
        return [key for key, own in self._served.items() if model and isinstance(own, Generator) and own.base is model]


def _base_of(folder: Path, served: Mapping[str, Served]) -> Served:
    """By default, the model that is named like the last part of the path or the id that peft has recorded."""
    recorded = lora.LoraConfig.read(folder).base_model_name_or_path or ""
    name = Options.read(folder).base or PureWindowsPath(recorded).name  # which splits at both kinds of slash
    if name not in served:
        remedy = f'put it beside the adapter, or write base = "NAME" in the adapter\'s {OPTIONS_FILE}'
        raise InvalidArguments(f"its base model {brief(name)} is not served: {remedy}")
    return served[name]


def _source(path: Path) -> _Source | None:
    stamps = stamps_of(path)
    names = {"/".join(stamp.parts) for stamp in stamps}
    has_onnx = any(name.lower().endswith((".onnx", ".pbtxt")) for name in names)
    if names.isdisjoint((families.CONFIG_FILE, lora.CONFIG_FILE)):
        return None
    if has_onnx and not any(name.endswith(".safetensors") for name in names):
        return None
    # Training goes on writing checkpoints into folders below the model's own.
    read = (own for own in stamps if own.parts[-1].endswith(_READ_SUFFIXES) and "checkpoint-" not in own.parts[0])
    return _Source(path, frozenset(read), lora.CONFIG_FILE in names, has_onnx)
