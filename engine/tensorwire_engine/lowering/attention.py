"""Attention in blocks of whole rows of scores, which pass through a scratchpad that is linear in the sequence length.

Every view is `[N, H/G, G, rows, columns]`, with the heads that share a key split off, so that a group is one product.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from ..compiler.attention import PRODUCT, FusedAttention
from ..compiler.builder import Plan
from ..compiler.device import Declined
from ..compiler.expression import (
    Expr,
    Type,
    constant,
    coordinate,
    dot,
    exp,
    largest,
    load,
    log,
    maximum,
    parameter,
    select,
    total,
)
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.cached import cached_property
from ..core.dtypes import DType
from ..core.layout import Dims
from ..core.memory import MemoryDesc
from ..primitives.kinds.attention import Attention, default_scale
from .attributes import Dropout, dropout_terms
from .plain_views import plain_views

_MOST_SCORES = 2**24
"""In a block, unless the fewest queries of one group of heads have more, or the blocks would be too many."""
_MANY_BLOCKS, _MOST_GROWTH = 512, 8  # each block takes time to build, so past this many they grow instead
_FEWEST_QUERIES = 128  # a product with fewer rows spends its time on reading the keys
_CAUSAL_BLOCKS = 8  # they compute 9/16 of the scores
_VECTOR = 8  # elements of 16 bits

_QUERY, _KEY, _INNER, _GROUP_AND_QUERY = 3, 4, (5,), (5, 6)
_INPUTS = ("query", "key", "value", "mask")
_MAY_BE_WIDE = ("mask", "diff_mask", "workspace")


class _Block(NamedTuple):
    """A box of the scores. It holds every key that its queries may see."""

    starts: Dims
    dims: Dims

    def scores(self, view: View) -> View:
        return self._share(view, range(5))

    def queries(self, view: View) -> View:
        return self._share(view, range(4))

    def keys(self, view: View) -> View:
        return self._share(view, range(2)).sliced(3, 0, self.dims[_KEY])

    def position(self, steps: dict[int, int]) -> Expr:
        """Σ step · index along these axes of all the scores."""
        start = sum(self.starts[axis] * step for axis, step in steps.items())
        return coordinate({axis: (self.dims[axis], step) for axis, step in steps.items()}, start)

    def _share(self, view: View, axes: range) -> View:
        for axis in axes:
            view = view.sliced(axis, self.starts[axis], self.dims[axis])
        return view


def _blocks(dims: Dims, causal: bool) -> Iterator[_Block]:
    """Cuts the queries only as far as products stay efficient, and then the samples and the heads."""
    samples, heads, group, queries, keys = dims
    if not math.prod(dims[:_KEY]):
        return
    row = group * max(min(keys, queries) if causal else keys, 1)
    scores = min(max(samples * heads * queries * row // _MANY_BLOCKS, _MOST_SCORES), _MOST_GROWTH * _MOST_SCORES)
    rows = scores // (samples * heads * row)
    if causal:
        rows = min(rows, queries // _CAUSAL_BLOCKS)
    if rows < queries:
        rows = max(rows // _FEWEST_QUERIES, 1) * _FEWEST_QUERIES
    groups = max(scores // (min(rows, queries) * row), 1)
    shape = (max(groups // heads, 1), groups, group, rows)
    for starts in itertools.product(*(range(0, dim, size) for dim, size in zip(dims[:_KEY], shape, strict=True))):
        sizes = [min(size, dim - start) for size, dim, start in zip(shape, dims[:_KEY], starts, strict=True)]
        seen = min(keys, starts[_QUERY] + sizes[_QUERY]) if causal else keys
        yield _Block((*starts, 0), (*sizes, seen))


def _pairs(of_queries: View, of_keys: View) -> Expr:
    """`[L, E]` and `[S, E]` give `[L, S]`."""
    return dot(load(of_queries.placed([0, 1, 2, 3, 5])), load(of_keys.placed([0, 1, 2, 4, 5])))


def _over_keys(weights: View, of_keys: View) -> Expr:
    """`[L, S]` and `[S, E]` give `[L, E]`."""
    return dot(load(weights.placed([0, 1, 2, 3, 5])), load(of_keys.placed([0, 1, 2, 5, 4])))


def _over_queries(weights: View, of_queries: View) -> Expr:
    """`[G, L, S]` and `[G, L, E]` give `[S, E]`."""
    return dot(load(weights.placed([0, 1, 5, 6, 3])), load(of_queries.placed([0, 1, 5, 6, 4])))


_Add = Callable[[_Block, Expr, Dims], None]


@contextmanager
def _summed(plan: Plan, target: View, blocks: list[_Block], share: Callable[[_Block, View], View]) -> Iterator[_Add]:
    """Yields a function that adds a block's term, reduced over some axes, to its share of `target`. Rounds once."""
    shares = [share(block, target) for block in blocks]
    if len({own.offset for own in shares}) == len(shares) and sum(own.elements for own in shares) == target.elements:
        yield lambda block, term, over: plan.sweep([Store(share(block, target), term)], over)  # each has one term
        return
    sums = plan.scratch(MemoryDesc(target.dims, plan.real))

    def add(block: _Block, term: Expr, over: Dims) -> None:
        own = share(block, sums)
        with plan.scope():
            grown = plan.scratch(MemoryDesc(own.dims, plan.real))  # no sweep may read what it writes
            plan.sweep([Store(grown, load(own) + term)], over)
            plan.sweep([Store(own, load(grown))])

    plan.sweep([Store(sums, constant(0))])
    yield add
    plan.sweep([Store(target, load(sums))])


def fused(op: Attention, plan: Plan) -> None:
    if plan.has("diff_mask"):
        raise Declined("the gradient of a mask needs the scores in memory")
    if plan.real is DType.F64:
        raise Declined("it has an f64 tensor")
    with _views(plan, "dst") as views:
        _Attention(op, plan, views).fused()


def in_blocks(op: Attention, plan: Plan) -> None:
    with _views(plan) as views:
        attention = _Attention(op, plan, views)
        (attention.forward if plan.forward else attention.backward)()


def _views(plan: Plan, *backward_also_reads: str) -> AbstractContextManager[dict[str, View]]:
    if plan.forward:
        return plain_views(plan, _INPUTS, ["dst", "workspace"])
    reads = [*_INPUTS, "workspace", "diff_dst", *backward_also_reads]
    return plain_views(plan, reads, [f"diff_{name}" for name in _INPUTS])


class _Attention:
    def __init__(self, op: Attention, plan: Plan, views: dict[str, View]) -> None:
        self._op, self._plan = op, plan
        (samples, heads, queries, width), (_, key_heads, keys, _) = views["query"].dims, views["key"].dims
        group = heads // max(key_heads, 1)
        self._views = {
            name: view.expanded(2) if name.endswith(("key", "value")) else view.split(1, key_heads, group)
            for name, view in views.items()
        }
        self._dims = (samples, key_heads, group, queries, keys)
        self._scale = parameter(default_scale(width) if op.scale is None else op.scale)

    @cached_property
    def _blocks(self) -> list[_Block]:
        return list(_blocks(self._dims, self._op.causal))

    @cached_property
    def _factor_dtype(self) -> DType:
        """Of the probabilities and the scores' gradients as operands. Tensor cores need that of the other operand."""
        dtype, *others = {view.dtype for name, view in self._views.items() if name not in _MAY_BE_WIDE}
        multiply_adds = math.prod(self._dims) * self._views["value"].dims[-1]
        return dtype if not others and self._plan.has_cores_for(dtype, multiply_adds) else self._plan.real

    def fused(self) -> None:
        op, plan, views, everything = self._op, self._plan, dict(self._views), _Block((0,) * 5, self._dims)
        if not all(view.elements for view in views.values()):
            raise Declined("a tensor is empty")
        if not plan.forward:
            views["row_terms"] = plan.scratch(MemoryDesc([*self._dims[:_KEY], 4]))
            workspace, upstream = views.pop("workspace"), total(load(views.pop("dst")) * load(views["diff_dst"]))
        # Without a formula the kernel scales late, which keeps the order of scores only under a positive scale.
        is_plain = views.pop("mask", None) is None and self._scale.data > 0
        score = None if is_plain else self._masked(everything, self._scale * PRODUCT)
        dropout = dropout_terms(plan) if op.use_dropout else {}
        job = FusedAttention(self._dims, views, self._scale.data, op.causal, score, dropout)
        with plan.attending(job):
            if not plan.forward:
                terms = [load(workspace.at(4, 0)), load(workspace.at(4, 1)), upstream]
                plan.sweep([Store(views["row_terms"].at(4, index), term) for index, term in enumerate(terms)], over=[4])

    def forward(self) -> None:
        plan, views = self._plan, self._views
        for block in self._blocks:
            with plan.scope():
                scores, weights = self._scratch(block, plan.real), self._scratch(block, self._factor_dtype)
                plan.sweep([Store(scores, self._score(block))], over=_INNER)
                score = load(scores)
                top = largest(score)
                top = select(top.equals(-math.inf), 0, top)
                weight = exp(score - top)
                mass = maximum(total(weight), 1)  # the top score adds 1, so this changes only a row that is all masked
                p = weight * (1 / mass)
                stores = [Store(weights, *self._dropped(block, p))]
                if plan.has("workspace"):
                    stores += map(Store, self._log_sum_exp(block), (top, log(mass)))
                plan.sweep(stores, over=[_KEY])
                value = _over_keys(weights, block.keys(views["value"]))
                plan.sweep([Store(block.queries(views["dst"]), value)], over=_INNER)

    def backward(self) -> None:
        plan, views, scale = self._plan, self._views, self._scale
        shares = {"diff_key": _Block.keys, "diff_value": _Block.keys, "diff_mask": _Block.scores}
        with ExitStack() as stack:
            add = {
                name: stack.enter_context(_summed(plan, views[name], self._blocks, share))
                for name, share in shares.items()
                if name in views
            }
            for block in self._blocks:
                with plan.scope():
                    weights, diff_scores = self._weights_and_diff_scores(block)
                    diff_query = scale * _over_keys(diff_scores, block.keys(views["key"]))
                    plan.sweep([Store(block.queries(views["diff_query"]), diff_query)], over=_INNER)
                    diff_key = scale * _over_queries(diff_scores, block.queries(views["query"]))
                    add["diff_key"](block, diff_key, _GROUP_AND_QUERY)
                    add["diff_value"](block, _over_queries(weights, block.queries(views["diff_dst"])), _GROUP_AND_QUERY)
                    if "diff_mask" in add:
                        shared = tuple(axis for axis, dim in enumerate(views["mask"].dims) if dim == 1)
                        add["diff_mask"](block, total(load(diff_scores)) if shared else load(diff_scores), shared)

    def _weights_and_diff_scores(self, block: _Block) -> tuple[View, View]:
        """The weights are the probabilities after dropout."""
        plan, views = self._plan, self._views
        weights, diff_weights = (self._scratch(block, plan.real) for _ in range(2))
        diff_scores = self._scratch(block, self._factor_dtype)
        top, rest = map(load, self._log_sum_exp(block))
        plan.sweep([Store(weights, exp(self._score(block) - top - rest))], over=_INNER)
        upstream = _pairs(block.queries(views["diff_dst"]), block.keys(views["value"]))
        plan.sweep([Store(diff_weights, upstream)], over=_INNER)
        p, stores = load(weights), []
        dropped, diff_p = self._dropped(block, p, load(diff_weights))
        if self._op.use_dropout or self._factor_dtype is not plan.real:
            weights = self._scratch(block, self._factor_dtype)
            stores.append(Store(weights, dropped))
        # This sum is also that of dst · diff_dst, but dst may have been rounded.
        plan.sweep([Store(diff_scores, p * (diff_p - total(p * diff_p))), *stores], over=[_KEY])
        return weights, diff_scores

    def _score(self, block: _Block) -> Expr:
        product = _pairs(block.queries(self._views["query"]), block.keys(self._views["key"]))
        score = self._masked(block, self._scale * product)
        if self._op.causal:
            score = select(block.position({_KEY: 1}) <= block.position({_QUERY: 1}), score, -math.inf)
        return score

    def _masked(self, block: _Block, score: Expr) -> Expr:
        if "mask" not in self._views:
            return score
        mask = block.scores(self._views["mask"])
        return score + load(mask) if mask.dtype.is_floating else select(load(mask, Type.TRUTH), score, -math.inf)

    def _dropped(self, block: _Block, *values: Expr) -> list[Expr]:
        """The values after one draw of dropout."""
        if not self._op.use_dropout:
            return list(values)
        index = block.position({axis: math.prod(self._dims[axis + 1 :]) for axis in range(5)})
        dropout = Dropout.draw(self._plan, index)
        return [dropout(value) for value in values]

    def _log_sum_exp(self, block: _Block) -> list[View]:
        """Its two terms."""
        return [block.queries(self._views["workspace"]).at(4, term) for term in range(2)]

    def _scratch(self, block: _Block, dtype: DType) -> View:
        """Rows of 16-bit numbers are aligned for the tensor cores' vector loads."""
        *rows, keys = block.dims
        pitch = keys if dtype is self._plan.real else -(-keys // _VECTOR) * _VECTOR
        return self._plan.scratch(MemoryDesc([*rows, pitch], dtype)).sliced(_KEY, 0, keys)
