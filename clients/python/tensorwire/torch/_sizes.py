"""An export's symbolic sizes, and the guards that say for which shapes it is valid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from sympy import Integer, true  # type: ignore[import-untyped]

Dims = tuple[int, ...]


class Guards:
    """The conditions on the input shapes that the model's code and PyTorch's operators assumed during an export."""

    def __init__(self, inputs: Sequence[Any], examples: Sequence[Dims]) -> None:
        self.examples = examples
        self._sizes = [_expression(size) for fake in inputs for size in fake.shape]
        environment = inputs[0].fake_mode.shape_env
        deferred = [claim for claims in environment.deferred_runtime_asserts.values() for claim in claims]
        self._conditions = [environment.replace(guard.expr) for guard in (*environment.guards, *deferred)]
        self._ranges = dict(environment.var_to_range)
        self._hold_for = lru_cache(1024)(self._evaluate)

    def hold_for(self, shapes: Sequence[Dims]) -> bool:
        """Whether the export is valid for these shapes. PyTorch specializes on sizes 0 and 1, so no symbol covers
        them.
        """
        return shapes == self.examples or self._hold_for(tuple(shapes))

    def _evaluate(self, shapes: tuple[Dims, ...]) -> bool:
        pairs = list(zip(self._sizes, (Integer(size) for dims in shapes for size in dims), strict=True))
        symbols = {size: value for size, value in pairs if size.is_Symbol}
        return (
            all(value in self._ranges[symbol] for symbol, value in symbols.items())
            and all(size.xreplace(symbols) == value for size, value in pairs)
            and all(condition.xreplace(symbols) == true for condition in self._conditions)
        )


def are_equal(first: Sequence[int | torch.SymInt], second: Sequence[int | torch.SymInt]) -> bool:
    """Whether two shapes are equal for all values of their symbols. Unlike `==`, this adds no guard."""
    return list(map(_expression, first)) == list(map(_expression, second))


def _expression(size: int | torch.SymInt) -> Any:
    return Integer(size) if isinstance(size, int) else size.node.expr
