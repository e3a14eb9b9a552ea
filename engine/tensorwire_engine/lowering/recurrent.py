"""Layers, directions and time, for every recurrent kind. What one step computes is left to a cell.

Each direction keeps its steps in the order in which it takes them. So the two share every launch, and only the ends of
the stack know which way they run. Whatever does not depend on the step before is done for all steps at once.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce

from ..compiler.builder import Plan
from ..compiler.expression import constant, load, total
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.memory import MemoryDesc
from ..primitives.kinds.recurrent import Recurrent
from .plain_views import plain_views
from .recurrent_cells import CELLS, CHANNELS, GATE_CHANNELS, SAMPLES, Cell, outer, times, times_transposed

_STATES = {"h": "iter", "c": "iter_c"}
_STATE, _PER_GATE, _MATRIX = (0, 2, 4), (0, 3, 4), (0, 1, 2, 3)
_PLACES = {
    **{f"{end}_{state}": _STATE for end in ("src", "dst") for state in _STATES.values()},
    "bias": _PER_GATE,
    "weights_peephole": _PER_GATE,
    "weights_layer": _MATRIX,
    "weights_iter": _MATRIX,
    "weights_projection": (0, 1, 3),
}
"""For the tensors that have a part for each layer: which of a cell's axes that part has."""
_RESULTS = ("dst_layer", "dst_iter", "dst_iter_c")
_SOURCES = ("src_layer", *(name for name in _PLACES if name not in _RESULTS))


def recurrent(op: Recurrent, plan: Plan) -> None:
    if plan.forward:
        with plain_views(plan, _SOURCES, _RESULTS) as views:
            _Stack(op, plan, views).forward()
    else:
        with plain_views(plan, [*_SOURCES, *_gradients(_RESULTS)], _gradients(_SOURCES)) as views:
            _Stack(op, plan, views).backward()


def _gradients(names: Iterable[str]) -> list[str]:
    return [f"diff_{name}" for name in names]


class _Stack:
    def __init__(self, op: Recurrent, plan: Plan, views: dict[str, View]) -> None:
        self._op, self._plan, self._views = op, plan, views
        self._steps, self._samples, self._channels = views["src_layer"].dims
        self._layers, self._directions, self._width, self._gates, self._hidden = views["weights_iter"].dims
        self._record = op._record(self._hidden, self._width, plan.has("weights_projection"))
        self._states = {state: name for state, name in _STATES.items() if state in self._record}
        if plan.has("workspace"):
            self._history = plan.view("workspace")
        else:  # room for one layer: each has read all that it needs of the one below before its first step
            size = sum(gates * channels for gates, channels in self._record.values())
            dims = [1, self._directions, self._steps + 1, self._samples, size]
            self._history = plan.scratch(MemoryDesc(dims, plan.real))

    def forward(self) -> None:
        plan, x = self._plan, self._input(0)
        for layer in range(self._layers):
            with plan.scope():
                cell = self._cell(layer)
                inflow = cell.book("inflow", self._steps, self._gates, self._hidden)
                value = times(x, cell.view("weights_layer"))
                if plan.has("bias"):
                    value += cell.load("bias", gates=range(self._gates))
                plan.sweep([Store(inflow, value)], over=CHANNELS)
                for state, name in self._states.items():
                    first = cell.load(f"src_{name}") if plan.has(f"src_{name}") else constant(0)
                    plan.sweep([cell.store(state, first, 0)])
                cell.prepare_forward()
                for t in range(self._steps):
                    cell.advance(t)
                for state, name in self._states.items():
                    plan.sweep([cell.store(f"dst_{name}", cell.load(state, self._steps))])
            x = self._output(layer)
        self._join(x, self._views["dst_layer"], self._op.direction == "bidirectional_concat")

    def backward(self) -> None:
        diff_output = self._scratch(self._width)
        self._spread(self._views["diff_dst_layer"], diff_output, self._op.direction == "bidirectional_concat")
        # Where it fits, a layer leaves the gradient of its input in the place of that of its output.
        diff_input = diff_output if self._channels == self._width else self._scratch(self._channels)
        for layer in reversed(range(self._layers)):
            with self._plan.scope():
                self._differentiate(layer, diff_output, diff_input)
        self._join(diff_input, self._views["diff_src_layer"], is_concatenated=False)

    def _differentiate(self, layer: int, diff_output: View, diff_input: View) -> None:
        plan, steps, cell = self._plan, range(self._steps), self._cell(layer)
        diff_gates = cell.book("diff_gates", len(steps), self._gates, self._hidden)
        cell.prepare_backward(steps)
        gradients = {state: cell.load(f"diff_dst_{name}") for state, name in self._states.items()}
        for t in reversed(steps):
            gradients = cell.retreat(t, gradients | {"h": gradients["h"] + load(diff_output.at(1, t))})
        for state, name in self._states.items():
            if plan.has(f"diff_src_{name}"):
                plan.sweep([cell.store(f"diff_src_{name}", gradients[state])], over=GATE_CHANNELS)
        cell.finish_backward(steps)

        x = self._input(layer)
        plan.sweep([Store(cell.view("diff_weights_layer"), outer(x, diff_gates))], over=SAMPLES)
        if plan.has("diff_bias"):
            plan.sweep([cell.store("diff_bias", total(load(diff_gates)), gates=range(self._gates))], over=(1, 2))
        plan.sweep([Store(diff_input, times_transposed(diff_gates, cell.view("weights_layer")))], over=GATE_CHANNELS)

    def _cell(self, layer: int) -> Cell:
        views = {
            name: view.at(0, layer).placed([None, *places])
            for name, view in self._views.items()
            if (places := _PLACES.get(name.removeprefix("diff_")))
        }
        for name in ("weights_iter", "weights_projection"):  # every step reads them: widen them once
            if name in views and views[name].dtype is not self._plan.real:
                narrow, views[name] = views[name], self._plan.scratch(MemoryDesc(views[name].dims, self._plan.real))
                self._plan.sweep([Store(views[name], load(narrow))])
        return CELLS[self._op.kind](self._op, self._plan, views | self._kept(layer))

    def _kept(self, layer: int) -> dict[str, View]:
        """A state at t is the one before step t, and anything else at t is what that step computed."""
        history = self._history.sliced(0, layer, 1).placed([None, 0, 1, 2, 3])
        views, start = {}, 0
        for name, (gates, channels) in self._record.items():
            views[name] = history.sliced(3, start, gates * channels).split(3, gates, channels)
            start += gates * channels
        return views

    def _output(self, layer: int) -> View:
        return self._kept(layer)["h"].sliced(1, 1, self._steps)

    def _input(self, layer: int) -> View:
        if layer:
            return self._output(layer - 1)
        x = self._scratch(self._channels)
        self._spread(self._views["src_layer"], x, is_concatenated=False)
        return x

    def _scratch(self, channels: int) -> View:
        dims = [self._directions, self._steps, self._samples, 1, channels]
        return self._plan.scratch(MemoryDesc(dims, self._plan.real))

    def _spread(self, sequence: View, stacked: View, is_concatenated: bool) -> None:
        """Gives each direction the `[T, N, channels]` sequence, or its half of it."""
        shares = self._halves(sequence) if is_concatenated else [sequence] * self._directions
        for own, share in zip(self._in_time(stacked), shares, strict=True):
            self._plan.sweep([Store(own, load(share))])

    def _join(self, stacked: View, sequence: View, is_concatenated: bool) -> None:
        """The transpose of `_spread`."""
        values = [load(own) for own in self._in_time(stacked)]
        if is_concatenated:
            self._plan.sweep(map(Store, self._halves(sequence), values))
        else:
            self._plan.sweep([Store(sequence, reduce(operator.add, values))])

    def _halves(self, sequence: View) -> list[View]:
        return [sequence.sliced(2, start, self._width) for start in (0, self._width)]

    def _in_time(self, stacked: View) -> list[View]:
        """Each direction's steps as `[T, N, channels]`, left to right."""
        views = [stacked.at(0, direction).placed([None, 0, 1, None, 2]) for direction in range(self._directions)]
        if self._op.direction != "unidirectional_left2right":
            views[-1] = views[-1].sliced(0, self._steps - 1, self._steps, -1)
        return views
