"""Compiles each loop for this processor when it is first needed, and keeps its machine code on disk."""

from __future__ import annotations

import ctypes
import hashlib
import sys
import threading
import time
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_path

from .... import __version__
from ....core.disk_cache import DiskCache
from .code import Code, Processor, Value

FOLDER = user_cache_path("tensorwire") / "cpu"
YIELD = "tensorwire_yield"
"""The symbol of the system's function that lets another thread run."""
_SOURCES = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
_VERSION = (__version__, llvmlite.__version__, hashlib.sha256(_SOURCES).hexdigest())
_CPU_INFO = Path("/proc/cpuinfo")
_ARM_DOT_PRODUCTS = {"asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}
_lock = threading.Lock()


class Function:
    """Loaded machine code. It is freed with the last reference to this object."""

    def __init__(self, name: str, machine_code: bytes, machine: Any) -> None:
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._linker.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._linker.finalize_object()
        self.address = int(self._linker.get_function_address(name))


class Library:
    """`write(code, *variant)` generates a function, and the variant's `repr` is its key on disk."""

    def __init__(self, folder: Path, processor: Processor) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.add_symbol(YIELD, ctypes.cast(_yield_function(), ctypes.c_void_p).value)
        self._disk = DiskCache(folder)
        self.processor = processor
        self._machine = self._new_machine()
        self._functions: WeakValueDictionary[Hashable, Function] = WeakValueDictionary()
        self._kept: dict[Hashable, Function] = {}

    def function(self, write: Callable[..., Value], *variant: Hashable) -> Function:
        if not (function := self._functions.get(key := (write, variant))):
            with _lock:
                function = self._functions[key] = self._functions.get(key) or self._loaded(write, variant)
        return function

    def address(self, write: Callable[..., Value], *variant: Hashable) -> int:
        """For the functions of which there is a fixed number. They stay loaded."""
        if (key := (write, variant)) not in self._kept:
            self._kept[key] = self.function(write, *variant)
        return self._kept[key].address

    def _new_machine(self) -> Any:
        triple, name, features = self.processor
        return llvm.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)

    def _loaded(self, write: Callable[..., Value], variant: tuple[Hashable, ...]) -> Function:
        identity = f"{_VERSION} {self.processor} {write.__module__} {write.__name__} {variant}"
        name = f"{write.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        if not (machine_code := self._disk.read(name)):
            code = Code(name, self.processor)
            machine_code = self._compiled(code.finish(write(code, *variant)))
            self._disk.write(name, machine_code)
        return Function(name, machine_code, self._new_machine())  # a linker takes ownership of its machine

    def _compiled(self, source: str) -> Any:
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        # The loops are written as they should run. LLVM's full pipeline would take half as long again, for no gain.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options()))
        return self._machine.emit_object(module)


@cache
def _yield_function() -> Any:
    """Where the system has none, Python's `sleep(0)` serves."""
    system = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
    found = (getattr(system, name) for name in ("sched_yield", "SwitchToThread") if hasattr(system, name))
    return next(found, None) or ctypes.CFUNCTYPE(None)(lambda: time.sleep(0))


def host() -> Processor:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the processor's name
        features = llvm.FeatureMap()
    if "neon" in features and _CPU_INFO.exists():
        features.update(_arm_features(_CPU_INFO.read_text()))
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())


def _arm_features(cpu_info: str) -> dict[str, bool]:
    """The dot products that every core has. Linux lists them, but LLVM does not pass them on."""
    cores = [line.split() for line in cpu_info.splitlines() if line.startswith("Features")]
    return {name: all(flag in core for core in cores) for flag, name in _ARM_DOT_PRODUCTS.items() if cores}


@cache
def _host_library() -> Library:
    return Library(FOLDER, host())


def library() -> Library:
    """This process's library. It is never freed, since launches hold raw addresses of its code."""
    with _lock:
        return _host_library()
