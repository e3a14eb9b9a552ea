"""A descriptor checked against its contract: complete, canonical, and ready to be built."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import lru_cache
from json.encoder import encode_basestring_ascii
from typing import Any, TypeVar

from ...core.cached import cached_property
from ...core.dtypes import DType, accumulator
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc, Model, identities, layout_of
from ...core.structures import Shared
from ...core.symbolic import Symbol
from .attribute_rules import ATTRIBUTES, declare_attributes, refuse_foreign_attributes
from .descriptor import Descriptor
from .fields import changed_fields, f32
from .signature import Argument, Bindings, IndexRule, Signature

WORKSPACE = "workspace"

_M = TypeVar("_M", bound=Model)


@dataclass(frozen=True, eq=False)
class Operation(Shared):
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

    @property
    def updates(self) -> bool:
        """Whether it has `inout` arguments."""
        return len(self.written) > len(self.outputs)

    @cached_property
    def real(self) -> DType:
        """The dtype in which it computes: f64 if any argument is, else f32."""
        return accumulator(*(desc.dtype for desc, _ in self.arguments.values()))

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

    @cached_property
    def json(self) -> dict[str, Any]:
        """The descriptor's `to_json()`. Shared, so it must not be changed."""
        return self.descriptor.to_json()

    def id_on(self, engine_id: str) -> str:
        return hashlib.sha256(f"{engine_id} {self.key}".encode()).hexdigest()


def workspace_key(descriptor: Descriptor) -> str:
    shared = {}
    for name, value in changed_fields(descriptor).items():
        if name not in ("prop", "math_mode", "momentum", *ATTRIBUTES) and not name.startswith("diff_"):
            # An inline backward cannot see how forward's other tensors were stored, and no workspace depends on it.
            shared[name] = value.dims if isinstance(value, MemoryDesc) and name != "src" else value
    return _digest(shared)


def resolve(descriptor: Descriptor, bindings: Bindings | None = None, is_nested: bool = False) -> Operation:
    """`bindings` shows the inputs that the descriptor leaves out. `is_nested` says that it is an op of a program."""
    rounded = _in_f32(descriptor, descriptor._elements)
    operation = _resolved(rounded, bindings or {}, is_nested)
    keeps_digits = rounded is not descriptor and operation.real is DType.F64
    return _resolved(descriptor, bindings or {}, is_nested) if keeps_digits else operation


def _in_f32(model: _M, skipped: tuple[str, ...] = ()) -> _M:
    """A descriptor or a post-op with its real parameters rounded; the same object if it has none to round."""
    fields = vars(model)
    changes: dict[str, object] = {
        name: f32(value) for name, value in fields.items() if type(value) is float and name not in skipped
    }
    if fields.get("post_ops"):
        changes["post_ops"] = tuple(map(_in_f32, fields["post_ops"]))
    return model.model_copy(update=changes) if changes else model


def _resolved(descriptor: Descriptor, bindings: Bindings, is_nested: bool) -> Operation:
    signature = Signature(descriptor, bindings, is_nested)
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
    if type(value) is Symbol:
        return repr(value)
    assert isinstance(value, Model)
    return changed_fields(value)


_CANONICAL = json.JSONEncoder(sort_keys=True, check_circular=False, default=_spelled)


def canonical_text(value: Any) -> str:
    """The JSON that keys are digests of. The long parts of a program keep their own, as `canonical_text`."""
    if type(value) is MemoryDesc:
        return _desc_text(value)
    if type(value) is dict:
        entries = (f"{encode_basestring_ascii(name)}: {canonical_text(value[name])}" for name in sorted(value))
        return "{" + ", ".join(entries) + "}"
    if type(value) is str:
        return encode_basestring_ascii(value)
    return value.canonical_text if hasattr(type(value), "canonical_text") else _CANONICAL.encode(value)


_desc_text = lru_cache(4096)(_CANONICAL.encode)


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(canonical_text(fields).encode()).hexdigest()
