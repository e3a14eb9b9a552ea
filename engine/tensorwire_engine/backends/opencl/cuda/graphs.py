"""Replays a primitive's launches as CUDA graphs."""

from __future__ import annotations

import ctypes
import struct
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
from .stream import Arguments, Stream

_MOST_LAUNCHES = 1024  # in one graph
_NODE = struct.Struct("P7I4P")  # CUDA_KERNEL_NODE_PARAMS


class Node(NamedTuple):
    command: Command
    slots: list[int]
    """Where its buffers are among the replay's addresses."""


class Graph:
    """Consecutive launches. It holds their buffers' addresses, so each run first updates those that have changed."""

    def __init__(self, cuda: Context, nodes: Sequence[Node], dependencies: list[list[int]], addresses: Array) -> None:
        self._cuda, self._nodes, self._lock = cuda, nodes, threading.Lock()
        self._all_slots = np.concatenate([node.slots for node in nodes])
        self._users = np.repeat(np.arange(len(nodes)), [len(node.slots) for node in nodes])
        self._addresses: Array | int = addresses[self._all_slots]
        self._graph = Resource(cuda, cuda.make("cuGraphCreate", 0), "cuGraphDestroy")
        self._handles: list[int] = []
        for node, before in zip(nodes, dependencies, strict=True):
            parameters, _arguments = _parameters(node, addresses)
            edges = (ctypes.c_uint64 * len(before))(*map(self._handles.__getitem__, before)), len(before)
            self._handles.append(cuda.make("cuGraphAddKernelNode_v2", self._graph.handle, *edges, parameters))
        ready = cuda.make("cuGraphInstantiateWithFlags", self._graph.handle, 0)
        self._ready = Resource(cuda, ready, "cuGraphExecDestroy")

    def launch(self, stream: Stream, addresses: Array) -> None:
        """An update does not affect the runs that are already queued."""
        wanted = addresses[self._all_slots]
        with self._lock:
            stale, self._addresses = self._addresses != wanted, 0  # matches nothing, should an update fail
            for index in set(self._users[stale].tolist()):
                parameters, _arguments = _parameters(self._nodes[index], addresses)
                self._cuda("cuGraphExecKernelNodeSetParams_v2", self._ready.handle, self._handles[index], parameters)
            self._addresses = wanted
            stream.enqueue("cuGraphLaunch", self._ready.handle)


def _parameters(node: Node, addresses: Array) -> tuple[bytes, Arguments]:
    """The first refers to the second's memory."""
    command = node.command
    arguments = Arguments(command, addresses[node.slots].tolist())
    sizes = command.groups, 1, 1, command.group, 1, 1, 0
    return _NODE.pack(command.kernel.function, *sizes, arguments.address, 0, 0, 0), arguments


class GraphReplay(Replay):
    def __init__(
        self, launches: Sequence[Launch], footprints: Footprints, cuda: Context, graphs: LRU[Hashable, Graph]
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

    def _run_natively(self, queue: Any, addresses: array[int], start: int, stop: int, halt: Halt) -> int:
        table, stop = np.frombuffer(addresses, np.uint64), min(stop, self._ends.get(start, start))
        while start < stop and not halt.is_set:
            end = min(stop, start + _MOST_LAUNCHES)
            if not (graph := self._graphs.get(key := (self._key, start, end))):
                nodes = [self._nodes[index] for index in range(start, end)]
                dependencies = self._footprints.dependencies(range(start, end))
                graph = self._graphs[key] = Graph(self._cuda, nodes, dependencies, table)
            graph.launch(queue, table)
            start = end
        return start
