"""Loads libdnnl and calls it."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from typing import Any

from tensorwire_engine.core.memory import MemoryDesc

_DATA_TYPES = {"bf16": 2, "f32": 3, "s8": 5, "u8": 6}
_NEW_NAMESPACE = -1
_UNIMPLEMENTED = 3
_CPU = _IN_ORDER = _TAG_ANY = 1


class Unimplemented(Exception):
    """The library has no implementation of this operation for this processor."""


@functools.cache
def load() -> ctypes.CDLL:
    """In a namespace of its own: NumPy and PyTorch bring other versions of libstdc++ and OpenMP."""
    path = os.environ.get("ONEDNN_LIBRARY", "libdnnl.so.3")
    dlmopen = ctypes.CDLL(None).dlmopen
    dlmopen.restype = ctypes.c_void_p
    if not (handle := dlmopen(ctypes.c_long(_NEW_NAMESPACE), os.fsencode(path), os.RTLD_NOW)):
        raise SystemExit(f"Cannot load {path}. Install conda-forge's onednn, and set ONEDNN_LIBRARY to its libdnnl.so.")
    library = ctypes.CDLL(path, handle=handle)
    library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int * 3)
    library.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
    library.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
    return library


def version() -> str:
    return ".".join(map(str, load().dnnl_version().contents))


def _to_c(value: Any) -> Any:
    if isinstance(value, float):
        return ctypes.c_float(value)
    return (ctypes.c_int64 * 12)(*value) if isinstance(value, list | tuple) else value


def call(function: str, *args: Any) -> None:
    """An int goes as a C int, a float as a C float, a list or tuple as `dnnl_dims_t`."""
    if status := getattr(load(), f"dnnl_{function}")(*map(_to_c, args)):
        raise (Unimplemented if status == _UNIMPLEMENTED else RuntimeError)(f"dnnl_{function} returned {status}")


class Handle:
    """An object of the library, made by `dnnl_<constructor>` and destroyed with this wrapper."""

    def __init__(self, noun: str, constructor: str, *args: Any) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        call(constructor, ctypes.byref(self._as_parameter_), *args)
        weakref.finalize(self, getattr(load(), f"dnnl_{noun}_destroy"), self._as_parameter_).atexit = False


@functools.cache
def engine() -> Handle:
    return Handle("engine", "engine_create", _CPU, ctypes.c_size_t(0))


@functools.cache
def stream() -> Handle:
    return Handle("stream", "stream_create", engine(), _IN_ORDER)


def memory_desc(desc: MemoryDesc, *, any_layout: bool = False) -> Handle:
    head = (len(desc.dims), desc.dims, _DATA_TYPES[desc.dtype])
    if any_layout:
        return Handle("memory_desc", "memory_desc_create_with_tag", *head, _TAG_ANY)
    return Handle("memory_desc", "memory_desc_create_with_string_tag", *head, desc.format.encode())
