"""The contract of `binary`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, get_args

from ...core.dtypes import WHOLE_NUMBERS
from ...core.errors import InvalidArguments, invalid
from ...core.memory import MemoryDesc, like
from ..contract.algorithms import BinaryAlgorithm, BitwiseAlgorithm
from ..contract.attribute_rules import CONDITIONS, allow_masks, has_attributes, require_whole_to_wrap
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature


class Binary(Descriptor):
    """Combines two tensors of rank 0 to 12 element by element. The inputs have equal ranks, and broadcast.

    | `algorithm` | `dst`, with a for `src` and b for `src_1` |
    |---|---|
    | `add`, `sub`, `mul`, `div` | a ∘ b |
    | `floor_div` | ⌊a / b⌋, as Python's `//` |
    | `remainder` | a − b·⌊a / b⌋, with the sign of b, as Python's `%` |
    | `pow` | a to the power b. For integers, a negative power is 0 unless a is ±1 |
    | `atan2` | the angle of the point (b, a), from −π to π |
    | `max`, `min` | as named; NaN if either is |
    | `ge`, `gt`, `le`, `lt`, `eq`, `ne` | 1 where a ∘ b holds, else 0; with NaN only `ne` holds |
    | `and`, `or`, `xor` | 1 or 0. They are logical, not bitwise: any nonzero value is true |
    | `bit_and`, `bit_or`, `bit_xor` | a ∘ b bit by bit, in two's complement. Only for integers, without attributes |
    | `select` | `src_2` ≠ 0 ? a : b |

    `dst` has the broadcast dims and the dtype of `src`. It is laid out like `src` if `src` has those dims, and is
    otherwise row-major.

    Each tensor may also be `s8`, `u8`, `s32`, `s64` or `bool`. If all of them have such dtypes and there are no
    attributes, the result is computed in 64-bit integers, which wrap around, and saturates when it is stored, unless
    `wrap` is set; `floor_div` and `remainder` by 0 then give 0. Only `div` and `atan2` are always computed in floating
    point: 7 / 2 is stored as 4.

    In the gradient of `max` and `min`, equal operands get half each, as in PyTorch.
    """

    kind: Literal["binary"] = "binary"
    algorithm: Literal[BinaryAlgorithm, BitwiseAlgorithm]
    wrap: bool = False
    """An integer result that overflows `dst` keeps its low bits, as in PyTorch, instead of saturating."""
    src: Memory = None
    src_1: Memory = None
    src_2: Memory = None
    """The condition of `select`: `bool`, `s8` or `u8`."""
    dst: Memory = None

    _attributes = ("post_ops", "scales")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"algorithm": "add"},
        "inputs": {"src": {"data": [[1, 2], [3, 4]]}, "src_1": {"data": [[10, 20]]}},
        "outputs": {"dst": [[11, 22], [13, 24]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {
            "kind": "binary",
            "algorithm": "select",
            "src": {"dims": [2]},
            "src_1": {"dims": [2]},
            "src_2": {"dims": [2], "dtype": "bool"},
        }
    ]

    def _declare(self, signature: Signature) -> None:
        dtypes = signature.dtypes(WHOLE_NUMBERS)
        inputs = {name: signature.source(name, dtypes) for name in ("src", "src_1")}
        if self.algorithm == "select":
            inputs["src_2"] = signature.source("src_2", CONDITIONS)
        elif self.src_2:
            raise invalid("src_2", f"only select has a condition, not {self.algorithm}")
        src, dims = inputs["src"], signature.broadcast({name: desc.dims for name, desc in inputs.items()})
        signature.result("dst", like(src) if src.dims == dims else MemoryDesc(dims, src.dtype), dtypes)
        allow_masks(self, "scales", {"src": (0,), "src_1": (0,)})
        if self.wrap and self.algorithm == "div":
            raise InvalidArguments("wrap: div is computed in floating point; floor_div wraps")
        if self.wrap and self.algorithm == "atan2":
            raise InvalidArguments("wrap: atan2 is computed in floating point")
        is_real = has_attributes(self) or any(desc.dtype.is_floating for desc in signature.tensors.values())
        if is_real and self.algorithm in get_args(BitwiseAlgorithm):
            raise InvalidArguments(f"binary {self.algorithm} takes only integers and bool, and no attributes")
        if self.wrap:
            require_whole_to_wrap(self, signature)
        signature.reads(*inputs)
        signature.writes("dst")
