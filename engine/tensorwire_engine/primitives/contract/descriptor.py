"""What every kind's descriptor has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, ValidationError

from ...core.errors import InvalidArguments, from_validation
from ...core.memory import Model
from .attributes import MAX_POST_OPS, PostOp, Quantization
from .fields import to_json

if TYPE_CHECKING:
    from ..gradient import Tape, Value
    from .signature import Signature

Prop = Literal["forward_inference", "forward_training", "backward", "backward_data", "backward_weights"]

ONE_BACKWARD: dict[Prop, Prop] = {"backward": "backward", "backward_data": "backward"}


class Descriptor(Model):
    """An operation, as fields and the memory descriptors of its tensors. Each kind is a subclass."""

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

    _backward_props: ClassVar[dict[Prop, Prop]] = {}
    """The backward props that the kind takes, each with its canonical spelling."""
    _attributes: ClassVar[tuple[str, ...]] = ()
    """Which of `post_ops`, `dropout`, `scales` and `zero_points` the kind takes."""
    _elements: ClassVar[tuple[str, ...]] = ()
    """Fields that stand for elements of a tensor of any dtype, and so are not rounded to f32 as parameters are."""
    _example: ClassVar[dict[str, Any]]
    """A small request that runs: `fields`, `inputs` by argument, and the `outputs` that it must give."""
    _widest: ClassVar[list[dict[str, Any]]] = []
    """Whole descriptors that between them have every optional argument, where the example does not."""

    if not TYPE_CHECKING:  # type checkers go on seeing each kind's own fields

        def __init__(self, /, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise from_validation(error) from None

    def to_json(self) -> dict[str, Any]:
        """The descriptor as the HTTP API takes it."""
        return dict(to_json(self))

    def _declare(self, signature: Signature) -> None:
        """Checks the kind's rules, and states its tensors and which of them this prop reads and writes."""
        raise NotImplementedError

    def _gradient(self, tape: Tape) -> dict[str, Value]:
        """Records the ops that compute the gradients of the wanted inputs, and returns those by input.

        Called on a resolved `forward_training` descriptor without post-ops, scales or zero points.
        """
        if not self._backward_props:
            raise InvalidArguments(f"{self.kind} has no gradient")
        return tape.through_backward_props()
