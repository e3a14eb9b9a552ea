"""The fields of a program, as the passes read them. `model.py` adds the contract, which needs those passes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from ..core.errors import brief
from ..core.memory import MemoryDesc, Model
from ..primitives import Descriptor
from ..primitives.contract.fields import Memory
from ..primitives.contract.operation import Operation
from ..wire.request import Name


def _descriptor(value: object) -> object:
    if not isinstance(value, dict | Descriptor | Operation):
        raise ValueError(f"needs a descriptor (a program takes no ids), got {brief(value)}")
    return value


def _by_name(value: object) -> object:
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return dict.fromkeys(value)
    return value


Names = Annotated[Sequence[Name], AfterValidator(lambda names: tuple(sorted(set(names))))]

if TYPE_CHECKING:  # callers may give any of these, while pydantic should report the faults of one form alone
    Tensors = Mapping[str, Memory] | Sequence[str]
    Ops = Sequence["ProgramOp | Mapping[str, Any]"]
else:
    Tensors = Annotated[
        dict[Name, Memory], BeforeValidator(_by_name, json_schema_input_type=dict[Name, Memory] | list[Name])
    ]
    Ops = tuple["ProgramOp", ...]


class ProgramOp(Model):
    """One op of a program."""

    primitive: Annotated[Any, PlainValidator(_descriptor, json_schema_input_type=dict[str, Any])]
    """A descriptor, which may leave out the memory descriptors of its inputs."""
    args: dict[str, Name]
    """The value for each argument. After the op, the name of an `inout` argument stands for its new value."""
    detach: bool = False
    """No gradient passes through this op."""


class ProgramDefinition(Descriptor):
    """The inputs, ops and outputs of a program."""

    kind: Literal["program"] = "program"
    inputs: Tensors = Field(default_factory=dict)
    """A memory descriptor for each name. Inline, what is left out is that of the bound tensor."""
    ops: Ops = ()
    """In order. Each name is assigned once."""
    outputs: Tensors = Field(default_factory=dict)
    """Names, or a memory descriptor for each name. An output is row-major unless that, or its op, says otherwise."""
    updates: dict[Name, Name] = Field(default_factory=dict)
    """For an input, the value that it takes when the program ends."""
    constants: Names = ()
    """Inputs that rarely change. What depends on them alone is computed once for each of their values."""
    wrt: Names = ()
    """The inputs whose gradients `backward` gives."""
    of: Names | None = None
    """The outputs whose gradients `backward` reads: every floating one, unless given."""
    diff_outputs: dict[Name, Memory] = Field(default_factory=dict)
    """By output, the dtype and layout in which `backward` reads its gradient: the output's own, unless given."""
    compute_dtype: Literal["bf16", "f16"] | None = None
    """Mixed precision: f32 products run in this dtype. Inputs, outputs and gradients keep theirs."""
    fuse: bool = True
    """False runs each op as it is written, in its own launches."""

    def to_json(self) -> dict[str, Any]:
        fields = Descriptor.to_json(self.model_copy(update={"ops": ()}))
        return fields | {"ops": [_op_to_json(op) for op in self._ops]}

    # The rest is for a resolved program, whose ops hold operations and whose tensors have whole descriptors.

    @property
    def _inputs(self) -> dict[str, MemoryDesc]:
        inputs: dict[str, MemoryDesc] = vars(self)["inputs"]
        return inputs

    @property
    def _outputs(self) -> dict[str, MemoryDesc]:
        outputs: dict[str, MemoryDesc] = vars(self)["outputs"]
        return outputs

    @property
    def _differentiated(self) -> Sequence[str]:
        return [name for name, desc in self._outputs.items() if desc.dtype.is_floating] if self.of is None else self.of

    def _output_gradient(self, output: str) -> MemoryDesc:
        desc: MemoryDesc = vars(self)["diff_outputs"].get(output) or self._outputs[output]
        return desc

    def _unfolded(self) -> Iterator[Operation]:
        for op in self._ops:
            nested = op.primitive.descriptor
            yield from nested._unfolded() if isinstance(nested, ProgramDefinition) else [op.primitive]

    @property
    def _ops(self) -> tuple[ProgramOp, ...]:
        ops: tuple[ProgramOp, ...] = vars(self)["ops"]
        return ops

    @property
    def _depth(self) -> int:
        nested = (op.primitive.descriptor for op in self._ops)
        return 1 + max((inner._depth for inner in nested if isinstance(inner, ProgramDefinition)), default=0)


def _op_to_json(op: ProgramOp) -> dict[str, Any]:
    primitive = op.primitive.descriptor if isinstance(op.primitive, Operation) else op.primitive
    fields = primitive if isinstance(primitive, dict) else primitive.to_json()
    return {"primitive": fields, "args": op.args} | ({"detach": True} if op.detach else {})
