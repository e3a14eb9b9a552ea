"""The tables of rules.

A rule takes every argument of its operator's schema by position, defaults included, and gets a `Value` for each tensor.
Its caller then converts its result to the dtype that PyTorch gives. A rule returns None for a result that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

Rule = TypeVar("Rule", bound=Callable[..., Any])
Table = dict[Any, Callable[..., Any]]

RULES: Table = {}
"""For exports and for the device."""
DEVICE_RULES: Table = {}
"""For the device alone, which looks here first."""
LAYER_RULES: Table = {}
"""The composite operators that the device records whole."""


def overload_of(name: str) -> Any:
    """An ATen overload such as `add.Tensor`. A bare name means the default overload."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def rule(names: str, table: Table = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(map(overload_of, names.split()), function))
        return function

    return register


def rules(functions: Mapping[str, Callable[..., Any]], table: Table = RULES) -> None:
    for names, function in functions.items():
        rule(names, table)(function)
