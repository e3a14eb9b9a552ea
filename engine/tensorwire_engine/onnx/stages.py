"""Cuts a graph into stages, each of which is one program.

A program has fixed dims and no branches. So a stage lowers every node that it can, and ends where the next nodes need
elements that only the device can compute, such as the number of boxes that a detector keeps. The host reads those
elements, and they become part of the next stage's key. Most models are a single stage.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.dtypes import Array
from ..core.errors import InvalidArguments, brief
from ..core.layout import Dims
from ..programs.model import Program
from .evaluation import Unfinished, Values, evaluate
from .folding import MOST_FOLDED
from .operators.random import is_random
from .structure import Graph, Node
from .tape import Tape
from .values import Draw, Value, Writer, collecting_effects, desc_of, known

ComputeDType = Literal["bf16", "f16"] | None

Held = Any
"""What a name stands for between stages. A known `Value` is lowered into the next program. An array, or a tensor on the
device (anything with a `desc`), is an input of that program. A sequence is a list of these, and an empty optional None.
"""


class Lowered(NamedTuple):
    """A stage's program, and what each of its arguments stands for."""

    program: Program
    inputs: dict[str, str]
    """The name of the value for each, less those that the program does not read."""
    constants: dict[str, Array]
    """A name stands for the same array in all of a model's programs, so they can share one upload."""
    constant_arguments: dict[str, str]
    """The argument for each of those names. They are numbered, so that programs which differ only in their sizes or
    their constants look alike to the server, which then plans or builds them once."""
    outputs: dict[str, str]
    output_dims: dict[str, Dims]
    """Keyed by the names of the values."""
    draws: Mapping[str, Draw]
    """The program's further inputs, which are random."""
    fetched: Sequence[str]
    """The outputs that `Stage.finish` needs as arrays."""
    is_last: bool
    """Whether its outputs are the model's."""
    rest: Rest
    tape: Tape | None = None
    """For a decoder's step: how the host computes the program's remaining inputs."""

    @property
    def is_empty(self) -> bool:
        """Such a program must not be built."""
        return not self.program.ops


class Rest(NamedTuple):
    """What is left to do after a stage."""

    carried: Mapping[str, Any]
    """The values that are still needed. They are like `Held` ones, with an argument's name for each tensor."""
    control: Sequence[Node]
    """To be run before the next stage."""
    pending: bytes
    """A flag for each node of the graph, for the next stage. Empty if there is none."""


class Stage:
    """One step of a call. Whoever runs the call does three things with it.

    1. Looks for a program under its `key`, or else has it `lower` itself and builds that program.
    2. Runs the program on its `arguments`, unless those are None.
    3. Gives the results, if there are any, to `finish`.
    """

    def __init__(self, graph: Graph, held: Mapping[str, Held], pending: bytes = b"", *, is_outermost: bool) -> None:
        """`pending` flags the nodes that no earlier stage has lowered, and is empty for the first stage."""
        self._graph, self._held, self._pending, self._is_outermost = graph, held, pending, is_outermost
        self._tensors: dict[str, Held] = {}
        """The arrays and the device's tensors, by argument."""
        self.key: Hashable = graph, pending, tuple(map(self._signature, held.values()))
        """Equal for stages that lower to the same program."""
        self.outcome: tuple[dict[str, Held], Rest]
        """Set by `finish`: the values that are still needed, and what is left to do."""

    def lower(self, compute_dtype: ComputeDType) -> Lowered:
        """Takes time, and may run on any thread."""
        return self._lower(evaluate, compute_dtype)

    def _lower(self, evaluate: Callable[[list[Node], Values], Unfinished], compute_dtype: ComputeDType) -> Lowered:
        graph, names = self._graph, dict[str, str]()
        values = {**graph.constants, **{name: _as_value(held, name, names) for name, held in self._held.items()}}
        nodes = [node for place, node in enumerate(graph.nodes) if not self._pending or self._pending[place]]
        with collecting_effects() as effects:
            unfinished = evaluate(nodes, values)
        waiting, live = _left_over(graph, nodes, unfinished, values)
        is_last = self._is_outermost and not any(unfinished)
        results = _Results(is_last)
        carried = {name: results.carry(values[name], name, name in unfinished.undecided) for name in live}
        writer = Writer()
        symbols = dict(zip(results.names, writer.write(results.values, effects.checks), strict=True))
        has_more = waiting or (unfinished.control and self._is_outermost)
        return Lowered(
            writer.builder.program(symbols, compute_dtype=compute_dtype),
            {argument: name for argument, name in names.items() if argument in writer.builder.inputs},
            writer.constants,
            writer.constant_arguments,
            results.names,
            {name: value.dims for name, value in zip(results.names.values(), results.values, strict=True)},
            {argument: draw for argument, draw in effects.draws.items() if argument in writer.builder.inputs},
            results.fetched,
            is_last,
            Rest(
                carried, unfinished.control, bytes([*(node in waiting for node in graph.nodes), 0] if has_more else [])
            ),
        )

    def arguments(self, lowered: Lowered, random: Callable[[], np.random.Generator]) -> dict[str, Held] | None:
        """An array or a tensor for each input of the program that is no constant. None if it is not to run."""
        if lowered.is_empty:
            return None
        given = {argument: self._tensors[argument] for argument in lowered.inputs}
        return given | {argument: draw(random()) for argument, draw in lowered.draws.items()}

    def finish(self, lowered: Lowered, results: Mapping[str, Held]) -> None:
        """`results` has an array for each `fetched` output, and an array or a tensor for each other one."""
        tensors = {**self._tensors, **results, **{argument: known(results[argument]) for argument in lowered.fetched}}
        self.outcome = {name: _held(carried, tensors) for name, carried in lowered.rest.carried.items()}, lowered.rest

    def _signature(self, held: Held) -> Hashable:
        if held is None:
            return None
        if isinstance(held, list):
            return "sequence", *map(self._signature, held)
        if isinstance(held, Value) and held.known is not None:
            return held.name or (held.dims, held.known.tobytes())
        self._tensors[f"x{len(self._tensors)}"] = held
        return desc_of(held)


def _held(carried: Any, tensors: Mapping[str, Held]) -> Held:
    if isinstance(carried, list):
        return [_held(own, tensors) for own in carried]
    return tensors.get(carried) if isinstance(carried, str) else carried


def _as_value(held: Held, name: str, names: dict[str, str]) -> Any:
    """Makes each array and tensor an input of the program, in the order of `Stage._signature`."""
    if isinstance(held, list):
        return [_as_value(own, name, names) for own in held]
    if held is None or (isinstance(held, Value) and held.known is not None):
        return held
    names[argument := f"x{len(names)}"] = name
    return Value(desc_of(held), name=argument)


def _left_over(graph: Graph, nodes: Sequence[Node], rest: Unfinished, values: Values) -> tuple[set[Node], list[str]]:
    """The nodes for later stages, and the values that those stages, the control nodes and the graph's caller need.

    A node on constants alone is lowered again where its result is needed. The server then computes it only once.
    """
    waiting = set(rest.waiting)
    urgent = {*rest.undecided, *(name for node in rest.control for name in node.reads)}
    needed = {*urgent, *graph.outputs, *(name for node in waiting for name in node.reads)}
    for node in reversed(list(_on_constants(graph, nodes))) if waiting else ():
        is_computed = any(getattr(values.get(name), "call", None) for name in needed.intersection(node.outputs))
        if is_computed and urgent.isdisjoint(node.outputs):
            waiting.add(node)
            needed.update(node.reads)
    needed -= {name for node in (*waiting, *rest.control) for name in node.outputs}
    if any(rest):
        needed -= graph.constants.keys() - urgent - set(graph.outputs)
    return waiting, sorted(needed) if any(rest) else list(graph.outputs)


def _on_constants(graph: Graph, nodes: Sequence[Node]) -> Iterator[Node]:
    constant = set(graph.constants)
    for node in nodes:
        if constant.issuperset(node.reads) and not node.subgraphs and not is_random(node):
            constant.update(node.outputs)
            yield node


class _Results:
    """Collects the outputs of a stage's program."""

    def __init__(self, is_last: bool) -> None:
        """The model's outputs are all written by its last program, even if they are known or are its inputs."""
        self._is_last = is_last
        self._arguments: dict[tuple[Value, bool], str] = {}
        self.names: dict[str, str] = {}
        self.values: list[Value] = []
        self.fetched: list[str] = []

    def carry(self, value: Any, name: str, is_fetched: bool) -> Any:
        """Gives the value's entry in `Rest.carried`."""
        if isinstance(value, list):
            return [self.carry(own, f"{name}[{place}]", is_fetched) for place, own in enumerate(value)]
        if value is None or (value.known is not None and not self._is_last):
            return value
        if is_fetched and value.desc.size_bytes > MOST_FOLDED * value.dtype.itemsize:
            raise InvalidArguments(f"{brief(name)} decides dims, so it may have at most {MOST_FOLDED:,} elements")
        if not self._is_last:
            if value.name and value.name.startswith("x") and not is_fetched:
                return value.name
            if argument := self._arguments.get((value, is_fetched)):
                return argument
        argument = self._arguments[value, is_fetched] = f"y{len(self.names)}"
        self.names[argument] = name
        self.values.append(value)
        self.fetched += [argument] * is_fetched
        return argument
