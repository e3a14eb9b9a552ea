"""PyTorch's switches for TF32, as a program's `math_mode`."""

from __future__ import annotations

import torch


def math_mode() -> str:
    """`tf32` once the user has allowed it for matrix products, unless they forbid it for convolutions.

    PyTorch allows TF32 in convolutions by default, which is not taken as a request: the default here is exact.
    """
    backends = torch.backends
    is_allowed = backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "tf32" if is_allowed else "strict"
