"""Turns logits into tokens on the device: penalties, sampling and log probabilities."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Argmax, Sample
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Symbol

from .buckets import power_of_two
from .sequence import Sampling, Sequence

MOST_LOGPROBS = 20
_FEWEST_ADJUSTED = 256


class Features(NamedTuple):
    """What a batch needs beyond the likeliest token. Each costs time, and so is left out if no row uses it."""

    draws: bool
    filters: bool
    adjusts: bool
    reports: bool
    ranks: bool

    @classmethod
    def of(cls, samplings: Iterable[Sampling]) -> Features:
        rows = (
            (
                own.temperature > 0,
                own.temperature > 0 and (own.top_k > 0 or own.top_p < 1),
                own.has_penalties or own.logit_bias,
                own.logprobs is not None,
                own.logprobs,
            )
            for own in samplings
        )
        return cls(*map(any, zip(*rows, strict=True)))


class Pick(NamedTuple):
    """A row of logits: those that predict a sequence's token at this position."""

    sequence: Sequence
    position: int


def sampler_inputs(features: Features, picks: list[Pick], rows: int) -> dict[str, Array]:
    """Rows beyond the picks are padding, and repeat the last."""
    picks = picks + picks[-1:] * (rows - len(picks))
    samplings, inputs = [pick.sequence.sampling for pick in picks], dict[str, Array]()
    if features.draws:
        wholes = [(own.seed, pick.position, own.top_k) for own, pick in zip(samplings, picks, strict=True)]
        inputs["wholes"] = np.array(wholes, np.int64).T
        inputs["reals"] = np.array([(own.temperature, own.top_p) for own in samplings], np.float32).T
    if features.adjusts:
        inputs |= _adjustments([pick.sequence for pick in picks])
    if features.reports:
        known = [own.tokens[position] if position < own.prompt_length else -1 for own, position in picks]
        inputs["known"] = np.array(known, np.int32)[:, None]
    return inputs


def write_sampler(logits: Symbol, features: Features, arrays: dict[str, Array]) -> dict[str, Symbol]:
    """The outputs `chosen`, `[rows, 1]`, and `largest`; and the model's own log probabilities, if they are wanted."""
    inputs = {name: logits.builder.input(name, MemoryDesc(own.shape, own.dtype.name)) for name, own in arrays.items()}
    scores = logits
    if features.adjusts:
        divisor, bias = F.split(inputs["adjustments"], 2, axis=1)
        old = F.take_along_axis(logits, inputs["adjusted"])
        new = F.add(F.where(F.greater(old, 0), F.divide(old, divisor), F.multiply(old, divisor)), bias)
        scores = F.put_along_axis(logits, inputs["adjusted"], new)
    if features.draws:
        seed, position, top_k = (F.index(inputs["wholes"], row) for row in range(3))
        temperature, top_p = (F.index(inputs["reals"], row) for row in range(2))
        filters = {"top_k": top_k, "top_p": top_p} if features.filters else {}
        sample = Sample(dst={"dtype": DType.S32})
        chosen = F.apply(sample, src=scores, temperature=temperature, seed=seed, position=position, **filters)
    else:
        chosen = F.apply(Argmax(axis=1, dst={"dtype": DType.S32}), src=scores)
    outputs = {"chosen": F.unsqueeze(chosen, 1), "largest": F.max(logits, 1)}
    if features.reports:
        logprobs, known = F.log_softmax(logits), inputs["known"]
        outputs["logprob"] = F.take_along_axis(logprobs, F.where(F.less(known, 0), outputs["chosen"], known))
        if features.ranks:
            outputs["top_logprobs"], outputs["top_tokens"] = F.top_k(logprobs, min(MOST_LOGPROBS, logits.desc.dims[1]))
    return outputs


def _adjustments(sequences: list[Sequence]) -> dict[str, Array]:
    """For each row, the tokens whose logits change, and a divisor and a bias for each. Padding repeats the last."""
    by_sequence = {sequence: _adjustments_of(sequence) for sequence in set(sequences)}
    width = power_of_two(max(map(len, by_sequence.values())), _FEWEST_ADJUSTED)
    rows = np.stack(
        [np.pad(own, [(0, width - len(own)), (0, 0)], "edge") for own in map(by_sequence.__getitem__, sequences)]
    )
    tokens, divisors, biases = rows.transpose(2, 0, 1)
    return {"adjusted": tokens.astype(np.int32), "adjustments": np.hstack([divisors, biases]).astype(np.float32)}


def _adjustments_of(sequence: Sequence) -> Array:
    sampling = sequence.sampling
    biases = {0: 0.0, **sampling.logit_bias}
    for token, count in sequence.generated.items() if sampling.has_penalties else ():
        biases[token] = biases.get(token, 0) - sampling.frequency_penalty * count - sampling.presence_penalty
    divisors = dict.fromkeys(sequence.tokens if sampling.repetition_penalty != 1 else (), sampling.repetition_penalty)
    return np.array([(token, divisors.get(token, 1), biases.get(token, 0)) for token in biases.keys() | divisors])
