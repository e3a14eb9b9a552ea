"""What attributes do before and after an operation, as part of its own formula: they cost no pass of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, floor, load, parameter, philox, position, select
from ..compiler.sweep import Store
from ..compiler.view import View
from ..primitives import Descriptor
from ..primitives.contract.attribute_rules import has_attributes
from ..primitives.contract.attributes import BinaryPostOp, EltwisePostOp, PostOp, PReLUPostOp, SumPostOp, masked_dims
from . import formulas


def is_exact(op: Descriptor, plan: Plan, *arguments: str) -> bool:
    """Whether these tensors hold whole numbers that nothing turns into reals."""
    return not has_attributes(op) and not any(plan.desc(name).dtype.is_floating for name in arguments)


def product_type(op: Descriptor, plan: Plan) -> Type:
    """In which a sum of products is finished: whole while only zero points lie between it and an integer `dst`."""
    if not plan.forward or plan.has("bias") or op.scales or op.post_ops or op.dropout:
        return Type.REAL
    return Type.REAL if plan.desc("src").dtype.is_floating or plan.desc("dst").dtype.is_floating else Type.WHOLE


def quantization(op: Descriptor, plan: Plan, attribute: str, tensor: str, type: Type = Type.REAL) -> Expr | None:
    """The `scales` or `zero_points` of a tensor, if it has them, broadcasting as that tensor does."""
    if (entry := getattr(op, attribute).get(tensor)) is None:
        return None
    return load(plan.view(f"{attribute}_{tensor}").reshaped(masked_dims(plan.desc(tensor).dims, entry.mask)), type)


def dequantized(op: Descriptor, plan: Plan, tensor: str) -> Expr:
    value = plan.load(tensor)
    if zero_point := quantization(op, plan, "zero_points", tensor):
        value -= zero_point
    if scale := quantization(op, plan, "scales", tensor):
        value *= scale
    return value


def dropout_terms(plan: Plan) -> dict[str, Expr]:
    """What a draw needs from the three `dropout_` inputs: its `seed`, `counter`, `threshold` and `gain`."""
    probability = plan.load("dropout_probability")
    # floor((2^32 − 1) · p) with no f64: 2^32 · p is exact, and less p drops below its floor only if it is whole.
    p = select(probability > 0, formulas.clamp(probability, 0, 1), 0)
    scaled = p * 2.0**32
    whole = floor(scaled)
    return {
        "seed": plan.load("dropout_seed", Type.WHOLE),
        "counter": plan.load("dropout_offset", Type.WHOLE),
        "threshold": whole.to(Type.WHOLE) - (scaled - whole < p).to(Type.WHOLE),
        "gain": 1 / (1 - probability),
    }


class Dropout(NamedTuple):
    """One draw, which may be applied to several values."""

    kept: Expr
    gain: Expr

    @classmethod
    def draw(cls, plan: Plan, index: Expr) -> Dropout:
        """For the element with this logical index."""
        terms = dropout_terms(plan)
        return cls(philox(index, terms["seed"], terms["counter"]) > terms["threshold"], terms["gain"])

    def __call__(self, value: Expr) -> Expr:
        return select(self.kept, value * self.gain, 0)


def results(op: Descriptor, plan: Plan, value: Expr) -> list[Store]:
    """The stores of a forward primitive whose operation gives `value`: dropout, post-ops, then quantization."""
    mask = []
    if op.dropout:
        dropout = Dropout.draw(plan, position(plan.desc("dst").dims))
        value = dropout(value)
        if plan.keeps("dropout_mask"):
            mask.append(plan.store("dropout_mask", dropout.kept))
    for index, post_op in enumerate(op.post_ops):
        value = _post_op(plan, f"post_op_{index}_", post_op, value)
    if scale := quantization(op, plan, "scales", "dst"):
        value /= scale
    if zero_point := quantization(op, plan, "zero_points", "dst", value.type):
        value += zero_point
    return [plan.store("dst", value), *mask]


Finish = Callable[[Expr, Callable[[View], View]], tuple[Store, ...]]


@contextmanager
def rearranged(plan: Plan, stores_of: Callable[[Expr], list[Store]], type: Type = Type.REAL) -> Iterator[Finish]:
    """For a sweep whose axes are not those of `dst`, but a split or a slice of them.

    Yields a function of a value and of that change to a view. It gives `stores_of(value)`, with each view changed.
    """
    hole = Expr("hole", type)
    with plan.without_blocks(stores_of(hole)) as sweep:
        yield lambda value, change: sweep.with_views(change).with_nodes({hole: value}.get).stores


def _post_op(plan: Plan, prefix: str, post_op: PostOp, value: Expr) -> Expr:
    match post_op:
        case SumPostOp():
            before = plan.view_before("dst")
            old = load(before._replace(dtype=post_op.dtype or before.dtype))
            return value + parameter(post_op.scale) * (old - parameter(post_op.zero_point))
        case EltwisePostOp():
            value = formulas.eltwise(post_op.algorithm, value, post_op.alpha, post_op.beta)
            return value if post_op.scale == 1 else parameter(post_op.scale) * value
        case BinaryPostOp():
            condition = plan.load(prefix + "src_2", Type.TRUTH) if post_op.algorithm == "select" else None
            return formulas.binary(post_op.algorithm, value, plan.load(prefix + "src_1"), condition)
        case PReLUPostOp():
            return formulas.leaky(value, plan.load(prefix + "weights"))
