"""The `tensorwire` command."""

from __future__ import annotations

import sys
from typing import Annotated

import typer
from pydantic import ValidationError

from tensorwire_engine import __version__
from tensorwire_engine.core.errors import TensorwireError, from_validation

from .bench import bench
from .chat import chat
from .demo import demo
from .doctor import doctor
from .engines import engines
from .run import run
from .serve import serve
from .status import status
from .tune import tune

app = typer.Typer(
    help="Deep-learning primitives as a network service, on the CPU and on any OpenCL GPU.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # usage errors echo what the user typed
    pretty_exceptions_enable=False,
)
for command in (serve, engines, doctor, status, run, chat, demo, bench, tune):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"tensorwire {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="tensorwire")
    except TensorwireError as error:
        _fail(error.detail)
    except ValidationError as error:  # a server setting is invalid
        _fail(from_validation(error).detail)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _fail("this machine ran out of memory")


def _fail(message: str) -> None:
    line = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in message)
    sys.exit(f"error: {line}")
