"""Loads the versions of one model from its files. Each is then ready for requests, or has the reason why it is not."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, for_the_log
from tensorwire_engine.engines import Engines

from ..settings import Settings
from .config import read_config
from .ensemble import Ensemble
from .folder import Source, model_files
from .onnx_model import OnnxModel
from .served import Served
from .triton_config import TritonConfig

_log = logging.getLogger("tensorwire")


class Unready(NamedTuple):
    """One version of a model that answers no request."""

    name: str
    version: str
    reason: str


Versions = dict[str, Served | Unready]
"""In rising order."""


def load_versions(
    name: str, source: Source, settings: Settings, engines: Engines, unchanged: Mapping[str, Served]
) -> Versions:
    """Takes the versions that are in `unchanged` from there. Blocks."""
    path = source.paths[-1]

    def gpus() -> list[str]:
        return [engine["id"] for engine in engines.describe() if engine["device_type"] == "gpu"]

    try:
        if len(source.paths) > 1:
            raise InvalidArguments(f"both {source.paths[0].name} and {path.name} have this name")
        triton = TritonConfig.read(path / "config.pbtxt")
        toml = path / "config.toml" if path.is_dir() else path.with_suffix(".toml")
        config, files = read_config(toml, triton.settings(gpus)), model_files(path, triton)
    except Exception as error:
        return {"1": Unready(name, "1", reason_for(error, name, path))}
    if ignored := ", ".join(triton.ignored_keys):
        _log.info("the model %a ignores %s in config.pbtxt: they change no answer", name, ignored)
    versions: Versions = {}
    for version, file in files.items():
        try:
            if version in unchanged:
                versions[version] = unchanged[version]
            elif triton.steps:
                versions[version] = Ensemble(name, version, triton)
            else:
                engine = engines.get(config.engine)
                engine.is_verbose = settings.verbose
                versions[version] = OnnxModel(name, version, file, config, triton, engine)
        except Exception as error:
            versions[version] = Unready(name, version, reason_for(error, name, path))
    return versions


def reason_for(error: Exception, name: str, path: Path) -> str:
    """Why a model failed to load, in words for its clients, who do not see the server's paths."""
    if isinstance(error, TensorwireError):
        reason = error.detail
    elif isinstance(error, OSError):
        reason = f"{error.filename}: {error.strerror}"
    else:
        _log.error("the model %a failed to load\n%s", name, for_the_log(error))
        reason = f"it failed with {type(error).__name__}; the server's log has more"
    return reason.replace(str(path.parent / name), name)
