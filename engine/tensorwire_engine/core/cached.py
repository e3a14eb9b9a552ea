"""`cached_property`, without the lock that Python 3.11 gives it.

That lock is shared by all instances. Two threads deadlock if their properties read each other's in opposite orders, as
the keys of nested programs do. As in later Pythons, two threads may both compute a value.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
