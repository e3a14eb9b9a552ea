"""Completes the OpenAPI document. The routes stream their bodies, so FastAPI cannot see what they take."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import models_json_schema

from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.programs.kinds import KINDS
from tensorwire_engine.wire.framing import AFTER_HEADER, JSON_LENGTH_HEADER, SEQUENCE_HEADER, UNANSWERED_HEADER
from tensorwire_engine.wire.request import Input, Request

from ..http import media
from ..http.inputs import source_of
from ..http.problems import KSERVE, OPENAI
from ..kserve.inference import InferenceRequest
from ..openai.requests import ChatRequest, CompletionRequest, EmbeddingRequest
from .call import DEADLINE_HEADER
from .schemas import Problem

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
BYTES: Json = {"schema": {"type": "string", "format": "binary"}}
_KSERVE_ERROR: Json = {
    "schema": {"type": "object", "properties": {"error": {"type": "string"}, "code": {"type": "string"}}}
}
_OPENAI_ERROR: Json = {"schema": {"type": "object", "properties": {"error": {"type": "object"}}}}


def named(schema: str) -> Json:
    return {"schema": {"$ref": _SCHEMAS + schema}}


def takes(content: Json, *, required: bool = True, headers: tuple[Json, ...] = ()) -> Json:
    """The `openapi_extra` of a route that takes this body and these headers."""
    return {"requestBody": {"required": required, "content": content}, "parameters": list(headers)}


def _number_header(name: str, description: str) -> Json:
    return {"name": name, "in": "header", "description": description, "schema": {"type": "integer", "minimum": 0}}


JSON_LENGTH = _number_header(JSON_LENGTH_HEADER, "For a binary body: the length of the JSON at its start.")
SEQUENCE = _number_header(SEQUENCE_HEADER, "Must increase within a stream. A repeated request does not run twice.")
AFTER = _number_header(AFTER_HEADER, "Accepts the request only right after the one with this sequence number.")
UNANSWERED = _number_header(UNANSWERED_HEADER, "Keeps the answers from this sequence number on, for retries.")
DEADLINE: Json = {
    "name": DEADLINE_HEADER,
    "in": "header",
    "description": "The request is dropped unless it starts within this many seconds.",
    "schema": {"type": "number", "exclusiveMinimum": 0},
}
REQUEST = {media.JSON: named("Request"), media.BINARY: BYTES}
DESCRIPTOR = {media.JSON: named("Descriptor")}


def document(app: FastAPI) -> Json:
    spec = app.openapi()
    taken: list[type[BaseModel]] = [Request, InferenceRequest, *KINDS.values()]
    taken += [ChatRequest, CompletionRequest, EmbeddingRequest]
    _, models = models_json_schema([(model, "validation") for model in taken], ref_template=_SCHEMAS + "{model}")
    schemas = spec["components"]["schemas"]
    schemas |= models["$defs"] | {"Problem": TypeAdapter(Problem).json_schema()}
    for unused in ("HTTPValidationError", "ValidationError"):
        schemas.pop(unused, None)

    kinds = {kind: _SCHEMAS + contract.__name__ for kind, contract in KINDS.items()}
    schemas["Descriptor"] = {
        "oneOf": [{"$ref": reference} for reference in kinds.values()],
        "discriminator": {"propertyName": "kind", "mapping": kinds},
    }
    primitive = schemas["Op"]["properties"]["primitive"]
    primitive["anyOf"] = [{"type": primitive.pop("type")}, named("Descriptor")["schema"]]
    examples: dict[str, Json] = {"Request": {}, "Descriptor": {}}
    for kind, contract in KINDS.items():
        request, descriptor = examples_of(kind)
        examples["Request"][kind], examples["Descriptor"][kind] = {"value": request}, {"value": descriptor}
        schema = schemas[contract.__name__]
        schema |= {"required": ["kind", *schema.get("required", ())], "examples": [descriptor]}

    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            error = {media.PROBLEM: named("Problem")}
            if path.startswith(KSERVE):
                error = {media.JSON: _KSERVE_ERROR}
                # One function serves a model's routes with and without a version, so FastAPI sees a query parameter.
                operation["parameters"] = [own for own in operation.get("parameters", ()) if own["in"] != "query"]
            elif path.startswith(OPENAI):
                error = {media.JSON: _OPENAI_ERROR}
            operation["responses"]["default"] = {"description": "An error", "content": error}
            if path.startswith(("/v1", KSERVE)):
                operation["security"] = [{"token": []}, {}]
            body = operation.get("requestBody", {}).get("content", {}).get(media.JSON, {})
            if by_kind := examples.get(body.get("schema", {}).get("$ref", "").removeprefix(_SCHEMAS)):
                body["examples"] = by_kind
    return spec


def examples_of(kind: str) -> tuple[Json, Json]:
    """An example request for the kind, and the complete descriptor that the server infers from it."""
    example = KINDS[kind]._example
    fields = {"kind": kind, **example["fields"]}
    inputs = [{"name": name, **entry} for name, entry in example["inputs"].items()]
    bindings = {entry["name"]: source_of(Input(**entry), kind, bytes_follow=False).desc for entry in inputs}
    operation = resolve_json(fields, bindings)
    request = {
        "inputs": inputs,
        "ops": [{"primitive": fields, "args": {name: name for name in operation.arguments}}],
        "fetch": [name for name, argument in operation.arguments.items() if argument.role != "input"],
    }
    return request, operation.descriptor.to_json()
