"""Reads sizes, durations and counts as people type them. Text that is understood only in part is refused.

Each parser serves a pydantic validator: it converts text, and leaves a number for pydantic to check.
"""

from __future__ import annotations

import re
from fractions import Fraction

from tensorwire_engine.core.errors import brief

# 1024, 1,024, 1_024, 1.5, .5 and 1e15. A comma is read only between groups of three digits, so that 1,5 is refused.
_NUMBER = r"(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+(?:_[0-9]+)*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?"
_QUANTITY = re.compile(rf"({_NUMBER})\s*([A-Za-z]*)\s*")
_LOOKS_GROUPED = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")  # 10.000 is ten thousand in much of the world

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for ending, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_SECONDS = {
    unit: Fraction(seconds)
    for units, seconds in {
        "ms millisecond milliseconds": "1/1000",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
        "w week weeks": "604800",
    }.items()
    for unit in units.split()
}


def parse_bytes(value: object) -> object:
    """`8GiB` and `8Gi` are 8 * 2**30; `8GB` and `8G` are 8 * 10**9. Case does not matter."""
    needs = "a number of bytes or a size such as 8GiB"
    if (text := _text(value, needs)) is None:
        return value
    if "%" in text:
        raise _refusal(f"{needs}, not a percentage", text)
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _BYTES:
        raise _refusal(needs, text)
    unit = _BYTES[match[2].lower()]
    return _whole(match[1], needs) if unit == 1 else int(_number(match[1]) * unit)


def parse_percentage(text: str) -> float:
    number = text.strip().removesuffix("%").strip()
    if not (re.fullmatch(_NUMBER, number) and 1 <= _number(number) <= 100):  # 0.8% is probably meant as 80%
        raise _refusal("a percentage from 1% to 100%", text)
    return float(_number(number))


def parse_count(value: object) -> object:
    needs = "a whole number such as 10000"
    if (text := _text(value, needs)) is None:
        return value
    if not re.fullmatch(_NUMBER, text):
        raise _refusal(needs, text)
    return _whole(text, needs)


def parse_seconds(value: object) -> object:
    """A bare number is seconds. Parts with units add up, as in `1h30m`."""
    needs = "a number of seconds or a duration such as 90s, 5m, 1h30m or 7d"
    if (text := _text(value, needs)) is None:
        return value
    if re.fullmatch(_NUMBER, text):
        return float(_number(text))
    parts = _QUANTITY.findall(text)
    is_understood = all(unit.lower() in _SECONDS and unit != "M" for _, unit in parts)  # M often means months
    if not parts or _QUANTITY.sub("", text) or not is_understood:
        raise _refusal(needs, text)
    return float(sum(_number(number) * _SECONDS[unit.lower()] for number, unit in parts))


def _text(value: object, needs: str) -> str | None:
    if isinstance(value, bool):  # pydantic would read TOML's `true` as 1
        raise ValueError(f"needs {needs}, got {str(value).lower()}")
    return value.strip() if isinstance(value, str) else None


def _number(text: str) -> Fraction:
    return Fraction(text.replace(",", "").replace("_", ""))


def _whole(text: str, needs: str) -> int:
    number = _number(text)
    if number.denominator != 1 or _LOOKS_GROUPED.fullmatch(text):
        raise _refusal(needs, text)
    return int(number)


def _refusal(needs: str, text: str) -> ValueError:
    hint = "; a comma may only separate thousands, and the decimal mark is a point" if "," in text else ""
    return ValueError(f"needs {needs}, got {brief(text)}{hint}")
