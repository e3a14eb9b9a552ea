"""`Session`: the SDK's entry point to a session on a server."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

from numpy.typing import DTypeLike

from tensorwire_engine.core.dtypes import Array, DType, nearest_dtype
from tensorwire_engine.core.errors import InvalidArguments, TensorNotFound, TensorwireError, Unavailable, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.programs.kinds import parse_descriptor
from tensorwire_engine.programs.model import Program
from tensorwire_engine.wire.request import check_name

from .._core.modes import TRACE, Async, Mode, Sync, io, refuse_in_trace
from .._core.primitive import Primitive, build
from .._core.scope import Scope
from .._core.session import SessionCore
from .._core.stream import Stream, state_of
from .._core.tensor import Tensor
from .._io.arrays import as_array
from .._requests.heartbeat import Heartbeat
from .._requests.queue import UNNAMED, Queue
from .._tracing.compiled import Compiled
from .._tracing.eager import Eager
from .._transport.effects import Blocking, Call, Steps, disconnect
from .._transport.reply import described
from .._transport.retry import Endpoint
from . import checkpoint as _checkpoint
from .optimizer_state import name_all_state
from .profile import Profile

if TYPE_CHECKING:
    from .onnx import OnnxModel


class Session(SessionCore[Mode]):
    """Tensors and streams on one engine of a server. `connect` makes one; any number of threads may share it."""

    def __init__(self, queue: Queue, opened: Mapping[str, Any], keep: bool, stop_server: Callable[[], None]) -> None:
        super().__init__(queue)
        self.id: str = opened["id"]
        self.engine: str = opened["engine"]
        self._keep = keep
        self._group: object = None
        """What `form_group` knows of the group that it has put this session in, until the session leaves that."""
        self._before_close: list[Callable[[], None]] = []
        """Blocking callbacks that still need the server, such as one that downloads trained weights."""
        self._heartbeat = Heartbeat(queue, opened["ttl_seconds"], keep, stop_server)
        weakref.finalize(self, self._heartbeat.dismiss)

    @io
    def upload(
        self,
        values: Any,
        *,
        dtype: DType | DTypeLike | None = None,
        format: str | None = None,
        name: str | None = None,
        stream: Stream[Mode] | None = None,
    ) -> Steps[Tensor[Mode]]:
        """Makes a tensor of an array, a list, a scalar or anything with DLPack, which may be refilled at once.

        It is stored as `dtype`, or else the nearest one to its own, and in the layout `format`, or else row-major.
        With a `name`, it replaces any tensor of that name, and lasts until it is freed.
        """
        stream_state = state_of(stream, self)
        stored = None if dtype is None else DType(dtype)  # type: ignore[arg-type]
        array = as_array(values, stored)
        if stored is DType.BOOL:  # NumPy and PyTorch agree on what this means
            array = array.astype(bool, copy=False)
        desc = MemoryDesc(array.shape, stored or nearest_dtype(array.dtype), format)
        tensor = Tensor(self, self._queue.slot(desc, name))
        yield from self._queue.send_full_batches()
        yield from self._queue.upload(stream_state, tensor._slot, desc, array)
        return tensor

    @io
    def fetch(self, *tensors: Tensor[Mode], stream: Stream[Mode] | None = None) -> Steps[list[Array]]:
        """What `numpy()` gives for each of these, in one round trip.

        On an idle `stream`, it waits for these values alone, and not for the work that was queued after them.
        """
        slots = [self._own(tensor)._slot for tensor in tensors]
        stream_state = None if stream is None else state_of(stream, self)
        return (yield from self._queue.fetch(slots, stream_state)) if slots else []

    @io
    def primitive(self, descriptor: Descriptor | Mapping[str, Any]) -> Steps[Primitive[Mode]]:
        """Builds a primitive on the session's engine. Each descriptor costs one request, the first time."""
        if not isinstance(descriptor, Descriptor):
            descriptor = parse_descriptor(descriptor)
        return (yield from build(self, descriptor))

    @overload
    def compile(
        self, function: Callable[..., Any], /, *, compute_dtype: Literal["bf16", "f16"] | None = None, fuse: bool = True
    ) -> Compiled[Mode]: ...
    @overload
    def compile(
        self, /, *, compute_dtype: Literal["bf16", "f16"] | None = None, fuse: bool = True
    ) -> Callable[[Callable[..., Any]], Compiled[Mode]]: ...
    def compile(self, function: Any = None, /, *, compute_dtype: Any = None, fuse: bool = True) -> Any:
        """Makes one program of a function's ops, so that each call is one op. It also serves as a decorator.

        Tensors, arrays and floats among the arguments are the program's inputs. The function is traced again for new
        dims or dtypes, for another value of any other argument, and unless guards prove that nothing else which it
        reads has changed.
        """
        if function is None:
            return partial(self.compile, compute_dtype=compute_dtype, fuse=fuse)
        fields = Program(compute_dtype=compute_dtype, fuse=fuse).to_json()
        return Compiled(self, function, {name: fields[name] for name in ("compute_dtype", "fuse") if name in fields})

    @io
    def tensor(self, name: str) -> Steps[Tensor[Mode]]:
        """The tensor of this name, whichever client made it."""
        tensors = yield from self._named_tensors()
        if name not in tensors:
            raise TensorNotFound(f"there is no tensor {brief(name)}; there are {brief(list(tensors))}")
        return tensors[name]

    @io
    def tensors(self) -> Steps[dict[str, Tensor[Mode]]]:
        """Every tensor that has a name."""
        return (yield from self._named_tensors())

    @io
    def save(
        self,
        path: str | os.PathLike[str],
        tensors: Mapping[str, Tensor[Mode]] | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> Steps[None]:
        """Writes `tensors`, or else all that have a name, and the state of dropout, as one safetensors file.

        The file shows one moment of the session. It takes the place of `path` only when it is whole and on disk.
        """
        yield from _checkpoint.save(self, path, tensors, metadata)

    @io
    def load(self, path: str | os.PathLike[str]) -> Steps[_checkpoint.Checkpoint[Mode]]:
        """Loads all of a safetensors file, or nothing. Gives a dict of its tensors, which also has its `metadata`.

        Each replaces any tensor of its name, for every handle to it. A file from `save` also restores dropout,
        and is checked against its checksums.
        """
        return (yield from _checkpoint.load(self, path))

    def seed(self, seed: int) -> None:
        """Starts dropout's draws anew from this seed. Until then, each session has a random one."""
        refuse_in_trace(self, "seed()")
        self._randomness.reset(seed)

    def profile(self) -> Profile[Mode]:
        """Times the ops that are queued inside its `with` block, each step of a program apart."""
        return Profile(self._queue)

    @io
    def stream(self, name: str) -> Steps[Stream[Mode]]:
        """Makes the stream, or finds it. Give it to a primitive as its first argument."""
        if check_name(name) not in self._queue.streams:
            stream = yield from self._queue.endpoint.ask("PUT", f"{self._queue.path}/streams/{name}")
            self._queue.stream(name).catch_up(stream)
        return Stream(self, name)

    @io
    def join_group(
        self, name: str, *, rank: int, size: int, timeout_seconds: float = 60, vote: bool = True
    ) -> Steps[None]:
        """Leaves any other group, and returns when all the members have joined this one.

        It is for a process for each member. One process that holds all the sessions calls `form_group`.
        With `vote`, a program that has collectives updates its tensors on every member or on none.
        """
        yield from self._join(name=name, rank=rank, size=size, timeout_seconds=timeout_seconds, vote=vote)
        yield from self._await_group(is_complete=False)

    @io
    def leave_group(self) -> Steps[None]:
        """Breaks the session's group, if it has one. Unfinished collectives fail on every member."""
        yield from self._leave(self._queue.endpoint.retry_seconds)

    @io
    def load_onnx(self, /, path: str | os.PathLike[str], **options: Any) -> Steps[OnnxModel[Mode]]:
        """Imports an ONNX model and uploads its weights. Needs the extra `onnx`."""
        from .onnx import load

        return (yield from load(self, path, **options))

    @io
    def flush(self) -> Steps[None]:
        """Sends what is queued on every stream, and returns while the server works on it."""
        yield from self._queue.hand_over(list(self._queue.streams.values()))

    @io
    def wait(self) -> Steps[None]:
        """Returns when all that is queued has run, or raises the first failure."""
        yield from self._queue.wait(list(self._queue.streams.values()))
        self._queue.sender.report_unseen()

    @io
    def cancel(self) -> Steps[None]:
        """What `Stream.cancel` does, on every stream."""
        yield from self._queue.cancel(list(self._queue.streams.values()))

    @io
    def close(self) -> Steps[None]:
        """Ends the session. One that is kept runs what is queued, and goes on with its named tensors."""
        yield from self._close(finish_work=True)

    def __enter__(self: Session[Sync]) -> Session[Sync]:
        if not self._queue.driver.blocks:
            raise TypeError("an async session needs `async with`")
        return self

    def __exit__(self: Session[Sync], kind: type[BaseException] | None, *_: object) -> None:
        self._queue.driver.run(self._close(finish_work=kind is None or issubclass(kind, Exception)))

    async def __aenter__(self: Session[Async]) -> Session[Async]:
        if self._queue.driver.blocks:
            raise TypeError("`async with` needs a session from connect_async")
        return self

    async def __aexit__(self: Session[Async], kind: type[BaseException] | None, *_: object) -> None:
        await self._queue.driver.run(self._close(finish_work=kind is None or issubclass(kind, Exception)))

    def __repr__(self) -> str:
        return f"<Session on {self.engine} at {self._queue.driver.address.url}>"

    @property
    def _scope(self) -> Scope:
        trace = TRACE.get()
        if trace and trace.session is not self:
            raise InvalidArguments("a traced function can use the tensors of one session only")
        return trace or Eager(self)

    def _join(self, **fields: object) -> Steps[None]:
        queue = self._queue
        yield from queue.wait([queue.default_stream])  # queued collectives belong to the old group
        self._group = None
        yield from queue.endpoint.ask("PUT", f"{queue.path}/group", fields)

    def _await_group(self, is_complete: bool) -> Steps[None]:
        call = Call("POST", f"{self._queue.path}/group/wait{'?complete=true' * is_complete}", {})
        yield from self._queue.endpoint.exchange(call, is_replayed=True)

    def _leave(self, retry_seconds: float) -> Steps[None]:
        self._group = None
        yield from Endpoint(retry_seconds).ask("DELETE", f"{self._queue.path}/group")

    def _named_tensors(self) -> Steps[dict[str, Tensor[Mode]]]:
        yield from self._queue.flush(list(self._queue.streams.values()))
        listing = yield from self._queue.endpoint.ask("GET", f"{self._queue.path}/tensors")
        self._state_names.listed = {entry["name"]: described(entry) for entry in listing["tensors"]}
        return {
            entry["name"]: Tensor(self, self._queue.found(entry["name"], described(entry)))
            for entry in listing["tensors"]
            if not entry["name"].startswith(UNNAMED)
        }

    def _close(self, finish_work: bool) -> Steps[None]:
        queue = self._queue
        if queue.driver.is_closed or queue.driver.is_inherited:
            return
        try:
            with suppress(Unavailable):  # for whatever needs the server to raise
                yield from queue.await_labelled() if finish_work else ()
            self._run_before_close()
        except BaseException:
            yield from self._let_go()
            raise
        if queue.driver.is_closed:  # a trainer has found its server lost
            return
        try:
            if self._keep:
                name_all_state(self)
                streams = [stream for stream in queue.streams.values() if stream.last]
                if finish_work:
                    yield from queue.wait(streams)
                elif queue.driver.blocks:  # the heartbeat sends the queue, and gives up after a few seconds
                    yield Blocking(self._heartbeat.finish)
                else:
                    yield from queue.flush(streams)
            if finish_work:
                yield from queue.finish_labelled()
        except TensorwireError:
            yield from self._let_go()
            raise
        yield from self._let_go()

    def _run_before_close(self) -> None:
        """Runs every callback, the newest first, even if one raises."""
        with ExitStack() as callbacks:
            while self._before_close:
                callbacks.callback(self._before_close.pop(0))

    def _let_go(self) -> Steps[None]:
        yield from disconnect()
        yield Blocking(self._heartbeat.finish)
