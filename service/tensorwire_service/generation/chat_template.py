"""Renders a conversation by the folder's chat template, in Jinja's sandbox and with the names that Transformers has."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented

from .tokenizer import Tokenizer

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, base: ChatTemplate | None = None) -> None:
        try:
            from jinja2 import TemplateSyntaxError, sandbox
        except ImportError:
            remedy = 'run pip install ".[generation]" in your clone of tensorwire'
            raise Unimplemented(f"a chat template needs the extra `generation`: {remedy}") from None
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            # These tags only mark the assistant's turns for training, so a plain block takes their place.
            self._template = environment.from_string(_GENERATION_TAG.sub(r"\1\2with\3", source))
        except TemplateSyntaxError as error:
            raise InvalidArguments(f"the chat template, line {error.lineno}: {error.message}") from None
        self._source, self._tokenizer = source, tokenizer
        self._tokens: dict[str, str] = (base._tokens if base else {}) | tokenizer.special_tokens

    @classmethod
    def read(cls, folder: Path, tokenizer: Tokenizer, base: ChatTemplate | None) -> ChatTemplate | None:
        """An adapter without a template takes that of its base, and the named tokens that it lacks."""
        path, source = folder / "chat_template.jinja", tokenizer.config.get("chat_template")
        if path.exists():
            source = path.read_text("utf-8-sig")
        elif isinstance(source, list):
            source = next((own.get("template") for own in source if own.get("name") == "default"), None)
        return cls(source, tokenizer) if isinstance(source, str) else base and cls(base._source, tokenizer, base)

    def render(self, messages: list[dict[str, str]], variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next turn. Only the template itself can put special tokens into it."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        names = defaults | self._escaped(variables) | self._tokens
        try:
            return self._template.render(names, messages=list(map(self._escaped, messages)))
        except Exception as error:
            raise InvalidArguments(f"the chat template refuses these messages: {error}", argument="messages") from None

    def _escaped(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._tokenizer.escaped(own) if isinstance(own, str) else own for key, own in fields.items()}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
