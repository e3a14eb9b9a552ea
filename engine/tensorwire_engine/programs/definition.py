"""The fields of a program, as the passes read them. `model.py` adds the contract, which needs those passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from ..core.cached import cached_property
from ..core.errors import InvalidArguments, brief
from ..core.memory import MemoryDesc, MemorySpec, Model, complete
from ..core.structures import Shared
from ..primitives import Descriptor
from ..primitives.contract.fields import Memory
from ..primitives.contract.operation import Operation, canonical_text
from ..wire.request import Arguments, Name

_SPELLED_OUT = {"dims", "dtype", "format"}


def _descriptor(value: object) -> object:
    if not isinstance(value, dict | Descriptor | Operation):
        raise ValueError(f"needs a descriptor (a program takes no ids), got {brief(value)}")
    return value


def _descriptor_or_index(value: object) -> object:
    return value if type(value) is int or type(value) is Operation else _descriptor(value)


def _by_name(value: object) -> object:
    if isinstance(value, list | tuple) and all(isinstance(name, str) for name in value):
        return dict.fromkeys(value)
    return {name: _quickly_parsed(spec) for name, spec in value.items()} if isinstance(value, dict) else value


def _quickly_parsed(spec: Any) -> object:
    """A model has hundreds of weights, in a few shapes. Any other spelling, and any fault, is left to pydantic."""
    if type(spec) is dict and spec.keys() == _SPELLED_OUT and type(dims := spec["dims"]) is list:
        with suppress(InvalidArguments, ValueError, TypeError):
            return _parsed(spec["dtype"], spec["format"], *dims)
    return spec


@lru_cache(1024, typed=True)
def _parsed(dtype: Any, format: Any, *dims: int) -> MemoryDesc:
    if dtype is None or format is None:
        raise ValueError("it depends on its place")
    return complete(MemorySpec(dims=dims, dtype=dtype, format=format))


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

    primitive: Annotated[Any, PlainValidator(_descriptor_or_index, json_schema_input_type=dict[str, Any] | int)]
    """A descriptor, which may leave out the memory descriptors of its inputs, or the index of one in `primitives`.
    `{"backward_of": n}` stands for the descriptor of the earlier op `ops[n]`, with the prop `backward`."""
    args: Arguments
    """The value for each argument. After the op, the name of an `inout` argument stands for its new value."""
    detach: bool = False
    """No gradient passes through this op."""
    recompute: Annotated[int, Field(ge=0, lt=2**31, strict=True)] = 0
    """Gradient checkpointing. The ops with the same number above 0 form a region. Backward computes the values inside a
    region again, so forward keeps only those that enter or leave it."""

    @classmethod
    def of(cls, operation: Operation, args: dict[str, str], detach: bool, recompute: int) -> ProgramOp:
        """For names that are known to be valid."""
        return cls._unchecked({"primitive": operation, "args": args, "detach": detach, "recompute": recompute})


class Listing(tuple[ProgramOp, ...], Shared):
    """The ops of a resolved program, each with its `Operation`. Its forward and backward programs share one."""

    checked: Any = None
    """What `resolve.py` found when it checked them."""

    @cached_property
    def counts(self) -> Counter[Operation]:
        """How many of the ops run each operation."""
        return Counter([op.primitive for op in self])

    @cached_property
    def nested(self) -> dict[Operation, Listing]:
        return {own: vars(own.descriptor)["ops"] for own in self.counts if own.descriptor.kind == "program"}

    @cached_property
    def count_unfolded(self) -> int:
        return len(self) + sum(self.counts[own] * (ops.count_unfolded - 1) for own, ops in self.nested.items())

    @cached_property
    def depth(self) -> int:
        return 1 + max((ops.depth for ops in self.nested.values()), default=0)

    @cached_property
    def canonical_text(self) -> str:
        return canonical_text([_op_to_json(op, op.primitive.key) for op in self])


class ProgramDefinition(Descriptor):
    """The inputs, ops and outputs of a program."""

    kind: Literal["program"] = "program"
    inputs: Tensors = Field(default_factory=dict)
    """A memory descriptor for each name. Inline, what is left out is that of the bound tensor."""
    primitives: tuple[Annotated[Any, PlainValidator(_descriptor, json_schema_input_type=dict[str, Any])], ...] = ()
    """Descriptors that `ops` name by index, so that repeated layers spell each one once."""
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
        return fields | {"ops": [_op_to_json(op, _primitive_to_json(op.primitive)) for op in vars(self)["ops"]]}

    def _to_short_json(self) -> dict[str, Any]:
        """Of a resolved program. Spells each distinct operation once, and a nested backward program not at all."""
        indices: dict[Operation, int] = {}
        forwards: dict[int, int] = {}
        ops = []
        for place, op in enumerate(self._ops):
            if (listing := self._ops.nested.get(op.primitive)) is not None:
                first = forwards.setdefault(id(listing), place)
                if _is_backward_of(op.primitive.descriptor, self._ops[first].primitive.descriptor) and first != place:
                    ops.append(_op_to_json(op, {"backward_of": first}))
                    continue
            ops.append(_op_to_json(op, indices.setdefault(op.primitive, len(indices))))
        fields = Descriptor.to_json(self.model_copy(update={"ops": ()}))
        primitives = [own.descriptor._to_short_json() if own in self._ops.nested else own.json for own in indices]
        return fields | {"primitives": primitives, "ops": ops}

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
            yield from op.primitive.descriptor._unfolded() if op.primitive in self._ops.nested else [op.primitive]

    @property
    def _ops(self) -> Listing:
        ops: Listing = vars(self)["ops"]
        return ops

    @property
    def _depth(self) -> int:
        return self._ops.depth


def _is_backward_of(backward: Descriptor, forward: Descriptor) -> bool:
    return vars(backward) == vars(forward) | {"prop": "backward"}


def _op_to_json(op: ProgramOp, primitive: object) -> dict[str, Any]:
    fields = {"primitive": primitive, "args": op.args}
    if op.detach:
        fields["detach"] = True
    if op.recompute:
        fields["recompute"] = op.recompute
    return fields


def _primitive_to_json(primitive: Operation | Descriptor | dict[str, Any] | int) -> object:
    own = primitive.descriptor if isinstance(primitive, Operation) else primitive
    return own.to_json() if isinstance(own, Descriptor) else own
