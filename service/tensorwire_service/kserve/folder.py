"""Finds the models in the `--models` folder, and notices when their files change."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tensorwire_engine.core.errors import InvalidArguments

from .triton_config import TritonConfig

_VERSION = re.compile("0|[1-9][0-9]*")  # Triton skips a folder such as 02
_DEEPEST = 4  # folders below a model's own. The bound also ends a loop of symbolic links.


class FileStamp(NamedTuple):
    """Changes when the file does. Unlike the time of modification, the inode's change time survives no `cp -p`."""

    parts: tuple[str, ...]
    """The file's path within its model's folder."""
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


class Source(NamedTuple):
    """A model's place in the folder, and the state of its files. Two are equal while nothing there has changed."""

    paths: tuple[Path, ...]
    """Its ONNX file or its folder. More than one is a clash of names."""
    stamps: frozenset[FileStamp]

    def of_version(self, version: str) -> Source:
        """Without the files of the model's other versions."""
        kept = (stamp for stamp in self.stamps if stamp.parts[0] == version or not _VERSION.fullmatch(stamp.parts[0]))
        return self._replace(stamps=frozenset(kept))


def scan(folder: Path) -> dict[str, Source]:
    """Each model's source, by its name. Blocks."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "lost+found")
    files = [path for path in entries if not os.path.isdir(path)]
    sources: dict[str, Source] = {}
    for path in entries:
        if os.path.isdir(path):
            name, stamps = path.name, stamps_of(path)
            if _is_for_transformers(stamps):
                continue
        elif path.suffix.lower() == ".onnx":  # its settings and external weights have its name, with another ending
            name = path.stem
            own = (file for file in files if file.stem in (name, path.name))
            stamps = frozenset(stamp for file in own for stamp in _stamps(file, (file.name,)))
        else:
            continue
        sources[name] = Source((*sources[name].paths, path) if name in sources else (path,), stamps)
    return sources


def stamps_of(folder: Path) -> frozenset[FileStamp]:
    return frozenset(_stamps(folder, ()) if os.path.isdir(folder) else ())


def model_files(path: Path, triton: TritonConfig) -> dict[str, Path]:
    """The ONNX file of each version to serve. A model without version folders is version 1."""
    if not path.is_dir():
        return {"1": path}
    name = triton.model_filename
    folders = {int(own.name): own for own in path.iterdir() if _VERSION.fullmatch(own.name) and own.is_dir()}
    if not folders:
        homes = (home for home in (path, path / "onnx") if triton.steps or (home / name).exists())
        if not (home := next(homes, None)):
            raise InvalidArguments(f"{path} has no {name}, no onnx/{name}, and no version folder such as 1 (not 01)")
        folders = {1: home}
    files = {}
    for version in triton.versions(folders):
        file = folders.get(version, path / str(version)) / name
        files[str(version)] = file / "model.onnx" if file.is_dir() else file  # a folder also holds external weights
    return files


def _stamps(path: Path, parts: tuple[str, ...]) -> Iterator[FileStamp]:
    with suppress(OSError):  # the file has just gone, or cannot be read, which loading will report
        if not path.is_dir():
            status = path.stat()
            yield FileStamp(parts, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        elif len(parts) <= _DEEPEST:
            for child in path.iterdir():
                if not child.name.startswith("."):
                    yield from _stamps(child, (*parts, child.name))


def _is_for_transformers(stamps: frozenset[FileStamp]) -> bool:
    """Whether this is a Hugging Face folder without an ONNX export."""
    names = {stamp.parts[-1].lower() for stamp in stamps}
    is_configured = not names.isdisjoint(("config.json", "adapter_config.json"))
    return is_configured and not any(name.endswith((".onnx", ".pbtxt")) for name in names)
