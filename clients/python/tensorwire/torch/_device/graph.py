"""Recorded operators, and how they are written as the ops of a program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import TensorwireError
from tensorwire_engine.primitives import Descriptor, Fill, Iota, Slice
from tensorwire_engine.primitives.contract.operation import Operation

from ..._core.modes import TRACE
from ..._core.scope import AnyTensor, Scope
from ..._core.tensor import Tensor
from ..._tracing.trace import Trace
from .._repeats import Repeats
from .._values import Constant, Constants, Value
from . import views
from .memory import Layout

Numbers = Callable[[int, DType], Any]
"""Gives a recorded number by its position: as it is, or as a `Value` of that dtype if it changes between steps."""

_OFFSETS_AT_ONCE = 256


class Backward(Protocol):
    """A forward pass that has been written into the program. A call writes its backward pass."""

    results: list[Value]

    def __call__(self, *gradients: Value) -> list[Value]: ...


class Kernel(ABC):
    """An operator for operands of given layouts, with all its other arguments but the numbers that may change.

    A node's numbers are its operands' storage offsets, then the kernel's own, and then its seeds.
    """

    name: str
    operands: Sequence[Layout]
    results: Sequence[Layout] = ()
    written: Sequence[int] = ()
    """The positions of the operands that it changes in place."""
    number_count = 0
    seed_count = 0
    can_fail = False
    """Whether the server checks its operands' values, as for an index."""
    has_effect = False
    """Whether it must run even if nothing uses its results, as an assertion must."""
    feeds_numbers = False
    """Whether its numbers are expected to change, and so are inputs of the program from the start."""
    size = 1
    """How many operators it stands for."""

    @abstractmethod
    def write(self, operands: list[Value], numbers: Numbers) -> list[Value]:
        """Adds its ops to the program. Gives its results, and then the new values of the operands that it writes."""


class Gradient(Kernel):
    """The backward pass of a kernel. Its operands are the kernel's, and then the gradients of the kernel's results."""

    def __init__(self, forward: Kernel, gradients: Sequence[Layout], results: Sequence[Layout]) -> None:
        self.forward, self.name = forward, f"the backward pass of {forward.name}"
        self.operands, self.results = [*forward.operands, *gradients], results
        self.number_count, self.seed_count, self.size = forward.number_count, forward.seed_count, forward.size

    @abstractmethod
    def write_forward(self, operands: list[Value], numbers: Numbers) -> Backward:
        """Takes the place of the forward kernel's `write`, and keeps the values that the backward pass needs."""

    def write(self, operands: list[Value], numbers: Numbers) -> list[Value]:
        """For when the forward pass was in an earlier program. The server repeats as much of it as is needed."""
        count = len(self.forward.operands)
        return self.write_forward(operands[:count], numbers)(*operands[count:])


Node = tuple[Kernel, tuple[int, ...], int | None]
"""A kernel, the numbers of its operands' contents, and for a `Gradient` the position of its forward node.

Inputs are numbered from -1 downward. Results, and contents that are written in place, are numbered from 0 upward.
"""


class Graph(NamedTuple):
    inputs: tuple[Layout, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]


class Step(NamedTuple):
    """All that decides a program but the recorded numbers."""

    graph: Graph
    undefined: tuple[int, ...]
    """The inputs that nothing has written, which are taken as zeros."""
    updates: tuple[int, ...]
    """For each output, the number of the input that it replaces in place, or else 0."""


@dataclass
class _Draws:
    seed: Value | None = None
    count: int = 0


class DeviceTrace(Trace):
    """A node's draws depend on its own seed alone, so they are the same wherever the tape is cut."""

    def __init__(self, parent: Scope) -> None:
        super().__init__(parent)
        self.repeats = Repeats(self)
        self.draws: _Draws = parent.draws if isinstance(parent, DeviceTrace) else _Draws()
        self._scalars: dict[object, dict[str, AnyTensor]] = {}

    def run(self, op: Descriptor | Operation, args: Mapping[str, Any], detach: bool = False) -> dict[str, AnyTensor]:
        """An optimizer's rule repeats its arithmetic on scalars for each parameter. Such an op is added only once."""
        if not isinstance(op, Operation) or detach or self._log is not None or not _is_scalar_arithmetic(op):
            return super().run(op, args, detach)
        if (key := (op.key, *[self.stand_in(own)._symbol.name for own in args.values()])) not in self._scalars:
            self._scalars[key] = super().run(op, args)
        return self._scalars[key]

    @property
    def op_count(self) -> int:
        return len(self._builder._ops)

    @property
    def has_checks(self) -> bool:
        return any(op.primitive.index_rule for op in self._builder._ops)

    @property
    def has_drawn(self) -> bool:
        return self.draws.count > 0

    def start_draws(self, seed: Value) -> None:
        self.draws.seed, self.draws.count = seed, 0

    def update(self, input: Any, value: AnyTensor) -> None:
        self._builder.update(input._symbol, self.stand_in(value)._symbol)

    def dropout_arguments(self, probability: float | AnyTensor) -> dict[str, AnyTensor]:
        assert self.draws.seed
        block, place = divmod(self.draws.count, _OFFSETS_AT_ONCE)
        self.draws.count += 1
        offsets = self.run(Iota(start=1 + block * _OFFSETS_AT_ONCE, dst={"dims": [_OFFSETS_AT_ONCE]}), {})["dst"]
        if not isinstance(probability, Tensor):
            probability = self.run(Fill(value=probability, dst={"dims": [1]}), {})["dst"]
        return {
            "dropout_probability": probability,
            "dropout_seed": self.draws.seed.tensors[0],
            "dropout_offset": self.run(Slice(starts=[place], stops=[place + 1]), {"src": offsets})["dst"],
        }


def _is_scalar_arithmetic(op: Operation) -> bool:
    return op.descriptor.kind in ("fill", "eltwise", "binary", "reshape") and set(op.outputs["dst"].dims) <= {1}


def current_trace() -> DeviceTrace:
    trace: DeviceTrace = TRACE.get()
    return trace


def zeros(constants: Constants, layout: Layout) -> Value:
    return Constant(constants, np.broadcast_to(np.zeros((), layout.desc.dtype.numpy), layout.shape), layout.desc.dtype)


class GraphWriter:
    """Writes the nodes that a graph's outputs need into the program that is being traced."""

    def __init__(self, graph: Graph, numbers: Numbers) -> None:
        self.starts: list[tuple[int, int]] = []
        """For each node that has been written, the position of its first op in the program, and its own position."""
        self._graph, self._numbers, self._needed = graph, numbers, needed_nodes(graph)
        self._contents: dict[int, tuple[Value, Layout]] = {}
        self._views: dict[object, Value] = {}
        self._gradients = {
            forward: kernel
            for place, (kernel, indices, forward) in enumerate(graph.nodes)
            if isinstance(kernel, Gradient) and self._needed[place] and _reads_the_same(graph, forward, indices)
        }
        """By the position of their forward node."""
        self._backwards: dict[tuple[int | None, Kernel], Backward] = {}
        self._next_node = self._next_index = self._next_number = 0

    def bind(self, index: int, value: Value) -> None:
        """Gives the input with this number its value."""
        self._contents[index] = value, self._graph.inputs[~index]

    def value(self, index: int) -> Value:
        return self._contents[index][0]

    def write(self, stop: int | None = None) -> None:
        """Continues up to the node at `stop`, or to the end."""
        for kernel, indices, forward in self._graph.nodes[self._next_node : stop]:
            if self._needed[self._next_node]:
                self.starts.append((current_trace().op_count, self._next_node))
                try:
                    self._write_node(kernel, indices, forward)
                except TensorwireError as error:
                    raise error._copy(detail=f"{kernel.name}: {error.detail}") from None
            self._next_node += 1
            self._next_index += len(kernel.results) + len(kernel.written)
            self._next_number += len(indices) + kernel.number_count + kernel.seed_count

    def _write_node(self, kernel: Kernel, indices: tuple[int, ...], forward: int | None) -> None:
        place, first = self._next_node, self._next_number + len(indices)
        offsets = [self._numbers(position, DType.S64) for position in range(self._next_number, first)]
        operands = [self._view(*key) for key in zip(indices, kernel.operands, offsets, strict=True)]

        def numbers(position: int, dtype: DType) -> Any:
            return self._numbers(first + position, dtype)

        backward = self._backwards.get((forward, kernel))
        if gradient := self._gradients.get(place):
            self._backwards[place, gradient] = gradient.write_forward(operands, numbers)
            values = self._backwards[place, gradient].results
        elif backward and isinstance(kernel, Gradient) and _reads_the_same(self._graph, forward, indices):
            values = backward(*operands[len(kernel.forward.operands) :])
            del self._backwards[forward, kernel]
        else:
            values = kernel.write(operands, numbers)
        new = list(zip(values, kernel.results, strict=False))
        for value, position in zip(values[len(new) :], kernel.written, strict=True):
            whole, stored = self._contents[indices[position]]
            new.append((views.written(whole, stored, kernel.operands[position], offsets[position], value), stored))
        self._contents.update(enumerate(new, self._next_index))

    def _view(self, index: int, seen: Layout, offset: views.Offset) -> Value:
        if (key := (index, seen, offset)) not in self._views:
            self._views[key] = views.read(*self._contents[index], seen, offset)
        return self._views[key]


def _reads_the_same(graph: Graph, forward: int | None, indices: tuple[int, ...]) -> bool:
    """Whether a backward node reads what its forward node read. It does not after a write through `.data`."""
    if forward is None:
        return False
    kernel, earlier, _ = graph.nodes[forward]
    return all(own == indices[place] or place in kernel.written for place, own in enumerate(earlier))


def needed_nodes(graph: Graph) -> list[bool]:
    wanted, needed = set(graph.outputs), []
    end = sum(len(kernel.results) + len(kernel.written) for kernel, _, _ in graph.nodes)
    for kernel, indices, _ in reversed(graph.nodes):
        start = end - len(kernel.results) - len(kernel.written)
        needed.append(kernel.has_effect or not wanted.isdisjoint(range(start, end)))
        wanted.update(indices if needed[-1] else ())
        end = start
    return needed[::-1]
