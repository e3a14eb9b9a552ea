"""Every kind that a client may ask for: the primitives, and the program that is made of them."""

from __future__ import annotations

from .. import primitives
from ..primitives import Descriptor
from .model import Program

KINDS: dict[str, type[Descriptor]] = dict(sorted((primitives.KINDS | {"program": Program}).items()))


def parse_descriptor(fields: object) -> Descriptor:
    return primitives.parse_descriptor(fields, KINDS)
