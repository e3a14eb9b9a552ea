"""Products with 8-bit and 4-bit weights."""

from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, dot, load, multiply_add, select, small_floor
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives import QuantizedMatmul
from .plain_views import plain_views
from .windows import counter

_FEW_ROWS = 8
_ROW, _OUTPUT, _GROUP, _HALF, _BYTE = range(5)
"""The axes of the sweeps. `_HALF` picks a byte's low or high four bits, and has size 1 for 8-bit weights."""
_ALONG_K = (_GROUP, _HALF, _BYTE)


def quantized_matmul(op: QuantizedMatmul, plan: Plan) -> None:
    with plain_views(plan, ["src", "weights", "weight_scales", "weight_zero_points", "bias"], ["dst"]) as views:
        (rows, inputs), (outputs, groups), dst = views["src"].dims, views["weight_scales"].dims, views["dst"]
        along_k = groups, 8 // op.bits, views["weights"].dims[1] // groups
        src = views["src"].split(1, *along_k).expanded(_OUTPUT)
        scale, halves = load(views["weight_scales"].expanded(_ROW)), _centred_halves(op, views)

        def store(target: View, value: Expr) -> Store:
            return Store(target, value + load(views["bias"].expanded(_ROW)) if "bias" in views else value)

        if 0 < rows <= _FEW_ROWS:
            # Memory bounds the speed. So each byte is loaded and unpacked once, and every row has its own sum.
            stores = []
            for row in range(rows):
                values = [load(src.at(_ROW, row).at(_HALF, half)) for half in range(len(halves))]
                if op.bits == 4:
                    product = dot(scale, multiply_add(halves[0], values[0], halves[1] * values[1]))
                else:
                    product = scale * dot(halves[0], values[0]) if groups == 1 else dot(scale, halves[0] * values[0])
                stores.append(store(dst.at(_ROW, row), product))
            plan.sweep(stores, over=_ALONG_K)
            return
        weight = scale * (select(counter(_HALF, 2).equals(0), *halves) if op.bits == 4 else halves[0])
        if src.dtype in (DType.BF16, DType.F16):  # tensor cores read plain memory
            plain = plan.scratch(MemoryDesc([1, outputs, inputs], src.dtype)).split(2, *along_k)
            plan.sweep([Store(plain, weight)])
            weight = load(plain)
        plan.sweep([store(dst, dot(load(src), weight))], over=_ALONG_K)


def _centred_halves(op: QuantizedMatmul, views: dict[str, View]) -> list[Expr]:
    """The integers in each byte, less their zero point. Reals unpack them exactly, and faster than 64-bit integers."""
    weights, groups = views["weights"], views["weight_scales"].dims[1]
    byte = load(weights.split(1, groups, 1, weights.dims[1] // groups).expanded(_ROW))
    high = small_floor(byte * (1 / 16))
    halves = [multiply_add(-16, high, byte), high] if op.bits == 4 else [byte]
    if "weight_zero_points" in views:
        zero_point = load(views["weight_zero_points"].expanded(_ROW))
        return [half - zero_point for half in halves]
    return halves if weights.dtype is DType.S8 else [half - 2 ** (op.bits - 1) for half in halves]
