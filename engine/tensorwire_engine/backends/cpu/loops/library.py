"""Compiles each loop for this processor when it is first needed, and keeps its machine code on disk."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_path

from .... import __version__
from ....core.disk_cache import DiskCache
from .code import Code, Processor, Value

FOLDER = user_cache_path("tensorwire") / "cpu"
_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
_VERSION = (__version__, llvmlite.__version__, hashlib.sha256(_SOURCES).hexdigest())
_lock = threading.Lock()


class Library:
    def __init__(self, folder: Path, processor: Processor) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._disk = DiskCache(folder)
        self._processor = processor
        target = llvm.Target.from_triple(processor.triple)
        self._machine = target.create_target_machine(processor.name, processor.features, opt=3, jit=True)
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._addresses: dict[Hashable, int] = {}

    def address(self, write: Callable[..., Value], *variant: Hashable) -> int:
        """The address of the function that `write(code, *variant)` generates. The variant's `repr` is its cache key."""
        if (key := (write, variant)) not in self._addresses:
            with _lock:
                self._addresses[key] = self._addresses.get(key) or self._loaded(write, variant)
        return self._addresses[key]

    def _loaded(self, write: Callable[..., Value], variant: tuple[Hashable, ...]) -> int:
        identity = f"{_VERSION} {self._processor} {write.__module__} {write.__name__} {variant}"
        name = f"{write.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        if not (machine_code := self._disk.read(name)):
            code = Code(name, self._processor)
            machine_code = self._compiled(code.finish(write(code, *variant)))
            self._disk.write(name, machine_code)
        self._linker.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._linker.finalize_object()
        return int(self._linker.get_function_address(name))

    def _compiled(self, source: str) -> Any:
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
        builder = llvm.create_pass_builder(self._machine, options)
        builder.getModulePassManager().run(module, builder)
        return self._machine.emit_object(module)


def host() -> Processor:
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@cache
def _host_library() -> Library:
    return Library(FOLDER, host())


def library() -> Library:
    """This process's library. It is never freed, since launches hold raw addresses of its code."""
    with _lock:
        return _host_library()
