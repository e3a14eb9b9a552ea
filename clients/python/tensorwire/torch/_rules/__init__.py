"""Rules that write ATen's operators as ops. PyTorch decomposes the operators that have no rule here."""

from . import elementwise, layers, losses, random, reductions, shapes, spatial  # noqa: F401 (they fill the table)
from .assertions import ON_NUMBERS, is_assertion
from .decompositions import DECOMPOSITIONS
from .table import RULES

__all__ = ["DECOMPOSITIONS", "ON_NUMBERS", "RULES", "is_assertion"]
