"""Fill and iota: the kinds that have no input."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

from ...core.dtypes import ALL_DTYPES, DType
from ...core.errors import InvalidArguments
from ...core.memory import MemoryDesc
from ...core.symbolic import applied
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, Whole
from ..contract.scalars import Number, Scalar, as_stored
from ..contract.signature import Signature


class Fill(Descriptor):
    """Sets every element to one value. `dst.dims` is required; `dst` is f32 and row-major, or of any dtype given."""

    kind: Literal["fill"] = "fill"
    value: Scalar = 0
    """Rounded to the dtype of `dst`, so that an `s64` stays exact. May be `"Infinity"`, `"-Infinity"` or `"NaN"`."""
    dst: Memory = None

    _elements = ("value",)
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"value": 1.5, "dst": {"dims": [2, 2]}},
        "inputs": {},
        "outputs": {"dst": [[1.5, 1.5], [1.5, 1.5]]},
    }

    def _declare(self, signature: Signature) -> None:
        dst = signature.result("dst", MemoryDesc(signature.requested_dims("dst")), ALL_DTYPES)
        signature.fields["value"] = applied(as_stored, self.value, dst.dtype)
        signature.writes("dst")


class Iota(Descriptor):
    """Counts along an axis, and repeats that along the others. With rank 1 it is PyTorch's `arange`.

        dst[..., i, ...] = start + step · i

    `dst.dims` is required; `dst` is `s64` and row-major, or of any dtype given. Where `start` and `step` are whole, the
    count is exact, and must stay within `s64`. Otherwise it is computed in f32 or f64, and `dst` must be floating.
    """

    kind: Literal["iota"] = "iota"
    axis: Whole = 0
    start: Number = 0
    step: Number = 1
    dst: Memory = None

    _elements = ("start", "step")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"axis": 1, "start": 5, "step": -2, "dst": {"dims": [2, 3]}},
        "inputs": {},
        "outputs": {"dst": [[5, 3, 1], [5, 3, 1]]},
    }

    def _declare(self, signature: Signature) -> None:
        dst = signature.result("dst", MemoryDesc(signature.requested_dims("dst"), DType.S64), ALL_DTYPES)
        count = dst.dims[signature.axis(self.axis, dst)]
        got = f"got start {self.start} and step {self.step}"
        if isinstance(self.start, int) and isinstance(self.step, int):
            if count and not -(2**63) <= self.start + self.step * (count - 1) < 2**63:
                raise InvalidArguments(f"iota needs all its {count} values within s64; {got}")
        elif not dst.dtype.is_floating:
            raise InvalidArguments(f"iota needs whole numbers within s64 for a dst of {dst.dtype}; {got}")
        elif not all(math.isfinite(float(as_stored(number, DType.F32))) for number in (self.start, self.step)):
            raise InvalidArguments(f"iota needs numbers that are finite in f32; {got}")
        signature.writes("dst")
