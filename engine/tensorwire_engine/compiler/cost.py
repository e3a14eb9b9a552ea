"""Estimates a primitive's cost to build and to run, from what it asks the device to compile.

Work is measured in multiply-adds of a matrix product. Everything else is weighted by roughly how much slower it is. So
the count tracks time within a small factor, and is the same on every machine and under any load.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..core.errors import LimitExceeded
from ..primitives.contract.operation import Operation
from ..primitives.kinds.attention import Attention
from ..primitives.kinds.recurrent import Recurrent
from ..programs.model import Program
from .attention import AttentionJob
from .device import Cost, Device, Launch
from .limits import Limits, check_limit, option
from .sort_scan import Book, SortScanJob, Suppress
from .sweep import MatrixProduct, Sweep

_STEP = 8  # the work of one formula node on one element
_HOST_LAUNCH, _DEVICE_LAUNCH = 2**20, 2**26


def check_work(what: str, work: int, limits: Limits, device: Device) -> None:
    setting = "max_cpu_work" if device.is_host else "max_work"
    check_limit(f"the work of {what}, in multiply-adds,", work, getattr(limits, setting), setting)


def check_descriptor(operation: Operation, limits: Limits, device: Device) -> None:
    """Checks the limits that need no build, so that an oversized descriptor is refused quickly."""
    descriptor, ops = operation.descriptor, [operation]
    if isinstance(descriptor, Program):
        check_limit("the depth of nested programs", descriptor._depth, limits.max_program_depth, "max_program_depth")
        ops = list(descriptor._unfolded())
        check_limit("the number of the program's ops", len(ops), limits.max_program_ops, "max_program_ops")
    post_ops = max((len(op.descriptor.post_ops) for op in ops), default=0)
    check_limit("the number of post-ops", post_ops, limits.max_post_ops, "max_post_ops")
    steps = sum(map(_recurrent_steps, ops))
    check_limit(
        "the number of recurrent steps, times layers,", steps, limits.max_recurrent_steps, "max_recurrent_steps"
    )
    check_work("attention alone", sum(map(_least_attention_work, ops)), limits, device)


def _recurrent_steps(operation: Operation) -> int:
    if not isinstance(operation.descriptor, Recurrent):
        return 0
    descs = vars(operation.descriptor)
    return max(int(descs["src_layer"].dims[0]), 1) * int(descs["weights_iter"].dims[0])


def _least_attention_work(operation: Operation) -> int:
    if not isinstance(operation.descriptor, Attention):
        return 0
    query, value = (operation.arguments[name].desc.dims for name in ("query", "value"))
    keys = min(query[2], value[2]) // 2 if operation.descriptor.causal else value[2]
    return math.prod(query[:3]) * keys * (query[3] + value[3] + 8 * _STEP)


def _sweep_work(sweep: Sweep) -> int:
    elements, steps = math.prod(sweep.dims), _STEP * (len(sweep.nodes) + len(sweep.stores))
    if product := MatrixProduct.find(sweep):  # each element of an operand or of the result is computed only once
        touched = elements // sweep.size(product.m) + elements // sweep.size(product.n) + sweep.rows
        return elements + steps * touched
    return elements * steps


class Meter:
    """Wraps the device during one build. Counts its work and launches, and stops it as soon as it passes a limit.

    `reserve` is called with the number of launches so far, and raises if the host has no room for them.
    """

    def __init__(
        self, device: Device, limits: Limits, reserve: Callable[[int], None], check_running: Callable[[], None]
    ) -> None:
        self._device = device
        self._limits = limits
        self._reserve = reserve
        self._check_running = check_running
        self.cost = Cost()
        self._deadline = time.thread_time() + limits.max_build_seconds  # this clock stops during Ctrl-Z
        self._earliest_deadline = time.monotonic() + limits.max_build_seconds  # and this one takes no system call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def compile(self, sweep: Sweep) -> Launch:
        self._count(_sweep_work(sweep), 1)
        return self._device.compile(sweep)

    def compile_independent(self, sweeps: Sequence[Sweep]) -> list[Launch]:
        self._count(sum(map(_sweep_work, sweeps)), len(sweeps))
        return self._device.compile_independent(sweeps)

    def compile_sort_scan(self, job: SortScanJob, book: Book) -> list[Launch]:
        elements = job[0].elements
        steps = job.kept.dims[1] if isinstance(job, Suppress) else elements.bit_length()
        self._count(_STEP * elements * steps, 1)
        return self._device.compile_sort_scan(job, book)

    def compile_attention(self, job: AttentionJob) -> list[Launch]:
        launches = self._device.compile_attention(job)
        self._count(job.multiply_adds + 8 * _STEP * math.prod(job.dims), len(launches))
        return launches

    def charge(self, cost: Cost) -> None:
        self._check_running()
        if time.monotonic() > self._earliest_deadline and time.thread_time() > self._deadline:
            seconds = self._limits.max_build_seconds
            raise LimitExceeded(f"the build takes more than {seconds:g} s; {option('max_build_seconds')} raises that")
        self.cost = Cost(self.cost.work + cost.work, self.cost.launches + cost.launches)
        check_work("this primitive so far", self.cost.work, self._limits, self._device)
        self._reserve(self.cost.launches)

    def _count(self, work: int, launches: int) -> None:
        self.charge(Cost(work + launches * (_HOST_LAUNCH if self._device.is_host else _DEVICE_LAUNCH), launches))
