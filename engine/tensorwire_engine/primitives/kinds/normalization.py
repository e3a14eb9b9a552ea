"""The contracts of layer and group normalization, and the base class that they share with batch normalization."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.errors import invalid
from ...core.layout import Dims
from ...core.memory import MemoryDesc, like
from ..contract.common_fields import Prop
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, NonNegative, Positive
from ..contract.signature import Signature


class Normalization(Descriptor):
    """Partitions `src` into sets of elements, and normalizes each set by its own mean and biased variance."""

    epsilon: NonNegative = 1e-5
    """Added to the variance."""
    use_global_stats: bool = False
    """`mean` and `variance` are inputs, not computed from `src`."""
    use_scale: bool = False
    """Adds the input `scale`, and to `backward` the output `diff_scale`."""
    use_shift: bool = False
    """Adds the input `shift`, and to `backward` the output `diff_shift`."""
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward": "backward", "backward_data": "backward_data"}
    _attributes = ("post_ops",)

    @property
    def _statistics(self) -> tuple[str, ...]:
        return ("mean", "variance")

    def _declare_src(self, signature: Signature) -> MemoryDesc:
        src = signature.source("src", ranks=range(2, 6))
        signature.result("dst", like(src))
        return src

    def _declare_arguments(self, signature: Signature, sets: Dims, channels: int) -> None:
        for name in self._statistics:
            signature.fixed(name, sets)
        for name in ("scale", "shift"):
            signature.fixed(name, [channels])
        scale, shift = ["scale"] * self.use_scale, ["shift"] * self.use_shift
        if not signature.forward:
            signature.reads("src", *self._statistics, *scale, "diff_dst")
            learned = scale + shift if self.prop == "backward" else []
            signature.writes(*(f"diff_{name}" for name in ["src", *learned]))
            return
        signature.reads("src", *scale, *shift)
        signature.writes("dst")
        if self.use_global_stats:
            signature.reads(*self._statistics)
        elif signature.training:
            signature.writes(*self._statistics)


class LayerNormalization(Normalization):
    """Normalizes along the last axis of `src`, which has rank 2 to 5. Σ runs over that axis' M elements.

        mean = Σx / M        variance = Σ(x − mean)² / M        r = 1 / √(variance + epsilon)
        n = (x − mean) · r        dst = scale · n + shift

        h = scale · diff_dst        diff_src = r · (h − Σh / M − n · Σ(h·n) / M)

    `diff_scale` and `diff_shift` sum `diff_dst · n` and `diff_dst` over the other axes; `backward_data` leaves them
    out. With `use_global_stats`, `diff_src` is `r · h`.

    `mean` and `variance` have the dims of `src` without the last: training writes them, and backward reads them.
    `scale` and `shift` are `[M]`. All four are f32 and row-major. `dst` is laid out like `src`. For PyTorch's
    `normalized_shape` of several axes, reshape those into one.
    """

    kind: Literal["layer_normalization"] = "layer_normalization"
    rms_norm: bool = False
    """Takes the mean as 0: there is no `mean` argument, `variance` is Σx² / M, and Σh / M drops out of `diff_src`."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"prop": "forward_training", "epsilon": 0, "use_scale": True, "use_shift": True},
        "inputs": {"src": {"data": [[1, 3], [8, 0]]}, "scale": {"data": [1, 2]}, "shift": {"data": [0, 10]}},
        "outputs": {"dst": [[-1, 12], [1, 8]], "mean": [2, 4], "variance": [1, 16]},
    }

    @property
    def _statistics(self) -> tuple[str, ...]:
        return ("variance",) if self.rms_norm else ("mean", "variance")

    def _declare(self, signature: Signature) -> None:
        dims = self._declare_src(signature).dims
        self._declare_arguments(signature, dims[:-1], dims[-1])


class GroupNormalization(Normalization):
    """Normalizes each of G groups of channels in each sample of `src`, which is `[N, C, ...]` of rank 2 to 5.

        mean = Σx / M        variance = Σ(x − mean)² / M        r = 1 / √(variance + epsilon)
        n = (x − mean) · r        dst = scale · n + shift

        h = scale · diff_dst        diff_src = r · (h − Σh / M − n · Σ(h·n) / M)

    Σ runs over the M elements of C/G consecutive channels, at all positions. `diff_scale` and `diff_shift` sum
    `diff_dst · n` and `diff_dst` over their channel; `backward_data` leaves them out. With `use_global_stats`,
    `diff_src` is `r · h`.

    `mean` and `variance` are `[N, G]`: training writes them, and backward reads them. `scale` and `shift` are `[C]`.
    All four are f32 and row-major. `dst` is laid out like `src`.
    """

    kind: Literal["group_normalization"] = "group_normalization"
    groups: Positive
    """G, which divides C. G = C is instance normalization."""

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"prop": "forward_training", "groups": 2, "epsilon": 0, "use_scale": True, "use_shift": True},
        "inputs": {"src": {"data": [[1, 3, 8, 0]]}, "scale": {"data": [1, 2, 3, 4]}, "shift": {"data": [0, 0, 0, 10]}},
        "outputs": {"dst": [[-1, 2, 3, 6]], "mean": [[2, 4]], "variance": [[1, 16]]},
    }

    def _declare(self, signature: Signature) -> None:
        samples, channels, *_ = self._declare_src(signature).dims
        if channels % self.groups:
            raise invalid("src", f"group_normalization needs groups that divide {channels} channels, got {self.groups}")
        self._declare_arguments(signature, (samples, self.groups), channels)
