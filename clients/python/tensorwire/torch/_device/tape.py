"""The tape of operators that have been called but not yet sent, and the rules for when it is sent."""

from __future__ import annotations

import itertools
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch

from tensorwire_engine.core.errors import Busy, InvalidArguments, TensorwireError, Unavailable

from ..._core.scope import AnyTensor
from .graph import Graph, Kernel, Node, Step
from .memory import LOCK, Contents, Layout, Storage, layout, new_tensor, storage_of
from .server import Server, closed, download

_MOST_OPERATORS = 2**14
"""Keeps a program within the server's default limit on ops."""
_FEW_OPERATORS = 64
_SMALL_BYTES = 2**14
"""The client keeps a copy of contents up to this size."""
_LIBRARIES = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<"

_ORIGIN = attrgetter("origin")
_weak = weakref.ref
_graph_task = torch._C._current_graph_task_id


class NeedsValues(Exception):
    """Code that is being recorded for reuse has asked for a tensor's values."""


Place = tuple[int, int]
"""The serial number of a tape, and the position of a node on it."""


class Tape:
    _serials = itertools.count()

    def __init__(self, is_subgraph: bool = False) -> None:
        self.serial = next(self._serials)
        self.is_subgraph = is_subgraph
        self.inputs: list[weakref.ref[Contents]] = []
        self.layouts: list[Layout] = []
        self.sources: list[Any] = []
        """Each input's tensor on the server, or within a subgraph its values. None if nothing has written it."""
        self.nodes: list[Node] = []
        self.numbers: list[Any] = []
        self.made: list[weakref.ref[Contents]] = []
        """Each result. One that is still alive when the tape is sent becomes an output of the program."""
        self.lines: dict[int, str] = {}
        """Where the user called the nodes that may fail on the server."""
        self.size = 0
        self.has_backward = self.has_stepped = False
        self.first_weight: tuple[str, Contents] | None = None
        """The first use of a parameter. When that recurs, a loop has begun its next iteration."""

    def number_of(self, contents: Contents) -> int:
        """Makes an input of contents that this tape has not met."""
        if contents.tape != self.serial:
            self.sources.append(_values_for_subgraph(contents) if self.is_subgraph else RECORDER.resident(contents))
            self.layouts.append(contents.layout)
            self.inputs.append(_weak(contents))
            contents.tape = self.serial
            contents.index = contents.origin = -len(self.inputs)
        return contents.index

    def graph(self, outputs: Sequence[Contents]) -> Graph:
        indices = tuple([own.index if own.tape == self.serial else self.number_of(own) for own in outputs])
        return Graph(tuple(self.layouts), tuple(self.nodes), indices)

    def outputs(self) -> list[Contents]:
        return list(filter(None, map(_weak.__call__, self.made)))

    def updates(self, outputs: Sequence[Contents]) -> tuple[int, ...]:
        """An output takes the place of the input that it came from, if nothing else can read that any more."""
        is_free = [
            source is not None and held() is None for source, held in zip(self.sources, self.inputs, strict=True)
        ]
        updates = []
        for origin in map(_ORIGIN, outputs):
            if origin and is_free[~origin]:
                is_free[~origin] = False
                updates.append(origin)
            else:
                updates.append(0)
        return tuple(updates)


class Recorder:
    """Records operators on one tape for all threads, and sends it to the current session."""

    def __init__(self) -> None:
        self.tape = Tape()
        self._server: Server | None = None

    @property
    def server(self) -> Server:
        if self._server is None:
            raise InvalidArguments("the device has no open session: call tensorwire.torch.device(session)")
        return self._server

    @property
    def is_connected(self) -> bool:
        return self._server is not None

    def connect(self, server: Server) -> None:
        with LOCK:
            self.flush()
            self._server = server
            server.session._before_close.append(lambda: self._disconnect(server))

    @property
    def last_place(self) -> Place:
        """Of the node that was recorded last. The caller has held `LOCK` since then."""
        return self.tape.serial, len(self.tape.nodes) - 1

    def run(
        self, kernel: Kernel, tensors: Sequence[torch.Tensor], numbers: list[Any], forward: Place | None = None
    ) -> list[torch.Tensor]:
        with LOCK:
            self.cut_before(kernel, tensors)
            return self.record(kernel, tensors, numbers, forward)

    def record(
        self, kernel: Kernel, tensors: Sequence[torch.Tensor], numbers: list[Any], forward: Place | None = None
    ) -> list[torch.Tensor]:
        """Gives the kernel's results, and gives the operands that it writes new contents. The caller holds `LOCK`.

        `forward` is the node whose backward pass this is. Every operator passes through here, so it makes few calls.
        """
        tape = self.tape
        serial, made, read, indices, offsets = tape.serial, tape.made, [], [], []
        for tensor in tensors:
            own = storage_of(tensor).contents
            if own.layout.dtype is not tensor.dtype:
                own = self._reinterpreted(tensor)
                if self.tape is not tape:  # reading the bytes has sent the tape
                    return self.record(kernel, tensors, numbers, forward)
            read.append(own)
            indices.append(own.index if own.tape == serial else tape.number_of(own))
            offsets.append(tensor.storage_offset())
        if kernel.can_fail:
            tape.lines[len(tape.nodes)] = users_line()
        tape.nodes.append((kernel, tuple(indices), forward[1] if forward and forward[0] == serial else None))
        tape.numbers += offsets
        tape.numbers += numbers
        tape.size += kernel.size
        results = []
        for seen in kernel.results:
            own = Contents(seen, serial, len(made))
            made.append(_weak(own))
            results.append(new_tensor(own))
        for place in kernel.written:
            old = read[place]
            own = storage_of(tensors[place]).contents = Contents(old.layout, serial, len(made), old.origin)
            made.append(_weak(own))
        return results

    def cut_before(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> None:
        """Sends the tape where an iteration of the user's loop begins, so that every iteration is the same program.

        It waits for the first operator of the next iteration, since by then the gradients have been dropped.
        """
        tape = self.tape
        if tape.is_subgraph:
            return
        if tape.size > _MOST_OPERATORS:
            self.flush()
        elif _graph_task() >= 0:
            tape.has_backward |= not torch.is_grad_enabled()
        elif tape.has_stepped:
            self.flush()
        elif tape.has_backward:
            if torch.is_grad_enabled() and any(map(_is_weight, tensors)):  # the next micro-batch, not the optimizer
                self.flush()
        elif tape.first_weight is None:
            weights = filter(_is_weight, tensors)
            tape.first_weight = next(((kernel.name, storage_of(own).contents) for own in weights), None)
        elif kernel.name == tape.first_weight[0] and tape.size > _FEW_OPERATORS and not torch.is_grad_enabled():
            recurs = any(storage_of(own).contents is tape.first_weight[1] for own in tensors)
            if recurs:
                self.flush()
                self.cut_before(kernel, tensors)

    def flush(self, sends: bool = True) -> None:
        """Queues the tape as one program. If that cannot be done for now, the tape stays as it is."""
        with LOCK:
            tape = self.tape
            if tape.is_subgraph:
                raise NeedsValues
            tape.has_stepped, tape.first_weight = False, None
            outputs = tape.outputs()
            if not (outputs or any(node[0].has_effect for node in tape.nodes)):
                self.tape = Tape()
                return
            sources, updates = tape.sources, tape.updates(outputs)
            undefined = tuple([~place for place, source in enumerate(sources) if source is None])
            step, inputs = Step(tape.graph(outputs), undefined, updates), [own for own in sources if own is not None]
            try:
                fresh = iter(self.server.run(step, inputs, tape.numbers, tape.lines)())
            except (Busy, Unavailable):
                raise
            except Exception as error:
                self._abandon(error if isinstance(error, TensorwireError) else TensorwireError(repr(error)))
                raise
            self.tape = Tape()
            for contents, index in zip(outputs, updates, strict=True):
                contents.remote = sources[~index] if index else next(fresh)
            self.server.held.add(outputs)
            if sends:
                self.server.send()

    def resident(self, contents: Contents) -> AnyTensor | None:
        """The contents in the current session. They come from another one through the client."""
        server, remote = self._server or self.server, contents.remote
        if error := contents.error or (remote is not None and remote._slot.outcome.error):
            raise error._copy()
        if remote is not None and remote._session is server.session:
            return remote
        host = contents.host if remote is None or contents.host is not None else download(remote, contents.layout.dtype)
        if host is not None:
            contents.remote = server.upload(host)
            server.held.add([contents])
            contents.host = contents.host if host.nbytes <= _SMALL_BYTES else None
        return contents.remote

    def on_host(self, contents: Contents) -> torch.Tensor:
        """The contents on the CPU, which the caller must not change. It waits for them."""
        if contents.host is not None:
            return contents.host
        with LOCK:
            if self.tape.is_subgraph:
                raise NeedsValues
            if contents.tape == self.tape.serial and contents.index >= 0:
                self.flush(sends=False)
            if contents.error:
                raise contents.error._copy()
            own = contents.layout
            host = None if contents.remote is None else download(contents.remote, own.dtype)
            if host is None or host.stride() != own.strides:
                strided = torch.empty_strided(own.shape, own.strides, dtype=own.dtype, device="cpu")
                host = strided.zero_() if host is None else strided.copy_(host)
            if host.nbytes <= _SMALL_BYTES and contents.remote is not None:
                contents.host = host
            return host

    def store(self, storage: Storage, seen: Layout, values: torch.Tensor) -> None:
        """Gives the storage the values of a CPU tensor. Small ones go up when they are first used."""
        contents = Contents(seen)
        with LOCK:
            if seen.span_bytes <= _SMALL_BYTES or not seen.fits_server or self.tape.is_subgraph:
                contents.host = torch.empty_strided(seen.shape, seen.strides, dtype=seen.dtype, device="cpu")
                contents.host.copy_(values.detach())
            else:
                contents.remote = self.server.upload(values.detach().to(seen.dtype).expand(seen.shape).resolve_neg())
                self.server.held.add([contents])
            storage.contents = contents

    @contextmanager
    def recording_on(self, subgraph: Tape) -> Iterator[None]:
        """Records on a tape that is never sent. Autograd stays on this thread, which holds the lock."""
        with LOCK, torch.autograd.set_multithreading_enabled(False):
            outer, self.tape = self.tape, subgraph
            try:
                yield
            finally:
                self.tape = outer

    def _reinterpreted(self, tensor: torch.Tensor) -> Contents:
        """The server cannot read bytes as another dtype, so they pass through the client."""
        storage = storage_of(tensor)
        if storage.contents.is_undefined:
            storage.contents = Contents(layout((storage.nbytes() // tensor.itemsize,), (1,), tensor.dtype))
            return storage.contents
        if storage.nbytes() % tensor.itemsize:
            raise InvalidArguments(f"a storage of {storage.nbytes()} bytes cannot be read as {tensor.dtype}")
        values = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(self.on_host(storage.contents).untyped_storage())
        storage.contents = Contents(layout(values.shape, (1,), tensor.dtype))
        storage.contents.host = values
        return storage.contents

    def _abandon(self, error: TensorwireError) -> None:
        """As when a program fails on the server: what it would update keeps its value, and its outputs are invalid."""
        tape, self.tape = self.tape, Tape()
        tape.first_weight = None
        outputs = tape.outputs()
        for contents, index in zip(outputs, tape.updates(outputs), strict=True):
            if index:
                contents.remote = tape.sources[~index]
                self.server.held.add([contents])
            else:
                contents.error = error._copy()

    def _disconnect(self, server: Server) -> None:
        """Downloads the tensors that Python still holds, so that closing the session loses none of them."""
        with LOCK:
            try:
                self._finish(server)
            except Unavailable:
                raise
            except TensorwireError:  # a failed step has changed no weight
                self._download(server)
                raise
            else:
                self._download(server)
            finally:
                if self._server is server:
                    self._abandon(closed())
                    self._server = None

    def _finish(self, server: Server) -> None:
        if self._server is server:
            self.flush()
        if server.held.alive():
            server.session.wait()

    def _download(self, server: Server) -> None:
        for contents in server.held.alive():
            if (remote := contents.remote) is None or remote._session is not server.session:
                continue
            if error := remote._slot.outcome.error:
                contents.error, contents.host = error, None
            else:
                contents.host = self.on_host(contents)
            contents.remote = None


def _values_for_subgraph(contents: Contents) -> torch.Tensor | None:
    if contents.tape >= 0 or contents.remote is not None:
        raise NeedsValues  # a tensor from outside, which may change before the subgraph is used again
    return contents.host


def _is_weight(tensor: torch.Tensor) -> bool:
    return torch.nn.Parameter in (type(tensor), type(tensor._base))


def users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


RECORDER = Recorder()
