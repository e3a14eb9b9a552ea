"""One text that is being generated: what was asked for, and how far it has come."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tensorwire_engine.core.errors import TensorwireError
from tensorwire_engine.huggingface.family import Decoder
from tensorwire_engine.huggingface.lora import Adapter

from .pages import PAGE_TOKENS, page_key

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    adapter: Adapter
    family: Decoder
    """That of its base, with any tokens that the adapter adds to the vocabulary."""
    prefix: str
    """Of its tensors' names in the session. No other adapter ever has it."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    seed: int = 0
    is_repeatable: bool = False
    """Whether the result must not depend on other sequences, not even through rounding."""
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    """How many of the likeliest tokens to report, beside the log probability of each token."""
    scores_prompt: bool = False
    """Whether the prompt's tokens are reported too, from the second on."""

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    likeliest: tuple[tuple[int, float], ...] = ()
    is_prompt: bool = False
    finish_reason: FinishReason | None = None


Event = Token | TensorwireError


class Sequence:
    """The generation loop owns it. Other threads only call `cancel`."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        listener: Callable[[Event], None],
        owner: str = "",
        scope: str = "",
        adapter: LoadedAdapter | None = None,
    ) -> None:
        """Owners take turns. Cached prefixes are shared only within one owner's `scope`."""
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.sampling, self.listener, self.owner, self.adapter = sampling, listener, owner, adapter
        self.pages: list[int] = []
        self.computed = 0
        """How many of its tokens are in the cache, once the steps that are under way have run."""
        self.awaited = 0
        """How many tokens those steps will add."""
        self.published = 0
        """How many of its pages other sequences can find."""
        self.unscored = len(prompt) - 1 if sampling.scores_prompt else 0
        self.reused_tokens = 0
        self.last_step = 0
        self.is_over = False
        self.arrived_at = time.monotonic()
        self._keys = [hashlib.sha256(ascii((owner, scope, adapter and adapter.prefix)).encode()).digest()]

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited

    @property
    def is_at_limit(self) -> bool:
        return len(self.tokens) + self.awaited - self.prompt_length >= self.sampling.max_tokens

    def cancel(self) -> None:
        self.is_over = True

    def key(self, page: int) -> bytes:
        """Of one of its full pages."""
        while (known := len(self._keys) - 1) <= page:
            self._keys.append(page_key(self._keys[-1], self.tokens[known * PAGE_TOKENS : (known + 1) * PAGE_TOKENS]))
        return self._keys[page + 1]
