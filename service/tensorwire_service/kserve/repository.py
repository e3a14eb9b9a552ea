"""The models that the server serves. They follow the `--models` folder, and requests to load and unload them.

A new version is loaded beside the old one, and takes its place in a single step of the event loop. Requests in flight
finish on the old one.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from tensorwire_engine.core.errors import Busy, InvalidArguments, NotFound, Unavailable, Unimplemented, brief
from tensorwire_engine.engines import Engines

from ..settings import Settings
from ..threads import offload
from .ensemble import Ensemble
from .folder import Source, scan
from .loading import Unready, Versions, load_versions
from .served import Served

_log = logging.getLogger("tensorwire")

UNLOADED = "unloaded"
"""Triton's reason for a model that was unloaded by request."""


@dataclass
class _Model:
    versions: Versions = field(default_factory=dict)
    source: Source | None = None
    """The files from which `versions` were loaded."""
    tried: Source | None = None
    """The files as they were at the last attempt to load them."""
    rejected: Unready | None = None
    """Why that attempt failed, if it left `versions` serving."""
    is_unloaded: bool = False

    def loaded(self) -> dict[str, Served]:
        return {version: own for version, own in self.versions.items() if isinstance(own, Served)}


class Repository:
    """Created on any thread, which loads the models. After that, only the event loop uses it."""

    def __init__(self, settings: Settings, engines: Engines) -> None:
        self._settings, self._engines = settings, engines
        self._models: dict[str, _Model] = {}
        self._unlinked: dict[Served | Unready, Unready] = {}
        """The ensembles whose steps are missing, or do not fit."""
        self._waiting_for_steps: set[str] = set()
        """The ensembles whose replacement was rejected. It is tried again once another model has changed."""
        self._changing = asyncio.Lock()
        self._polled_at = time.monotonic()
        if settings.models and not settings.models.is_dir():
            raise InvalidArguments(f"models: there is no folder {settings.models}")
        self._seen = self._scan()
        for name, source in self._seen.items():
            self._swap(name, source, load_versions(name, source, settings, engines, {}))
        self._link()
        if settings.models and not any(settings.models.iterdir()):
            _log.warning("%s is empty: a model there is NAME.onnx, or NAME/1/model.onnx", settings.models)

    def __iter__(self) -> Iterator[Served | Unready]:
        """Each version of each model, and each replacement that failed to load."""
        for _, model in sorted(self._models.items()):
            yield from (self._unlinked.get(own, own) for own in model.versions.values())
            yield from filter(None, [model.rejected])

    def find(self, name: str, version: str | None) -> Served:
        """Finds a version of a model, by default the highest. If that is broken, no older one answers in its place."""
        served = self._find(name, version)
        if served in self._unlinked:
            raise _not_ready(self._unlinked[served])
        return served

    def ready_versions(self, name: str) -> list[Served]:
        return [served for served in self._known(name).loaded().values() if served not in self._unlinked]

    def states(self) -> Iterator[bool]:
        """For each model version that should be serving, whether it is."""
        return (isinstance(own, Served) for own in self if not self._models[own.name].is_unloaded)

    async def load(self, name: str, parameters: Mapping[str, object]) -> None:
        """Loads a model afresh from the folder, and the steps that an ensemble lacks. Raises if that fails."""
        if parameters:  # Triton's `config` and `file:...`
            raise Unimplemented(f"a model is loaded only from the folder; got the parameters {brief(list(parameters))}")
        await asyncio.shield(self._load_by_request(name))

    async def unload(self, name: str, parameters: Mapping[str, object]) -> None:
        """The model then stays unloaded, whatever happens to its files, until it is loaded by request."""
        with_steps = parameters.get("unload_dependents") is True
        async with self._changing:
            steps = [step for step in self._steps_of(name) if with_steps and step in self._models]
            for own in (name, *steps):
                model = self._known(own)
                self._replace(model, {version: Unready(own, version, UNLOADED) for version in model.versions})
                model.is_unloaded = True
                _log.info("the model %a was unloaded", own)
            self._link()

    async def poll(self) -> None:
        """Applies each change that two scans agree on, since a copy may be under way. Called a few times a second."""
        seconds = self._settings.model_poll_seconds
        if not (self._settings.models and seconds) or time.monotonic() < self._polled_at + seconds:
            return
        async with self._changing:
            try:
                earlier, self._seen = self._seen, await offload(self._scan)
            except Unavailable:  # a network file system may come back
                return
            finally:
                self._polled_at = time.monotonic()
            for name in self._models.keys() - self._seen.keys() - earlier.keys():
                self._replace(self._models.pop(name), {})
                self._link()
                _log.info("the model %a was unloaded, since its files are gone", name)
            for name, source in self._seen.items():
                model = self._models.get(name, _Model())
                if source == earlier.get(name) and source != model.tried and not model.is_unloaded:
                    await self._load(name, source, _unchanged(model, source))

    async def _load_by_request(self, name: str) -> None:
        async with self._changing:
            sources = await offload(self._scan)
            if name not in sources:
                raise NotFound(f"there is no model {brief(name)} to load; the folder has {brief(list(sources))}")
            if not await self._load(name, sources[name], {}):
                raise Busy(f"the files of the model {brief(name)} changed while it was loading")
            for step in self._steps_of(name):
                if step in sources and not self._models.get(step, _Model()).loaded():
                    await self._load(step, sources[step], {})
            if failure := next((own for own in self if own.name == name and isinstance(own, Unready)), None):
                raise _not_ready(failure)

    async def _load(self, name: str, source: Source, unchanged: dict[str, Served]) -> bool:
        """Returns False, and changes nothing, if the files changed while they were read."""
        versions = await offload(partial(load_versions, name, source, self._settings, self._engines, unchanged))
        if is_steady := (await offload(self._scan)).get(name) == source:
            self._swap(name, source, versions)
            self._link()
        else:
            _retire(versions, sparing=unchanged)
        return is_steady

    def _swap(self, name: str, source: Source, versions: Versions) -> None:
        """Serves the new versions, unless that would fail requests that succeed now."""
        model = self._models.setdefault(name, _Model())
        model.tried, model.is_unloaded, serving = source, False, [own.version for own in self.ready_versions(name)]
        needed = (versions[version] for version in (*serving, [*versions][-1]) if version in versions)
        if serving and (failure := next(filter(None, map(self._failure, needed)), None)):
            model.rejected = failure._replace(reason=f"{failure.reason} (the earlier files are still served)")
            _log.error("the model %a cannot be replaced by version %s: %a", *model.rejected)
            _retire(versions, sparing=model.versions)
            if any(isinstance(own, Ensemble) for own in versions.values()):
                self._waiting_for_steps.add(name)
            return
        for version, own in versions.items():
            if isinstance(own, Unready):
                _log.error("the model %a cannot be served in version %s: %a", *own)
            elif own is not model.versions.get(version):
                _log.info("the model %a, version %s, is loaded", name, version)
        self._replace(model, versions)
        model.source = source

    def _replace(self, model: _Model, versions: Versions) -> None:
        _retire(model.versions, sparing=versions)
        model.versions, model.rejected = versions, None
        for name in self._waiting_for_steps & self._models.keys():
            self._models[name].tried = None
        self._waiting_for_steps.clear()

    def _link(self) -> None:
        """Points each ensemble at the models that are served now."""
        loaded = [served for model in self._models.values() for served in model.loaded().values()]
        earlier, self._unlinked = self._unlinked, {}
        for served in loaded:
            if failure := self._failure(served):
                self._unlinked[served] = failure
                served.retire()
                if failure != earlier.get(served):
                    _log.error("the model %a cannot be served in version %s: %a", *failure)

    def _failure(self, model: Served | Unready) -> Unready | None:
        """Why this version could answer no request. Links it, if it is an ensemble."""

        def linked(served: Served, callers: tuple[str, ...]) -> Served:
            if served.name in callers:
                raise InvalidArguments("an ensemble cannot be a step of itself")
            if isinstance(served, Ensemble):
                served.link(lambda name, version: linked(self._find(name, version), (*callers, served.name)))
            return served

        if isinstance(model, Unready):
            return model
        try:
            linked(model, ())
        except InvalidArguments as error:
            return Unready(model.name, model.version, error.detail)
        return None

    def _steps_of(self, name: str) -> Iterator[str]:
        """The models that an ensemble runs, at any depth. The caller may load each before its own steps are found."""
        names = [name]
        for own in names:
            if own != name:
                yield own
            for served in self._models.get(own, _Model()).loaded().values():
                names += {step.model for step in served.steps} - set(names) if isinstance(served, Ensemble) else []

    def _find(self, name: str, version: str | None) -> Served:
        versions = self._known(name).versions
        model = versions.get(version) if version else next(reversed(versions.values()))
        if model is None:
            raise NotFound(f"the model {brief(name)} is served in version {', '.join(versions)}, not {brief(version)}")
        if isinstance(model, Unready):
            raise _not_ready(model)
        return model

    def _known(self, name: str) -> _Model:
        if name not in self._models:
            there = f"there are {brief(list(self._models))}" if self._settings.models else "the server has no --models"
            raise NotFound(f"there is no model {brief(name)}; {there}")
        return self._models[name]

    def _scan(self) -> dict[str, Source]:
        try:
            return scan(self._settings.models) if self._settings.models else {}
        except OSError as error:
            raise Unavailable(f"the folder of models cannot be read: {error.strerror}") from None


def _unchanged(model: _Model, source: Source) -> dict[str, Served]:
    """The versions whose files are as they were, and so keep their weights, programs and statistics."""
    old = model.source
    return {
        own: served for own, served in model.loaded().items() if old and old.of_version(own) == source.of_version(own)
    }


def _retire(versions: Versions, sparing: Mapping[str, Served | Unready]) -> None:
    for version, model in versions.items():
        if isinstance(model, Served) and model is not sparing.get(version):
            model.retire()


def _not_ready(model: Unready) -> InvalidArguments:
    state = "was unloaded" if model.reason == UNLOADED else f"did not load: {model.reason}"
    return InvalidArguments(f"the model {brief(model.name)} {state}")
