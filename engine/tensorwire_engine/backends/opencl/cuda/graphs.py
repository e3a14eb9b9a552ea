"""Replays a primitive's launches as CUDA graphs."""

from __future__ import annotations

import itertools
import threading
from array import array
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....compiler.concurrency import Footprints
from ....compiler.device import Halt, Launch, Replay
from ....core.dtypes import Array
from ....core.lru import LRU
from ..driver import Command
from ..launches import KernelLaunch
from .api import Context, Resource
from .stream import Stream, argument_words

_FIRST_GRAPH, _LATER_GRAPHS = 16, 64
"""In launches. The device starts on a graph only once the host has updated and submitted all of it."""
_MOST_LAUNCHES = 1024  # between two looks at the halt flag
_NODE = np.dtype(  # CUDA_KERNEL_NODE_PARAMS
    [("function", "u8"), ("grid", "3u4"), ("block", "3u4"), ("local", "u4"), ("arguments", "u8"), ("unused", "3u8")],
    align=True,
)


class Node(NamedTuple):
    command: Command
    slots: list[int]
    """Where its buffers are among the replay's addresses."""


class Graphs:
    """Consecutive launches, as a series of graphs.

    A graph holds its buffers' addresses, so a run first updates the nodes whose buffers have moved. That does not
    affect the runs that are already queued.
    """

    def __init__(
        self, cuda: Context, nodes: Sequence[Node], footprints: Footprints, first: int, addresses: Array
    ) -> None:
        """`first` is the number of the first launch."""
        self._cuda, self._nodes, self._lock = cuda, nodes, threading.Lock()
        self._lay_out_arguments()
        self._words[self._places] = addresses[self._slots]
        self._resources: list[Resource] = []
        bounds = sorted({0, *range(_FIRST_GRAPH, len(nodes), _LATER_GRAPHS), len(nodes)})
        calls: list[tuple[int, ...]] = []
        for start, stop in itertools.pairwise(bounds):
            calls += self._add_graph(range(start, stop), footprints.dependencies(range(first + start, first + stop)))
        self._calls = np.array(calls, np.uint64)
        """An update for each node, and after each graph's updates, its launch."""
        self._is_launch = self._calls[:, 0] == cuda.addresses["cuGraphLaunch"]
        self._updates = np.flatnonzero(~self._is_launch).repeat([len(node.slots) for node in nodes])
        """For each of `_places`, the call that updates its node."""
        self._is_due = self._is_launch.copy()

    def launch(self, stream: Stream, addresses: Array) -> None:
        wanted = addresses[self._slots]
        with self._lock:
            self._is_due[self._updates[self._words[self._places] != wanted]] = True
            self._words[self._places] = wanted
            self._calls[self._is_launch, 2] = stream.handle
            stream.submit(self._calls[self._is_due].tobytes())
            self._is_due[:] = self._is_launch  # only now, so that a failure leaves no node with a stale address

    def _lay_out_arguments(self) -> None:
        """All nodes' arguments are one array of words, and CUDA gets each as a pointer to its first word."""
        words, starts, places = array("Q"), [], list[int]()
        for command, slots in self._nodes:
            starts.append(len(words))
            places += range(len(words), len(words) + len(slots))
            words += argument_words(command, slots)
        self._words, self._places = np.frombuffer(words, np.uint64), np.array(places)
        self._slots = self._words[self._places].astype(np.intp)
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(words))
        self._parameters = parameters = np.zeros(len(starts), _NODE)
        parameters["function"] = [node.command.kernel.function for node in self._nodes]
        parameters["grid"] = [(node.command.groups, 1, 1) for node in self._nodes]
        parameters["block"] = [(node.command.group, 1, 1) for node in self._nodes]
        parameters["arguments"] = self._pointers.ctypes.data + 8 * np.array(starts)

    def _add_graph(self, nodes: range, edges: list[tuple[int, int]]) -> list[tuple[int, ...]]:
        """Gives the calls that update its nodes, and the one that launches it."""
        cuda, handles = self._cuda, np.zeros(len(nodes), np.uint64)
        graph = Resource(cuda, cuda.make("cuGraphCreate", 0), "cuGraphDestroy", needs=self._nodes)
        parameters = (self._parameters.ctypes.data + _NODE.itemsize * np.array(nodes)).tolist()
        for result, own in zip(itertools.count(handles.ctypes.data, 8), parameters):
            cuda("cuGraphAddKernelNode_v2", result, graph.handle, 0, 0, own)
        if edges:
            earlier, later = (handles[list(column)].tobytes() for column in zip(*edges, strict=True))
            cuda("cuGraphAddDependencies", graph.handle, earlier, later, len(edges))
        ready = cuda.make("cuGraphInstantiateWithFlags", graph.handle, 0)
        self._resources.append(Resource(cuda, ready, "cuGraphExecDestroy", needs=graph))
        update, launch = cuda.addresses["cuGraphExecKernelNodeSetParams_v2"], cuda.addresses["cuGraphLaunch"]
        updates = [(update, ready, *node, 0) for node in zip(handles.tolist(), parameters, strict=True)]
        return [*updates, (launch, ready, 0, 0, 0)]


class GraphReplay(Replay):
    def __init__(
        self, launches: Sequence[Launch], footprints: Footprints, cuda: Context, graphs: LRU[Hashable, Graphs]
    ) -> None:
        """`graphs` is the device's, and bounds the memory that they take in the driver."""
        super().__init__(launches)
        self._footprints, self._cuda, self._graphs, self._key = footprints, cuda, graphs, object()
        self._nodes = {
            index: Node(launch.command, list(map(self._slot, launch.buffers)))
            for index, launch in enumerate(launches)
            if isinstance(launch, KernelLaunch)
        }
        self._ends: dict[int, int] = {}
        """For each kernel's launch, the first one after it that is no kernel."""
        for index in reversed(self._nodes):
            self._ends[index] = self._ends.get(index + 1, index + 1)

    def _address(self, name: str, memory: Resource) -> int:
        return memory.handle

    def prepare(self, launches: range) -> None:
        start, unknown = launches.start, np.zeros(len(self._slots), np.uint64)
        while start < launches.stop:
            start = self._graphs_from(start, launches.stop, unknown)[1] if start in self._nodes else start + 1

    def _run_natively(self, queue: Any, addresses: array[int], start: int, stop: int, halt: Halt) -> int:
        table = np.frombuffer(addresses, np.uint64)
        while start < stop and start in self._nodes and not halt.is_set:
            graphs, start = self._graphs_from(start, stop, table)
            graphs.launch(queue, table)
        return start

    def _graphs_from(self, start: int, stop: int, addresses: Array) -> tuple[Graphs, int]:
        """The graphs of some kernels from `start` on, and the number of the launch after them."""
        end = min(stop, self._ends[start], start + _MOST_LAUNCHES)
        if not (graphs := self._graphs.get(key := (self._key, start, end))):
            nodes = [self._nodes[index] for index in range(start, end)]
            graphs = self._graphs[key] = Graphs(self._cuda, nodes, self._footprints, start, addresses)
        return graphs, end
