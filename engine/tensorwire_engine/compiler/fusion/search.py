"""Chooses the joins. Each round goes through the tasks in order, and takes for each the join that saves the most."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from .graph import Change, Graph, Task
from .profit import Costs

_MOST_NEIGHBOURS = 8
"""Of the writers or the readers of one value. It keeps the search linear in the size of the program."""

Proposals = Callable[[Graph, Task], Iterable[Change | None]]


def join_tasks(graph: Graph, costs: Costs) -> None:
    """Maps join each other first, so that a chain of them chooses its host as a whole."""
    for task in reversed(graph.ordered()):
        if task in graph.tasks and _is_worth_recomputing(graph, task):
            change = graph.recomputing(task)
            if change and change.gain >= costs.launch + costs.byte * _streamed_bytes(task):
                graph.apply(change)
    for proposals in (_with_equal_maps, _with_sibling_maps, _with_neighbours, _with_siblings):
        _round(graph, proposals)
    if costs.shares_launches:
        _round(graph, _with_matrix_vector_products)
        _join_column_sums(graph)


def _round(graph: Graph, proposals: Proposals) -> None:
    pending = graph.ordered()[::-1]
    while pending:
        if (task := pending.pop()) in graph.tasks and task.kernel:
            gains = [(change.gain, change) for change in proposals(graph, task) if change]
            gain, change = max(gains, key=lambda pair: pair[0], default=(0, None))
            if change and gain > 0:
                graph.apply(change)
                pending += change.new


def _with_equal_maps(graph: Graph, task: Task) -> Iterator[Change | None]:
    """A map with the maps that make its operands, unless it broadcasts those."""
    for value in task.reads if _is_map(task) else ():
        writers = graph.writers[value]
        if not all(map(_is_map, writers)):
            continue
        if len(writers) == 1:
            yield from (_either_way(graph, task, own) for own in writers if _elements(own) >= _elements(task))
        elif 1 < len(writers) <= _MOST_NEIGHBOURS:
            yield graph.spreading(task, value)


def _with_neighbours(graph: Graph, task: Task) -> Iterator[Change | None]:
    """A map as the epilogue of a task that makes its operand, or as the prologue of one that reads its result."""
    if not _is_map(task):
        return
    for value in task.reads:
        if len(writers := graph.writers[value]) == 1:
            yield from (_either_way(graph, own, task) for own in writers)
        elif 1 < len(writers) <= _MOST_NEIGHBOURS:
            yield graph.spreading(task, value)
    for value in task.writes:
        yield from (_either_way(graph, own, task) for own in itertools.islice(graph.readers[value], _MOST_NEIGHBOURS))


def _with_sibling_maps(graph: Graph, task: Task) -> Iterable[Change | None]:
    return _with_siblings(graph, task, _is_map) if _is_map(task) else ()


def _with_siblings(graph: Graph, task: Task, fits: Callable[[Task], bool] = lambda _: True) -> Iterator[Change | None]:
    """A task with one that reads the same large operand, or a reduction with the one that makes its operand."""
    assert task.kernel
    if task.kernel.is_product:
        return
    others: dict[Task, None] = {}
    for index, elements in task.kernel.loaded.items():
        if elements >= _elements(task) > 1:
            value = task.values[index].root
            others |= dict.fromkeys(itertools.islice(graph.readers[value], _MOST_NEIGHBOURS))
            others |= graph.writers[value] if len(graph.writers[value]) == 1 else {}
    for other in others:
        if other is not task and fits(other) and _elements(other) == _elements(task):
            yield None if other.kernel and other.kernel.is_product else _either_way(graph, other, task)


def _with_matrix_vector_products(graph: Graph, task: Task) -> Iterator[Change | None]:
    """One of them with another whose result its epilogue reads, as in a gated MLP of one token."""
    assert task.kernel
    for value in task.reads if task.kernel.is_matrix_vector else ():
        for other in graph.writers[value]:
            if other.kernel and other.kernel.is_matrix_vector and _elements(other) == _elements(task):
                yield graph.joining(task, other)


def _join_column_sums(graph: Graph) -> None:
    """Sums over equal shapes share their launches, though they share no operand."""
    latest: dict[tuple[int, int], Task] = {}
    for task in graph.ordered():
        if task.kernel and task.kernel.is_column_sum:
            shape = task.kernel.sweep.rows, task.kernel.sweep.row_length
            if shape in latest and (change := graph.joining(latest[shape], task, near=0)) and change.gain > 0:
                graph.apply(change)
                (task,) = change.new
            latest[shape] = task


def _either_way(graph: Graph, one: Task, other: Task) -> Change | None:
    """The host is a product if there is one, else a reduction. Between equals, the first that works."""
    if not (one.kernel and other.kernel):
        return None
    for host, guest in ((one, other), (other, one)):
        assert host.kernel and guest.kernel
        is_guest = guest.kernel.is_map or (host.kernel.sweep.reductions and guest.kernel.sweep.reductions)
        if is_guest and not guest.kernel.is_product and (change := graph.joining(host, guest)):
            return change
    return None


def _is_worth_recomputing(graph: Graph, task: Task) -> bool:
    """For a map with several readers: whether that makes none of them read more than it does."""
    if not _is_map(task) or len(task.writes) > 1:
        return False
    (value,) = task.writes
    readers = graph.readers[value]
    if value.slot or len(graph.writers[value]) > 1 or not 1 < len(readers) <= _MOST_NEIGHBOURS:
        return False
    if not all(own.kernel and value in own.values for own in readers):
        return False
    read = sum(own.kernel.loaded[own.values.index(value)] for own in readers if own.kernel)
    streamed, size = _streamed_bytes(task), value.desc.size_bytes
    if read <= _elements(task) or streamed < size:
        return True
    # If its operand has no other use, that one's producer may as well store the result in its place.
    return streamed == size and all(
        own.slot or len(graph.readers[own]) > 1 for own in task.reads if own.desc.size_bytes >= size
    )


def _streamed_bytes(task: Task) -> int:
    """What a map reads, apart from the operands that it broadcasts."""
    assert task.kernel
    sweep = task.kernel.sweep
    views = {view for view in sweep.sources if view.buffer and (view.dims == sweep.dims or view.indexed)}
    return _elements(task) * sum(view.dtype.itemsize for view in views)


def _is_map(task: Task) -> bool:
    return bool(task.kernel and task.kernel.is_map)


def _elements(task: Task) -> int:
    return math.prod(task.kernel.sweep.dims) if task.kernel else 0
