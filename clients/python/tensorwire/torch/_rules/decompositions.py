"""Decompositions that an export applies besides PyTorch's default ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

_GRID_SAMPLER = torch.ops.aten.grid_sampler_2d.default
_LINSPACE = torch.ops.aten.linspace
_BILINEAR = _ZEROS = 0

_sample_grid = get_decompositions([_GRID_SAMPLER])[_GRID_SAMPLER]
_spread_evenly = get_decompositions([_LINSPACE])[_LINSPACE.Tensor_Tensor]


def _grid_sampler(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """PyTorch's decomposition reads a NaN coordinate as outside the image, but its kernel gives NaN."""
    result = _sample_grid(x, grid, mode, padding, align_corners)
    if (mode, padding) != (_BILINEAR, _ZEROS):
        return result
    return result.where(grid.isfinite().all(-1).unsqueeze(1), torch.nan)


def _kept_whole(*_: Any, **__: Any) -> Any:
    """For an operator whose decomposition differs from its kernel. It is folded by that kernel, or else refused."""
    return NotImplemented


def _linspace(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Between tensors. As integers, the decomposition's results may be off by 1, so those are folded or refused."""
    return NotImplemented if dtype and not dtype.is_floating_point else _spread_evenly(*args, dtype=dtype, **options)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _GRID_SAMPLER: _grid_sampler,
    _LINSPACE.default: _kept_whole,
    torch.ops.aten.logspace.default: _kept_whole,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: _kept_whole,
    **{getattr(_LINSPACE, overload): _linspace for overload in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")},
}
