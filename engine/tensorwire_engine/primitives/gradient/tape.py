"""The tape on which gradient rules record ops, with helpers for the common ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...core.dtypes import FLOAT8S, DType
from ...core.layout import Tag
from ...core.memory import MemoryDesc, like, tag_of
from ..contract.algorithms import BinaryAlgorithm
from ..contract.attributes import BinaryPostOp, EltwisePostOp, PostOp
from ..contract.descriptor import Descriptor
from ..contract.operation import Operation, resolve
from ..kinds.binary import Binary
from ..kinds.eltwise import Eltwise
from ..kinds.fill import Fill
from ..kinds.reduction import Reduction
from ..kinds.reorder import Reorder
from ..kinds.transpose import Transpose


class Value(NamedTuple):
    """A tensor, named after an argument of the forward op (`src`, `diff_dst`) or after the op that makes it."""

    name: str
    desc: MemoryDesc


Step = EltwisePostOp | tuple[BinaryAlgorithm, Value | float] | tuple[BinaryAlgorithm, Value | float, Value]
"""One elementwise step: a function, or a binary algorithm with its `src_1` and, for `select`, its `src_2`."""


class GradientOp(NamedTuple):
    operation: Operation
    args: dict[str, str]


class Tape:
    """Records a rule's ops. `tape["src"]` is a tensor of the forward op, and `tape["diff_dst"]` a gradient."""

    def __init__(self, forward: Operation, wanted: Collection[str]) -> None:
        self.wanted = [name for name in forward.arguments if name in wanted]
        self.ops: list[GradientOp] = []
        self.real = forward.real
        """The dtype of the values that must not be rounded."""
        self._forward = forward

    def __getitem__(self, name: str) -> Value:
        return Value(name, self._forward.arguments[name.removeprefix("diff_")].desc)

    def has(self, name: str) -> bool:
        return name in self._forward.arguments

    def apply(self, descriptor: Descriptor, **inputs: Value) -> Value:
        """Records an op, whose input memory descriptors come from `inputs`, and returns its `dst`."""
        return self.record(descriptor, inputs)["dst"]

    def record(self, descriptor: Descriptor, inputs: Mapping[str, Value]) -> dict[str, Value]:
        """Records an op, and returns all its outputs. An omitted input defaults to the forward tensor of that name."""
        operation = resolve(descriptor, {argument: value.desc for argument, value in inputs.items()})
        values = {}
        for name, (desc, role) in operation.arguments.items():
            values[name] = (
                Value(f"{len(self.ops)}.{name}", desc) if role == "output" else inputs.get(name) or self[name]
            )
            assert values[name].desc == desc, f"{descriptor.kind} needs {name} as {desc}, got {values[name].desc}"
        self.ops.append(GradientOp(operation, {name: value.name for name, value in values.items()}))
        return {name: value for name, value in values.items() if operation.arguments[name].role == "output"}

    def zeros(self, desc: MemoryDesc) -> Value:
        return self.apply(Fill(dst=desc))

    def constant(self, number: float, beside: Value) -> Value:
        """A single-element constant with the rank of `beside`, so that it broadcasts to it."""
        return self.apply(Fill(value=number, dst=MemoryDesc([1] * len(beside.desc.dims), self.real)))

    def converted(self, value: Value, desc: MemoryDesc) -> Value:
        return value if value.desc == desc else self.apply(Reorder(dst=desc), src=value)

    def summed(self, value: Value, desc: MemoryDesc) -> Value:
        """Undoes broadcasting: sums over the axes on which `desc` has a 1."""
        if value.desc.dims == desc.dims:
            return self.converted(value, desc)
        if 0 in value.desc.dims:
            return self.zeros(desc)
        total = Reduction(algorithm="sum", dst=_without_f8(desc))
        return self.converted(self.apply(total, src=self.converted(value, _without_f8(value.desc))), desc)

    def permuted(self, value: Value, order: Sequence[int]) -> Value:
        """A transpose whose layout is permuted with its axes: no byte moves, so it need not be run as a copy."""
        if list(order) == sorted(order):
            return value
        desc, (outer, blocks) = value.desc, tag_of(value.desc)
        dims = [desc.dims[axis] for axis in order]
        if desc.strides is None:
            tag = Tag(tuple(map(order.index, outer)), tuple((order.index(axis), size) for axis, size in blocks))
            dst = MemoryDesc(dims, desc.dtype, tag)
        else:
            dst = MemoryDesc(dims, desc.dtype, strides=[desc.strides[axis] for axis in order])
        return self.apply(Transpose(permutation=order, dst=dst), src=value)

    def compute(self, value: Value, first: Step, *others: Step, dst: MemoryDesc | DType | None = None) -> Value:
        """Records the steps as one op with post-ops, so that only the result is rounded. The first step sets the
        dims.
        """
        inputs = {"src": value}

        def bound(step: Step, prefix: str) -> EltwisePostOp | BinaryPostOp:
            if isinstance(step, EltwisePostOp):
                return step
            for name, operand in zip(("src_1", "src_2"), step[1:], strict=False):
                inputs[prefix + name] = operand if isinstance(operand, Value) else self.constant(operand, value)
            return BinaryPostOp(algorithm=step[0])

        head = bound(first, "")
        chain: list[PostOp] = [bound(step, f"post_op_{index}_") for index, step in enumerate(others)]
        spec = dst if isinstance(dst, MemoryDesc) else {"dtype": dst or self.real}
        if isinstance(head, BinaryPostOp):
            return self.apply(Binary(algorithm=head.algorithm, post_ops=chain, dst=spec), **inputs)
        assert head.scale == 1, "only a post-op has a scale"
        function = Eltwise(algorithm=head.algorithm, alpha=head.alpha, beta=head.beta, post_ops=chain, dst=spec)
        return self.apply(function, **inputs)

    def through_backward_props(self, **inputs: Value) -> dict[str, Value]:
        """Differentiates through the kind's backward props, using the cheapest that give the wanted gradients."""
        forward = self._forward.descriptor.model_copy(update={"dropout": False})
        results: dict[str, Value] = {}
        variants = [forward.model_copy(update={"prop": prop}) for prop in sorted(forward._backward_props, reverse=True)]
        gives = [{name.removeprefix("diff_") for name in resolve(variant).outputs} for variant in variants]
        whole = next((index for index, given in enumerate(gives) if given.issuperset(self.wanted)), None)
        for index, (variant, given) in enumerate(zip(variants, gives, strict=True)):
            if index == whole or (whole is None and given.intersection(self.wanted)):
                results |= self.record(variant, inputs)
        return {name: results[f"diff_{name}"] for name in self.wanted if f"diff_{name}" in results}


def _without_f8(desc: MemoryDesc) -> MemoryDesc:
    return like(desc, dtype=DType.F32) if desc.dtype in FLOAT8S else desc
