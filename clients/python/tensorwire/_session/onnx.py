"""ONNX models on a session."""

from __future__ import annotations

import os
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tensorwire_engine import onnx
from tensorwire_engine.core.dtypes import Array, DType, convert
from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.onnx import ComputeDType, Lowered, Model, Padded, Port, Stage
from tensorwire_engine.primitives.contract.operation import Operation, resolve
from tensorwire_engine.programs.model import Program

from .._core.bound import BoundProgram
from .._core.modes import Handle, Mode, io
from .._core.session import SessionCore
from .._core.tensor import Tensor
from .._io.arrays import as_argument, as_array
from .._io.chunks import PIECE_BYTES
from .._requests.batch import Reference
from .._transport.effects import Blocking, Steps
from .padded import PaddedTensor

_PROGRAMS_KEPT = 256


class _Built(NamedTuple):
    """A stage's program on the server. A stage that computes nothing has no `operation` and no `reference`."""

    lowered: Lowered
    operation: Operation | None
    reference: Reference | None
    constants: Mapping[str, Tensor[Any]]
    programs: dict[tuple[str, ...], BoundProgram]
    """By the arguments that a call gives as small arrays."""


def load(
    session: SessionCore[Mode],
    path: str | os.PathLike[str],
    *,
    outputs: Sequence[str] | None = None,
    compute_dtype: ComputeDType = None,
) -> Steps[OnnxModel[Mode]]:
    Program(compute_dtype=compute_dtype)  # refuses a wrong one now
    imported = yield Blocking(partial(onnx.load, path, [outputs] if isinstance(outputs, str) else outputs))
    model = OnnxModel(session, imported, compute_dtype)
    model._weights = yield from model._uploaded_once(imported.weights)
    return model


class OnnxModel(Handle[Mode]):
    """A model whose weights are on the server, until Python drops it. `session.load_onnx` makes one."""

    def __init__(self, session: SessionCore[Mode], model: Model, compute_dtype: ComputeDType) -> None:
        self.inputs: Mapping[str, Port] = MappingProxyType(model.inputs)
        """The `dtype` and the `dims` of each, in the model's order."""
        self.outputs: Mapping[str, Port] = MappingProxyType(model.outputs)
        self._session = session
        self._queue = session._queue
        self._model = model
        self._compute_dtype = compute_dtype
        self._weights: dict[str, Tensor[Mode]] = {}
        self._uploaded: weakref.WeakValueDictionary[str, Tensor[Mode]] = weakref.WeakValueDictionary()
        self._built: LRU[Hashable, _Built] = session._program_cache(_PROGRAMS_KEPT)

    @io
    def __call__(self, /, *ordered: Any, **named: Any) -> Steps[dict[str, Tensor[Mode]]]:
        """Queues one run on arrays or tensors, and gives the outputs by name. New dims first build their program.

        If the model's dims or branches depend on what it computes, the call waits for those values.
        """
        given = self._by_name(ordered, named)
        for name in self._model.deciding:
            if isinstance(given[name], Tensor):
                (given[name],) = yield from self._queue.fetch([self._session._own(given[name])._slot])
        call = self._model.call({name: self._checked(name, value) for name, value in given.items()})
        for stage in call:
            if (built := self._built.get(stage.key)) is None:
                built = self._built[stage.key] = yield from self._build(stage)
            arguments = stage.arguments(built.lowered, self._generator)
            stage.finish(built.lowered, {} if arguments is None else (yield from self._run(built, arguments)))
        return {name: PaddedTensor(own) if isinstance(own, Padded) else own for name, own in call.outputs.items()}

    def __repr__(self) -> str:
        return f"<OnnxModel from {', '.join(self.inputs)} to {', '.join(self.outputs)}>"

    def _by_name(self, ordered: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        if len(ordered) == 1 and isinstance(ordered[0], Mapping):
            return self._by_name((), {**ordered[0], **named})
        if len(ordered) > len(self.inputs):
            raise InvalidArguments(f"the model takes {brief(list(self.inputs))}, got {len(ordered)} inputs")
        given = dict(zip(self.inputs, ordered, strict=False))
        for name in given.keys() & named.keys():
            raise InvalidArguments(f"the input {brief(name)} is given twice")
        self._model.check_names([*given, *named])
        return given | named

    def _checked(self, name: str, value: Any) -> Any:
        port = self.inputs[name]
        with onnx.blaming(name):
            if value is None and port.is_optional:
                return None
            if not port.is_sequence:
                return self._as_input(value, port.dtype)
            if not isinstance(value, list | tuple):
                raise InvalidArguments(f"the model takes a list of tensors, got {brief(value)}")
            return [self._as_input(own, port.dtype) for own in value]

    def _as_input(self, value: Any, dtype: DType) -> Array | Tensor[Mode]:
        if not isinstance(value, Tensor):
            array = as_array(value, dtype)
            return convert(as_argument(array, MemoryDesc(array.shape, dtype)), dtype)
        if self._session._own(value).desc != MemoryDesc(value.shape, dtype):
            raise InvalidArguments(f"the model takes a row-major tensor of {dtype}, got {value.desc}")
        return value

    def _build(self, stage: Stage) -> Steps[_Built]:
        lowered = yield Blocking(partial(stage.lower, self._compute_dtype))
        if lowered.is_empty:
            return _Built(lowered, None, None, {}, {})
        uploaded = yield from self._uploaded_once(lowered.constants)
        constants = {argument: uploaded[name] for name, argument in lowered.constant_arguments.items()}
        operation = resolve(lowered.program)
        built = yield from self._session._built_for(operation)
        return _Built(lowered, operation, built.reference, constants, {})

    def _run(self, built: _Built, given: Mapping[str, Any]) -> Steps[dict[str, Array | Tensor[Mode]]]:
        """Queues a stage's program. Waits for it only if the next stage depends on its results' elements."""
        arrays = {argument: value for argument, value in given.items() if _is_small_array(value)}
        if (program := built.programs.get(small := tuple(arrays))) is None:
            assert built.operation and built.reference
            program = BoundProgram(self._session, built.operation, built.reference, built.constants, {}, list(small))
            built.programs[small] = program
        if self._queue.has_full_batches:
            yield from self._queue.send_full_batches()
        tensors = {}
        for argument, value in given.items():
            if argument not in arrays:
                tensors[argument] = value if isinstance(value, Tensor) else (yield from self._upload(value))
        results = program.queue(tensors, arrays).tensors
        if not (fetched := built.lowered.fetched):
            return {**results}
        values = yield from self._queue.fetch([results[argument]._slot for argument in fetched])
        return {**results, **dict(zip(fetched, values, strict=True))}

    def _generator(self) -> np.random.Generator:
        randomness = self._session._randomness
        return np.random.default_rng([randomness.seed, randomness.take()])

    def _uploaded_once(self, arrays: Mapping[str, Array]) -> Steps[dict[str, Tensor[Mode]]]:
        tensors = {}
        for name, array in arrays.items():
            tensor = self._uploaded.get(name)
            tensors[name] = self._uploaded[name] = (yield from self._upload(array)) if tensor is None else tensor
        return tensors

    def _upload(self, array: Array) -> Steps[Tensor[Mode]]:
        queue = self._queue
        tensor = Tensor(self._session, queue.slot(desc := MemoryDesc(array.shape, array.dtype.name)))
        yield from queue.send_full_batches()
        yield from queue.upload(queue.default_stream, tensor._slot, desc, array)
        return tensor


def _is_small_array(value: Any) -> bool:
    """Such an input is copied into the queue. A larger one is sent at once, from where it lies."""
    return not isinstance(value, Tensor) and value.nbytes <= PIECE_BYTES
