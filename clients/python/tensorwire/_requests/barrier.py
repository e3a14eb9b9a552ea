"""Orders an HTTP call that is not a batch, such as a checkpoint's, with the rest of a session's work."""

from __future__ import annotations

from collections.abc import Callable

from .._transport.effects import Holding, Result, Steps
from .batch import Batch, StreamState
from .queue import Queue


def with_barrier(queue: Queue, begin: Callable[[], Steps[Result]]) -> Steps[Result]:
    """Runs the steps of `begin()` after all that is queued, on every stream, and before all that is queued later.

    `begin` itself is called at that boundary. Later batches follow a gate: an empty batch whose lock is held.
    """
    gate = Batch(StreamState(queue.path, queue.driver.new_lock()), [], is_sealed=True)

    def behind_the_gate() -> Steps[Result]:
        try:
            with queue.boundary(gate) as earlier:
                streams, steps = list(queue.streams.values()), begin()
            for batch in earlier:
                yield from queue.sender.deliver(batch)
            for stream in streams:
                queue.sender.report_stream(stream)
            return (yield from steps)
        finally:
            gate.release()

    queue.driver.check_open()
    result: Result = yield Holding(gate.stream.lock, behind_the_gate())
    return result
