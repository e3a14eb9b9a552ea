"""Decompositions that an export applies besides PyTorch's default ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

_GRID_SAMPLER = torch.ops.aten.grid_sampler_2d.default
_BILINEAR = _ZEROS = 0

_sample_grid = get_decompositions([_GRID_SAMPLER])[_GRID_SAMPLER]


def _grid_sampler(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """PyTorch's decomposition reads a NaN coordinate as outside the image, but its kernel gives NaN."""
    result = _sample_grid(x, grid, mode, padding, align_corners)
    if (mode, padding) != (_BILINEAR, _ZEROS):
        return result
    return result.where(grid.isfinite().all(-1).unsqueeze(1), torch.nan)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {_GRID_SAMPLER: _grid_sampler}
