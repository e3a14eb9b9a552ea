"""Uses the `onnx` package to inline a model's functions, and to infer the type of every value."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
from onnx import defs, inliner, shape_inference, version_converter

from ..core.errors import InvalidArguments, Unimplemented
from .operators import OPERATORS

OLDEST_OPSET = 6
"""Older models are converted to this. From here on, the converter would change what some operators mean."""
_DEEPEST_FUNCTIONS = 8
_ADOPTED = {"LayerNormalization": 17}
"""ONNX Runtime's optimizer also writes these into older opsets."""


def opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs(attribute.g)


def schema_of(node: onnx.NodeProto, versions: dict[str, int]) -> defs.OpSchema | None:
    domain = "" if node.domain == "ai.onnx" else node.domain
    try:
        return defs.get_schema(node.op_type, max(versions.get(domain, 0), _ADOPTED.get(node.op_type, 0)), domain)
    except defs.SchemaError:
        return None


def expanded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Pass the model without its large weights, since each step copies it."""
    opset = opsets(model).get("", OLDEST_OPSET)
    if opset > defs.onnx_opset_version():
        raise Unimplemented(f"the model has opset {opset}, which onnx {onnx.__version__} does not know: upgrade that")
    _sort_nodes(model.graph)
    if model.functions:
        model = inliner.inline_local_functions(model)
    if opset < OLDEST_OPSET:
        try:
            model = version_converter.convert_version(model, OLDEST_OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise Unimplemented(
                f"the model has opset {opset}, and does not convert to {OLDEST_OPSET}: {error}"
            ) from None
    model, before = shape_inference.infer_shapes(model), None
    for _ in range(_DEEPEST_FUNCTIONS):
        if not (defined := _defined_by_others(model)) or defined == before:
            break
        model = inliner.inline_selected_functions(model, sorted(defined), inline_schema_functions=True)
        model, before = shape_inference.infer_shapes(model), defined
    return model


def _sort_nodes(graph: onnx.GraphProto) -> set[str]:
    """Puts each node after those whose results it reads, and returns the names that the graph takes from around it.

    ONNX demands that order. But ONNX Runtime takes any, and its own f16 converter appends the casts of the inputs.
    """
    reads = [
        set(node.input).union(*(_sort_nodes(own.g) for own in node.attribute if own.type == own.GRAPH))
        for node in graph.node
    ]
    writers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    earlier = {place: [writers[name] for name in names if name in writers] for place, names in enumerate(reads)}
    if any(writer >= place for place in earlier for writer in earlier[place]):
        nodes = [graph.node[place] for place in _in_order(earlier)]
        del graph.node[:]
        graph.node.extend(nodes)
    own = {*writers, *(value.name for value in (*graph.input, *graph.initializer))}
    return {info.name for info in graph.output}.union(*reads) - own


def _in_order(earlier: dict[int, list[int]]) -> Iterator[int]:
    """Keeps to the file's order where it can, since that decides how many intermediate results are alive at once."""
    sorter, ready = TopologicalSorter(earlier), list[int]()
    try:
        sorter.prepare()
    except CycleError:
        raise InvalidArguments("the model is malformed: its nodes form a cycle") from None
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        yield (place := heapq.heappop(ready))
        sorter.done(place)


def _defined_by_others(model: onnx.ModelProto) -> set[tuple[str, str]]:
    versions = opsets(model)
    nodes = (node for graph in graphs(model.graph) for node in graph.node if node.op_type not in OPERATORS)
    schemas = filter(None, (schema_of(node, versions) for node in nodes))
    return {(schema.domain, schema.name) for schema in schemas if _is_a_function(schema)}


def _is_a_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)
