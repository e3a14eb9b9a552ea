"""The contract of `pad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from ...core.dtypes import ALL_DTYPES
from ...core.errors import InvalidArguments, invalid
from ...core.layout import MAX_RANK
from ...core.memory import like
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Whole
from ..contract.scalars import Scalar, as_stored
from ..contract.signature import Signature

_PerAxis = Annotated[Sequence[Whole], Field(max_length=MAX_RANK), AfterValidator(tuple)]
_MOST_EXTENDED_AXES = 5  # each extended axis triples the number of regions to copy


class Pad(Descriptor):
    """Adds elements before and after each axis, as PyTorch's `pad` does. Negative padding crops.

    An axis of size I becomes one of `padding_l` + I + `padding_r`. `dst` is like `src`. With 2 on both sides
    of `a b c`:

    | `mode` | `dst` | Padding on each side |
    |---|---|---|
    | `constant` | `v v a b c v v`, with v the `value` | any |
    | `reflect` | `c b a b c b a` | less than I |
    | `replicate` | `a a a b c c c` | any, if I is not 0 |
    | `circular` | `b c a b c a b` | at most I; an axis is cropped before it wraps round |

    Modes other than `constant` can pad at most 5 axes. The forward props take any dtype, and convert it as `reorder`
    does.

    Backward adds each element of `diff_dst` to the one of `diff_src` that it came from.
    """

    kind: Literal["pad"] = "pad"
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    padding_l: _PerAxis
    """The padding before each axis of `src`, starting with axis 0."""
    padding_r: _PerAxis | None = None
    """The padding after each axis. Defaults to `padding_l`."""
    value: Scalar = 0
    """What `constant` pads with, as in `fill`."""
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _elements = ("value",)
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"padding_l": [0, 2], "padding_r": [0, -1], "value": 9},
        "inputs": {"src": {"data": [[1, 2, 3], [4, 5, 6]]}},
        "outputs": {"dst": [[9, 9, 1, 2], [9, 9, 4, 5]]},
    }

    def _sides(self) -> tuple[Sequence[int], Sequence[int]]:
        return self.padding_l, self.padding_l if self.padding_r is None else self.padding_r

    def _declare(self, signature: Signature) -> None:
        dtypes = ALL_DTYPES if signature.forward else signature.dtypes()
        src = signature.source("src", dtypes)
        before, after = self._sides()
        got = f"got padding_l {list(before)} and padding_r {list(after)} for dims {list(src.dims)}"
        if not len(before) == len(after) == len(src.dims):
            raise invalid("src", f"pad needs an entry for each axis; {got}")
        axes = list(zip(before, src.dims, after, strict=True))
        for axis in axes:
            if rule := self._broken_rule(*axis):
                raise invalid("src", f"pad needs {rule}; {got}")
        if self.mode != "constant":
            if self.value:
                raise InvalidArguments(f"only constant padding has a value, not {self.mode}; got {self.value}")
            if sum(max(left, right) > 0 for left, _, right in axes) > _MOST_EXTENDED_AXES:
                raise invalid("src", f"{self.mode} padding extends at most {_MOST_EXTENDED_AXES} axes; {got}")
        dst = signature.result("dst", like(src, map(sum, axes)), dtypes)
        signature.fields["padding_r"] = None if after == before else after
        signature.fields["value"] = as_stored(self.value, dst.dtype)
        signature.reads("src" if signature.forward else "diff_dst")
        signature.writes("dst" if signature.forward else "diff_src")

    def _broken_rule(self, left: int, size: int, right: int) -> str | None:
        if left + size + right < 0:
            return "to crop no more than an axis has"
        if (most := max(left, right)) <= 0:
            return None
        if self.mode == "reflect" and most >= size:
            return "padding below the size of its axis to reflect"
        if self.mode == "circular" and most > size + min(left, right, 0):
            return "padding of at most the cropped size of its axis to wrap round"
        return "an element to replicate" if self.mode == "replicate" and not size else None
