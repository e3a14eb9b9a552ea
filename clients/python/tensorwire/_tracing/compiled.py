"""`session.compile`: runs a function as one program, and reuses its trace for as long as the guards hold."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from types import MethodType
from typing import Any

from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.lru import LRU

from .._core.bound import BoundProgram
from .._core.modes import Handle, Mode
from .._core.session import SessionCore
from .._io.trees import classes_and_keys, flatten
from .._requests.batch import Batch
from .._transport.effects import Steps
from .guards import Contents, is_same_value
from .reads import ReadTracker
from .recording import USE_ASSIGN, Arguments, Recording
from .trace import Trace, as_program

_MOST_TRACES = 256
_TRACES_BEFORE_WARNING = 16


class _GuardedTrace:
    """A recording, the guards that say whether a later call may reuse it, and its program on the server."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, fields: Mapping[str, Any]) -> None:
        self.program: BoundProgram | None = None
        """Set once it is built. The server keeps the program for as long as something holds this."""
        self._statics = _static_parts(arguments)
        tracker = ReadTracker(arguments.session._queue)
        guards = self._guards = tracker.guards
        tracker.add_root(function, "the function")
        for value in self._statics:
            tracker.add_root(value, "an argument")

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                with tracker.watching():
                    result = function(*args, **kwargs)
            finally:
                leak = guards.undo_leaks()
            if leak:
                raise InvalidArguments(f"the compiled function stores a traced tensor in {leak}, {USE_ASSIGN}")
            return result

        self.recording = Recording(watched, arguments, fields)
        for value in self.recording.returned.leaves:  # every call gets these same objects, and may change them
            tracker.add_root(value, "a result")
        for name, getter in self.recording.settings_read:
            guards.add(Contents(name, getter))
        guards.finish(self.recording.captured)

    def failure(self, arguments: Arguments) -> str | None:
        """Why this call, which has the same key, needs a new trace. None if it does not."""
        if not all(map(is_same_value, _static_parts(arguments), self._statics)):
            return "an argument is another object"
        return self.recording.mismatch(arguments) or self._guards.failure()


def _static_parts(arguments: Arguments) -> list[Any]:
    return [*arguments.statics.values(), *classes_and_keys(arguments.structure)]


class Compiled(Handle[Mode]):
    """What `Session.compile` returns. Call it as you would the function. In an async session, await the call."""

    def __init__(self, session: SessionCore[Mode], function: Callable[..., Any], fields: Mapping[str, Any]) -> None:
        if not callable(function):
            raise InvalidArguments(f"compile takes a function, got {brief(function)}")
        functools.update_wrapper(self, function, updated=())
        self._session = session
        self._queue = session._queue
        self._function = function
        self._fields = fields
        self._lock = threading.Lock()
        self._traces: LRU[Hashable, _GuardedTrace] = session._program_cache(_MOST_TRACES)
        self._call_count = self._trace_count = 0
        self._last: Batch | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(scope := self._session._scope, Trace):
            return self._queue.driver.run(self._call(Arguments(self._session, *flatten((args, kwargs)))))
        body = functools.partial(self._function, *args, **kwargs)
        return as_program(scope, body, **self._fields) if self._fields else body()

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<Compiled {getattr(self._function, '__qualname__', self._function)}>"

    def _call(self, arguments: Arguments) -> Steps[Any]:
        queue = self._queue
        # Each call stays queued until the next one, so that reading its result at once costs no second request.
        if self._last and not self._last.is_done:
            yield from queue.send_ahead(self._last)
        if queue.has_full_batches:
            yield from queue.send_full_batches()
        trace, replaced = self._trace_for(arguments)
        if trace.program is None:
            built = yield from self._session._built_for(trace.recording.operation)
            trace.program = trace.recording.bind(self._session, built.reference)
        del replaced  # held until now, so that an identical trace finds its program still built
        result, self._last = trace.recording.queue(trace.program, arguments)
        return result

    def _trace_for(self, arguments: Arguments) -> tuple[_GuardedTrace, _GuardedTrace | None]:
        """A trace that is valid for this call, and the stale one that it replaces, if any."""
        with self._lock:
            self._call_count += 1
            cached = self._traces.get(arguments.key)
            reason = cached.failure(arguments) if cached else "an argument's dims, dtype or value changed"
            if cached and not reason:
                return cached, None
            trace = self._traces[arguments.key] = _GuardedTrace(self._function, arguments, self._fields)
            self._trace_count += 1
            if self._trace_count == _TRACES_BEFORE_WARNING and self._call_count < 2 * self._trace_count:
                fault = f"{self} was traced {self._trace_count} times in {self._call_count} calls, now because {reason}"
                remedy = "Pass what changes as an argument: a tensor, an array, a float, or np.int64 for a whole number"
                warnings.warn(f"{fault}. {remedy}", RuntimeWarning, stacklevel=5)
            return trace, cached
