"""Every kind that a client may ask for: the primitives, and `program`."""

from __future__ import annotations

from .. import primitives
from ..primitives import Descriptor

KINDS: dict[str, type[Descriptor]] = dict(primitives.KINDS)
"""In alphabetical order. A program parses its ops by this table, so `__init__.py` adds `program` afterwards."""


def register(contract: type[Descriptor]) -> None:
    entries = sorted({**KINDS, contract.model_fields["kind"].default: contract}.items())
    KINDS.clear()
    KINDS.update(entries)


def parse_descriptor(fields: object) -> Descriptor:
    return primitives.parse_descriptor(fields, KINDS)
