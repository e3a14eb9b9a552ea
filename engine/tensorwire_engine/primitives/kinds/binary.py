from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ...core.dtypes import WHOLE_NUMBERS, DType
from ...core.errors import InvalidArguments, invalid
from ...core.memory import MemoryDesc, like
from ..contract.algorithms import BinaryAlgorithm
from ..contract.attribute_rules import CONDITIONS, allow_masks, require_whole_to_wrap
from ..contract.attributes import EltwisePostOp
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature

if TYPE_CHECKING:
    from ..gradient import Tape, Value


class Binary(Descriptor):
    """Combines two tensors of rank 0 to 12 element by element. Every input broadcasts, between equal ranks.

    | `algorithm` | `dst`, with a for `src` and b for `src_1` |
    |---|---|
    | `add`, `sub`, `mul`, `div` | a ∘ b |
    | `floor_div` | ⌊a / b⌋, as Python's `//` |
    | `remainder` | a − b·⌊a / b⌋, with the sign of b, as Python's `%` |
    | `pow` | a to the power b. Between whole numbers, a negative power is 0 unless a is ±1 |
    | `max`, `min` | as named; NaN if either is |
    | `ge`, `gt`, `le`, `lt`, `eq`, `ne` | 1 where a ∘ b holds, else 0; with NaN only `ne` holds |
    | `and`, `or`, `xor` | 1 or 0. They are logical, not bitwise: whatever is not 0 is true |
    | `select` | `src_2` ≠ 0 ? a : b |

    `dst` has the broadcast dims and the dtype of `src`. It is like `src` where that has those dims, else row-major.

    Each tensor may also be `s8`, `u8`, `s32`, `s64` or `bool`. Where all are, and there are no attributes, the result
    is computed in 64-bit integers, which wrap around, and saturates when it is stored, unless `wrap` is set;
    `floor_div` and `remainder` by 0 then give 0. Only `div` is always computed in floating point: 7 / 2 is stored as 4.

    In the gradient of `max` and `min`, equal operands get half each, as in PyTorch.
    """

    kind: Literal["binary"] = "binary"
    algorithm: BinaryAlgorithm
    wrap: bool = False
    """A whole result that `dst` cannot hold keeps its low bits, as in PyTorch, instead of saturating."""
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
        if self.wrap:
            require_whole_to_wrap(self, signature)
        signature.reads(*inputs)
        signature.writes("dst")

    def _gradient(self, tape: Tape) -> dict[str, Value]:
        return {name: self._gradient_of(name, tape) for name in tape.wanted}

    def _gradient_of(self, name: str, tape: Tape) -> Value:
        gradient, own, other = tape["diff_dst"], tape[name], tape["src_1" if name == "src" else "src"]
        # What is yet to be summed over broadcast axes is not rounded.
        dst = own.desc if own.desc.dims == gradient.desc.dims else tape.real
        negate = EltwisePostOp(algorithm="neg")
        match self.algorithm, name:
            case ("add", _) | ("sub" | "remainder", "src"):
                terms = gradient
            case "sub", _:
                if dst is tape.real:
                    gradient = tape.summed(gradient, like(own.desc, dtype=dst))
                terms = tape.compute(gradient, negate, dst=own.desc)
            case ("mul", _) | ("div", "src"):
                terms = tape.compute(gradient, (self.algorithm, other), dst=dst)
            case "div", _:
                terms = tape.compute(other, ("div", own), ("div", own), ("mul", gradient), negate, dst=dst)
            case "remainder", _:
                terms = tape.compute(other, ("floor_div", own), ("mul", gradient), negate, dst=dst)
            case "pow", "src":
                is_varying = tape.compute(other, ("ne", 0), dst=DType.BOOL)
                lowered = tape.compute(other, ("sub", 1))
                terms = tape.compute(
                    own, ("pow", lowered), ("mul", other), ("mul", gradient), ("select", 0, is_varying), dst=dst
                )
            case "pow", _:
                has_base = tape.compute(other, ("ne", 0), dst=DType.BOOL)
                is_varying = tape.compute(own, ("ge", 0), EltwisePostOp(algorithm="not"), dst=DType.BOOL)
                is_varying = tape.compute(is_varying, ("or", has_base), dst=DType.BOOL)
                logarithm = tape.compute(other, EltwisePostOp(algorithm="log"))
                terms = tape.compute(
                    other, ("pow", own), ("mul", logarithm), ("select", 0, is_varying), ("mul", gradient), dst=dst
                )
            case "max" | "min", _:
                loses: BinaryAlgorithm = "lt" if self.algorithm == "max" else "gt"
                counts = tape.compute(own, (loses, other), EltwisePostOp(algorithm="not"), dst=DType.BOOL)
                halve_ties = EltwisePostOp(algorithm="linear", alpha=-0.5, beta=1)
                terms = tape.compute(own, ("eq", other), halve_ties, ("mul", gradient), ("select", 0, counts), dst=dst)
            case "select", "src":
                terms = tape.compute(gradient, ("select", 0, tape["src_2"]), dst=dst)
            case "select", _:
                terms = tape.compute(tape.constant(0, gradient), ("select", gradient, tape["src_2"]), dst=dst)
            case _:
                return tape.zeros(own.desc)
        return tape.summed(terms, own.desc)
