"""Each ONNX operator is a Python function, whose signature says what the importer supports.

- Positional parameters are the inputs. One that is not annotated as a `Value` must be known at import, and arrives as a
  number, a list or an array. It also takes the attribute of its name, as older opsets have it.
- Keyword parameters are the attributes, with ONNX's defaults. A `Literal` lists the supported values.
- `version` is the opset in which the operator last changed, and `outputs` the number of the node's outputs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ...core.dtypes import Array
from ...core.errors import Unimplemented, brief
from ..structure import Node
from ..values import Value

Function = TypeVar("Function", bound=Callable[..., Any])

ANY_NUMBER = 2**31


class Operator:
    def __init__(self, function: Callable[..., Any], results: int) -> None:
        self.function = function
        self._results = results

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def obstacles(self, node: Node) -> Iterator[str]:
        """Describes each attribute and output of the node that is not supported."""
        for name, value in node.attributes.items():
            hint = self._hints.get(name)
            if name not in self.parameters or (get_origin(hint) is Literal and value not in get_args(hint)):
                yield f"with {name} = {brief(value)}"
        if len(node.outputs) > self._results:
            yield f"with {len(node.outputs)} outputs"

    def deciding_inputs(self, node: Node) -> list[str]:
        """The names of the inputs whose elements must be known at import."""
        return [name for place, name in enumerate(node.inputs) if name and place in self._by_value]

    def __call__(self, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
        args = [
            _elements(name, value, self._by_value[place]) if place in self._by_value and value else value
            for place, (name, value) in enumerate(zip(node.inputs, inputs, strict=True))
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
        hints = (self._hints.get(name, Value) for name, own in self.parameters.items() if own.kind < own.VAR_POSITIONAL)
        return {place: hint for place, hint in enumerate(hints) if hint not in (Value, list[Value])}


OPERATORS: dict[str, Operator] = {}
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


def operator_for(op_type: str, version: int) -> Operator | None:
    before, older = _SUPERSEDED.get(op_type, (0, None))
    return older if version < before else OPERATORS.get(op_type)


def _elements(name: str, value: Value, hint: Any) -> Any:
    if value.known is None:
        raise Unimplemented(f"{brief(name)} decides dims, but cannot be computed at import")
    if hint == Array:
        return value.known
    if get_origin(hint) is list:
        return value.known.ravel().tolist()
    return int(value.known.item()) if hint is int else value.known.item()
