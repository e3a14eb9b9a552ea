"""The folder of models. Each version is loaded when the server starts, or keeps the reason why it failed."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensorwire_engine import onnx
from tensorwire_engine.core.errors import InvalidArguments, NotFound, TensorwireError, brief, for_the_log
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.engine import Engine

from ..settings import Settings
from .batching import Batcher
from .config import Config, read_config
from .inference import Inference
from .runner import Runner
from .shaping import Shaper
from .signature import Signature
from .triton_config import TritonConfig

_log = logging.getLogger("tensorwire")

_VERSION = re.compile("0|[1-9][0-9]*")  # Triton skips a folder such as 02
_PARSED_REQUESTS_KEPT = 1024


class Served(NamedTuple):
    """One version of a model, ready for requests."""

    name: str
    version: str
    signature: Signature
    config: Config
    engine: Engine
    batcher: Batcher
    parsed_requests: LRU[bytes, Inference]
    """Recent requests, by their JSON."""


class Broken(NamedTuple):
    """One version of a model that failed to load."""

    name: str
    version: str
    reason: str


class Repository:
    def __init__(self, settings: Settings, engines: Engines) -> None:
        self._folder = settings.models
        self._models: dict[str, list[Served | Broken]] = {}
        """Each model's versions, in rising order."""
        if self._folder and not self._folder.is_dir():
            raise InvalidArguments(f"models: there is no folder {self._folder}")
        for path in sorted(self._folder.iterdir()) if self._folder else ():
            is_file = path.suffix.lower() == ".onnx" and not path.is_dir()
            if (is_file or path.is_dir()) and not path.name.startswith(".") and path.name != "lost+found":
                name = path.stem if is_file else path.name
                clash = Broken(name, "1", f"both a folder and {path.name} have this name")
                self._models[name] = [clash] if name in self._models else _load_versions(name, path, engines)
        for model in self:
            if isinstance(model, Served):
                model.engine.is_verbose = settings.verbose
                _log.info("the model %a, version %s, is ready on %s", model.name, model.version, model.engine.id)
            else:
                _log.error("the model %a cannot be served in version %s: %a", *model)
        if self._folder and not self._models:
            _log.warning("%s has no NAME.onnx and no NAME/1/model.onnx", self._folder)

    def __iter__(self) -> Iterator[Served | Broken]:
        return (model for versions in self._models.values() for model in versions)

    def find(self, name: str, version: str | None) -> Served:
        """Finds a version of a model, by default the highest. If that is broken, no older one answers in its place."""
        if name not in self._models:
            there = f"there are {brief(list(self._models))}" if self._folder else "the server has no --models"
            raise NotFound(f"there is no model {brief(name)}; {there}")
        model = next((own for own in reversed(self._models[name]) if version in (None, own.version)), None)
        if model is None:
            served = ", ".join(own.version for own in self._models[name])
            raise NotFound(f"the model {brief(name)} is served in version {served}, not {brief(version)}")
        if isinstance(model, Broken):
            raise InvalidArguments(f"the model {brief(name)} did not load: {model.reason}")
        return model

    def ready_versions(self, name: str) -> list[Served]:
        return [model for model in self._models[name] if isinstance(model, Served)]


def _load_versions(name: str, path: Path, engines: Engines) -> list[Served | Broken]:
    try:
        triton = TritonConfig.read(path / "config.pbtxt")
        config = read_config(path / "config.toml" if path.is_dir() else path.with_suffix(".toml"), triton.settings())
        files = _model_files(path, triton)
    except Exception as error:
        return [Broken(name, "1", _reason(error, name, path))]
    if triton.ignored_keys:
        _log.info(
            "the model %a ignores %s in config.pbtxt: they change no answer", name, ", ".join(triton.ignored_keys)
        )
    models: list[Served | Broken] = []
    for version, file in files.items():
        try:
            models.append(_load(name, version, file, config, triton, engines))
        except Exception as error:
            models.append(Broken(name, version, _reason(error, name, path)))
    return models


def _model_files(path: Path, triton: TritonConfig) -> dict[str, Path]:
    """The ONNX file of each version to serve. A model without version folders is version 1."""
    if not path.is_dir():
        return {"1": path}
    folders = {int(own.name): own for own in path.iterdir() if _VERSION.fullmatch(own.name) and own.is_dir()}
    if not folders and not (path / triton.model_filename).exists():
        raise InvalidArguments(f"{path} has no {triton.model_filename}, and no version folder such as 1 (not 01)")
    folders = folders or {1: path}
    files = {}
    for version in triton.versions(folders):
        file = folders.get(version, path / str(version)) / triton.model_filename
        files[str(version)] = file / "model.onnx" if file.is_dir() else file  # a folder also holds external weights
    return files


def _load(name: str, version: str, file: Path, config: Config, triton: TritonConfig, engines: Engines) -> Served:
    model, engine = onnx.load(file, config.outputs), engines.get(config.engine)
    max_batch_size = triton.max_batch_size and (config.batching or triton).max_batch_size
    signature = Signature(model, triton.inputs, triton.outputs, max_batch_size)
    if (config.batching or config.padding) and _quantizes_dynamically(model):
        _log.warning("the model %a quantizes dynamically, so each request runs alone and unpadded", name)
        config = config.model_copy(update={"batching": None, "padding": None, "warm_up": False})
    shaper, runner = Shaper(model, config), Runner(model, engine, config.compute_dtype)
    runner.load(shaper.all_dims() if config.warm_up else ())
    return Served(name, version, signature, config, engine, Batcher(runner, shaper, config), LRU(_PARSED_REQUESTS_KEPT))


def _quantizes_dynamically(model: onnx.Model) -> bool:
    """Whether the model takes scales from whole tensors, so that other requests or padding would change its answers."""
    return any(node.op_type == "DynamicQuantizeLinear" for node in model.graph.all_nodes())


def _reason(error: Exception, name: str, path: Path) -> str:
    """Why a model failed to load, in words for its clients, who do not see the server's paths."""
    if isinstance(error, TensorwireError):
        reason = error.detail
    elif isinstance(error, OSError):
        reason = f"{error.filename}: {error.strerror}"
    else:
        _log.error("the model %a failed to load\n%s", name, for_the_log(error))
        reason = f"it failed with {type(error).__name__}; the server's log has more"
    return reason.replace(str(path.parent / name), name)
