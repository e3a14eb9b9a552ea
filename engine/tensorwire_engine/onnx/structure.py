"""A model's graph, free of protobuf."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.cached import cached_property
from ..core.dtypes import DType
from ..core.errors import InvalidArguments, brief
from .values import Value

ELEMENT_TYPES = {
    1: DType.F32, 2: DType.U8, 3: DType.S8, 6: DType.S32, 7: DType.S64, 9: DType.BOOL, 10: DType.F16, 11: DType.F64,
    16: DType.BF16, 17: DType.F8_E4M3, 19: DType.F8_E5M2,
}  # fmt: skip
"""By their numbers in ONNX's `TensorProto`."""


class Port(NamedTuple):
    """An input or an output, as the model declares it."""

    dtype: DType
    dims: tuple[int | str, ...] | None
    """A size that varies is its name, or "?" if it has none. None if even the rank is open."""
    is_sequence: bool = False
    """Whether it is a list of such tensors."""
    is_optional: bool = False
    """Whether it may be None."""

    def _check(self, dims: Sequence[int]) -> None:
        if self.dims is not None and (
            len(dims) != len(self.dims)
            or any(isinstance(own, int) and own != size for own, size in zip(self.dims, dims, strict=True))
        ):
            raise InvalidArguments(f"the model takes dims {list(self.dims)}, got {list(dims)}")


@dataclass(frozen=True, eq=False)
class Node:
    op_type: str
    """With its domain in front, unless that is ONNX's own."""
    name: str
    inputs: Sequence[str]
    """One that is left out has the empty name."""
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    """Those that differ from their defaults, and the defaults that its operator asks for."""
    version: int
    """The opset in which its operator last changed, 1 for one of ONNX Runtime's own, and 0 for an unknown one."""

    @cached_property
    def subgraphs(self) -> list[Graph]:
        return [graph for graph in self.attributes.values() if isinstance(graph, Graph)]

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and what its subgraphs take from around them."""
        return (*filter(None, self.inputs), *(name for graph in self.subgraphs for name in graph.captured))

    def __str__(self) -> str:
        return f"{self.op_type} {brief(self.name or self.outputs[-1])}"


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: Sequence[Node]
    constants: Mapping[str, Value]
    inputs: Sequence[str]
    outputs: Sequence[str]
    output_ports: Sequence[Port] = ()
    """As a subgraph declares them."""

    @cached_property
    def captured(self) -> list[str]:
        """The values that it takes from the graphs around it."""
        own = {*self.inputs, *self.constants, *(name for node in self.nodes for name in node.outputs)}
        read = dict.fromkeys([*(name for node in self.nodes for name in node.reads), *self.outputs])
        return [name for name in read if name not in own]

    def all_nodes(self) -> Iterator[Node]:
        """In order, with those of a node's subgraphs before it."""
        for node in self.nodes:
            for graph in node.subgraphs:
                yield from graph.all_nodes()
            yield node
