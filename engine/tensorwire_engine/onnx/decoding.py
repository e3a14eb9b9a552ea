"""Lets one program serve a decoder's steps, although its past keys and values grow with each token.

The caches are padded at the front to one of a few capacities. Appending to such a cache leaves the padding where it
is, so the model's own nodes still apply. `padding.py` lowers them for the padded dims, or finds that it cannot.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..core.cached import cached_property
from ..core.errors import TensorwireError
from ..core.memory import MemoryDesc
from ..programs import functions as F
from .operators import operator_for
from .padding import SPARE, PaddedLowering, Unpaddable
from .stages import ComputeDType, Held, Lowered, Stage
from .structure import Graph, Port
from .tape import Tape
from .values import Value, desc_of

_LEAST_CAPACITY = 128
_PASSING_ON = ("Concat", "Identity", "Cast", "Gather", "Split", "Squeeze")


@dataclass(frozen=True, eq=False)
class Padded:
    """An output on the device: `whole`, less the `count` zeros at the front of an axis.

    An input that has one as its `_padded` is taken from `whole`, so a cache needs no copy between two steps.
    """

    whole: Held
    axis: int
    count: int

    @cached_property
    def desc(self) -> MemoryDesc:
        return _grown(self.whole, self.axis, -self.count)


class Decoder:
    """Runs a model's calls on padded caches, if it has any."""

    def __init__(self, graph: Graph, ports: Mapping[str, Port]) -> None:
        self._graph, self._ports = graph, ports
        self.caches = _caches(graph, ports)
        """The axis along which each grows, counted from the end."""

    def step(self, inputs: Mapping[str, Held]) -> Generator[Stage, None, list[Held] | None]:
        """The model's outputs. None if this call needs a program for its exact dims."""
        if not self.caches or any(own is None or isinstance(own, list) for own in inputs.values()):
            return None
        length, *others = {desc_of(inputs[name]).dims[axis] for name, axis in self.caches.items()}
        if others or not length:
            return None
        padding = _capacity(length) - length
        yield (stage := _PaddedStage(self._graph, inputs, self.caches, self._mask_axes(inputs, length), padding))
        if not stage.tape:
            return None
        outputs = stage.outcome[0]
        for name, (axis, is_zero_padded) in stage.tape.padded_outputs.items():
            outputs[name] = _true_part(outputs[name], axis, padding, is_zero_padded)
        return [outputs[name] for name in self._graph.outputs]

    def _mask_axes(self, inputs: Mapping[str, Held], length: int) -> dict[str, int]:
        """The other inputs whose last axis spans the old and the new tokens. A wrong guess costs only time."""
        dims = {name: desc_of(own).dims for name, own in inputs.items() if name not in self.caches}
        totals = {length + own[1] for own in dims.values() if len(own) > 1}
        open_ended = (name for name in dims if isinstance((self._ports[name].dims or "?")[-1], str))
        return {name: -1 for name in open_ended if len(dims[name]) > 1 and dims[name][-1] in totals}


class _PaddedStage(Stage):
    """The whole model, on padded caches. The host computes the masks and positions from the arrays that they need."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Held],
        caches: Mapping[str, int],
        masks: Mapping[str, int],
        padding: int,
    ) -> None:
        self._inputs, self._axes, self._padding = inputs, {**caches, **masks}, padding
        arrays = {name: own for name, own in inputs.items() if isinstance(own, np.ndarray)}
        self._hosted = {name: own for name, own in arrays.items() if name in masks or own.dtype.kind in "biu"}
        # Nothing is copied until the program is known to serve.
        padded = {name: Value(_grown(inputs[name], axis, padding + SPARE)) for name, axis in self._axes.items()}
        held = {name: padded.get(name, own) for name, own in inputs.items() if name not in self._hosted}
        super().__init__(graph, held, is_outermost=True)
        hosted = tuple((name, desc_of(padded.get(name, own))) for name, own in self._hosted.items())
        self.key = self.key, tuple(self._axes), hosted
        self.tape: Tape | None = None
        """Set if the program serves this call."""

    def lower(self, compute_dtype: ComputeDType) -> Lowered:
        lowering = PaddedLowering(self._hosted, self._axes, self._padding)
        try:
            return self._lower(partial(lowering.evaluate, self._graph), compute_dtype)._replace(tape=lowering.tape)
        except (Unpaddable, TensorwireError):  # the program for the exact dims will tell if the inputs are at fault
            return Stage(Graph([], {}, [], []), {}, is_outermost=False).lower(compute_dtype)

    def arguments(self, lowered: Lowered, random: Callable[[], np.random.Generator]) -> dict[str, Held] | None:
        given = super().arguments(lowered, random)
        if given is None or not lowered.tape or (feeds := lowered.tape.run(self._hosted, self._padding)) is None:
            return None
        self.tape = lowered.tape
        for argument, name in lowered.inputs.items():
            if name in self._axes:
                given[argument] = _padded(self._inputs[name], self._axes[name], self._padding + SPARE)
        return given | {name: array for name, array in feeds.items() if name in lowered.program.inputs}


def _grown(x: Held, axis: int, count: int) -> MemoryDesc:
    dims = list((desc := desc_of(x)).dims)
    dims[axis] += count
    return MemoryDesc(dims, desc.dtype)


def _capacity(length: int) -> int:
    """128, 192, 256, 384..."""
    sizes = (_LEAST_CAPACITY * 2**power * halves // 2 for power in itertools.count() for halves in (2, 3))
    return int(next(size for size in sizes if size >= length))


def _padded(x: Held, axis: int, count: int) -> Held:
    """With `count` zeros at the front of the axis."""
    if (earlier := getattr(x, "_padded", None)) and earlier.axis == axis:
        x, count = earlier.whole, count - earlier.count
    widths = [(count if place == axis else 0, 0) for place in range(-len(desc_of(x).dims), 0)]
    return x if not count else np.pad(x, widths) if isinstance(x, np.ndarray) else F.pad(x, widths)


def _true_part(x: Held, axis: int, count: int, is_zero_padded: bool) -> Held:
    if x is None or not count:
        return x
    key = (*[slice(None)] * (len(desc_of(x).dims) + axis), slice(count, None))
    return x[key] if isinstance(x, np.ndarray) or not is_zero_padded else Padded(x, axis, count)


def _caches(graph: Graph, ports: Mapping[str, Port]) -> dict[str, int]:
    """The inputs to which the model appends, along an axis of open size. A wrong guess costs only time."""
    origins = {name: name for name, port in ports.items() if port.dtype.is_floating and len(port.dims or ()) > 2}
    constants, found = set(graph.constants), {}
    for node in graph.all_nodes():
        constants.update(name for subgraph in node.subgraphs for name in subgraph.constants)
        operands = [name for name in node.inputs if name not in constants]
        first = origins.get(operands[0]) if operands else None
        if first and len(operands) == 1 and node.op_type in _PASSING_ON:
            origins |= dict.fromkeys(node.outputs, first)
        elif first and node.op_type == "Concat":
            found[first] = node.attributes["axis"]
        elif operator := operator_for(node.op_type, node.version):
            named = zip(operator.input_names, node.inputs, strict=False)
            found |= {origins[name]: -2 for role, name in named if role.startswith("past") and name in origins}
    axes = {}
    for name, axis in found.items():
        dims = ports[name].dims or ()
        axis = axis if axis < 0 else axis - min(len(dims), 4)  # a fifth axis, in front, stacks keys and values
        if -len(dims) < axis < 0 and isinstance(dims[axis], str):
            axes[name] = axis
    return axes
