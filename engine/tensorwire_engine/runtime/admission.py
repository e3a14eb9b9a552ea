"""Validates a whole request against a session and allocates its memory. It changes nothing that a client could see."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..compiler.primitive import STATUS, Primitive, previous
from ..core.dtypes import DType
from ..core.errors import InvalidArguments, TensorNotFound, TensorwireError, brief, invalid
from ..core.memory import MemoryDesc, MemorySpec, complete
from ..primitives.contract.operation import WORKSPACE, Operation
from ..programs.binding import check_arguments, resolve_inline
from ..wire.request import Fetch, Op, Request
from .binder import Binder, Binding, StateConflict
from .cache import Build
from .checked_call import BoundArguments
from .constants import Constants
from .engine import built
from .pool import Block, Pool, block_size
from .tensor import Tensor
from .work import Fetched, Step, Work

Adapter = Callable[[list[MemoryDesc]], list[MemoryDesc]]
"""Turns the fetches' descriptors into those that the form of the answer needs, or refuses them."""
StartBuild = Callable[[Operation | str], Build]
"""Finds a primitive by its operation or its id, or starts to build it."""
_READ_BUFFERS: WeakKeyDictionary[Operation, list[tuple[str, str]]] = WeakKeyDictionary()


class AdmissionOptions(NamedTuple):
    adapt: Adapter | None
    is_quick: bool
    """Raise `TakesLong` instead of checking a large bound call."""
    may_wait: bool
    """Raise `StateInUse` instead of copying tensors that the stream's earlier requests may be holding."""


class _Planned(NamedTuple):
    """A step whose primitive may not be built yet."""

    build: Build
    reads: dict[str, Tensor]
    writes: dict[str, Tensor]
    names: Mapping[str, str]
    op: int | None
    bound: BoundArguments | None = None


class Admission:
    """One attempt to accept a request. The constructor binds its ops to tensors, and `finish` allocates."""

    def __init__(
        self, request: Request, uploads: list[Tensor], binding: Binding, start_build: StartBuild, adapt: Adapter | None
    ) -> None:
        self.binding = binding
        self._start_build = start_build
        self._planned: list[_Planned] = []
        self._bound_inputs: list[Tensor] = []
        self._before, self.written = binding.tensors, binding.written
        self.written.update(zip((entry.name for entry in request.inputs), uploads, strict=True))
        binding.use_names(self.written)
        self._built: dict[Build, Primitive] = {}  # a future takes a lock to tell its result
        for index, op in enumerate(request.ops):
            try:
                self._bind(index, op)
            except TensorwireError as error:
                raise error._in_op(index) from None
        binding.use_names([*(fetch.name for fetch in request.fetch), *request.free])
        descs = [self._asked_desc(index, fetch) for index, fetch in enumerate(request.fetch)]
        descs = adapt(descs) if adapt else descs
        fetches = [self._fetch(fetch.name, desc) for fetch, desc in zip(request.fetch, descs, strict=True)]
        for index, name in enumerate(request.free):
            if name not in self.written:
                self._find(f"free[{index}]", name)
        self._freed = set(request.free)
        self._work = Work(uploads, fetches=fetches, profile=request.profile, states=binding.states)

    @classmethod
    def of(
        cls,
        request: Request,
        uploads: list[Tensor],
        tensors: dict[str, Tensor],
        binder: Binder,
        start_build: StartBuild,
        options: AdmissionOptions,
    ) -> Admission:
        """Updates bound tensors in place, unless the request also uses them in some other way."""
        binding = partial(Binding, binder, tensors, is_quick=options.is_quick, may_wait=options.may_wait)
        with suppress(StateConflict):
            return cls(request, uploads, binding(in_place=True), start_build, options.adapt)
        return cls(request, uploads, binding(in_place=False), start_build, options.adapt)

    def unfinished_build(self) -> Build | None:
        builds = {planned.build for planned in self._planned} - self._built.keys()
        return next((build for build in builds if not build.done()), None)

    def finish(self, pool: Pool, take: Callable[[int], Block], check_work: Callable[[int], None]) -> Work:
        """Call it once every build is done. `take` allocates a block of `pool`."""
        work, constants = self._work, Constants()
        for build, reads, writes, names, op, bound in self._planned:
            try:
                primitive = self._primitive(build)
            except TensorwireError as error:
                raise (error if op is None else error._in_op(op)) from None
            if rules := primitive.index_rules:
                writes[STATUS] = Tensor(_status_desc(len(rules)))
            if bound:
                bound.checked.use.renew(work)
                if not bound.checked.is_complete:
                    self._bound_inputs += bound.tensors  # an earlier op of the request may write one
                    work.steps += self._complete(bound, primitive, op, constants)
            elif primitive.outline.preparations:
                work.steps += constants.prepare(primitive, reads, op, work.use)
            work.steps.append(Step(primitive, reads, writes, names, op, bound=bound))
        check_work(sum(step.primitive.work for step in work.steps))
        for state in work.states:
            state.use.renew(work)
            if state.is_new:
                state.allocate(self._before, pool, take)
        self._allocate(take)
        constants.keep(pool)
        return work

    def _complete(
        self, bound: BoundArguments, primitive: Primitive, op: int | None, constants: Constants
    ) -> list[Step]:
        """Adds the prepared constants to a newly checked call, and returns the steps that compute any of them."""
        reads = bound.reads()
        steps = constants.prepare(primitive, reads, op, bound.checked.use)
        bound.complete(reads)
        return steps

    def _primitive(self, build: Build) -> Primitive:
        return self._built.get(build) or self._built.setdefault(build, built(build))

    def _bind(self, index: int, op: Op) -> None:
        args, written, before = op.args, self.written, self._before
        call = self.binding.call_of(op)
        build = self._start_build(op.primitive) if isinstance(op.primitive, str) else None
        if call and build and (bound := self.binding.bind(call, self._primitive(build), args)):
            checked, names = bound.checked, bound.checked.outputs | args
            reads = {buffer: written.get(name := args[own]) or before[name] for own, buffer, _ in checked.inputs}
            writes = {argument: Tensor(desc) for argument, desc in checked.written.items()}
            written.update({names[argument]: tensor for argument, tensor in writes.items() if argument in names})
            self._planned.append(_Planned(build, reads, writes, ChainMap(args, call.args), index, bound))
            return
        if call:
            args = self.binding.expanded(call, args)
        self.binding.use_names(args.values())
        tensors = {name: own for name in args.values() if (own := written.get(name) or before.get(name)) is not None}
        operation = self._primitive(build).operation if build else resolve_inline(op.primitive, args, tensors)
        check_arguments(operation, args, tensors)
        build = build or self._start_build(operation)
        reads = {buffer: tensors[args[argument]] for argument, buffer in _read_buffers(operation)}
        writes = {argument: Tensor(desc) for argument, desc in operation.written.items()}
        written.update({args[argument]: tensor for argument, tensor in writes.items() if argument in args})
        if WORKSPACE in writes:
            writes[WORKSPACE].workspace_key = operation.workspace_key
        if operation.unchanged:
            _tie_to_workspace(operation, reads, writes)
        self._planned.append(_Planned(build, reads, writes, args, index))

    def _asked_desc(self, index: int, fetch: Fetch) -> MemoryDesc:
        stored = self._find(f"fetch[{index}]", fetch.name).desc
        if not fetch.dtype and fetch.format is None and fetch.strides is None:
            return stored
        try:
            return complete(MemorySpec.model_construct(None, **fetch.model_dump(exclude={"name"})), stored)
        except InvalidArguments as error:
            raise InvalidArguments(f"fetch[{index}]: {error.detail}") from None

    def _fetch(self, name: str, desc: MemoryDesc) -> Fetched:
        source = converted = self._find("fetch", name)
        if desc != source.desc:
            converted = Tensor(desc)
            reorder = resolve_inline({"kind": "reorder", "dst": desc.to_json()}, {"src": name}, {name: source})
            self._planned.append(_Planned(self._start_build(reorder), {"src": source}, {"dst": converted}, {}, None))
        return Fetched(name, desc, source, converted)

    def _find(self, place: str, name: str) -> Tensor:
        if tensor := self.written.get(name) or self._before.get(name):
            return tensor
        raise TensorNotFound(f"{place}: there is no tensor {brief(name)}")

    def _allocate(self, take: Callable[[int], Block]) -> None:
        """Gives each written tensor a block. A temporary's block is reused after its last use in the request."""
        steps = self._work.steps
        lasting = {tensor for name, tensor in self.written.items() if name not in self._freed}
        lasting.update(fetch.converted for fetch in self._work.fetches)
        lasting.update(step.writes["dst"] for step in steps if step.prepares)
        lasting.update(self._bound_inputs)
        last_use: dict[Tensor, Step] = {}
        for step in steps:
            for tensor in step.reads.values() if last_use else ():
                if tensor in last_use:
                    last_use[tensor] = step
            for buffer, tensor in step.writes.items():
                if buffer != STATUS and tensor not in lasting:
                    last_use[tensor] = step

        spare: dict[int, list[Block]] = defaultdict(list)
        for step in steps:
            for tensor in step.writes.values():
                size = tensor.desc.size_bytes
                tensor.block = blocks.pop() if spare and (blocks := spare[block_size(size)]) else take(size)
            for tensor in (*step.reads.values(), *step.writes.values()) if step is not steps[-1] else ():
                if last_use.get(tensor) is step:
                    del last_use[tensor]  # the step may read it twice
                    spare[tensor.block.size].append(tensor.block)


@lru_cache(256)
def _status_desc(rules: int) -> MemoryDesc:
    return MemoryDesc([rules], DType.S32)


def _read_buffers(operation: Operation) -> list[tuple[str, str]]:
    """Each input, and the buffer under which its primitive reads it."""
    if (buffers := _READ_BUFFERS.get(operation)) is None:
        buffers = [(name, previous(name) if name in operation.written else name) for name in operation.inputs]
        _READ_BUFFERS[operation] = buffers
    return buffers


def _tie_to_workspace(operation: Operation, reads: Mapping[str, Tensor], writes: Mapping[str, Tensor]) -> None:
    """Checks that backward gets the same inputs as the forward that wrote its workspace, or the gradient is wrong."""
    serials = {argument: reads[argument].serial for argument in operation.unchanged}
    if WORKSPACE in writes:
        writes[WORKSPACE].made_from = serials
        return
    for argument, serial in (reads[WORKSPACE].made_from or {}).items():
        if serials[argument] != serial:
            rule = "backward needs the very tensor that its forward read, but this is another, or was written since"
            raise invalid(argument, rule)
