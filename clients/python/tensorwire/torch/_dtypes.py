"""Converts between PyTorch's dtypes and tensorwire's."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from tensorwire_engine.core.dtypes import Array, DType, nearest_dtype
from tensorwire_engine.core.errors import Unimplemented

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.numpy.name) for dtype in DType}


@cache
def stored_as(dtype: torch.dtype) -> DType:
    """16-bit and unsigned 32-bit integers are stored in a wider dtype, and uint64 as s64."""
    if dtype.is_complex:
        raise Unimplemented(f"with {dtype}: there are no complex numbers")
    return DType.F64 if dtype is torch.float64 else nearest_dtype(np.dtype(str(dtype).removeprefix("torch.")))


def to_torch(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """PyTorch does not know NumPy's bf16 and f8, so their bits pass as integers."""
    if array.dtype.isbuiltin == 1:
        tensor = torch.from_numpy(array)
    else:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        tensor = bits.view(TORCH_DTYPES[DType(array.dtype)])  # type: ignore[arg-type]
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
