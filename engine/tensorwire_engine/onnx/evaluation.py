"""Lowers a graph's nodes to values, as far as the elements that decide dims and branches are known."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

from ..core.errors import InvalidArguments, TensorwireError, brief
from .folding import MOST_FOLDED
from .operators import OPERATORS, deciding_names, operator_for
from .patterns import fused
from .shape_arithmetic import computed, is_shape_arithmetic
from .structure import Graph, Node
from .values import Origin, Value, known

Values = MutableMapping[str, Any]
"""By name: a `Value`, a list of them for a sequence, or None for an empty optional."""
Lower = Callable[[Node, list[Any]], Sequence[Any]]
"""Gives a node's results for its inputs. Those of an `If` or a `Loop` are the subgraph that is to run."""


class Unfinished(NamedTuple):
    """The nodes that could not be lowered yet, and why."""

    waiting: list[Node]
    """They need one of the `undecided` values, or the result of a node that is not lowered."""
    undecided: dict[str, None]
    """The values that the device computes, and whose elements decide dims or a branch."""
    control: list[Node]
    """The loops that are ready to run, and the `If`s whose chosen branch is more than one program."""


def evaluate(nodes: Iterable[Node], values: Values, lower: Lower | None = None) -> Unfinished:
    """Adds the results of every node that can be lowered to `values`."""
    rest, missing = Unfinished([], {}, []), set[str]()
    for node in nodes:
        deciding = (name for name in deciding_names(node) if name not in missing)
        undecided = [name for name in deciding if values[name].known is None]
        if undecided or (missing and not missing.isdisjoint(node.reads)):
            rest.undecided.update(dict.fromkeys(undecided))
            rest.waiting.append(node)
        elif (results := _evaluated(node, values, lower or results_of)) is None:
            rest.control.append(node)
        else:
            values.update(zip(node.outputs, results, strict=False))
            continue
        missing.update(node.outputs)
    return rest


def _evaluated(node: Node, values: Values, lower: Lower) -> Sequence[Any] | None:
    """None if the node has a subgraph that cannot be inlined."""
    results = lower(node, [values[name] if name else None for name in node.inputs])
    if not isinstance(branch := results[0], Graph):
        return results
    inner = ChainMap(dict(branch.constants), values)
    if node.op_type != "If" or any(evaluate(branch.nodes, inner, lower)):
        return None
    return [inner[name] for name in branch.outputs]


def results_of(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    """An error names the node."""
    try:
        return _folded(node, inputs) or _lowered(node, inputs)
    except TensorwireError as error:
        raise error._copy(detail=f"{node}: {error.detail}", argument=None) from None
    except (ValueError, LookupError, ArithmeticError, TypeError) as error:  # dims or attributes that do not fit
        given = [list(value.dims) for value in inputs if isinstance(value, Value)]
        raise InvalidArguments(f"{node} cannot take inputs of dims {brief(given)}: {error}") from None


def _folded(node: Node, inputs: Sequence[Any]) -> list[Value] | None:
    if not is_shape_arithmetic(node) or not all(type(own) is Value and own.known is not None for own in inputs):
        return None
    if node.op_type not in ("Gather", "Slice") and any(value.known.size > MOST_FOLDED for value in inputs):
        return None
    array = computed(node, [value.known for value in inputs])
    return [known(array.copy())] if array is not None and array.size <= MOST_FOLDED else None


def _lowered(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    operator = operator_for(node.op_type, node.version)
    assert operator, "the model was checked when it was read"
    first, *rest = operator(node, inputs)
    if isinstance(first, Value) and first.call and not first.origin and _has_current_meaning(node):
        first.origin = Origin(node.op_type, inputs, node.attributes)
        first = fused(first)
    return [first, *rest]


def _has_current_meaning(node: Node) -> bool:
    """The patterns would misread a node that broadcasts as opset 6 did."""
    return "axis" not in node.attributes or operator_for(node.op_type, node.version) is OPERATORS.get(node.op_type)
