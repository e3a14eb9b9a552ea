"""Reads the docstrings of a model's fields when a schema needs them. Pydantic would read them all at import."""

from __future__ import annotations

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path


def field_docstrings(model: type) -> dict[str, str]:
    """Each field's docstring. If a subclass redeclares a field, only the new declaration's docstring counts."""
    found: dict[str, str] = {}
    for own in reversed(model.__mro__):
        if own.__module__.startswith("tensorwire"):
            found |= _declared_in(own.__module__).get(own.__name__, {})
    return {name: text for name, text in found.items() if text}


@cache
def _declared_in(module: str) -> dict[str, dict[str, str]]:
    tree = ast.parse(Path(inspect.getfile(sys.modules[module])).read_bytes())
    return {node.name: _fields_of(node) for node in tree.body if isinstance(node, ast.ClassDef)}


def _fields_of(definition: ast.ClassDef) -> dict[str, str]:
    fields = {}
    for statement, following in pairwise([*definition.body, None]):
        match statement, following:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                fields[name] = inspect.cleandoc(text)
            case ast.AnnAssign(ast.Name(name)), _:
                fields[name] = ""
    return fields
