"""The contract of `adamw`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.dtypes import DType
from ...core.errors import invalid
from ..contract.fields import Decay, NonNegative
from ..contract.optimizer import Optimizer
from ..contract.signature import IndexRule, Signature
from ..contract.tensor_lists import Memories


class AdamW(Optimizer):
    """One step of Adam with decoupled weight decay on one or many `weights`, as in `torch.optim.AdamW`.

        exp_avg = β₁ · exp_avg + (1 − β₁) · g                m = exp_avg / (1 − β₁^step)
        exp_avg_sq = β₂ · exp_avg_sq + (1 − β₂) · g²         v = exp_avg_sq / (1 − β₂^step)
        weights = weights − learning_rate · (m / (√v + epsilon) + weight_decay · weights)

    g is `diff_weights`, of any floating dtype. Keep `weights` in f32: a narrower type loses small steps.
    `learning_rate` (f32 `[1]`) and `step` (s64 `[1]`) are arguments. Steps count from 1, and a lower one is an error.
    One kernel launch updates many tensors.
    """

    kind: Literal["adamw"] = "adamw"
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    epsilon: NonNegative = 1e-8
    weight_decay: NonNegative = 0.01
    coupled_weight_decay: bool = False
    """Adds `weight_decay · weights` to g instead, as `torch.optim.Adam` does."""
    amsgrad: bool = False
    """Adds the inout argument `max_exp_avg_sq`, which replaces `exp_avg_sq` in v."""
    exp_avg: Memories = None
    """The moving average of the gradient. Initialize all the state to zeros. By default it is f32 and laid out like
    `weights`.
    """
    exp_avg_sq: Memories = None
    """The moving average of the squared gradient, with the same defaults as `exp_avg`."""
    max_exp_avg_sq: Memories = None
    """The largest `exp_avg_sq` so far, with the same defaults as `exp_avg`."""

    _lists = ("weights", "diff_weights", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"beta1": 0.5, "beta2": 0.75, "epsilon": 0, "weight_decay": 0.5},
        "inputs": {
            "weights": {"data": [1, 2]},
            "diff_weights": {"data": [2, -4]},
            "exp_avg": {"data": [0, 0]},
            "exp_avg_sq": {"data": [0, 0]},
            "learning_rate": {"data": [0.25]},
            "step": {"dtype": "s64", "data": [1]},
        },
        "outputs": {"weights": [0.625, 2], "exp_avg": [1, -2], "exp_avg_sq": [1, 4]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {"kind": "adamw", "amsgrad": True, "weights": [{"dims": [2, 3]}, {"dims": [2]}]}
    ]

    @property
    def _state(self) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * self.amsgrad]

    def _declare(self, signature: Signature) -> None:
        if self.max_exp_avg_sq and not self.amsgrad:
            raise invalid("max_exp_avg_sq", "adamw has it only with amsgrad")
        if not self.weight_decay:
            signature.fields["coupled_weight_decay"] = False
        self._declare_step(signature)
        signature.fixed("step", [1], DType.S64)
        signature.reads("step")
        signature.index_rule = IndexRule("step", "adamw needs a step of 1 or more")
