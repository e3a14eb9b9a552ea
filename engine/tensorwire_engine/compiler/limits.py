"""The limits that an engine enforces."""

from __future__ import annotations

from dataclasses import dataclass

from ..core.errors import LimitExceeded
from ..primitives.contract.attributes import MAX_POST_OPS
from ..programs.model import MAX_DEPTH, MAX_UNFOLDED_OPS


@dataclass(frozen=True)
class Percentage:
    """A share of a device's memory."""

    percent: float

    def __str__(self) -> str:
        return f"{self.percent:g}%"


@dataclass(frozen=True)
class Limits:
    """Each is a setting of the same name."""

    max_tensor_bytes: int = 16 * 2**30
    memory_limit: int | Percentage | None = None
    """For each engine. None is 90% of the device's memory."""
    session_memory_limit: int | None = None
    max_tensors: int = 2**18
    """In one session."""
    max_primitives: int = 4096
    """Pinned in one session."""
    max_streams: int = 64
    """In one session."""
    max_running_requests: int = 4
    """In one session. Its other streams wait for a turn."""
    max_queued_requests: int = 1024
    """On one stream."""
    max_post_ops: int = MAX_POST_OPS
    max_program_ops: int = MAX_UNFOLDED_OPS
    max_program_depth: int = MAX_DEPTH
    max_recurrent_steps: int = 2**15
    """Steps times layers in one primitive. Each step is lowered separately."""
    max_cpu_work: int = 2**46
    """Of one request on the cpu engine, as `cost.py` counts it."""
    max_work: int = 2**53
    """The same on any other engine."""
    max_builds: int = 8
    """Running at once."""
    max_queued_builds: int = 1024
    """For one session."""
    max_build_seconds: float = 600
    max_built_launches: int = 500_000
    """In the large primitives that an engine keeps built. See `runtime/host_memory.py`."""
    cache_capacity: int = 1024
    """In primitives, for each engine."""

    def memory_limit_on(self, device_bytes: int) -> int:
        limit = self.memory_limit or Percentage(90)
        return int(device_bytes * limit.percent / 100) if isinstance(limit, Percentage) else limit


def option(setting: str) -> str:
    return f"the server's --{setting.replace('_', '-')} or TENSORWIRE_{setting.upper()}"


def check_limit(what: str, amount: int, limit: int, setting: str, argument: str | None = None) -> None:
    if amount > limit:
        detail = f"{what} is {amount:,}, above the limit of {limit:,}; {option(setting)} raises it"
        raise LimitExceeded(f"{argument}: {detail}" if argument else detail, argument=argument, limit=limit)
