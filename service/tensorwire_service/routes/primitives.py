"""Builds primitives, and looks them up."""

from functools import partial
from typing import Any

from tensorwire_engine.compiler.builder import Primitive
from tensorwire_engine.core.errors import PrimitiveNotFound, brief
from tensorwire_engine.primitives.contract.operation import Operation
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.cache import Build
from tensorwire_engine.runtime.engine import Engine, built

from ..api.call import Call, ThisCall
from ..api.execution import is_program
from ..api.openapi import DESCRIPTOR, takes
from ..api.schemas import DescribedPrimitive, PlanStep, PrimitiveInfo, ProgramPlan
from ..threads import in_turn, result_of
from . import EngineName, make_router

router = make_router("primitives")


@router.post("/v1/primitives", response_model=PrimitiveInfo, openapi_extra=takes(DESCRIPTOR))
async def create_primitive(call: ThisCall, engine: EngineName = "auto") -> dict[str, Any]:
    """Builds a descriptor's primitive, or finds it in the cache."""
    chosen = await call.service.engine(engine)
    operation = await _operation(call)
    chosen.check_room_to_build(operation, call.tenant)
    build, cache_hit = chosen.build(operation, call.tenant)
    await result_of(build)
    return _describe(chosen, build, cache_hit)


@router.post("/v1/sessions/{session_id}/primitives", response_model=PrimitiveInfo, openapi_extra=takes(DESCRIPTOR))
async def create_session_primitive(call: ThisCall, session_id: str) -> dict[str, Any]:
    """The same on the session's engine. The id stays good in this session, whatever the cache evicts."""
    session = call.session(session_id)
    operation = await _operation(call)
    session.check_room_to_build(operation)
    build, cache_hit = session.build(operation)
    await result_of(build)
    description = _describe(session.engine, build, cache_hit)
    session.pin(description["id"], build)
    return description


@router.get("/v1/primitives/{primitive_id}", response_model=DescribedPrimitive)
async def get_primitive(call: ThisCall, primitive_id: str) -> dict[str, Any]:
    """A cached primitive, with its canonical descriptor and, for a program, its plan."""
    for engine in call.service.engines_in_use():
        if build := engine.cache.find(primitive_id):
            details = await in_turn(call.tenant, partial(_details, built(build)))
            return _describe(engine, build, cache_hit=True) | details
    raise PrimitiveNotFound(f"no engine has the primitive {brief(primitive_id)}: it may have been evicted")


async def _operation(call: Call) -> Operation:
    found = await call.only_json(lambda fields: partial(_resolve, fields) if is_program(fields) else _resolve(fields))
    return found if isinstance(found, Operation) else await in_turn(call.tenant, found)


def _resolve(fields: object) -> Operation:
    operation = resolve_json(fields)
    _ = operation.key  # remembered, and as slow for a large program
    return operation


def _details(primitive: Primitive) -> dict[str, Any]:
    descriptor, outline = primitive.operation.descriptor, primitive.outline
    if descriptor.kind != "program":
        return {"descriptor": descriptor.to_json()}
    steps = [
        PlanStep(ops=list(origins), descriptor=op.descriptor.to_json(), implementation=name, launches=len(launches))
        for op, name, origins, launches in outline.stages
    ]
    prepared = [own.primitive.operation.arguments["dst"].desc.size_bytes for own in outline.preparations]
    plan = ProgramPlan(
        steps=steps,
        launches=len(primitive.launches),
        live_bytes=outline.live_bytes,
        prepared=len(prepared),
        prepared_bytes=sum(prepared),
    )
    return {"descriptor": descriptor.to_json(), "plan": plan}


def _describe(engine: Engine, build: Build, cache_hit: bool) -> dict[str, Any]:
    primitive = built(build)
    return {
        "id": primitive.operation.id_on(engine.id),
        "engine": engine.id,
        "implementation": primitive.implementation,
        "cache_hit": cache_hit,
        "scratchpad_bytes": primitive.scratchpad_bytes,
        "work": primitive.work,
        "args": {
            name: {**desc.to_json(), "size_bytes": desc.size_bytes, "role": role}
            for name, (desc, role) in primitive.operation.arguments.items()
        },
    }
