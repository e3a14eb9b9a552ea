"""A collective packs its sources into a message, sends that, and unpacks the result.

A program builds the two halves as separate stages, by giving each no memory for the other half's arguments. If it
has laid out the message itself, it also gives none for the arguments that already lie there.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..compiler.builder import Plan
from ..compiler.collective import RECEIVED, SENT, Message
from ..compiler.view import View
from ..core.dtypes import DType
from ..core.memory import MemoryDesc
from ..primitives import AllGather, AllReduce, GroupBroadcast
from ..primitives.contract.collective import Collective
from .moves import moved


def collective(op: Collective, plan: Plan) -> None:
    sources, results = ([name + suffix for suffix in op._suffixes] for name in ("src", "dst"))
    dtype = DType(op.wire_dtype) if isinstance(op, AllReduce) and op.wire_dtype else plan.desc("src").dtype
    dims = tuple(plan.desc(name).dims for name in sources)
    message = Message(op.kind, op.members, dtype, dims, op.root if isinstance(op, GroupBroadcast) else 0)
    rows = [op.members] if isinstance(op, AllGather) else []
    flat = MemoryDesc([sum(map(math.prod, dims))], dtype)
    if op.members == 1:
        packed = _pack(plan, plan.scratch(flat), message, sources)
        _unpack(plan, packed.reshaped((*rows, packed.elements)), message, results)
        return
    if plan.is_placed(SENT):
        plan.send(message, [_pack(plan, plan.view(SENT, flat), message, sources)], in_place=True)
        return
    if plan.is_placed(RECEIVED):
        plan.receive(message, [])
        _unpack(plan, plan.view(RECEIVED, flat), message, results)
        return
    if plan.keeps("src"):
        with plan.scope():
            plan.send(
                message, _as_they_lie(plan, sources, dtype) or [_pack(plan, plan.scratch(flat), message, sources)]
            )
    if plan.keeps("dst"):
        is_interleaved = rows and len(results) > 1
        if not is_interleaved and (views := _as_they_lie(plan, results, dtype)):
            plan.receive(message, views)
        else:
            packed = plan.scratch(MemoryDesc([*rows, *flat.dims], dtype))
            plan.receive(message, [packed])
            _unpack(plan, packed, message, results)


def _as_they_lie(plan: Plan, arguments: Sequence[str], dtype: DType) -> list[View]:
    """The tensors, if they need no packing. A GPU packs many tensors sooner than it copies each to the host."""
    is_plain = all(plan.desc(name) == MemoryDesc(plan.desc(name).dims, dtype) for name in arguments)
    return list(map(plan.view, arguments)) if is_plain and (plan.is_on_host or len(arguments) == 1) else []


def _pack(plan: Plan, packed: View, message: Message, sources: Sequence[str]) -> View:
    parts = zip(sources, _parts(packed, message), strict=True)
    plan.sweep_independent([moved(plan.view(name), part)] for name, part in parts if part.elements and plan.keeps(name))
    return packed


def _unpack(plan: Plan, packed: View, message: Message, results: Sequence[str]) -> None:
    parts = zip(results, _parts(packed, message), strict=True)
    plan.sweep_independent([moved(part, plan.view(name))] for name, part in parts if part.elements and plan.keeps(name))


def _parts(packed: View, message: Message) -> list[View]:
    """Each tensor's place along the last axis of `packed`, with that tensor's dims."""
    starts = itertools.accumulate(map(math.prod, message.dims), initial=packed.offset)
    parts = (packed._replace(offset=start).reshaped(dims) for dims, start in zip(message.dims, starts, strict=False))
    return [part._replace(dims=packed.dims[:-1] + part.dims, axes=packed.axes[:-1] + part.axes) for part in parts]
