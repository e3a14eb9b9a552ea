"""Turns a stream of tokens into a stream of text. A character or a stop string that spans tokens is never split."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from .tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # in tokens


class Detokenizer:
    """How a token decodes depends on the tokens before it, so each is decoded together with the latest few."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), *, keeps_special: bool = False) -> None:
        """`before` has the tokens whose text this continues."""
        self._decode = partial(tokenizer.decode, keeps_special=keeps_special)
        tails = (list(before[-count:]) for count in range(1, 2 * _LONGEST_CHARACTER))
        self._context = next((own for own in tails if (text := self._decode(own)) and _INCOMPLETE not in text), [])
        self._held: list[int] = []

    def add_all(self, tokens: list[int]) -> str:
        """The same text as from `add` for each, but whole characters are decoded at once."""
        held = self._held
        self._held = held + tokens
        if (text := self.rest()) and _INCOMPLETE not in text:
            self._context, self._held = self._held, []
            return text
        self._held = held
        return "".join(map(self.add, tokens))

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._held = self._held, []
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        known, whole = self._decode(self._context), self._decode(self._context + self._held)
        # SentencePiece replaces a whole run of byte tokens if its end is invalid, the context's bytes included.
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._held)


def echoed(tokenizer: Tokenizer, prompt: str | list[int]) -> tuple[str, list[int]]:
    """A prompt's text as it was sent, special tokens included, and where each of its tokens starts in that."""
    if isinstance(prompt, str):
        return prompt, tokenizer.offsets(prompt)
    detokenizer = Detokenizer(tokenizer, keeps_special=True)
    texts = list(map(detokenizer.add, prompt))
    return "".join(texts) + detokenizer.rest(), list(itertools.accumulate(map(len, texts[:-1]), initial=0))


class StopStrings:
    """Ends a text before the first stop string that it completes, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.has_stopped = False

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.held, self.has_stopped = "", True
            return text[: min(found)[1]]
        starts = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        start = next(starts, len(text))
        self.held = text[start:]
        return text[:start]
