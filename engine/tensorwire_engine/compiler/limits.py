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
    """Each field is the server setting of the same name."""

    max_tensor_bytes: int = 16 * 2**30
    memory_limit: int | Percentage | None = None
    """The limit for each device. None means 90% of the device's memory."""
    session_memory_limit: int | None = None
    max_tensors: int = 2**18
    """Per session."""
    max_primitives: int = 4096
    """The primitives pinned in one session."""
    max_streams: int = 64
    """Per session."""
    max_running_requests: int = 4
    """Per session. The session's other streams wait for a turn."""
    max_queued_requests: int = 1024
    """Per stream."""
    max_post_ops: int = MAX_POST_OPS
    max_program_ops: int = MAX_UNFOLDED_OPS
    max_program_depth: int = MAX_DEPTH
    max_recurrent_steps: int = 2**15
    """Steps times layers in one primitive. Each step is lowered separately."""
    max_cpu_work: int = 2**46
    """The work of one request on the `cpu` engine, as `cost.py` counts it."""
    max_work: int = 2**53
    """The work of one request on any other engine."""
    max_builds: int = 8
    """The builds that run at once."""
    max_queued_builds: int = 1024
    """Per session."""
    max_build_seconds: float = 600
    max_built_launches: int = 500_000
    """The total launches of the large primitives that an engine keeps built. See `runtime/host_memory.py`."""
    cache_capacity: int = 1024
    """The number of primitives in each engine's cache."""

    def memory_limit_on(self, device_bytes: int) -> int:
        limit = self.memory_limit or Percentage(90)
        return int(device_bytes * limit.percent / 100) if isinstance(limit, Percentage) else limit


def option(setting: str) -> str:
    return f"the server's --{setting.replace('_', '-')} or TENSORWIRE_{setting.upper()}"


def check_limit(what: str, amount: int, limit: int, setting: str, argument: str | None = None) -> None:
    if amount > limit:
        detail = f"{what} is {amount:,}, above the limit of {limit:,}; {option(setting)} raises it"
        raise LimitExceeded(f"{argument}: {detail}" if argument else detail, argument=argument, limit=limit)
