"""The back end of `torch.compile`. It makes a graph one node of the tape, and the graph's backward pass another.

For each set of input shapes, the graph runs once on placeholders, on a tape of its own. So it has the operators, the
gradients and the random numbers that it has without `torch.compile`, and a new shape needs no new trace.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.lru import LRU

from .._dtypes import stored_as
from .._values import Constant, Value
from .arguments import PLAIN
from .dynamo_graphs import find_outside, keep_draws_in_checkpoints, take_floats_as_numbers
from .graph import Gradient, Graph, GraphWriter, Kernel, Numbers, zeros
from .layers import are_plain, by_autograd
from .memory import LOCK, NAME, Layout, empty, is_whole, layout_of, layouts_of, storage_of
from .randomness import GENERATOR, Seed
from .saved import Snapshot, restored, saves_by_hooks, snapshot_of, take_call
from .tape import RECORDER, NeedsValues, Place, Tape

_LOG = logging.getLogger("tensorwire")
_NOT_AS_ONE = "a compiled graph is recorded operator by operator: %s"
_MOST_SHAPES = 256
_MOST_FLOATS = 2
"""Floats are built into the graph, so each new value costs a program. Operator by operator, they become its inputs."""
_NUMBERS = (int, float, bool)


class _CannotReplay(Exception):
    """The graph does something that one node cannot stand for."""


def backend(graph: GraphModule, example_inputs: Sequence[Any], **inductors_options: Any) -> Callable[..., Any]:
    keep_draws_in_checkpoints(graph)
    if outside := find_outside(graph):
        _LOG.info(_NOT_AS_ONE, f"it uses {outside}")
        return graph.forward
    return _CompiledGraph(graph).run


class _Autocast(NamedTuple):
    enabled: bool
    dtype: torch.dtype

    @classmethod
    def now(cls) -> _Autocast:
        return cls(torch.is_autocast_enabled(NAME), torch.get_autocast_dtype(NAME))


class _CompiledGraph:
    def __init__(self, graph: GraphModule) -> None:
        self._float_places = take_floats_as_numbers(graph)
        self._function = graph.forward
        self._floats: set[str] = set()
        self._kernels: LRU[object, _Forward | str] = LRU(_MOST_SHAPES)
        """A string says why the graph is recorded operator by operator."""

    def run(self, *given: Any) -> Any:
        args = list(given)
        for place in self._float_places:
            args[place] = args[place].item()
        floats = repr([args[place] for place in self._float_places])
        if floats not in self._floats and len(self._floats) >= _MOST_FLOATS:
            _LOG.info(_NOT_AS_ONE, "one of its floats keeps changing: pass that as a tensor of the device")
            return self._function(*args)
        self._floats.add(floats)
        tensors = [own for own in args if type(own) not in _NUMBERS]
        others = floats, *[own for own in args if type(own) in (int, bool)]
        is_plain = PLAIN.issuperset(map(type, tensors)) and are_plain(tensors) and not saves_by_hooks()
        if not (tensors and is_plain and all(hasattr(storage_of(own), "contents") for own in tensors)):
            _LOG.info(_NOT_AS_ONE, "it takes more than tensors of the device and sizes, or a mode or a hook watches it")
            return self._function(*args)
        layouts, trainable = layouts_of(tensors), tuple([own.requires_grad for own in tensors])
        key = layouts, trainable, others, torch.is_grad_enabled(), _Autocast.now(), torch.get_default_dtype()
        kernel = self._kernels.get_or_make(key, lambda: self._recorded(args))
        if isinstance(kernel, str) or kernel.writes_shared_storage(tensors):
            return self._function(*args)
        with LOCK:
            RECORDER.cut_before(kernel, tensors)
            if kernel.wrt:
                results = _Recorded.apply(kernel, args, *tensors)
            else:
                results = RECORDER.record(kernel, tensors, GENERATOR.next_seeds(kernel.seed_count))
        torch.autograd.graph.increment_version([tensors[place] for place in kernel.written])
        return kernel.outputs(results)

    def _recorded(self, args: Sequence[Any]) -> _Forward | str:
        try:
            return _Forward(self._function, args)
        except Exception as error:  # an error of the user's is raised again when the graph runs
            _LOG.info(_NOT_AS_ONE, "it reads values" if isinstance(error, NeedsValues) else error)
            return repr(error)


class _Forward(Kernel):
    name = "a compiled graph"

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self.function, self.tape = function, Tape(is_subgraph=True)
        tensors = [own for own in args if isinstance(own, torch.Tensor)]
        self.operands = list(map(layout_of, tensors))
        with RECORDER.recording_on(self.tape), GENERATOR.rewound(GENERATOR.position()), _changing_no_settings():
            self.inputs = [self.placeholder(seen) for seen in self.operands]
            before = [storage_of(own).contents for own in self.inputs]
            for own, tensor in zip(self.inputs, tensors, strict=True):
                own.requires_grad_(tensor.requires_grad)
            returned = function(*_with_tensors(args, self.inputs))
            self.written = [
                place for place, own in enumerate(self.inputs) if storage_of(own).contents is not before[place]
            ]
            self.tensors = list({id(own): own for own in returned if isinstance(own, torch.Tensor)}.values())
            self._check(tensors)
            kept = [as_whole(own, layout_of(own).dense) for own in self.tensors]
            kept += [as_whole(self.inputs[place], self.operands[place].dense) for place in self.written]
            self.graph = self.tape.graph([storage_of(own).contents for own in kept])
        positions = {id(own): place for place, own in enumerate(self.tensors)}
        self._returned = [(positions.get(id(own)), own) for own in returned]
        self.results = list(map(layout_of, kept[: len(self.tensors)]))
        is_differentiable = torch.is_grad_enabled() and any(own.requires_grad for own in self.tensors)
        self.wrt = [place for place, own in enumerate(tensors) if own.requires_grad and is_differentiable]
        self.seeds = {seed: place for place, seed in enumerate(dict.fromkeys(_seeds_on(self.tape)))}
        self.seed_count, self.size = len(self.seeds), self.tape.size
        self.can_fail = any(kernel.can_fail for kernel, _, _ in self.graph.nodes)
        self.has_effect = any(kernel.has_effect for kernel, _, _ in self.graph.nodes)
        self._gradients: dict[object, _Backward | None] = {}

    def placeholder(self, seen: Layout) -> torch.Tensor:
        tensor = empty(seen.dense)
        self.tape.number_of(storage_of(tensor).contents)
        return tensor

    def outputs(self, results: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        return tuple([own if place is None else results[place] for place, own in self._returned])

    def writes_shared_storage(self, tensors: Sequence[torch.Tensor]) -> bool:
        storages = list(map(id, map(storage_of, tensors))) if self.written else []
        is_shared = len(set(storages)) < len(storages)
        return is_shared and any(storages.count(storages[place]) > 1 for place in self.written)

    def gradient(self, of: tuple[int, ...], given: tuple[Layout, ...]) -> _Backward | None:
        """None if the backward pass needs values on the client."""
        if (of, given) not in self._gradients:
            try:
                self._gradients[of, given] = _Backward(self, of, given)
            except NeedsValues:
                self._gradients[of, given] = None
        return self._gradients[of, given]

    def write(self, operands: list[Value], numbers: Numbers) -> list[Value]:
        writer = self.writer(self.graph, operands, numbers)
        writer.write()
        return list(map(writer.value, self.graph.outputs))

    def writer(self, graph: Graph, operands: Sequence[Value], seeds: Numbers) -> GraphWriter:
        def number(position: int, dtype: DType) -> Any:
            recorded = self.tape.numbers[position]
            return seeds(self.seeds[recorded], dtype) if type(recorded) is Seed else recorded

        writer, constants = GraphWriter(graph, number), RECORDER.server.constants
        for place, (seen, values) in enumerate(zip(graph.inputs, self.tape.sources, strict=False)):
            if place < len(operands):
                writer.bind(~place, operands[place])
            else:
                is_undefined = values is None
                writer.bind(
                    ~place,
                    zeros(constants, seen) if is_undefined else Constant(constants, values, stored_as(seen.dtype)),
                )
        return writer

    def _check(self, tensors: Sequence[torch.Tensor]) -> None:
        if not all(own.device.type == NAME and layout_of(own).fits_server for own in self.tensors):
            raise _CannotReplay("it gives a tensor that is not on the server")
        storages = [id(storage_of(own)) for own in (*self.inputs, *self.tensors)]
        if len(set(storages)) < len(storages):
            raise _CannotReplay("it gives a view of an input or of another result")
        for place, (own, seen) in enumerate(zip(self.inputs, self.operands, strict=True)):
            is_unchanged = layout_of(own) is seen.dense and own.requires_grad == tensors[place].requires_grad
            if not is_unchanged or (place in self.written and not seen.is_dense):
                raise _CannotReplay("it changes an input's shape or gradient, or writes to a view with gaps")


class _Backward(Gradient):
    """Continues the forward pass's tape. The nodes of earlier backward passes are on it too, but nothing needs them."""

    def __init__(self, forward: _Forward, of: Sequence[int], given: Sequence[Layout]) -> None:
        self._forward, tape, size = forward, forward.tape, forward.tape.size
        with RECORDER.recording_on(tape), GENERATOR.rewound((~GENERATOR.seed % 2**64, 0)):
            first, seeds = len(tape.numbers), [forward.placeholder(seen) for seen in given]
            self._given = [storage_of(own).contents.index for own in seeds]
            outputs, inputs = [forward.tensors[own] for own in of], [forward.inputs[own] for own in forward.wrt]
            found = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)
            reached = {place: own for place, own in zip(forward.wrt, found, strict=True) if own is not None}
            results = [as_whole(own, forward.operands[place].dense) for place, own in reached.items()]
            if not forward.seeds.keys() >= set(_seeds_on(tape, first)):
                raise NeedsValues
            graph = tape.graph([storage_of(own).contents for own in results])
        super().__init__(forward, given, list(map(layout_of, results)))
        self.wrt, self.size = list(reached), tape.size - size
        self._outputs, self._graph = graph.outputs, graph._replace(outputs=forward.graph.outputs + graph.outputs)

    def write_forward(self, operands: list[Value], numbers: Numbers) -> _Suspended:
        writer = self._forward.writer(self._graph, operands, numbers)
        writer.write(len(self._forward.graph.nodes))
        return _Suspended(list(map(writer.value, self._forward.graph.outputs)), writer, self._given, self._outputs)


class _Suspended:
    def __init__(self, results: list[Value], writer: GraphWriter, given: Sequence[int], outputs: Sequence[int]) -> None:
        self.results, self._writer, self._given, self._outputs = results, writer, given, outputs

    def __call__(self, *gradients: Value) -> list[Value]:
        for index, gradient in zip(self._given, gradients, strict=True):
            self._writer.bind(index, gradient)
        self._writer.write()
        return list(map(self._writer.value, self._outputs))


class _Saved(NamedTuple):
    """What a call's backward pass needs. Contents never change, so later writes to the inputs do no harm."""

    kernel: _Forward
    args: Sequence[Any]
    tensors: Sequence[torch.Tensor]
    snapshots: list[Snapshot]
    position: tuple[int, int]
    """Of the device's generator."""
    seeds: list[Seed]
    autocast: _Autocast
    place: Place

    def unchanged_inputs(self) -> list[torch.Tensor]:
        return [
            own if storage_of(own).contents is snapshot[0] else restored(own, snapshot, seen)
            for own, snapshot, seen in zip(self.tensors, self.snapshots, self.kernel.operands, strict=True)
        ]

    def run_again(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with GENERATOR.rewound(self.position), torch.autocast(NAME, self.autocast.dtype, self.autocast.enabled):
            returned = self.kernel.function(*_with_tensors(self.args, tensors))
        return list({id(own): own for own in returned if isinstance(own, torch.Tensor)}.values())


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: _Forward, args: Sequence[Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        snapshots, position = [snapshot_of(own) for own in tensors], GENERATOR.position()
        seeds = GENERATOR.next_seeds(kernel.seed_count)
        results = RECORDER.record(kernel, tensors, seeds)
        ctx.call = _Saved(kernel, args, tensors, snapshots, position, seeds, _Autocast.now(), RECORDER.last_place)
        ctx.mark_non_differentiable(
            *[own for own, like in zip(results, kernel.tensors, strict=True) if not like.requires_grad]
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        saved: _Saved = take_call(ctx)
        kernel, inputs = saved.kernel, saved.unchanged_inputs()
        of = tuple(
            [place for place, own in enumerate(gradients) if own is not None and kernel.tensors[place].requires_grad]
        )
        given = [gradients[place] for place in of]
        layouts, found = tuple(map(layout_of, given)), dict[int, torch.Tensor | None]()
        if of and not torch.is_grad_enabled() and are_plain(given) and (gradient := kernel.gradient(of, layouts)):
            found.update(
                zip(gradient.wrt, RECORDER.run(gradient, inputs + given, saved.seeds, saved.place), strict=True)
            )
        elif of:
            found.update(zip(kernel.wrt, by_autograd(saved.run_again, inputs, kernel.wrt, of, given), strict=True))
        return None, None, *map(found.get, range(len(saved.tensors)))


def as_whole(tensor: torch.Tensor, seen: Layout) -> torch.Tensor:
    """The tensor's values as a whole storage with this layout."""
    return tensor if layout_of(tensor) is seen and is_whole(tensor, seen) else empty(seen).copy_(tensor.detach())


def _with_tensors(args: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if isinstance(own, torch.Tensor) else own for own in args]


def _seeds_on(tape: Tape, start: int = 0) -> list[Seed]:
    return [own for own in tape.numbers[start:] if type(own) is Seed]


@contextmanager
def _changing_no_settings() -> Iterator[None]:
    """A replay would not draw on the CPU, or leave gradients or autocast switched."""
    state, has_gradients, autocast = torch.get_rng_state(), torch.is_grad_enabled(), _Autocast.now()
    try:
        yield
        is_same = (has_gradients, autocast) == (torch.is_grad_enabled(), _Autocast.now())
        if not (is_same and torch.equal(state, torch.get_rng_state())):
            raise _CannotReplay("it draws on the CPU, or changes a setting of PyTorch's")
    finally:
        torch.set_rng_state(state)
        torch.set_grad_enabled(has_gradients)
        torch.set_autocast_enabled(NAME, autocast.enabled)
        torch.set_autocast_dtype(NAME, autocast.dtype)
