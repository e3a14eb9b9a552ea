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

_LONGEST_CACHED = 16_384


class Described(Protocol):
    @property
    def desc(self) -> MemoryDesc: ...

    @property
    def workspace_key(self) -> str | None:
        """Set on a workspace, by the operation that wrote it."""


def resolve_json(fields: Any, bindings: Bindings | None = None) -> Operation:
    """Parses and resolves a descriptor. The result is cached by the JSON text and the bindings."""
    text = json.dumps(fields)
    # Equal layouts may still differ in their axis order, which an output inherits.
    spelled = tuple((name, desc, desc and (tag_of(desc), desc.strides)) for name, desc in (bindings or {}).items())
    if len(text) + sum(len(name) for name, *_ in spelled) > _LONGEST_CACHED:
        return resolve(parse_descriptor(fields), bindings)
    return _resolve_text(text, spelled)


@lru_cache(4096)
def _resolve_text(text: str, spelled: tuple[tuple[str, MemoryDesc | None, object], ...]) -> Operation:
    return resolve(parse_descriptor(json.loads(text)), {name: desc for name, desc, _ in spelled})


def resolve_inline(fields: Any, args: Mapping[str, str], tensors: Mapping[str, Described]) -> Operation:
    """Resolves an op's own descriptor, taking what it leaves out from the tensors that `args` names."""
    bindings = {argument: tensors[name].desc if name in tensors else None for argument, name in args.items()}
    try:
        return resolve_json(fields, bindings)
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
