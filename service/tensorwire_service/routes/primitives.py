"""Builds, pins and looks up primitives."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Header

from tensorwire_engine.compiler.primitive import Primitive
from tensorwire_engine.core.errors import PrimitiveNotFound, brief
from tensorwire_engine.primitives.contract.operation import Operation
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.cache import Build
from tensorwire_engine.runtime.engine import Engine, built
from tensorwire_engine.runtime.pins import Pin

from ..accepting import is_program
from ..api.call import Call, ThisCall
from ..api.openapi import DESCRIPTOR, takes
from ..api.schemas import DescribedPrimitive, PlanStep, PrimitiveInfo, ProgramPlan
from ..http import media
from ..threads import in_turn, result_of
from . import EngineName, make_router

router = make_router("primitives")

T = TypeVar("T")
Evict = Annotated[
    bool, Header(alias="Tensorwire-Evict", description="If the session is full, unpin its least recently used.")
]
Prefer = Annotated[str, Header(description="With `return=minimal`, `args` is left empty. A model has hundreds.")]


@router.post("/v1/primitives", response_model=PrimitiveInfo, openapi_extra=takes(DESCRIPTOR))
async def create_primitive(call: ThisCall, engine: EngineName = "auto") -> dict[str, Any]:
    """Builds a descriptor's primitive, or finds it in the cache."""
    chosen = await call.service.engine(engine)
    operation = await _from_descriptor(call, lambda fields, _: _resolve(fields))
    chosen.check_room_to_build(operation, call.tenant)
    build, cache_hit = chosen.build(operation, call.tenant, call.tenant.budget(chosen))
    await result_of(build)
    return _describe(chosen, build, cache_hit)


@router.post("/v1/sessions/{session_id}/primitives", response_model=PrimitiveInfo, openapi_extra=takes(DESCRIPTOR))
async def create_session_primitive(
    call: ThisCall, session_id: str, evict: Evict = False, prefer: Prefer = ""
) -> dict[str, Any]:
    """Builds on the session's engine, and pins the id: it stays valid in this session, whatever the cache evicts."""
    session = call.session(session_id)
    operation, pin = await _from_descriptor(call, partial(_resolve_with_pin, session.engine))
    session.check_room_to_build(operation)
    build, cache_hit = session.build_pinned(pin, operation)
    await result_of(build)
    description = _describe(session.engine, build, cache_hit, with_args="return=minimal" not in prefer)
    session.pin(pin, evict=evict)
    return description


@router.delete("/v1/sessions/{session_id}/primitives/{primitive_id}", status_code=204)
async def unpin_primitive(call: ThisCall, session_id: str, primitive_id: str) -> None:
    """Unpins the id. Requests that were accepted still run."""
    call.session(session_id).unpin(primitive_id)


@router.get("/v1/primitives/{primitive_id}", response_model=DescribedPrimitive)
async def get_primitive(call: ThisCall, primitive_id: str) -> dict[str, Any]:
    """A cached primitive, with its canonical descriptor and, for a program, its plan."""
    for engine in call.service.engines_in_use():
        if build := engine.cache.find(primitive_id):
            details = await in_turn(call.tenant, partial(_details, built(build)))
            return _describe(engine, build, cache_hit=True) | details
    raise PrimitiveNotFound(f"no engine has the primitive {brief(primitive_id)}: it may have been evicted")


async def _from_descriptor(call: Call, resolve: Callable[[object, bytes], T]) -> T:
    """Applies `resolve` to the body's values and text. For a program, which may take long, that runs on a thread."""
    media.sent(call.headers, media.JSON)
    text = await call.json_text(None)
    found: T | partial[T] = await call.interpreted(
        text, lambda fields: partial(resolve, fields, text) if is_program(fields) else resolve(fields, text)
    )
    return await in_turn(call.tenant, found) if isinstance(found, partial) else found


def _resolve(fields: object) -> Operation:
    operation = resolve_json(fields)
    _ = operation.key  # computed here and cached, since it is as slow as resolving for a large program
    return operation


def _resolve_with_pin(engine: Engine, fields: object, text: bytes) -> tuple[Operation, Pin]:
    operation = _resolve(fields)
    return operation, Pin(operation.id_on(engine.id), text)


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


def _describe(engine: Engine, build: Build, cache_hit: bool, with_args: bool = True) -> dict[str, Any]:
    primitive = built(build)
    arguments = primitive.operation.arguments if with_args else {}
    launches = engine.launch_budget.launches_of(primitive)
    return {
        "id": primitive.operation.id_on(engine.id),
        "engine": engine.id,
        "implementation": primitive.implementation,
        "cache_hit": cache_hit,
        "scratchpad_bytes": primitive.scratchpad_bytes,
        "work": primitive.work,
        **({"built_launches": launches} if launches else {}),
        "args": {
            name: {**desc.to_json(), "size_bytes": desc.size_bytes, "role": role}
            for name, (desc, role) in arguments.items()
        },
    }
