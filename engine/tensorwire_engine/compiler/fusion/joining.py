"""Joins two sweeps into one, in which a load of what the other sweep stored becomes that store's formula."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from ...core.dtypes import DType
from ..expression import Expr, Type, maximum, minimum, nodes, rounded
from ..sweep import Store, Sweep
from ..view import View
from .alignment import Alignment, align, is_one_to_one


class Links(NamedTuple):
    """How to treat the buffers that one sweep writes and the other reads."""

    dropped: Collection[str]
    """Nothing else reads these, so they are no longer stored."""
    unrounded: Collection[str]
    """These pass in the precision of the arithmetic. The others are rounded as if they had been stored."""


def is_map(sweep: Sweep) -> bool:
    """Whether each index computes elements of its own, independently of the other indices."""
    return not sweep.reductions and all(store.view.dims == sweep.dims for store in sweep.stores)


def joined(host: Sweep, guest: Sweep, links: Links) -> Sweep | None:
    """One sweep, over the host's indices, that does the work of both. Either may read the other's results."""
    size = math.prod(guest.dims)
    if is_map(guest) and all(store.view.buffer in links.dropped for store in guest.stores):
        return _inlined(host, guest, links)
    for host_view, guest_view in _anchors(host, guest):
        if host_view.elements == size and (aligned := align(host, host_view, guest, guest_view)):
            return _beside(aligned, guest, links)
    if host.product and guest.product and (host.dims, host.reduced) == (guest.dims, guest.reduced):
        return _beside(Alignment(host, guest), guest, links)  # no view spans a product with 4-bit weights
    return None


def joined_in_part(host: Sweep, guest: Sweep, buffer: str, links: Links) -> Sweep | None:
    """The host writes a part of `buffer`, and also runs the guest, a map, where that reads this part."""
    stored = [view for view, _ in host.stores if view.buffer == buffer]
    loaded = {view for view in guest.sources if view.buffer == buffer}
    aligned = align(host, stored[0], guest, loaded.pop()) if len(stored) == len(loaded) == 1 else None
    return aligned and _beside(aligned, guest, links)


def _anchors(host: Sweep, guest: Sweep) -> Iterator[tuple[View, View]]:
    """The pairs of views by which the guest could run once for each of its indices. Those of one buffer come first."""
    shapes = [host.dims] if guest.reductions else [host.dims, host.row_dims]
    own = [view for view in host.views if view.buffer and view.dims in shapes and is_one_to_one(view)]
    spanning = [view for view in guest.views if view.buffer and view.dims == guest.dims]
    stored = {view.buffer for view, _ in (*host.stores, *guest.stores)}
    shared = [(view, other) for view in own for other in spanning if view.buffer == other.buffer]
    yield from sorted(shared, key=lambda pair: pair[0].buffer not in stored)
    if own and spanning:
        yield own[0]._replace(offset=spanning[0].offset), spanning[0]


def _beside(aligned: Alignment, guest: Sweep, links: Links) -> Sweep | None:
    stores = (*aligned.host.stores, *aligned.guest.stores)
    both = replace(aligned.host, stores=stores)
    forwarded = _forwarded(both, {store.view: store for store in stores}, links)
    if not forwarded:
        return None
    kept = tuple(store for store in forwarded.stores if store.view.buffer not in links.dropped)
    sweep = _inlined(replace(forwarded, stores=kept), guest, links) if kept else None
    written = {view.buffer for view, _ in stores}
    return sweep if sweep and written.isdisjoint(view.buffer for view in sweep.sources) else None


def _inlined(host: Sweep, guest: Sweep, links: Links) -> Sweep | None:
    """Replaces each of the host's loads of the guest's results with a copy of the guest's formula."""
    written = {view.buffer for view, _ in guest.stores}
    while view := next((view for view in host.sources if view.buffer in written), None):
        stores = (store for store in guest.stores if store.view.buffer == view.buffer and is_map(guest))
        options = (align(host, view, replace(guest, stores=(store,)), store.view) for store in stores)
        if not (aligned := next(filter(None, options), None)):
            return None
        (store,) = aligned.guest.stores
        forwarded = _forwarded(aligned.host, {store.view: store}, links)
        if not forwarded or forwarded is aligned.host:
            return None
        host = forwarded
    return host


def _forwarded(sweep: Sweep, stores: dict[View, Store], links: Links) -> Sweep | None:
    """Replaces the loads of these stores' views with their formulas. None if one has no exact equivalent."""
    values: dict[Expr, Expr] = {}
    operands = {arg for node in sweep.nodes for arg in node.args}
    for node in sweep.nodes:
        if node.op == "load" and (store := stores.get(node.data)):
            value = _as_loaded(store, node.type, sweep.real, store.view.buffer in links.unrounded)
            if not value or (value.type is not node.type and node in operands):
                return None
            values[node] = value
    return sweep.with_nodes(values.get) if values else sweep


def _as_loaded(store: Store, type: Type, real: DType, is_unrounded: bool) -> Expr | None:
    """What a load of this type would give after the store. Bits that are only moved may come in any type."""
    value, dtype = store.value, store.view.dtype
    if value.type is Type.BITS:
        return value if type is Type.BITS else _retyped(value, type)
    if dtype is DType.BOOL:
        value = value.to(Type.TRUTH)
    elif dtype in (real, DType.BF16, DType.F16) and type is not Type.WHOLE:
        value = value.to(Type.REAL)
        if dtype is not real and real is DType.F64:
            return None
        if dtype is not real and not (is_unrounded and type is not Type.TRUTH):
            value = rounded(value, dtype)
    elif value.type is Type.WHOLE and dtype is DType.S32:
        value = minimum(maximum(value, -(2**31)), 2**31 - 1)
    elif not (value.type is Type.TRUTH or (value.type is Type.WHOLE and dtype is DType.S64)):
        return None  # the store saturates, or rounds in a way that no formula does
    return value if type is Type.BITS else value.to(type)


def _retyped(move: Expr, type: Type) -> Expr | None:
    """A formula that moves bits, as one that moves their values."""
    new: dict[Expr, Expr] = {}
    for node in nodes([move], lambda node: node.type is not Type.BITS):
        if node.type is Type.BITS:
            if node.op not in ("load", "gather", "select") and (node.op, node.data) != ("constant", 0):
                return None
            new[node] = Expr(node.op, type, tuple(new.get(arg, arg) for arg in node.args), node.data)
    return new[move]
