"""The geometry that convolution, deconvolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from ...core.errors import InvalidArguments
from ...core.layout import Dims
from ...core.memory import NotBoolean

_Entry = Annotated[int, Field(ge=0, lt=2**31), NotBoolean]
_PositiveEntry = Annotated[int, Field(ge=1, lt=2**31), NotBoolean]
Paddings = Annotated[Sequence[_Entry], Field(max_length=3), AfterValidator(tuple)] | _Entry
Steps = Annotated[Sequence[_PositiveEntry], Field(max_length=3), AfterValidator(tuple)] | _PositiveEntry
"""An entry for each spatial axis, or one number for all of them."""


class Window(NamedTuple):
    """Along one axis: tap k of window o lies at o · stride + k · dilation − before."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, size: int) -> int:
        """How many windows fit along an axis of this size."""
        return (size + self.before + self.after - self.extent) // self.stride + 1


def per_axis(name: str, given: Sequence[int] | int, count: int) -> Dims:
    if isinstance(given, int):
        return (given,) * count
    if len(given) != count:
        raise InvalidArguments(f"{name} needs an entry for each of the {count} spatial axes, got {list(given)}")
    return tuple(given)


def windows(
    kernel: Dims, strides: Steps, dilation: Steps, padding_l: Paddings, padding_r: Paddings | None
) -> list[Window]:
    fields = {"strides": strides, "dilation": dilation, "padding_l": padding_l}
    fields["padding_r"] = padding_l if padding_r is None else padding_r
    return list(map(Window, kernel, *(per_axis(name, given, len(kernel)) for name, given in fields.items())))


def canonical_fields(geometry: Sequence[Window]) -> dict[str, object]:
    """One number where all axes agree, and no `padding_r` where it is `padding_l`."""
    _, strides, dilation, before, after = (own[0] if len(set(own)) == 1 else own for own in zip(*geometry, strict=True))
    return {
        "strides": strides,
        "dilation": dilation,
        "padding_l": before,
        "padding_r": None if after == before else after,
    }
