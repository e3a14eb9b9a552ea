"""Post-ops, scales and zero points, as clients write them."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from ...core.layout import MAX_RANK
from ...core.memory import DTypeName, Model, NotBoolean
from .algorithms import BinaryAlgorithm, EltwiseAlgorithm
from .fields import Bound, Memory, Real

MAX_POST_OPS = 32

Mask = Annotated[int, Field(ge=0, lt=2**MAX_RANK), NotBoolean]


class SumPostOp(Model):
    """Adds `scale · (old − zero_point)`, where `old` is what `dst` held before. `dst` must exist."""

    kind: Literal["sum"] = "sum"
    scale: Real = 1.0
    zero_point: Annotated[int, Field(ge=-(2**31), lt=2**31), NotBoolean] = 0
    dtype: DTypeName | None = None
    """How to read the bits of `old`: a dtype as wide as that of `dst`."""


class EltwisePostOp(Model):
    """Applies `scale · f(v)`."""

    kind: Literal["eltwise"] = "eltwise"
    algorithm: EltwiseAlgorithm
    alpha: Bound | None = None
    beta: Bound | None = None
    scale: Real = 1.0


class BinaryPostOp(Model):
    """Combines the value with the argument `post_op_<i>_src_1`; `select` also reads `post_op_<i>_src_2`."""

    kind: Literal["binary"] = "binary"
    algorithm: BinaryAlgorithm
    src_1: Memory = None
    src_2: Memory = None


class PReLUPostOp(Model):
    """Multiplies what is not positive by the argument `post_op_<i>_weights`, which is f32 and channels-last."""

    kind: Literal["prelu"] = "prelu"
    mask: Mask = 0
    """Bit i says that the weights vary along axis i."""


class Quantization(Model):
    """How a scale or a zero point varies over its tensor."""

    mask: Mask = 0
    """Bit i says that the value varies along axis i."""


PostOp = Annotated[SumPostOp | EltwisePostOp | BinaryPostOp | PReLUPostOp, Field(discriminator="kind")]


def masked_dims(dims: tuple[int, ...], mask: int) -> tuple[int, ...]:
    return tuple(dim if mask >> axis & 1 else 1 for axis, dim in enumerate(dims))
