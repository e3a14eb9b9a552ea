"""`UploadedModel`: a model with weights on a server, an export for each way of calling it, a program for each shape."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented, brief
from tensorwire_engine.core.lru import LRU
from tensorwire_engine.primitives.contract.operation import Operation
from tensorwire_engine.programs import functions

from .._core.bound import BoundProgram
from .._core.modes import refuse_in_trace
from .._core.scope import AnyTensor
from .._requests.pins import Built
from .._session.session import Session
from .._tracing.recording import Arguments, Recording
from . import _mirrors
from ._attaching import attach, release_orphans
from ._attributes import AttributeGuard, OutsideState, Reads
from ._calls import Call
from ._device.memory import NAME as DEVICE
from ._dtypes import stored_as
from ._export import Export, Function, Variant
from ._math_mode import math_mode
from ._mirrors import LOCK, Clock, Copies, Copy, Mirror, Replica, WriteSet
from ._progress import progress
from ._queued import Queued
from ._results import unmark
from ._snapshot import REGISTRIES, Snapshot
from ._tracing import state_of
from ._values import Constants
from ._watching import access

CAPTURED = "captured"
"""The name in `root` of what the model or the loss uses without holding it, such as a closure's discriminator."""

_MAX_PROGRAMS = 256
_MAX_VARIANTS = 64
_MAX_EXPORTS_PER_VARIANT = 64
_SMALL_OUTPUT_BYTES, _READ_OUTPUT_BYTES = 2**14, 2**24
_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
_TRAINING = itemgetter("training")


class _GuardedExport(NamedTuple):
    export: Export
    attributes: AttributeGuard
    constants: Copies
    """The local tensors whose values were folded into it."""


class _CachedProgram(NamedTuple):
    recording: Recording
    bound: BoundProgram
    """The server keeps the built program for as long as this is alive."""
    writes: list[WriteSet]
    output_bytes: int


class Written(NamedTuple):
    """The traced values of an export."""

    results: list[Any]
    new_inputs: list[AnyTensor]
    """What the model wrote into its local inputs."""
    extra: list[Any]


class UploadedModel:
    """Callers hold `LOCK` from `export` until they have queued the program."""

    def __init__(
        self, session: Session, modules: dict[str, torch.nn.Module], dtype: torch.dtype | None, shows_progress: bool
    ) -> None:
        if not (isinstance(session, Session) and session._queue.driver.blocks):
            raise InvalidArguments(f"needs a session from tensorwire.connect, got {brief(session)}")
        if not isinstance(modules["model"], torch.nn.Module):
            raise InvalidArguments(f"the model must be a torch.nn.Module, got {brief(modules['model'])}")
        if dtype not in _DTYPES:
            raise InvalidArguments(f"dtype needs torch.float32, torch.bfloat16 or torch.float16; got {brief(dtype)}")
        self.session = session
        self.root = torch.nn.ModuleDict(modules | {CAPTURED: torch.nn.Module()})
        self.replicas: dict[str, Replica] = {}
        """Of the parameters and buffers. A tied one is there under each of its names."""
        self.generation = 0
        """Counts the changes to which modules and tensors the model has, and to their shapes and dtypes."""
        self._constants = Constants(session)
        self._autocast = None if dtype is torch.float32 else dtype
        self._shows_progress = shows_progress
        self._exports = LRU[Variant, list[_GuardedExport]](_MAX_VARIANTS)
        self._programs: LRU[Hashable, _CachedProgram] = session._program_cache(_MAX_PROGRAMS)
        self._remotes: list[AnyTensor] = []
        self._refreshed_at = self._uploaded_at = -1
        with LOCK:
            attach(session, shows_progress)
            self._index()

    def refresh(self) -> None:
        """Takes note of local changes to the model. It transfers nothing."""
        refuse_in_trace(self.session, "calling a PyTorch model")
        if not self._structure.holds():
            self._index()
        _mirrors.check_in()
        if self._refreshed_at == Clock.now:
            return
        if self._types() != self._indexed_types:
            self._index()
        with torch._C.DisableTorchFunctionSubclass():
            self.trainable = tuple(own.requires_grad for own in self.parameters.values())
        self.is_trainable = any(self.trainable)
        self._refreshed_at = Clock.now

    def upload(self) -> None:
        """Sends the weights that the server lacks, or that have changed elsewhere."""
        _mirrors.check_in()
        if self._uploaded_at != Clock.now:
            if self._uploaded_at < 0:
                release_orphans(self.session)
            _mirrors.upload(self.session, self.replicas.values())
            remotes = [replica.remote for replica in self.replicas.values()]
            if not all(map(is_, remotes, self._remotes)):  # a change of dtype and back, which another model saw
                self.forget_programs()
            self._remotes, self._uploaded_at = remotes, Clock.now

    def export(
        self, function: Function, call: Call, *, differentiates: bool = False, evaluates: bool = False
    ) -> Export:
        """An export that holds for this call, and for the model as it is now."""
        while True:
            self.refresh()
            variant = self._variant(function, call, differentiates, evaluates)
            known = self._exports.get_or_make(variant, list)
            fitting = (own for own in reversed(known) if own.export.guards.hold_for(call.shapes))
            found = next((own for own in fitting if own.attributes.holds()), None) or self._trace(variant, call, known)
            if found is None:
                continue
            known.remove(found)
            if found.constants.are_current():
                known.append(found)  # to be tried first
                return found.export
            # A constant that has changed once is likely to change again, so it becomes an input.
            self._capture(own.mirror.tensor() for own in found.constants.copies if not own.is_current)

    def write(self, export: Export, inputs: Sequence[AnyTensor], extra: Sequence[Node] = ()) -> Written:
        """Adds the export's ops to the program that is being traced."""
        narrow = self._narrow and stored_as(self._narrow)
        widened = [functions.convert(own, "f32") if own.dtype is narrow else own for own in inputs]
        weights = {name: replica.remote for name, replica in self.replicas.items()}
        values = export.write(self._constants, weights, widened, extra)
        count, end = len(export.results), len(export.results) + len(export.mutated_inputs)
        for position, new in zip(export.mutated_inputs, values[count:end], strict=True):
            if self._is_remote[position]:
                inputs[position].assign(new)
        pairs = zip(export.mutated_inputs, values[count:end], strict=True)
        return Written(values[:count], [new for position, new in pairs if not self._is_remote[position]], values[end:])

    def program(
        self,
        key: Hashable,
        body: Callable[..., Any],
        export: Export,
        call: Call,
        writes: Callable[[], Iterable[Iterable[Replica]]] = tuple,
    ) -> Callable[..., Queued]:
        """Gives a function that queues `body` of the call's tensors. `body` is traced once for each key and shape.

        That function takes a label, if the call is a training step, and whether to leave the last output unfetched.
        `writes` gives the groups of replicas that `body` updates, other than the export's buffers.
        """
        session, arguments = self.session, self._arguments(call)

        def build() -> _CachedProgram:
            self._is_remote = call.are_remote
            with progress("building the program", self._shows_progress):
                recording = Recording(body, arguments, {"math_mode": math_mode()})
                built = self._build(recording.operation)
            groups = [[self.replicas[name] for name in export.mutated_state], *writes()]
            output_bytes = sum(desc.size_bytes for desc in recording.operation.outputs.values())
            bound = recording.bind(session, built.reference)
            return _CachedProgram(recording, bound, list(map(self._write_set, groups)), output_bytes)

        self.upload()
        program = self._programs.get_or_make(_program_key(key, call, arguments), build)
        return partial(self._queue, program, export, call, arguments)

    def repeat(self, function: Function, call: Call, evaluates: bool) -> tuple[Export, Queued] | None:
        """Sends a call like an earlier one, and scans the model's Python state only then, while the server works.

        Gives None if the call needs `export` and `program`: because it could change something, or waits behind other
        work anyway, or because the scan finds a change. In that last case its result is discarded.
        """
        refuse_in_trace(self.session, "calling a PyTorch model")
        _mirrors.check_in()
        is_current = self._refreshed_at == self._uploaded_at == Clock.now
        if not (is_current and self.session._queue.is_idle and call.is_small) or torch.float64 in call.dtypes:
            return None
        known = self._exports.get(self._variant(function, call, False, evaluates)) or ()
        fitting = [own for own in known if own.export.guards.hold_for(call.shapes)]
        if len(fitting) != 1:
            return None
        (export, attributes, constants), arguments = fitting[0], self._arguments(call)
        program = self._programs.get(_program_key(export, call, arguments))
        if not (program and constants.are_current() and _fetches(program, call)):
            return None
        if program.recording.draws or export.mutated_state or export.mutated_inputs:
            return None
        queued = self._queue(program, export, call, arguments)
        is_right = queued.send_on_trial(lambda: self._structure.holds() and attributes.holds())
        return (export, queued) if is_right else None

    def forget_programs(self) -> None:
        """For when a tensor that they hold has been replaced."""
        self._programs.clear()

    def _build(self, operation: Operation) -> Built:
        built: Built = self.session._queue.driver.run(self.session._built_for(operation))
        return built

    def _write_set(self, replicas: Iterable[Replica]) -> WriteSet:
        return WriteSet(replicas)

    def _variant(self, function: Function, call: Call, differentiates: bool, evaluates: bool) -> Variant:
        modes = tuple(map(_TRAINING, self._attributes))
        if evaluates:
            modes = (False,) * self._own_modules + modes[self._own_modules :]
        dtypes = tuple([torch.float32 if dtype is self._narrow else dtype for dtype in call.dtypes])
        ranks, trainable = tuple(map(len, call.shapes)), self.trainable if differentiates else None
        return Variant(function, call.structure, dtypes, ranks, modes, trainable, self._autocast)

    def _arguments(self, call: Call) -> Arguments:
        """An array of float64 is uploaded here, since it would be stored as f32 unless its dtype is given."""
        inputs = [
            self.session.upload(own, dtype=DType.F64) if dtype is torch.float64 and not is_remote else own
            for own, dtype, is_remote in zip(call.tensors, call.dtypes, call.are_remote, strict=True)
        ]
        return Arguments.positional(self.session, inputs)

    def _queue(
        self,
        program: _CachedProgram,
        export: Export,
        call: Call,
        arguments: Arguments,
        label: str | None = None,
        defers_last: bool = False,
    ) -> Queued:
        _mirrors.check_in()  # a build may have read a constant
        recording, fetch = program.recording, bool(label) or _fetches(program, call)
        if recording.draws:
            self.session._randomness.follow(_draw_seed)
        tensors, arrays = recording.inputs(arguments)
        deferred = list(recording.returned.names.values())[-1:] * defers_last
        run = program.bound.queue(
            tensors, arrays, keep=call.is_remote, fetch=fetch, deferred=deferred, borrow=True, label=label
        )
        try:
            for written in program.writes:
                written.mark()
        except BaseException:
            run.batch.copy_borrowed()
            raise
        return Queued(self.session, export, program.bound, recording.returned, run, deferred)

    def _index(self) -> None:
        """Lists the modules and their tensors, and forgets all that was made for an earlier list."""
        modules, state = list(self.root.modules()), state_of(self.root)
        for name, tensor in state.items():
            _check(name, unmark(tensor))
        filters = {id(own._parameters.get("weight")) for own in modules if type(own) is torch.nn.Conv2d}
        self.replicas = {
            name: Replica.of(tensor, self.session, format="ohwi" if id(tensor) in filters else None)
            for name, tensor in state.items()
        }
        _mirrors.check_in()
        self.parameters = dict(self.root.named_parameters())
        self._attributes = list(map(vars, modules))
        self._own_modules = modules.index(self.root[CAPTURED])
        entries = [(own, registry) for own in self._attributes for registry in REGISTRIES]
        self._structure = Snapshot(entries, (own[registry] for own, registry in entries))
        self._indexed_types = self._types()
        has_f32 = any(own.dtype is torch.float32 for own in self.parameters.values())
        self._narrow = self._autocast if has_f32 else None
        self._exports.clear()
        self._programs.clear()
        self.generation += 1
        Clock.now += 1

    def _types(self) -> list[object]:
        return [(own.mirror.layout.dtype, own.mirror.layout.shape) for own in self.replicas.values()]

    def _trace(self, variant: Variant, call: Call, known: list[_GuardedExport]) -> _GuardedExport | None:
        """Exports the model and adds the result to `known`. Gives None if the model first had to be extended."""
        holding = [own.attributes for _, exports in self._exports.items() for own in exports if own.attributes.holds()]
        varying, reads = _varying_axes(call, [own.export for own in known]), Reads(self.root, variant.function)
        try:
            with progress("exporting the model", self._shows_progress), _mirrors.unwatched():
                export = Export(self.root, variant._replace(function=reads.recorded), call.shapes, varying)
                if reads.effect:
                    self._refuse_repeated_effect(variant, call, varying)
        except OutsideState:
            if not reads.outside:  # only a later run has met it
                raise
            self._capture(reads.outside)
            return None
        finally:
            for guard in holding:  # what an export itself changes, such as a lazily added hook, outdates no other
                guard.accept()
        tensors = [own for own in reads.constants.values() if _is_dense(own)]
        if trained := list(filter(_mirrors.is_stale, tensors)):
            self._capture(trained)
            return None
        access(tensors)  # so that the next check-in finds the aliases that the export has made of them
        constants = [Copy(Mirror.of(own), self.session) for own in tensors]
        _mirrors.check_in()
        for constant in constants:
            constant.revision = constant.mirror.revision
        guarded = _GuardedExport(export, AttributeGuard(reads), Copies(constants))
        known[:] = *known[-_MAX_EXPORTS_PER_VARIANT + 1 :], guarded
        return known[-1]

    def _refuse_repeated_effect(self, variant: Variant, call: Call, varying: Sequence[set[int]]) -> None:
        """Runs the model twice more, to tell a counter or a random draw from a cache that is filled once."""
        reads = Reads(self.root, variant.function)

        def twice(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            variant.function(args, kwargs)
            result = reads.recorded(args, kwargs)
            if reads.effect:
                fault = f"the model's Python {reads.effect} at each call, but it runs only while it is exported"
                raise Unimplemented(f"{fault}: keep a counter in a buffer, and draw with torch or pass the draw in")
            return result

        Export(self.root, variant._replace(function=twice), call.shapes, varying)

    def _capture(self, outside: Iterable[torch.nn.Module | torch.Tensor | None]) -> None:
        holder = self.root[CAPTURED]
        for value in {id(own): own for own in outside if own is not None}.values():
            name = f"_{sum(len(vars(holder)[registry]) for registry in REGISTRIES)}"
            if isinstance(value, torch.nn.Module | torch.nn.Parameter):
                setattr(holder, name, value)
            else:
                holder.register_buffer(name, value)


def copied_state(module: torch.nn.Module) -> OrderedDict[str, Any]:
    """The module's `state_dict`, as copies on the CPU. Tied entries stay one tensor."""
    state: OrderedDict[str, Any] = module.state_dict(keep_vars=True)  # type: ignore[assignment]
    tensors = {id(value): value for value in state.values() if isinstance(value, torch.Tensor)}
    access(tensors.values())
    copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in tensors.items()}
    state.update({name: copies.get(id(value), value) for name, value in state.items()})
    return state


def _program_key(key: Hashable, call: Call, arguments: Arguments) -> Hashable:
    return key, arguments.key, call.are_remote, math_mode()


def _fetches(program: _CachedProgram, call: Call) -> bool:
    """Outputs that stay on the server come back with the answer too, if they are small or will likely be read."""
    most_bytes = _READ_OUTPUT_BYTES if program.bound.are_outputs_read else _SMALL_OUTPUT_BYTES
    return not call.is_remote or program.output_bytes <= most_bytes


def _check(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InvalidArguments(f"{name} has no values yet: load the model's weights, or run it once")
    if tensor.device.type == DEVICE:
        raise InvalidArguments(f"{name} is on the device, but an export needs the whole model on the CPU")
    if not _is_dense(tensor):
        raise Unimplemented(f"{name} is sparse, but the server's tensors are dense: call to_dense()")


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta


def _draw_seed() -> int:
    """From PyTorch's default generator, so that `torch.manual_seed` and `torch.set_rng_state` repeat a call's draws."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def _varying_axes(call: Call, earlier: Sequence[Export]) -> list[set[int]]:
    """The axes of each input to export as symbols: the batch, a sequence's length, and any that has changed before.

    An image's height and width are left out at first, since symbols for them trace slowly.
    """
    varying = []
    for position, (dims, dtype) in enumerate(zip(call.shapes, call.dtypes, strict=True)):
        likely = 2 if len(dims) == 3 or (len(dims) == 2 and not dtype.is_floating_point) else 1
        seen = [export.guards.examples[position] for export in earlier]
        varying.append(
            {axis for axis, size in enumerate(dims) if axis < likely or any(own[axis] != size for own in seen)}
        )
    return varying
