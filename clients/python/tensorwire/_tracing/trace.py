"""Records the ops of a Python function as a program."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor, Reorder
from tensorwire_engine.primitives.contract.operation import Operation, resolve
from tensorwire_engine.programs import functions
from tensorwire_engine.programs.builder import Builder, Symbol

from .._core.modes import TRACE
from .._core.scope import AnyTensor, Feed, Scope
from .._core.tensor import Tensor
from .._io.arrays import as_array
from .._io.trees import Branch, flatten, unflatten
from .._requests.batch import Slot


class Traced(Tensor[Any]):
    """Stands in for a tensor while a function is traced. It has dims and a dtype, but no values."""

    __slots__ = ("_symbol", "_trace")

    def __init__(self, trace: Trace, symbol: Symbol) -> None:
        self._session, self._queue = trace.session, trace.session._queue
        self._trace = trace
        self._symbol = symbol

    @property
    def desc(self) -> MemoryDesc:
        return self._symbol.desc

    @property
    def name(self) -> None:
        return None

    @property
    def _slot(self) -> NoReturn:  # type: ignore[override]
        raise escaped(self)

    def __del__(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"<traced Tensor {list(self.shape)} {self.dtype}>"


def escaped(tensor: Traced) -> InvalidArguments:
    rule = f"{tensor} has no values outside the function that was traced"
    return InvalidArguments(f"{rule}: return it from there, or write it to a tensor with assign")


class Returned(NamedTuple):
    """What a traced function returned, with the program's outputs in place of its tensors."""

    leaves: list[Any]
    structure: Branch | None
    names: dict[int, str]
    """The name of the program's output for each leaf that is a tensor, by the leaf's index."""

    def filled(self, outputs: Mapping[str, AnyTensor | Array]) -> Any:
        leaves = list(self.leaves)
        for place, name in self.names.items():
            leaves[place] = outputs[name]
        return unflatten(leaves, self.structure)


class Entry(NamedTuple):
    """One step of a trace. `call` takes it again, with other tensors for `args`."""

    call: Callable[[dict[str, Any]], Mapping[str, AnyTensor]]
    args: Mapping[str, Any]
    results: Mapping[str, AnyTensor]


class Trace(Scope):
    """A program under construction. A tensor from outside becomes one of its inputs when an op first uses it.

    `parent` is the scope that will run the program: the session's queue, or an enclosing trace.
    """

    def __init__(self, parent: Scope) -> None:
        self.session = parent.session
        self.sources: dict[str, AnyTensor | Feed] = {}
        """For each input of the program, the tensor or the feed that supplies it."""
        self.settings_read: list[tuple[str, Callable[[], object]]] = (
            parent.settings_read if isinstance(parent, Trace) else []
        )
        """The name and the getter of each setting of the SDK, such as a learning rate, that the function has read."""
        self._parent = parent
        self._builder = Builder()
        self._stand_ins: dict[Slot | int, Traced] = {}
        self._input_of: dict[int, Symbol] = {}
        self._outputs: dict[str, Symbol] = {}
        self._log: list[Entry] | None = None

    @contextmanager
    def logging(self) -> Iterator[list[Entry]]:
        """Lists the ops and the dropout draws that are added inside the block."""
        self._log = []
        try:
            yield self._log
        finally:
            self._log = None

    def call(self, body: Callable[[], Any]) -> Any:
        with self.active():
            return body()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Ops go to this trace within the block, and the garbage collector is held off.

        It would take the trace's many objects for long-lived ones, and so run a full collection every few traces.
        With PyTorch loaded, that takes as long as ten of them.
        """
        token, was_collecting = TRACE.set(self), gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            TRACE.reset(token)
            if was_collecting:
                gc.enable()

    def input(self, desc: MemoryDesc, source: AnyTensor | Feed | None = None) -> Traced:
        symbol = self._builder.input(f"i{len(self._builder.inputs):x}", desc)
        if source is not None:
            self.sources[symbol.name] = source
        return Traced(self, symbol)

    def stand_in(self, tensor: AnyTensor) -> Traced:
        """The same stand-in however the function reaches `tensor`, so that every use sees its updates."""
        if isinstance(tensor, Traced) and tensor._trace is self:
            return tensor
        outer: AnyTensor = self._parent.stand_in(tensor) if isinstance(self._parent, Trace) else tensor
        key = id(outer) if isinstance(self._parent, Trace) else self.session._own(tensor)._slot
        if key not in self._stand_ins:
            own = self._stand_ins[key] = self.input(outer.desc, outer)
            self._input_of[id(own)] = own._symbol
        return self._stand_ins[key]

    def returned(self, result: Any) -> Returned:
        """Makes an output of each tensor in `result`."""
        leaves, structure = flatten(result)
        outputs: dict[int, str] = {}
        names = {}
        for place, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                own = self.stand_in(leaf)
                names[place] = outputs.setdefault(id(own), f"o{len(outputs):x}")
                self._outputs[names[place]] = own._symbol
        return Returned([None if place in names else leaf for place, leaf in enumerate(leaves)], structure, names)

    def operation(self, constants: Iterable[str] = (), is_nested: bool = False, **fields: Any) -> Operation:
        program = self._builder.program(self._outputs, **fields)
        program = program.model_copy(update={"constants": tuple(sorted({*constants} - self._builder.updated))})
        return resolve(program, is_nested=is_nested)

    def release(self) -> None:
        """Lets go of the tensors from outside now, since a reference cycle would hold their memory for longer."""
        self.sources.clear()
        self._stand_ins.clear()

    def arguments(self) -> dict[str, AnyTensor]:
        """The program's arguments, for one run in the parent scope."""
        return {name: self._parent.fed(own) if isinstance(own, Feed) else own for name, own in self.sources.items()}

    def run(self, op: Descriptor | Operation, args: Mapping[str, Any], detach: bool = False) -> dict[str, AnyTensor]:
        symbols = {argument: self.stand_in(tensor)._symbol for argument, tensor in args.items()}
        results = self._builder.call(op, detach=detach, **symbols)
        tensors = {name: args[name] if name in args else Traced(self, symbol) for name, symbol in results.items()}
        if self._log is not None:
            self._log.append(Entry(partial(self.run, self._builder.last_operation, detach=detach), args, tensors))
        return tensors

    def constant(self, values: Any, desc: MemoryDesc) -> AnyTensor:
        return self.stand_in(self._parent.constant(values, desc))

    def fed(self, feed: Feed) -> AnyTensor:
        return self.input(feed.desc, feed)

    def dropout_arguments(self, probability: float | AnyTensor) -> dict[str, AnyTensor]:
        self.sources |= self.dropout_feeds()
        given = self.stand_in(probability)._symbol if isinstance(probability, Tensor) else probability
        tensors: dict[str, AnyTensor] = {
            name: Traced(self, symbol) for name, symbol in self._builder.dropout_arguments(given).items()
        }
        if self._log is not None:
            self._log.append(Entry(lambda args: self.dropout_arguments(**args), {"probability": probability}, tensors))
        return tensors

    def assign(self, target: Any, value: Any) -> None:
        own = self.stand_in(target)
        # A copy has a name of its own, so a later update of either tensor leaves the other alone.
        own._symbol = self._builder.apply(Reorder(), src=self.stand_in(self._fitted(value, own))._symbol)
        if symbol := self._input_of.get(id(own)):
            self._builder.update(symbol, own._symbol)

    def run_as_program(self, body: Callable[[], Any]) -> Any:
        return body()

    def _fitted(self, value: Any, target: Traced) -> AnyTensor:
        if not isinstance(value, Tensor):
            array = as_array(value, target.dtype)
            value = self.constant(array, MemoryDesc(array.shape, target.dtype))
        loses_its_kind = functions.promoted(value.dtype, target.dtype).is_floating != target.dtype.is_floating
        if loses_its_kind or (target.dtype == "bool" and value.dtype != "bool"):
            raise InvalidArguments(f"a tensor of {target.dtype} cannot take values of {value.dtype}: use astype")
        if value.ndim > target.ndim or functions.broadcast_dims(value.shape, target.shape) != target.shape:
            raise InvalidArguments(f"a tensor of dims {list(target.shape)} cannot take {brief(list(value.shape))}")
        fitted: AnyTensor = functions.broadcast_to(functions.convert(value, target.dtype), target.shape)
        return fitted


def as_program(scope: Scope, body: Callable[[], Any], **fields: Any) -> Any:
    """Traces `body`, runs it as one op of `scope`, and returns its result."""
    trace = Trace(scope)
    returned = trace.returned(trace.call(body))
    outputs = scope.run(trace.operation(**fields), trace.arguments())
    trace.release()
    return returned.filled(outputs)
