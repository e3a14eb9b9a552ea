"""The contract of `pooling`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar, Literal

from ...core.dtypes import INTEGERS, DType
from ...core.errors import InvalidArguments, invalid
from ...core.memory import like
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory
from ..contract.signature import Signature
from ..contract.windows import Paddings, Steps, Window, canonical_fields, per_axis, windows

_MOST_TAPS = 2**31 - 1


class Pooling(Descriptor):
    """Reduces each window along the 1 to 3 spatial axes of `src`, `[N, C, I...]`, to one value.

    | `algorithm` | `dst` | Backward sends each `diff_dst` |
    |---|---|---|
    | `max` | the largest element; padding never wins, and NaN does | to the first largest, in the window's row-major order |
    | `avg_include_padding` | the sum divided by the window's full size | to each element, divided likewise |
    | `avg_exclude_padding` | the sum divided by the number of elements inside `src` | the same |

    Windows are placed as in a convolution, and each must cover at least one element of `src`. For PyTorch's
    `ceil_mode`, enlarge `padding_r`. `dst` is `[N, C, O...]`, laid out like `src`. Where windows overlap, gradients
    add. Only `max` has a `workspace`.
    """  # noqa: E501

    kind: Literal["pooling"] = "pooling"
    algorithm: Literal["max", "avg_include_padding", "avg_exclude_padding"]
    kernel: Steps
    """The window's size: an entry for each spatial axis, or one number for all. `strides`, `dilation` and the paddings
    take the same forms.
    """
    strides: Steps | None = None
    """Defaults to `kernel`."""
    dilation: Steps = 1
    """The spacing of the window's elements. 1 means no dilation, as in PyTorch."""
    padding_l: Paddings = 0
    """The padding before each spatial axis."""
    padding_r: Paddings | None = None
    """The padding after each spatial axis. Defaults to `padding_l`."""
    src: Memory = None
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _attributes = ("post_ops",)
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"algorithm": "max", "kernel": 2},
        "inputs": {"src": {"data": [[[[1, 5, 2, 0], [3, 4, 8, 6]]]]}},
        "outputs": {"dst": [[[[5, 8]]]]},
    }

    def _windows(self, rank: int) -> list[Window]:
        kernel = per_axis("kernel", self.kernel, rank - 2)
        strides = kernel if self.strides is None else self.strides
        return windows(kernel, strides, self.dilation, self.padding_l, self.padding_r)

    def _tap_dtype(self, rank: int) -> DType:
        """The dtype in which the workspace stores the position of each window's maximum."""
        return DType.U8 if math.prod(window.taps for window in self._windows(rank)) <= 256 else DType.S32

    def _declare(self, signature: Signature) -> None:
        dtypes = signature.dtypes(INTEGERS)
        src = signature.source("src", dtypes, ranks=range(3, 6))
        geometry = self._windows(len(src.dims))
        kernel = tuple(window.taps for window in geometry)
        if math.prod(kernel) > _MOST_TAPS:
            raise InvalidArguments(f"pooling takes a kernel of at most {_MOST_TAPS:,} elements, got {list(kernel)}")
        signature.fields |= canonical_fields(geometry) | {"kernel": kernel[0] if len(set(kernel)) == 1 else kernel}
        if all(window.stride == window.taps for window in geometry):
            signature.fields["strides"] = None
        for axis, (size, window) in enumerate(zip(src.dims[2:], geometry, strict=True), start=2):
            if not _always_touches(window, size):
                spelled = (
                    f"kernel {window.taps}, dilation {window.dilation}, padding {window.before} and {window.after}"
                )
                rule = f"pooling needs at least one window, each with an element of src; axis {axis} has size {size}"
                raise invalid("src", f"{rule}, {spelled}")
        dims = [*src.dims[:2], *map(Window.count, geometry, src.dims[2:])]
        signature.result("dst", like(src, dims), dtypes)

        signature.fixed("workspace", [math.prod(dims) * self._tap_dtype(len(dims)).itemsize], DType.U8)
        workspace = ["workspace"] * (self.algorithm == "max" and self.prop != "forward_inference")
        if signature.forward:
            signature.reads("src")
            signature.writes("dst", *workspace)
        else:
            signature.reads("diff_dst", *workspace)
            signature.writes("diff_src")


def _always_touches(window: Window, size: int) -> bool:
    count = window.count(size)
    if count < 1 or not size or window.extent <= window.before or (count - 1) * window.stride - window.before >= size:
        return False
    if window.dilation <= size:
        return True
    # A dilated window that starts before src misses it entirely if start % dilation ≥ size. That holds exactly for the
    # windows where these two quotients differ.
    early, start = min(count, -(-window.before // window.stride)), -window.before
    quotients = partial(_sum_of_quotients, early, window.stride, window.dilation)
    return quotients(start) == quotients(start + window.dilation - size)


def _sum_of_quotients(count: int, step: int, divisor: int, start: int) -> int:
    """Σ (start + i · step) // divisor over i < count, in logarithmic time, like Euclid's algorithm."""
    whole = step // divisor * math.comb(count, 2) + start // divisor * count
    rows, rest = divmod(step % divisor * count + start % divisor, divisor)
    return whole + (_sum_of_quotients(rows, divisor, step % divisor, rest) if rows else 0)
