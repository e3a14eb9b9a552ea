"""Branches and loops. Their functions only say which subgraph is to run: `stages.py` and `calls.py` run it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...core.dtypes import Array
from ...core.errors import InvalidArguments
from ...programs import functions as F
from ..structure import Graph, Port
from ..values import Value, known
from .registry import ANY_NUMBER, operator


@operator("If", results=ANY_NUMBER)
def _if(condition: bool, *, then_branch: Graph, else_branch: Graph) -> list[Graph]:
    return [then_branch if condition else else_branch]


@operator("Loop", results=ANY_NUMBER)
def _loop(
    trips: int | None, condition: bool | None, *carried: Value, body: Graph, deciding: Collection[str] = ()
) -> list[Graph]:
    """`deciding` names the body's inputs that stay known values. The others become inputs of its programs."""
    return [body]


# `rewriting.py` adds the operators below.


@operator("tensorwire.Decide")
def _decide(x: Array) -> Value:
    """Makes the host read a value."""
    return known(x)


@operator("tensorwire.ScanLength")
def _scan_length(*xs: Value, axes: Sequence[int]) -> Value:
    lengths = {x.dims[axis] for x, axis in zip(xs, axes, strict=True)}
    if len(lengths) > 1:
        raise InvalidArguments(f"the inputs that it scans need one length, got {sorted(lengths)}")
    return known(lengths.pop())


@operator("tensorwire.ScanInput")
def _scan_input(x: Value, step: Value, *, axis: int, is_reversed: int) -> Value:
    return F.gather(x, F.subtract(-1, step) if is_reversed else step, axis)


@operator("tensorwire.ScanOutput")
def _scan_output(steps: list[Value], *, port: Port, axis: int, is_reversed: int) -> Value:
    """After no steps, only the body's declaration tells the dims. As in ONNX Runtime, an open size is then 0."""
    if steps:
        return F.stack(steps[::-1] if is_reversed else steps, axis)
    dims = [size if isinstance(size, int) else 0 for size in port.dims or ()]
    dims.insert(axis % (len(dims) + 1), 0)
    return F.full_like(known(0), 0, dims, port.dtype)
