"""Splits a call's arguments or results into their tensors and the structure around them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensorwire_engine.core.errors import InvalidArguments, brief

from .._core.tensor import Tensor
from .._io.arrays import as_array
from .._io.chunks import PIECE_BYTES
from ._dtypes import TORCH_DTYPES

_SETTINGS = (type(None), bool, int, float, str, Enum, torch.dtype, torch.device)
_DATA = (torch.Tensor, Tensor, np.ndarray, torch.SymInt)


class TreeSpec(NamedTuple):
    """Nested tuples, lists, dicts, dataclasses and Hugging Face outputs, without their tensors. It is hashable."""

    build: Callable[..., Any] | None
    """Makes the container from `context` and its children. None stands for a tensor."""
    context: Any = None
    children: tuple[TreeSpec, ...] = ()

    def filled(self, tensors: Iterator[Any]) -> Any:
        if self.build is None:
            return next(tensors)
        return self.build(self.context, [child.filled(tensors) for child in self.children])


_TENSOR = TreeSpec(None)


def take_apart(value: Any, tensors: list[Any], role: str) -> TreeSpec:
    """Appends the tensors in `value` to `tensors`, and gives its structure. `role` names `value` in an error."""
    if isinstance(value, _DATA):
        tensors.append(value)
        return _TENSOR
    if type(value) is tuple:
        return TreeSpec(_tuple, None, tuple([take_apart(child, tensors, role) for child in value]))
    if type(value) is dict:
        return TreeSpec(_mapping, tuple(value), tuple([take_apart(child, tensors, role) for child in value.values()]))
    if isinstance(value, (*_SETTINGS, np.generic)):
        return TreeSpec(_setting, (type(value), value))
    children, structure = pytree.tree_flatten(value, is_leaf=lambda child: child is not value)
    build: Callable[..., Any]
    context: Any
    if isinstance(value, Mapping) and structure.is_leaf():
        build, context, children = _mapping, tuple(value), list(value.values())
    elif not structure.is_leaf():
        build, context = _registered, structure
    elif dataclasses.is_dataclass(value):
        names = tuple(field.name for field in dataclasses.fields(value) if field.init)
        build, context, children = _dataclass, (type(value), names), [getattr(value, name) for name in names]
    else:
        rule = f"the model's {role} must be tensors, numbers and strings, alone or in containers"
        raise InvalidArguments(f"{rule}; got a {type(value).__name__}")
    return TreeSpec(build, context, tuple(take_apart(child, tensors, role) for child in children))


def _setting(context: tuple[type, Any], _: object) -> Any:
    return context[1]


def _tuple(_: None, children: list[Any]) -> Any:
    return tuple(children)


def _mapping(keys: Sequence[Any], children: list[Any]) -> Any:
    return dict(zip(keys, children, strict=True))


def _registered(structure: pytree.TreeSpec, children: list[Any]) -> Any:
    return pytree.tree_unflatten(children, structure)


def _dataclass(context: tuple[type, Sequence[str]], children: list[Any]) -> Any:
    return context[0](**_mapping(context[1], children))


@lru_cache(256)
def _flat_structure(positional: int, keywords: tuple[str, ...]) -> TreeSpec:
    """Of a call whose arguments are all tensors, as most are."""
    tensor = np.empty(0)
    return take_apart(((tensor,) * positional, dict.fromkeys(keywords, tensor)), [], "inputs")


class Call:
    """The positional and keyword arguments of one call to the model."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        found: list[Any] = []
        if all(map(isinstance, values := [*args, *kwargs.values()], repeat(_DATA))):
            found, self.structure = values, _flat_structure(len(args), tuple(kwargs))
        else:
            self.structure = take_apart((tuple(args), dict(kwargs)), found, "inputs")
        if not found:
            raise InvalidArguments(f"the model needs at least one tensor among its inputs, got {brief((args, kwargs))}")
        self.originals = found
        """The caller's own tensors and arrays."""
        self.tensors = [own if isinstance(own, Tensor) else as_array(own) for own in found]
        self.shapes = [tuple(own.shape) for own in found]
        self.dtypes = tuple(map(_dtype, found))
        self.are_remote = tuple([isinstance(own, Tensor) for own in found])
        self.is_remote = any(self.are_remote)
        """Whether an input is a tensor of the session, so that the results are to stay on the server too."""

    @property
    def is_small(self) -> bool:
        """Whether its local inputs take no time to speak of to send."""
        return sum([own.nbytes for own in self.tensors if not isinstance(own, Tensor)]) <= PIECE_BYTES

    def write_back(self, position: int, values: torch.Tensor) -> None:
        """Gives a local input the values that the model wrote into it."""
        original = self.originals[position]
        if isinstance(original, torch.Tensor):
            original.detach().copy_(values)
        else:
            original[...] = as_array(values)


def example_call(inputs: Any, *target: Any) -> Call:
    """`inputs` is a tensor, a tuple of arguments, or a mapping of keyword arguments."""
    if isinstance(inputs, Mapping):
        return Call(target, inputs)
    return Call((*(inputs if isinstance(inputs, tuple) else [inputs]), *target), {})


def _dtype(tensor: Any) -> torch.dtype:
    if isinstance(tensor, Tensor):
        return TORCH_DTYPES[tensor.dtype]
    return tensor.dtype if isinstance(tensor, torch.Tensor) else getattr(torch, tensor.dtype.name)
