"""Rotary position embeddings, and the scalings that stretch them over longer contexts."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ..core.dtypes import Array
from ..core.errors import Unimplemented, brief
from ..programs import functions as F
from ..programs.builder import Symbol
from .files import Config
from .network import Network


class Rope(Config):
    harmless = "type|rope_type"

    rope_theta: PositiveFloat
    partial_rotary_factor: Literal[1] = 1
    original_max_position_embeddings: PositiveInt

    def frequencies(self, width: int) -> Array:
        """In f32, as the models were trained."""
        exponents = np.arange(0, width, 2, dtype=np.float32) / width
        return 1 / np.power(self.rope_theta, exponents, dtype=np.float64).astype(np.float32)

    @property
    def amplitude(self) -> float:
        return 1

    @property
    def stretched_length(self) -> int:
        """The context that the scaling gives, if `max_position_embeddings` may not include it."""
        return 0


class _Dynamic(Rope):
    """Dynamic NTK scaling sets in only beyond `max_position_embeddings`, where the context ends."""

    factor: PositiveFloat


class _Linear(Rope):
    factor: PositiveFloat

    def frequencies(self, width: int) -> Array:
        return super().frequencies(width) / self.factor


class _Llama3(Rope):
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def frequencies(self, width: int) -> Array:
        plain = super().frequencies(width)
        turns = plain * (self.original_max_position_embeddings / math.tau)
        return _blend(plain, self.factor, np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0]))


class _Yarn(Rope):
    factor: PositiveFloat
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool | None = True

    def frequencies(self, width: int) -> Array:
        def index_with(turns: float) -> float:
            return width / 2 * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)

        first, last = max(index_with(self.beta_fast), 0), min(index_with(self.beta_slow), width - 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        shares = np.clip((np.arange(width // 2) - first) / (last - first or 1), 0, 1)
        return _blend(super().frequencies(width), self.factor, shares)

    @property
    def amplitude(self) -> float:
        return self.attention_factor or 1 + math.log(max(self.factor, 1)) / 10

    @property
    def stretched_length(self) -> int:
        return int(self.factor * self.original_max_position_embeddings)


_SCALINGS: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": _Linear,
    "dynamic": _Dynamic,
    "llama3": _Llama3,
    "yarn": _Yarn,
}


def parse_rope(fields: dict[str, Any]) -> Rope:
    scaling = fields.get("rope_type") or fields.get("type") or "default"
    if str(scaling) not in _SCALINGS:
        raise Unimplemented(f"config.json: the rope_type {brief(scaling)} is not among {', '.join(_SCALINGS)}")
    return _SCALINGS[scaling].parse(fields, "config.json's rotary parameters")


def _blend(frequencies: Array, factor: float, shares: Array) -> Array:
    """Each frequency is slowed by `factor`, to the extent of its share."""
    blended: Array = (frequencies * (1 - shares + shares / factor)).astype(np.float32)
    return blended


class Rotation:
    """Turns each pair of elements i and i + width / 2 by its token's angle."""

    def __init__(self, net: Network, rope: Rope, width: int, positions: Symbol) -> None:
        frequencies = rope.frequencies(width)
        signed = net.constant("rotary.frequencies", np.stack([-frequencies, frequencies]))
        angles = F.multiply(F.reshape(F.widened(positions), [-1, 1, 1, 1]), signed)
        self._cos, self._sin = (F.multiply(turn(angles), rope.amplitude) for turn in (F.cos, F.sin))

    def __call__(self, x: Symbol) -> Symbol:
        """Of `[tokens, heads, width]`."""
        halves = F.reshape(x, [*x.desc.dims[:2], 2, -1])
        return F.reshape(F.add(F.multiply(halves, self._cos), F.multiply(F.flip(halves, 2), self._sin)), x.desc.dims)
