"""A device with its cache, its memory and its threads."""

from __future__ import annotations

import logging
import time
import traceback
import weakref
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import cast

from ..compiler.builder import Implementations, Primitive, build
from ..compiler.cost import LaunchRoom, Meter, check_descriptor
from ..compiler.device import Device
from ..compiler.limits import Limits, check_limit, option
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
from .activity import Activity
from .cache import Build, PrimitiveCache
from .pool import Pool

_log = logging.getLogger("tensorwire")

# A stream holds a thread only while it has work, but may wait there for another stream: none may be left without.
_STREAM_THREADS = 2**16


class Engine:
    def __init__(self, id: str, device: Device, implementations: Implementations, limits: Limits) -> None:
        self.id = id
        self.device = device
        self.limits = limits
        self.pool = Pool(device, limits.memory_limit or device.memory_bytes * 9 // 10, self._diagnose)
        self._builders = FairWorkers(limits.max_builds, f"{id} build")
        self.cache = PrimitiveCache(limits.cache_capacity, self._builders)
        self.workers = Workers(_STREAM_THREADS, f"{id} stream")
        self.activity = Activity()
        self.is_verbose = False
        """Whether it profiles every request, and logs the timings."""
        self.is_stopped = False
        self.lost: DeviceLost | None = None
        """Set for good once the device has died."""
        self._implementations = implementations
        self._large: weakref.WeakSet[Primitive] = weakref.WeakSet()
        self._room = LaunchRoom(limits.max_built_launches, partial(self.cache.evict_oldest, self._large.__contains__))

    def stop(self) -> None:
        """Fails the work that has not started, and waits for that which has: no driver may be in use at exit."""
        self.is_stopped = True
        self.workers.shutdown()
        self._builders.shutdown()
        self.device.close()

    def check_running(self) -> None:
        if self.lost:
            raise self.lost._copy()
        if self.is_stopped:
            raise Unavailable("the server is stopping")

    def build(self, operation: Operation, owner: Hashable = None) -> tuple[Build, bool]:
        """Finds the primitive or starts to build it, and says whether it was a hit. Never blocks. Owners take turns."""
        return self.cache.find_or_build(operation.id_on(self.id), lambda: self._build(operation), owner)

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
        what = f"the size in bytes of {desc}"
        check_limit(what, desc.size_bytes, self.limits.max_tensor_bytes, "max_tensor_bytes", argument)
        if desc.size_bytes > (largest := self.device.largest_allocation):
            detail = f"{what} is {desc.size_bytes:,}, but {self.id} allocates at most {largest:,} at once"
            raise LimitExceeded(f"{argument}: {detail}" if argument else detail, argument=argument, limit=largest)

    def explain(self, error: Exception) -> TensorwireError:
        """Any exception as an error for the client, without a traceback."""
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

    def _build(self, operation: Operation) -> Primitive | TensorwireError:
        start = time.perf_counter()
        meter = Meter(self.device, self.limits, self._room, self.check_running)
        try:
            self.check_running()
            for name, argument in operation.arguments.items():
                self.check_size(argument.desc, name)
            check_descriptor(operation, self.limits, self.device)
            primitive = replace(build(operation, cast(Device, meter), self._implementations), work=meter.work)
        except Exception as error:
            self._room.give_back(meter.room_taken)
            return self.explain(error)
        finally:
            self.activity.builds.add(time.perf_counter() - start)
        if meter.room_taken:
            self._large.add(primitive)
            weakref.finalize(primitive, self._room.give_back, meter.room_taken)
        return primitive


def built(build: Build) -> Primitive:
    """Waits for a build, and raises its error if it failed."""
    outcome = build.result()
    if isinstance(outcome, TensorwireError):
        raise outcome._copy()
    return outcome
