"""Lowers an op to sweeps without compiling them, so that they can be joined with those of other ops."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple, NoReturn, cast

from ...core.memory import MemoryDesc
from ...primitives.contract.operation import Operation
from ...primitives.contract.tensor_lists import OverTensorLists
from ..builder import Implementations, Plan
from ..device import Address, Declined
from ..levels import Levels
from ..schedule import Schedule
from ..stages import Location
from ..sweep import Store, Sweep
from ..view import View
from .profit import CPU, Costs, has_cached_rows

_MOST_SWEEPS = 16


class Recording(NamedTuple):
    implementation: str
    sweeps: list[Sweep]
    """Their buffers are numbers: those of the op's locations, and then one for each temporary."""
    temporaries: list[MemoryDesc]


def record(
    operation: Operation,
    locations: Mapping[str, Location],
    implementations: Implementations,
    is_strict: bool,
    costs: Costs,
) -> Recording | None:
    """None if the op needs more than a few sweeps over plain layouts, or writes an element twice."""
    if isinstance(operation.descriptor, OverTensorLists):  # an optimizer can update in place only as the last step
        return None
    first, *_ = implementations[operation.descriptor.kind]
    recorder = _Recorder(operation, locations, implementations, is_strict, costs)
    try:
        first.build(operation.descriptor, recorder)
    except Declined:
        return None
    sizes = dict(recorder.sizes)
    for name, (desc, role) in operation.arguments.items():
        if role != "input" and isinstance(place := locations[name], Address):
            sizes[place.buffer] = math.prod(desc.dims)
    stored: Counter[str] = Counter()
    for sweep in recorder.sweeps:
        for view, _ in sweep.stores:
            stored[view.buffer] += view.elements
    return Recording(first.name, recorder.sweeps, recorder.temporaries) if stored and stored == sizes else None


class _Recorder(Plan):
    """A plan without a schedule. It keeps the sweeps, and declines whatever needs a device."""

    def __init__(
        self,
        operation: Operation,
        locations: Mapping[str, Location],
        implementations: Implementations,
        is_strict: bool,
        costs: Costs,
    ) -> None:
        super().__init__(operation, cast(Schedule, None), implementations, locations, is_strict)
        self._buffers = len({place.buffer for place in locations.values() if isinstance(place, Address)})
        self.sweeps: list[Sweep] = []
        self.temporaries: list[MemoryDesc] = []
        self.sizes: dict[str, int] = {}
        """Of the temporaries, in elements."""
        self._costs = costs

    @property
    def is_on_host(self) -> bool:
        return self._costs is CPU

    @property
    def has_cores(self) -> bool:
        return self._costs.has_cores

    def view(self, argument: str, desc: MemoryDesc | None = None) -> View:
        return _plain(super().view(argument, desc))

    def view_before(self, argument: str) -> View:
        return _plain(super().view_before(argument))

    def scratch(self, desc: MemoryDesc) -> View:
        view = _plain(View.of(desc, str(self._buffers + len(self.temporaries))))
        self.temporaries.append(desc)
        self.sizes[view.buffer] = view.elements
        return view

    def scope(self, skip: int = 0) -> AbstractContextManager[None]:
        return nullcontext()

    def unblocked(self, view: View) -> View:
        return view

    def without_blocks(self, stores: Iterable[Store]) -> AbstractContextManager[Sweep]:
        return nullcontext(Sweep.of(stores))

    def sweep(self, stores: Iterable[Store], over: Iterable[int] = ()) -> None:
        sweep = replace(Sweep.of(stores, over, self.real), is_strict=self.is_strict)
        if len(self.sweeps) >= _MOST_SWEEPS or 0 in sweep.dims:
            self._decline()
        for own in self._levels(sweep):
            self.sweeps.append(own if own.reductions else replace(own, reduced=()))

    def _levels(self, sweep: Sweep) -> list[Sweep]:
        """A batch norm reads its input twice anyway. As a reduction and a map, it has more ways to fuse."""
        depths = [sweep.depth[value] for view, value in sweep.stores if not sweep.is_per_row(view)]
        if max(depths, default=0) != 1 or max(sweep.depth.values()) > 1 or has_cached_rows(sweep):
            return [sweep]
        early, per_row, later = Levels.of(sweep, self.scratch)
        return [replace(sweep, stores=(*early, *per_row)), later]

    def sweep_independent(self, jobs: Iterable[Iterable[Store]]) -> None:
        for stores in jobs:
            self.sweep(stores)

    def _decline(self, *_: object, **__: object) -> NoReturn:
        raise Declined("the op is more than a few sweeps")

    run = attend = attending = partial_sums = status = nest = _decline


def _plain(view: View) -> View:
    if view.is_blocked or not view.elements:
        raise Declined("the op has a blocked or an empty operand")
    return view
