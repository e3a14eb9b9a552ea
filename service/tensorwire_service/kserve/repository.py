"""The folder of models. Each is loaded when the server starts, or keeps the reason why it was not."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tensorwire_engine import onnx
from tensorwire_engine.core.dtypes import FLOAT8S
from tensorwire_engine.core.errors import InvalidArguments, NotFound, TensorwireError, Unimplemented, brief, for_the_log
from tensorwire_engine.engines import Engines
from tensorwire_engine.runtime.engine import Engine

from ..settings import Settings
from .batching import Batcher
from .config import TRITONS_FILE, Config, read_config
from .runner import Runner
from .shaping import Shaper

if TYPE_CHECKING:
    from ..routes.kserve_messages import Inference

_log = logging.getLogger("tensorwire")

_FILE = "model.onnx"


class Served(NamedTuple):
    name: str
    version: str
    model: onnx.Model
    config: Config
    engine: Engine
    batcher: Batcher
    remembered: dict[bytes, Inference]
    """What recent requests' JSON came to."""


class Broken(NamedTuple):
    name: str
    version: str
    reason: str


class Repository:
    def __init__(self, settings: Settings, engines: Engines) -> None:
        self._folder = settings.models
        self._models: dict[str, Served | Broken] = {}
        if self._folder and not self._folder.is_dir():
            raise InvalidArguments(f"models: there is no folder {self._folder}")
        for path in sorted(self._folder.iterdir()) if self._folder else ():
            is_file = path.suffix.lower() == ".onnx" and not path.is_dir()
            if (is_file or path.is_dir()) and not path.name.startswith(".") and path.name != "lost+found":
                name = path.stem if is_file else path.name
                self._models[name] = model = self._load(name, path, engines)
                if isinstance(model, Served):
                    model.engine.is_verbose = settings.verbose
                    _log.info("the model %a, version %s, is ready on %s", name, model.version, model.engine.id)
                else:
                    _log.error("the model %a cannot be served: %a", name, model.reason)
        if self._folder and not self._models:
            _log.warning("%s has no NAME.onnx and no NAME/1/%s", self._folder, _FILE)

    def __iter__(self) -> Iterator[Served | Broken]:
        return iter(self._models.values())

    def find(self, name: str, version: str | None) -> Served:
        model = self._models.get(name)
        if model is None:
            there = f"there are {brief(list(self._models))}" if self._folder else "the server has no --models"
            raise NotFound(f"there is no model {brief(name)}; {there}")
        if version not in (None, model.version):
            raise NotFound(f"the model {brief(name)} is served in version {model.version}, not {brief(version)}")
        if isinstance(model, Broken):
            raise InvalidArguments(f"the model {brief(name)} did not load: {model.reason}")
        return model

    def _load(self, name: str, path: Path, engines: Engines) -> Served | Broken:
        version = "1"
        try:
            if name in self._models:
                raise InvalidArguments(f"both a folder and {path.name} have this name")
            version, file, configs = _layout(path)
            config = read_config(next(filter(Path.exists, configs), None))
            return _served(name, version, onnx.load(file, config.outputs), config, engines.get(config.engine))
        except TensorwireError as error:
            reason = error.detail
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}"
        except Exception as error:
            _log.error("the model %a failed to load\n%s", name, for_the_log(error))
            reason = f"it failed with {type(error).__name__}; the server's log has more"
        return Broken(name, version, reason.replace(str(path.parent / name), name))  # hides the server's paths


def _layout(path: Path) -> tuple[str, Path, list[Path]]:
    """The version, the model's file, and where its settings may be."""
    if not path.is_dir():
        return "1", path, [path.with_suffix(".toml")]
    versions = [own.name for own in path.iterdir() if own.name.isascii() and own.name.isdigit() and own.is_dir()]
    version = max(versions, key=int, default="")
    file = path / version / _FILE
    return version or "1", file / _FILE if file.is_dir() else file, [path / "config.toml", path / TRITONS_FILE]


def _served(name: str, version: str, model: onnx.Model, config: Config, engine: Engine) -> Served:
    for port, (dtype, _) in (*model.inputs.items(), *model.outputs.items()):
        if dtype in FLOAT8S:
            raise Unimplemented(f"{brief(port)} is {dtype}, for which the protocol has no datatype")
    shaper, runner = Shaper(model, config), Runner(model, engine, config.compute_dtype)
    runner.load(shaper.all_dims() if config.warm_up else ())
    return Served(name, version, model, config, engine, Batcher(runner, shaper, config), {})
