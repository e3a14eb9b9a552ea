"""Keeps a convolution's padding out of its sums.

The compiled loops read the padding as zeros, and 0 · ∞ is NaN. So where the other factor is not finite, which is rare,
the reference evaluator runs the sweep again. Most launches only look at a few results to rule that out.
"""

from __future__ import annotations

import numpy as np

from ...compiler.device import Buffers, Launch, PythonLaunch, Queue
from ...compiler.expression import Expr, Type, WindowedTerm, parameter, select
from ...compiler.sweep import Sweep
from ...compiler.view import View
from ..numpy.sweeps import Evaluator
from ..numpy.tile import strided
from .steps import span

_MAY_DROP_NAN = ("lt", "le", "eq", "pow")


def corrections(sweep: Sweep) -> list[Launch]:
    terms = [term for term in map(WindowedTerm.of, sweep.nodes) if term and _reaches_padding(term.window)]
    if not terms:
        return []
    ((window, other),) = terms
    corners, evaluator = _corners(sweep, window, other), Evaluator(sweep)

    def run(queue: Queue, buffers: Buffers) -> None:
        if corners and not np.isnan(strided(corners, buffers)).any():
            return
        if not np.isfinite(strided(other.data, buffers)).all():
            evaluator.run(queue, buffers)

    return [PythonLaunch("padding check", run, [view.buffer for view in sweep.views])]


def with_exact_terms(sweep: Sweep) -> Sweep:
    """Sums of one term leave a sweep without reductions, which can afford to select the terms themselves."""

    def exact(node: Expr) -> Expr | None:
        if not (term := WindowedTerm.of(node)):
            return None
        value = term.window * term.other
        for index, (extent, _) in zip(term.window.args[1:], term.window.data.indexed, strict=True):
            value = select((index >= 0) & (index < parameter(extent, Type.WHOLE)), value, 0)
        return value

    return sweep if sweep.reductions or not any(map(WindowedTerm.of, sweep.nodes)) else sweep.with_nodes(exact)


def _reaches_padding(window: Expr) -> bool:
    spans = (span(index.data) for index in window.args[1:])
    return any(low < 0 or high >= extent for (low, high), (extent, _) in zip(spans, window.data.indexed, strict=True))


def _corners(sweep: Sweep, window: Expr, other: Expr) -> View | None:
    """Results of which one is NaN if any is because of the padding. None if the epilogue may hide a NaN.

    A tap that is ever in the padding is there for the first window along some axis, or for the last.
    """
    view, formula = sweep.stores[0]
    if not (view.dtype.is_floating and formula in _keeping_nan(sweep)):
        return None
    for axis in sweep.kept:
        if not other.data.strides[axis]:
            slides = any(index.data.strides[axis] for index in window.args[1:])
            view = view.sliced(axis, 0, 2, view.dims[axis] - 1) if slides else view.at(axis, 0)
    return view


def _keeping_nan(sweep: Sweep) -> set[Expr]:
    """The nodes that are NaN whenever the sum is."""
    keeping = set(sweep.reductions)
    for node in sweep.nodes:
        if node.op == "select":
            keeps = keeping.issuperset(node.args[1:])
        else:
            keeps = node.op not in _MAY_DROP_NAN and not keeping.isdisjoint(node.args)
        if keeps:
            keeping.add(node)
    return keeping
