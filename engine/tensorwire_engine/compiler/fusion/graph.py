"""A program as tasks that read and write whole values, and the joins that keep it in order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ...programs.passes.nodes import Node, Value
from .kernels import Join, Joiner, Kernel

_NEAR = 12
"""In ops. A join may keep more bytes alive across this many, and no further."""
_NEGLIGIBLE = 64
"""A row of sums is at least this many times smaller than its operand."""


class Task:
    """One sweep, or one whole op that has no `kernel`. Tasks run in the order of their positions."""

    __slots__ = ("implementation", "kernel", "nodes", "position", "reads", "values", "writes")

    def __init__(
        self,
        position: float,
        nodes: tuple[Node, ...],
        kernel: Kernel | None,
        values: tuple[Value, ...],
        implementation: str = "",
    ) -> None:
        """`values` are the kernel's buffers. The first of `nodes` is the op that the others have joined."""
        self.position, self.nodes, self.kernel, self.values = position, nodes, kernel, values
        self.implementation = implementation
        if kernel:
            self.reads = list({values[index].root: None for index in kernel.loaded})
            self.writes = [values[index] for index in kernel.stored]
        else:
            stored = {value.root for value in values}
            roots = ({value.root: None for value in own.values()} for own in (nodes[0].reads, nodes[0].writes))
            self.reads, self.writes = ([value for value in own if value in stored] for own in roots)


class Change(NamedTuple):
    old: Sequence[Task]
    new: Sequence[Task]

    @property
    def gain(self) -> int:
        before, after = (sum(task.kernel.cost for task in tasks if task.kernel) for tasks in self)
        return before - after


class Graph:
    def __init__(self, tasks: Iterable[Task], joiner: Joiner) -> None:
        self._joiner = joiner
        self.tasks: dict[Task, None] = {}
        self.readers: defaultdict[Value, dict[Task, None]] = defaultdict(dict)
        self.writers: defaultdict[Value, dict[Task, None]] = defaultdict(dict)
        self._rounded: set[Value] = set()
        """Values that must pass rounded: explicit casts, and those that several readers must see alike."""
        self.apply(Change([], list(tasks)))
        for task in reversed(list(self.tasks)):
            if task.nodes[0].rounds:
                self._rounded.update(task.writes)
            if task.kernel and not any(value.slot or self.readers[value] for value in task.writes):
                self.apply(Change([task], []))

    def ordered(self) -> list[Task]:
        return sorted(self.tasks, key=lambda task: task.position)

    def apply(self, change: Change) -> None:
        for task in change.old:
            del self.tasks[task]
            for table, values in ((self.readers, task.reads), (self.writers, task.writes)):
                for value in values:
                    del table[value][task]
        for task in change.new:
            self.tasks[task] = None
            for table, values in ((self.readers, task.reads), (self.writers, task.writes)):
                for value in values:
                    table[value][task] = None
            self._rounded.update([value for value in task.reads if len(self.readers[value]) > 1])

    def joining(self, host: Task, guest: Task, near: int = _NEAR) -> Change | None:
        """Both in one sweep, over the host's indices."""
        first, last = (host, guest) if host.position <= guest.position else (guest, host)
        passed = [value for value in first.writes if value in last.reads]
        dropped = [value for value in passed if not value.slot and len(self.readers[value]) == 1]
        position = self._position(first, last, near)
        task = None if position is None else self._joined(host, guest, position, passed, dropped)
        return Change([host, guest], [task]) if task else None

    def spreading(self, guest: Task, value: Value) -> Change | None:
        """The map `guest` cut into pieces, each joined to the task that writes the part of `value` that it reads."""
        hosts, new = list(self.writers[value]), []
        others = (writer for own in guest.reads if own is not value for writer in self.writers[own])
        if not guest.kernel or not self.writers[value].keys().isdisjoint(others):
            return None
        dropped = [] if value.slot or len(self.readers[value]) > 1 else [value]
        for host in hosts:
            position = self._position(host, guest, _NEAR, apart=value)
            task = None if position is None else self._joined(host, guest, position, [value], dropped, value)
            if not task:
                return None
            new.append(task)
        is_covered = math.prod(guest.kernel.sweep.dims) == math.prod(value.desc.dims)
        return Change([*hosts, guest], new) if is_covered else None

    def recomputing(self, guest: Task) -> Change | None:
        """The map `guest`, which has one result, computed again inside each of that result's readers."""
        (value,) = guest.writes
        hosts, new = list(self.readers[value]), []
        last = max(host.position for host in hosts)
        if self._growth_by_delay(guest, last) > 0 and last - guest.position > _NEAR:
            return None
        for host in hosts:
            if not (task := self._joined(host, guest, host.position, [value], [value])):
                return None
            new.append(task)
        return Change([*hosts, guest], new)

    def _joined(
        self,
        host: Task,
        guest: Task,
        position: float,
        passed: Collection[Value],
        dropped: Collection[Value],
        part_of: Value | None = None,
    ) -> Task | None:
        if not (host.kernel and guest.kernel) or any(host.values[index] in passed for index in host.kernel.in_memory):
            return None
        if any(value.base in passed for value in (*host.values, *guest.values)):
            return None
        numbers = {value: index for index, value in enumerate(host.values)}
        join = Join(
            host.kernel,
            guest.kernel,
            tuple([numbers.setdefault(value, len(numbers)) for value in guest.values]),
            tuple([numbers[value] for value in dropped]),
            tuple([numbers[value] for value in dropped if value not in self._rounded]),
            numbers[part_of] if part_of else None,
        )
        kernel = self._joiner.kernel_for(join)
        return Task(position, host.nodes + guest.nodes, kernel, tuple(numbers), host.implementation) if kernel else None

    def _position(self, first: Task, last: Task, near: int, apart: Value | None = None) -> float | None:
        """Where one task can do the work of both: after all their inputs, and before all readers of their results.

        `last` does not wait for the other writers of `apart`.
        """
        writers = (own for value in last.reads if value is not apart for own in self.writers[value] if own is not first)
        readers = (own for value in first.writes for own in self.readers[value] if own is not last)
        ready = max((own.position for own in writers), default=-1.0)
        needed = min((own.position for own in readers), default=math.inf)
        if ready >= needed:
            return None
        freed = (value for value in last.reads if len(self.readers[value]) == 1)
        early, late = _size(last.writes) - _size(freed), self._growth_by_delay(first, last.position)
        options = [(early, first.position)] * (ready < first.position) + [(late, last.position)] * (
            needed > last.position
        )
        growth, position = min(options, default=(max(early, late), (ready + needed) / 2))
        is_cheap = growth * _NEGLIGIBLE <= _size(last.reads) or last.position - first.position <= near
        return position if is_cheap and ready < position < needed else None

    def _growth_by_delay(self, task: Task, position: float) -> int:
        """How many more bytes are alive meanwhile, if the task runs at this later position."""
        ending = (value for value in task.reads if not value.slot and _last(self.readers[value]) < position)
        return _size(ending) - _size(task.writes)


def _last(tasks: Iterable[Task]) -> float:
    return max(task.position for task in tasks)


def _size(values: Iterable[Value]) -> int:
    return sum(value.desc.size_bytes for value in values if not value.slot)
