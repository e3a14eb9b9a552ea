from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from ...core.dtypes import ALL_DTYPES
from ...core.errors import InvalidArguments, invalid
from ...core.layout import MAX_RANK, Dims
from ...core.memory import like
from ...core.ranges import Range
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Whole
from ..contract.signature import Signature

_PerAxis = Annotated[Sequence[Whole | None], Field(max_length=MAX_RANK), AfterValidator(tuple)]


class Slice(Descriptor):
    """Takes evenly spaced elements along each axis, as Python and NumPy do.

        dst = src[starts[0]:stops[0]:steps[0], starts[1]:stops[1]:steps[1], ...]

    A negative start or stop counts from the end, and one beyond the axis is cut to it. An entry that is `null`, or past
    the end of its list, is left out as in `src[:, ::-1]`. `dst` is like `src`, and may be empty. The forward props take
    any dtype, and convert it as `reorder` does.

    Backward puts each element of `diff_dst` where it came from, and 0 in the rest of `diff_src`.
    """

    kind: Literal["slice"] = "slice"
    starts: _PerAxis = ()
    """The first index taken on each axis."""
    stops: _PerAxis = ()
    """The index before which each axis ends."""
    steps: _PerAxis = ()
    """Not 0. A negative step walks backwards."""
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"starts": [1], "steps": [1, -2]},
        "inputs": {"src": {"data": [[1, 2, 3], [4, 5, 6]]}},
        "outputs": {"dst": [[6, 4]]},
    }

    def _indices(self, dims: Dims) -> list[Range]:
        """Those that are taken on each axis, each set in one spelling."""
        lists = ([*entries, *[None] * (len(dims) - len(entries))] for entries in (self.starts, self.stops, self.steps))
        return list(map(Range.sliced, dims, *lists))

    def _declare(self, signature: Signature) -> None:
        dtypes = ALL_DTYPES if signature.forward else signature.dtypes()
        src = signature.source("src", dtypes)
        for name in ("starts", "stops", "steps"):
            if len(entries := getattr(self, name)) > len(src.dims):
                raise invalid("src", f"slice has more {name}, {list(entries)}, than dims {list(src.dims)} have axes")
        if 0 in self.steps:
            raise InvalidArguments(f"slice needs steps other than 0, got {list(self.steps)}")
        indices = self._indices(src.dims)
        signature.fields["starts"] = tuple(taken.start for taken in indices)
        signature.fields["stops"] = tuple(taken.stop if taken.stop >= 0 else None for taken in indices)
        signature.fields["steps"] = tuple(taken.step for taken in indices)
        signature.result("dst", like(src, (taken.count for taken in indices)), dtypes)
        signature.reads("src" if signature.forward else "diff_dst")
        signature.writes("dst" if signature.forward else "diff_src")
