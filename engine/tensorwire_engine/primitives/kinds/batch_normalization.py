"""The contract of `batch_normalization`."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

from ...core.dtypes import DType
from ...core.errors import InvalidArguments, invalid
from ...core.layout import Dims
from ..contract.attributes import EltwisePostOp
from ..contract.fields import Memory, Share
from ..contract.signature import Signature
from .normalization import Normalization


class BatchNormalization(Normalization):
    """Normalizes each channel of `src`, which is `[N, C, ...]` of rank 2 to 5. Σ runs over a channel's M elements.

        mean = Σx / M        variance = Σ(x − mean)² / M        r = 1 / √(variance + epsilon)
        n = (x − mean) · r        dst = scale · n + shift

        g = diff_dst        diff_shift = Σg        diff_scale = Σ g·n
        diff_src = scale · r · (g − Σg / M − n · Σ(g·n) / M)

    Training writes `mean` and `variance`, and backward reads them. With `use_global_stats` they are inputs, and
    `diff_src` is `scale · r · g`. `backward_data` leaves out `diff_scale` and `diff_shift`. With `momentum` (m),
    training also keeps PyTorch's running statistics, which inference then takes as its `mean` and `variance`:

        running_mean = (1 − m) · running_mean + m · mean
        running_variance = (1 − m) · running_variance + m · variance · M / (M − 1)

    Every statistic, `scale` and `shift` are f32 `[C]`. `dst` is laid out like `src`. The one post-op allowed is an
    eltwise `relu`, which writes no workspace: to train through a ReLU, use a `fuse_` flag.
    """

    kind: Literal["batch_normalization"] = "batch_normalization"
    fuse_norm_relu: bool = False
    """Applies a ReLU to the result. Training records its mask in a `workspace`, which backward reads."""
    fuse_norm_add_relu: bool = False
    """Adds the residual `src_1` to the result, and then applies a ReLU. Backward also writes `diff_src_1`."""
    momentum: Share | None = None
    """Under `forward_training` without `use_global_stats`, adds the inouts `running_mean` and `running_variance`.

    M must not be 1, and an empty batch leaves them as they are.
    """
    src_1: Memory = None
    """The residual. It has the dims of `src`, and by default also its dtype and layout."""
    diff_src_1: Memory = None

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"prop": "forward_training", "epsilon": 0, "use_scale": True},
        "inputs": {"src": {"data": [[1, 10], [3, 26]]}, "scale": {"data": [1, 2]}},
        "outputs": {"dst": [[-1, -2], [1, 2]], "mean": [2, 18], "variance": [1, 64]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {
            "kind": "batch_normalization",
            "src": {"dims": [2, 3]},
            "use_scale": True,
            "use_shift": True,
            "fuse_norm_add_relu": True,
            "momentum": 0.1,
        }
    ]

    def _declare(self, signature: Signature) -> None:
        self._check_relus()
        src = self._declare_src(signature)
        self._declare_arguments(signature, src.dims[1:2], src.dims[1])
        if self.fuse_norm_add_relu:
            signature.companion("src_1", src)
            if signature.forward:
                signature.reads("src_1")
            else:
                signature.writes("diff_src_1")
        elif self.src_1:
            raise invalid("src_1", "batch_normalization has it only with fuse_norm_add_relu")
        is_fused = self.fuse_norm_relu or self.fuse_norm_add_relu
        if is_fused:
            signature.fixed("workspace", [math.prod(src.dims)], DType.U8)
            if signature.training:
                signature.writes("workspace")
            elif not signature.forward:
                signature.reads("workspace")
        if self.momentum is not None and signature.training and not self.use_global_stats:
            self._declare_running_statistics(signature, src.dims)
        else:
            signature.fields["momentum"] = None

    def _declare_running_statistics(self, signature: Signature, dims: Dims) -> None:
        if dims[0] * math.prod(dims[2:]) == 1:
            rule = f"with a momentum needs more than one value in each channel, got dims {list(dims)}"
            raise invalid("src", f"batch_normalization {rule}")
        for name in ("running_mean", "running_variance"):
            signature.fixed(name, [dims[1]])
            signature.updates(name)

    def _check_relus(self) -> None:
        if self.fuse_norm_relu and self.fuse_norm_add_relu:
            raise InvalidArguments("batch_normalization takes fuse_norm_relu or fuse_norm_add_relu, not both")
        match self.post_ops:
            case [] | [EltwisePostOp(algorithm="relu")]:
                pass
            case _:
                raise InvalidArguments("post_ops: batch_normalization takes one eltwise relu, and no other")
