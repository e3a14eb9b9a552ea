"""A oneDNN primitive with its buffers: built once, executed many times."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping

import numpy as np

from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.contract.operation import Operation

from .library import Handle, call, engine, load, memory_desc, stream
from .translate import argument_number, primitive_desc, reorder_desc

_QUERY_IMPLEMENTATION, _QUERY_ARGUMENT = 8, 255
_ALIGNMENT = 64


class _Memory:
    def __init__(self, md: Handle, data: Array | None = None) -> None:
        if data is None:  # from NumPy, as tensorwire's is, so that both get huge pages or neither does
            raw = np.zeros(load().dnnl_memory_desc_get_size(md) + 2 * _ALIGNMENT, np.uint8)
            data = raw[-raw.ctypes.data % _ALIGNMENT :]
        self.md, self._data = md, data
        self.handle = Handle("memory", "memory_create", md, engine(), ctypes.c_void_p(data.ctypes.data))


def _execution(desc: Handle, memories: Mapping[str, _Memory]) -> Callable[[], None]:
    primitive = Handle("primitive", "primitive_create", desc)
    pairs = [(argument_number(name), memory.handle._as_parameter_.value) for name, memory in memories.items()]
    arguments = (ctypes.c_int64 * 2 * len(pairs))(*pairs)

    def execute() -> None:
        call("primitive_execute", primitive, stream(), len(memories), arguments)
        call("stream_wait", stream())

    return execute


def _copy(source: _Memory, target: _Memory) -> None:
    _execution(reorder_desc(source.md, target.md), {"src": source, "dst": target})()


class Primitive:
    """A backward one reads the workspace of `forward`."""

    def __init__(self, operation: Operation, forward: Primitive | None = None) -> None:
        self._operation = operation
        self._desc = primitive_desc(operation, forward and forward._desc)
        self._memories = {name: _Memory(self._argument_desc(name)) for name in operation.arguments}
        if forward and "workspace" in self._memories:
            self._memories["workspace"] = forward._memories["workspace"]
        self.execute = _execution(self._desc, self._memories)

    @property
    def implementation(self) -> str:
        name = ctypes.c_char_p()
        call("primitive_desc_query", self._desc, _QUERY_IMPLEMENTATION, 0, ctypes.byref(name))
        return name.value.decode()

    def write(self, name: str, values: Array) -> None:
        _copy(self._plain(name, np.ascontiguousarray(values)), self._memories[name])

    def read(self, name: str) -> Array:
        desc = self._operation.arguments[name].desc
        values = np.empty(desc.dims, desc.dtype.numpy)
        _copy(self._memories[name], self._plain(name, values))
        return values

    def _plain(self, name: str, values: Array) -> _Memory:
        desc = self._operation.arguments[name].desc
        return _Memory(memory_desc(MemoryDesc(desc.dims, desc.dtype)), values)

    def _argument_desc(self, name: str) -> Handle:
        address = load().dnnl_primitive_desc_query_md(self._desc, _QUERY_ARGUMENT, argument_number(name))
        return Handle("memory_desc", "memory_desc_clone", ctypes.c_void_p(address))
