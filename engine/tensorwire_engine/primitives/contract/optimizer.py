"""What the optimizers share."""

from __future__ import annotations

from ...core.dtypes import accumulator
from ...core.memory import like
from .signature import Signature
from .tensor_lists import Memories, OverTensorLists


class Optimizer(OverTensorLists):
    weights: Memories = None
    """One tensor, or a list of up to 1,024: the arguments `weights`, `weights_1`, `weights_2`...

    The other tensors are numbered alike. Each of their fields is a list as long, or one entry that holds for all.
    """
    diff_weights: Memories = None
    """The gradient. It has the dims of `weights`, and its dtype and layout unless given."""

    @property
    def _state(self) -> list[str]:
        """The tensors that are kept from step to step, for each of the weights."""
        raise NotImplementedError

    def _declare_tensor(self, signature: Signature, suffix: str) -> None:
        weights = signature.source(f"weights{suffix}")
        signature.updates(f"weights{suffix}")
        signature.reads(f"diff_weights{suffix}")
        for name in self._state:
            signature.companion(name + suffix, like(weights, dtype=accumulator(weights.dtype)))
            signature.updates(name + suffix)

    def _declare_step(self, signature: Signature) -> None:
        self._declare_lists(signature)
        signature.fixed("learning_rate", [1])
        signature.reads("learning_rate")
