from __future__ import annotations

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyopencl as cl

from ...compiler.attention import AttentionJob, PagedDecode
from ...compiler.concurrency import Footprints
from ...compiler.device import Declined, Device, Launch, Memory, Queue, Replay
from ...compiler.sort_scan import Book, SortScanJob
from ...compiler.sweep import MatrixProduct, Sweep
from ...core.dtypes import Array, DType
from ...core.errors import DeviceLost, OutOfMemory, TensorwireError, Unimplemented
from .attention import attention_recipes
from .binaries import KernelCache
from .cuda import cuda_driver
from .decode import decode_recipe
from .depthwise import Depthwise
from .driver import Driver
from .launches import KernelLaunch
from .map import MapSkeleton
from .multi_tensor import combined
from .opencl_driver import OpenClDriver
from .pinned import PinnedPool, lend
from .portable_product import PortableProduct
from .reduce import ReduceSkeleton
from .skeleton import Recipe, Skeleton
from .sort_scan import recipes
from .tensor_core_product import CoreProduct
from .tensor_maps import TensorMaps
from .thin_product import ThinProduct
from .tuning import tuning_for

_log = logging.getLogger("tensorwire")

_STAGING_BYTES = 4 * 2**20
_MOST_IDLE = 16  # queues, and staging buffers


def _context_on(device: cl.Device) -> cl.Context:
    try:
        return cl.Context([device])
    except cl.Error as error:
        if error.code not in (cl.status_code.OUT_OF_HOST_MEMORY, cl.status_code.OUT_OF_RESOURCES):
            raise
        raise OutOfMemory(f"{device.name.strip()} cannot be opened: other programs may hold all its memory") from error


class OpenClDevice(Device):
    kind = "opencl"
    is_host = False

    def __init__(self, device: cl.Device, cuda_graphs: bool) -> None:
        context = _context_on(device)
        self.driver: Driver = (cuda_driver(device) if cuda_graphs else None) or OpenClDriver(context)
        self.overlaps_launches = self.driver.overlaps_launches
        self.driver_device = device
        self.memory_bytes = device.global_mem_size
        self.largest_allocation = device.max_mem_alloc_size
        self.kernel_cache = KernelCache(context, self.driver.load)
        self._tensor_maps = TensorMaps(self, self.kernel_cache)
        self.tuning = tuning_for(device)
        self._tuning_lock = threading.Lock()
        self._queues: dict[bool, deque[Queue]] = defaultdict(lambda: deque(maxlen=_MOST_IDLE))
        self._staging: deque[Array] = deque(maxlen=_MOST_IDLE)
        self._pinned = PinnedPool(self.driver.pin)

    @property
    def configuration(self) -> object:
        return self.tuning

    def allocate(self, size: int) -> Memory:
        return self.driver.allocate(size)

    @contextmanager
    def queue(self, profiling: bool = False) -> Iterator[Queue]:
        try:
            queue = self._queues[profiling].pop()
        except IndexError:
            queue = self.driver.queue(profiling)
        yield queue
        self._queues[profiling].append(queue)

    def staging(self) -> Array:
        try:
            pinned = self._staging.pop()
        except IndexError:
            pinned = self.driver.pin(_STAGING_BYTES)
        return lend(pinned, _STAGING_BYTES, self._staging)

    def host_memory(self, size: int) -> Array:
        return self._pinned.take(size)

    def pinned_memory(self, size: int) -> Array:
        return self.driver.pin(size) if 0 < size <= self.largest_allocation else super().pinned_memory(size)

    def replay(self, launches: Sequence[Launch], footprints: Footprints) -> Replay:
        return self.driver.replay(launches, footprints)

    def require_f64(self) -> None:
        if "cl_khr_fp64" not in self.driver_device.extensions.split():
            name = self.driver_device.name.strip()
            raise Unimplemented(f"{name} cannot compute in f64 (it lacks cl_khr_fp64): use f32, or the cpu engine")

    @property
    def has_cores(self) -> bool:
        return bool(self.tuning.cores)

    def has_cores_for(self, dtype: DType, multiply_adds: int) -> bool:
        return dtype in (DType.BF16, DType.F16) and bool(self.tuning.cores_for(CoreProduct.name, multiply_adds))

    def arranged(self, sweep: Sweep, book: Book) -> list[Sweep]:
        return self._skeleton(sweep).arranged(book)

    def parts(self, sweep: Sweep) -> int:
        return self._skeleton(sweep).best_parts()

    def compile(self, sweep: Sweep) -> Launch:
        return self._launch(self._skeleton(sweep).recipe())

    def compile_independent(self, sweeps: Sequence[Sweep]) -> list[Launch]:
        return [self._launch(recipe) for recipe in combined(sweeps, self.tuning)]

    def compile_sort_scan(self, job: SortScanJob, book: Book) -> list[Launch]:
        return [self._launch(recipe) for recipe in recipes(job, book)]

    def compile_attention(self, job: AttentionJob) -> list[Launch]:
        if isinstance(job, PagedDecode):
            return [self._launch(decode_recipe(job, self.tuning))]
        return [self._launch(recipe) for recipe in attention_recipes(job, self.tuning)]

    def _launch(self, recipe: Recipe) -> Launch:
        name, is_last_resort = "large " * recipe.has_large_tile + recipe.kernel, recipe.variant == "general"

        def explain(error: Exception) -> Exception:
            return error if is_last_resort or not self._is_alive() else self._refuse(name, error)

        return KernelLaunch.of(recipe, self.driver, self.kernel_cache, self._tensor_maps, explain)

    def _refuse(self, kernel: str, error: Exception) -> Declined:
        _log.warning("the driver cannot build %s, so slower kernels serve until the server restarts: %s", kernel, error)
        with self._tuning_lock:
            self.tuning = replace(self.tuning, refused=self.tuning.refused | {kernel})
        return Declined(f"the driver cannot build {kernel}")

    def close(self) -> None:
        self.kernel_cache.close()
        self._pinned.close()

    def diagnose(self, error: Exception) -> TensorwireError:
        if not (failure := self.driver.failure(error)):
            return super().diagnose(error)
        if not self._is_alive():
            return DeviceLost(f"the device stopped working, and its tensors are lost: {failure.routine} failed")
        if failure.is_out_of_memory:
            return OutOfMemory("the device has less free memory than its limit: another program may hold some")
        return super().diagnose(error)

    def _is_alive(self) -> bool:
        """After a kernel faults, every later command of the context fails."""
        try:
            self.driver.queue(profiling=False).write(self.allocate(1), 0, np.zeros(1, np.uint8))
        except Exception as error:
            return isinstance(error, cl.MemoryError | MemoryError)
        return True

    def _skeleton(self, sweep: Sweep) -> Skeleton:
        if not sweep.reductions:
            return MapSkeleton(sweep, self.tuning)
        product, is_f32 = MatrixProduct.find(sweep), sweep.real is DType.F32  # the specialized kernels sum in f32
        if is_f32 and (depthwise := Depthwise.find(sweep, self.tuning)):
            return depthwise
        if is_f32 and (thin := ThinProduct.find(sweep, self.tuning)):
            return thin
        if product and product.m and product.n:
            on_cores = CoreProduct.find(sweep, product, self.tuning) if is_f32 else None
            return on_cores or PortableProduct(sweep, self.tuning, product)
        return ReduceSkeleton(sweep, self.tuning)
