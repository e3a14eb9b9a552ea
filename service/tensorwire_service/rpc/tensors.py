"""Reads the tensors of an `InferRequest`, and writes those of an `InferResponse`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwire_engine.core.conversion import cannot_hold, misfits
from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.onnx import blaming

from ..kserve.inference import Inference, bytes_of, from_bytes, interpret
from ..kserve.served import LONGEST_CACHED_BYTES, Served
from ..kserve.signature import DATATYPES, datatype_of
from .schema import CLASSES

# The field of `contents` that carries each dtype. The protocol has none for the 16-bit floats.
_FIELDS = {
    "bool": "bool_contents", "s8": "int_contents", "s32": "int_contents", "s64": "int64_contents",
    "u8": "uint_contents", "f32": "fp32_contents", "f64": "fp64_contents",
}  # fmt: skip
_HAS_LENGTH = 2  # protobuf's code for such a field, in the lowest three bits of its tag
_RAW_INPUT_FIELD, _RAW_OUTPUT_FIELD = 7, 6
_LONGEST_VARINT = 10


def raw_bytes(data: bytes, most_fields: int) -> int:
    """The bytes of `raw_input_contents` among an encoded request's first fields, found without parsing the others."""
    place = total = 0
    for _ in range(most_fields):
        tag, place = _varint(data, place)
        if tag & 7 != _HAS_LENGTH:  # the end: every field of a request has a length
            break
        length, place = _varint(data, place)
        total += length * (tag >> 3 == _RAW_INPUT_FIELD)
        place += length
    return total if place <= len(data) else 0


def _varint(data: bytes, place: int) -> tuple[int, int]:
    """The number at this place, or 0 at the end, and the place after it."""
    number = 0
    for index, byte in enumerate(data[place : place + _LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, place + index + 1
    return 0, place


def inference_of(request: Any, served: Served) -> Inference:
    """Validates all but the values. Requests with raw contents mostly repeat the rest, so the result is cached."""
    if request.raw_input_contents:
        inputs, outputs = ([own.SerializeToString() for own in side] for side in (request.inputs, request.outputs))
        parameters = repr(parameters_of(request))
        if sum(map(len, (*inputs, *outputs, parameters))) <= LONGEST_CACHED_BYTES:
            return served.parsed_requests.get_or_make((*inputs, parameters, *outputs), lambda: _valid(request, served))
    return _valid(request, served)


def _valid(request: Any, served: Served) -> Inference:
    """By the rules of a REST request whose tensors are binary."""
    inputs = [
        {"name": own.name, "shape": list(own.shape), "datatype": own.datatype, "parameters": parameters_of(own)}
        for own in request.inputs
    ]
    outputs = [{"name": own.name, "parameters": parameters_of(own)} for own in request.outputs]
    fields = {"inputs": inputs, "outputs": outputs, "parameters": parameters_of(request)}
    return interpret(served.signature, served.engine, fields, has_values=False)


def parameters_of(message: Any) -> dict[str, Any]:
    """A parameter whose value is 0, false or empty has no field that is set, and becomes False."""
    return {name: next((value for _, value in own.ListFields()), False) for name, own in message.parameters.items()}


def inputs_of(request: Any, descs: Mapping[str, MemoryDesc]) -> dict[str, Array]:
    raw = request.raw_input_contents
    if raw and (len(raw) != len(descs) or any(own.contents.ListFields() for own in request.inputs)):
        raise MalformedRequest(
            f"raw_input_contents needs an entry for each of the {len(descs)} inputs, and no contents"
        )
    arrays = {}
    for place, (name, desc) in enumerate(descs.items()):
        with blaming(name):
            arrays[name] = _raw(raw[place], desc) if raw else _typed(request.inputs[place].contents, desc)
    return arrays


def response_of(request: Any, served: Served, outputs: Mapping[str, Array]) -> bytes:
    """Encodes the answer. Protobuf would copy each tensor three times, so their fields are appended here."""
    pieces: list[bytes | memoryview] = []
    response = CLASSES["InferResponse"](model_name=served.name, model_version=served.version, id=request.id)
    for name, array in outputs.items():
        response.outputs.add(name=name, datatype=datatype_of(array), shape=array.shape)
        pieces += field_head(_RAW_OUTPUT_FIELD, array.nbytes), bytes_of(array)
    return b"".join([response.SerializeToString(), *pieces])


def field_head(number: int, length: int) -> bytes:
    """What precedes the bytes of a field that has a length: its tag, and that length as a varint."""
    head = [number << 3 | _HAS_LENGTH]
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])


def _raw(data: bytes, desc: MemoryDesc) -> Array:
    if len(data) != desc.size_bytes:
        raise MalformedRequest(f"its shape needs {desc.size_bytes:,} bytes of raw_input_contents, got {len(data):,}")
    return from_bytes(data, desc)


def _typed(contents: Any, desc: MemoryDesc) -> Array:
    datatype, count = DATATYPES[desc.dtype], math.prod(desc.dims)
    if not (field := _FIELDS.get(desc.dtype)):
        raise InvalidArguments(f"{datatype} can be sent only in raw_input_contents")
    if len(given := getattr(contents, field)) != count:
        raise InvalidArguments(f"its shape needs {count:,} values in {field}, got {len(given):,}")
    if desc.dtype not in (DType.S8, DType.U8):
        return np.fromiter(given, desc.dtype.numpy, count).reshape(desc.dims)
    values = np.fromiter(given, np.int64, count)
    if (wrong := values[misfits(values, desc.dtype)]).size:
        raise InvalidArguments(cannot_hold(desc.dtype, int(wrong[0])).replace(desc.dtype, datatype, 1))
    return values.astype(desc.dtype.numpy).reshape(desc.dims)
