"""The fields of a kind that takes any number of tensors alike."""

from __future__ import annotations

from collections.abc import Collection

from ...core.dtypes import DType
from ...core.errors import invalid
from ...core.memory import MemoryDesc
from .descriptor import Descriptor
from .fields import Memory
from .signature import Signature

SOURCES = ("src", *(f"src_{index}" for index in range(1, 64)))


class ManySources(Descriptor):
    # Written out, because type checkers and editors see no field that a loop adds.
    src: Memory = None
    """The first source. The others are `src_1` to `src_63`, with no gap."""
    src_1: Memory = None
    src_2: Memory = None
    src_3: Memory = None
    src_4: Memory = None
    src_5: Memory = None
    src_6: Memory = None
    src_7: Memory = None
    src_8: Memory = None
    src_9: Memory = None
    src_10: Memory = None
    src_11: Memory = None
    src_12: Memory = None
    src_13: Memory = None
    src_14: Memory = None
    src_15: Memory = None
    src_16: Memory = None
    src_17: Memory = None
    src_18: Memory = None
    src_19: Memory = None
    src_20: Memory = None
    src_21: Memory = None
    src_22: Memory = None
    src_23: Memory = None
    src_24: Memory = None
    src_25: Memory = None
    src_26: Memory = None
    src_27: Memory = None
    src_28: Memory = None
    src_29: Memory = None
    src_30: Memory = None
    src_31: Memory = None
    src_32: Memory = None
    src_33: Memory = None
    src_34: Memory = None
    src_35: Memory = None
    src_36: Memory = None
    src_37: Memory = None
    src_38: Memory = None
    src_39: Memory = None
    src_40: Memory = None
    src_41: Memory = None
    src_42: Memory = None
    src_43: Memory = None
    src_44: Memory = None
    src_45: Memory = None
    src_46: Memory = None
    src_47: Memory = None
    src_48: Memory = None
    src_49: Memory = None
    src_50: Memory = None
    src_51: Memory = None
    src_52: Memory = None
    src_53: Memory = None
    src_54: Memory = None
    src_55: Memory = None
    src_56: Memory = None
    src_57: Memory = None
    src_58: Memory = None
    src_59: Memory = None
    src_60: Memory = None
    src_61: Memory = None
    src_62: Memory = None
    src_63: Memory = None

    def _declare_sources(self, signature: Signature, dtypes: Collection[DType]) -> dict[str, MemoryDesc]:
        names = ["src", *filter(signature.has, SOURCES[1:])]
        for name, expected in zip(names, SOURCES, strict=False):
            if name != expected:
                raise invalid(name, f"{self.kind} needs sources with no gap, but there is no {expected}")
        sources = {name: signature.source(name, dtypes) for name in names}
        signature.reads(*sources)
        return sources
