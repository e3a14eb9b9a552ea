"""The base class of every kind's descriptor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import ValidationError

from ...core.errors import from_validation
from .common_fields import CommonFields, Prop
from .fields import to_json
from .signature import Signature

ONE_BACKWARD: dict[Prop, Prop] = {"backward": "backward", "backward_data": "backward"}


class Descriptor(CommonFields):
    """An operation, as fields and the memory descriptors of its tensors. Each kind is a subclass."""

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

    def _to_short_json(self) -> dict[str, Any]:
        """The same for a resolved descriptor, in its shortest spelling."""
        return self.to_json()

    def _declare(self, signature: Signature) -> None:
        """Checks the kind's rules, and states its tensors and which of them this prop reads and writes."""
        raise NotImplementedError
