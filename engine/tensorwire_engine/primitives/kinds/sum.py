"""The contract of `sum`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import INTEGERS
from ...core.errors import invalid
from ...core.memory import like
from ..contract.attribute_rules import allow_masks
from ..contract.fields import Memory
from ..contract.signature import Signature
from ..contract.sources import ManySources


class Sum(ManySources):
    """Adds 1 to 64 sources of equal dims, `src`, `src_1`, `src_2`, ..., in f32.

        dst = Σ scales_X · X

    Each scale is a scalar (mask 0), and is 1 for a source that `scales` does not name. `dst` is like `src`. Each tensor
    may also be `s8`, `u8` or `s32`.
    """

    kind: Literal["sum"] = "sum"
    dst: Memory = None

    _attributes = ("scales",)
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"scales": {"src_1": {}}},
        "inputs": {"src": {"data": [1, 2]}, "src_1": {"data": [10, 20]}, "scales_src_1": {"data": [0.5]}},
        "outputs": {"dst": [6, 12]},
    }

    def _declare(self, signature: Signature) -> None:
        dtypes = signature.dtypes(INTEGERS)
        sources = self._declare_sources(signature, dtypes)
        src = sources["src"]
        for name, desc in sources.items():
            if desc.dims != src.dims:
                raise invalid(name, f"sum needs the dims of src, {list(src.dims)}; got {list(desc.dims)}")
        signature.result("dst", like(src), dtypes)
        allow_masks(self, "scales", dict.fromkeys(sources, (0,)))
        signature.writes("dst")
