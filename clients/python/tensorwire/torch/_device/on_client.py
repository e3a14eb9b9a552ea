"""Runs an operator that the server lacks with PyTorch's own kernel, on the client's CPU."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensorwire_engine.core.errors import Unimplemented

from .arguments import by_position, call_by_schema, is_written
from .memory import NAME
from .randomness import GENERATOR
from .tape import RECORDER, NeedsValues, users_line
from .transfers import on_cpu, to_device

_FILLS = {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"}

WARNED: set[str] = set()
"""The operators that have been named in a warning."""


class FallbackWarning(UserWarning):
    """An operator has run on the client's CPU. Its result is right, but its tensors have crossed the network."""


def run_on_client(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    schema = operator._schema
    given = by_position(schema, args, kwargs)
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    if draws and RECORDER.tape.is_subgraph:
        raise NeedsValues
    sources: dict[int, torch.Tensor] = {}
    downloads = False

    def local(value: Any, argument: Any) -> Any:
        nonlocal downloads
        if isinstance(value, torch.device):
            return torch.device("cpu") if value.type == NAME else value
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            copy = value
        elif argument.is_out or (operator._opname in _FILLS and is_written(argument)):  # only its shape counts
            copy = torch.empty_like(value, device="cpu")
        else:
            copy, downloads = on_cpu(value), downloads or value.numel() > 0
            copy = copy.clone() if is_written(argument) else copy
        if is_written(argument):
            sources[id(copy)] = value
        return copy

    copies = [
        tree_map(lambda leaf, own=own: local(leaf, own), value)
        for own, value in zip(schema.arguments, given, strict=True)
    ]
    with _seeded_by_device(draws), torch._C._DisableAutocast(), torch.no_grad():
        results = call_by_schema(operator, schema, copies)
        for copy in tree_leaves(copies):
            if (target := sources.get(id(copy))) is not None and target is not copy:
                (target if target.shape == copy.shape else target.resize_(copy.shape)).copy_(copy)
    if any(own.layout is not torch.strided for own in tree_leaves(results) if isinstance(own, torch.Tensor)):
        raise Unimplemented(f"{operator} gives a sparse tensor, and the device has none")
    if downloads:
        _warn(operator)
    return tree_map_only(torch.Tensor, lambda own: sources[id(own)] if id(own) in sources else to_device(own), results)


@contextmanager
def _seeded_by_device(draws: bool) -> Iterator[None]:
    """A draw follows the device's random state, and leaves the CPU's alone."""
    with torch.random.fork_rng([], enabled=draws):
        if draws:
            torch.default_generator.manual_seed(int(GENERATOR.next_seeds(1)[0]))
        yield


def _warn(operator: Any) -> None:
    name = str(operator.overloadpacket)
    if name not in WARNED:
        fact = f"{name}{users_line()} runs on this machine's CPU, since the server lacks it for these arguments"
        warnings.warn(f"{fact}. Its result is right, but its tensors cross the network.", FallbackWarning, 2)
        WARNED.add(name)
