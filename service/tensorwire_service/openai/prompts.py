"""Turns a request's texts into tokens, and checks them against the model. These functions block."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tensorwire_engine.core.errors import InvalidArguments, brief

from ..generation.models import Generator, Served
from .requests import ChatRequest

_TOKENS_AT_A_CUT = 256


class ContextLengthExceeded(InvalidArguments):
    """Clients look for this code, and then shorten the conversation."""

    code = "context_length_exceeded"


def tokens_of(
    model: Served, prompts: Sequence[str | list[int]], argument: str, *, adds_special: bool = True
) -> list[list[int]]:
    texts, context = [own for own in prompts if isinstance(own, str)], model.context_length
    for text in texts:
        if _is_far_too_long(model, text):
            detail = f"{argument} has {len(text):,} characters, far beyond the model's context of {context:,} tokens"
            raise ContextLengthExceeded(detail, argument=argument)
    encoded = iter(model.tokenizer.encode(texts, adds_special=adds_special))
    results = [next(encoded) if isinstance(own, str) else own for own in prompts]
    for index, tokens in enumerate(results):
        place = f"{argument}[{index}]" if len(results) > 1 else argument
        if not tokens:
            raise InvalidArguments(f"{place} is empty", argument=argument)
        if len(tokens) > context:
            detail = f"{place} has {len(tokens):,} tokens, beyond the model's context of {context:,}"
            raise ContextLengthExceeded(detail, argument=argument)
        check_tokens(model, tokens, argument)
    return results


def tokens_of_chat(model: Generator, request: ChatRequest) -> list[list[int]]:
    if not model.template:
        raise InvalidArguments("this model has no chat template: use /v1/completions", argument="model")
    messages, variables = [own.for_template() for own in request.messages], request.chat_template_kwargs
    tokens = tokens_of(model, [model.template.render(messages, variables)], "messages", adds_special=False)
    texts = [text for own in messages for text in own.values()] + [
        own for own in variables.values() if type(own) is str
    ]
    if token := model.tokenizer.unescapable_in(texts):
        fact = f"a message spells the special token {brief(token)}, which this tokenizer cannot encode as ordinary text"
        raise InvalidArguments(fact, argument="messages")
    return tokens


def check_tokens(model: Served, tokens: Collection[int], argument: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < model.vocabulary:
            detail = f"{argument} has the token {token}, but the model's are 0 to {model.vocabulary - 1}"
            raise InvalidArguments(detail, argument=argument)


def room_after(model: Served, prompt: list[int], wanted: int | None, argument: str) -> int:
    """How many tokens may follow the prompt. Refuses a request for more."""
    room = model.context_length - len(prompt)
    if (needed := 1 if wanted is None else wanted) > room:
        rule = f"{len(prompt):,} tokens of {argument} and {needed:,} to generate"
        raise ContextLengthExceeded(f"{rule} exceed the model's context of {model.context_length:,}", argument=argument)
    return room


def _is_far_too_long(model: Served, text: str) -> bool:
    """Encodes ever longer starts of the text, since a huge one would take seconds. A cut changes only a few tokens."""
    most = model.context_length + _TOKENS_AT_A_CUT
    length = 6 * most
    while length < len(text):
        if len(model.tokenizer.encode([text[:length]])[0]) > most:
            return True
        length *= 2
    return False
