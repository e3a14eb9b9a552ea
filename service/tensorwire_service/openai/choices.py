"""Runs the choices of one request, and yields their text as it is generated."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError

from ..generation.models import Generator
from ..generation.sequence import Event, FinishReason, Sampling, Sequence, Token
from ..generation.text import Detokenizer, StopStrings, echoed
from .prompts import check_tokens, room_after
from .requests import MOST_CHOICES, ChatRequest, CompletionRequest

_DEFAULT_COMPLETION_TOKENS = 16
_DEFAULTED = {"temperature", "top_k", "top_p", "repetition_penalty"}
_TOKEN_BYTES, _SCORE_BYTES = 8, 32


class Placed(NamedTuple):
    token: Token
    offset: int
    """Where its text starts in the choice's."""


class Piece(NamedTuple):
    """Some more of one choice."""

    choice: int
    text: str
    tokens: list[Placed]
    finish_reason: FinishReason | None


class _Choice:
    """Turns one sequence's tokens into text."""

    def __init__(
        self,
        model: Generator,
        request: CompletionRequest | ChatRequest,
        sequence: Sequence,
        echo: tuple[str, list[int]],
    ) -> None:
        self.sequence, prompt = sequence, sequence.tokens
        self.generated = 0
        self.finish_reason: FinishReason | None = None
        self._stops = StopStrings(request.stop)
        self._detokenizer = Detokenizer(model.tokenizer, () if isinstance(request, ChatRequest) else prompt)
        self._is_echo_only = request.max_tokens == 0
        self._is_decoded_singly = bool(request.stop) or sequence.sampling.logprobs is not None
        self._text, offsets = echo
        self._tokens, self._length, self._prompt_offsets = list[Placed](), len(self._text), iter(offsets)
        if sequence.sampling.scores_prompt:
            self._add(Token(prompt[0], is_prompt=True))

    def add_all(self, tokens: list[Token]) -> None:
        """Decodes them together, unless a stop string may end the text among them, or each needs its offset."""
        if not self._is_decoded_singly:
            *earlier, last = tokens
            self.generated += len(earlier)
            self._text += self._detokenizer.add_all([token.id for token in earlier]) if earlier else ""
            tokens = [last]
        for token in tokens:
            if not self.finish_reason:  # the loop learns of a stop string a step or two late
                self._add(token)

    def _add(self, token: Token) -> None:
        if token.is_prompt:
            self._tokens.append(Placed(token, next(self._prompt_offsets)))
            return
        self.finish_reason = "length" if self._is_echo_only else token.finish_reason
        if self._is_echo_only:
            return
        self.generated += 1
        text = ""
        if token.finish_reason != "stop":
            self._tokens.append(Placed(token, self._length))
            text = self._detokenizer.add(token.id)
        text += self._detokenizer.rest() if token.finish_reason else ""
        self._length += len(text)
        self._text += self._stops.add(text)
        if self._stops.has_stopped:
            self.finish_reason = "stop"
            self.sequence.cancel()
        elif token.finish_reason:
            self._text += self._stops.held

    def take(self, index: int) -> Piece | None:
        """What was added since the last piece. None until there is text, or an end."""
        if not (self._text or self.finish_reason):
            return None
        piece = Piece(index, self._text, self._tokens, self.finish_reason)
        self._text, self._tokens = "", []
        return piece


class _Inbox:
    """The events that have arrived for each choice of a request."""

    def __init__(self) -> None:
        self._events: defaultdict[int, list[Event]] = defaultdict(list)
        self._has_some = asyncio.Event()

    def put(self, choice: int, event: Event) -> None:
        self._events[choice].append(event)
        self._has_some.set()

    async def take(self) -> list[tuple[int, list[Event]]]:
        await self._has_some.wait()
        self._has_some.clear()
        events, self._events = self._events, defaultdict(list)
        return sorted(events.items())


class Choices:
    """There are `n` for each prompt, in the prompts' order. They are generated while this context manager is open."""

    def __init__(
        self, model: Generator, request: CompletionRequest | ChatRequest, prompts: list[list[int]], owner: str
    ) -> None:
        check_tokens(model, request.logit_bias, "logit_bias")
        self._model, self._prompts, self._n = model, prompts, request.n
        self._inbox = _Inbox()
        self._choices: list[_Choice] = []
        scope = ascii((request.user, request.prompt_cache_key))
        for index, prompt in enumerate(prompts):
            echo = "", list[int]()
            if isinstance(request, CompletionRequest) and request.echo:
                echo = echoed(model.tokenizer, request.prompt[index])
            for draw in range(request.n):
                listener = partial(self._inbox.put, len(self._choices))
                sequence = Sequence(
                    prompt, _sampling(model, request, prompt, draw), listener, owner, scope, model.adapter
                )
                self._choices.append(_Choice(model, request, sequence, echo))

    def __enter__(self) -> None:
        self._model.loop.submit([own.sequence for own in self._choices], partial(_post, asyncio.get_running_loop()))

    def __exit__(self, *_: object) -> None:
        for choice in self._choices:
            choice.sequence.cancel()

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        """Yields all that has arrived, so a slow reader gets fewer and longer pieces."""
        while not all(own.finish_reason for own in self._choices):
            pieces: list[Piece] = []
            for index, events in await self._inbox.take():
                if (choice := self._choices[index]).finish_reason:
                    continue
                if tokens := [event for event in events if isinstance(event, Token)]:
                    choice.add_all(tokens)
                if isinstance(error := events[-1], TensorwireError) and not choice.finish_reason:
                    raise error._copy()
                pieces += filter(None, [choice.take(index)])
            if pieces:
                yield pieces

    def usage(self) -> dict[str, Any]:
        prompt, completion = sum(map(len, self._prompts)), sum(own.generated for own in self._choices)
        cached = sum(own.sequence.reused_tokens for own in self._choices[:: self._n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def prompt_bytes(request: CompletionRequest | ChatRequest, prompts: list[list[int]]) -> int:
    """Roughly the memory that the choices' copies of their prompts take, with any log probabilities of those."""
    if (count := len(prompts) * request.n) > MOST_CHOICES:
        raise InvalidArguments(f"a request has at most {MOST_CHOICES} choices, got {count:,}", argument="prompt")
    scores = 0
    if isinstance(request, CompletionRequest) and request.echo and request.logprobs is not None:
        scores = request.logprobs + 2
    return request.n * sum(map(len, prompts)) * (_TOKEN_BYTES + scores * _SCORE_BYTES)


def _sampling(model: Generator, request: CompletionRequest | ChatRequest, prompt: list[int], draw: int) -> Sampling:
    ends = model.defaults.end_tokens
    if isinstance(request, ChatRequest):
        if request.top_logprobs and not request.logprobs:
            raise InvalidArguments("top_logprobs needs logprobs to be true", argument="top_logprobs")
        wanted = request.max_completion_tokens or request.max_tokens
        default = room_after(model, prompt, wanted, "messages")
        logprobs, scores_prompt = request.top_logprobs if request.logprobs else None, False
        if (end_of_turn := model.tokenizer.id_of(model.tokenizer.special_tokens.get("eos_token", ""))) is not None:
            ends |= {end_of_turn}
    else:
        wanted = request.max_tokens
        default = min(room_after(model, prompt, wanted, "prompt"), _DEFAULT_COMPLETION_TOKENS)
        logprobs, scores_prompt = request.logprobs, request.echo and request.logprobs is not None
    seed = (
        secrets.token_bytes(8) if request.seed is None else hashlib.sha256(f"{request.seed} {draw}".encode()).digest()
    )
    return Sampling(
        max_tokens=default if wanted is None else max(wanted, 1),
        seed=int.from_bytes(seed[:8], signed=True),
        is_repeatable=request.seed is not None,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        logit_bias=request.logit_bias,
        stop_tokens=(frozenset() if request.ignore_eos else ends) | model.tokenizer.special_ids(request.stop),
        logprobs=logprobs,
        scores_prompt=scores_prompt,
        **{"temperature": 1} | model.defaults.sampling | request.model_dump(include=_DEFAULTED, exclude_none=True),
    )


def _post(loop: asyncio.AbstractEventLoop, deliver: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # the server has stopped
        loop.call_soon_threadsafe(deliver)
