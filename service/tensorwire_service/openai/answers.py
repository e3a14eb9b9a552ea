"""The JSON of completions and chat completions, whole or as the chunks of a stream."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ..generation.tokenizer import Tokenizer
from .choices import Piece

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for −∞, which JSON lacks


class Answer(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._tokenizer, self._has_logprobs = tokenizer, has_logprobs

    def whole(self, pieces: list[Piece], usage: Json) -> Json:
        by_choice: dict[int, list[Piece]] = {}
        for piece in pieces:
            by_choice.setdefault(piece.choice, []).append(piece)
        choices = [self._choice(_joined(own), is_chunk=False) for _, own in sorted(by_choice.items())]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": usage}

    def chunk(self, piece: Piece) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [self._choice(piece, is_chunk=True)]}

    def usage_chunk(self, usage: Json) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": usage}

    def _choice(self, piece: Piece, is_chunk: bool) -> Json:
        logprobs = self._logprobs(piece) if self._has_logprobs else None
        fields = {"index": piece.choice, "logprobs": logprobs, "finish_reason": piece.finish_reason}
        return fields | self._content(piece, is_chunk)

    def _spelled(self, token: int) -> str:
        """A part of a character is spelled by its bytes, so that different tokens stay different."""
        raw = self._tokenizer.bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    @abstractmethod
    def _content(self, piece: Piece, is_chunk: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...


class Completion(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, piece: Piece, is_chunk: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        """The first token of an echoed prompt has none."""
        tokens = [placed.token for placed in piece.tokens]
        return {
            "tokens": [self._spelled(own.id) for own in tokens],
            "token_logprobs": [None if own.logprob is None else max(own.logprob, _LOWEST_LOGPROB) for own in tokens],
            "top_logprobs": [
                None if own.logprob is None else self._by_spelling([*own.likeliest, (own.id, own.logprob)])
                for own in tokens
            ],
            "text_offset": [placed.offset for placed in piece.tokens],
        }

    def _by_spelling(self, logprobs: list[tuple[int, float]]) -> dict[str, float]:
        """Of two tokens that are spelled alike, the likelier counts."""
        spelled: dict[str, float] = {}
        for token, logprob in logprobs:
            spelled.setdefault(self._spelled(token), max(logprob, _LOWEST_LOGPROB))
        return spelled


class ChatCompletion(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, tokenizer: Tokenizer, has_logprobs: bool) -> None:
        super().__init__(model, tokenizer, has_logprobs)
        self._begun: set[int] = set()

    def _content(self, piece: Piece, is_chunk: bool) -> Json:
        role = {} if piece.choice in self._begun else {"role": "assistant"}
        self._begun.add(piece.choice)
        return {"delta" if is_chunk else "message": role | {"content": piece.text}}

    def _logprobs(self, piece: Piece) -> Json:
        return {
            "content": [
                self._entry(own.id, own.logprob or 0.0) | {"top_logprobs": [self._entry(*top) for top in own.likeliest]}
                for own, _ in piece.tokens
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        raw = list(self._tokenizer.bytes_of(token))
        return {"token": self._spelled(token), "logprob": max(logprob, _LOWEST_LOGPROB), "bytes": raw}


def _joined(pieces: list[Piece]) -> Piece:
    text, tokens = "".join(own.text for own in pieces), [token for own in pieces for token in own.tokens]
    return pieces[-1]._replace(text=text, tokens=tokens)
