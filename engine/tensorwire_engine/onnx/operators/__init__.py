"""ONNX's operators, written with `programs.functions`."""

from . import elementwise, indexing, layers, old_opsets, quantization, recurrent, reductions, resize, shapes, windows  # noqa: F401
from .registry import OPERATORS, operator_for

__all__ = ["OPERATORS", "operator_for"]
