"""Validates a program's ops in order, by the rules of a request, and fills in the fields that it leaves out."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ..core.errors import InvalidArguments, TensorwireError, brief, invalid
from ..core.layout import channels_last
from ..core.memory import ANY, MemoryDesc, MemorySpec, complete
from ..primitives import Descriptor
from ..primitives.contract.operation import WORKSPACE, Operation
from ..primitives.contract.signature import Bindings, Undescribed
from .binding import check_arguments, resolve_inline
from .definition import ProgramDefinition, ProgramOp


class _ValueInfo(NamedTuple):
    desc: MemoryDesc
    workspace_key: str | None = None
    has_explicit_layout: bool = False
    is_nested_workspace: bool = False
    """Such a workspace is never allocated: it only ties a nested forward program to its backward."""


def resolved_fields(program: ProgramDefinition, bindings: Bindings) -> dict[str, object]:
    """Returns the completed fields. Names are sorted, so that the order in which they were given changes no plan."""
    inputs = {name: _input(program, name, spec, bindings.get(name)) for name, spec in _named(program.inputs)}
    values = {name: _ValueInfo(desc) for name, desc in inputs.items()}
    changed: set[str] = set()
    ops = []
    for index, op in enumerate(program._ops):
        try:
            operation = _resolve_op(program, op, values)
        except TensorwireError as error:
            raise _in_program(error._in_op(index)) from None
        ops.append(ProgramOp.model_construct(primitive=operation, args=op.args, detach=op.detach))
        changed.update(name for argument, name in op.args.items() if operation.arguments[argument].role == "inout")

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
    fields = {"inputs": inputs, "ops": tuple(ops), "outputs": outputs, "updates": updates, "of": of}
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
        is_image = not bound and any(_convolves(op, name) for op in program._ops)
        spec = spec.model_copy(update={"format": str(channels_last(len(spec.dims or ()))) if is_image else None})
    try:
        return complete(spec, bound)
    except InvalidArguments as error:
        raise InvalidArguments(f"inputs.{name}: {error.detail}") from None


def _convolves(op: ProgramOp, name: str) -> bool:
    return op.args.get("src") == name and _fields(op.primitive).get("kind") in ("convolution", "deconvolution")


def _resolve_op(program: ProgramDefinition, op: ProgramOp, values: dict[str, _ValueInfo]) -> Operation:
    """Resolves the op, and adds what it writes to `values`."""
    operation, fields = op.primitive, {}
    if not isinstance(operation, Operation) or _inherited(program, _fields(operation, shallow=True)):
        fields = _fields(operation)
        operation = resolve_inline(fields | _inherited(program, fields), op.args, values)
    check_arguments(operation, op.args, values, any_layout=True)
    is_program = isinstance(operation.descriptor, ProgramDefinition)
    for argument, name in op.args.items():
        desc, role = operation.arguments[argument]
        is_workspace = argument == WORKSPACE and operation.descriptor.prop != "forward_inference"
        if role != "output" and values[name].is_nested_workspace != (is_program and is_workspace):
            raise invalid(argument, _STAYS_INSIDE)
        if role == "output" and name in values:
            raise invalid(argument, f"{brief(name)} is assigned twice; in a program each name is assigned once")
        if role == "output":
            spec = fields.get(argument)
            has_explicit_layout = isinstance(spec, Mapping) and (
                spec.get("format") not in (None, ANY) or "strides" in spec
            )
            key = operation.workspace_key if is_workspace else None
            values[name] = _ValueInfo(desc, key, has_explicit_layout, is_nested_workspace=is_program and is_workspace)
    return operation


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
