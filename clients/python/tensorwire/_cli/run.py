"""`tensorwire run`: runs one primitive or ONNX model on files."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from tensorwire_engine.core.errors import InvalidArguments, brief, invalid
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.primitives.contract.operation import Operation, resolve
from tensorwire_engine.programs.kinds import parse_descriptor
from tensorwire_engine.wire.json_values import unique_keys

from .._core.primitive import Outputs
from .._core.tensor import Tensor
from .._session.connect import connect
from .._session.session import Session
from .files import NPY, ArrayFile, check_destination, write_files
from .inputs import Inputs, as_path, split_argument
from .options import Engine, Token, Url

Start = Callable[[Session], tuple[Inputs, Outputs | dict[str, Tensor]]]
"""A function that queues the work in a session. It is made before connecting, so a bad file starts no server."""

DescriptorFile = Annotated[
    Path,
    typer.Argument(metavar="DESCRIPTOR", help="A primitive descriptor, as a JSON file, or a model ending in .onnx."),
]
InputWords = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT...",
        help="ARG=FILE, ARG=FILE:ENTRY, ARG=NUMBER, or a .npz or safetensors file with entries named by argument.",
    ),
]
OutputWords = Annotated[
    list[str] | None,
    typer.Option(
        "--output",
        "-o",
        metavar="[ARG=]FILE",
        help="Where to write an output; without ARG, all of them. Repeat it for more. Default: print them.",
    ),
]


def run(
    descriptor: DescriptorFile,
    inputs: InputWords = None,
    output: OutputWords = None,
    url: Url = None,
    token: Token = None,
    engine: Engine = "auto",
) -> None:
    """Run one primitive, or an ONNX model, on .npy, .npz or safetensors files."""
    start = (_model if descriptor.suffix.lower() == ".onnx" else _primitive)(descriptor, inputs or ())
    with connect(url, token=token, engine=engine) as session:
        given, out = start(session)
        destinations = _destinations(output or (), list(out), given)
        wanted = [name for name in out if not destinations or any(name in names for names in destinations.values())]
        arrays = dict(zip(wanted, session.fetch(*(out[name] for name in wanted)), strict=True))

    write_files({path: {name: arrays[name] for name in names} for path, names in destinations.items()})
    for name, array in arrays.items():
        heading = f"{name}: {list(array.shape)} {out[name].desc.dtype}"
        paths = ", ".join(str(path) for path, names in destinations.items() if name in names)
        typer.echo(f"{heading} -> {paths}" if paths else f"{heading}\n{np.array2string(array, floatmode='unique')}")


def _primitive(path: Path, words: Sequence[str]) -> Start:
    asked, given = _read_descriptor(path), Inputs(words)
    operation = resolve(asked, given)
    arguments = _arguments(operation, given)
    return lambda session: (given, session.primitive(operation.descriptor)(**arguments))


def _model(path: Path, words: Sequence[str]) -> Start:
    def start(session: Session) -> tuple[Inputs, dict[str, Tensor]]:
        model = session.load_onnx(path)
        given = Inputs(words, list(model.inputs))
        return given, model({name: given.value(name) for name in given if name in model.inputs or name in given.named})

    return start


def _read_descriptor(path: Path) -> Descriptor:
    try:
        fields = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise InvalidArguments(f"{path}: the descriptor is not JSON: {error}") from None
    return parse_descriptor(fields)


def _arguments(operation: Operation, given: Inputs) -> dict[str, object]:
    outputs = {name for name, (_, role) in operation.arguments.items() if role == "output"}
    for name in outputs & given.named.keys():
        raise invalid(name, f"is an output; write it with -o {name}=FILE")
    # A backward prop, such as gather's, may need only the dims of `src`. Such an input is not passed to the op.
    described = {name for name, field in operation.descriptor if isinstance(field, MemoryDesc)}
    passed = (given.named.keys() - described) | (operation.arguments.keys() - outputs)
    return {name: given.value(name) for name in given if name in passed}


def _destinations(words: Sequence[str], outputs: list[str], given: Inputs) -> dict[Path, list[str]]:
    """The outputs that each file is to hold."""
    files: dict[Path, list[str]] = {}
    spellings: dict[Path, Path] = {}
    shared = {file.path.resolve() for file in given.files}
    for word in words:
        argument, text = split_argument(word, outputs)
        check_destination(path := as_path(text))
        path = spellings.setdefault(path.resolve(), path)
        if argument is not None:
            if argument not in outputs:
                raise invalid(argument, f"there is no such output; there are {', '.join(outputs)}")
            shared.add(path.resolve())
        files[path] = list(dict.fromkeys([*files.get(path, ()), *([argument] if argument else outputs)]))

    for path, names in files.items():
        if path.suffix.lower() == NPY:
            if len(names) > 1:
                raise InvalidArguments(
                    f"{path} can hold only one of {', '.join(names)}: name it, as in -o {names[0]}={path}"
                )
        elif path.resolve() in shared and path.exists() and (others := set(ArrayFile(path).names) - set(names)):
            raise InvalidArguments(f"{path} also holds {brief(sorted(others))}, which would be lost; write a new file")
    return files
