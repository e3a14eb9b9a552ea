"""Checks an op's arguments against the tensors bound to them. The server and the SDK both use it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Protocol

from ..core.errors import TensorNotFound, brief, invalid
from ..core.memory import MemoryDesc, identities, tag_of
from ..primitives.contract.operation import WORKSPACE, Operation, resolve
from ..primitives.contract.signature import Bindings, Undescribed
from .kinds import parse_descriptor

_LONGEST_SMALL, _LONGEST_LARGE = 2**14, 2**19  # characters
_MOST_CACHED_OPS = 128


class Described(Protocol):
    @property
    def desc(self) -> MemoryDesc: ...

    @property
    def workspace_key(self) -> str | None:
        """Set on a workspace, by the operation that wrote it."""


def resolve_json(fields: Any, bindings: Bindings | None = None, is_nested: bool = False) -> Operation:
    """Parses and resolves a descriptor. The result is cached by the JSON text and the bindings."""
    is_program = isinstance(fields, dict) and fields.get("kind") == "program"
    if is_program and ("primitives" in fields or _is_long(fields.get("ops"))):
        return resolve(parse_descriptor(fields), bindings, is_nested)
    text = json.dumps(fields)
    # Equal layouts may still differ in their axis order, which an output inherits.
    spelled = tuple([(name, desc, desc and (tag_of(desc), desc.strides)) for name, desc in (bindings or {}).items()])
    length = len(text) + sum(map(len, bindings or ()))
    if length > (_LONGEST_SMALL if is_program else _LONGEST_LARGE):
        return resolve(parse_descriptor(fields), bindings, is_nested)
    return (_resolve_small if length <= _LONGEST_SMALL else _resolve_large)(text, spelled, is_nested and is_program)


def _is_long(ops: object) -> bool:
    return isinstance(ops, list) and len(ops) > _MOST_CACHED_OPS


def _resolve_text(text: str, spelled: tuple[tuple[str, MemoryDesc | None, object], ...], is_nested: bool) -> Operation:
    return resolve(parse_descriptor(json.loads(text)), {name: desc for name, desc, _ in spelled}, is_nested)


_resolve_small = lru_cache(4096)(_resolve_text)
_resolve_large = lru_cache(16)(_resolve_text)
"""For an op over all of a model's weights, which recurs in its program for every input shape."""


def resolve_inline(
    fields: Any, args: Mapping[str, str], tensors: Mapping[str, Described], is_nested: bool = False
) -> Operation:
    """Resolves an op's own descriptor, taking what it leaves out from the tensors that `args` names."""
    bindings = {argument: tensors[name].desc if name in tensors else None for argument, name in args.items()}
    try:
        return resolve_json(fields, bindings, is_nested)
    except Undescribed as error:
        if error.argument and error.argument in args:
            raise _not_found(error.argument, args[error.argument]) from None
        raise


def check_arguments(
    operation: Operation, args: Mapping[str, str], tensors: Mapping[str, Described], any_layout: bool = False
) -> None:
    """Raises unless `args` binds each input of the op to a matching one of `tensors`, and outputs to distinct names."""
    if _match_exactly(operation, args, tensors):
        return
    kind = operation.descriptor.kind
    for argument in args:
        if argument not in operation.arguments:
            known = ", ".join(operation.arguments)
            raise invalid(brief(argument)[1:-1], f"this {kind} has no such argument; it has {known}")
    written: dict[str, str] = {}
    for argument, (desc, role) in operation.arguments.items():
        name = args.get(argument)
        if name is not None and role != "input" and written.setdefault(name, argument) != argument:
            raise invalid(argument, f"outputs need distinct names, but {written[name]} is {brief(name)} too")
        if role == "output":
            continue
        if name is None:
            raise invalid(argument, f"{kind} needs this {role} argument, a tensor of {desc}")
        tensor = tensors.get(name)
        if tensor is None:
            raise _not_found(argument, name)
        if argument == WORKSPACE and tensor.workspace_key not in (None, operation.workspace_key):
            raise invalid(argument, f"this workspace was written for another descriptor than this {kind}'s")
        given = tensor.desc
        if given is not desc and (
            (given.dims, given.dtype) != (desc.dims, desc.dtype) if any_layout else given != desc
        ):
            raise invalid(argument, f"{kind} needs a tensor of {desc}, got {given}")


def _match_exactly(operation: Operation, args: Mapping[str, str], tensors: Mapping[str, Described]) -> bool:
    """The fast path: compares all descriptors at once, since a model has hundreds of weights."""
    if len(args) != len(operation.arguments) or WORKSPACE in args:
        return False
    try:
        given = identities([tensors[args[argument]].desc for argument in operation.inputs])
        written = {args[argument] for argument in operation.written}
    except KeyError:
        return False
    return given == operation.input_identities and len(written) == len(operation.written)


def _not_found(argument: str, name: str) -> TensorNotFound:
    return TensorNotFound(f"{argument}: there is no tensor {brief(name)}", argument=argument)
