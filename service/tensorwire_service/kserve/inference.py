"""A KServe inference request: the schema of its JSON, and its validation against a model."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, StrictBool, ValidationError

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest, brief, from_validation
from tensorwire_engine.core.memory import MemoryDesc, Model, Sizes
from tensorwire_engine.onnx import blaming
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.wire.json_values import from_data

from .signature import DATATYPES, Signature

_MISSING_EXTENSIONS = ("classification", "sequence_id", "shared_memory_region")


class InferenceParameters(Model):
    """Other parameters, such as `priority`, change no result and are ignored."""

    model_config = ConfigDict(extra="ignore")

    binary_data_size: NonNegativeInt | None = None
    """On an input: the number of its bytes that follow the JSON, in place of `data`."""
    binary_data: StrictBool | None = None
    """On an output: whether its bytes follow the response's JSON."""
    binary_data_output: StrictBool = False
    """On the request: the default for `binary_data`."""
    timeout: int = Field(default=0, ge=0, lt=2**64)
    """On the request: how long it may wait in the queue, in microseconds."""
    classification: Any = None
    """Refused: the server lacks this extension."""
    sequence_id: Any = None
    """Refused: the server lacks this extension."""
    shared_memory_region: Any = None
    """Refused: the server lacks this extension."""


class InferenceInput(Model):
    name: str
    shape: Sizes
    datatype: str
    """The model's datatype for this input, such as `FP32` or `INT64`."""
    data: Any = None
    """The values, nested or flat in row-major order."""
    parameters: InferenceParameters | None = None


class InferenceOutput(Model):
    name: str
    parameters: InferenceParameters | None = None


class InferenceRequest(Model):
    id: str | None = None
    """Repeated in the response."""
    model_name: str | None = None
    """Ignored, as `model_version` is: the path names the model. KServe's own client sends both."""
    model_version: str | None = None
    inputs: list[InferenceInput]
    outputs: list[InferenceOutput] | None = None
    """The outputs to return. By default, all."""
    parameters: InferenceParameters | None = None


class Inference(NamedTuple):
    """A request that has been validated against its model."""

    id: str | None
    json_inputs: dict[str, Array]
    binary_inputs: dict[str, MemoryDesc]
    """The inputs whose bytes follow the JSON, in that order."""
    is_binary: dict[str, bool]
    """The outputs to return, and whether each goes as bytes."""
    timeout_seconds: float


def interpret(signature: Signature, engine: Engine, fields: object, has_values: bool = True) -> Inference:
    """Without `has_values`, the protocol carries the values elsewhere, and every input counts as binary."""
    try:
        request = InferenceRequest.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None
    outputs = request.outputs or [InferenceOutput(name=name) for name in signature.outputs]
    for parameters in (
        request.parameters,
        *(entry.parameters for entry in request.inputs),
        *(entry.parameters for entry in outputs),
    ):
        for extension in _MISSING_EXTENSIONS:
            if getattr(parameters, extension, None):
                raise InvalidArguments(f"the parameter {extension} belongs to an extension that this server lacks")
    names = [entry.name for entry in request.inputs]
    signature.check_names(names)
    if len(names) > len(signature.inputs):
        raise InvalidArguments(f"an input is given twice: {brief(names)}")
    common = request.parameters or InferenceParameters()
    inference = Inference(request.id, {}, {}, {}, common.timeout / 1e6 or math.inf)
    for given in request.inputs:
        with blaming(given.name):
            engine.check_size(desc := _memory_desc(signature, given))
            if not has_values or (values := _values(given, desc)) is None:
                inference.binary_inputs[given.name] = desc
            else:
                inference.json_inputs[given.name] = values
    for output in outputs:
        signature.check_output(output.name)
        own = output.parameters.binary_data if output.parameters else None
        inference.is_binary[output.name] = common.binary_data_output if own is None else own
    return inference


def from_bytes(data: bytes, desc: MemoryDesc) -> Array:
    if desc.dtype is DType.BOOL:
        return np.frombuffer(data, np.uint8).astype(bool).reshape(desc.dims)
    return np.ndarray(desc.dims, desc.dtype.numpy, data)


def bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data


def _memory_desc(signature: Signature, given: InferenceInput) -> MemoryDesc:
    dtype = signature.inputs[given.name].dtype
    if given.datatype != DATATYPES[dtype]:
        raise InvalidArguments(f"the model takes {DATATYPES[dtype]}, got {brief(given.datatype)}")
    signature.check_input(given.name, given.shape)
    return MemoryDesc(given.shape, dtype)


def _values(given: InferenceInput, desc: MemoryDesc) -> Array | None:
    """The input's JSON values, or None if its bytes follow the JSON."""
    size = given.parameters.binary_data_size if given.parameters else None
    if (size is None) == (given.data is None):
        raise InvalidArguments("needs either data or the parameter binary_data_size")
    if size is not None:
        if size != desc.size_bytes:
            raise MalformedRequest(f"its shape needs a binary_data_size of {desc.size_bytes:,}, got {size:,}")
        return None
    try:
        return from_data(given.data, desc.dims, desc.dtype)
    except InvalidArguments as error:  # these clients know the dtype by the protocol's name
        raise InvalidArguments(error.detail.replace(f"{desc.dtype} cannot", f"{given.datatype} cannot")) from None
