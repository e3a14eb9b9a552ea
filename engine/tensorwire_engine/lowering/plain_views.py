"""Arguments without blocks, for the kinds that slice and split them over many sweeps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from ..compiler.builder import Plan
from ..compiler.expression import constant
from ..compiler.view import View


@contextmanager
def plain_views(plan: Plan, reads: Iterable[str], writes: Iterable[str]) -> Iterator[dict[str, View]]:
    """Those of the arguments that exist. A blocked one is a copy: made now if it is read, copied out if written."""
    views = {name: plan.unblocked(plan.view(name)) for name in filter(plan.has, reads)}
    with ExitStack() as stack:
        for name in filter(plan.has, writes):
            (views[name],) = stack.enter_context(plan.without_blocks([plan.store(name, constant(0))])).views
        yield views
