"""The contract of a program: many ops as one primitive."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from ..core.dtypes import DType
from ..core.errors import InvalidArguments, LimitExceeded, brief
from ..core.memory import MemoryDesc, Model
from ..primitives import Descriptor
from ..primitives.contract.descriptor import Prop
from ..primitives.contract.fields import Memory
from ..primitives.contract.operation import WORKSPACE, Operation
from ..primitives.contract.signature import Argument, Role, Signature
from ..wire.request import Name
from .passes.training import training_of

MAX_DEPTH = 16
MAX_UNFOLDED_OPS = 200_000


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


class Program(Descriptor):
    """Many ops as one primitive, which is planned as a whole and differentiated by changing its `prop`.

    Its arguments are its `inputs` and `outputs`. `forward_training` also writes a `workspace`. `backward` reads the
    inputs, that workspace and `diff_<output>`, and writes `diff_<input>` for each input in `wrt`.
    """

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

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward": "backward"}
    _example: ClassVar[dict[str, Any]] = {
        "fields": {
            "inputs": ["x", "w"],
            "ops": [
                {"primitive": {"kind": "matmul"}, "args": {"src": "x", "weights": "w", "dst": "h"}},
                {"primitive": {"kind": "eltwise", "algorithm": "relu"}, "args": {"src": "h", "dst": "y"}},
            ],
            "outputs": ["y"],
        },
        "inputs": {"x": {"data": [[1, 2]]}, "w": {"data": [[1, -1], [2, -2]]}},
        "outputs": {"y": [[5, 0]]},
    }

    def to_json(self) -> dict[str, Any]:
        fields = Descriptor.to_json(self.model_copy(update={"ops": ()}))
        return fields | {"ops": [_op_to_json(op) for op in self._ops]}

    # The following are for a resolved program.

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

    def _seed(self, output: str) -> MemoryDesc:
        desc: MemoryDesc = vars(self)["diff_outputs"].get(output) or self._outputs[output]
        return desc

    def _unfolded(self) -> Iterator[Operation]:
        for op in self._ops:
            nested = op.primitive.descriptor
            yield from nested._unfolded() if isinstance(nested, Program) else [op.primitive]

    @property
    def _ops(self) -> tuple[ProgramOp, ...]:
        ops: tuple[ProgramOp, ...] = vars(self)["ops"]
        return ops

    @property
    def _depth(self) -> int:
        nested = (op.primitive.descriptor for op in self._ops)
        return 1 + max((inner._depth for inner in nested if isinstance(inner, Program)), default=0)

    def _declare(self, signature: Signature) -> None:
        from .resolve import resolved_fields  # which resolves ops, and an op may be a program

        signature.fields |= resolved_fields(self, signature.bindings)
        program = self.model_copy(update=signature.fields)
        program._check_size()

        def declare(name: str, desc: MemoryDesc, role: Role) -> None:
            if name in signature.arguments:
                raise InvalidArguments(f"a {self.prop} program has an argument {brief(name)} of its own: rename yours")
            signature.arguments[name] = Argument(desc, role)

        for name, desc in program._inputs.items():
            declare(name, desc, "inout" if signature.forward and name in program.updates else "input")
        for name, desc in program._outputs.items() if signature.forward else ():
            declare(name, desc, "output")
        if self.prop == "forward_inference":
            return
        if not signature.forward and not self.wrt:
            raise InvalidArguments("wrt: a backward program needs the inputs whose gradients it is to give")
        training = training_of(program)
        signature.unchanged = training.inputs_read
        declare(WORKSPACE, MemoryDesc([training.workspace_bytes], DType.U8), "output" if signature.forward else "input")
        if not signature.forward:
            for name in program._differentiated:
                declare(f"diff_{name}", program._seed(name), "input")
            for name in self.wrt:
                declare(f"diff_{name}", program._inputs[name], "output")

    def _check_size(self) -> None:
        if self._depth > MAX_DEPTH:
            raise LimitExceeded(f"programs nest at most {MAX_DEPTH} deep", limit=MAX_DEPTH)
        if (count := sum(1 for _ in self._unfolded())) > MAX_UNFOLDED_OPS:
            detail = f"a program has at most {MAX_UNFOLDED_OPS:,} ops, nested ones included; got {count:,}"
            raise LimitExceeded(detail, limit=MAX_UNFOLDED_OPS)


def _op_to_json(op: ProgramOp) -> dict[str, Any]:
    primitive = op.primitive.descriptor if isinstance(op.primitive, Operation) else op.primitive
    fields = primitive if isinstance(primitive, dict) else primitive.to_json()
    return {"primitive": fields, "args": op.args} | ({"detach": True} if op.detach else {})
