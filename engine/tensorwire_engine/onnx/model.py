"""An imported model, which is lowered to one program for each set of input dims."""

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
from .operators import OPERATORS, operator_for
from .patterns import fused
from .structure import Graph, Node, Port
from .values import Origin, Value, Writer, collecting_checks, known

ComputeDType = Literal["bf16", "f16"] | None

_TRIAL_SIZE = 32


class Lowered(NamedTuple):
    """A program, and what each of its arguments stands for."""

    program: Program
    inputs: dict[str, str]
    """The model's inputs, less those that it does not read."""
    constants: dict[str, Array]
    """A name stands for the same array in all of a model's programs, so they can share one upload."""
    outputs: dict[str, str]
    output_dims: dict[str, Dims]
    """Keyed by the model's output names."""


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
        """Equal for inputs that share a program. `arrays` need hold only those that are `deciding`."""
        for name in self.deciding:
            if arrays[name].size > MOST_FOLDED:
                raise InvalidArguments(f"{brief(name)} decides dims, so it may have at most {MOST_FOLDED:,} elements")
        return tuple(dims[name] for name in self.inputs), tuple(arrays[name].tobytes() for name in self.deciding)

    def try_out(self) -> None:
        """Lowers the model for trial sizes, so that most errors show when it is loaded and not at the first call."""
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
        with collecting_checks() as checks:
            results, writer = _evaluate(self.graph, values), Writer()
        outputs = {f"y{place}": name for place, name in enumerate(self.outputs)}
        symbols = dict(zip(outputs, writer.write(results, checks), strict=True))
        return Lowered(
            writer.builder.program(symbols, compute_dtype=compute_dtype),
            {argument: name for argument, name in inputs.items() if argument in writer.builder.inputs},
            writer.constants,
            outputs,
            {name: value.dims for name, value in zip(self.outputs, results, strict=True)},
        )


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts the input's name in front of any error that is raised inside."""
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
    operator = operator_for(node.op_type, node.version)
    assert operator, "the model was checked when it was read"
    first, *rest = operator(node, inputs)
    if isinstance(first, Graph):
        return _evaluate(first, values)
    if isinstance(first, Value) and first.call and not first.origin and _has_current_meaning(node):
        first.origin = Origin(node.op_type, inputs, node.attributes)
        first = fused(first)
    return [first, *rest]


def _has_current_meaning(node: Node) -> bool:
    """The patterns would misread a node that broadcasts as opset 6 did."""
    return "axis" not in node.attributes or operator_for(node.op_type, node.version) is OPERATORS.get(node.op_type)


def _place(node: Node) -> str:
    return f"{node.op_type} {brief(node.name or node.outputs[-1])}"
