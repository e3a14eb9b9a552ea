"""Reads an ONNX file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from ..core.dtypes import FLOATS, Array, DType, convert
from ..core.errors import InvalidArguments, TensorwireError, brief
from .expansion import expanded, graphs, opsets, schema_of
from .folding import MOST_FOLDED
from .model import Model
from .operators import COUNTERS, operator_for
from .rewriting import rewritten
from .structure import ELEMENT_TYPES, Graph, Node, Port
from .support import check_support
from .values import Value, known

_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)
_POINTER = b"version https://git-lfs"
_LITERALS = {"value_float": np.float32, "value_int": np.int64}
_DTYPES = {dtype.numpy for dtype in DType}
_WIDER = {"int2": np.int8, "uint2": np.uint8, "int4": np.int8, "uint4": np.uint8, "int16": np.int32, "uint16": np.int32}
"""For quantized constants of the types that tensorwire lacks."""
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4}
_UNOFFICIAL = ("SimplifiedLayerNormalization",)
"""ONNX Runtime puts these into ONNX's own domain."""
_COUNTING_OUTPUTS = ("Split", "BatchNormalization", "Loop", "Scan")
"""Even their unused outputs matter: they give the number of parts or of carried values, or mean training mode."""


def read(path: Path, outputs: Sequence[str] | None) -> Model:
    try:
        return _Reader(path).model(outputs)
    except TensorwireError as error:
        raise error._copy(detail=f"{path}: {error.detail}") from None
    except _MALFORMED as error:
        raise InvalidArguments(f"{path}: the model is malformed: {error}") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._weights: dict[str, Array] = {}
        self._foreign: dict[str, str] = {}
        self._widened: set[str] = set()
        proto = _parsed(path)
        self._initializers = self._take_initializers(proto.graph)
        self._proto = expanded(proto)
        self._opsets = opsets(self._proto)
        for graph in graphs(self._proto.graph):
            for info in (*graph.input, *graph.value_info):
                if (number := info.type.tensor_type.elem_type) and number not in ELEMENT_TYPES:
                    self._foreign[info.name] = _type_name(number)

    def model(self, chosen: Sequence[str] | None) -> Model:
        proto = self._proto.graph
        declared = {info.name: info for info in proto.output}
        if chosen is not None and (not chosen or not set(chosen) <= declared.keys()):
            raise InvalidArguments(f"outputs: needs some of {brief(list(declared))}, got {brief(chosen)}")
        outputs = {name: self._port(declared[name]) for name in chosen or declared}
        constant = {*self._initializers, *(tensor.name for tensor in proto.initializer)}
        inputs = {info.name: self._port(info) for info in proto.input if info.name not in constant}
        graph = self._graph(proto, list(outputs), self._initializers)
        _check_order(graph)
        check_support(graph, self._foreign, self._widened)
        model = Model(graph, inputs, outputs, self._weights)
        model.try_out()
        return model

    def _take_initializers(self, graph: onnx.GraphProto) -> dict[str, Array]:
        """Takes the large and the external initializers out of the graph, and leaves inputs of their types."""
        arrays, declared = {}, {info.name for info in graph.input}
        for place, tensor in reversed(list(enumerate(graph.initializer))):
            if math.prod(tensor.dims) > MOST_FOLDED or tensor.data_location == TensorProto.EXTERNAL:
                arrays[tensor.name] = self._array(tensor)
                if tensor.name not in declared:
                    graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
                del graph.initializer[place]
        return arrays

    def _port(self, info: onnx.ValueInfoProto) -> Port:
        port, type = _declared(info.type)
        if type.tensor_type.elem_type not in ELEMENT_TYPES:
            kind = type.WhichOneof("value") or "untyped"
            self._foreign[info.name] = _type_name(type.tensor_type.elem_type) if kind == "tensor_type" else f"of {kind}"
        return port

    def _graph(self, proto: onnx.GraphProto, outputs: Sequence[str], taken: Mapping[str, Array]) -> Graph:
        """Converts a graph, and drops the nodes and constants that `outputs` do not need."""
        arrays = {**taken, **{tensor.name: self._array(tensor) for tensor in proto.initializer}}
        arrays |= {sparse.values.name: self._dense(sparse) for sparse in proto.sparse_initializer}
        computing = []
        for node in proto.node:
            if (array := self._constant(node, arrays)) is None:
                computing.append(node)
            else:
                arrays[node.output[0]] = array
        needed, nodes = set(outputs), list[Node]()
        for node in reversed(computing):
            if not needed.isdisjoint(node.output):
                own = self._node(node, needed)
                needed.update(own.reads)
                nodes += reversed(rewritten(own))
        constants = {name: self._value(name, arrays[name]) for name in arrays if name in needed}
        inputs = [info.name for info in proto.input if info.name not in arrays]
        return Graph(nodes[::-1], constants, inputs, outputs, [_declared(info.type)[0] for info in proto.output])

    def _constant(self, node: onnx.NodeProto, arrays: Mapping[str, Array]) -> Array | None:
        if node.op_type == "Constant":
            (attribute,) = node.attribute
            value = helper.get_attribute_value(attribute)
            if attribute.name in ("value", "sparse_value"):
                return self._array(value) if attribute.name == "value" else self._dense(value)
            return np.array(value, _LITERALS.get(attribute.name.removesuffix("s")))
        if node.op_type == "Cast" and node.input[0] in arrays and arrays[node.input[0]].dtype == np.float64:
            # Exporters write Python's numbers as doubles, which must not make the model need a device with f64.
            to = helper.get_node_attr_value(node, "to")
            return convert(arrays[node.input[0]], ELEMENT_TYPES[to]) if ELEMENT_TYPES.get(to) in FLOATS else None
        return None

    def _value(self, name: str, array: Array) -> Value:
        if array.dtype not in _DTYPES:
            self._foreign.setdefault(name, array.dtype.name)
            if array.dtype.name not in _WIDER:
                return known(0)
            self._widened.add(name)
            array = array.astype(_WIDER[array.dtype.name])
        value = known(array)
        if array.size > MOST_FOLDED:
            value.name = f"w{len(self._weights)}"
            self._weights[value.name] = array
        return value

    def _node(self, proto: onnx.NodeProto, needed: set[str]) -> Node:
        op_type = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        schema = schema_of(proto, self._opsets)
        version = schema.since_version if schema else int(proto.domain == "com.microsoft" or op_type in _UNOFFICIAL)
        operators = [own for own in (operator_for(op_type, version), COUNTERS.get(op_type)) if own]
        attributes = {attribute.name: self._attribute(proto, attribute) for attribute in proto.attribute}
        for name, declared in schema.attributes.items() if schema else ():
            if operators and declared.default_value.type:
                default = self._attribute(proto, declared.default_value)
                if any(name in own.parameters for own in operators):
                    attributes.setdefault(name, default)
                elif attributes.get(name) == default:
                    del attributes[name]
        inputs, outputs = list(proto.input), list(proto.output)
        while inputs and not inputs[-1]:
            inputs.pop()
        while outputs[-1] not in needed and not (outputs[-1] and op_type in _COUNTING_OUTPUTS):
            outputs.pop()
        return Node(op_type, proto.name, inputs, outputs, attributes, version)

    def _attribute(self, node: onnx.NodeProto, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case AttributeProto.TENSOR:
                return self._value(node.output[0], self._array(value))
            case AttributeProto.GRAPH:
                return self._graph(value, [info.name for info in value.output], {})
        return value

    def _array(self, tensor: TensorProto) -> Array:
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        fields = {entry.key: entry.value for entry in tensor.external_data}
        file, offset = self._beside(fields.get("location", "")), int(fields.get("offset", 0))
        dtype, dims = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        if dtype not in _DTYPES and dtype.name not in _WIDER:
            return np.empty(0, dtype)  # to be refused by its type
        bits = _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)
        size = -(-math.prod(dims) * bits // 8)
        if int(fields.get("length", size)) != size or not 0 <= offset <= file.stat().st_size - size:
            raise InvalidArguments(f"{file.name} lacks the {size:,} bytes of {brief(tensor.name)}: is it cut short?")
        if bits < 8:
            packed = np.fromfile(file, np.uint8, size, offset=offset).tobytes()
            return numpy_helper.to_array(TensorProto(dims=dims, data_type=tensor.data_type, raw_data=packed))
        return np.fromfile(file, dtype, math.prod(dims), offset=offset).reshape(dims)

    def _beside(self, location: str) -> Path:
        """Finds a file of external data: in the model's folder or, if the model is a link, in its target's folder."""
        relative, folders = Path(location), (self._path.parent.resolve(), self._path.resolve().parent)
        file = (self._path.parent / relative).resolve()
        if relative.is_absolute() or ".." in relative.parts or not any(map(file.is_relative_to, folders)):
            raise InvalidArguments(f"its external data {brief(location)} lies outside the model's folder")
        if not file.is_file():
            raise InvalidArguments(f"its external data {brief(location)} is missing from the model's folder")
        with file.open("rb") as data:
            _refuse_pointer(data.read(len(_POINTER)), f"its external data {brief(location)}")
        return file

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self._array(sparse.values), self._array(sparse.indices)
        array = np.zeros(tuple(sparse.dims), values.dtype)
        array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)] = values
        return array


def _parsed(path: Path) -> onnx.ModelProto:
    data, model = path.read_bytes(), onnx.ModelProto()
    _refuse_pointer(data, "this")
    try:
        model.ParseFromString(data)
    except DecodeError:
        model.Clear()
    if not model.graph.output or not model.opset_import:
        raise InvalidArguments("this is no ONNX model, or it is cut short")
    return model


def _refuse_pointer(data: bytes, what: str) -> None:
    if data.startswith(_POINTER):
        raise InvalidArguments(f"{what} is a Git LFS pointer, and not the file itself: run `git lfs pull`")


def _declared(type: onnx.TypeProto) -> tuple[Port, onnx.TypeProto]:
    """The port, and the type inside its optional and its sequence."""
    if is_optional := type.HasField("optional_type"):
        type = type.optional_type.elem_type
    if is_sequence := type.HasField("sequence_type"):
        type = type.sequence_type.elem_type
    tensor = type.tensor_type
    dims = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(ELEMENT_TYPES.get(tensor.elem_type, DType.F32), dims, is_sequence, is_optional), type


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    return int(dim.dim_value) if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param) or "?"


def _type_name(number: int) -> str:
    return str(TensorProto.DataType.Name(number)).lower()


def _check_order(graph: Graph, around: Iterable[str] = ()) -> None:
    made = {"", *around, *graph.inputs, *graph.constants}
    for node in (*graph.nodes, None):
        for name in node.inputs if node else graph.outputs:
            if name not in made:
                raise InvalidArguments(f"the model is malformed: {brief(name)} is read before any node writes it")
        for subgraph in node.subgraphs if node else ():
            _check_order(subgraph, made.intersection(subgraph.captured))
        made.update(node.outputs if node else ())
