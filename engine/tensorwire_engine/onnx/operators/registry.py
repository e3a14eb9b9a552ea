"""Each ONNX operator is a Python function, whose signature says what the importer supports.

- Positional parameters are the inputs. One that is not annotated as a `Value` *decides* dims or a branch, and arrives
  as a number, a list or an array. If the device computes it, the model is cut there: see `stages.py`. Such a parameter
  also takes the attribute of its name, as older opsets have it.
- Keyword parameters are the attributes, with ONNX's defaults. A `Literal` lists the supported values.
- `version` is the opset in which the operator last changed, and `outputs` the number of the node's outputs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ...core.cached import cached_property
from ...core.dtypes import Array
from ...core.errors import brief
from ..structure import Node
from ..values import Value

Function = TypeVar("Function", bound=Callable[..., Any])

ANY_NUMBER = 2**31
COUNTING = " (its count)"
"""Ends the `op_type` of a node that runs a `counter`."""


class Operator:
    def __init__(self, function: Callable[..., Any], results: int) -> None:
        self.function = function
        self._results = results

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def input_names(self) -> list[str]:
        return [name for name, own in self.parameters.items() if own.kind < own.VAR_POSITIONAL]

    def unsupported_features(self, node: Node) -> Iterator[str]:
        """Describes each attribute, input and output of the node that is not supported."""
        for name, value in node.attributes.items():
            hint = self._hints.get(name)
            if name not in self.parameters or (get_origin(hint) is Literal and value not in get_args(hint)):
                yield f"with {name} = {brief(value)}"
        kinds = [own.kind for own in self.parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL not in kinds and len(node.inputs) > len(self.input_names):
            yield f"with {len(node.inputs)} inputs"
        if len(node.outputs) > self._results:
            yield f"with {len(node.outputs)} outputs"

    def __call__(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        args = [
            _elements(value, self._by_value[place]) if place in self._by_value and value else value
            for place, value in enumerate(inputs)
        ]
        facts = {"version": node.version, "outputs": len(node.outputs)}
        results = self.function(*args, **node.attributes, **{k: v for k, v in facts.items() if k in self.parameters})
        return results if self._results > 1 else [results]

    @cached_property
    def _hints(self) -> dict[str, Any]:
        """The parameters' annotations, without `| None`."""
        hints = get_type_hints(self.function)
        unions = (Union, UnionType)
        return {name: get_args(hint)[0] if get_origin(hint) in unions else hint for name, hint in hints.items()}

    @cached_property
    def _by_value(self) -> dict[int, Any]:
        hints = (self._hints.get(name, Value) for name in self.input_names)
        return {place: hint for place, hint in enumerate(hints) if hint not in (Value, list[Value], Any)}


OPERATORS: dict[str, Operator] = {}
COUNTERS: dict[str, Operator] = {}
_SUPERSEDED: dict[str, tuple[int, Operator]] = {}


def operator(*names: str, results: int = 1, before: int | None = None) -> Callable[[Function], Function]:
    """Registers a function. With more than one result, it returns a sequence.

    With `before`, it serves only the opsets below that one, in which the operator meant something else.
    """

    def register(function: Function) -> Function:
        if before:
            _SUPERSEDED.update(dict.fromkeys(names, (before, Operator(function, results))))
        else:
            OPERATORS.update(dict.fromkeys(names, Operator(function, results)))
        return function

    return register


def counter(name: str) -> Callable[[Function], Function]:
    """Registers the first half of an operator whose results have a size that depends on its inputs' elements.

    The function takes the node's inputs and attributes. It returns that size, as a `Value`, and a list of the values
    that the second half needs. The second half is the `operator` of the same name. It takes the size as an `int`, that
    list, and the attributes that it names.
    """

    def register(function: Function) -> Function:
        COUNTERS[name] = Operator(function, 2)
        return function

    return register


def operator_for(op_type: str, version: int) -> Operator | None:
    if op_type.endswith(COUNTING):
        return COUNTERS[op_type.removesuffix(COUNTING)]
    before, older = _SUPERSEDED.get(op_type, (0, None))
    return older if version < before else OPERATORS.get(op_type)


def deciding_places(node: Node) -> list[int]:
    """Of the node's inputs whose elements must be known before it is lowered."""
    operator = operator_for(node.op_type, node.version)
    return [place for place, name in enumerate(node.inputs) if name and operator and place in operator._by_value]


def deciding_names(node: Node) -> list[str]:
    return [node.inputs[place] for place in deciding_places(node)]


def _elements(value: Value, hint: Any) -> Any:
    assert value.known is not None
    if hint == Array:
        return value.known
    if get_origin(hint) is list:
        return value.known.ravel().tolist()
    return int(value.known.item()) if hint is int else value.known.item()
