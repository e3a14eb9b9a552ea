"""The contract of `eltwise`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import FLOAT8S, INTEGERS, WHOLE_NUMBERS
from ...core.errors import InvalidArguments
from ...core.memory import like
from ..contract.algorithms import USE_DST, EltwiseAlgorithm, canonical_parameters
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Bound, Memory
from ..contract.signature import Signature


class Eltwise(Descriptor):
    """Applies a function to each element of a tensor of rank 0 to 12. `dst` is like `src`.

        dst = f(src)        diff_src = diff_dst · f′

    Below, x is `src`, α `alpha`, β `beta`, and σ(x) = 1 / (1 + e^−x). α and β are 0 unless the notes say otherwise, and
    an algorithm ignores one that it does not use. The inequalities define the derivative at the points where f has a
    corner.

    | `algorithm` | f(x) | f′ | Notes |
    |---|---|---|---|
    | `relu` | x > 0 ? x : αx | x > 0 ? 1 : α | 0 at −∞ when α = 0 |
    | `elu` | x > 0 ? x : α(e^x − 1) | x > 0 ? 1 : αe^x | α = 1 |
    | `tanh` | tanh x | 1 − tanh²x | |
    | `logistic` | σ(x) | σ(x)(1 − σ(x)) | |
    | `square` | x² | 2x | |
    | `abs` | the magnitude of x | 1, −1, and 0 at 0 | |
    | `neg` | −x | −1 | |
    | `sqrt` | √x | 1 / (2√x) | |
    | `exp` | e^x | e^x | |
    | `log` | ln x | 1 / x | |
    | `expm1` | e^x − 1 | e^x | accurate near 0 |
    | `log1p` | ln(1 + x) | 1 / (1 + x) | the same |
    | `sin` | sin x | cos x | |
    | `cos` | cos x | −sin x | |
    | `asin` | arcsin x | 1 / √(1 − x²) | |
    | `acos` | arccos x | −1 / √(1 − x²) | |
    | `atan` | arctan x | 1 / (1 + x²) | |
    | `asinh` | arsinh x | 1 / √(x² + 1) | |
    | `acosh` | arcosh x | 1 / √(x² − 1) | |
    | `atanh` | artanh x | 1 / (1 − x²) | |
    | `erf` | erf x | 2e^(−x²) / √π | |
    | `erfc` | 1 − erf x | −2e^(−x²) / √π | accurate for large x |
    | `lgamma` | the logarithm of the magnitude of Γ(x) | ψ(x) | ∞ at 0, −1, −2, … |
    | `digamma` | ψ(x) = Γ′(x) / Γ(x) | ψ′(x) | NaN at −1, −2, … |
    | `linear` | αx + β | α | α = 1 |
    | `pow` | αx^β | αβx^(β−1), and 0 when β = 0 | α = β = 1; 0⁰ = 1, and x < 0 is fine for whole β |
    | `soft_relu` | ln(1 + e^αx) / α | σ(αx) | α = 1, and not 0; −1 gives log-sigmoid |
    | `swish` | x·σ(αx) | s + αx·s(1 − s), s = σ(αx) | α = 1 |
    | `mish` | x·t, t = tanh ln(1 + e^x) | t + x·σ(x)(1 − t²) | |
    | `gelu_erf` | x·Φ, Φ = (1 + erf(x/√2)) / 2 | Φ + x·e^(−x²/2) / √(2π) | |
    | `gelu_tanh` | x(1 + t) / 2 | (1 + t) / 2 + cx(1 − t²)(1 + 3kx²) / 2 | t, c, k: see below |
    | `hardsigmoid` | clamp(u, 0, 1), u = αx + β | 0 < u < 1 ? α : 0 | α = 1/6, β = 0.5 |
    | `hardswish` | x·clamp(u, 0, 1) | u ≤ 0 ? 0 : u ≥ 1 ? 1 : 2αx + β | the same |
    | `clip` | clamp(x, α, β) | α < x ≤ β ? 1 : 0 | α ≤ β |
    | `clip_v2` | clamp(x, α, β) | α < x < β ? 1 : 0 | α ≤ β |
    | `floor` | ⌊x⌋ | 0 | |
    | `round` | the nearest whole number, ties to even | | no backward |
    | `not` | x = 0 ? 1 : 0 | | no backward |

    Seven variants compute the same f, but their backward reads `dst` (y) in place of `src`:

    | `algorithm` | f′ |
    |---|---|
    | `relu_use_dst_for_bwd` (α ≥ 0) | y > 0 ? 1 : α |
    | `elu_use_dst_for_bwd` (α ≥ 0) | y > 0 ? 1 : y + α |
    | `tanh_use_dst_for_bwd` | 1 − y² |
    | `sqrt_use_dst_for_bwd` | 1 / (2y) |
    | `logistic_use_dst_for_bwd` | y(1 − y) |
    | `exp_use_dst_for_bwd` | y |
    | `clip_v2_use_dst_for_bwd` | α < y < β ? 1 : 0 |

    In `gelu_tanh`, t = tanh(c(x + kx³)), c = √(2/π) and k = 0.044715. f of NaN is NaN, except for `not` and for `pow`
    with β = 0.

    The forward props also take `s8`, `u8`, `s32` and both f8 types, and compute in f32. `abs`, `neg` and `not` take
    `s64` and `bool` too. On integers with no attributes, `abs` and `neg` are exact.
    """

    kind: Literal["eltwise"] = "eltwise"
    algorithm: EltwiseAlgorithm
    alpha: Bound | None = None
    """The function's first parameter. Each algorithm has its own default."""
    beta: Bound | None = None
    """The function's second parameter."""
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _attributes = ("post_ops", "dropout")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"algorithm": "relu", "alpha": 0.5},
        "inputs": {"src": {"data": [[-1, 2], [3, -4]]}},
        "outputs": {"dst": [[-0.5, 2], [3, -2]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {"kind": "eltwise", "algorithm": "tanh_use_dst_for_bwd", "src": {"dims": [2]}}
    ]

    def _declare(self, signature: Signature) -> None:
        signature.fields |= canonical_parameters(self.algorithm, self.alpha, self.beta)
        dtypes = signature.dtypes(WHOLE_NUMBERS if self.algorithm in ("abs", "neg", "not") else INTEGERS, FLOAT8S)
        signature.result("dst", like(signature.source("src", dtypes)), dtypes)
        if signature.forward:
            signature.reads("src")
            signature.writes("dst")
        elif self.algorithm in ("round", "not"):
            raise InvalidArguments(f"eltwise {self.algorithm} has no backward")
        else:
            signature.reads("dst" if self.algorithm.endswith(USE_DST) else "src", "diff_dst")
            signature.writes("diff_src")
