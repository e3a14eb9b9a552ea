"""`Primitive`: a handle to an operation that is built on the server."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Generic, Literal

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import InvalidArguments, brief, invalid
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.primitives.contract.operation import WORKSPACE, Operation
from tensorwire_engine.primitives.contract.signature import Argument
from tensorwire_engine.primitives.contract.tensor_lists import suffixes
from tensorwire_engine.programs.binding import check_arguments, resolve_json

from .._io.arrays import as_argument
from .._io.chunks import PIECE_BYTES
from .._requests.batch import Slot
from .._requests.pins import Built
from .._transport.effects import Steps
from .modes import Handle, Mode, io, refuse_in_trace
from .session import SessionCore
from .stream import Stream, state_of
from .tensor import Tensor

_DROPOUT_COUNTERS = ("dropout_seed", "dropout_offset")


class Outputs(Generic[Mode]):
    """What a call wrote, by argument: `out.dst` or `out["dst"]`. With dropout, also the seed and offset it used."""

    __dict__: dict[str, Tensor[Mode]]

    def __init__(self, tensors: dict[str, Tensor[Mode]]) -> None:
        self.__dict__ = tensors

    def __getitem__(self, argument: str) -> Tensor[Mode]:
        return self.__dict__[argument]

    def __getattr__(self, argument: str) -> Tensor[Mode]:
        raise AttributeError(f"there is no output {argument!r}; there are {', '.join(self)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"Outputs({', '.join(f'{argument}={tensor}' for argument, tensor in vars(self).items())})"


class Primitive(Handle[Mode]):
    """An operation built on the session's engine. Call it with its arguments as keywords."""

    def __init__(self, session: SessionCore[Mode], asked: Descriptor, operation: Operation, built: Built) -> None:
        self.id, self.implementation, self.scratchpad_bytes = built.id, built.implementation, built.scratchpad_bytes
        self.args: Mapping[str, Argument] = MappingProxyType(operation.arguments)
        """The `desc` and the `role` (input, output or inout) of each argument."""
        self._session = session
        self._queue = session._queue
        self._asked = asked
        self._built = built
        self._operation = operation
        needs_care = {WORKSPACE, *_DROPOUT_COUNTERS} & operation.inputs.keys()
        self._is_plain = not needs_care and all(role != "inout" for _, role in self.args.values())

    @io
    def backward(
        self, prop: Literal["backward", "backward_data", "backward_weights"] | None = None
    ) -> Steps[Primitive[Mode]]:
        """The primitive that computes this one's gradients. `prop` is `backward`, or the kind's only backward prop."""
        descriptor = self._operation.descriptor
        props = list(descriptor._backward_props)
        chosen = prop or (props[0] if len(props) == 1 else "backward")
        gradients = {name: field for name, field in self._asked if name.startswith("diff_")}
        fields = descriptor.model_copy(update={**gradients, "prop": chosen})
        return (yield from build(self._session, fields))

    def __call__(self, stream: Stream[Mode] | None = None, /, **arguments: Any) -> Outputs[Mode]:
        """Checks the arguments and queues one execution.

        An input is a tensor, or an array or scalar to upload for it. An `inout` tensor is updated. An output is a new
        tensor, unless it is given a tensor to overwrite or a name to take. A list of tensors for `X` stands for `X`,
        `X_1`, `X_2`...
        """
        session, queue = self._session, self._queue
        refuse_in_trace(self, "calling a built primitive", "give its descriptor to tw.ops.run")
        stream_state = state_of(stream, session)
        if queue.has_full_batches and queue.driver.blocks:
            queue.driver.run(queue.send_full_batches())
        if self._is_plain and (slots := self._exact_slots(arguments)):
            outputs = {}
            for argument, desc in self._operation.outputs.items():
                slot = slots[argument] = queue.slot(desc)
                outputs[argument] = Tensor(session, slot)
            queue.execute(stream_state, self._built.reference, self._operation, slots)
            return Outputs(outputs)

        arguments = _spread({argument: value for argument, value in arguments.items() if value is not None})
        if "dropout_seed" in self.args:
            arguments = self._with_dropout_counters(arguments)
        tensors, arrays = self._bind(arguments)

        for argument, values in arrays.items():
            slot = tensors[argument]._slot
            if slot.desc.size_bytes > PIECE_BYTES and queue.driver.blocks:
                queue.driver.run(queue.upload(stream_state, slot, slot.desc, values))
            else:
                queue.upload_copy(stream_state, slot, slot.desc, values)
        slots = {argument: tensor._slot for argument, tensor in tensors.items()}
        queue.execute(stream_state, self._built.reference, self._operation, slots)
        return Outputs(
            {
                argument: tensors[argument]
                for argument, (_, role) in self.args.items()
                if role != "input" or argument in _DROPOUT_COUNTERS
            }
        )

    def __repr__(self) -> str:
        descriptor = self._operation.descriptor
        return f"<Primitive {descriptor.kind} {descriptor.prop} by {self.implementation}>"

    def _exact_slots(self, arguments: Mapping[str, Any]) -> dict[str, Slot] | None:
        """The fast path: if the call gives exactly the inputs, as tensors with the right descs, returns their slots."""
        slots = {}
        for argument, desc in self._operation.inputs.items():
            tensor = arguments.get(argument)
            if type(tensor) is not Tensor or tensor._session is not self._session:
                return None
            slot = slots[argument] = tensor._slot
            if slot.desc is not desc and slot.desc != desc:
                return None
        return slots if len(slots) == len(arguments) else None

    def _with_dropout_counters(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._operation.descriptor.prop.startswith("forward"):  # backward must be told what forward had
            arguments.setdefault("dropout_seed", self._session._randomness.seed)
            if "dropout_offset" not in arguments:
                arguments["dropout_offset"] = self._session._randomness.take(1)
        for argument in _DROPOUT_COUNTERS:  # they are read as unsigned, but stored as s64
            if isinstance(value := arguments.get(argument), int) and 2**63 <= value < 2**64:
                arguments[argument] = value - 2**64
        return arguments

    def _bind(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Tensor[Mode]], dict[str, Array]]:
        """A tensor for each argument, and the arrays that are yet to fill some of them."""
        session, queue = self._session, self._queue
        tensors: dict[str, Tensor[Mode]] = {}
        arrays: dict[str, Array] = {}
        for argument, (desc, role) in self.args.items():
            value = arguments.get(argument)
            try:
                if isinstance(value, Tensor):
                    tensors[argument] = session._own(value)
                elif role == "output":
                    if not isinstance(value, str | None):
                        raise InvalidArguments(f"an output takes a tensor or a name, got {brief(value)}")
                    tensors[argument] = Tensor(session, queue.slot(desc, value))
                elif value is not None:
                    arrays[argument] = as_argument(value, desc)
                    tensors[argument] = Tensor(session, queue.slot(desc))
            except InvalidArguments as error:
                raise invalid(argument, error.detail) from None
        names = dict.fromkeys(arguments, "") | {argument: tensor._slot.name for argument, tensor in tensors.items()}
        check_arguments(self._operation, names, {tensor._slot.name: tensor._slot for tensor in tensors.values()})
        return tensors, arrays


def build(session: SessionCore[Mode], descriptor: Descriptor) -> Steps[Primitive[Mode]]:
    """`resolve_json` caches small operations, which keeps them pinned: building one again costs no request."""
    operation = resolve_json(descriptor.to_json())
    return Primitive(session, descriptor, operation, (yield from session._built_for(operation)))


def _spread(arguments: dict[str, Any]) -> dict[str, Any]:
    """Expands a list of tensors for `X` into `X`, `X_1`, `X_2`... Any other list is an array."""
    spread = dict(arguments)
    for argument, value in arguments.items():
        if isinstance(value, list | tuple) and Tensor in set(map(type, value)):
            for suffix, entry in zip(suffixes(len(value)), value, strict=True):
                if suffix and argument + suffix in spread:
                    raise invalid(argument + suffix, f"is given twice: the list for {argument} has it too")
                spread[argument + suffix] = entry
    return spread
