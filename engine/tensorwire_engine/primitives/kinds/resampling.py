"""The contract of `resampling`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import INTEGERS
from ...core.errors import invalid
from ...core.memory import like
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature

_LONGEST_AXIS = 2**30  # keeps the products of two sizes inside 64 bits


class Resampling(Descriptor):
    """Resizes the 1 to 3 spatial axes of `src`, `[N, C, I...]`, to `dst.dims`, `[N, C, O...]`, axis by axis.

    | `algorithm` | `dst[o]` | In PyTorch |
    |---|---|---|
    | `nearest` | `src[⌊(2o + 1)·I / (2·O)⌋]` | `nearest-exact` |
    | `linear` | (1 − t)·`src[⌊u⌋]` + t·`src[⌈u⌉]` | `align_corners=False` |

    There u = clamp((o + ½)·I / O − ½, 0, I − 1) and t = u − ⌊u⌋. `dst` is laid out like `src`.
    """

    kind: Literal["resampling"] = "resampling"
    algorithm: Literal["nearest", "linear"]
    src: Memory = None
    dst: Memory = None
    """Its `dims` are required."""
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _attributes = ("post_ops",)
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"algorithm": "linear", "dst": {"dims": [1, 1, 4]}},
        "inputs": {"src": {"data": [[[0, 8]]]}},
        "outputs": {"dst": [[[0, 2, 6, 8]]]},
    }

    def _declare(self, signature: Signature) -> None:
        dtypes = signature.dtypes(INTEGERS)
        src, dims = signature.source("src", dtypes, ranks=range(3, 6)), signature.requested_dims("dst")
        if len(dims) != len(src.dims) or dims[:2] != src.dims[:2]:
            rule = f"resampling needs the rank and the first two dims of src, {list(src.dims)}; got {list(dims)}"
            raise invalid("dst", rule)
        if 0 in src.dims and 0 not in dims:
            raise invalid("dst", f"resampling cannot fill {list(dims)} from the empty {list(src.dims)}")
        if max(*dims[2:], *src.dims[2:]) > _LONGEST_AXIS:
            raise invalid("dst", f"resampling takes spatial dims up to 2^30, got {list(src.dims)} and {list(dims)}")
        signature.result("dst", like(src, dims), dtypes)
        signature.reads("src" if signature.forward else "diff_dst")
        signature.writes("dst" if signature.forward else "diff_src")
