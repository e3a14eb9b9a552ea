"""Decompositions that an export applies besides PyTorch's default ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions

_GRID_SAMPLER = torch.ops.aten.grid_sampler_2d.default
_LINSPACE = torch.ops.aten.linspace
_BILINEAR, _BICUBIC = 0, 2
_ZEROS, _BORDER = 0, 1

_sample_grid = get_decompositions([_GRID_SAMPLER])[_GRID_SAMPLER]
_spread_evenly = get_decompositions([_LINSPACE])[_LINSPACE.Tensor_Tensor]


def _grid_sampler(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """PyTorch's decomposition reads a NaN coordinate as outside the image. Its kernel gives NaN, or the first pixel.

    It also reads what lies outside as 0 times the first pixel. So if that is not finite, it is added separately.
    """
    if padding != _ZEROS and mode != _BICUBIC:
        grid = grid.where(~grid.isnan() if padding == _BORDER else grid.isfinite(), -1)
    samples, _, height, width = x.shape
    is_first = torch.arange(height, device=x.device)[:, None] + torch.arange(width, device=x.device) == 0
    first = x[..., :1, :1].detach()
    parts = x.where(~is_first | first.isfinite(), 0), is_first.to(x.dtype).expand(samples, 1, height, width)
    result, share = (_sample_grid(own, grid, mode, padding, align_corners) for own in parts)
    result = result + (share.detach() * first).where((share != 0) & ~first.isfinite(), 0)
    if (mode, padding) != (_BILINEAR, _ZEROS):
        return result
    return result.where(grid.isfinite().all(-1).unsqueeze(1), torch.nan)


def _kept_whole(*_: Any, **__: Any) -> Any:
    """For an operator whose decomposition differs from its kernel. It is folded by that kernel, or else refused."""
    return NotImplemented


def _linspace(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Between tensors. As integers, the decomposition's results may be off by 1, so those are folded or refused."""
    return NotImplemented if dtype and not dtype.is_floating_point else _spread_evenly(*args, dtype=dtype, **options)


def _grouped_mm(
    rows: torch.Tensor, weights: torch.Tensor, ends: Any = None, bias: Any = None, dtype: Any = None
) -> Any:
    """Multiplies each group of rows by its own matrix, as a mixture of experts does.

    Each group is padded to whole blocks of rows. There are at most twice as many blocks as groups, so the shapes do not
    depend on how the rows are divided, and the arithmetic at most doubles.
    """
    is_by_rows = ends is not None and (rows.ndim, weights.ndim) == (2, 3) and ends.shape == weights.shape[:1]
    if not (is_by_rows and rows.numel() and weights.numel() and bias is None and dtype in (None, rows.dtype)):
        return NotImplemented
    count, groups, ends = rows.shape[0], weights.shape[0], ends.long()
    height, starts = (count + groups - 1) // groups, torch.nn.functional.pad(ends[:-1], (1, 0))
    blocks = (ends - starts + height - 1) // height
    block_ends, places = blocks.cumsum(0), torch.arange(count, device=rows.device)
    owners = torch.searchsorted(block_ends, torch.arange(2 * groups, device=rows.device), right=True)
    own_groups = torch.searchsorted(ends, places, right=True)
    shifts = ((block_ends - blocks) * height - starts)[own_groups.clamp(max=groups - 1)]
    slots = (places + shifts).where(own_groups < groups, 2 * groups * height)  # rows in no group go to a spare slot
    padded = rows.new_zeros(2 * groups * height + 1, rows.shape[1]).index_copy(0, slots, rows)
    products = padded[:-1].view(2 * groups, height, -1) @ weights.index_select(0, owners.clamp(max=groups - 1))
    return torch.nn.functional.pad(products.flatten(0, 1), (0, 0, 0, 1)).index_select(0, slots)


def _distances(a: torch.Tensor, b: torch.Tensor, p: float, _: object) -> Any:
    return _lengths(a.unsqueeze(-2) - b.unsqueeze(-3), p)


def _pairwise_distances(rows: torch.Tensor, p: float = 2) -> Any:
    first, second = torch.triu_indices(rows.shape[0], rows.shape[0], 1, device=rows.device)
    return _lengths(rows[first] - rows[second], p)


def _lengths(differences: torch.Tensor, p: float) -> Any:
    """In a maximum, PyTorch's kernels for distances skip NaN, and give every tie the whole gradient."""
    if not differences.shape[-1]:
        return differences.sum(-1)
    if p != torch.inf:
        return torch.linalg.vector_norm(differences, p, -1)
    sizes = differences.where(~differences.isnan(), 0).abs()
    top = sizes.detach().amax(-1, keepdim=True)
    ties = sizes.where((sizes == top) & (top < torch.inf), 0)
    return top.squeeze(-1) + (ties - ties.detach()).sum(-1)


def _threshold(x: torch.Tensor, bound: float, value: float) -> Any:
    """PyTorch's kernel compares floats in f32 or wider. For integers, it drops the fractions of both numbers."""
    if not x.is_floating_point():
        return torch.where(x <= int(bound), int(value), x)
    return torch.where(x.to(torch.promote_types(x.dtype, torch.float32)) <= bound, value, x)


def _quantile(overload: Any, x: torch.Tensor, fractions: torch.Tensor, *args: Any, **options: Any) -> Any:
    """PyTorch checks the fractions only if they are a real tensor on the CPU."""
    torch._assert_async(((fractions >= 0) & (fractions <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, fractions, *args, **options)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._cdist_forward.default: _distances,
    torch.ops.aten._pdist_forward.default: _pairwise_distances,
    torch.ops.aten._grouped_mm.default: _grouped_mm,
    torch.ops.aten.threshold.default: _threshold,
    _GRID_SAMPLER: _grid_sampler,
    _LINSPACE.default: _kept_whole,
    torch.ops.aten.logspace.default: _kept_whole,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default: _kept_whole,
    **{own: partial(_quantile, own) for own in (torch.ops.aten.quantile.default, torch.ops.aten.nanquantile.default)},
    **{getattr(_LINSPACE, overload): _linspace for overload in ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")},
}
