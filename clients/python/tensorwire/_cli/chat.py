"""`tensorwire chat`: a conversation with a served model, through the OpenAI API."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, brief

from .._transport.address import Address
from .._transport.effects import Call
from .options import Token, server_at

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def chat(
    model: Annotated[str | None, typer.Argument(help="A served model. Default: the only one that generates.")] = None,
    url: Annotated[str, typer.Option("--url", help="A running server.")] = "http://127.0.0.1:8470",
    token: Token = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.7,
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest answer. Default: the rest of the context.")
    ] = None,
) -> None:
    """Talk to a served model. Each line is a message; Ctrl-C cuts an answer short, and Ctrl-D leaves."""
    from .._transport.httpx_transport import HttpxTransport

    with server_at(url, token) as server, closing(HttpxTransport(Address(server.url, server.token))) as transport:

        def ask(method: str, path: str, fields: object = None) -> Iterator[Any]:
            """The JSON of an answer, or of each of its events."""
            body = b"" if fields is None else json.dumps(fields).encode()
            for line in transport.lines(Call(method, path, {"Content-Type": "application/json"}, body)):
                if line and line != "data: [DONE]":
                    yield _checked(line.removeprefix("data: "))

        (models,) = ask("GET", "/v1/models")
        request = {"model": model or _only(models), "temperature": temperature, "max_tokens": max_tokens}
        messages = [{"role": "system", "content": system}] if system else []
        for message in _typed():
            messages.append({"role": "user", "content": message})
            chunks = ask("POST", "/v1/chat/completions", request | {"messages": messages, "stream": True})
            messages.append({"role": "assistant", "content": _shown(chunks)})


def _checked(line: str) -> Any:
    try:
        fields = json.loads(line)
    except ValueError:
        raise TensorwireError(f"the server's answer is not JSON: {brief(line)}") from None
    if "error" in fields or "detail" in fields:  # the second comes from the chart's proxy
        raise TensorwireError(fields.get("detail") or fields["error"]["message"])
    return fields


def _only(models: Any) -> str:
    names: list[str] = [own["id"] for own in models["data"] if own.get("task") != "embeddings"]
    if len(names) != 1:
        raise InvalidArguments(f"name one of the models {', '.join(names)}" if names else "no served model generates")
    return names[0]


def _typed() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


def _shown(chunks: Iterator[Any]) -> str:
    """Prints an answer as it arrives, and returns it."""
    text = ""
    with suppress(KeyboardInterrupt):
        for chunk in chunks:
            text += (piece := chunk["choices"][0]["delta"]["content"])
            print(_CONTROL_CHARACTERS.sub("", piece), end="", flush=True)
    print()
    return text
