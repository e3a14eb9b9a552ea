"""The JSON that the routes answer."""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tensorwire_engine.core.dtypes import DType


class Problem(TypedDict):
    """An error. `accepted` is there when the request failed while it ran; any other has changed nothing."""

    status: int
    code: str
    detail: str
    op: NotRequired[int]
    argument: NotRequired[str]
    limit: NotRequired[int]
    accepted: NotRequired[bool]


class Health(TypedDict):
    status: Literal["ok"]


@with_config(ConfigDict(extra="allow"))
class EngineInfo(TypedDict):
    id: str
    kind: str
    device_type: str
    name: str
    memory_bytes: int


class EngineList(TypedDict):
    engines: list[EngineInfo]


class CacheInfo(TypedDict):
    size: int
    capacity: int
    hits: int
    misses: int
    evictions: int


class Memory(TypedDict):
    dims: list[int]
    dtype: DType
    format: NotRequired[str]
    strides: NotRequired[list[int]]


class ArgumentInfo(Memory):
    size_bytes: int
    role: Literal["input", "output", "inout"]


class PrimitiveInfo(TypedDict):
    id: str
    engine: str
    implementation: str
    cache_hit: bool
    scratchpad_bytes: int
    work: int
    built_launches: NotRequired[int]
    args: dict[str, ArgumentInfo]


class PlanStep(TypedDict):
    """One primitive that runs, and the `ops` of the program that it stands for."""

    ops: list[str]
    descriptor: dict[str, Any]
    implementation: str
    launches: int


class ProgramPlan(TypedDict):
    """`live_bytes` is the most that the intermediates hold at once; `prepared` counts values kept for `constants`."""

    steps: list[PlanStep]
    launches: int
    live_bytes: int
    prepared: int
    prepared_bytes: int


class DescribedPrimitive(PrimitiveInfo):
    descriptor: dict[str, Any]
    plan: NotRequired[ProgramPlan]


class TensorInfo(Memory):
    name: str
    size_bytes: int


class TensorList(TypedDict):
    tensors: list[TensorInfo]


class TensorData(Memory):
    """`data` is nested, in logical order. Non-finite values are "NaN", "Infinity" and "-Infinity"."""

    name: str
    data: Any


class _Timing(TypedDict):
    kind: str
    prop: str
    implementation: str
    shapes: str
    start_seconds: float
    device_seconds: float


class StepProfile(_Timing):
    """One primitive that a program runs, and the `ops` that it stands for."""

    ops: NotRequired[list[str]]


class OpProfile(_Timing):
    """`shapes` is for people to read. `start_seconds` is on a clock of the server's, whose zero means nothing."""

    steps: NotRequired[list[StepProfile]]


class Outputs(TypedDict):
    outputs: list[TensorData]
    profile: NotRequired[list[OpProfile]]


class SessionInfo(TypedDict):
    """`tensors` is their number, `streams` their names, and `pending` the requests accepted but not finished."""

    id: str
    engine: str
    ttl_seconds: int | float
    used_bytes: int
    tensors: int
    streams: list[str]
    pending: int
    parked: NotRequired[bool]


class SessionList(TypedDict):
    sessions: list[SessionInfo]


class StreamInfo(TypedDict):
    """`sequence` is the last `Tensorwire-Sequence` that the stream accepted."""

    name: str
    scratchpad_bytes: int
    scratchpad_allocations: int
    pending: int
    sequence: int | None


class GroupInfo(TypedDict):
    name: str
    rank: int
    size: int
    timeout_seconds: float
    vote: bool
    state: Literal["joining", "connected", "failed"]
    failure: str | None


class Cancellation(TypedDict):
    """How many accepted requests will not run."""

    cancelled: int
