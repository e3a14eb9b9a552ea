"""Builds a primitive: finds the first implementation that takes it, and collects its launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.dtypes import DType
from ..core.errors import Unimplemented
from ..core.memory import MemoryDesc, is_padded
from ..primitives import Descriptor
from ..primitives.contract.operation import Operation, resolve
from ..primitives.contract.signature import IndexRule
from .attention import AttentionJob
from .collective import CollectiveLaunch, Message
from .device import Address, Declined, Device, Launch, PythonLaunch
from .expression import Expr, Type, largest, load, parameter, total
from .primitive import FLAG, STATUS, Outline, Primitive, Stage, previous
from .schedule import Schedule, partial_store
from .sort_scan import SortScanJob
from .stages import Location, Number, Placed, Placeholders, SharedTemplates, Templates
from .sweep import Store, Sweep
from .view import View


class Implementation(NamedTuple):
    name: str
    build: Callable[[Any, Plan], None]
    """Takes the kind's resolved descriptor. Raises `Declined` to leave it to the next implementation."""


Implementations = Mapping[str, Sequence[Implementation]]
"""For each kind: fastest first, the general one last."""


def build(
    operation: Operation, device: Device, implementations: Implementations, shared: SharedTemplates | None = None
) -> Primitive:
    """`shared` holds templates of earlier builds with this device and these implementations."""
    while True:
        templates = Templates(SharedTemplates() if shared is None else shared, device)
        primitive = _planned(operation, device, implementations, templates)
        with suppress(Declined):
            for part in (primitive, *(preparation.primitive for preparation in primitive.outline.preparations)):
                for launch in part.launches:
                    launch.wait_until_compiled()
            templates.share()
            return primitive


def _planned(operation: Operation, device: Device, implementations: Implementations, templates: Templates) -> Primitive:
    schedule = Schedule(device)
    for name, (desc, role) in operation.arguments.items():
        if role != "input" and is_padded(desc):
            schedule.launches.append(_clearing(name, desc.size_bytes))
    plan = Plan(operation, schedule, implementations, places=None, templates=templates)
    name = f"{device.kind}:{plan._dispatch()}"
    launches, rules = tuple(schedule.launches), tuple(schedule.index_rules)
    scratch, aliases = schedule.scratch, tuple(schedule.aliases)
    return Primitive(
        operation, name, launches, scratch.peak, rules, plan.outline, scratch.segments(), aliases, device.replay
    )


class Plan:
    """What an implementation writes to. Outputs never share memory with inputs, and their padding is already zero."""

    def __init__(
        self,
        operation: Operation,
        schedule: Schedule,
        implementations: Implementations,
        places: Mapping[str, Location] | None,
        is_strict: bool = True,
        templates: Templates | None = None,
    ) -> None:
        self._operation = operation
        self._schedule = schedule
        self.implementations = implementations
        self._places = places
        self._templates = templates
        self.is_strict = is_strict and operation.descriptor.math_mode == "strict"
        self.forward = operation.descriptor.prop.startswith("forward")
        self.real = operation.real
        """The dtype of its arithmetic, and of the intermediates that it keeps in the scratchpad."""
        self.outline = Outline()

    @property
    def is_on_host(self) -> bool:
        return self._schedule.device.is_host

    @property
    def overlaps_launches(self) -> bool:
        return self._schedule.device.overlaps_launches

    @property
    def has_cores(self) -> bool:
        return self._schedule.device.has_cores

    def has_cores_for(self, dtype: DType, multiply_adds: int) -> bool:
        return self._schedule.device.has_cores_for(dtype, multiply_adds)

    def has(self, argument: str) -> bool:
        return argument in self._operation.arguments

    def keeps(self, output: str) -> bool:
        return self._places is None or self._places[output] is not None

    def is_placed(self, name: str) -> bool:
        """Whether a program has given this stage a location of that name."""
        return self._places is not None and name in self._places

    def desc(self, argument: str) -> MemoryDesc:
        return self._operation.arguments[argument].desc

    def view(self, argument: str, desc: MemoryDesc | None = None) -> View:
        """The argument's memory, seen through its own descriptor or through `desc`."""
        return self._place(argument, desc or self.desc(argument))

    def view_before(self, argument: str) -> View:
        return self._place(previous(argument), self.desc(argument))

    def load(self, argument: str, type: Type = Type.REAL) -> Expr:
        if self._places and isinstance(number := self._places[argument], Number):
            return parameter(number.value, type)
        return load(self.view(argument), type)

    def store(self, argument: str, value: Expr) -> Store:
        return Store(self.view(argument), value)

    def scratch(self, desc: MemoryDesc) -> View:
        """A tensor in the scratchpad, which lasts until this primitive has run."""
        return self._schedule.scratch.book(desc)

    @property
    def segment_bytes(self) -> int:
        """The scratchpad is several buffers of this size, and no tensor may straddle two."""
        return self._schedule.scratch.segment_bytes

    def scratch_address(self, offset: int, size: int) -> Address:
        """For a program that lays out the scratchpad itself. `offset` counts through all the segments."""
        return self._schedule.scratch.address(offset, size)

    def unblocked(self, view: View) -> View:
        """`view`, or a copy of it without blocks."""
        return self._schedule.unblocked(view)

    def sweep(self, stores: Iterable[Store], over: Iterable[int] = ()) -> None:
        """Evaluates and stores. The formulas' reductions run `over` these axes."""
        self._schedule.add(replace(Sweep.of(stores, over, self.real), is_strict=self.is_strict))

    def sweep_independent(self, jobs: Iterable[Iterable[Store]]) -> None:
        """Sweeps without reductions that do not depend on each other. Those with one formula can share a launch."""
        self._schedule.add_independent(Sweep.of(stores, real=self.real) for stores in jobs)

    def run(self, job: SortScanJob) -> None:
        """Sorts, scans, locates or appends."""
        self._schedule.add_sort_scan(job)

    def send(self, message: Message, pieces: Sequence[View], *, in_place: bool = False) -> None:
        """Starts a collective on these dense, row-major tensors."""
        self._schedule.launches.append(CollectiveLaunch.of(message, pieces, "send in place" if in_place else "send"))

    def receive(self, message: Message, pieces: Sequence[View]) -> None:
        """Waits for the oldest collective that has been started, and stores its result."""
        self._schedule.launches.append(CollectiveLaunch.of(message, pieces, "receive"))

    def attend(self, job: AttentionJob) -> None:
        """Declines if the device has no kernel for the job."""
        self._schedule.launches += self._schedule.device.compile_attention(job)

    @contextmanager
    def attending(self, job: AttentionJob) -> Iterator[None]:
        """Runs the job after the block. If the device has no kernel for it, declines before the block compiles any."""
        launches = self._schedule.device.compile_attention(job)
        yield
        self._schedule.launches += launches

    def without_blocks(self, stores: Iterable[Store]) -> AbstractContextManager[Sweep]:
        """The stores as a sweep whose views can all be sliced and split. Run it, or its pieces, inside the block."""
        return self._schedule.without_blocks(Sweep.of(stores))

    def scope(self, skip: int = 0) -> AbstractContextManager[None]:
        """What is booked in the scratchpad inside the block, from `skip` bytes on, is free again after it."""
        return self._schedule.scratch.scope(skip)

    def partial_sums(self, term: Expr, over: Sequence[int], beside: Iterable[Store]) -> View:
        """Sums `term` in parts, while doing the stores `beside`. Returns the sums, parts first, row-major."""
        sweep = Sweep.of(beside, over, self.real)
        stores = [*sweep.stores, partial_store(sweep, total(term))]
        (sums,) = self._schedule.add_partial(Sweep.of(stores, over, self.real))
        return sums

    def status(self, broken: Expr) -> Store:
        """Stores whether any element breaks the op's index rule. The sweep must reduce all its axes."""
        assert self._operation.index_rule
        rules = self._schedule.index_rules
        rules.append(self._operation.index_rule)
        return Store(View.of(FLAG, STATUS, (len(rules) - 1) * FLAG.size_bytes), largest(broken.to(Type.REAL)))

    def nest(self, descriptor: Descriptor, **places: View) -> None:
        """Runs another primitive, each argument starting where its view does. Its scratch is booked inside ours."""
        starts = {name: Address(view.buffer, view.offset * view.dtype.itemsize) for name, view in places.items()}
        Plan(resolve(descriptor), self._schedule, self.implementations, starts, self.is_strict)._dispatch()

    def stage(
        self, operation: Operation, places: Mapping[str, Location], origins: tuple[str, ...], rule: IndexRule | None
    ) -> Placed:
        """Nests one op of a program. `rule` is its index rule, in the program's terms."""
        placeholders = Placeholders.of(operation, places)

        def lower(schedule: Schedule) -> str:
            locations = placeholders.locations(places)
            return Plan(operation, schedule, self.implementations, locations, self.is_strict)._dispatch()

        assert self._templates
        template = self._templates.get((operation.key, placeholders.pattern, self.is_strict), lower)
        placed = template.add_to(self._schedule, placeholders.moves)
        self._schedule.index_rules += (
            rule if rule and own == operation.index_rule else own for own in template.index_rules
        )
        self.outline.stages.append(Stage(operation, template.implementation, origins, placed.launches))
        return placed

    def stage_sweeps(
        self,
        sweeps: tuple[Sweep, ...],
        addresses: Mapping[str, Address],
        operation: Operation,
        implementation: str,
        origins: tuple[str, ...],
    ) -> Placed:
        """Adds a stage that is one sweep, or several independent ones without reductions.

        `addresses` says where each buffer of the sweeps starts. They must be aligned for any vector access.
        """

        def lower(schedule: Schedule) -> str:
            if len(sweeps) == 1:
                schedule.add(*sweeps)
            else:
                schedule.add_independent(sweeps)
            return implementation

        if sweeps[0].real is DType.F64:
            self._schedule.device.require_f64()
        assert self._templates
        template = self._templates.get(tuple([sweep.key for sweep in sweeps]), lower)
        placed = template.add_to(self._schedule, addresses)
        name = f"{self._schedule.device.kind}:{implementation}"
        self.outline.stages.append(Stage(operation, name, origins, placed.launches))
        return placed

    def build_apart(self, operation: Operation) -> Primitive:
        assert self._templates
        return _planned(operation, self._schedule.device, self.implementations, self._templates)

    def _place(self, buffer: str, desc: MemoryDesc) -> View:
        if self._places is None:
            return View.of(desc, buffer)
        place = self._places[buffer]
        assert isinstance(place, Address), f"{buffer} has no memory"
        return View.of(desc, *place)

    def _dispatch(self) -> str:
        descriptor, schedule = self._operation.descriptor, self._schedule
        if self.real is DType.F64:
            schedule.device.require_f64()
        reasons = []
        for implementation in self.implementations.get(descriptor.kind, ()):
            launched, booked, ruled = len(schedule.launches), schedule.scratch.peak, len(schedule.index_rules)
            try:
                with schedule.scratch.scope():
                    implementation.build(descriptor, self)
                return implementation.name
            except Declined as reason:
                reasons.append(f"{implementation.name}: {reason}")
                del schedule.launches[launched:], schedule.index_rules[ruled:]
                schedule.scratch.peak = booked
                schedule.aliases = [own for own in schedule.aliases if own.launches.stop <= launched]
        because = "; ".join(reasons) or "there is none"
        raise Unimplemented(f"no {schedule.device.kind} implementation takes this {descriptor.kind} ({because})")


def _clearing(buffer: str, size: int) -> Launch:
    return PythonLaunch("clear", lambda queue, buffers: queue.clear(buffers[buffer], size), [buffer])
