"""The table of rules.

A rule takes every argument of its operator's schema by position, defaults included, and gets a `Value` for each tensor.
The lowering then converts its result to the dtype that PyTorch gives. A rule returns None for a result that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for ATen overloads such as `add.Tensor`. A bare name means the default overload."""

    def register(function: Rule) -> Rule:
        for name in names.split():
            packet, _, overload = name.partition(".")
            RULES[getattr(getattr(torch.ops.aten, packet), overload or "default")] = function
        return function

    return register


def rules(functions: Mapping[str, Callable[..., Any]]) -> None:
    for names, function in functions.items():
        rule(names)(function)
