from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Type, load, select
from ..compiler.sweep import Store
from ..compiler.view import View
from ..primitives.kinds.gather import INDICES, Embedding, Gather, Scatter
from .selection import Arrivals, Selection, moved


def gather(op: Gather, plan: Plan) -> None:
    if plan.forward:
        _pick(_selection(op, plan), plan.view("src"), plan.view("dst"))
    else:
        sum_back(_selection(op, plan), "diff_src")


def embedding(op: Embedding, plan: Plan) -> None:
    dims = plan.desc("weights" if plan.forward else "diff_weights").dims
    selection = Selection(plan, dims, 0, [plan.view("indices")], elements=False, wraps=False)
    if plan.forward:
        _pick(selection, plan.view("weights"), plan.view("dst"))
    else:
        sum_back(selection, "diff_weights", op.padding_index)


def scatter(op: Scatter, plan: Plan) -> None:
    selection = _selection(op, plan)
    if not plan.forward:
        _scatter_backward(op, plan, selection)
    elif op.combine == "add":
        type = Type.REAL if plan.desc("src").dtype.is_floating else Type.WHOLE
        arrivals, before = Arrivals(selection), plan.load("src", type)
        after = before + arrivals.total(plan.view("updates"), type)
        plan.sweep([plan.store("dst", select(arrivals.any, after, before))])  # −0 + 0 is not −0
    else:
        type, (src, updates, dst) = moved(*map(plan.view, ("src", "updates", "dst")))
        arrivals = Arrivals(selection)
        plan.sweep([Store(dst, select(arrivals.any, arrivals.last(updates, type), load(src, type)))])


def sum_back(selection: Selection, target: str, ignored: int | None = None) -> None:
    """The gradient of picking: each element of `target` is the sum of its elements of `diff_dst`."""
    plan = selection.plan
    plan.sweep([plan.store(target, Arrivals(selection, ignored).total(plan.view("diff_dst")))])


def _scatter_backward(op: Scatter, plan: Plan, selection: Selection) -> None:
    of_src, of_updates = plan.load("diff_dst"), selection.pick(plan.view("diff_dst"), Type.REAL)
    if op.combine == "overwrite":
        arrivals = Arrivals(selection)
        of_src = select(arrivals.any, 0, of_src)
        of_updates = of_updates if op.gradient_to_all else select(arrivals.is_last(), of_updates, 0)
    plan.sweep([plan.store("diff_src", of_src)])
    plan.sweep([plan.store("diff_updates", of_updates)])


def _selection(op: Gather | Scatter, plan: Plan) -> Selection:
    dims = plan.desc("src" if plan.forward else "diff_src").dims
    indices = [plan.view(name) for name in INDICES if plan.has(name)]
    elements = op.algorithm == "elements"
    return Selection(plan, dims, op.axis % len(dims), indices, elements=elements, wraps=op.wrap_negative)


def _pick(selection: Selection, source: View, target: View) -> None:
    type, (source, target) = moved(source, target)
    selection.plan.sweep([Store(target, selection.pick(source, type))])
