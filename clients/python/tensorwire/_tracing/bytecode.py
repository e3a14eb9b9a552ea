"""Lists the variables, attributes and modules that a code object names."""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

Chain = tuple[str, ...]
"""The attributes that code loads right after a name: `("random", "rand")` for `np` in `np.random.rand`."""

STORED: Chain = ("<stored>",)
"""The name is assigned or deleted, and its value is not read."""
LITERAL_LOOKUP: Chain = ("<literal lookup>",)
"""The name is called as `getattr(owner, "literal")`."""

_PADDING = {"CACHE", "EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_LITERAL_LOOKUP = re.compile(r"va*s(?:[cs]|va*)?\(")
"""A pattern over the letters of `_letter`: a variable, its attributes, a string, an optional default, and the call."""
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^:{}]*\.")


class Use(NamedTuple):
    name: str
    chain: Chain


class Names(NamedTuple):
    """What a code object names, with all the functions, lambdas and comprehensions that it defines."""

    globals: set[Use]
    cells: set[Use]
    attributes: set[Use]
    imports: set[str]
    """A relative import starts with a dot."""


@functools.lru_cache(1024)
def names_in(code: CodeType) -> Names:
    names = Names(set(), set(), set(), set())
    for block in _with_nested(code):
        instructions = [own for own in dis.get_instructions(block) if own.opname not in _PADDING]
        for index in range(len(instructions)):
            _add(names, instructions, index)
    return names


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _add(names: Names, instructions: list[dis.Instruction], index: int) -> None:
    instruction = instructions[index]
    operation, name = instruction.opname, instruction.argval
    is_store = operation.startswith(("STORE_", "DELETE_"))
    if operation in _GLOBAL_LOADS:
        if name in ("getattr", "hasattr") and (literal := _literal_argument(instructions[index + 1 :])):
            names.globals.add(Use(name, LITERAL_LOOKUP))
            names.attributes.add(Use(literal, ()))
        else:
            names.globals.add(Use(name, _chain(instructions, index)))
    elif operation in _CELL_LOADS:
        names.cells.add(Use(name, _chain(instructions, index)))
    elif is_store:
        uses = {"GLOBAL": names.globals, "DEREF": names.cells, "ATTR": names.attributes}
        uses.get(operation.partition("_")[2], set()).add(Use(name, STORED))
    elif operation == "IMPORT_NAME":
        is_absolute = instructions[index - 2].argval == 0
        names.imports.add(name if is_absolute else f".{name}")
    elif operation == "MATCH_CLASS" or (
        name in ("format", "format_map") and _may_format_attributes(instructions, index)
    ):
        names.attributes.add(Use("__dict__", ()))  # both read attributes whose names are not in the code object
    elif instruction.opcode in dis.hasname:
        names.attributes.add(Use(name, _chain(instructions, index)))


def _chain(instructions: list[dis.Instruction], index: int) -> Chain:
    loads = itertools.takewhile(lambda own: own.opname in _ATTRIBUTE_LOADS, instructions[index + 1 :])
    return tuple(load.argval for load in loads)


def _literal_argument(instructions: list[dis.Instruction]) -> str | None:
    """The attribute's name, if these instructions are the arguments and the call of `getattr(owner, "name")`."""
    letters = "".join(map(_letter, instructions[:16]))
    return instructions[letters.index("s")].argval if _LITERAL_LOOKUP.match(letters) else None


def _letter(instruction: dis.Instruction) -> str:
    if instruction.opname == "LOAD_CONST":
        return "s" if isinstance(instruction.argval, str) else "c"
    letters = {"LOAD_FAST": "v", "LOAD_DEREF": "v", "LOAD_GLOBAL": "v", "LOAD_ATTR": "a"}
    if instruction.opname == "CALL" and instruction.argval in (2, 3):
        return "("
    return letters.get(instruction.opname, "?")


def _may_format_attributes(instructions: list[dis.Instruction], index: int) -> bool:
    """Whether this may load the `format` method of a template such as `"{0.gain}"`."""
    load, template = instructions[index], instructions[index - 1]
    is_plain = _letter(template) == "s" and not _FIELD_WITH_ATTRIBUTE.search(template.argval)
    return load.opname in _ATTRIBUTE_LOADS and (load.is_jump_target or not is_plain)
