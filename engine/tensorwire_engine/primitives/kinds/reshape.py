"""The contract of `reshape`."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

from ...core.dtypes import ALL_DTYPES
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature


class Reshape(Descriptor):
    """Gives the elements of `src` other dims. Their logical row-major order is kept, whatever the two layouts.

    `dst.dims` is required, and has as many elements as `src`. `dst` is row-major, with the dtype of `src`. Both may
    have any dtype, and elements are converted as in `reorder`.
    """

    kind: Literal["reshape"] = "reshape"
    src: Memory = None
    dst: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"dst": {"dims": [3, 2]}},
        "inputs": {"src": {"data": [[1, 2, 3], [4, 5, 6]]}},
        "outputs": {"dst": [[1, 2], [3, 4], [5, 6]]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ALL_DTYPES)
        dims, elements = signature.requested_dims("dst"), math.prod(src.dims)
        if math.prod(dims) != elements:
            raise invalid("dst", f"reshape needs the {elements} elements of {list(src.dims)}, got dims {list(dims)}")
        signature.result("dst", MemoryDesc(dims, src.dtype), ALL_DTYPES)
        signature.reads("src")
        signature.writes("dst")
