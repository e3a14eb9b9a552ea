"""Holds a model's tensors on an engine, and runs its programs as bound calls."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorwire_engine.core.conversion import convert_input
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import Busy, CallNotFound, InvalidArguments
from tensorwire_engine.core.layout import Dims
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.core.packing import unpack
from tensorwire_engine.huggingface.network import ADAPTER_PREFIX, Network, Weight
from tensorwire_engine.huggingface.quantization import quantizer
from tensorwire_engine.primitives import Fill
from tensorwire_engine.primitives.contract.operation import Operation, resolve
from tensorwire_engine.programs.builder import Symbol
from tensorwire_engine.runtime.cache import Build
from tensorwire_engine.runtime.engine import Engine, built
from tensorwire_engine.runtime.job import Answer
from tensorwire_engine.runtime.pins import Pin
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.runtime.submission import Submission
from tensorwire_engine.runtime.transfers import Upload
from tensorwire_engine.wire.request import Fetch, Input, Op, Request

_PROGRAMS_KEPT = 256
_RETRY_SECONDS = 0.02
_calls = itertools.count()


class Program(NamedTuple):
    """Every argument has the tensor of its own name, except for an adapter's weights."""

    pin: Pin
    op: Op
    """Names the arguments that change with every run."""
    bound: dict[str, str]

    @classmethod
    def of(cls, net: Network, outputs: Mapping[str, Symbol], engine: Engine, adapter_prefix: str = "") -> Program:
        program = net.builder.program(outputs)
        operation = resolve(program)
        bound = {name: name for name in (*program.constants, *program.updates)}
        bound |= {name: adapter_prefix + name for name in program.constants if name.startswith(ADAPTER_PREFIX)}
        pin = Pin(operation.id_on(engine.id), program.to_json())
        args = {name: name for name in operation.arguments if name not in bound}
        return cls(pin, Op.model_construct(primitive=pin.id, call=f"call{next(_calls)}", args=args), bound)

    def on(self, tensors: Mapping[str, str]) -> Program:
        """With other tensors for some of the arguments that are not bound."""
        args = {name: tensors.get(name, name) for name in self.op.args}
        return Program(self.pin, Op(primitive=self.op.primitive, call=self.op.call, args=args), self.bound)


class Runner:
    """Its methods block. Requests run in the order in which they are started."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._session = Session(engine)
        self._programs: LRU[Hashable, Program] = LRU(_PROGRAMS_KEPT)

    def close(self) -> None:
        self._programs.clear()
        self._session.close()

    def load(self, weights: Mapping[str, Weight], prefix: str = "") -> None:
        """The host holds one of the checkpoint's tensors at a time."""
        for name, weight in weights.items():
            try:
                upload = self._upload(weight.desc, (convert_input(own, weight.desc.dtype) for own in weight.read()))
            except InvalidArguments as error:
                raise InvalidArguments(f"the tensor {name}: {error.detail}") from None
            if weight.bits:
                operation = quantizer(weight.desc, weight.bits)
                self._run_once(operation, {own: f"{prefix}{name}.{own}" for own in operation.written}, matrix=upload)
            else:
                self._session.run(Request(inputs=(Input(name=prefix + name),)), [upload], stream=None)

    def allocate(self, name: str, desc: MemoryDesc) -> None:
        self._run_once(resolve(Fill(value=0, dst=desc)), {"dst": name})

    def free(self, prefix: str) -> None:
        names = tuple(name for name in self._session.tensors() if name.startswith(prefix))
        self._session.run(Request.model_construct(free=names), stream=None)

    def program(self, key: Hashable, write: Callable[[], Program]) -> Program:
        return self._programs.get_or_make(key, write)

    def start(
        self,
        programs: Sequence[Program],
        inputs: Mapping[str, Array],
        fetch: Collection[str],
        launched: threading.Event | None = None,
    ) -> Future[Answer]:
        """Builds the programs if need be, and queues them. Their inputs and outputs stay in the session."""
        request = Request(
            inputs=tuple(map(_input, inputs)), ops=tuple(own.op for own in programs), fetch=tuple(map(_fetch, fetch))
        )
        builds = {id: self._build(pin) for id, pin in {own.pin.id: own.pin for own in programs}.items()}
        uploads = [self._upload(_desc(own.shape, own.dtype), [own]) for own in inputs.values()]
        submission = Submission(request, uploads, builds=builds, is_state_expendable=True, launched=launched)
        try:
            return self._accept(submission)
        except CallNotFound:
            ops = tuple(program.op.model_copy(update={"bind": program.bound}) for program in programs)
            submission.request = request.model_copy(update={"ops": ops})
            return self._accept(submission)

    def _build(self, pin: Pin) -> Build:
        while isinstance((build := pin.build() or self._session.build_pinned(pin)[0]).result(), Busy):
            time.sleep(_RETRY_SECONDS)
        built(build)
        return build

    def _accept(self, submission: Submission) -> Future[Answer]:
        while blocker := self._session.try_accept(submission):
            blocker.result()
        assert submission.answer
        return submission.answer

    def _run_once(self, operation: Operation, outputs: dict[str, str], **uploads: Upload) -> None:
        op = Op(primitive=operation.descriptor.to_json(), args={name: name for name in uploads} | outputs)
        request = Request(inputs=tuple(Input(name=name) for name in uploads), ops=(op,), free=tuple(uploads))
        self._session.run(request, list(uploads.values()), stream=None)

    def _upload(self, desc: MemoryDesc, pieces: Iterable[Array]) -> Upload:
        upload = self._session.upload(desc)
        for piece in pieces:
            upload.fill(np.ascontiguousarray(piece).reshape(-1).view(np.uint8))
        return upload


def outputs_of(answer: Future[Answer]) -> dict[str, Array]:
    """Waits for a request that `start` has queued."""
    return {own.name: unpack(own.read(), own.desc) for own in answer.result().checked().outputs}


# Every step needs these again, and they are slow to make.
@lru_cache(_PROGRAMS_KEPT)
def _input(name: str) -> Input:
    return Input(name=name)


@lru_cache(_PROGRAMS_KEPT)
def _fetch(name: str) -> Fetch:
    return Fetch(name=name)


@lru_cache(_PROGRAMS_KEPT)
def _desc(dims: Dims, dtype: np.dtype[Any]) -> MemoryDesc:
    return MemoryDesc(dims, dtype.name)
