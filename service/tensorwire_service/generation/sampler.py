"""Turns logits into tokens on the device: penalties, sampling and log probabilities."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Argmax, Sample
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Builder, Symbol

from .buckets import power_of_two
from .sequence import Sampling, Sequence

MOST_LOGPROBS = 20
HISTORY, NEXT_HISTORY = "history", "next_history"
"""For penalties, `[rows, vocabulary]`: 0 for a token that a row lacks, or else 1 + how often the row generated it.

The sampler counts the token that it chooses, so the next step need not wait for the host.
"""
_FEWEST_LISTED = 256


class Features(NamedTuple):
    """What a batch needs beyond the likeliest token. Each costs time, and so is left out if no row uses it."""

    draws: bool
    has_top_k: bool
    has_top_p: bool
    biases: bool
    penalizes: bool
    reports: bool
    ranks: bool

    @classmethod
    def of(cls, samplings: Iterable[Sampling]) -> Features:
        rows = (
            (
                own.temperature > 0,
                own.temperature > 0 and own.top_k > 0,
                own.temperature > 0 and own.top_p < 1,
                own.logit_bias,
                own.has_penalties,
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
    if features.biases:
        biases = [own.logit_bias or {0: 0} for own in samplings]
        inputs["biased"], inputs["biases"] = _padded([(list(own), list(own.values())) for own in biases])
    if features.penalizes:
        penalties = [(own.repetition_penalty, own.frequency_penalty, own.presence_penalty) for own in samplings]
        inputs["penalties"] = np.array(penalties, np.float32)
    if features.reports:
        known = [own.tokens[position] if position < own.prompt_length else -1 for own, position in picks]
        inputs["known"] = np.array(known, np.int32)[:, None]
    return inputs


def write_sampler(logits: Symbol, features: Features, arrays: dict[str, Array]) -> dict[str, Symbol]:
    """The outputs `chosen`, `[rows, 1]`, and `largest`; and the model's own log probabilities, if they are wanted."""
    inputs = _declared(logits.builder, arrays)
    scores = logits
    if features.biases:
        biased = F.add(F.take_along_axis(logits, inputs["biased"]), inputs["biases"])
        scores = F.put_along_axis(logits, inputs["biased"], biased)
    if features.penalizes:
        history = logits.builder.input(HISTORY, MemoryDesc(logits.desc.dims))
        scores = _penalized(scores, history, *F.split(inputs["penalties"], 3, axis=1))
    if features.draws:
        seed, position, top_k = (F.index(inputs["wholes"], row) for row in range(3))
        temperature, top_p = (F.index(inputs["reals"], row) for row in range(2))
        filters = {"top_k": top_k if features.has_top_k else None, "top_p": top_p if features.has_top_p else None}
        sample = Sample(dst={"dtype": DType.S32})
        chosen = F.apply(sample, src=scores, temperature=temperature, seed=seed, position=position, **filters)
    else:
        chosen = F.apply(Argmax(axis=1, dst={"dtype": DType.S32}), src=scores)
    outputs = {"chosen": F.unsqueeze(chosen, 1), "largest": F.max(logits, 1)}
    if features.penalizes:
        is_chosen = F.equal(F.counting(logits, [logits.desc.dims[1]]), outputs["chosen"])
        outputs[NEXT_HISTORY] = F.where(is_chosen, F.add(F.maximum(history, 1), 1), history)
    if features.reports:
        logprobs, known = F.log_softmax(logits), inputs["known"]
        outputs["logprob"] = F.take_along_axis(logprobs, F.where(F.less(known, 0), outputs["chosen"], known))
        if features.ranks:
            outputs["top_logprobs"], outputs["top_tokens"] = F.top_k(logprobs, min(MOST_LOGPROBS, logits.desc.dims[1]))
    return outputs


def history_inputs(picks: list[Pick], rows: int) -> dict[str, Array]:
    """The entries of `HISTORY` that are not 0."""
    entries = {sequence: _history_of(sequence) for sequence in {pick.sequence for pick in picks}}
    seen, counts = _padded([entries[pick.sequence] for pick in picks + picks[-1:] * (rows - len(picks))])
    return {"seen": seen, "counts": counts}


def write_history(builder: Builder, vocabulary: int, arrays: dict[str, Array]) -> dict[str, Symbol]:
    inputs = _declared(builder, arrays)
    zeros = F.full_like(inputs["counts"], 0, [len(arrays["counts"]), vocabulary])
    return {HISTORY: F.put_along_axis(zeros, inputs["seen"], inputs["counts"])}


def _history_of(sequence: Sequence) -> tuple[Array, Array]:
    seen, places = np.unique(sequence.tokens, return_inverse=True)
    return seen, 1 + np.bincount(places[sequence.prompt_length :], minlength=len(seen))


def _penalized(scores: Symbol, history: Symbol, repetition: Symbol, frequency: Symbol, presence: Symbol) -> Symbol:
    divisor = F.where(F.greater(history, 0), repetition, 1.0)
    scores = F.where(F.greater(scores, 0), F.divide(scores, divisor), F.multiply(scores, divisor))
    penalty = F.add(F.multiply(F.subtract(history, 1), frequency), presence)
    return F.where(F.greater(history, 1), F.subtract(scores, penalty), scores)


def _padded(rows: list[tuple[ArrayLike, ArrayLike]]) -> tuple[Array, Array]:
    """Each row's tokens, and a number for each. Padding repeats the last."""
    pairs = [np.array(own) for own in rows]
    places = np.arange(power_of_two(max(own.shape[1] for own in pairs), _FEWEST_LISTED))
    tokens, numbers = np.stack([own.take(places, axis=1, mode="clip") for own in pairs], axis=1)
    return tokens.astype(np.int32), numbers.astype(np.float32)


def _declared(builder: Builder, arrays: dict[str, Array]) -> dict[str, Symbol]:
    return {name: builder.input(name, MemoryDesc(own.shape, own.dtype.name)) for name, own in arrays.items()}
