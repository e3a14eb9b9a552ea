"""Reads the body of an inference request and writes that of its response, as JSON or with the binary extension."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from fastapi import Response

from tensorwire_engine.compiler.limits import check_limit
from tensorwire_engine.core.dtypes import Array
from tensorwire_engine.runtime.transfers import Piece
from tensorwire_engine.wire.framing import JSON_LENGTH_HEADER
from tensorwire_engine.wire.json_values import estimated_bytes, to_data

from ..api.answers import bytes_answer
from ..api.call import Call
from ..http import media
from ..http.body import parse_json
from ..kserve.inference import Inference, bytes_of, from_bytes, interpret
from ..kserve.served import LONGEST_CACHED_BYTES, Served
from ..kserve.signature import datatype_of
from ..threads import QUICK_BYTES, in_turn

_PIECE_BYTES = 2**20

_dumps = json.JSONEncoder(separators=(",", ":")).encode


async def receive(call: Call, served: Served) -> tuple[Inference, dict[str, Array]]:
    """The request and all its inputs. The Content-Type is ignored, because these clients omit it or get it wrong."""
    inference = await _read_json(call, served)
    arrays, size = dict(inference.json_inputs), sum(desc.size_bytes for desc in inference.binary_inputs.values())
    call.body.expect(size, "the inputs with a binary_data_size")
    _charge(call, served, size + sum(array.nbytes for array in arrays.values()))
    for name, desc in inference.binary_inputs.items():
        arrays[name] = from_bytes(await call.body.read(desc.size_bytes, "the inputs"), desc)
    await call.body.end("the inputs")
    return inference, arrays


async def _read_json(call: Call, served: Served) -> Inference:
    """Binary requests mostly repeat the same JSON, and validating it takes a fifth of their time, so it is cached."""
    validate = partial(interpret, served.signature, served.engine)
    length = call.number(JSON_LENGTH_HEADER)
    if length is None or length > LONGEST_CACHED_BYTES:
        return await call.json(validate, length)
    text, depth = await call.body.read_json(length), call.service.settings.max_json_depth
    return served.parsed_requests.get_or_make(text, lambda: validate(parse_json(text, depth)))


async def answer(call: Call, served: Served, inference: Inference, outputs: Mapping[str, Array]) -> Response:
    binary = [array for name, array in outputs.items() if inference.is_binary[name]]
    _charge(call, served, sum(array.nbytes for array in outputs.values()))
    if len(binary) == len(outputs) and not inference.id:  # then the JSON mostly repeats too
        key = tuple([(name, array.shape) for name, array in outputs.items()])
        text = served.answer_texts.get_or_make(key, partial(_encoded, served, inference, outputs))
    else:
        text = await _encoded_in_turn(call, served, inference, outputs)
    total, pieces = len(text) + sum(array.nbytes for array in binary), _pieces(text, *binary)
    if binary:
        return bytes_answer(media.RAW, total, pieces, True, headers={JSON_LENGTH_HEADER: str(len(text))})
    return bytes_answer(media.JSON, total, pieces, True)


async def _encoded_in_turn(call: Call, served: Served, inference: Inference, outputs: Mapping[str, Array]) -> bytes:
    size = sum(estimated_bytes(array.shape) for name, array in outputs.items() if not inference.is_binary[name])
    what = "the estimated size in bytes of the outputs without binary_data"
    check_limit(what, size, call.service.settings.max_json_bytes, "max_json_bytes")
    call.hold_json("answer", size)
    return await in_turn(call.tenant, partial(_encoded, served, inference, outputs), unless=size <= QUICK_BYTES)


def _encoded(served: Served, inference: Inference, outputs: Mapping[str, Array]) -> bytes:
    fields = {"model_name": served.name, "model_version": served.version, "id": inference.id}
    listed = [_output(name, array, inference.is_binary[name]) for name, array in outputs.items()]
    return _dumps({name: value for name, value in fields.items() if value} | {"outputs": listed}).encode()


def _charge(call: Call, served: Served, size: int) -> None:
    call.until_answered.enter_context(call.tenant.holding(served.engine, size))


def _output(name: str, array: Array, is_binary: bool) -> dict[str, Any]:
    fields = {"name": name, "datatype": datatype_of(array), "shape": array.shape}
    return fields | (
        {"parameters": {"binary_data_size": array.nbytes}} if is_binary else {"data": to_data(array.ravel())}
    )


def _pieces(text: bytes, *arrays: Array) -> Iterator[Piece]:
    for raw in (memoryview(text), *map(bytes_of, arrays)):
        for start in range(0, len(raw), _PIECE_BYTES):
            yield raw[start : start + _PIECE_BYTES]
