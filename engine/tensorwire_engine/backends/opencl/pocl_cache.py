"""Bounds and verifies PoCL's cache of compiled kernels.

PoCL never trims its cache, aborts the process on a damaged file, and lists no device if it cannot write there. So it
gets a folder of ours, which is tidied before the driver starts and again at exit. PoCL fails a build whose files
vanish, so only a process that has the folder to itself tidies it.
"""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path

from ...core.disk_cache import MAX_BYTES
from ...core.file_lock import try_lock

_VARIABLE = "POCL_CACHE_DIR"
_CODE = (".bc", ".so")
_TEMPORARY_SECONDS = 24 * 3600


@contextmanager
def own_pocl_cache() -> Iterator[None]:
    """Wraps the first listing of devices, when PoCL reads its variable. A folder that the user chose is left alone."""
    if _VARIABLE in os.environ:
        yield
        return
    with suppress(OSError):  # nothing is writable, which other drivers do not mind
        os.environ[_VARIABLE] = str(_folder())
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)


def tidy(folder: Path, max_bytes: int = MAX_BYTES) -> None:
    """Deletes each damaged program, and the least recently used ones above `max_bytes`."""
    for temporary in folder.glob("tempfile_*"):  # each start of PoCL leaves one behind
        with suppress(OSError):
            if time.time() - temporary.stat().st_mtime > _TEMPORARY_SECONDS:
                temporary.unlink()
    programs = []
    for program in folder.glob("??/*"):
        try:
            statuses = {path: path.stat() for path in (program, *program.rglob("*"))}
            is_intact = all(_is_unchanged(path) for path in statuses if path.suffix in _CODE)
        except FileNotFoundError:  # another process is writing it, on a file system without locks
            continue
        except OSError:
            is_intact = False
        if is_intact:
            last_use = max(status.st_mtime for status in statuses.values())
            programs.append((last_use, sum(status.st_size for status in statuses.values()), program))
        else:
            shutil.rmtree(program, ignore_errors=True)
    for _, size, program in sorted(programs, reverse=True):
        if (max_bytes := max_bytes - size) < 0:
            shutil.rmtree(program, ignore_errors=True)


@cache
def _folder() -> Path:
    folder = user_cache_path("tensorwire") / "pocl"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        lock = (folder / "lock").open("a+b")
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="tensorwire-pocl-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return folder
    _tidy_if_alone(folder, lock)
    try_lock(lock, shared=True, wait=True)
    atexit.register(lock.close)
    atexit.register(_tidy_if_alone, folder, lock)
    return folder


def _tidy_if_alone(folder: Path, lock: IO[bytes]) -> None:
    if try_lock(lock):
        tidy(folder)


def _is_unchanged(path: Path) -> bool:
    """Compares a file with the CRC-32 that is in the name of an empty file beside it, made when it was first seen."""
    contents = path.read_bytes()
    marker = path.with_name(f"{path.name}.crc32-{zlib.crc32(contents):08x}")
    if marker.exists():
        return True
    if not contents or any(path.parent.glob(f"{path.name}.crc32-*")):
        return False
    marker.touch()
    return True
