"""Splits an exported loss into terms that add up over micro-batches.

A mean over a whole batch is the sum of the micro-batches' numerators, divided by the sum of their counts. A loss may
have several means with different counts, such as one over masked tokens and one over sentences, as well as plain sums
and penalties that do not depend on the batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import getitem, mul
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_symbols, is_concrete_int

from tensorwire_engine.programs import functions as F

from ._export import Export
from ._loss_forms import Form, Head
from ._nodes import example_size, name_of, operands_of
from ._rules import RULES

aten = torch.ops.aten

Values = Mapping[Node, Any]
Formula = Callable[[Values], Any]
"""Computes an operand of `functions`, or a number, from the values of nodes."""

_MEAN, _SUM = 1, 2
"""PyTorch's codes for `reduction`."""
_SAME_VALUES = {"_to_copy", "alias", "clone", "expand", "squeeze", "unsqueeze", "view"}
_REARRANGES = _SAME_VALUES | {"permute", "select", "slice"}
_REDUCTIONS = {"amax", "amin", "linalg_vector_norm", "logsumexp", "max", "mean", "min", "prod", "std", "sum", "var"}
_EPSILON = 1e-3
"""A smaller constant that is added to a count is taken as a guard against division by 0."""
_ADDED, _PENALTY = "added", "penalty"


@dataclass(frozen=True)
class _Term:
    numerator: Formula
    count: Formula | None
    key: Hashable
    """Terms with equal keys have equal counts in every batch."""
    mean: Node | None = None
    axes: str = ""
    """Of the count. Keys may be equal only because this export has fixed a size at 1, and these then differ."""


class LossTerms:
    """The loss as a few objectives, each a numerator and its count. Each objective needs a backward pass."""

    def __init__(self, export: Export, scalings: Collection[Node] = ()) -> None:
        """`scalings` multiply or divide by a number that is known to be the same at any batch size."""
        (loss,) = export.results
        self._loss_node, self._scalings = loss, scalings
        self.nodes: dict[Node, None] = {}
        """The nodes whose values `objectives` needs."""
        self.has_guessed = False
        """Whether it took a number for the batch size, only because the export has fixed that size to match."""
        self.inexact: Node | None = None
        """A term that is no sum or mean over the rows, so that its parts do not add up to the whole batch's."""
        self._inputs = export.inputs
        self._left_out = 0
        self._of_batch, self._of_weights = set(export.inputs), set[Node]()
        for node in loss.graph.nodes:
            if not self._of_batch.isdisjoint(node.all_input_nodes):
                self._of_batch.add(node)
            if _passes_gradient(node) and (node.op == "placeholder" or self._of_weights & {*node.all_input_nodes}):
                self._of_weights.add(node)
        self._batch = next((own for own in export.inputs if _shape(own)), None)

        terms = self._split(loss) or [self._by_batch_size(loss)]
        self.sums = [own for own in terms if own.key == _ADDED]
        # A penalty is the same in each micro-batch, so any weighted mean gives it.
        self._penalties = [own for own in terms if own.key == _PENALTY]
        self._means = [own for own in terms if own.mean]
        groups: dict[Hashable, list[int]] = {}
        for place, term in enumerate(self._means):
            groups.setdefault((term.key, term.axes or term.key), []).append(place)
        heads = tuple(Head.of(own.mean, export._state) for own in self._means if own.mean)
        self.form = Form(heads, tuple(map(tuple, groups.values())) or ((),) * bool(self._penalties))

    @property
    def keys(self) -> list[int | None]:
        """For each objective, the index of the count that divides it, or None for the plain sums."""
        return [*range(len(self.form.groups)), *[None] * bool(self.sums)]

    def group_like(self, other: Form) -> None:
        """Groups the means as another export of the same loss does, if their counts allow it."""
        if self.form.groups != other.groups and (form := self.form._replace(groups=other.groups)).matches(other):
            has_all = len(form.heads) == len(other.heads) > 0
            if has_all and all(len({self._means[own].key for own in group}) == 1 for group in form.groups):
                self.form = form

    def objectives(self, values: Values) -> list[tuple[Any, Any]]:
        """The numerator and the count of each objective. The plain sums have no count."""
        found = []
        for index, group in enumerate(self.form.groups):
            terms = [self._means[own] for own in group]
            count = terms[0].count(values) if terms and terms[0].count else 1
            penalties = [_times(own.numerator(values), count) for own in self._penalties if not index]
            found.append((_total([*(own.numerator(values) for own in terms), *penalties]), count))
        if self.sums:
            found.append((_total([own.numerator(values) for own in self.sums]), None))
        return found

    def _split(self, node: Any) -> list[_Term]:
        """Splits a scalar node into terms. Terms that have no gradient are left out, unless they add up."""
        if node not in self._of_weights and (self._is_coefficient(node) or not self._is_count(node)):
            self._left_out += 1
            return []
        if node not in self._of_batch:
            return [_Term(self._scalar(node), None, _PENALTY)]
        if _shape_of(node) is None:  # as in `+ 0.5 * x.numel()`
            loss, size = self._scalar(self._loss_node), self._scalar(node)
            return [_Term(lambda values: F.full_like(loss(values), size(values)), None, _ADDED)]
        name, args = name_of(node), node.args
        if node in self._scalings:
            return self._with_coefficient(node, args[0], args[1], F.multiply if name == "mul" else F.divide)
        if name in _SAME_VALUES and _is_scalar(args[0]):
            return self._split(args[0])
        if name == "where" and _tests_for_non_finite(args[0]) and args[1] not in self._of_weights:
            return self._split(args[2])  # as in `nan_to_num`, for a micro-batch with no label
        if name == "neg":
            return self._scaled(self._split(args[0]), -1)
        if name in ("add", "sub"):
            factor = node.kwargs.get("alpha", 1) * (1 if name == "add" else -1)
            return self._split(args[0]) + self._scaled(self._split(args[1]), factor)
        if name == "mul":
            for term, factor in (args, args[::-1]):
                if self._is_coefficient(factor):
                    return self._product(node, term, factor)
                if (divisor := _inverted(factor)) is not None:
                    return self._quotient(node, term, divisor)
        elif name == "div" and not node.kwargs.get("rounding_mode"):
            return self._quotient(node, *args)
        elif name in ("mean", "sum"):
            return self._reduction(node)
        elif (operands := operands_of(node)).get("reduction") in (_MEAN, _SUM):
            return [self._loss(node, operands)]
        return [self._by_batch_size(node)]

    def _product(self, node: Node, term: Any, factor: Any) -> list[_Term]:
        is_count = isinstance(factor, int | float) and factor and self._is_fixed_count(abs(1 / factor))
        if is_count and _are_sums(terms := self._split(term)):
            return self._divided(node, self._scaled(terms, math.copysign(1, factor)), round(abs(1 / factor)))
        return self._with_coefficient(node, term, factor, F.multiply)

    def _quotient(self, node: Node, dividend: Any, divisor: Any) -> list[_Term]:
        is_count = isinstance(divisor, int | float) and self._is_fixed_count(divisor)
        if is_count and _are_sums(terms := self._split(dividend)):
            return self._divided(node, terms, divisor)
        if self._is_coefficient(divisor):
            return self._with_coefficient(node, dividend, divisor, F.divide)
        count = self._without_floor(divisor)
        if count not in self._of_weights and self._is_count(count) and _are_sums(terms := self._split(dividend)):
            return self._divided(node, terms, count)
        return [self._by_batch_size(node)]

    def _reduction(self, node: Node) -> list[_Term]:
        operand: Any = node.args[0]
        is_mean = name_of(node) == "mean"
        if name_of(operand) == "cat" and all(map(_is_scalar, parts := operand.args[0])):  # `torch.stack(losses)`
            return self._scaled([term for own in parts for term in self._split(own)], 1 / len(parts) if is_mean else 1)
        if self._is_sum_over_batch(operand):
            return [_Term(self._scalar(node), None, _ADDED)]
        if self._is_pooled(operand):
            return self._split(operand) if _is_scalar(operand) else [self._by_batch_size(node)]
        return [self._by_size(node, operand) if is_mean else _Term(self._scalar(node), None, _ADDED)]

    def _loss(self, node: Node, operands: dict[str, Any]) -> _Term:
        """The term for one of PyTorch's loss operators."""
        if operands["reduction"] == _SUM:
            return _Term(self._scalar(node), None, _ADDED)
        if node.target is not aten.cross_entropy_loss.default or operands["target"].meta["val"].is_floating_point():
            return self._by_size(node, node.args[0])
        labels, weight, ignored = operands["target"], operands["weight"], operands["ignore_index"]
        self.nodes |= dict.fromkeys(node.all_input_nodes)

        def numerator(values: Values) -> Any:  # not the mean times the count, which is NaN without any label
            summed = list((operands | {"reduction": _SUM}).values())
            return _as_scalar(RULES[node.target](*map_arg(summed, values.__getitem__)))

        def count(values: Values) -> Any:
            counts = F.not_equal(values[labels], ignored)
            if weight is None:
                return F.sum(F.convert(counts, "f32"))
            weights = F.gather(values[weight], F.where(counts, values[labels], 0), wrap_negative=False)
            return F.detach(F.sum(F.where(counts, F.convert(weights, "f32"), 0)))

        return _Term(numerator, count, (_source(labels), weight, ignored), node)

    def _by_size(self, mean: Node, operand: Any) -> _Term:
        self.nodes[operand] = None
        term = self._weighted(mean, lambda values: math.prod(values[operand].dims), str(math.prod(_shape(operand))))
        return replace(term, axes=" ".join(map(str, _shape(operand))))

    def _by_batch_size(self, node: Node) -> _Term:
        """Weights a term that is not a mean or sum, such as a ratio of sums. No weighting is exact for such a term."""
        if node in self._of_weights and not self._is_linear_in_means(node):
            self.inexact = node
        if (batch := self._batch) is None:
            return self._weighted(node, lambda values: 1, "1")
        self.nodes[batch] = None
        return self._weighted(node, lambda values: values[batch].dims[0], str(_shape(batch)[0]))

    def _weighted(self, mean: Node, count: Formula, key: Hashable) -> _Term:
        read = self._scalar(mean)
        return _Term(lambda values: _times(read(values), count(values)), count, key, mean)

    def _divided(self, mean: Node, sums: Sequence[_Term], count: Any) -> list[_Term]:
        key = count if isinstance(count, Node) and _shape_of(count) is not None else str(_value(count))
        return [_Term(own.numerator, self._scalar(count), key, mean) for own in sums]

    def _with_coefficient(self, node: Node, term: Any, coefficient: Any, apply: Callable[..., Any]) -> list[_Term]:
        """Scales a term. A trainable coefficient's gradient needs the term's full value, so no part may be left out."""
        left_out = self._left_out
        terms = self._split(term)
        if coefficient in self._of_weights and self._left_out > left_out:
            return [self._by_batch_size(node)]
        return self._scaled(terms, coefficient, apply)

    def _scaled(self, terms: Sequence[_Term], factor: Any, apply: Callable[..., Any] = F.multiply) -> list[_Term]:
        read = self._scalar(factor)

        def scaled(term: _Term) -> _Term:
            return replace(term, numerator=lambda values: apply(term.numerator(values), read(values)))

        return list(map(scaled, terms))

    def _scalar(self, value: Any) -> Formula:
        if not isinstance(value, Node):
            return lambda values: value
        self.nodes[value] = None
        return lambda values: _as_scalar(values[value])

    def _is_coefficient(self, value: Any) -> bool:
        """Whether a value is no statistic of the batch: a number, a weight, a sequence's length, or a scalar input like
        `num_items_in_batch`.
        """
        if value not in self._of_batch:
            return True
        if isinstance(size := _value(value), torch.SymInt | torch.SymFloat):
            return not self._has_batch_size(size)
        if value in self._inputs:
            return _shape_of(value) == ()
        return bool(_is_pointwise(value) and all(map(self._is_coefficient, value.all_input_nodes)))

    def _has_batch_size(self, size: torch.SymInt | torch.SymFloat) -> bool:
        """Whether the batch size is part of this size, as it is taken to be of every size in a batch of one."""
        firsts = [own for node in self._inputs for own in _shape(node)[:1]]
        if not free_symbols(firsts).isdisjoint(free_symbols(size)):
            return True
        rows = _shape(self._batch)[0]
        return self._guess(is_concrete_int(rows) and size.node.expr.as_content_primitive()[0] % int(rows) == 0)

    def _guess(self, is_batch_size: bool) -> bool:
        self.has_guessed |= is_batch_size
        return is_batch_size

    def _is_count(self, value: Any) -> bool:
        """Whether a value adds up over micro-batches: a size, or a sum such as that of a mask."""
        if _shape_of(value) is None or name_of(value) == "sum":
            return True
        batch_operands = [own for own in value.all_input_nodes if own in self._of_batch]
        is_linear = name_of(value) in {*_SAME_VALUES, "mul"} and len(batch_operands) == 1
        return is_linear and self._is_count(batch_operands[0])

    def _without_floor(self, count: Any) -> Any:
        """The count in `count.clamp(min=1)`, `torch.maximum(count, one)` or `count + 1e-8`."""
        name, operands = name_of(count), operands_of(count)
        is_clamped = name in ("clamp", "clamp_min") and operands.get("max") is None
        is_clamped |= name == "maximum" and operands["other"] not in self._of_batch
        is_shifted = name == "add" and isinstance(operands["other"], float) and 0 < operands["other"] < _EPSILON
        if is_clamped or is_shifted or name in _SAME_VALUES:
            return self._without_floor(count.args[0])
        return count

    def _is_fixed_count(self, number: float) -> bool:
        """Whether a number may have come from the batch size, which `len(x)` or a batch of one fixes in an export."""
        if self._batch is None:
            return False
        size = example_size(_shape(self._batch)[0])
        if not any(is_concrete_int(own) and int(own) == size for node in self._inputs for own in _shape(node)[:1]):
            return False
        if not math.isclose(number, round(number)) or number < 1:
            return False
        if size > 1:
            return self._guess(round(number) % size == 0)
        fixed = ([int(own) for own in _shape(node) if is_concrete_int(own)] for node in self._inputs)
        return self._guess(any(round(number) in accumulate(sizes, mul) for sizes in fixed))

    def _is_linear_in_means(self, node: Node) -> bool:
        """Whether weighting by the batch size is exact for it, as for `x.mean(0).sum()`."""
        name, operands = name_of(node), [own for own in node.all_input_nodes if own in self._of_batch]
        if name in ("mean", "sum") and operands and not self._is_pooled(operands[0]):
            return name == "mean"
        is_scaled = len(operands) == 1 and (name == "mul" or (name == "div" and node.args[1] not in operands))
        is_linear = is_scaled or name in {*_REARRANGES, "add", "mean", "neg", "sub", "sum"}
        return node not in self._of_batch or (is_linear and all(map(self._is_linear_in_means, operands)))

    def _is_sum_over_batch(self, node: Node) -> bool:
        """Whether the node is like `losses.sum(0)`, whose elements each add up over micro-batches."""
        return name_of(node) == "sum" and self._reduces_batch(node) and not self._is_pooled(node.all_input_nodes[0])

    def _reduces_batch(self, node: Node) -> bool:
        """Where the export has fixed the batch size, the batch is taken to be axis 0."""
        if name_of(node) not in _REDUCTIONS or _is_pointwise(node):
            return False
        shape, axes = _shape(node.args[0]), operands_of(node).get("dim")
        if not shape or axes in (None, []):
            return True
        axes = [axis % len(shape) for axis in ([axes] if isinstance(axes, int) else axes)]
        size = _shape(self._batch)[0] if self._batch else 1
        if is_concrete_int(size):
            return 0 in axes and is_concrete_int(shape[0]) and int(shape[0]) == int(size)
        return not free_symbols(size).isdisjoint(free_symbols([shape[axis] for axis in axes]))

    def _is_pooled(self, node: Node) -> bool:
        """Whether the node's elements already mix the samples of the batch, as a Dice score for each class does."""
        if self._batch and has_free_symbols(_shape(self._batch)[0]) and not has_free_symbols(_shape(node)):
            return True
        pending, seen = [node], set()
        while pending:
            if (own := pending.pop()) in seen or own not in self._of_batch:
                continue
            seen.add(own)
            name, operands = name_of(own), operands_of(own)
            if not isinstance(_value(own), torch.Tensor | tuple | list) or operands.get("reduction") in (_MEAN, _SUM):
                return True
            if self._reduces_batch(own):
                return True
            divisor = own.args[1] if name == "div" and own not in self._scalings else None
            if isinstance(divisor, int | float) and self._is_fixed_count(divisor):
                return True
            if name in _REDUCTIONS or name in _REARRANGES or own.target is getitem:
                pending.append(own.all_input_nodes[0])
            elif _is_pointwise(own):
                pending += own.all_input_nodes
        return False


def _are_sums(terms: Sequence[_Term]) -> bool:
    return bool(terms) and all(term.key == _ADDED for term in terms)


def _tests_for_non_finite(node: Any) -> bool:
    return name_of(node) in ("isnan", "isinf") or (name_of(node) == "eq" and node.args[1] in (math.inf, -math.inf))


def _inverted(node: Any) -> Any:
    """The `x` in `1 / x`, or None."""
    if not isinstance(node, Node):
        return None
    if name_of(node) == "mul" and node.args[1] == 1:
        return _inverted(node.args[0])
    return node.args[0] if name_of(node) == "reciprocal" else None


def _source(node: Any) -> Any:
    return _source(node.args[0]) if name_of(node) in _SAME_VALUES - {"expand"} else node


def _passes_gradient(node: Node) -> bool:
    value = node.meta.get("val")
    if node.op == "placeholder":
        return isinstance(value, torch.Tensor) and value.requires_grad
    is_floating = isinstance(value, tuple | list) or (isinstance(value, torch.Tensor) and value.is_floating_point())
    return is_floating and name_of(node) != "detach" and not name_of(node).endswith("_like")


def _is_pointwise(node: Node) -> bool:
    return name_of(node) in _SAME_VALUES or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _value(value: Any) -> Any:
    return value.meta["val"] if isinstance(value, Node) else value


def _shape_of(node: Any) -> tuple[Any, ...] | None:
    """The node's shape, or None if it is a number, such as a size."""
    return tuple(value.shape) if isinstance(value := _value(node), torch.Tensor) else None


def _shape(node: Any) -> tuple[Any, ...]:
    return _shape_of(node) or ()


def _is_scalar(node: Any) -> bool:
    return all(is_concrete_int(size) and int(size) == 1 for size in _shape(node))


def _as_scalar(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    is_wide = value.dtype.is_floating and value.dtype.numpy.itemsize >= 4
    return F.reshape(value if is_wide else F.convert(value, "f32"), ())


def _times(value: Any, factor: Any) -> Any:
    return value if isinstance(factor, int | float) and factor == 1 else F.multiply(value, factor)


def _total(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else F.add(_total(values[:-1]), values[-1])
