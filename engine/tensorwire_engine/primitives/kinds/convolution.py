"""The contracts of convolution, deconvolution and inner product: the kinds with a `backward_weights` prop."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import FLOATS, INT8S, INTEGERS, DType
from ...core.errors import invalid
from ...core.layout import Dims
from ...core.memory import MemoryDesc, like
from ..contract.attribute_rules import allow_masks
from ..contract.common_fields import Prop
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature
from ..contract.windows import Paddings, Steps, Window, canonical_fields, windows


class _Weighted(Descriptor):
    src: Memory = None
    weights: Memory = None
    bias: Memory = None
    """One value for each output channel."""
    dst: Memory = None
    diff_src: Memory = None
    diff_weights: Memory = None
    diff_bias: Memory = None
    diff_dst: Memory = None

    _backward_props: ClassVar[dict[Prop, Prop]] = {
        "backward_data": "backward_data",
        "backward_weights": "backward_weights",
    }
    _attributes: ClassVar[tuple[str, ...]] = ("post_ops",)

    def _declare_arguments(self, signature: Signature, channels: int) -> None:
        bias = ["bias"] * (signature.has("bias") or (self.prop == "backward_weights" and signature.has("diff_bias")))
        if bias:
            signature.companion("bias", MemoryDesc([channels], signature.real))
        if signature.forward:
            signature.reads("src", "weights", *bias)
            signature.writes("dst")
        elif self.prop == "backward_data":
            signature.reads("weights", "diff_dst")
            signature.writes("diff_src")
        else:
            signature.reads("src", "diff_dst")
            signature.writes(*(f"diff_{name}" for name in ["weights", *bias]))


class InnerProduct(_Weighted):
    """A fully connected layer: `src` is `[N, IC, ...]`, `weights` `[OC, IC, ...]`, and `dst` `[N, OC]`, row-major.

        dst[n, o] = bias[o] + Σ src[n, ...] · weights[o, ...]

    The rank is 2 to 5. `backward_data` and `backward_weights` give the gradients of that formula.
    """

    kind: Literal["inner_product"] = "inner_product"

    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [[1, 2]]}, "weights": {"data": [[1, 1], [3, -1]]}, "bias": {"data": [10, 20]}},
        "outputs": {"dst": [[13, 21]]},
    }

    def _declare(self, signature: Signature) -> None:
        src, weights = signature.source("src", ranks=range(2, 6)), signature.source("weights", ranks=range(2, 6))
        if src.dims[1:] != weights.dims[1:]:
            rule = f"inner_product needs the dims of src, {list(src.dims)}, after the first; got {list(weights.dims)}"
            raise invalid("weights", rule)
        signature.result("dst", MemoryDesc([src.dims[0], weights.dims[0]], src.dtype))
        self._declare_arguments(signature, weights.dims[0])


class _Convolving(_Weighted):
    strides: Steps = 1
    """An entry for each spatial axis, or one number for all of them. `dilation` and the paddings take the same
    forms.
    """
    dilation: Steps = 1
    """The spacing of the kernel's taps. 1 means no dilation, as in PyTorch."""
    padding_l: Paddings = 0
    """The padding before each spatial axis."""
    padding_r: Paddings | None = None
    """The padding after each spatial axis. Defaults to `padding_l`."""

    def _windows(self, kernel: Dims) -> list[Window]:
        return windows(kernel, self.strides, self.dilation, self.padding_l, self.padding_r)

    def _spatial_dims(self, signature: Signature, sizes: Dims, geometry: list[Window]) -> list[int]:
        raise NotImplementedError

    def _declare(self, signature: Signature) -> None:
        is_quantizable = "scales" in self._attributes
        dtypes = signature.dtypes(INT8S) if is_quantizable else FLOATS
        src = signature.source("src", dtypes, ranks=range(3, 6))
        rank = len(src.dims)
        weights = signature.source("weights", dtypes, ranks=range(rank, rank + 2))
        if src.dtype.is_floating != weights.dtype.is_floating:
            rule = f"{self.kind} needs two integer operands or none, got {src.dtype} and {weights.dtype}"
            raise invalid("weights", rule)
        groups, outputs, inputs, *kernel = (1, *weights.dims)[-rank - 1 :]
        if groups * inputs != src.dims[1] or not all(kernel):
            shape = "[OC, IC, K...] or [G, OC/G, IC/G, K...], with K from 1"
            rule = f"{self.kind} needs {shape} and the {src.dims[1]} channels of src for IC; got {list(weights.dims)}"
            raise invalid("weights", rule)

        geometry = self._windows(tuple(kernel))
        signature.fields |= canonical_fields(geometry)
        sizes = self._spatial_dims(signature, src.dims[2:], geometry)
        if min(sizes) < 1:
            rule = (
                f"{self.kind} of {list(src.dims)} by a kernel of {kernel} leaves no output: its sizes would be {sizes}"
            )
            raise invalid("src", rule)
        default = like(src, [src.dims[0], groups * outputs, *sizes], None if src.dtype.is_floating else DType.F32)
        signature.result("dst", default, signature.dtypes(INTEGERS) if is_quantizable else FLOATS)
        by_output = (0, 1 if len(weights.dims) == rank else 3)
        allow_masks(self, "scales", {"src": (0,), "weights": by_output, "dst": (0,)})
        allow_masks(self, "zero_points", {"src": (0, 2), "weights": by_output, "dst": (0, 2)})
        self._declare_arguments(signature, groups * outputs)


class Convolution(_Convolving):
    """Slides `weights` over the 1 to 3 spatial axes of `src`, which is `[N, IC, I...]`.

        dst[n, oc, o] = bias[oc] + Σ src[n, ic, o·S + k·D − L] · weights[oc, ic, k]
        O = ⌊(I + L + R − E) / S⌋ + 1        E = (K − 1)·D + 1

    S, D, L and R are `strides`, `dilation`, `padding_l` and `padding_r`. The sum leaves out the taps outside `src`,
    whatever their weight or the zero point. `weights` is `[OC, IC, K...]` or, with G groups, `[G, OC/G, IC/G, K...]`:
    group g connects the g-th block of input channels to the g-th block of output channels. `dst` is `[N, OC, O...]`,
    laid out like `src`, and f32 where `src` is an integer.

    Products of two 8-bit integers are summed exactly. The scales and zero points of `weights` may vary by output
    channel (mask 1, or 3 with groups), and the zero points of `src` and `dst` by channel (mask 2).

    Scratchpad use is bounded independently of the batch size, for tensors of up to 2^32 elements. Tensor cores need
    channels-last operands, so an operand of up to 1 GiB in another layout may first be repacked into the scratchpad.
    """

    kind: Literal["convolution"] = "convolution"

    _attributes = ("post_ops", "scales", "zero_points")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"padding_l": 1, "strides": 2},
        "inputs": {"src": {"data": [[[1, 2, 3, 4]]]}, "weights": {"data": [[[1, 10, 100]]]}, "bias": {"data": [0.5]}},
        "outputs": {"dst": [[[210.5, 432.5]]]},
    }

    def _spatial_dims(self, signature: Signature, sizes: Dims, geometry: list[Window]) -> list[int]:
        return [window.count(size) for size, window in zip(sizes, geometry, strict=True)]


class Deconvolution(_Convolving):
    """The transpose of a convolution: each element of `src`, `[N, IC, I...]`, spreads over a window of `dst`.

        dst[n, oc, o] = bias[oc] + Σ src[n, ic, i] · weights[oc, ic, k]        over i·S + k·D − L = o
        O = (I − 1)·S + E − L − R        E = (K − 1)·D + 1

    Fields, groups and `weights` are those of a convolution. `dst.dims` may be up to S − 1 larger than O, which is
    PyTorch's `output_padding`. PyTorch's `[IC, OC, K...]` weights are the same bytes as these in format `iohw`.
    """

    kind: Literal["deconvolution"] = "deconvolution"

    _example: ClassVar[dict[str, Any]] = {
        "fields": {"strides": 2},
        "inputs": {"src": {"data": [[[1, 2]]]}, "weights": {"data": [[[1, 10, 100]]]}, "bias": {"data": [0.5]}},
        "outputs": {"dst": [[[1.5, 10.5, 102.5, 20.5, 200.5]]]},
    }

    def _spatial_dims(self, signature: Signature, sizes: Dims, geometry: list[Window]) -> list[int]:
        pairs = list(zip(sizes, geometry, strict=True))
        least = [(size - 1) * window.stride + window.extent - window.before - window.after for size, window in pairs]
        given = signature.given_dims("dst")
        if given is None or len(given) != len(sizes) + 2:
            return least
        if any(window.count(own) != size for own, (size, window) in zip(given[2:], pairs, strict=True)):
            rule = f"deconvolution needs spatial dims from {least} to strides − 1 above that, got {list(given[2:])}"
            raise invalid("dst", rule)
        return list(given[2:])
