"""The contract of `sgd`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.errors import InvalidArguments, invalid
from ..contract.fields import NonNegative
from ..contract.optimizer import Optimizer
from ..contract.signature import Signature
from ..contract.tensor_lists import Memories


class SGD(Optimizer):
    """One step of gradient descent on one or many `weights`, as in `torch.optim.SGD` without dampening.

        g = diff_weights + weight_decay · weights
        momentum_buffer = momentum · momentum_buffer + g
        weights = weights − learning_rate · (nesterov ? g + momentum · momentum_buffer : momentum_buffer)

    `learning_rate` is an argument, f32 `[1]`, so a schedule needs no new primitive. One kernel launch updates many
    tensors.
    """

    kind: Literal["sgd"] = "sgd"
    momentum: NonNegative = 0.0
    """If above 0, adds the inout argument `momentum_buffer`."""
    nesterov: bool = False
    """Needs a `momentum`."""
    weight_decay: NonNegative = 0.0
    momentum_buffer: Memories = None
    """The accumulated gradient. Initialize it to zeros. By default it is f32 and laid out like `weights`."""

    _lists = ("weights", "diff_weights", "momentum_buffer")
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {"weights": {"data": [1, 2]}, "diff_weights": {"data": [2, -2]}, "learning_rate": {"data": [0.25]}},
        "outputs": {"weights": [0.5, 2.5]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        {"kind": "sgd", "momentum": 0.9, "weights": [{"dims": [2, 3]}, {"dims": [2]}]}
    ]

    @property
    def _state(self) -> list[str]:
        return ["momentum_buffer"] if self.momentum else []

    def _declare(self, signature: Signature) -> None:
        if self.nesterov and not self.momentum:
            raise InvalidArguments("sgd needs a momentum above 0 for nesterov")
        if self.momentum_buffer and not self.momentum:
            raise invalid("momentum_buffer", "sgd has it only with a momentum above 0")
        self._declare_step(signature)
