from __future__ import annotations

from ..compiler.builder import Plan
from ..compiler.expression import Expr, Type, apply, load, select
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.layout import Dims
from ..core.memory import MemoryDesc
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
        of_src, of_updates = _BACKWARDS[op.combine](op, plan, selection)
        plan.sweep([plan.store("diff_src", of_src)])
        plan.sweep([plan.store("diff_updates", of_updates)])
    elif op.combine != "overwrite":
        type = Type.REAL if plan.desc("src").dtype.is_floating else Type.WHOLE
        plan.sweep([plan.store("dst", _combined(op, plan, Arrivals(selection), type))])
    else:
        type, (src, updates, dst) = moved(*map(plan.view, ("src", "updates", "dst")))
        arrivals = Arrivals(selection)
        plan.sweep([Store(dst, select(arrivals.any, arrivals.last(updates, type), load(src, type)))])


def sum_back(selection: Selection, target: str, ignored: int | None = None) -> None:
    """The gradient of picking: each element of `target` is the sum of its elements of `diff_dst`."""
    plan = selection.plan
    plan.sweep([plan.store(target, Arrivals(selection, ignored).total(plan.view("diff_dst")))])


def _combined(op: Scatter, plan: Plan, arrivals: Arrivals, type: Type = Type.REAL) -> Expr:
    assert op.combine != "overwrite"
    before, arrived = plan.load("src", type), arrivals.total(plan.view("updates"), type, op.combine)
    return select(arrivals.any, apply(op.combine, before, arrived) if op.include_src else arrived, before)


def _stored(plan: Plan, dims: Dims, value: Expr) -> View:
    view = plan.scratch(MemoryDesc(dims, plan.real))
    plan.sweep([Store(view, value.to(Type.REAL))])
    return view


def _linear_backward(op: Scatter, plan: Plan, selection: Selection) -> tuple[Expr, Expr]:
    """Like the other two, gives the gradients of `src` and of `updates`."""
    of_src, of_updates = plan.load("diff_dst"), selection.pick(plan.view("diff_dst"), Type.REAL)
    if op.combine == "add" and op.include_src:
        return of_src, of_updates
    arrivals = Arrivals(selection)
    if op.combine == "overwrite" and not op.gradient_to_all:
        of_updates = select(arrivals.is_last(), of_updates, 0)
    return select(arrivals.any, 0, of_src), of_updates


def _extreme_backward(op: Scatter, plan: Plan, selection: Selection) -> tuple[Expr, Expr]:
    arrivals, gradient = Arrivals(selection), plan.load("diff_dst")
    results = _stored(plan, selection.source, _combined(op, plan, arrivals))
    src_wins = plan.load("src").equals(load(results))
    wins = _stored(plan, selection.picked, plan.load("updates").equals(selection.pick(results, Type.REAL)))
    shares = _stored(plan, selection.source, gradient / (arrivals.total(wins) + src_wins.to(Type.REAL)))
    of_src = select(src_wins, load(shares), 0) if op.include_src else 0
    return select(arrivals.any, of_src, gradient), select(load(wins) > 0, selection.pick(shares, Type.REAL), 0)


def _product_backward(op: Scatter, plan: Plan, selection: Selection) -> tuple[Expr, Expr]:
    """Each factor gets the product of the others. Zeros are counted and replaced by 1, so nothing divides by 0."""
    arrivals, gradient, update = Arrivals(selection), plan.load("diff_dst"), plan.load("updates")
    is_zero, factor = update.equals(0).to(Type.REAL), select(update.equals(0), 1, update)
    zeros = _stored(plan, selection.source, arrivals.total(_stored(plan, selection.picked, is_zero)))
    scaled = gradient * arrivals.total(_stored(plan, selection.picked, factor), combine="mul")
    of_src = select(load(zeros) > 0, 0, scaled) if op.include_src else 0
    products = _stored(plan, selection.source, scaled * plan.load("src") if op.include_src else scaled)
    no_other_zero = selection.pick(zeros, Type.REAL).equals(is_zero)
    of_updates = select(no_other_zero, selection.pick(products, Type.REAL) / factor, 0)
    return select(arrivals.any, of_src, gradient), of_updates


_BACKWARDS = {
    "overwrite": _linear_backward,
    "add": _linear_backward,
    "mul": _product_backward,
    "max": _extreme_backward,
    "min": _extreme_backward,
}


def _selection(op: Gather | Scatter, plan: Plan) -> Selection:
    dims = plan.desc("src" if plan.forward else "diff_src").dims
    indices = [plan.view(name) for name in INDICES if plan.has(name)]
    elements = op.algorithm == "elements"
    return Selection(plan, dims, op.axis % len(dims), indices, elements=elements, wraps=op.wrap_negative)


def _pick(selection: Selection, source: View, target: View) -> None:
    type, (source, target) = moved(source, target)
    selection.plan.sweep([Store(target, selection.pick(source, type))])
