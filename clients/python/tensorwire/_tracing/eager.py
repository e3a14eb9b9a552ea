"""Queues ops one at a time, outside any trace. Each op carries its descriptor, so building it needs no round trip."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor, Fill
from tensorwire_engine.primitives.contract.operation import Operation
from tensorwire_engine.programs.binding import check_arguments, resolve_json
from tensorwire_engine.programs.model import Program

from .._core.scope import ONE_FLOAT, AnyTensor, Feed, Scope
from .._core.session import SessionCore
from .._core.tensor import Tensor
from .._io.arrays import as_argument
from .._requests.batch import Reference, Slot
from .trace import as_program


class Eager(Scope):
    def __init__(self, session: SessionCore[Any]) -> None:
        self.session = session
        self._queue = session._queue

    def run(self, op: Descriptor | Operation, args: Mapping[str, Any], detach: bool = False) -> dict[str, AnyTensor]:
        slots = {argument: self.session._own(tensor)._slot for argument, tensor in args.items()}
        if not isinstance(op, Operation):
            op = resolve_json(op.to_json(), {argument: slot.desc for argument, slot in slots.items()})
        check_arguments(op, {argument: argument for argument in slots}, slots)
        fill = op.descriptor
        if isinstance(fill, Fill) and set((desc := op.arguments["dst"].desc).dims) <= {1}:
            # Upload the number, because a fill would be built anew for each value.
            return {"dst": self.constant(float(fill.value) if desc.dtype.is_floating else fill.value, desc)}
        outputs = {name: Tensor(self.session, self._queue.slot(desc)) for name, desc in op.outputs.items()}
        self.execute(op, slots | {argument: tensor._slot for argument, tensor in outputs.items()})
        return {name: tensor for name, tensor in args.items() if op.arguments[name].role == "inout"} | outputs

    def execute(self, operation: Operation, slots: Mapping[str, Slot]) -> None:
        queue = self._queue
        if queue.has_full_batches and queue.driver.blocks:
            queue.driver.run(queue.send_full_batches())
        inline = _inline if isinstance(operation.descriptor, Program) else _remembered_inline
        queue.execute(queue.default_stream, inline(operation), operation, slots)

    def constant(self, values: Any, desc: MemoryDesc) -> AnyTensor:
        tensor = Tensor(self.session, self._queue.slot(desc))
        self._queue.upload_copy(self._queue.default_stream, tensor._slot, desc, as_argument(values, desc))
        return tensor

    def fed(self, feed: Feed) -> AnyTensor:
        return self.constant(feed.value(), feed.desc)

    def dropout_arguments(self, probability: float | AnyTensor) -> dict[str, AnyTensor]:
        given = probability if isinstance(probability, Tensor) else self.constant(probability, ONE_FLOAT)
        return {"dropout_probability": given} | {name: self.fed(feed) for name, feed in self.dropout_feeds().items()}

    def assign(self, target: Any, value: Any) -> None:
        self.run_as_program(lambda: target._scope.assign(target, value))

    def run_as_program(self, body: Callable[[], Any]) -> Any:
        return as_program(self, body)


def _inline(operation: Operation) -> Reference:
    fields = operation.descriptor.to_json()
    return Reference(fields, len(json.dumps(fields)))


_remembered_inline = lru_cache(4096)(_inline)
