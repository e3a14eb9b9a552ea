"""Fits attention to kernels/attention.cl, which runs on NVIDIA's tensor cores."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ...compiler.attention import PRODUCT, FusedAttention
from ...compiler.device import Declined
from ...compiler.expression import Expr, Type, load, nodes, rewrite
from ...compiler.sweep import Store, Sweep
from ...compiler.view import View
from ...core.dtypes import DType
from .skeleton import Recipe, Side, Skeleton
from .tensor_cores import Cores
from .tiles import Tile
from .tuning import Tuning

_QUERY, _KEY = 3, 4
_CHUNK = 8  # elements
_F32_TERMS = ("workspace", "row_terms")


class _Kernel(NamedTuple):
    name: str
    own_axis: int
    writes: tuple[str, ...]
    tiles: dict[int, Tile]
    """By head size. A work-group keeps `m` rows in local memory, and streams `n` rows at a time past them."""


_ROOMY = {64: Tile(64, 64, 128, 3), 128: Tile(64, 64, 128, 2)}
"""Small tiles, which leave registers for a mask, dropout or the operands of `mma`. Dropout needs `n` to be 64."""
_FORWARD = _Kernel("FORWARD", _QUERY, ("dst", "workspace"), {64: Tile(128, 128, 256, 2), 128: Tile(128, 64, 256, 2)})
_BACKWARD = [
    _Kernel("QUERY_GRADIENT", _QUERY, ("diff_query",), _ROOMY | {64: Tile(128, 64, 256, 2)}),
    _Kernel("KEY_GRADIENTS", _KEY, ("diff_key", "diff_value"), _ROOMY),
]
_WRITTEN = {name for own in (_FORWARD, *_BACKWARD) for name in own.writes}


def attention_recipes(job: FusedAttention, tuning: Tuning) -> list[Recipe]:
    rows = [view for name, view in job.views.items() if name not in _F32_TERMS]
    dtype, widest = rows[0].dtype, max(view.dims[-1] for view in rows)
    loop = tuning.cores_for(AttentionSkeleton.name, job.multiply_adds)
    if not loop:
        raise Declined("it is small, or the device has no tensor cores")
    if dtype not in (DType.BF16, DType.F16) or any(view.dtype is not dtype for view in rows):
        raise Declined("tensor cores take bf16 throughout, or f16")
    if widest > max(_FORWARD.tiles) or not all(map(_lies_in_chunks, rows)):
        raise Declined(f"rows must be dense, a multiple of {_CHUNK} long, and at most {max(_FORWARD.tiles)}")
    width = min(width for width in _FORWARD.tiles if width >= widest)
    kernels = [_FORWARD] if job.is_forward else _BACKWARD
    return [AttentionSkeleton(job, own, width, Cores(loop, dtype, dtype), tuning).recipe() for own in kernels]


def _lies_in_chunks(view: View) -> bool:
    *jumps, step = view.strides
    return step == 1 and math.gcd(view.dims[-1], view.offset, *jumps) % _CHUNK == 0


def _over_the_scores(formula: Expr) -> Expr:
    views = {view: view.padded(_KEY + 1) for node in nodes([formula]) if (view := node.view)}
    return rewrite([formula], lambda _: None, views)[0]


class AttentionSkeleton(Skeleton):
    """Its sweep runs over the scores, and its operands are the starts of rows."""

    name = "attention"
    includes = ("shared_tiles", "tensor_cores")

    def __init__(self, job: FusedAttention, own: _Kernel, width: int, cores: Cores, tuning: Tuning) -> None:
        self._job, self._kernel, self._width, self._cores = job, own, width, cores
        self._rows = {
            name: view.placed([0, 1, 2, _KEY if name.endswith(("key", "value")) else _QUERY, None]).padded(_KEY + 1)
            for name, view in job.views.items()
            if name in own.writes or name not in _WRITTEN
        }
        formulas = {"score": job.score, **job.dropout}
        self._formulas = {name: _over_the_scores(formula) for name, formula in formulas.items() if formula}
        reads = [load(view) for name, view in self._rows.items() if name not in own.writes]
        result = Expr("attention", Type.REAL, (*reads, *self._formulas.values()))
        stores = tuple(Store(view, result) for name, view in self._rows.items() if name in own.writes)
        super().__init__(Sweep(job.dims, (), stores), tuning)
        self.is_tuned, self.variant = True, cores.loop
        self.lines, self.lanes = Side(_QUERY), Side(_KEY)

    def largest_index(self) -> int:
        return max(self._job.dims)

    def recipe(self) -> Recipe:
        job, renderer = self._job, self.renderer()
        tile = (_ROOMY if self._formulas or self._cores.loop == "mma" else self._kernel.tiles)[self._width]
        self.group, self.resident = tile.group, tile.resident
        samples, heads, group, queries, keys = job.dims
        sizes = {
            "queries": queries,
            "keys": keys,
            "key_width": job.views["key"].dims[-1],
            "value_width": job.views["value"].dims[-1],
            "blocks": -(-job.dims[self._kernel.own_axis] // tile.m),
            "group": group,
            "scale": int(np.float32(job.scale).view(np.uint32)),
        }
        defines = {
            **{name.upper(): renderer.operands[view] for name, view in self._rows.items()},
            "KERNEL": self._kernel.name,
            "WIDTH": self._width,
            "STREAMED": tile.n,
            "CAUSAL": int(job.causal),
            "DROPOUT": int(bool(job.dropout)),
            "ALONG_QUERIES": renderer.moving_along([_QUERY]),
            "ALONG_KEYS": renderer.moving_along([_KEY]),
            "NARROW_PAIR": f"pair_{self._cores.left}",
            **self._cores.macros(),
            **self._cores.multiplication("MULTIPLY_PAIRS", tile.n),
            **self._cores.multiplication("MULTIPLY_WEIGHTS", self._width, is_held=True, transposed=(False, True)),
            **{
                name.upper(): renderer.assignment(name, formula, {PRODUCT: "product"})
                for name, formula in self._formulas.items()
            },
        }
        groups = samples * heads * (group if self._kernel.own_axis == _QUERY else 1) * sizes["blocks"]
        return self.assemble(renderer, defines, sizes, [self.loop(axis) for axis in (2, 1, 0)], groups)
