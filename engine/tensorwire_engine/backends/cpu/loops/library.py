"""Compiles each loop for this processor when it is first needed, and keeps its machine code on disk."""

from __future__ import annotations

import hashlib
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_path

from .... import __version__
from .code import Code, Processor, Value

FOLDER = user_cache_path("tensorwire") / "cpu"
_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
_VERSION = (__version__, llvmlite.__version__, hashlib.sha256(_SOURCES).hexdigest())
_lock = threading.Lock()


class Library:
    def __init__(self, folder: Path, processor: Processor) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._folder = folder
        self._processor = processor
        target = llvm.Target.from_triple(processor.triple)
        self._machine = target.create_target_machine(processor.name, processor.features, opt=3, jit=True)
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._addresses: dict[Hashable, int] = {}

    def address(self, write: Callable[..., Value], *variant: Hashable) -> int:
        """Of the function that `write(code, *variant)` writes. A variant's `repr` names it on disk."""
        if (key := (write, variant)) not in self._addresses:
            with _lock:
                self._addresses[key] = self._addresses.get(key) or self._loaded(write, variant)
        return self._addresses[key]

    def _loaded(self, write: Callable[..., Value], variant: tuple[Hashable, ...]) -> int:
        identity = f"{_VERSION} {self._processor} {write.__module__} {write.__name__} {variant}"
        name = f"{write.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        if not (machine_code := _read(self._folder / name)):
            code = Code(name, self._processor)
            machine_code = _written(self._folder / name, self._compiled(code.finish(write(code, *variant))))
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


def _read(path: Path) -> bytes | None:
    """A file starts with the hash of its code: one that a crash cut short must not be run."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _written(path: Path, machine_code: bytes) -> bytes:
    """Where nothing can be written, each process compiles for itself."""
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(machine_code).digest() + machine_code)
        Path(file.name).replace(path)
    return machine_code


def host() -> Processor:
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


@cache
def _host_library() -> Library:
    return Library(FOLDER, host())


def library() -> Library:
    """The one that this process uses, and never frees: launches hold bare addresses of its code."""
    with _lock:
        return _host_library()
