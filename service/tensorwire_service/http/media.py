"""Media types, and content negotiation by `Content-Type` and `Accept`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from tensorwire_engine.core.errors import UnsupportedMediaType, brief
from tensorwire_engine.wire import framing

JSON = "application/json"
PROBLEM = "application/problem+json"
BINARY = framing.MEDIA_TYPE
NPY = "application/x-npy"
RAW = "application/octet-stream"

# What curl and browsers send when their user has named no type.
_UNSTATED = ("", "application/x-www-form-urlencoded", "text/plain")


def sent(headers: Mapping[str, str], *taken: str) -> str | None:
    """The body's media type, which must be one of `taken`. None if the client states none."""
    stated = headers.get("content-type", "").partition(";")[0].strip().lower()
    if stated in _UNSTATED:
        return None
    if stated not in taken:
        raise UnsupportedMediaType(f"Content-Type: this route takes {', '.join(taken)}; got {brief(stated)}")
    return stated


def accepted(headers: Mapping[str, str], *offered: str) -> str:
    """The offered media type that `Accept` ranks highest. A tie goes to the first."""
    return _best(headers.get("accept") or "*/*", offered)


@lru_cache(64)
def _best(accept: str, offered: tuple[str, ...]) -> str:
    qualities = dict(map(_quality, accept.lower().split(",")))

    def rank(type: str) -> tuple[float, bool]:
        return qualities.get(type, qualities.get("application/*", qualities.get("*/*", 0))), type in qualities

    best = max(offered, key=rank)
    if not rank(best)[0] > 0:
        raise UnsupportedMediaType(f"Accept: this route answers {', '.join(offered)}; got {brief(accept)}")
    return best


def _quality(entry: str) -> tuple[str, float]:
    type, *parameters = (part.strip() for part in entry.split(";"))
    try:
        return type, next((float(parameter[2:]) for parameter in parameters if parameter.startswith("q=")), 1)
    except ValueError:
        return type, 0
