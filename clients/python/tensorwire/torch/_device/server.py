"""The device's side of a session: transfers, and a built program for each graph that has been recorded."""

from __future__ import annotations

import re
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import Cancelled, InvalidArguments, brief
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.programs import functions as F

from ..._core.bound import BoundProgram
from ..._core.modes import TRACE
from ..._core.scope import AnyTensor
from ..._core.tensor import Tensor
from ..._io.arrays import as_array
from ..._io.chunks import PIECE_BYTES
from ..._requests.batch import Batch
from ..._session.session import Session
from ..._tracing.eager import Eager
from .._dtypes import stored_as, to_torch
from .._math_mode import math_mode
from .._progress import progress
from .._values import Constants, Value
from .feeding import FIXED, Feeding
from .graph import DeviceTrace, Graph, GraphWriter, Step, zeros
from .memory import Contents
from .pieces import Cutter, Piece

_MOST_PROGRAMS = 256
_MOST_PIECES = 1024
"""A token of `generate()` has about four of its own."""
_MOST_COPIED_BYTES = 2**27
"""A larger upload is sent from where it lies, which waits for the work before it."""
_SMALL_OUTPUT_BYTES = 2**14
_OP_IN_PROGRAM = re.compile(r"ops\[(\d+)\]\S*: .*?ops\[(\d+)\]\S*: ")
"""The server names the call in its request, and then the op in the call's program."""


class _Program(NamedTuple):
    bound: BoundProgram
    inputs: list[str]
    """The name of each input that is defined."""
    outputs: list[str]
    """The name of each output that is no update."""
    feeds: dict[str, DType]
    """The inputs that hold the changing numbers, once in each dtype that is needed."""
    numbers: Feeding
    starts: list[tuple[int, int]]
    fetches: bool


_Programs = LRU[tuple[Step, str], _Program]
_Culprits = dict[int, Callable[[int], str]]
"""For each call by its position in a request, a function that names the operator behind an op of its program."""


class _Call(NamedTuple):
    program: _Program
    arrays: dict[str, Array]
    culprit: Callable[[int], str]

    def queue(
        self, inputs: Sequence[AnyTensor], batches: dict[Batch, _Culprits], is_last: bool = True
    ) -> list[AnyTensor]:
        """The calls of one tape share `batches`, and go in one request where the server's limits allow."""
        program, culprits = self.program, _Culprits()
        tensors = dict(zip(program.inputs, inputs, strict=True))
        label = partial(_explained, culprits)
        run = program.bound.queue(
            tensors, self.arrays, fetch=is_last and program.fetches, label=label if is_last else None
        )
        culprits |= batches.get(run.batch, {}) | {len(run.batch.ops) - 1: self.culprit}
        batches[run.batch], run.batch.label = culprits, label
        return [run.tensors[name] for name in program.outputs]


class _Held:
    """Weak references to contents. A `WeakSet` would run Python for each of a step's hundreds of new and dead ones."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Contents]] = []
        self._limit = 0

    def add(self, contents: Iterable[Contents]) -> None:
        self._references += map(weakref.ref, contents)
        if len(self._references) > self._limit:
            self._references = list(map(weakref.ref, self.alive()))
            self._limit = 4 * len(self._references)

    def alive(self) -> list[Contents]:
        return list(filter(None, map(weakref.ref.__call__, self._references)))


class Server:
    def __init__(self, session: Session) -> None:
        if not (isinstance(session, Session) and session._queue.driver.blocks):
            raise InvalidArguments(f"needs a session from tensorwire.connect, got {brief(session)}")
        self.session = session
        self.constants = Constants(session)
        self.held = _Held()
        """The live contents that have been on this server."""
        self._queue = session._queue
        self._programs: _Programs = session._program_cache(_MOST_PROGRAMS)
        self._pieces: _Programs = session._program_cache(_MOST_PIECES)
        """Apart, so that a long generation does not evict the training step."""
        self._cutter = Cutter()

    def trace(self) -> DeviceTrace:
        return DeviceTrace(Eager(self.session))

    def upload(self, values: torch.Tensor) -> AnyTensor:
        """Does not wait for the server. The caller may change `values` at once."""
        queue, dtype = self._queue, stored_as(values.dtype)
        array = as_array(values, dtype)
        if array.nbytes > _MOST_COPIED_BYTES:
            return self.session.upload(array, dtype=dtype)
        tensor = Tensor(self.session, queue.slot(desc := MemoryDesc(array.shape, dtype)))
        queue.upload_copy(queue.default_stream, tensor._slot, desc, array)
        if (array.nbytes > PIECE_BYTES or queue.has_full_batches) and queue.default_stream.last:
            queue.driver.run(queue.send_ahead(queue.default_stream.last))
        return tensor

    def run(
        self, step: Step, inputs: Sequence[AnyTensor], numbers: Sequence[float], lines: Mapping[int, str]
    ) -> Callable[[], list[AnyTensor]]:
        """Builds the step's programs if need be. Gives a function that queues them, and gives the new tensors."""
        program = self._programs.get((step, math_mode()))
        if program is None and (pieces := self._cutter.pieces(step, numbers, lines)):
            found = ((self._pieces.get((own.step, math_mode())), own) for own in pieces)
            calls = [self._call(known, self._pieces, own.step, own.numbers, own.lines) for known, own in found]
            return partial(_queue_pieces, step, inputs, pieces, calls)
        return partial(self._call(program, self._programs, step, numbers, lines).queue, inputs, {})

    def send(self) -> None:
        """Sends what is queued without waiting for it, and raises any failure that has arrived."""
        if last := self._queue.default_stream.last:
            self._queue.driver.run(self._queue.send_ahead(last))
        self._queue.sender.report_unseen()

    def _call(
        self,
        program: _Program | None,
        programs: _Programs,
        step: Step,
        numbers: Sequence[float],
        lines: Mapping[int, str],
    ) -> _Call:
        """`program` is the step's entry in `programs`. It is replaced if other numbers are built into it."""
        reals = np.array(numbers, np.float64)
        if program is None or not program.numbers.fits(reals):
            feeding = (
                program.numbers.widened(reals) if program else Feeding.first(reals, _expected_to_change(step.graph))
            )
            program = programs[step, math_mode()] = self._build(step, numbers, feeding)
        fed = program.numbers.fed(reals)
        with np.errstate(all="ignore"):  # each number is read in one dtype, and need not fit the others
            arrays = {name: fed.astype(dtype.numpy) for name, dtype in program.feeds.items()}
        return _Call(program, arrays, partial(_failed_operator, step.graph, program.starts, lines))

    def _build(self, step: Step, numbers: Sequence[float], feeding: Feeding) -> _Program:
        trace, constants, graph = self.trace(), self.constants, step.graph
        feeds: dict[str, DType] = {}
        symbols = {
            ~place: trace.input(own.desc) for place, own in enumerate(graph.inputs) if ~place not in step.undefined
        }

        @cache
        def feed(dtype: DType) -> Value:
            tensor = trace.input(MemoryDesc([feeding.count], dtype))
            feeds[tensor._symbol.name] = dtype
            return Value(constants, tensor)

        @cache
        def fed_number(slot: int, dtype: DType) -> Value:
            return F.reshape(F.slice_axis(feed(dtype), 0, slot, slot + 1), ())

        def number(position: int, dtype: DType) -> Any:
            slot = feeding.slots[position]
            if slot == FIXED:
                return numbers[position]
            token = TRACE.set(trace)  # the kernel may be writing a nested program, but later ones share this value
            try:
                return fed_number(int(slot), dtype)
            finally:
                TRACE.reset(token)

        writer = GraphWriter(graph, number)

        def body() -> list[AnyTensor]:
            for place, own in enumerate(graph.inputs):
                writer.bind(~place, Value(constants, symbols[~place]) if ~place in symbols else zeros(constants, own))
            writer.write()
            outputs = [F.detach(writer.value(index).tensor) for index in graph.outputs]  # so that all are distinct
            for index, output in zip(step.updates, outputs, strict=True):
                if index:
                    trace.update(symbols[index], output)
            return [output for index, output in zip(step.updates, outputs, strict=True) if not index]

        with progress("building the program", True), torch._C.DisableTorchFunction():
            outputs = list(trace.returned(trace.call(body)).names.values())
            held = {name: source for name, source in trace.sources.items() if isinstance(source, Tensor)}
            operation = trace.operation(constants=held, math_mode=math_mode())
            trace.release()
            built = self._queue.driver.run(self.session._built_for(operation))
        bound = BoundProgram(self.session, operation, built.reference, held, {}, list(feeds))
        fetches = sum(desc.size_bytes for desc in operation.outputs.values()) <= _SMALL_OUTPUT_BYTES
        inputs = [tensor._symbol.name for tensor in symbols.values()]
        return _Program(bound, inputs, outputs, feeds, feeding, writer.starts, fetches)


def _queue_pieces(step: Step, inputs: Sequence[AnyTensor], pieces: list[Piece], calls: list[_Call]) -> list[AnyTensor]:
    defined = [~place for place in range(len(step.graph.inputs)) if ~place not in step.undefined]
    tensors, batches = dict(zip(defined, inputs, strict=True)), dict[Batch, _Culprits]()
    for piece, call in zip(pieces, calls, strict=True):
        results = call.queue([tensors[index] for index in piece.inputs], batches, piece is pieces[-1])
        tensors.update(zip(piece.outputs, results, strict=True))
    return [tensors[index] for index in step.graph.outputs]


def download(tensor: AnyTensor, dtype: torch.dtype) -> torch.Tensor:
    """Waits for the tensor, and raises the failure of any program before it."""
    queue = tensor._queue
    if queue.driver.is_closed:
        raise closed()
    try:
        return to_torch(queue.driver.run(queue.fetch([tensor._slot]))[0], dtype)
    finally:
        queue.sender.report_unseen()


def closed() -> Cancelled:
    return Cancelled("this tensor's session was closed before the tensor could be downloaded")


def _expected_to_change(graph: Graph) -> Array:
    flags: list[bool] = []
    for kernel, indices, _ in graph.nodes:
        flags += [False] * len(indices) + [kernel.feeds_numbers] * kernel.number_count + [True] * kernel.seed_count
    return np.array(flags, bool)


def _failed_operator(graph: Graph, starts: list[tuple[int, int]], lines: Mapping[int, str], op: int) -> str:
    _, node = starts[bisect_right(starts, (op, len(graph.nodes))) - 1]
    return graph.nodes[node][0].name + lines.get(node, "")


def _explained(culprits: _Culprits, detail: str) -> str:
    """Words the server's error in terms of PyTorch's operators and the user's lines."""
    consequence = "The operations that were sent with it have had no effect"
    if not ((found := _OP_IN_PROGRAM.match(detail)) and (culprit := culprits.get(int(found[1])))):
        return f"operations on the device failed: {detail}. They have had no effect"
    return f"{culprit(int(found[2]))} failed: {detail[found.end() :]}. {consequence}"
