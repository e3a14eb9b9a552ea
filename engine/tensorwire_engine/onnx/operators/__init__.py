"""ONNX's operators, written with `programs.functions`."""

from . import (  # noqa: F401
    attention,
    control,
    elementwise,
    indexing,
    layers,
    old_opsets,
    qlinear,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    transformers,
    windows,
)
from .registry import COUNTERS, COUNTING, OPERATORS, deciding_names, deciding_places, operator_for

__all__ = ["COUNTERS", "COUNTING", "OPERATORS", "deciding_names", "deciding_places", "operator_for"]
