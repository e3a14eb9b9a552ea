"""Splits a sweep after its first level of reductions: a norm's statistics, say, from the normalization itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ..core.memory import MemoryDesc
from .expression import REDUCTIONS, Expr, load
from .sweep import Store, Sweep
from .view import View


class Levels(NamedTuple):
    early: list[Store]
    """Along the rows, of values that need no reduction."""
    per_row: list[Store]
    """Of what the first level gives, for the sweep's results and for `later`."""
    later: Sweep
    """The rest, which loads those values. It may have no stores."""

    @classmethod
    def of(cls, sweep: Sweep, book: Callable[[MemoryDesc], View]) -> Levels:
        """`book` gives room for the values that pass to `later`."""
        settled = _settled_by_first_level(sweep)
        early = [store for store in sweep.stores if not sweep.depth[store.value] and not sweep.is_per_row(store.view)]
        per_row = [store for store in sweep.stores if sweep.is_per_row(store.view) and store.value in settled]
        later = replace(sweep, stores=tuple(store for store in sweep.stores if store not in (*early, *per_row)))
        carried = {
            node: book(MemoryDesc(sweep.row_dims, node.type.dtype(sweep.real))) for node in _frontier(later, settled)
        }
        later = later.with_nodes(lambda node: load(carried[node], node.type) if node in carried else None)
        return cls(early, per_row + [Store(view, node) for node, view in carried.items()], later)


def _settled_by_first_level(sweep: Sweep) -> set[Expr]:
    """The nodes that have one value per row, and depend on no reduction beyond the first level."""
    settled: set[Expr] = set()
    for node in sweep.nodes:
        if node.op in REDUCTIONS:
            is_settled = sweep.depth[node] == 1
        else:
            is_settled = settled.issuperset(node.args) and (not node.view or sweep.is_per_row(node.view))
        if is_settled:
            settled.add(node)
    return settled


def _frontier(sweep: Sweep, settled: set[Expr]) -> list[Expr]:
    """The settled nodes that the rest of the sweep uses, and that are worth computing once per row."""
    varying: set[Expr] = set()
    for node in sweep.nodes:
        if node.view or node.op in REDUCTIONS or not varying.isdisjoint(node.args):
            varying.add(node)
    used = {store.value for store in sweep.stores}
    used.update(arg for node in sweep.nodes if node not in settled for arg in node.args)
    return [node for node in sweep.nodes if node in used and node in settled and node in varying and node.args]
