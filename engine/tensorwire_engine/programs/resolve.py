"""Validates a program's ops in order, by the rules of a request, and fills in the fields that it leaves out."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.errors import InvalidArguments, TensorwireError, brief, invalid
from ..core.layout import channels_last
from ..core.memory import ANY, MemoryDesc, MemorySpec, complete, tag_of
from ..primitives import Descriptor
from ..primitives.contract.operation import WORKSPACE, Operation, resolve
from ..primitives.contract.signature import Bindings, Undescribed
from .binding import check_arguments, resolve_inline
from .definition import Listing, ProgramDefinition, ProgramOp


@dataclass(frozen=True, eq=False, slots=True)
class _ValueInfo:
    desc: MemoryDesc
    workspace_key: str | None = None
    has_explicit_layout: bool = False
    is_nested_workspace: bool = False
    """Such a workspace is never allocated: it only ties a nested forward program to its backward."""


def resolved_fields(program: ProgramDefinition, bindings: Bindings) -> dict[str, object]:
    """Returns the completed fields. Names are sorted, so that the order in which they were given changes no plan."""
    inputs = {name: _input(program, name, spec, bindings.get(name)) for name, spec in _named(program.inputs)}
    ops, values, changed = _resolved_ops(program, inputs)

    outputs = {name: _output(name, spec, inputs, values) for name, spec in _named(program.outputs)}
    updates = dict(sorted(({name: name for name in changed if name in inputs} | program.updates).items()))
    _check_among("updates", updates, inputs, "inputs")
    for name, value in updates.items():
        old, new = inputs[name], _find("updates", value, values).desc
        if (new.dims, new.dtype) != (old.dims, old.dtype):
            raise InvalidArguments(f"updates: {brief(name)} is {old}, so it cannot become {brief(value)}, {new}")
    _check_among("constants", program.constants, inputs.keys() - updates.keys(), "inputs that are not updated")
    _check_among("wrt", program.wrt, _floating(inputs), "floating inputs")
    _check_among("of", program.of or (), _floating(outputs), "floating outputs")
    of = None if program.of == tuple(_floating(outputs)) else program.of
    fields = {"inputs": inputs, "primitives": (), "ops": ops, "outputs": outputs, "updates": updates, "of": of}
    return fields | {
        "diff_outputs": _output_gradients(program, outputs, bindings) if program.prop == "backward" else {}
    }


def _output_gradients(
    program: ProgramDefinition, outputs: Mapping[str, MemoryDesc], bindings: Bindings
) -> dict[str, MemoryDesc]:
    """The descriptors of the outputs' gradients, where they differ from the outputs' own."""
    _check_among("diff_outputs", program.diff_outputs, _floating(outputs), "floating outputs")
    gradients = {}
    for name in _floating(outputs) if program.of is None else program.of:
        output, bound = outputs[name], bindings.get(f"diff_{name}")
        spec: Any = program.diff_outputs.get(name) or bound or output
        desc = _completed(f"diff_outputs.{name}", spec, output)
        if not desc.dtype.is_floating:
            raise InvalidArguments(f"diff_{name}: a gradient is floating, got {desc.dtype}")
        if desc != output:
            gradients[name] = desc
    return gradients


def _named(tensors: Any) -> list[tuple[str, MemoryDesc | MemorySpec]]:
    return [(name, tensors[name] or MemorySpec()) for name in sorted(tensors)]


def _input(
    program: ProgramDefinition, name: str, spec: MemoryDesc | MemorySpec, bound: MemoryDesc | None
) -> MemoryDesc:
    if isinstance(spec, MemoryDesc):
        return spec
    if spec.dims is not None and spec.format != ANY:
        bound = None
    elif bound is None and spec.dims is None:
        raise Undescribed(f"{name}: the program's inputs give no dims, and no bound tensor shows them", argument=name)
    if spec.format == ANY:
        is_image = not bound and any(_convolves(program, op, name) for op in program._ops)
        spec = spec.model_copy(update={"format": str(channels_last(len(spec.dims or ()))) if is_image else None})
    try:
        return complete(spec, bound)
    except InvalidArguments as error:
        raise InvalidArguments(f"inputs.{name}: {error.detail}") from None


def _convolves(program: ProgramDefinition, op: ProgramOp, name: str) -> bool:
    if op.args.get("src") != name:
        return False
    return _fields(_primitive_of(program, op)).get("kind") in ("convolution", "deconvolution")


def _primitive_of(program: ProgramDefinition, op: ProgramOp) -> Any:
    if type(index := op.primitive) is not int:
        return op.primitive
    if not 0 <= index < len(program.primitives):
        raise InvalidArguments(f"primitive: the program has {len(program.primitives)} primitives, got {brief(index)}")
    return program.primitives[index]


class _Checked(NamedTuple):
    """What a listing was resolved for, and what follows from it."""

    context: object
    values: dict[str, _ValueInfo]
    changed: set[str]


def _resolved_ops(
    program: ProgramDefinition, inputs: Mapping[str, MemoryDesc]
) -> tuple[Listing, Mapping[str, _ValueInfo], set[str]]:
    """A backward program that is a copy of a resolved forward one has nothing new to check."""
    ops, context = program._ops, (inputs, program.compute_dtype, program.fuse)
    if type(ops) is not Listing or ops.checked is None or ops.checked.context != context:
        resolver = _Resolver(program, inputs)
        ops = resolver.listing()
        ops.checked = _Checked(context, resolver.values, resolver.changed)
    return ops, ops.checked.values, ops.checked.changed


class _Resolver:
    """Resolves a program's ops in order. An op that repeats an earlier one, on values alike, costs one look-up."""

    def __init__(self, program: ProgramDefinition, inputs: Mapping[str, MemoryDesc]) -> None:
        self._program = program
        self._infos: dict[Hashable, _ValueInfo] = {}
        self._known: dict[Hashable, tuple[Operation, list[tuple[str, _ValueInfo]]]] = {}
        self._ops: list[ProgramOp] = []
        self.values = {name: self._info(desc) for name, desc in inputs.items()}
        self.changed: set[str] = set()
        """The names that are bound to an `inout` argument."""

    def listing(self) -> Listing:
        for index, op in enumerate(self._program._ops):
            try:
                operation = self._add(op)
            except TensorwireError as error:
                raise _in_program(error._in_op(index)) from None
            self._ops.append(
                op if operation is op.primitive else ProgramOp.of(operation, op.args, op.detach, op.recompute)
            )
        return Listing(self._ops)

    def _add(self, op: ProgramOp) -> Operation:
        args, values, primitive = op.args, self.values, _primitive_of(self._program, op)
        key = id(primitive), *args, *map(values.get, args.values())
        if known := self._known.get(key):
            operation, results = known
            for argument, info in results:
                self._assign(argument, args[argument], info)
            return operation
        operation = self._check(op, primitive)
        roles = {argument: operation.arguments[argument].role for argument in args}
        if inouts := [args[argument] for argument, role in roles.items() if role == "inout"]:
            self.changed.update(inouts)
        else:
            self._known[key] = operation, [(own, values[args[own]]) for own, role in roles.items() if role == "output"]
        return operation

    def _check(self, op: ProgramOp, primitive: Any) -> Operation:
        """Resolves the op, and adds what it writes to `values`."""
        values, (operation, fields) = self.values, self._operation(op, primitive)
        check_arguments(operation, op.args, values, any_layout=True)
        is_program = operation.descriptor.kind == "program"
        for argument, name in op.args.items():
            desc, role = operation.arguments[argument]
            is_workspace = argument == WORKSPACE and operation.descriptor.prop != "forward_inference"
            if role != "output" and values[name].is_nested_workspace != (is_program and is_workspace):
                raise invalid(argument, _STAYS_INSIDE)
            if role == "output":
                spec = fields.get(argument)
                is_explicit = isinstance(spec, Mapping) and (spec.get("format") not in (None, ANY) or "strides" in spec)
                key = operation.workspace_key if is_workspace else None
                self._assign(argument, name, self._info(desc, key, is_explicit, is_program and is_workspace))
        return operation

    def _operation(self, op: ProgramOp, primitive: Any) -> tuple[Operation, Mapping[str, Any]]:
        """Also gives the fields as they were written."""
        if isinstance(primitive, dict) and primitive.keys() == {"backward_of"}:
            return self._backward_of(primitive["backward_of"], op), {}
        if isinstance(primitive, Operation) and not _inherited(self._program, _fields(primitive, shallow=True)):
            return primitive, {}
        fields = _fields(primitive)
        return resolve_inline(fields | _inherited(self._program, fields), op.args, self.values, is_nested=True), fields

    def _backward_of(self, index: object, op: ProgramOp) -> Operation:
        if type(index) is not int or not 0 <= index < len(self._ops):
            raise InvalidArguments(f"backward_of: needs the index of an earlier op, got {brief(index)}")
        backward = self._ops[index].primitive.descriptor.model_copy(update={"prop": "backward"})
        bindings = {own: self.values[name].desc if name in self.values else None for own, name in op.args.items()}
        return resolve(backward, bindings, is_nested=True)

    def _assign(self, argument: str, name: str, info: _ValueInfo) -> None:
        if name in self.values:
            raise invalid(argument, f"{brief(name)} is assigned twice; in a program each name is assigned once")
        self.values[name] = info

    def _info(self, desc: MemoryDesc, *details: Any) -> _ValueInfo:
        """One object for values alike, so that it can stand for them in a key."""
        key = desc, tag_of(desc), desc.strides, *details
        return self._infos.get(key) or self._infos.setdefault(key, _ValueInfo(desc, *details))


_STAYS_INSIDE = "the workspace of a nested program is for its backward alone, which must be an op of the same program"


def _fields(primitive: Operation | Descriptor | dict[str, Any], shallow: bool = False) -> dict[str, Any]:
    descriptor = primitive.descriptor if isinstance(primitive, Operation) else primitive
    return descriptor if isinstance(descriptor, dict) else vars(descriptor) if shallow else descriptor.to_json()


def _inherited(program: ProgramDefinition, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a nested program inherits from the enclosing one."""
    changes: dict[str, Any] = {}
    if fields.get("kind") == "program":
        if program.compute_dtype and not fields.get("compute_dtype"):
            changes["compute_dtype"] = program.compute_dtype
        if not program.fuse and fields.get("fuse", True):
            changes["fuse"] = False
    return changes


def _output(
    name: str, spec: MemoryDesc | MemorySpec, inputs: Collection[str], values: Mapping[str, _ValueInfo]
) -> MemoryDesc:
    if name in inputs:
        raise InvalidArguments(f"outputs: {brief(name)} is an input; a reorder gives it a second name")
    value = _find("outputs", name, values)
    default = value.desc if value.has_explicit_layout else MemoryDesc(value.desc.dims, value.desc.dtype)
    return _completed(f"outputs.{name}", spec, default)


def _completed(place: str, spec: MemoryDesc | MemorySpec, default: MemoryDesc) -> MemoryDesc:
    if isinstance(spec, MemorySpec):
        try:
            spec = complete(spec.model_copy(update={"format": None}) if spec.format == ANY else spec, default)
        except InvalidArguments as error:
            raise InvalidArguments(f"{place}: {error.detail}") from None
    if spec.dims != default.dims:
        raise InvalidArguments(f"{place}: needs dims {list(default.dims)}, got {list(spec.dims)}")
    return spec


def _find(field: str, name: str, values: Mapping[str, _ValueInfo]) -> _ValueInfo:
    if name not in values:
        raise InvalidArguments(f"{field}: no op of the program writes {brief(name)}")
    if values[name].is_nested_workspace:
        raise InvalidArguments(f"{field}: {_STAYS_INSIDE}")
    return values[name]


def _check_among(field: str, names: Iterable[str], allowed: Collection[str], what: str) -> None:
    for name in names:
        if name not in allowed:
            raise InvalidArguments(f"{field}: needs {what}, {brief(sorted(allowed))}; got {brief(name)}")


def _floating(tensors: Mapping[str, MemoryDesc]) -> dict[str, None]:
    return {name: None for name, desc in tensors.items() if desc.dtype.is_floating}


def _in_program(error: TensorwireError) -> TensorwireError:
    """Drops `op` and `argument`, which would point into the request. An unknown name is an invalid program."""
    if error.code == "tensor_not_found":
        return InvalidArguments(f"{error.detail}: it is no input of the program, and no earlier op writes it")
    return error._copy(op=None, argument=None)
