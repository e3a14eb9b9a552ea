"""One value of a tensor."""

from __future__ import annotations

import itertools
import threading

from ..core.dtypes import Array
from ..core.errors import TensorwireError
from ..core.lru import LRU
from ..core.memory import MemoryDesc
from .pool import Block

_serials = itertools.count()


class Tensor:
    """Written once and never changed. Writing to a name again binds the name to a new `Tensor`.

    So nothing can race with a reader. A slow download, another stream and an op "in place" all keep the value that
    they were given. `state.py` reuses the memory of values that nobody holds.
    """

    __slots__ = (
        "__weakref__",
        "block",
        "cause",
        "desc",
        "made_from",
        "prepared",
        "serial",
        "unsent",
        "workspace_key",
        "written",
    )

    block: Block

    def __init__(self, desc: MemoryDesc, workspace_key: str | None = None) -> None:
        self.desc = desc
        self.workspace_key = workspace_key
        self.serial = next(_serials)
        self.made_from: dict[str, int] | None = None
        """On a program's workspace or prepared constant: the serial of each input that it was computed from."""
        self.prepared: LRU[str, Tensor] | None = None
        """The prepared constants that programs have computed from it."""
        self.written: threading.Event | None = None
        """Set once the request that makes this value has ended."""
        self.cause: TensorwireError | None = None
        """Why that request failed, if it did."""
        self.unsent: Array | None = None
        """The bytes of a small upload, which go to the device with their request."""
