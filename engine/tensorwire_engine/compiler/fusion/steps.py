"""From a planned program to the steps that run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ...primitives.contract.operation import Operation
from ...programs.passes.nodes import Node, Value
from ...programs.planning import ProgramPlan
from ..builder import Implementations
from ..device import Address
from ..primitive import previous
from ..stages import Location, Number
from ..sweep import Sweep
from .batching import batched
from .graph import Graph, Task
from .kernels import Joiner, Kernel
from .profit import Costs
from .recording import Recording, record
from .search import join_tasks


class Step(NamedTuple):
    """An op that runs as it is, or else sweeps that do the work of one or more ops."""

    node: Node
    """The op, or the one that the others have joined."""
    origins: tuple[str, ...]
    values: dict[str, Value]
    """The memory that it touches. For sweeps, by the names of their buffers."""
    written: frozenset[Value]
    """The roots of those that it writes."""
    sweeps: tuple[Sweep, ...] = ()
    """Several are independent maps."""
    implementation: str = ""


def unfused_steps(planned: ProgramPlan) -> list[Step]:
    return [_step([Task(0, (node,), None, tuple(_numbered(node, planned)[1]))]) for node in planned.nodes]


def fused_steps(planned: ProgramPlan, implementations: Implementations, costs: Costs, is_strict: bool) -> list[Step]:
    graph = Graph(_tasks(planned, implementations, costs, is_strict), Joiner(costs))
    join_tasks(graph, costs)
    tasks = graph.ordered()
    return list(map(_step, batched(tasks) if costs.shares_launches else ([task] for task in tasks)))


def locations(node: Node, planned: ProgramPlan, address: Callable[[Value], Address]) -> dict[str, Location]:
    """Of the op's arguments, given the address of each value that has memory. Half a collective lacks some."""
    values = {previous(name) if name in node.writes else name: value for name, value in node.reads.items()}
    found: dict[str, Location] = dict.fromkeys(node.operation.arguments) if node.is_collective else {}
    for name, value in (values | node.writes).items():
        if (number := planned.literals.get(root := value.root)) is not None:
            found[name] = Number(number if isinstance(number, int) else float(number))
        elif root in planned.unread:
            found[name] = None
        else:
            found[name] = address(value)
    return found


def _numbered(node: Node, planned: ProgramPlan) -> tuple[dict[str, Location], list[Value]]:
    """The op's locations in numbered buffers, and the value that each number stands for.

    One element of a larger value is a buffer of its own, so that layers which differ in a dropout's seed are equal.
    """
    numbers: dict[Value, int] = {}

    def address(value: Value) -> Address:
        is_element = value.desc.size_bytes == value.desc.dtype.itemsize < value.root.desc.size_bytes
        buffer, offset = (value, 0) if is_element else (value.root, value.offset)
        return Address(str(numbers.setdefault(buffer, len(numbers))), offset)

    return locations(node, planned, address), list(numbers)


def _tasks(planned: ProgramPlan, implementations: Implementations, costs: Costs, is_strict: bool) -> Iterator[Task]:
    @cache
    def lowered(operation: Operation, places: tuple[tuple[str, Location], ...], _: str) -> _Lowered | None:
        recording = record(operation, dict(places), implementations, is_strict, costs)
        return recording and (recording, [Kernel(sweep, costs) for sweep in recording.sweeps])

    for position, node in enumerate(planned.nodes):
        places, values = _numbered(node, planned)
        literals = repr([own for own in places.values() if isinstance(own, Number)])  # 0, 0.0 and −0.0 are equal
        if found := lowered(node.operation, tuple(places.items()), literals):
            recording, kernels = found
            buffers = (*values, *map(Value, recording.temporaries))
            for index, kernel in enumerate(kernels):
                yield Task(position + index / len(kernels), (node,), kernel, buffers, recording.implementation)
        else:
            yield Task(position, (node,), None, tuple(values))


_Lowered = tuple[Recording, list[Kernel]]


def _step(tasks: Sequence[Task]) -> Step:
    first = tasks[0]
    origins = tuple(dict.fromkeys(origin for task in tasks for node in task.nodes for origin in node.origins))
    written = frozenset(value.root for task in tasks for value in task.writes)
    if not first.kernel:
        return Step(first.nodes[0], origins, {str(index): value for index, value in enumerate(first.values)}, written)
    sweeps = first.kernel.sweeps
    values: dict[str, Value] = {}
    for place, task in enumerate(tasks):
        assert task.kernel
        prefix = f"{place}." if place else ""
        values |= {f"{prefix}{index}": task.values[index] for index in (*task.kernel.loaded, *task.kernel.stored)}
        sweeps += (_renamed(task.kernel.sweep, prefix),) if place else ()
    return Step(first.nodes[0], origins, values, written, sweeps, first.implementation)


def _renamed(sweep: Sweep, prefix: str) -> Sweep:
    return sweep.with_views(lambda view: view._replace(buffer=prefix + view.buffer) if view.buffer else view)
