"""Products with 8-bit and 4-bit weights."""

from __future__ import annotations

from collections.abc import Iterator

from ..compiler.builder import Plan
from ..compiler.dequantized import CHUNK_BYTES, GROUP_CHUNKS, Dequantized, halves_of
from ..compiler.expression import Expr, constant, dot, load, multiply_add
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives import QuantizedMatmul
from .plain_views import plain_views
from .windows import counter

_FEW_ROWS = 8
_MOST_UNPACKED_ROWS = 128  # for more, it is faster to expand the weights once
_ROW, _OUTPUT, _GROUP, _HALF, _BYTE = range(5)
"""The axes of the sweeps. `_HALF` picks a byte's low or high four bits, and has size 1 for 8-bit weights."""
_ALONG_K = (_GROUP, _HALF, _BYTE)


def quantized_matmul(op: QuantizedMatmul, plan: Plan) -> None:
    with plain_views(plan, ["src", "weights", "weight_scales", "weight_zero_points", "bias"], ["dst"]) as views:
        (rows, inputs), (outputs, groups), dst = views["src"].dims, views["weight_scales"].dims, views["dst"]
        along_k = groups, 8 // op.bits, views["weights"].dims[1] // groups
        src = views["src"].split(1, *along_k).expanded(_OUTPUT)
        scale, codes = load(views["weight_scales"].expanded(_ROW)), _codes(op, views)

        def store(target: View, value: Expr) -> Store:
            return Store(target, value + load(views["bias"].expanded(_ROW)) if "bias" in views else value)

        is_narrow, (chunks, rest) = src.dtype in (DType.BF16, DType.F16), divmod(along_k[2], CHUNK_BYTES)
        fused = codes if groups == 1 and op.bits == 8 else codes._replace(scale=scale)
        has_chunks = not rest and (not fused.scale or chunks in GROUP_CHUNKS)
        if plan.has_cores and is_narrow and has_chunks and fused.is_exact_in(src.dtype) and rows <= _MOST_UNPACKED_ROWS:
            total = dot(load(src), fused.formula(src.dtype))
            plan.sweep([store(dst, total if fused.scale else scale * total)], over=_ALONG_K)
        elif 0 < rows <= _FEW_ROWS:
            sums = enumerate(_sum_of_each_row(src, codes, scale))
            plan.sweep([store(dst.at(_ROW, row), own) for row, own in sums], over=_ALONG_K)
        else:
            weight = scale * codes.formula(src.dtype)
            if is_narrow:  # the kernels for many rows read plain memory
                plain = plan.scratch(MemoryDesc([1, outputs, inputs], src.dtype)).split(2, *along_k)
                plan.sweep([Store(plain, weight)])
                weight = load(plain)
            plan.sweep([store(dst, dot(load(src), weight))], over=_ALONG_K)


def _codes(op: QuantizedMatmul, views: dict[str, View]) -> Dequantized:
    weights, groups = views["weights"], views["weight_scales"].dims[1]
    if "weight_zero_points" in views:
        zero_point = load(views["weight_zero_points"].expanded(_ROW))
    else:
        zero_point = constant(0 if weights.dtype is DType.S8 else 2 ** (op.bits - 1))
    byte = load(weights.split(1, groups, 1, weights.dims[1] // groups).expanded(_ROW))
    return Dequantized(byte, counter(_HALF, 2) if op.bits == 4 else None, zero_point)


def _sum_of_each_row(src: View, codes: Dequantized, scale: Expr) -> Iterator[Expr]:
    """Memory bounds the speed, so each byte is loaded and unpacked once for all the rows."""
    halves = halves_of(codes.byte) if codes.half else [codes.byte]
    if (codes.zero_point.op, codes.zero_point.data) != ("constant", 0):
        halves = [half - codes.zero_point for half in halves]
    for row in range(src.dims[_ROW]):
        values = [load(src.at(_ROW, row).at(_HALF, half)) for half in range(len(halves))]
        if codes.half:
            yield dot(scale, multiply_add(halves[0], values[0], halves[1] * values[1]))
        elif src.dims[_GROUP] == 1:
            yield scale * dot(halves[0], values[0])
        else:
            yield dot(scale, halves[0] * values[0])
