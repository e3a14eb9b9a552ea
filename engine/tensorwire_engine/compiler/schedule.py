"""Cuts a sweep into the launches that a device can run well.

An operand whose blocked layout strided loops cannot follow is first copied to the scratchpad. Rows that are too few or
too long for the device are reduced in parts, and a small second launch merges the parts.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..core.layout import by_stride
from ..core.memory import MemoryDesc
from ..primitives.contract.signature import IndexRule
from .device import Device, Launch
from .expression import REDUCTIONS, Expr, Type, constant, load, moment_fields
from .in_place import Aliases
from .levels import Levels
from .loops import boxes, count_boxes
from .scratch import Booking
from .sort_scan import Append, SortScanJob, views_of
from .sweep import Store, Sweep
from .view import View

_MOST_BOXES = 16


class Schedule:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self.scratch = Booking(device.largest_allocation)
        self.index_rules: list[IndexRule] = []
        self.aliases: list[Aliases] = []

    def add(self, sweep: Sweep) -> None:
        if not sweep.rows:
            return
        if not sweep.row_length:
            sweep = _without_rows(sweep)
            if not sweep.stores:
                return
        if sweep.row_length == 1:
            sweep = _without_trivial_reductions(sweep)
        if not sweep.reductions:
            sweep = replace(sweep, reduced=())
        with self.scratch.scope(), self._regular(sweep) as regular:
            for box in boxes(regular):
                if box.reductions:
                    self._add_reduction(box)
                else:
                    self.launches.append(self.device.compile(box))

    def add_independent(self, sweeps: Iterable[Sweep]) -> None:
        """Adds independent sweeps that have no reductions, in as few launches as the device allows."""
        boxed = []
        for sweep in sweeps:
            if sweep.rows and count_boxes(sweep) <= _MOST_BOXES:
                boxed += boxes(sweep)
            else:
                self.add(sweep)
        first = len(self.launches)
        self.launches += self.device.compile_independent(boxed)
        if (aliases := Aliases.of(boxed, range(first, len(self.launches)))).pairs:
            self.aliases.append(aliases)

    def add_sort_scan(self, job: SortScanJob) -> None:
        if all(view.elements for view in views_of(job)):
            first = len(self.launches)
            with self.scratch.scope():
                self.launches += self.device.compile_sort_scan(job, self.scratch.book)
            if isinstance(job, Append):
                self.aliases.append(Aliases.of_append(job, range(first, len(self.launches))))

    def add_partial(self, sweep: Sweep) -> list[View]:
        """Adds a sweep with one level of reductions, split into as many parts as suits the device.

        Its stores to `PARTIAL` views get their memory here. Those views are returned with a new first axis over the
        parts.
        """
        with self._regular(sweep) as regular:
            parts = self.device.parts(*boxes(regular))
            booked = {
                view: self.scratch.book(MemoryDesc(view.dims, view.dtype), parts)
                for view in regular.views
                if view.buffer.startswith(PARTIAL)
            }
            (box,) = boxes(regular.with_views(lambda view: booked.get(view, view)))
            self.launches.append(self.device.compile(replace(box, parts=parts)))
        return [view.reshaped((parts, *view.dims)) for view in booked.values()]

    def unblocked(self, view: View) -> View:
        """Returns `view`, or an unblocked copy if its layout is blocked."""
        if not view.is_blocked:
            return view
        copy = self._unblocked_like(view)
        self._copy(view, copy)
        return copy

    @contextmanager
    def without_blocks(self, sweep: Sweep) -> Iterator[Sweep]:
        """Replaces blocked views by unblocked copies in the scratchpad. Stored results are copied back at the end."""
        stored = {view: self._unblocked_like(view) for view, _ in sweep.stores if view.is_blocked}
        yield sweep.with_views(lambda view: stored.get(view) or self.unblocked(view))
        for view, copy in stored.items():
            self._copy(copy, view)

    @contextmanager
    def _regular(self, sweep: Sweep) -> Iterator[Sweep]:
        """The sweep, over unblocked copies of its operands if their blocks would need too many loop nests."""
        if count_boxes(sweep) <= (1 if sweep.reductions else _MOST_BOXES):
            yield sweep
        else:
            with self.without_blocks(sweep) as plain:
                yield plain

    def _unblocked_like(self, view: View) -> View:
        return self.scratch.book(MemoryDesc(view.dims, view.dtype, by_stride(view.strides)))

    def _copy(self, source: View, target: View) -> None:
        self.launches += map(self.device.compile, boxes(Sweep.of([Store(target, load(source, Type.BITS))])))

    def _add_reduction(self, sweep: Sweep) -> None:
        *copies, sweep = self.device.arranged(sweep, self.scratch.book)
        for copy in copies:
            self.add(copy)
        if self.device.parts(sweep) > 1:
            self._add_in_parts(sweep)
        else:
            self.launches.append(self.device.compile(sweep))
        self.launches += self.device.corrections(sweep)

    def _add_in_parts(self, sweep: Sweep) -> None:
        """Runs the first level of reductions in parts, merges them for each row, and schedules the rest."""
        early, per_row, later = Levels.of(sweep, self.scratch.book)
        finish = Sweep((), (), tuple(per_row)).with_nodes(self._first_reductions(sweep, early).get)
        # The partial results have a leading axis over the parts, so add that axis to every other view.
        finish = finish.with_views(lambda view: view.expanded(0) if len(view.dims) == len(sweep.dims) else view)
        self.add(Sweep.of(finish.stores, [0], sweep.real))
        if later.stores:
            self.add(later)

    def _first_reductions(self, sweep: Sweep, beside: list[Store]) -> dict[Expr, Expr]:
        """Adds the first level of reductions, in parts. Maps each of them to the reduction that merges its parts."""
        first = [node for node in sweep.reductions if sweep.depth[node] == 1]
        fields = {node: moment_fields(node) if node.type is Type.MOMENTS else [node] for node in first}
        values = [value for node in first for value in fields[node]]
        stores = [partial_store(sweep, value, index) for index, value in enumerate(values)]
        partials = dict(zip(values, self.add_partial(replace(sweep, stores=(*beside, *stores))), strict=True))
        return {
            node: Expr(
                "merged_moments" if node.type is Type.MOMENTS else node.op,
                node.type,
                tuple(load(partials[value], value.type) for value in fields[node]),
            )
            for node in first
        }


PARTIAL = "(partial) "


def partial_store(sweep: Sweep, value: Expr, index: int = 0) -> Store:
    """A store of a partial result, whose memory `add_partial` books."""
    return Store(View.of(MemoryDesc(sweep.row_dims, value.type.dtype(sweep.real)), f"{PARTIAL}{index}"), value)


def _without_trivial_reductions(sweep: Sweep) -> Sweep:
    """Simplifies a sweep whose rows have one element, which is its own sum, product, maximum and minimum."""
    while node := next((own for own in sweep.reductions if own.type is not Type.MOMENTS), None):
        sweep = sweep.with_nodes({node: node.args[0] + 0 if node.op == "sum" else node.args[0]}.get)  # −0 + 0 is 0
    return sweep


def _without_rows(sweep: Sweep) -> Sweep:
    """Simplifies a sweep whose rows are empty: every reduction is 0, and only the per-row stores remain."""

    def zero(node: Expr) -> Expr | None:
        return constant(0, node.type) if node.op in REDUCTIONS or node.op == "field" else None

    stores = tuple(store for store in sweep.stores if sweep.is_per_row(store.view))
    return replace(sweep, dims=sweep.row_dims, reduced=(), stores=stores).with_nodes(zero)
