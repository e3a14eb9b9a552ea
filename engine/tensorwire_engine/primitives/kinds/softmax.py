"""The contract of `softmax`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.memory import like
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Whole
from ..contract.signature import Signature


class Softmax(Descriptor):
    """Turns the values along an axis into probabilities, or into their logarithms.

    With x for `src`, y for `dst`, g for `diff_dst`, and Σ and m = max x along the axis:

    | `algorithm` | `dst` | `diff_src` |
    |---|---|---|
    | `accurate` | e^(x−m) / Σe^(x−m) | y·(g − Σ g·y) |
    | `log` | x − m − ln Σe^(x−m) | g − e^y · Σg |

    The rank is 1 to 12, and `dst` is like `src`. An x of −∞ gives 0 (`log`: −∞), and a row that is all −∞ gives NaN.
    """

    kind: Literal["softmax"] = "softmax"
    algorithm: Literal["accurate", "log"] = "accurate"
    axis: Whole = -1
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _attributes = ("post_ops", "dropout")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [[3, 3], [0, "-Infinity"]]}},
        "outputs": {"dst": [[0.5, 0.5], [1, 0]]},
    }

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ranks=range(1, 13))
        signature.axis(self.axis, src)
        signature.result("dst", like(src))
        if signature.forward:
            signature.reads("src")
            signature.writes("dst")
        else:
            signature.reads("dst", "diff_dst")
            signature.writes("diff_src")
