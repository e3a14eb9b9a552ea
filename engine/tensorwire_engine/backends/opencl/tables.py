"""Keeps the tiles' timings that were measured on a device, in a file named after it."""

from __future__ import annotations

import logging
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import BaseModel, Field, ValidationError

from ...core.errors import from_validation
from .tiles import Table, Timing

_log = logging.getLogger("tensorwire")

_Nanoseconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Stored(BaseModel):
    version: Literal[1]
    timings: dict[str, dict[str, tuple[_Nanoseconds, _Nanoseconds, _Nanoseconds, _Nanoseconds]]]
    """By inner loop, and then by the name of the tile."""


def table_of(device_name: str, default: Table) -> Table:
    """An inner loop that was measured uses only the tiles that were: times from two devices do not compare."""
    path = _path(device_name)
    try:
        stored = _Stored.model_validate_json(path.read_text("utf-8-sig")).timings
    except FileNotFoundError:
        return default
    except (OSError, ValueError) as error:
        cause = from_validation(error).detail if isinstance(error, ValidationError) else error
        _log.warning("%s is not used (%s); `tensorwire tune` writes it anew", path, cause)
        return default
    return {
        loop: {tile: Timing(*timing) for tile in tiles if (timing := stored.get(loop, {}).get(tile.name))} or tiles
        for loop, tiles in default.items()
    }


def store(device_name: str, table: Table) -> Path:
    timings = {loop: {tile.name: timing for tile, timing in tiles.items()} for loop, tiles in table.items()}
    path = _path(device_name)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    temporary.write_text(_Stored.model_validate({"version": 1, "timings": timings}).model_dump_json(), "utf-8")
    return temporary.replace(path)


def _path(device_name: str) -> Path:
    words = re.findall("[a-z0-9]+", device_name.lower())
    return platformdirs.user_cache_path("tensorwire") / "tiles" / f"{'-'.join(words) or 'unnamed'}.json"
