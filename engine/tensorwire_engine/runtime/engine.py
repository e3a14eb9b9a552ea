"""A device with its cache, its memory and its threads."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import cast

from ..compiler.builder import Implementations, build
from ..compiler.cost import Meter, check_descriptor
from ..compiler.device import Device, Halt
from ..compiler.limits import Limits, check_limit, option
from ..compiler.primitive import Primitive
from ..compiler.stages import SharedTemplates
from ..core.errors import (
    Busy,
    DeviceLost,
    LimitExceeded,
    PrimitiveNotFound,
    TensorwireError,
    Unavailable,
    brief,
    for_the_log,
)
from ..core.memory import MemoryDesc
from ..core.workers import FairWorkers, Workers
from ..primitives.contract.operation import Operation
from ..programs.binding import resolve_json
from .activity import Activity
from .cache import Build, CacheEntry, PrimitiveCache
from .host_memory import HostShare, LaunchBudget, Reservation
from .pins import Pin
from .pool import Budget, Pool

_log = logging.getLogger("tensorwire")

# A stream holds a thread only while it has work, but may block on it for another stream. Too few would deadlock.
_STREAM_THREADS = 2**16


class Engine:
    def __init__(
        self, id: str, device: Device, implementations: Implementations, limits: Limits, pool: Pool | None = None
    ) -> None:
        """`pool` is that of another engine whose device allocates from the same memory."""
        self.id = id
        self.device = device
        self.limits = limits
        self.pool = pool or Pool(device, limits.memory_limit_on(device.memory_bytes), self._diagnose)
        self._builders = FairWorkers(limits.max_builds, f"{id} build")
        self.cache = PrimitiveCache(limits.cache_capacity, self._builders)
        self.launch_budget = LaunchBudget(limits.max_built_launches, self.cache.evict)
        self.workers = Workers(_STREAM_THREADS, f"{id} stream")
        self.activity = Activity()
        self.is_verbose = False
        """Whether it profiles every request, and logs the timings."""
        self.halt = Halt()
        """Set when the engine stops."""
        self.lost: DeviceLost | None = None
        """Set for good once the device has died."""
        self._implementations = implementations
        self._templates = SharedTemplates()
        self._no_token = Budget(None, "")

    @property
    def is_stopped(self) -> bool:
        return self.halt.is_set

    def stop(self) -> None:
        """Fails the work that has not started and waits for the rest, so that no driver call is running at exit."""
        self.halt.set()
        self.workers.shutdown()
        self._builders.shutdown()
        self.device.close()

    def check_running(self) -> None:
        if self.lost:
            raise self.lost._copy()
        if self.is_stopped:
            raise Unavailable("the server is stopping")

    def build(self, operation: Operation, owner: Hashable = None, token: Budget | None = None) -> tuple[Build, bool]:
        """Finds the primitive or starts to build it, and says whether it was a hit. Never blocks.

        The builds of different owners take turns. A new primitive's launches are charged to `token`.
        """
        return self._find_or_build(operation.id_on(self.id), lambda: operation, owner, token)[1:]

    def build_pinned(
        self, pin: Pin, owner: Hashable, token: Budget, operation: Operation | None = None
    ) -> tuple[Build, bool]:
        """Like `build`, and makes the pin hold the result. `operation` saves resolving the pin's descriptor."""
        pin.entry, started, is_hit = self._find_or_build(
            pin.id, lambda: operation or resolve_json(pin.descriptor()), owner, token
        )
        return started, is_hit

    def check_room_to_build(self, operation: Operation, owner: Hashable) -> None:
        limit = self.limits.max_queued_builds
        if self._builders.waiting(owner) >= limit and operation.id_on(self.id) not in self.cache:
            raise Busy(f"{limit:,} builds are waiting already; {option('max_queued_builds')} raises that", limit=limit)

    def primitive(self, operation: Operation) -> Primitive:
        return built(self.build(operation)[0])

    def find(self, id: str) -> Build:
        if found := self.cache.find(id):
            return found
        raise PrimitiveNotFound(
            f"{self.id} has no primitive {brief(id)}: it may have been evicted; send its descriptor"
        )

    def check_size(self, desc: MemoryDesc, argument: str | None = None) -> None:
        largest = self.device.largest_allocation
        if desc.size_bytes <= min(self.limits.max_tensor_bytes, largest):
            return
        what = f"the size in bytes of {desc}"
        check_limit(what, desc.size_bytes, self.limits.max_tensor_bytes, "max_tensor_bytes", argument)
        detail = f"{what} is {desc.size_bytes:,}, but {self.id} allocates at most {largest:,} at once"
        raise LimitExceeded(f"{argument}: {detail}" if argument else detail, argument=argument, limit=largest)

    def explain(self, error: Exception) -> TensorwireError:
        """Turns any exception into an error for the client, without a traceback. Logs an unexpected one."""
        if isinstance(error, TensorwireError):
            return error._copy()
        _log.error("%s failed\n%s", self.id, for_the_log(error))
        traceback.clear_frames(error.__traceback__)
        return self._diagnose(error)

    def _diagnose(self, error: Exception) -> TensorwireError:
        diagnosis = self.device.diagnose(error)
        if isinstance(diagnosis, DeviceLost) and not self.lost:
            self.lost = diagnosis._copy()
            _log.critical("%s is lost, and /healthz fails until the server is restarted", self.id)
        return diagnosis

    def _find_or_build(
        self, id: str, resolve: Callable[[], Operation], owner: Hashable, token: Budget | None
    ) -> tuple[CacheEntry, Build, bool]:
        def build_for_token(entry: CacheEntry) -> Primitive | TensorwireError:
            return self._build(resolve, self.launch_budget.share_of(token or self._no_token), entry)

        return self.cache.find_or_build(id, build_for_token, owner)

    def _build(
        self, resolve: Callable[[], Operation], share: HostShare, entry: CacheEntry
    ) -> Primitive | TensorwireError:
        start, reservation = time.perf_counter(), Reservation(share)
        meter = Meter(self.device, self.limits, partial(self.launch_budget.grow, reservation), self.check_running)
        try:
            self.check_running()
            operation = resolve()
            for name, argument in operation.arguments.items():
                self.check_size(argument.desc, name)
            check_descriptor(operation, self.limits, self.device)
            primitive = build(operation, cast(Device, meter), self._implementations, self._templates)
            primitive = replace(primitive, work=meter.cost.work)
        except Exception as error:
            self.launch_budget.release(reservation)
            return self.explain(error)
        finally:
            self.activity.builds.add(time.perf_counter() - start)
        self.launch_budget.commit(reservation, primitive, entry)
        return primitive


def built(build: Build) -> Primitive:
    """Waits for a build, and raises its error if it failed."""
    outcome = build.result()
    if isinstance(outcome, TensorwireError):
        raise outcome._copy()
    return outcome
