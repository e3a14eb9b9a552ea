"""ONNX's operators, written with `programs.functions`."""

from . import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    old_opsets,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    selection,
    sequences,
    shapes,
    windows,
)
from .registry import COUNTERS, COUNTING, OPERATORS, deciding_names, operator_for

__all__ = ["COUNTERS", "COUNTING", "OPERATORS", "deciding_names", "operator_for"]
