"""A folder's tokenizer, with what its other files say about special tokens."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from tensorwire_engine.core.errors import Unimplemented

_BREAK = "\ufdd0"  # Unicode reserves it for a program's own use
_NO_LIMIT = 10**9  # Transformers saves a far larger number for a tokenizer without one
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
"""The alphabet of byte-level BPE. A printable byte stands for itself, and the others follow from U+0100."""


class Tokenizer:
    """Safe for any number of threads."""

    def __init__(self, folder: Path) -> None:
        try:
            import tokenizers

            from .tokenizer_files import named_tokens, read_tokenizer
        except ImportError:
            remedy = 'run pip install ".[generation]" in your clone of tensorwire'
            raise Unimplemented(f"a Hugging Face model needs the extra `generation`: {remedy}") from None
        own, self.config = read_tokenizer(folder)
        self._own, self.special_tokens = own, named_tokens(self.config)
        # Where special tokens are looked for before a text is normalized, `escaped` hides them without a trace.
        if not own.normalizer:
            late = [token for token in own.get_added_tokens_decoder().values() if token.special and token.normalized]
            flags = ("content", "single_word", "lstrip", "rstrip", "special")
            own.add_tokens([tokenizers.AddedToken(**{key: getattr(t, key) for key in flags}) for t in late])
        normalizers = tokenizers.normalizers
        own.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *filter(None, [own.normalizer])])
        self._is_byte_level = isinstance(own.decoder, tokenizers.decoders.ByteLevel)
        self._added = own.get_added_tokens_decoder()
        special = [token.content for token in self._added.values() if token.special and len(token.content) > 1]
        self._special_start = re.compile(f"(?={'|'.join(map(re.escape, special)) or '(?!)'})(.)", re.DOTALL)
        self._found_late = {id for id, token in self._added.items() if token.special and token.normalized}
        self._found_late -= {self.id_of(self.special_tokens.get("unk_token", ""))}
        length = self.config.get("model_max_length")
        self.max_length = length if isinstance(length, int) and 0 < length < _NO_LIMIT else None

    def encode(self, texts: list[str], *, adds_special: bool = True) -> list[list[int]]:
        """Does not hold the GIL."""
        return [own.ids for own in self._own.encode_batch_fast(texts, add_special_tokens=adds_special)]

    def offsets(self, text: str) -> list[int]:
        """Where each token of `encode` starts in the text."""
        (encoding,) = self._own.encode_batch([text])
        ends = itertools.accumulate((end for _, end in encoding.offsets), max, initial=0)
        # Some tokenizers leave a token's leading space out of its span, and the parts of a character share one.
        return [min(before, start) if end else before for before, (start, end) in zip(ends, encoding.offsets)]  # noqa: B905

    def decode(self, tokens: Sequence[int], *, keeps_special: bool = False) -> str:
        text: str = self._own.decode(tokens, skip_special_tokens=not keeps_special)
        return text

    def escaped(self, text: str) -> str:
        """A text that encodes to ordinary tokens, even where it spells a special one."""
        return self._special_start.sub(rf"\1{_BREAK}", text)

    def unescapable_in(self, texts: list[str]) -> str | None:
        """A special token among these texts that `escaped` cannot hide, as it is looked for after normalizing."""
        encoded = self.encode(list(map(self.escaped, texts)), adds_special=False) if self._found_late else []
        return next((self._added[id].content for ids in encoded for id in ids if id in self._found_late), None)

    def special_ids(self, texts: Sequence[str]) -> set[int]:
        """Of those texts that are a special token."""
        return {id for id in map(self.id_of, texts) if id is not None and id in self._added and self._added[id].special}

    def id_of(self, token: str) -> int | None:
        id: int | None = self._own.token_to_id(token)
        return id

    def bytes_of(self, id: int) -> bytes:
        """One token's UTF-8, which may be a part of a character. Empty for an id that only pads the vocabulary."""
        token: str = self._own.id_to_token(id) or ""
        if id in self._added:
            return token.encode()
        if self._is_byte_level and _BYTES.keys() >= set(token):
            return bytes(map(_BYTES.__getitem__, token))
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()
