"""A model whose weights are on a server, with an export for each way of calling it and a program for each shape."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented, brief
from tensorwire_engine.programs import functions

from .._core.modes import refuse_in_trace
from .._core.scope import AnyTensor
from .._core.tensor import Tensor
from .._requests.batch import Reference
from .._session.session import Session
from .._tracing.recording import Arguments, Recording
from ._calls import Call
from ._dtypes import stored_as, to_torch
from ._export import Export, Function, Variant
from ._progress import progress
from ._tracing import state_of
from ._values import Constants

_MOST_PROGRAMS = 256
_MOST_VARIANTS = 64
_MOST_EXPORTS = 64
_FETCHED_AT_ONCE = 64
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)

_EXPORTING = threading.RLock()
"""An export changes the modules' modes, and some of PyTorch's own state."""


class Program(NamedTuple):
    recording: Recording
    reference: Reference


class Resident:
    def __init__(
        self, session: Session, modules: dict[str, torch.nn.Module], dtype: torch.dtype | None, shows_progress: bool
    ) -> None:
        if not (isinstance(session, Session) and session._queue.driver.blocks):
            raise InvalidArguments(f"needs a session from tensorwire.connect, got {brief(session)}")
        if not isinstance(modules["model"], torch.nn.Module):
            raise InvalidArguments(f"the model must be a torch.nn.Module, got {brief(modules['model'])}")
        if dtype not in _DTYPES:
            raise InvalidArguments(f"dtype needs torch.float32, torch.bfloat16 or torch.float16; got {brief(dtype)}")
        self.session = session
        self.root = torch.nn.ModuleDict(modules)
        self.constants = Constants(session)
        self.parameters = dict(self.root.named_parameters())
        self._modules = list(self.root.modules())
        for name, tensor in state_of(self.root).items():
            if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
                raise InvalidArguments(f"{name} has no values yet: load the model's weights, or run it once")
            if tensor.dtype is torch.float64 and name in self.parameters:
                raise Unimplemented(f"{name} is float64, but the widest floating dtype is f32: call model.float()")
        self._autocast = None if dtype is torch.float32 else dtype
        self._narrow = dtype if any(own.dtype is torch.float32 for own in self.parameters.values()) else None
        self._shows_progress = shows_progress
        self._exports: OrderedDict[Variant, list[Export]] = OrderedDict()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._lock = threading.RLock()

    @cached_property
    def weights(self) -> dict[str, AnyTensor]:
        """The parameters and buffers, which go up at the first use. Tied ones are one tensor under several names."""
        distinct = {id(tensor): tensor for tensor in state_of(self.root).values()}
        filters = {id(own.weight) for own in self._modules if type(own) is torch.nn.Conv2d}
        uploaded = {}
        with progress(
            "uploading weights", self._shows_progress, sum(own.nbytes for own in distinct.values())
        ) as advance:
            for key, tensor in distinct.items():
                uploaded[key] = self.session.upload(tensor, format="ohwi" if key in filters else None)
                advance(tensor.nbytes)
            self.session.wait()
        return {name: uploaded[id(tensor)] for name, tensor in state_of(self.root).items()}

    def export(
        self, function: Function, call: Call, *, differentiates: bool = False, evaluates: bool = False
    ) -> Export:
        """One that holds for this call, and for the modules' modes as they are now."""
        refuse_in_trace(self.session, "calling a PyTorch model")
        dtypes = tuple(torch.float32 if dtype is self._narrow else dtype for dtype in call.dtypes)
        with _EXPORTING:
            modes = tuple(module.training and not evaluates for module in self._modules)
            trainable = tuple(own.requires_grad for own in self.parameters.values()) if differentiates else None
            variant = Variant(
                function, call.shell, dtypes, tuple(map(len, call.shapes)), modes, trainable, self._autocast
            )
            exports = _recalled(self._exports, variant, list, _MOST_VARIANTS)
            if not (export := next((own for own in reversed(exports) if own.guards.hold_for(call.shapes)), None)):
                with progress("exporting the model", self._shows_progress):
                    export = Export(self.root, variant, call.shapes, _varying(call, exports))
                exports[:] = *exports[-_MOST_EXPORTS + 1 :], export
        return export

    def write(self, export: Export, inputs: Sequence[AnyTensor]) -> list[Any]:
        narrow = self._narrow and stored_as(self._narrow)
        widened = [functions.convert(own, "f32") if own.dtype is narrow else own for own in inputs]
        return export.write(self.constants, self.weights, widened)

    def program(self, key: Hashable, body: Callable[..., Any], call: Call) -> Callable[[], Any]:
        """Gives a function that queues `body` of the call's tensors. That is traced once for each key and shape."""
        session, run = self.session, self.session._queue.driver.run
        arguments = Arguments(session, tuple(call.tensors), {})

        def build() -> Program:
            self.weights  # noqa: B018 (they cannot go up during the trace)
            with progress("building the program", self._shows_progress):
                recording = Recording(body, arguments, {})
                return Program(recording, run(session._built_for(recording.operation)).reference)

        with self._lock:
            recording, reference = _recalled(self._programs, (key, arguments.key), build, _MOST_PROGRAMS)
        return lambda: recording.queue(reference, arguments)[0]

    def delivered(self, results: Sequence[Any], dtypes: Sequence[Any], call: Call) -> list[Any]:
        """As PyTorch's tensors. Those of inputs that were on the server stay there, and are not waited for."""
        if call.is_resident:
            self.session.flush()
            return list(results)
        arrays = iter(self.session.fetch(*(own for own in results if isinstance(own, Tensor))))
        pairs = zip(results, dtypes, strict=True)
        return [to_torch(next(arrays), dtype) if isinstance(own, Tensor) else own for own, dtype in pairs]

    def state_dict(self, module: torch.nn.Module) -> OrderedDict[str, Any]:
        state: OrderedDict[str, Any] = module.state_dict(keep_vars=True)  # type: ignore[assignment]
        resident = {
            id(tensor): self.weights[name] for name, tensor in state_of(self.root).items() if name in self.weights
        }
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and id(value) not in resident:
                raise InvalidArguments(f"{name} is not among the tensors that went to the server")
        local = {id(value): value for value in state.values() if id(value) in resident}
        fetched = dict(zip(local, self.fetch([(resident[key], own.dtype) for key, own in local.items()]), strict=True))
        state.update({name: fetched.get(id(value), value) for name, value in state.items()})
        return state

    def fetch(self, tensors: Sequence[tuple[AnyTensor, torch.dtype]]) -> list[torch.Tensor]:
        fetched: list[torch.Tensor] = []
        with progress("downloading", self._shows_progress, sum(own.desc.size_bytes for own, _ in tensors)) as advance:
            for start in range(0, len(tensors), _FETCHED_AT_ONCE):
                remote, dtypes = zip(*tensors[start : start + _FETCHED_AT_ONCE], strict=True)
                fetched += map(to_torch, self.session.fetch(*remote), dtypes)
                advance(sum(own.desc.size_bytes for own in remote))
        return fetched


def _recalled(cache: OrderedDict[Any, Any], key: Hashable, make: Callable[[], Any], most: int) -> Any:
    value = cache.pop(key) if key in cache else make()
    cache[key] = value
    if len(cache) > most:
        cache.popitem(last=False)
    return value


def _varying(call: Call, earlier: Sequence[Export]) -> list[set[int]]:
    """The batch, a sequence's length, and whatever has changed before. Symbols for an image's sides trace slowly."""
    varying = []
    for place, (dims, dtype) in enumerate(zip(call.shapes, call.dtypes, strict=True)):
        likely = 2 if len(dims) == 3 or (len(dims) == 2 and not dtype.is_floating_point) else 1
        seen = [export.guards.examples[place] for export in earlier]
        varying.append(
            {axis for axis, size in enumerate(dims) if axis < likely or any(own[axis] != size for own in seen)}
        )
    return varying
