"""A folder's weights: one safetensors file, or shards. Tensors are read one at a time."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..core.dtypes import Array, DType
from ..core.errors import InvalidArguments, MalformedRequest, Unimplemented, brief
from ..core.layout import Dims
from ..wire import safetensors
from .files import read_object

_DTYPES = {"F32": DType.F32, "BF16": DType.BF16, "F16": DType.F16}


class Checkpoint:
    def __init__(self, folder: Path, stem: str, rename: Callable[[str], str]) -> None:
        self._places: dict[str, tuple[Path, int, safetensors.Entry]] = {}
        self._used: set[str] = set()
        self.include(folder, stem, rename)

    def include(self, folder: Path, stem: str, rename: Callable[[str], str]) -> None:
        """`stem` names the file, as in `model.safetensors`. `rename` gives each tensor the name to ask for."""
        for path in _files(folder, stem):
            start, header = _header(path)
            for entry in header.entries:
                if (name := rename(entry.name)) in self._places:
                    raise InvalidArguments(f"{path.name} has the tensor {brief(entry.name)} a second time")
                self._places[name] = path, start + entry.start, entry

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def rename(self, old: str, new: str) -> None:
        self._places[new] = self._places.pop(old)

    def stored_name(self, name: str) -> str:
        return self._entry(name).name

    def dims(self, name: str) -> Dims:
        return self._entry(name).dims

    def expect(self, name: str, dims: Dims) -> DType:
        """Notes that the model uses this tensor, checks its dims, and returns its dtype."""
        entry = self._entry(name)
        if entry.dims != dims:
            raise InvalidArguments(f"the tensor {entry.name} is {list(entry.dims)}, but the config needs {list(dims)}")
        if entry.dtype_name not in _DTYPES:
            raise Unimplemented(f"the tensor {entry.name} is {brief(entry.dtype_name)}; weights are F32, BF16 or F16")
        self._used.add(name)
        return _DTYPES[entry.dtype_name]

    def read(self, name: str) -> Array:
        path, offset, entry = self._places[name]
        raw = np.fromfile(path, np.uint8, entry.end - entry.start, offset=offset)
        if len(raw) < entry.end - entry.start:
            raise InvalidArguments(f"{path.name} was cut short while it was read")
        return raw.view(entry.dtype).reshape(entry.dims)

    def check_all_used(self, spare: str = "") -> None:
        """A tensor that is left over belongs to a layer that the model lacks, unless it matches `spare`."""
        unused = [own.name for name, (_, _, own) in self._places.items() if name not in self._used]
        if unused := [name for name in unused if not (spare and re.search(spare, name))]:
            raise Unimplemented(f"the model has no place for the tensors {brief(unused)}")

    def _entry(self, name: str) -> safetensors.Entry:
        if name not in self._places:
            raise InvalidArguments(f"the weights lack the tensor {name}")
        return self._places[name][2]


def _files(folder: Path, stem: str) -> list[Path]:
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        hint = "; weights in .bin files are pickles, which are never opened" if any(folder.glob("*.bin")) else ""
        raise InvalidArguments(f"there is no {single.name} and no {index.name}{hint}")
    shards = read_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(type(own) is str and Path(own).name == own for own in shards.values()):
        raise InvalidArguments(f"{index.name} needs a weight_map that names files of its own folder")
    return [folder / name for name in sorted(set(shards.values()))]


def _header(path: Path) -> tuple[int, safetensors.Header]:
    """Where the file's values start, and its header."""
    try:
        with path.open("rb") as file:
            length = safetensors.header_length(file.read(safetensors.LENGTH_BYTES))
            header, start = safetensors.Header.parse(file.read(length)), file.tell()
    except MalformedRequest as error:
        raise InvalidArguments(f"{path.name}: {error.detail}") from None
    if (size := path.stat().st_size) < start + header.data_bytes:
        raise InvalidArguments(f"{path.name} is cut short: it has {size:,} of {start + header.data_bytes:,} bytes")
    return start, header
