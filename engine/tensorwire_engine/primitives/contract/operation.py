"""A descriptor checked against its contract: complete, canonical, and ready to be built."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc, Model, identities, layout_of
from .attribute_rules import ATTRIBUTES, declare_attributes, refuse_foreign_attributes
from .descriptor import Descriptor
from .fields import changed_fields
from .signature import Argument, Bindings, IndexRule, Signature

WORKSPACE = "workspace"


@dataclass(frozen=True, eq=False)
class Operation:
    descriptor: Descriptor
    """Canonical, with a whole `MemoryDesc` in the field of every tensor that it has."""
    arguments: dict[str, Argument]
    index_rule: IndexRule | None
    unchanged: tuple[str, ...] = ()

    @cached_property
    def inputs(self) -> dict[str, MemoryDesc]:
        """The `inout` arguments too."""
        return {name: desc for name, (desc, role) in self.arguments.items() if role != "output"}

    @cached_property
    def outputs(self) -> dict[str, MemoryDesc]:
        return {name: desc for name, (desc, role) in self.arguments.items() if role == "output"}

    @cached_property
    def written(self) -> dict[str, MemoryDesc]:
        """The outputs and the `inout` arguments."""
        return {name: desc for name, (desc, role) in self.arguments.items() if role != "input"}

    @cached_property
    def input_identities(self) -> list[object]:
        return identities(self.inputs.values())

    @cached_property
    def key(self) -> str:
        """The same for every spelling of the descriptor, in every process."""
        return _digest(changed_fields(self.descriptor))

    @cached_property
    def workspace_key(self) -> str:
        """What a forward and a backward operation must share, for one to read the workspace of the other."""
        return workspace_key(self.descriptor)

    def id_on(self, engine_id: str) -> str:
        return hashlib.sha256(f"{engine_id} {self.key}".encode()).hexdigest()


def workspace_key(descriptor: Descriptor) -> str:
    shared = {}
    for name, value in changed_fields(descriptor).items():
        if name not in ("prop", "math_mode", "momentum", *ATTRIBUTES) and not name.startswith("diff_"):
            # An inline backward cannot see how forward's other tensors were stored, and no workspace depends on it.
            shared[name] = value.dims if isinstance(value, MemoryDesc) and name != "src" else value
    return _digest(shared)


def resolve(descriptor: Descriptor, bindings: Bindings | None = None) -> Operation:
    """`bindings` shows the inputs that the descriptor leaves out."""
    signature = Signature(descriptor, bindings or {})
    if not signature.forward:
        if descriptor.prop not in descriptor._backward_props:
            props = ", ".join(["forward_inference", "forward_training", *descriptor._backward_props])
            raise InvalidArguments(f"{descriptor.kind} takes the props {props}; got {descriptor.prop}")
        signature.fields["prop"] = descriptor._backward_props[descriptor.prop]
    refuse_foreign_attributes(descriptor, signature.forward)
    descriptor._declare(signature)
    declare_attributes(descriptor, signature)

    fields = dict(signature.fields)
    for name in vars(descriptor):
        if name in signature.tensors or name.startswith("diff_"):
            fields.setdefault(name, signature.tensors.get(name))
    return Operation(
        descriptor.model_copy(update=fields), signature.arguments, signature.index_rule, signature.unchanged
    )


def _spelled(value: object) -> object:
    if isinstance(value, MemoryDesc):
        return value.dims, value.dtype, layout_of(value)
    if isinstance(value, Operation):
        return value.key
    assert isinstance(value, Model)
    return changed_fields(value)


_CANONICAL = json.JSONEncoder(sort_keys=True, check_circular=False, default=_spelled)


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(_CANONICAL.encode(fields).encode()).hexdigest()
