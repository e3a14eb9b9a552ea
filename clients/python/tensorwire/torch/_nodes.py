"""Reads the nodes of an exported graph."""

from __future__ import annotations

from typing import Any


def name_of(node: Any) -> str:
    """The operator's name, without its overload. Empty for any other node."""
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def operands_of(node: Any) -> dict[str, Any]:
    """An operator's arguments by name, in the order of its schema and with its defaults."""
    arguments = node.target._schema.arguments if name_of(node) else ()
    given = {argument.name: value for argument, value in zip(arguments, node.args, strict=False)} | dict(node.kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in arguments}


def example_size(size: Any) -> int:
    """The value that a symbolic size has in the export's example. Unlike `int`, this adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 0
