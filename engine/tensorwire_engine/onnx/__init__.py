"""Imports ONNX models as programs. Only `reading` and `expansion` need the `onnx` package, and only `load` them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ..core.errors import Unimplemented
from .decoding import Padded
from .model import Model, blaming
from .stages import ComputeDType, Lowered, Stage
from .structure import Port
from .values import desc_of

__all__ = ["ComputeDType", "Lowered", "Model", "Padded", "Port", "Stage", "blaming", "desc_of", "load"]


def load(path: str | os.PathLike[str], outputs: Sequence[str] | None = None) -> Model:
    """Reads the part of the model that these `outputs` need, or refuses it and lists everything unsupported."""
    if not find_spec("onnx"):
        raise Unimplemented('ONNX models need the extra `onnx`: run pip install ".[onnx]" in your clone of tensorwire')
    from .reading import read

    return read(Path(path), outputs)
