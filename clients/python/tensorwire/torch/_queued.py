"""Sends one queued call of a model, and turns its outputs into what the caller gets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._core.bound import BoundProgram, Run
from .._core.tensor import Tensor
from .._session.session import Session
from .._tracing.trace import Returned
from ._calls import Call
from ._deferred import Value
from ._dtypes import to_torch
from ._export import Export


class Queued:
    """The program returns its results, the new values of the local inputs that it changes, and maybe more.

    The call's arrays are sent from where they lie. `send` and `results` copy them if a retry could still need them.
    """

    def __init__(
        self, session: Session, export: Export, program: BoundProgram, returned: Returned, run: Run, deferred: list[str]
    ) -> None:
        self.batch = run.batch
        self.is_fetching = run.arrays is not None
        """Whether the answer brings the outputs."""
        self._queue = session._queue
        self._export, self._returned, self._run = export, returned, run
        self._names = [name for name in program.operation.outputs if name not in deferred]

    def results(self, call: Call) -> list[Any]:
        """The results as PyTorch's tensors. If they are to stay on the server, it does not wait for them."""
        if call.is_remote and not self.changes(call):
            self.send()
            return list(self.tensors()[0])
        try:
            results, new_inputs, *_ = self.arrays(wanted=1 if call.is_remote else None)
        finally:
            self.batch.copy_borrowed()
        positions = [own for own in self._export.mutated_inputs if not isinstance(call.originals[own], Tensor)]
        for position, values in zip(positions, new_inputs, strict=True):
            call.write_back(position, to_torch(values, call.dtypes[position]))
        if call.is_remote:
            return list(self.tensors()[0])
        dtypes: Sequence[Any] = self._export.dtypes
        pairs = zip(results, dtypes, strict=True)
        return [to_torch(own, dtype) if isinstance(own, np.ndarray) else own for own, dtype in pairs]

    def changes(self, call: Call) -> bool:
        """Whether the program writes an input that is local."""
        return any(not isinstance(call.originals[own], Tensor) for own in self._export.mutated_inputs)

    def send(self) -> None:
        """Sends the call without waiting for it."""
        try:
            self._queue.driver.run(self._queue.send_ahead(self.batch))
        finally:
            self.batch.copy_borrowed()

    def send_on_trial(self, is_right: Callable[[], bool]) -> bool:
        """Sends a call that changes nothing, then asks whether it was the right one, and discards it if not."""
        queue = self._queue
        try:
            queue.driver.run(queue.send_ahead(self.batch))
            if is_right():
                return True
            queue.driver.run(queue.sender.discard(self.batch))
        except BaseException:
            self.batch.copy_borrowed()
            raise
        return False

    def wait(self) -> None:
        """Waits for the call's answer, and raises if it has failed."""
        if not self.batch.is_done:
            self._queue.driver.run(self._queue.finish(self.batch))
        self._queue.sender.report(self.batch)

    def has_succeeded(self) -> bool:
        """Waits for the call's answer. Its failure stays for another caller to raise."""
        if not self.batch.is_done:
            self._queue.driver.run(self._queue.sender.deliver(self.batch))
        return self.batch.failure is None

    def tensors(self) -> Any:
        """What the program returns, with tensors of the session."""
        return self._returned.filled(self._run.tensors)

    def arrays(self, wanted: int | None = None) -> Any:
        """What the program returns, with arrays unless deferred. `wanted` is the only part that needs them."""
        if self._run.arrays is not None:
            self.wait()
            return self._returned.filled(self._run.tensors | dict(zip(self._names, self._run.arrays, strict=True)))
        tensors: dict[str, Any] = self._run.tensors
        needed = set(map(id, tensors.values() if wanted is None else self.tensors()[wanted]))
        slots = {name: tensor._slot for name, tensor in tensors.items() if id(tensor) in needed}
        fetched = self._queue.driver.run(self._queue.fetch(list(slots.values())))
        return self._returned.filled(tensors | dict(zip(slots, fetched, strict=True)))

    def loss(self, dtype: torch.dtype) -> Value:
        """The first result, which is read when it is needed."""
        return Value.arriving(self.batch, partial(self._first_result, dtype))

    def _first_result(self, dtype: torch.dtype) -> torch.Tensor:
        return to_torch(self.arrays()[0][0], dtype)
