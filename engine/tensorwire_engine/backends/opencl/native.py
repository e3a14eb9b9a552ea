"""Compiles the small loops in LLVM's assembly that call a driver without the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import llvmlite.binding as llvm


def native_function(package: str, name: str, arguments: int) -> Callable[..., int]:
    """The function `name` in the package's file `name.ll`. Its arguments and its result have 64 bits."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    code = llvm.create_mcjit_compiler(llvm.parse_assembly(files(package).joinpath(f"{name}.ll").read_text()), machine)
    code.finalize_object()
    function: Any = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arguments))(code.get_function_address(name))
    function.code = code
    return function  # type: ignore[no-any-return]
