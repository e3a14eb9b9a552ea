"""Arrays in files: .npy, .npz and safetensors. Nothing is ever unpickled."""

from __future__ import annotations

import errno
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np

from tensorwire_engine.core.dtypes import FLOAT8S, Array, DType
from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.wire.checksums import checksum_mismatch, crc32
from tensorwire_engine.wire.safetensors import Header, is_safetensors

from .._io.arrays import as_array
from .._io.files import AtomicFile, read_header

NPY, NPZ, SAFETENSORS = ".npy", ".npz", ".safetensors"

_UNKNOWN_TO_NUMPY = {dtype.numpy for dtype in (DType.BF16, *FLOAT8S)}


class ArrayFile:
    """A file of arrays, whose format is detected from its content. A .npy file has one entry, with the empty name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            start = file.read(16)
        self._entries: Mapping[str, Any]
        with self._blaming_the_file():
            if start.startswith(np.lib.format.MAGIC_PREFIX):
                self._entries = {"": np.load(path, mmap_mode="r", allow_pickle=False)}
            elif is_safetensors(start):
                self._entries = _Safetensors(path)
            elif start.startswith(b"PK"):
                self._entries = np.load(path, allow_pickle=False)
            else:
                raise ValueError("this is no .npy, .npz or safetensors file")
            self.names = list(self._entries)
            if any(name.endswith("/data.pkl") for name in self.names):
                raise ValueError("torch.save writes pickles, which can run code; save it as safetensors")

    def read(self, name: str) -> Array:
        with self._blaming_the_file():
            return as_array(self._entries[name])

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, EOFError, RecursionError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            reason = "the file is cut short" if "greater than file size" in str(error) else error
            if "object" in str(error).lower():
                reason = "it holds Python objects, which are pickles and can run code; save plain arrays"
            raise InvalidArguments(f"{self.path}: {reason}") from None


class _Safetensors(Mapping[str, Array]):
    """Maps the file into memory, so that one tensor of a large model costs no more than its size."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header = read_header(file)
            self._data = np.memmap(path, np.uint8, mode="r")[file.tell() :]
        self._entries = {entry.name: entry for entry in header.entries}
        self._checksums = header.checksums

    def __getitem__(self, name: str) -> Array:
        entry = self._entries[name]
        raw = self._data[entry.start : entry.end]
        if self._checksums is not None and crc32([raw.data]) != self._checksums[name]:
            raise checksum_mismatch(f"tensor {brief(name)}")
        return raw.view(entry.dtype).reshape(entry.dims)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (NPY, NPZ, SAFETENSORS):
        raise InvalidArguments(f"{path}: an output file ends in {NPY}, {NPZ} or {SAFETENSORS}")
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not path.parent.is_dir():
        raise InvalidArguments(f"{path}: there is no folder {path.parent}")


def write_files(files: Mapping[Path, Mapping[str, Array]]) -> None:
    """Writes every file under a temporary name first, so that a failure replaces none of them."""
    with ExitStack() as cleanup:
        outputs = []
        for path, arrays in files.items():
            try:
                output = cleanup.enter_context(AtomicFile(path))
                _write(output.file, path.suffix.lower(), arrays)
                output.sync()
            except OSError as error:
                raise InvalidArguments(f"{path}: {error.strerror or error}") from None
            outputs.append(output)
        for output in outputs:
            output.commit()


def _write(file: BinaryIO, suffix: str, arrays: Mapping[str, Array]) -> None:
    if suffix == SAFETENSORS:
        header = Header.of(arrays)
        file.write(header.encode())
        return file.writelines(arrays[entry.name].reshape(-1).view(np.uint8).data for entry in header.entries)
    widened: dict[str, Any] = {
        name: array.astype(np.float32) if array.dtype in _UNKNOWN_TO_NUMPY else array for name, array in arrays.items()
    }
    if suffix == NPZ:
        with zipfile.ZipFile(file, "w") as archive:  # np.savez takes the names `file` and `allow_pickle` for options
            for name, array in widened.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
        return None
    (array,) = widened.values()
    return np.save(file, array)
