"""`tensorwire serve`, whose options are the service's settings."""

from __future__ import annotations

import inspect
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from tensorwire_service.settings import Settings


def serve(**options: Any) -> None:
    """Run a server. Each option is also a variable, such as TENSORWIRE_MAX_OPS for --max-ops."""
    from tensorwire_service import server

    # Settings parses the text, so an option and its variable take the same spellings.
    given: dict[str, Any] = {name: ",".join(own) if isinstance(own, list) else own for name, own in options.items()}
    server.serve(Settings(**{name: value for name, value in given.items() if value is not None}))


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    is_flag = field.annotation is bool
    default = "" if is_flag or field.default in (None, ()) else f" Default: {field.default}."
    option = typer.Option(f"--{name.replace('_', '-')}", help=f"{field.description}{default}", metavar="VALUE")
    annotation = Annotated[bool | None, option] if is_flag else Annotated[str | None, option]
    if field.default == ():  # a list, whose option may be repeated
        annotation = Annotated[list[str] | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_OPTIONS = [_option(name, field) for name, field in Settings.model_fields.items()]
serve.__signature__ = inspect.Signature(_OPTIONS)  # type: ignore[attr-defined]
serve.__annotations__ = {option.name: option.annotation for option in _OPTIONS}
