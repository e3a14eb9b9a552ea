"""Flattens nested dicts, lists and tuples into their leaves, and rebuilds them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """The structure of one container, without its leaves."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple[Branch | None, ...]
    """None stands for a leaf."""


def flatten(tree: Any) -> tuple[list[Any], Branch | None]:
    """The leaves, and a structure that can be hashed. A list of numbers is one leaf: an array."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def unflatten(leaves: Iterable[Any], structure: Branch | None) -> Any:
    return _unflatten(iter(leaves), structure)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(map(function, leaves), structure)


def paths(structure: Branch | None, start: str = "") -> Iterator[str]:
    """How Python would index each leaf, such as `['conv'][0]`."""
    if structure is None:
        yield start
        return
    for key, child in zip(structure.keys or range(len(structure.children)), structure.children, strict=True):
        yield from paths(child, f"{start}[{key!r}]")


def by_path(tree: Any) -> dict[str, Any]:
    leaves, structure = flatten(tree)
    return dict(zip(paths(structure), leaves, strict=True))


def classes_and_keys(structure: Branch | None) -> Iterator[Any]:
    """The objects that a structure itself holds: the class of each container, and the keys of each dict."""
    if structure is not None:
        yield structure.kind
        yield from structure.keys or ()
        for child in filter(None, structure.children):
            yield from classes_and_keys(child)


def is_list_of_numbers(value: object) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(entry, numbers.Number) or is_list_of_numbers(entry) for entry in value)
    )


def _flatten(node: Any, leaves: list[Any]) -> Branch | None:
    if not isinstance(node, (dict, list, tuple)) or is_list_of_numbers(node):
        leaves.append(node)
        return None
    if isinstance(node, dict):
        return Branch(dict, tuple(node), tuple([_flatten(child, leaves) for child in node.values()]))
    return Branch(type(node), None, tuple([_flatten(child, leaves) for child in node]))


def _unflatten(leaves: Iterator[Any], structure: Branch | None) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, branches = structure
    children = [_unflatten(leaves, branch) for branch in branches]
    if keys is not None:
        return dict(zip(keys, children, strict=True))
    return getattr(kind, "_make", kind)(children)
