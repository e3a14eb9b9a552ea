"""The fields that every descriptor has. A `Signature` needs no more of a descriptor than these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ...core.memory import Model
from .attributes import MAX_POST_OPS, PostOp, Quantization

Prop = Literal["forward_inference", "forward_training", "backward", "backward_data", "backward_weights"]


class CommonFields(Model):
    kind: str
    prop: Prop = "forward_inference"
    """The direction. A backward descriptor is the forward one with this changed."""
    post_ops: Annotated[Sequence[PostOp], Field(max_length=MAX_POST_OPS), AfterValidator(tuple)] = ()
    """Steps applied to the result before it is stored."""
    dropout: bool = False
    """Adds the inputs `dropout_probability`, `dropout_seed` and `dropout_offset`, and the output `dropout_mask`."""
    scales: dict[str, Quantization] = Field(default_factory=dict)
    """For each tensor X named here, adds the input `scales_X`."""
    zero_points: dict[str, Quantization] = Field(default_factory=dict)
    """For each integer tensor X named here, adds the input `zero_points_X`."""
    math_mode: Literal["strict", "tf32", "bf16", "f16"] = "strict"
    """The narrowest type that f32 products may use."""
