"""The contract of `concat`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import ALL_DTYPES
from ...core.errors import invalid
from ...core.memory import like
from ..contract.fields import Memory, Whole
from ..contract.signature import Signature
from ..contract.sources import ManySources


class Concat(ManySources):
    """Joins 1 to 64 sources, `src`, `src_1`, `src_2`, ..., one after the other along an axis.

    The sources must agree in every other dimension, and may be empty. `dst` is like `src`. Each tensor may have any
    dtype: elements are converted as in `reorder`, and so are exact within one dtype.
    """

    kind: Literal["concat"] = "concat"
    axis: Whole = 0
    dst: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"axis": 1},
        "inputs": {"src": {"data": [[1], [2]]}, "src_1": {"data": [[3, 4], [5, 6]]}},
        "outputs": {"dst": [[1, 3, 4], [2, 5, 6]]},
    }

    def _declare(self, signature: Signature) -> None:
        sources = self._declare_sources(signature, ALL_DTYPES)
        src = sources["src"]
        axis = signature.axis(self.axis, src)
        before, after = src.dims[:axis], src.dims[axis + 1 :]
        for name, desc in sources.items():
            if len(desc.dims) != len(src.dims) or (desc.dims[:axis], desc.dims[axis + 1 :]) != (before, after):
                rule = f"concat needs the dims of src, {list(src.dims)}, on all axes but {axis}; got {list(desc.dims)}"
                raise invalid(name, rule)
        size = sum(desc.dims[axis] for desc in sources.values())
        signature.result("dst", like(src, (*before, size, *after)), ALL_DTYPES)
        signature.writes("dst")
