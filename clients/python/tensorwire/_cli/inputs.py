"""Parses the inputs of `tensorwire run`: `ARG=FILE`, `ARG=FILE:ENTRY`, `ARG=NUMBER`, or an archive of arguments."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tensorwire_engine.core.dtypes import Array, nearest_dtype
from tensorwire_engine.core.errors import InvalidArguments, brief, invalid
from tensorwire_engine.core.memory import MemoryDesc

from .files import ArrayFile


class Inputs(Mapping[str, MemoryDesc | None]):
    """Maps each input to its memory descriptor, or to None for a number. Archive entries are read only on demand."""

    def __init__(self, words: Sequence[str], known: Sequence[str] = ()) -> None:
        """`known` lists a model's input names, which may hold any character. A single input need not be named."""
        self.named: dict[str, Array | float] = {}
        self.files: list[ArrayFile] = []
        self._archives: list[ArrayFile] = []
        self._read: dict[str, Array] = {}
        for word in words:
            argument, source = split_argument(word, known)
            if argument is None:
                if (file := self._open(source)).names != [""]:
                    self._archives.append(file)
                    continue
                argument = known[0] if known else "src"
                if len(known) != 1:
                    raise InvalidArguments(f"{source}: say which argument this is, as in {argument}={source}")
            if argument in self.named:
                raise invalid(argument, "is given twice")
            self.named[argument] = self._named_value(argument, source)

    def value(self, argument: str) -> Array | float:
        if argument in self.named:
            return self.named[argument]
        if argument not in self._read:
            holders = [archive for archive in self._archives if argument in archive.names]
            if not holders:
                raise KeyError(argument)
            if len(holders) > 1:
                paths = " and ".join(str(holder.path) for holder in holders)
                raise invalid(argument, f"is in {paths}; choose one with {argument}=FILE")
            self._read[argument] = holders[0].read(argument)
        return self._read[argument]

    def __getitem__(self, argument: str) -> MemoryDesc | None:
        value = self.value(argument)
        return None if isinstance(value, int | float) else MemoryDesc(value.shape, nearest_dtype(value.dtype))

    def __iter__(self) -> Iterator[str]:
        return iter({*self.named, *(name for archive in self._archives for name in archive.names)})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _named_value(self, argument: str, source: str) -> Array | float:
        if (number := _parse_number(source)) is not None:
            if number in (math.inf, -math.inf) and "inf" not in source.lower():
                raise invalid(argument, f"{source} is too large for any dtype; infinity is written inf")
            return number
        if not source:
            raise invalid(argument, "needs a file or a number after the =")
        path, _, entry = source.rpartition(":")
        if not os.path.isfile(os.path.expanduser(path)):
            path, entry = source, ""
        file = self._open(path)
        if not entry:
            entry = file.names[0] if len(file.names) == 1 else argument
        if entry not in file.names:
            remedy = f"choose among {brief(file.names)} with {argument}={path}:ENTRY"
            raise invalid(argument, f"{path} has no entry {brief(entry)}; {remedy}")
        return file.read(entry)

    def _open(self, path: str) -> ArrayFile:
        self.files.append(ArrayFile(as_path(path)))
        return self.files[-1]


def _parse_number(text: str) -> float | None:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return None


def split_argument(word: str, known: Sequence[str] = ()) -> tuple[str | None, str]:
    argument, equals, rest = word.partition("=")
    is_a_name = argument.isidentifier() or argument in known
    return (argument, rest) if equals and is_a_name and not os.path.exists(word) else (None, word)


def as_path(text: str) -> Path:
    """Expands `~`, which some shells leave alone in `src=~/x.npy`."""
    return Path(os.path.expanduser(text))
