"""Validates a whole request against a session and allocates its memory, without changing the session."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from weakref import WeakKeyDictionary

from ..compiler.builder import STATUS, previous
from ..core.dtypes import DType
from ..core.errors import InvalidArguments, TensorNotFound, TensorwireError, brief, invalid
from ..core.memory import MemoryDesc, MemorySpec, complete
from ..primitives.contract.operation import WORKSPACE, Operation
from ..programs.binding import check_arguments, resolve_inline
from ..wire.request import Fetch, Op, Request
from .cache import Build
from .calls import BoundCall, CallTable
from .constants import Constants
from .engine import built
from .job import Fetched, Step, Work
from .pool import Block, Pool, Use, block_size
from .tensor import Tensor

Adapter = Callable[[list[MemoryDesc]], list[MemoryDesc]]
"""Turns the fetches' descriptors into those that the form of the answer needs, or refuses them."""
_Bound = tuple[Build, dict[str, Tensor], dict[str, Tensor], dict[str, str], int | None]
"""A step whose primitive may not be built yet."""
_READ_BUFFERS: WeakKeyDictionary[Operation, list[tuple[str, str]]] = WeakKeyDictionary()


class Admission:
    """One attempt to accept a request. The constructor binds its ops to tensors, and `finish` allocates.

    `start_build` finds a primitive by its operation or its id, or starts to build it.
    """

    def __init__(
        self,
        request: Request,
        uploads: list[Tensor],
        tensors: Mapping[str, Tensor],
        start_build: Callable[[Operation | str], Build],
        calls: CallTable,
        adapt: Adapter | None = None,
    ) -> None:
        self._calls = calls
        self.new_calls: dict[str, BoundCall] = {}
        self._start_build = start_build
        self._bound: list[_Bound] = []
        self.written = {entry.name: tensor for entry, tensor in zip(request.inputs, uploads, strict=True)}
        self._before = tensors
        self._built = cache(built)  # a future takes a lock to tell its result
        for index, op in enumerate(request.ops):
            try:
                self._bind(index, op)
            except TensorwireError as error:
                raise error._in_op(index) from None
        descs = [self._asked_desc(index, fetch) for index, fetch in enumerate(request.fetch)]
        descs = adapt(descs) if adapt else descs
        fetches = [self._fetch(fetch.name, desc) for fetch, desc in zip(request.fetch, descs, strict=True)]
        for index, name in enumerate(request.free):
            if name not in self.written:
                self._find(f"free[{index}]", name)
        self._freed = set(request.free)
        self._work = Work(uploads, fetches=fetches, profile=request.profile)

    def unfinished_build(self) -> Build | None:
        return next((build for build in {bound[0] for bound in self._bound} if not build.done()), None)

    def finish(self, pool: Pool, take: Callable[[int], Block], check_work: Callable[[int], None]) -> Work:
        """Call it once every build is done. `take` allocates a block of `pool`."""
        constants = Constants(Use.by(self._work))
        for build, reads, writes, names, op in self._bound:
            try:
                step = Step(self._built(build), reads, writes, names, op)
            except TensorwireError as error:
                raise (error if op is None else error._in_op(op)) from None
            if rules := step.primitive.index_rules:
                writes[STATUS] = Tensor(MemoryDesc([len(rules)], DType.S32))
            if step.primitive.outline.preparations:
                self._work.steps += constants.prepare(step)
            self._work.steps.append(step)
        check_work(sum(step.primitive.work for step in self._work.steps))
        self._allocate(take)
        constants.keep(pool)
        return self._work

    def _bind(self, index: int, op: Op) -> None:
        args, written, before = op.args, self.written, self._before
        if op.call:
            if op.bind is not None:
                self.new_calls[op.call] = BoundCall(op.bind)
            call = self.new_calls.get(op.call) or self._calls.get(op.call)
            if twice := next(filter(call.args.__contains__, args), None):
                raise invalid(twice, f"the call {brief(op.call)} binds this argument already")
            args = call.args | args
        tensors = {name: own for name in args.values() if (own := written.get(name) or before.get(name)) is not None}
        if isinstance(op.primitive, str):
            build = self._start_build(op.primitive)
            operation = self._built(build).operation
            check_arguments(operation, args, tensors)
        else:
            operation = resolve_inline(op.primitive, args, tensors)
            check_arguments(operation, args, tensors)
            build = self._start_build(operation)
        reads = {buffer: tensors[args[argument]] for argument, buffer in _read_buffers(operation)}
        writes = {argument: Tensor(desc) for argument, desc in operation.written.items()}
        written.update({args[argument]: tensor for argument, tensor in writes.items() if argument in args})
        if WORKSPACE in writes:
            writes[WORKSPACE].workspace_key = operation.workspace_key
        if operation.unchanged:
            _tie_to_workspace(operation, reads, writes)
        self._bound.append((build, reads, writes, args, index))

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
            self._bound.append((self._start_build(reorder), {"src": source}, {"dst": converted}, {}, None))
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
