"""The contract of `cross_entropy`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import INTEGERS, DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from ..contract.descriptor import ONE_BACKWARD, Descriptor
from ..contract.fields import Memory, Share, Whole
from ..contract.signature import IndexRule, Signature


class CrossEntropy(Descriptor):
    """The loss between logits and class indices, as PyTorch's `cross_entropy` computes it.

    With p the softmax of `src` along its C classes, and ε the `label_smoothing`, each label has the loss

        −(1 − ε) · ln p[label] − ε / C · Σ ln p

    `dst` is f32: of rank 0, or with the dims of `labels` under the reduction `none`. `src` has rank 1 to 12. A label
    that is neither a class nor the `ignore_index` fails the execution. Backward gives the gradient of `dst`.
    """

    kind: Literal["cross_entropy"] = "cross_entropy"
    axis: Whole | None = None
    """The class axis. Defaults to 1, or to 0 for a `src` of rank 1."""
    reduction: Literal["mean", "sum", "none"] = "mean"
    """`mean` divides by the number of labels that are not ignored; `none` keeps a loss for each label."""
    ignore_index: Whole = -100
    """A label that adds nothing to the loss or the gradient."""
    label_smoothing: Share = 0.0
    src: Memory = None
    labels: Memory = None
    """Integer class indices. They have the dims of `src` without the class axis."""
    dst: Memory = None
    diff_src: Memory = None
    diff_dst: Memory = None

    _backward_props = ONE_BACKWARD
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"src": {"data": [[2, 0, 0], [0, 0, 1]]}, "labels": {"dtype": "s64", "data": [0, 2]}},
        "outputs": {"dst": 0.39549474},
    }

    def _class_axis(self, rank: int) -> int:
        return min(1, rank - 1) if self.axis is None else self.axis

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src", ranks=range(1, 13))
        axis = signature.axis(self._class_axis(len(src.dims)), src)
        signature.fields["axis"] = None if axis == min(1, len(src.dims) - 1) else axis
        classes, samples = src.dims[axis], src.dims[:axis] + src.dims[axis + 1 :]
        if not classes:
            raise invalid("src", f"cross_entropy needs at least one class on axis {axis}, got {list(src.dims)}")
        signature.companion("labels", MemoryDesc(samples, DType.S64), (*INTEGERS, DType.S64))
        signature.result("dst", MemoryDesc(samples if self.reduction == "none" else (), signature.real))
        signature.index_rule = IndexRule(
            "labels", f"cross_entropy needs labels from 0 to {classes - 1}, or the ignore_index {self.ignore_index}"
        )
        signature.reads("src", "labels")
        if signature.forward:
            signature.writes("dst")
        else:
            signature.reads("diff_dst")
            signature.writes("diff_src")
