"""A model, and the program that it comes to for inputs of given dims."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..core.dtypes import Array
from ..core.errors import InvalidArguments, LimitExceeded, TensorwireError, brief
from ..core.layout import Dims
from ..core.memory import MemoryDesc
from ..programs.model import Program
from .folding import MOST_FOLDED
from .operators import OPERATORS
from .patterns import fused
from .structure import Graph, Node, Port
from .values import Origin, Value, Writer, known

ComputeDType = Literal["bf16", "f16"] | None

_TRIAL_SIZE = 32


class Lowered(NamedTuple):
    """A program, and what each of its arguments stands for."""

    program: Program
    inputs: dict[str, str]
    """The model's inputs, less those that it does not read."""
    constants: dict[str, Array]
    """Among one model's programs, equal names have equal values."""
    outputs: dict[str, str]
    output_dims: dict[str, Dims]
    """By the model's names."""


@dataclass(frozen=True)
class Model:
    graph: Graph
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    weights: Mapping[str, Array]
    """The large constants, under the names that its programs give them."""
    deciding: Sequence[str]
    """The inputs whose elements decide dims or branches, so that each of their values has its own program."""

    def check_names(self, names: Collection[str]) -> None:
        if unknown := [name for name in names if name not in self.inputs]:
            raise InvalidArguments(f"the model has no input {brief(unknown[0])}; it takes {brief(list(self.inputs))}")
        if missing := [name for name in self.inputs if name not in names]:
            raise InvalidArguments(f"the model also needs {', '.join(map(brief, missing))}")

    def key(self, dims: Mapping[str, Dims], arrays: Mapping[str, Array]) -> Hashable:
        """Equal for inputs that have one program. `arrays` need hold only those that are `deciding`."""
        for name in self.deciding:
            if arrays[name].size > MOST_FOLDED:
                raise InvalidArguments(f"{brief(name)} decides dims, so it may have at most {MOST_FOLDED:,} elements")
        return tuple(dims[name] for name in self.inputs), tuple(arrays[name].tobytes() for name in self.deciding)

    def try_out(self) -> None:
        """Imports it for made-up sizes, so that what only an import shows need not wait for the first call."""
        dims = {name: port.dims for name, port in self.inputs.items() if port.dims is not None}
        if len(dims) < len(self.inputs) or self.deciding:
            return
        tried = {name: tuple(_TRIAL_SIZE if isinstance(size, str) else size for size in dims[name]) for name in dims}
        with suppress(*[] if tried == dims else [InvalidArguments, LimitExceeded]):  # the sizes may be at fault
            self.lower(tried, {})

    def lower(
        self, dims: Mapping[str, Dims], arrays: Mapping[str, Array], compute_dtype: ComputeDType = None
    ) -> Lowered:
        values, inputs = {}, {}
        for place, (name, port) in enumerate(self.inputs.items()):
            with blaming(name):
                port._check(dims[name])
            if name in self.deciding:
                values[name] = known(arrays[name].copy(), port.dtype)
            else:
                values[name], inputs[f"x{place}"] = Value(MemoryDesc(dims[name], port.dtype), name=f"x{place}"), name
        results, writer = _evaluate(self.graph, values), Writer()
        outputs = {f"y{place}": name for place, name in enumerate(self.outputs)}
        symbols = dict(zip(outputs, writer.write(results), strict=True))
        return Lowered(
            writer.builder.program(symbols, compute_dtype=compute_dtype),
            {argument: name for argument, name in inputs.items() if argument in writer.builder.inputs},
            writer.constants,
            outputs,
            {name: value.dims for name, value in zip(self.outputs, results, strict=True)},
        )


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Names the input in the errors within."""
    try:
        yield
    except TensorwireError as error:
        raise error._copy(detail=f"the input {brief(name)}: {error.detail}") from None


def _evaluate(graph: Graph, around: MutableMapping[str, Any]) -> list[Value]:
    values = ChainMap(dict(graph.constants), around)
    for node in graph.nodes:
        try:
            values.update(zip(node.outputs, _results(node, values), strict=False))
        except TensorwireError as error:
            raise error._copy(detail=f"{_place(node)}: {error.detail}", argument=None) from None
        except (ValueError, LookupError, ArithmeticError, TypeError) as error:  # dims or attributes that do not fit
            given = [list(values[name].dims) for name in node.inputs if isinstance(values.get(name), Value)]
            raise InvalidArguments(f"{_place(node)} cannot take inputs of dims {brief(given)}: {error}") from None
    return [values[name] for name in graph.outputs]


def _results(node: Node, values: MutableMapping[str, Any]) -> Sequence[Any]:
    inputs = [values[name] if name else None for name in node.inputs]
    first, *rest = OPERATORS[node.op_type](node, inputs)
    if isinstance(first, Graph):
        return _evaluate(first, values)
    if isinstance(first, Value) and first.call and not first.origin:
        first.origin = Origin(node.op_type, inputs, node.attributes)
        first = fused(first)
    return [first, *rest]


def _place(node: Node) -> str:
    return f"{node.op_type} {brief(node.name or node.outputs[-1])}"
