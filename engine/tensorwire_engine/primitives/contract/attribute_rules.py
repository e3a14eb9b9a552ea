"""Checks a descriptor's attributes, and adds the arguments that they bring."""

from __future__ import annotations

import math

from ...core.dtypes import FLOATS, INT8S, WHOLE_NUMBERS, DType
from ...core.errors import InvalidArguments, Unimplemented, brief
from ...core.layout import channels_last
from ...core.memory import MemoryDesc, retyped
from .algorithms import canonical_parameters
from .attributes import BinaryPostOp, EltwisePostOp, PostOp, PReLUPostOp, Quantization, SumPostOp, masked_dims
from .descriptor import Descriptor
from .signature import Signature

ATTRIBUTES = ("post_ops", "dropout", "scales", "zero_points")
CONDITIONS = (*INT8S, DType.BOOL)


def has_attributes(descriptor: Descriptor) -> bool:
    return any(getattr(descriptor, name) for name in ATTRIBUTES)


def refuse_foreign_attributes(descriptor: Descriptor, forward: bool) -> None:
    for name in filter(lambda name: getattr(descriptor, name), ATTRIBUTES):
        if not forward:
            raise Unimplemented(f"no implementation of {descriptor.kind} takes {name} under prop {descriptor.prop}")
        if name not in descriptor._attributes:
            raise InvalidArguments(f"{descriptor.kind} takes no {name}")


def require_whole_to_wrap(descriptor: Descriptor, signature: Signature) -> None:
    if has_attributes(descriptor) or any(desc.dtype.is_floating for desc in signature.tensors.values()):
        raise InvalidArguments(f"wrap: {descriptor.kind} wraps only between whole numbers, and without attributes")


def allow_masks(descriptor: Descriptor, attribute: str, allowed: dict[str, tuple[int, ...] | None]) -> None:
    """Limits `scales` or `zero_points` to these tensors and masks; None stands for any mask."""
    for name, entry in getattr(descriptor, attribute).items():
        if name not in allowed:
            raise InvalidArguments(f"{descriptor.kind} takes {attribute} for {', '.join(allowed)}, got {brief(name)}")
        if (masks := allowed[name]) is not None and entry.mask not in masks:
            choices = " or ".join(map(str, masks))
            raise InvalidArguments(f"{attribute}.{name}: {descriptor.kind} takes mask {choices}, got {entry.mask}")


def declare_attributes(descriptor: Descriptor, signature: Signature) -> None:
    _declare_quantization(signature, "scales", descriptor.scales, DType.F32)
    _declare_quantization(signature, "zero_points", descriptor.zero_points, DType.S32)
    for name in descriptor.zero_points:
        if (dtype := signature.tensors[name].dtype).is_floating:
            raise InvalidArguments(f"zero_points.{name}: zero points are for integer tensors, but {name} is {dtype}")
    if descriptor.dropout:
        signature.fixed("dropout_probability", [1], DType.F32)
        signature.fixed("dropout_seed", [1], DType.S64)
        signature.fixed("dropout_offset", [1], DType.S64)
        signature.tensors["dropout_mask"] = retyped(signature.tensors["dst"], DType.U8)
        signature.reads("dropout_probability", "dropout_seed", "dropout_offset")
        signature.writes("dropout_mask")
    if sum(post_op.kind == "sum" for post_op in descriptor.post_ops) > 1:
        raise InvalidArguments("post_ops: a chain has at most one sum")
    chain = []
    for index, post_op in enumerate(descriptor.post_ops):
        try:
            chain.append(_declare_post_op(signature, f"post_op_{index}_", post_op))
        except InvalidArguments as error:
            raise error if error.argument else InvalidArguments(f"post_ops[{index}]: {error.detail}") from None
    signature.fields["post_ops"] = tuple(chain)


def _declare_quantization(signature: Signature, attribute: str, entries: dict[str, Quantization], dtype: DType) -> None:
    for name, entry in sorted(entries.items()):
        dims = _masked(signature.tensors[name], entry.mask, f"{attribute}.{name}: ")
        signature.fixed(f"{attribute}_{name}", [math.prod(dims)], dtype)
        signature.reads(f"{attribute}_{name}")


def _declare_post_op(signature: Signature, prefix: str, post_op: PostOp) -> PostOp:
    """Returns the post-op in its canonical spelling."""
    dst = signature.tensors["dst"]
    match post_op:
        case SumPostOp(dtype=dtype):
            if dtype and dtype.itemsize != dst.dtype.itemsize:
                raise InvalidArguments(f"sum needs a dtype as wide as that of dst, {dst.dtype}; got {dtype}")
            signature.updates("dst")
            return post_op.model_copy(update={"dtype": None if dtype == dst.dtype else dtype})
        case EltwisePostOp():
            return post_op.model_copy(update=canonical_parameters(post_op.algorithm, post_op.alpha, post_op.beta))
        case BinaryPostOp():
            dtypes: dict[str, tuple[DType, ...]] = {"src_1": (*FLOATS, *WHOLE_NUMBERS)}
            if post_op.algorithm == "select":
                dtypes["src_2"] = CONDITIONS
            elif post_op.src_2:
                raise InvalidArguments(f"only select has a src_2, not {post_op.algorithm}")
            for name, allowed in dtypes.items():
                signature.source(prefix + name, allowed, spec=getattr(post_op, name))
                signature.require_broadcast(prefix + name, dst.dims)
                signature.reads(prefix + name)
            return post_op.model_copy(update={name: signature.tensors[prefix + name] for name in dtypes})
        case PReLUPostOp():
            layout = channels_last(len(dst.dims))
            signature.tensors[prefix + "weights"] = MemoryDesc(_masked(dst, post_op.mask), DType.F32, layout)
            signature.reads(prefix + "weights")
            return post_op


def _masked(desc: MemoryDesc, mask: int, place: str = "") -> tuple[int, ...]:
    if mask >> len(desc.dims):
        raise InvalidArguments(f"{place}mask {mask} names an axis that dims {list(desc.dims)} do not have")
    return masked_dims(desc.dims, mask)
