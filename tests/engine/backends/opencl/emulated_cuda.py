"""libcuda's functions, as C callbacks over any OpenCL device. Like the real ones, they copy their arguments at once.

`pytest -p tests.engine.backends.opencl.emulated_cuda -m opencl` runs every OpenCL test through them.
"""

import bisect
import ctypes
import itertools
import os
import struct
import threading
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from tensorwire_engine.backends.opencl import device as opencl_device
from tensorwire_engine.backends.opencl.cuda import api, driver
from tensorwire_engine.backends.opencl.driver import Command
from tensorwire_engine.backends.opencl.opencl_driver import OpenClDriver

INVALID_CONTEXT = 201


def word(address):
    return ctypes.c_uint64.from_address(address)


def host(address, size):
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


class Cuda:
    """Every call runs to its end before it returns."""

    def __init__(self, context):
        self.calls, self.failures, self.objects = Counter(), {}, {}
        self._opencl, self._lock, self._current = OpenClDriver(context), threading.RLock(), threading.local()
        self._queue, self._handles, self._starts = self._opencl.queue(False), itertools.count(2**40, 2**36), []
        self._loading = threading.local()
        self.functions = {name: self._callback(name, types) for name, types in api.PROTOTYPES.items()}

    def driver(self):
        emulator = self

        class Driver(driver.CudaDriver):
            def load(self, program, source):
                emulator._loading.kernel = emulator._opencl.load(program, source), source.value_bytes
                return super().load(SimpleNamespace(get_info=lambda _: [b""]), source)

        return Driver(api.Context(self.functions, 0))

    def _callback(self, name, types):
        def call(*arguments):
            with self._lock:
                self.calls[name] += 1
                if not name.startswith(("cuCtx", "cuDevice")) and not getattr(self._current, "depth", 0):
                    return INVALID_CONTEXT
                return self.failures.get(name) or getattr(self, name)(*arguments) or 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)

    def _new(self, result, made=None):
        word(result).value = handle = next(self._handles)
        self.objects[handle] = made

    def _forget(self, handle, *_):
        del self.objects[handle]

    def cuMemFreeAsync(self, address, stream):
        if stream not in self.objects:
            os.abort()  # as the real one does
        del self.objects[address]

    def _nothing(self, *_):
        pass

    cuEventDestroy_v2 = cuGraphDestroy = cuGraphExecDestroy = cuMemFreeHost = _forget
    cuLibraryUnload = cuStreamDestroy_v2 = _forget
    cuEventSynchronize = cuGetErrorName = cuStreamQuery = cuStreamSynchronize = _nothing

    def cuDevicePrimaryCtxRetain(self, result, _):
        self._new(result)

    cuEventCreate = cuStreamCreate = cuDevicePrimaryCtxRetain

    def cuCtxPushCurrent_v2(self, _):
        self._current.depth = getattr(self._current, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, _):
        self._current.depth -= 1

    def cuEventRecord(self, event, _):
        self.objects[event] = time.perf_counter()

    def cuEventElapsedTime(self, result, start, end):
        ctypes.c_float.from_address(result).value = (self.objects[end] - self.objects[start]) * 1e3

    def cuMemHostAlloc(self, result, size, _):
        memory = np.empty(size, np.uint8)
        word(result).value, self.objects[memory.ctypes.data] = memory.ctypes.data, memory

    def cuMemAllocAsync(self, result, size, _):
        self._new(result, self._opencl.allocate(size))
        self._starts.append(word(result).value)

    def _place(self, address):
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        return self.objects[start], address - start

    def cuMemcpyHtoDAsync_v2(self, address, source, size, _):
        self._queue.write(*self._place(address), host(source, size))

    def cuMemcpyDtoHAsync_v2(self, target, address, size, _):
        self._queue.read(*self._place(address), host(target, size))

    def cuMemsetD8Async(self, address, byte, size, _):
        self._queue.write(*self._place(address), np.full(size, byte, np.uint8))

    def cuLibraryLoadData(self, result, *_):
        self._new(result, self._loading.kernel)

    def cuKernelGetFunction(self, result, library, *_):
        word(result).value = library

    cuLibraryGetKernel = cuKernelGetFunction

    def cuLaunchHostFunc(self, _, function, argument):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)

    def _launch(self, function, groups, group, pointers):
        kernel, value_bytes = self.objects[function]
        places = [word(pointers + 8 * index).value for index in range(kernel.compiled.num_args)]
        value = ctypes.string_at(places.pop(), value_bytes) if value_bytes else b""
        return Command(kernel, groups, group, (), value), [word(place).value for place in places]

    def _run(self, command, addresses):
        self._queue.launch(command, [self.objects[address] for address in addresses])
        self._queue.finish()

    def cuLaunchKernel(self, function, groups, _y, _z, group, *rest):
        self._run(*self._launch(function, groups, group, rest[-2]))

    def _node(self, parameters):
        function, groups, _, _, group, _, _, _, pointers = struct.unpack("P7IP", ctypes.string_at(parameters, 48))
        return self._launch(function, groups, group, pointers)

    def cuGraphCreate(self, result, _):
        self._new(result, {})

    def cuGraphAddKernelNode_v2(self, result, graph, _edges, _count, parameters):
        word(result).value = node = next(self._handles)
        self.objects[graph][node] = set(), self._node(parameters)

    def cuGraphAddDependencies(self, graph, earlier, later, count):
        for place in range(0, 8 * count, 8):
            self.objects[graph][word(later + place).value][0].add(word(earlier + place).value)

    def cuGraphInstantiateWithFlags(self, result, graph, _):
        self._new(result, dict(self.objects[graph]))

    def cuGraphExecKernelNodeSetParams_v2(self, ready, node, parameters):
        self.objects[ready][node] = self.objects[ready][node][0], self._node(parameters)

    def cuGraphLaunch(self, ready, _):
        """Of the nodes that may run, the last goes first, so that a missing edge shows."""
        waiting = dict(self.objects[ready])
        while waiting:
            node = next(node for node in reversed(waiting) if not waiting[node][0] & waiting.keys())
            self._run(*waiting.pop(node)[1])


def emulate(patch):
    """Makes every OpenCL device that opens from now on run through an emulator. Gives the list of those."""
    emulators, contexts, open_context = [], [], opencl_device._context_on

    def emulated(_):
        emulators.append(Cuda(contexts[-1]))
        return emulators[-1].driver()

    patch.setattr(opencl_device, "_context_on", lambda device: contexts.append(open_context(device)) or contexts[-1])
    patch.setattr(opencl_device, "cuda_driver", emulated)
    return emulators


def pytest_configure():
    emulate(pytest.MonkeyPatch())
