"""An inference's request and answer, in JSON and with the binary extension."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from fastapi import Response
from pydantic import ConfigDict, Field, NonNegativeInt, StrictBool, ValidationError

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import InvalidArguments, MalformedRequest, brief, from_validation
from tensorwire_engine.core.memory import MemoryDesc, Model, Sizes
from tensorwire_engine.onnx import blaming
from tensorwire_engine.wire.framing import JSON_LENGTH_HEADER
from tensorwire_engine.wire.json_values import estimated_bytes, from_data, to_data

from ..api.answers import bytes_answer
from ..api.call import Call
from ..http import media
from ..http.body import parse_json
from ..kserve.repository import Served
from ..threads import QUICK_BYTES, in_turn

DATATYPES = {
    "f64": "FP64", "f32": "FP32", "f16": "FP16", "bf16": "BF16", "s64": "INT64", "s32": "INT32", "s8": "INT8",
    "u8": "UINT8", "bool": "BOOL",
}  # fmt: skip

_PIECE_BYTES = 2**20
_LONGEST_REMEMBERED, _MOST_REMEMBERED = 2048, 1024


class _Parameters(Model):
    """Others, such as `priority`, change no result and are ignored."""

    model_config = ConfigDict(extra="ignore")

    binary_data_size: NonNegativeInt | None = None
    binary_data: StrictBool | None = None
    binary_data_output: StrictBool = False
    timeout: int = Field(default=0, ge=0, lt=2**64)
    """In microseconds."""
    classification: Any = None
    sequence_id: Any = None
    shared_memory_region: Any = None


class _Parameterized(Model):
    parameters: _Parameters | None = None


class _Input(_Parameterized):
    name: str
    shape: Sizes
    datatype: str
    data: Any = None


class _Output(_Parameterized):
    name: str


class _Request(_Parameterized):
    id: str | None = None
    inputs: list[_Input]
    outputs: list[_Output] | None = None


class Inference(NamedTuple):
    """What a request's JSON says."""

    id: str | None
    arrays: dict[str, Array]
    """The inputs that it holds."""
    awaited: dict[str, MemoryDesc]
    """Those whose bytes follow it."""
    is_binary: dict[str, bool]
    """For each output that is wanted."""
    timeout_seconds: float


async def receive(call: Call, served: Served) -> tuple[Inference, dict[str, Array]]:
    """With all its inputs, whatever the Content-Type, which these clients leave out or get wrong."""
    inference = await _read_json(call, served)
    arrays, size = dict(inference.arrays), sum(desc.size_bytes for desc in inference.awaited.values())
    call.body.expect(size, "the inputs with a binary_data_size")
    _charge(call, served, size + sum(array.nbytes for array in arrays.values()))
    for name, desc in inference.awaited.items():
        raw = np.frombuffer(await call.body.read(desc.size_bytes, "the inputs"), np.uint8)
        arrays[name] = (raw != 0 if desc.dtype is DType.BOOL else raw.view(desc.dtype.numpy)).reshape(desc.dims)
    await call.body.end("the inputs")
    return inference, arrays


async def _read_json(call: Call, served: Served) -> Inference:
    """In the binary form it mostly repeats, and to check it again would be a fifth of a request's time."""
    length = call.number(JSON_LENGTH_HEADER)
    if length is None or length > _LONGEST_REMEMBERED:
        return await call.json(partial(_interpret, served), length)
    text = await call.body.read_json(length)
    if text not in served.remembered:
        if len(served.remembered) == _MOST_REMEMBERED:
            served.remembered.clear()
        served.remembered[text] = _interpret(served, parse_json(text, call.service.settings.max_json_depth))
    return served.remembered[text]


async def answer(call: Call, served: Served, inference: Inference, outputs: Mapping[str, Array]) -> Response:
    binary = [array for name, array in outputs.items() if inference.is_binary[name]]
    _charge(call, served, sum(array.nbytes for array in outputs.values()))
    size = sum(estimated_bytes(array.shape) for name, array in outputs.items() if not inference.is_binary[name])
    what = "the estimated size in bytes of the outputs without binary_data"
    check_limit(what, size, call.service.settings.max_json_bytes, "max_json_bytes")
    call.hold_json("answer", size)

    def encode() -> bytes:
        fields = {"model_name": served.name, "model_version": served.version} | (
            {"id": inference.id} if inference.id else {}
        )
        listed = [_output(name, array, inference.is_binary[name]) for name, array in outputs.items()]
        return json.dumps(fields | {"outputs": listed}, separators=(",", ":")).encode()

    text = await in_turn(call.tenant, encode, unless=size <= QUICK_BYTES)
    total, pieces = len(text) + sum(array.nbytes for array in binary), _pieces(np.frombuffer(text, np.uint8), *binary)
    if binary:
        return bytes_answer(media.RAW, total, pieces, True, headers={JSON_LENGTH_HEADER: str(len(text))})
    return bytes_answer(media.JSON, total, pieces, True)


def _charge(call: Call, served: Served, size: int) -> None:
    """These tensors wait on the host, but count as the engine's memory and the token's until the answer is sent."""
    call.until_answered.enter_context(served.engine.pool.reserved(size, call.tenant.budget(served.engine)))


def _interpret(served: Served, fields: object) -> Inference:
    try:
        request = _Request.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error) from None
    outputs = request.outputs or [_Output(name=name) for name in served.model.outputs]
    for entry in (request, *request.inputs, *outputs):
        for extension in ("classification", "sequence_id", "shared_memory_region"):
            if getattr(entry.parameters, extension, None):
                raise InvalidArguments(f"the parameter {extension} belongs to an extension that this server lacks")
    names = [entry.name for entry in request.inputs]
    served.model.check_names(names)
    if len(names) > len(served.model.inputs):
        raise InvalidArguments(f"an input is given twice: {brief(names)}")
    common = request.parameters or _Parameters()
    inference = Inference(request.id, {}, {}, {}, common.timeout / 1e6 or math.inf)
    for given in request.inputs:
        with blaming(given.name):
            desc = _described(served, given)
            if (values := _values(given, desc)) is None:
                inference.awaited[given.name] = desc
            else:
                inference.arrays[given.name] = values
    for output in outputs:
        if output.name not in served.model.outputs:
            there = brief(list(served.model.outputs))
            raise InvalidArguments(f"the model has no output {brief(output.name)}; it gives {there}")
        own = output.parameters.binary_data if output.parameters else None
        inference.is_binary[output.name] = common.binary_data_output if own is None else own
    return inference


def _described(served: Served, given: _Input) -> MemoryDesc:
    port = served.model.inputs[given.name]
    if given.datatype != DATATYPES[port.dtype]:
        raise InvalidArguments(f"the model takes {DATATYPES[port.dtype]}, got {brief(given.datatype)}")
    port._check(given.shape)
    served.engine.check_size(desc := MemoryDesc(given.shape, port.dtype))
    return desc


def _values(given: _Input, desc: MemoryDesc) -> Array | None:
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


def _output(name: str, array: Array, is_binary: bool) -> dict[str, Any]:
    fields = {"name": name, "datatype": DATATYPES[DType(array.dtype.name)], "shape": array.shape}
    return fields | (
        {"parameters": {"binary_data_size": array.nbytes}} if is_binary else {"data": to_data(array.ravel())}
    )


def _pieces(*arrays: Array) -> Iterator[bytes]:
    for array in arrays:
        raw = array.ravel().view(np.uint8)
        yield from (raw[start : start + _PIECE_BYTES].tobytes() for start in range(0, len(raw), _PIECE_BYTES))
