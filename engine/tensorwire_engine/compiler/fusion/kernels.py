"""Sweeps over numbered buffers, and their joins. Equal layers share these objects, so each join is worked out once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from ...core.cached import cached_property
from ..expression import is_product, nodes
from ..sweep import Sweep
from .joining import Links, is_map, joined, joined_in_part
from .profit import Costs


class Kernel:
    def __init__(self, sweep: Sweep, costs: Costs) -> None:
        self.sweep = sweep
        self.sweeps: tuple[Sweep, ...] = (sweep,)
        """One tuple for all its steps, by which the builder knows to lower them once."""
        self._costs = costs
        self.is_map = is_map(sweep)
        self.loaded: Counter[int] = Counter()
        """How many elements of each buffer it reads."""
        for view in dict.fromkeys(sweep.sources):
            if view.buffer:
                self.loaded[int(view.buffer)] += view.elements
        self.stored = list(dict.fromkeys(int(store.view.buffer) for store in sweep.stores))
        products = list(filter(is_product, sweep.reductions))
        self.is_product = bool(products)
        fetched = (*nodes(products), *(node for node in sweep.nodes if node.op == "gather"))
        self.in_memory = {int(node.view.buffer) for node in fetched if node.view and node.view.buffer}
        """The buffers that it cannot take as formulas: a product's factors, and what it gathers from."""

    @cached_property
    def cost(self) -> int:
        return self._costs.of(self.sweep)

    @cached_property
    def is_matrix_vector(self) -> bool:
        return self._costs.joins_sums_of(self.sweep)

    @cached_property
    def is_column_sum(self) -> bool:
        """Whether it only sums, once, into a few results: as the gradient of a bias or of a norm's scale does."""
        sweep = self.sweep
        sums = bool(sweep.reductions) and all((node.op, sweep.depth[node]) == ("sum", 1) for node in sweep.reductions)
        is_plain = not self.in_memory and all(sweep.is_per_row(store.view) for store in sweep.stores)
        return sums and is_plain and sweep.rows > 1

    @cached_property
    def formula(self) -> Hashable:
        """Equal for the maps that a device can run in one launch."""
        steps = tuple((node.op, view.dtype if (view := node.view) else None) for node in self.sweep.nodes)
        return steps, tuple(store.view.dtype for store in self.sweep.stores)


class Join(NamedTuple):
    host: Kernel
    guest: Kernel
    buffers: tuple[int, ...]
    """The number that each of the guest's buffers has in the result. The host's keep theirs."""
    dropped: tuple[int, ...]
    unrounded: tuple[int, ...]
    part_of: int | None = None
    """Set if the guest runs only where it reads the part of this buffer that the host writes."""


class Joiner:
    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self.kernel_for = cache(self._kernel_for)

    def _kernel_for(self, join: Join) -> Kernel | None:
        host, names = join.host.sweep, {"": ""} | {str(old): str(new) for old, new in enumerate(join.buffers)}
        guest = join.guest.sweep.with_views(lambda view: view._replace(buffer=names[view.buffer]))
        links = Links(list(map(str, join.dropped)), list(map(str, join.unrounded)))
        if host.real is not guest.real:
            return None
        both = (
            joined(host, guest, links)
            if join.part_of is None
            else joined_in_part(host, guest, str(join.part_of), links)
        )
        return Kernel(both, self._costs) if both and self._costs.allows(host, both) else None
