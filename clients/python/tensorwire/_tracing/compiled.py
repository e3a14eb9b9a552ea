"""`session.compile`: a function that is traced once for each kind of call, and then runs as one op."""

from __future__ import annotations

import functools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any

from tensorwire_engine.core.errors import InvalidArguments, brief

from .._core.modes import Handle, Mode
from .._requests.batch import Batch
from .._transport.effects import Steps
from .recording import Arguments, Recording
from .trace import Trace, as_program

if TYPE_CHECKING:
    from .._session.session import Session

_MOST_RECORDINGS = 256
_TRACES_BEFORE_WARNING = 16


class Compiled(Handle[Mode]):
    """What `Session.compile` gives. Call it as the function; in an async session, await that."""

    def __init__(self, session: Session[Mode], function: Callable[..., Any], fields: Mapping[str, Any]) -> None:
        if not callable(function):
            raise InvalidArguments(f"compile takes a function, got {brief(function)}")
        functools.update_wrapper(self, function, updated=())
        self._session = session
        self._queue = session._queue
        self._function = function
        self._fields = fields
        self._lock = threading.Lock()
        self._recordings: OrderedDict[object, Recording] = OrderedDict()
        self._calls = self._traces = 0
        self._last: Batch | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(scope := self._session._scope, Trace):
            return self._queue.driver.run(self._call(Arguments(self._session, args, kwargs)))
        body = functools.partial(self._function, *args, **kwargs)
        return as_program(scope, body, **self._fields) if self._fields else body()

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<Compiled {getattr(self._function, '__qualname__', self._function)}>"

    def _call(self, arguments: Arguments) -> Steps[Any]:
        queue = self._queue
        # A call waits for the next, so that a result which is read at once comes back with the same request.
        if self._last and not self._last.is_done:
            yield from queue.courier.deliver(self._last, wait=False)
            queue.courier.report_lane(self._last.lane)
        yield from queue.send_full_batches()
        recording = self._recording(arguments)
        built = yield from self._session._built_for(recording.operation)
        result, self._last = recording.queue(built.reference, arguments)
        return result

    def _recording(self, arguments: Arguments) -> Recording:
        with self._lock:
            self._calls += 1
            recording = self._recordings.get(arguments.key)
            if change := recording.change(arguments) if recording else "an argument's dims, dtype or value":
                recording = self._recordings[arguments.key] = Recording(self._function, arguments, self._fields)
                self._count_trace(change)
            self._recordings.move_to_end(arguments.key)
            if len(self._recordings) > _MOST_RECORDINGS:
                self._recordings.popitem(last=False)
        assert recording
        return recording

    def _count_trace(self, change: str) -> None:
        self._traces += 1
        if self._traces == _TRACES_BEFORE_WARNING and self._calls < 2 * self._traces:
            fault = f"{self} was traced {self._traces} times in {self._calls} calls, now because {change} changed"
            remedy = "Pass what changes as an argument: a tensor, an array, a float, or np.int64 for a whole number"
            warnings.warn(f"{fault}. {remedy}", RuntimeWarning, stacklevel=6)
