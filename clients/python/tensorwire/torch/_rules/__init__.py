"""Rules that write ATen's operators as ops. PyTorch decomposes the operators that have no rule here."""

from . import elementwise, layers, losses, random, reductions, shapes, spatial  # noqa: F401 (they fill the table)
from .assertions import ON_NUMBERS, is_assertion
from .decompositions import DECOMPOSITIONS
from .optimizers import ELEMENT_RULES
from .table import DEVICE_RULES, LAYER_RULES, RULES, overload_of

__all__ = [
    "DECOMPOSITIONS", "DEVICE_RULES", "ELEMENT_RULES", "LAYER_RULES", "ON_NUMBERS", "RULES", "is_assertion",
    "overload_of",
]  # fmt: skip
