"""Runs a model on an engine: holds its weights, and a program for each recent stage and set of input dims."""

from __future__ import annotations

import asyncio
import hashlib
import re
import time
import weakref
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import (
    Busy,
    CallNotFound,
    CheckFailed,
    InvalidArguments,
    OutOfMemory,
    TensorwireError,
)
from tensorwire_engine.core.layout import Dims
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.core.packing import unpack
from tensorwire_engine.onnx import ComputeDType, Lowered, Model, Stage, desc_of
from tensorwire_engine.primitives.contract.operation import resolve
from tensorwire_engine.runtime.cache import Build
from tensorwire_engine.runtime.engine import Engine, built
from tensorwire_engine.runtime.pins import Pin
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.submission import Submission
from tensorwire_engine.runtime.transfers import SMALL_BYTES, Upload
from tensorwire_engine.wire.request import Fetch, Input, Op, Request

from ..accepting import accept
from ..http.inputs import allocate
from ..threads import in_turn, offload, result_of

T = TypeVar("T")
Arrays = Mapping[str, Array]

_PROGRAMS_KEPT = 128
_RETRY_SECONDS = 0.02
"""After a build was refused because the model's other builds and requests hold too many launches."""
_PLACE_IN_THE_PROGRAM = re.compile(r"ops\[\d+\]\S* ")


@dataclass(eq=False)
class _Program:
    """The model lowered for one set of dims. The engine may evict its built primitive; the pin then rebuilds it."""

    lowered: Lowered
    pin: Pin
    request: Request
    """Uploads the inputs, runs the bound call that has the weights, and fetches every output."""


class Prepared(NamedTuple):
    """A program that is ready to run. Hold it only for one request, since it keeps the primitive from being freed."""

    key: Hashable
    lowered: Lowered
    program: _Program | None = None
    """None for a stage that computes nothing."""
    build: Build | None = None


class Runner:
    """Created and loaded on any thread. After that, only the event loop calls it."""

    def __init__(self, model: Model, engine: Engine, compute_dtype: ComputeDType) -> None:
        self.engine = engine
        self._model = model
        self._compute_dtype = compute_dtype
        self._session = Session(engine)
        self._programs: LRU[Hashable, _Program | Lowered | TensorwireError] = LRU(_PROGRAMS_KEPT)
        self._alive: weakref.WeakSet[_Program] = weakref.WeakSet()  # includes evicted ones that are still running
        self._importing = asyncio.Lock()

    def load(self) -> None:
        """Uploads the weights. Blocks."""
        self._upload(self._model.weights)

    def warm_up(self, shapes: Iterable[Mapping[str, Dims]]) -> None:
        """Builds the first programs for these dims. Blocks."""
        stages = (self._model.first_stage(dims, {}) for dims in shapes)
        programs = {stage.key: self._prepare(stage) for stage in stages}
        for key, program in programs.items():
            if isinstance(program, _Program):
                while isinstance((build := self._build(program)).result(), Busy):
                    time.sleep(_RETRY_SECONDS)
                built(build)
            self._programs[key] = program

    def close(self) -> None:
        """Frees the weights and the programs, as soon as the batches that are running let go of them."""
        self._programs.clear()
        self._session.close()

    def check_room(self, size: int) -> None:
        self._session.check_room(size)

    def at_hand(self, arrays: Arrays) -> Prepared | None:
        """The first program for these inputs, if it is built."""
        return self._at_hand(next(iter(self._model.call(arrays))))

    async def prepared(self, arrays: Arrays) -> Prepared:
        """The first program for these inputs, lowered and built if need be. Most models have no other."""
        return await self._making_room(partial(self._prepared, next(iter(self._model.call(arrays)))))

    async def run(self, first: Prepared, arrays: Arrays, wanted: Collection[str]) -> dict[str, Array]:
        """Runs the model's stages. What they pass on goes through the host, so requests share nothing but constants."""
        for stage in (call := self._model.call(arrays)):
            prepared = first if stage.key == first.key else self._at_hand(stage)
            prepared = prepared or await self._making_room(partial(self._prepared, stage))
            if (arguments := stage.arguments(prepared.lowered, np.random.default_rng)) is None:
                await asyncio.sleep(0)  # a loop of such stages must not hold up other requests
                stage.finish(prepared.lowered, {})
            else:
                stage.finish(prepared.lowered, await self._making_room(partial(self._run, prepared, arguments, wanted)))
        return {name: call.outputs[name] for name in wanted}

    def _at_hand(self, stage: Stage) -> Prepared | None:
        program = self._programs.get(stage.key)
        if isinstance(program, Lowered):
            return Prepared(stage.key, program)
        if not isinstance(program, _Program) or not (build := program.pin.build()) or not build.done():
            return None
        return (
            None
            if isinstance(build.result(), TensorwireError)
            else Prepared(stage.key, program.lowered, program, build)
        )

    async def _making_room(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """If memory runs out, frees the constants of the programs for other dims, and tries once more."""
        try:
            return await attempt()
        except OutOfMemory:
            if len(self._programs) <= 1:
                raise
        async with self._importing:
            self._programs.shrink_to(1)
            await in_turn(self, self._free_unused_constants)
        return await attempt()

    async def _prepared(self, stage: Stage) -> Prepared:
        key = stage.key
        async with self._importing:
            if (program := self._programs.get(key)) is None:
                try:
                    program = await in_turn(self, partial(self._prepare, stage))
                except InvalidArguments as error:  # these dims can never work, so the refusal is cached
                    program = error._copy()
                self._programs[key] = program
        if isinstance(program, TensorwireError):
            raise program._copy()
        if isinstance(program, Lowered):
            return Prepared(key, program)
        while isinstance(outcome := await result_of(build := self._build(program)), Busy):
            await asyncio.sleep(_RETRY_SECONDS)
        if isinstance(outcome, TensorwireError):
            self._programs.pop(key)
            raise outcome._copy()
        return Prepared(key, program.lowered, program, build)

    async def _run(self, prepared: Prepared, arrays: Arrays, wanted: Collection[str]) -> dict[str, Array]:
        """`arrays` and the results are keyed by the program's arguments."""
        _, lowered, program, build = prepared
        assert program and build
        session, request = self._session, program.request
        if lowered.is_last and len(wanted) < len(lowered.outputs):
            fetched = tuple(own for own in request.fetch if lowered.outputs[own.name] in wanted)
            request = request.model_copy(update={"fetch": fetched})
        submission = Submission(request, stream=None, builds={program.pin.id: build})
        for array in (arrays[own.name] for own in request.inputs):
            submission.uploads.append(await allocate(session, desc_of(array)))
            await offload(partial(_fill, submission.uploads[-1], array), unless=array.nbytes <= SMALL_BYTES)
        try:
            await accept(session, submission)
        except CallNotFound:
            weights = {argument: name for name, argument in lowered.constant_arguments.items()}
            binding = request.ops[0].model_copy(update={"bind": weights})
            submission.request = request.model_copy(update={"ops": (binding,)})
            await accept(session, submission)
        assert submission.answer
        answer = await result_of(submission.answer)
        if isinstance(answer.error, CheckFailed):
            raise type(answer.error)(_PLACE_IN_THE_PROGRAM.sub("", answer.error.detail))
        results = {}
        for output in answer.checked().outputs:
            raw = await offload(output.read, unless=output.host is not None and output.desc.size_bytes <= SMALL_BYTES)
            results[output.name] = unpack(raw, output.desc)
        return results

    def _build(self, program: _Program) -> Build:
        return program.pin.build() or self._session.build_pinned(program.pin)[0]

    def _prepare(self, stage: Stage) -> _Program | Lowered:
        """Lowers the stage, uploads its constants, and starts the build, unless it computes nothing."""
        if (lowered := stage.lower(self._compute_dtype)).is_empty:
            return lowered
        operation = resolve(lowered.program)
        self._session.check_room_to_build(operation)
        self._free_unused_constants(keep=lowered.constants)
        self._upload({name: array for name, array in lowered.constants.items() if name not in self._session})
        pin = Pin(operation.id_on(self.engine.id), lowered.program.to_json())
        self._session.build_pinned(pin, operation)
        bound = set(lowered.constant_arguments.values())
        varying = {name: name for name in operation.arguments if name not in bound}
        call = hashlib.sha256(repr((pin.id, *lowered.constants)).encode()).hexdigest()  # stages may share a primitive
        request = Request.model_construct(
            inputs=tuple(Input.model_construct(name=name) for name in varying if name not in lowered.outputs),
            ops=(Op.model_construct(primitive=pin.id, call=call, args=varying),),
            fetch=tuple(Fetch.model_construct(name=name) for name in lowered.outputs),
            free=tuple(varying),
        )
        program = _Program(lowered, pin, request)
        self._alive.add(program)
        return program

    def _free_unused_constants(self, keep: Iterable[str] = ()) -> None:
        used = {*keep, *self._model.weights, *(name for program in self._alive for name in program.lowered.constants)}
        # A request frees its inputs and outputs as it is accepted, so the session names nothing but constants.
        for name in self._session.tensors().keys() - used:
            self._session.free(name)

    def _upload(self, arrays: Arrays) -> None:
        uploads = [self._session.upload(desc_of(array)) for array in arrays.values()]
        for upload, array in zip(uploads, arrays.values(), strict=True):
            _fill(upload, array)
        self._session.run(Request(inputs=tuple(Input(name=name) for name in arrays)), uploads, stream=None)


def _fill(upload: Upload, array: Array) -> None:
    upload.fill(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
