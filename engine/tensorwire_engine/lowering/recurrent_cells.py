"""One step of each recurrent kind, forward and backward, for all directions of one layer.

Matrices are `[D, K, G, H]`, and every other tensor is `[D, T, N, G, H]` or broadcasts to that. Forward finds x·W + B in
`inflow`, and keeps the gates before their activations. Backward leaves the gradient of `inflow` in `diff_gates`. It is
linear in the gradients, so its slopes are worked out for all steps at once, and a step has only to multiply.

The sweeps of two steps differ in nothing but their offsets, and so share their kernels.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from ..compiler.builder import Plan
from ..compiler.expression import Expr, dot, load, tanh, total
from ..compiler.sweep import Store
from ..compiler.view import View
from ..core.memory import MemoryDesc
from . import formulas

CHANNELS, GATE_CHANNELS, SAMPLES = (5,), (5, 6), (4, 5)
"""The axes that `times`, `times_transposed` and `outer` sum over."""

Selection = int | range | None
Gradients = dict[str, Expr]
"""Of each state. That of h may hold a `times_transposed`, which then shares a launch with the step that uses it."""


def times(x: View, matrix: View, gate: View | None = None) -> Expr:
    """x·matrix, or (σ(gate)·x)·matrix."""
    return dot(_gated(x, gate, [0, 1, 2, None, 5]), load(matrix.placed([0, 5, 3, 4])))


def times_transposed(gradient: View, matrix: View) -> Expr:
    """The gradient of the first factor of `times`."""
    return dot(load(gradient.placed([0, 1, 2, 5, 6])), load(matrix.placed([0, 4, 5, 6])))


def outer(x: View, gradient: View, gate: View | None = None) -> Expr:
    """The gradient of the matrix of `times`."""
    return dot(_gated(x, gate, [0, 4, 5, None, 1]), load(gradient.placed([0, 4, 5, 2, 3])))


def _gated(x: View, gate: View | None, places: list[int | None]) -> Expr:
    value = load(x.placed(places))
    return _logistic(load(gate.placed(places))) * value if gate else value


def _logistic(x: Expr) -> Expr:
    return formulas.eltwise("logistic", x, None, None)


def _slope(function: str, x: Expr) -> Expr:
    return formulas.eltwise_slope(function, x, None, None)


def _following(steps: range) -> range:
    return range(steps.start + 1, steps.stop + 1)


def _selected(view: View, axis: int, selection: Selection) -> View:
    if isinstance(selection, range):
        return view.sliced(axis, selection.start, len(selection))
    return view if selection is None else view.at(axis, selection)


class Cell(ABC):
    def __init__(self, op: Any, plan: Plan, views: dict[str, View]) -> None:
        self.op = op
        self.plan = plan
        self._views = views
        self.hidden = views["gates"].dims[4]

    @abstractmethod
    def advance(self, t: int) -> None:
        """Computes the state at t + 1."""

    @abstractmethod
    def slopes(self, steps: range) -> list[Expr]:
        """The factors that `retreat` finds in `slopes`."""

    @abstractmethod
    def retreat(self, t: int, after: Gradients) -> Gradients:
        """From the gradients of the state at t + 1, returns those at t."""

    def prepare_forward(self) -> None:  # noqa: B027 (most cells need nothing)
        """Books what the steps share."""

    def prepare_backward(self, steps: range) -> None:
        slopes = self.slopes(steps)
        self.book("slopes", len(steps), len(slopes), self.hidden)
        self.plan.sweep(self.store_gates("slopes", slopes))

    def finish_backward(self, steps: range) -> None:
        """Completes `diff_gates`, and writes the gradients of the weights that the steps read."""
        self.differentiate_matrix("weights_iter", self.view("h", steps), self.view("diff_gates"))

    def differentiate_matrix(self, name: str, x: View, gradient: View) -> None:
        self.plan.sweep([self.store(f"diff_{name}", outer(x, gradient))], over=SAMPLES)

    def through_matrix(self, gradient: str, t: int) -> Expr:
        return times_transposed(self.view(gradient, t), self.view("weights_iter"))

    def book(self, name: str, steps: int, gates: int, channels: int) -> View:
        directions, _, samples, *_ = self._views["h"].dims
        self._views[name] = self.plan.scratch(MemoryDesc([directions, steps, samples, gates, channels], self.plan.real))
        return self._views[name]

    def view(self, name: str, t: Selection = None, gates: Selection = None) -> View:
        return _selected(_selected(self._views[name], 1, t), 3, gates)

    def load(self, name: str, t: Selection = None, gates: Selection = None) -> Expr:
        return load(self.view(name, t, gates))

    def store(self, name: str, value: Expr, t: Selection = None, gates: Selection = None) -> Store:
        return Store(self.view(name, t, gates), value)

    def store_gates(self, name: str, values: list[Expr], t: Selection = None) -> list[Store]:
        return [self.store(name, value, t, gate) for gate, value in enumerate(values)]


class _Vanilla(Cell):
    def advance(self, t: int) -> None:
        a = self.load("inflow", t) + times(self.view("h", t), self.view("weights_iter"))
        h = formulas.eltwise(self.op.activation, a, self.op.alpha, None)
        self.plan.sweep([self.store("gates", a, t), self.store("h", h, t + 1)], over=CHANNELS)

    def slopes(self, steps: range) -> list[Expr]:
        return [formulas.eltwise_slope(self.op.activation, self.load("gates", steps), self.op.alpha, None)]

    def retreat(self, t: int, after: Gradients) -> Gradients:
        self.plan.sweep([self.store("diff_gates", after["h"] * self.load("slopes", t), t)], over=GATE_CHANNELS)
        return {"h": self.through_matrix("diff_gates", t)}


class _LSTM(Cell):
    """Its `gates` are kept without the peepholes' terms."""

    def advance(self, t: int) -> None:
        plan = self.plan
        a = self.load("inflow", t) + times(self.view("h", t), self.view("weights_iter"))
        plan.sweep([self.store("gates", a, t)], over=CHANNELS)
        c = self.load("c", t)
        admit, forget, candidate, emit = (self.load("gates", t, gate) for gate in range(4))
        c = _logistic(self._peep(forget, 1, c)) * c + _logistic(self._peep(admit, 0, c)) * tanh(candidate)
        h = _logistic(self._peep(emit, 2, c)) * tanh(c)
        if plan.has("weights_projection"):
            plan.sweep([self.store("c", c, t + 1), self.store("unprojected", h, t)])
            h = times(self.view("unprojected", t), self.view("weights_projection"))
            plan.sweep([self.store("h", h, t + 1)], over=CHANNELS)
        else:
            plan.sweep([self.store("c", c, t + 1), self.store("h", h, t + 1)])

    def slopes(self, steps: range) -> list[Expr]:
        """Of c′ in the first three gates, of h′ in the last, of h′ in c′, and of c′ in c."""
        c, new_c = self.load("c", steps), self.load("c", _following(steps))
        admit, forget, candidate, emit = (self.load("gates", steps, gate) for gate in range(4))
        admit, forget, emit = self._peep(admit, 0, c), self._peep(forget, 1, c), self._peep(emit, 2, new_c)
        in_admit, in_forget = tanh(candidate) * _slope("logistic", admit), c * _slope("logistic", forget)
        in_candidate, in_emit = _logistic(admit) * _slope("tanh", candidate), tanh(new_c) * _slope("logistic", emit)
        in_new_c = self._peep(_logistic(emit) * _slope("tanh", new_c), 2, in_emit)
        in_c = self._peep(self._peep(_logistic(forget), 0, in_admit), 1, in_forget)
        return [in_admit, in_forget, in_candidate, in_emit, in_new_c, in_c]

    def prepare_backward(self, steps: range) -> None:
        super().prepare_backward(steps)
        self.book("diff_c", 2, 1, self.hidden)  # a step reads one, and writes the other
        if self.plan.has("weights_projection"):
            self.book("diff_h", len(steps), 1, self.view("h").dims[4])

    def retreat(self, t: int, after: Gradients) -> Gradients:
        diff_h = after["h"]
        if self.plan.has("weights_projection"):
            self.plan.sweep([self.store("diff_h", diff_h, t)], over=GATE_CHANNELS)
            diff_h = times_transposed(self.view("diff_h", t), self.view("weights_projection"))
        *in_gates, in_emit, in_new_c, in_c = (self.load("slopes", t, index) for index in range(6))
        diff_c = after["c"] + diff_h * in_new_c
        gates = self.store_gates("diff_gates", [*(diff_c * slope for slope in in_gates), diff_h * in_emit], t)
        self.plan.sweep([*gates, self.store("diff_c", diff_c * in_c, t % 2)], over=GATE_CHANNELS)
        return {"h": self.through_matrix("diff_gates", t), "c": self.load("diff_c", t % 2)}

    def finish_backward(self, steps: range) -> None:
        super().finish_backward(steps)
        if self.plan.has("weights_projection"):
            self.differentiate_matrix("weights_projection", self.view("unprojected", steps), self.view("diff_h"))
        if self.plan.has("weights_peephole"):
            for peephole, (gate, seen) in enumerate([(0, steps), (1, steps), (3, _following(steps))]):
                value = total(self.load("diff_gates", gates=gate) * self.load("c", seen))
                self.plan.sweep([self.store("diff_weights_peephole", value, gates=peephole)], over=(1, 2))

    def _peep(self, value: Expr, peephole: int, seen: Expr) -> Expr:
        if not self.plan.has("weights_peephole"):
            return value
        return value + self.load("weights_peephole", gates=peephole) * seen


class _Updating(Cell):
    """What both GRUs have: h′ = u·h + (1 − u)·tanh a₂, with u = σ(a₀)."""

    def updated(self, t: int, update: Expr, candidate: Expr) -> Store:
        share = _logistic(update)
        return self.store("h", share * self.load("h", t) + (1 - share) * tanh(candidate), t + 1)

    def update_slopes(self, steps: range) -> tuple[Expr, Expr, Expr]:
        """Of h′ in a₀, in a₂, and in h where that passes through no matrix."""
        update, candidate = self.load("gates", steps, 0), self.load("gates", steps, 2)
        in_update = (self.load("h", steps) - tanh(candidate)) * _slope("logistic", update)
        return in_update, _logistic(-update) * _slope("tanh", candidate), _logistic(update)


class _GRU(_Updating):
    """Its last product waits for the reset gate, which the first one gives."""

    _EARLY = range(2)

    def advance(self, t: int) -> None:
        h, (early, late) = self.view("h", t), self._halves("weights_iter")
        a = self.load("inflow", t, self._EARLY) + times(h, early)
        self.plan.sweep([self.store("gates", a, t, self._EARLY)], over=CHANNELS)
        candidate = self.load("inflow", t, 2) + times(h, late, gate=self.view("gates", t, 1))
        stores = [self.store("gates", candidate, t, 2), self.updated(t, self.load("gates", t, 0), candidate)]
        self.plan.sweep(stores, over=CHANNELS)

    def slopes(self, steps: range) -> list[Expr]:
        """The last two are those of r·h, in a₁ and in h."""
        reset = self.load("gates", steps, 1)
        return [*self.update_slopes(steps), self.load("h", steps) * _slope("logistic", reset), _logistic(reset)]

    def prepare_backward(self, steps: range) -> None:
        super().prepare_backward(steps)
        self.book("diff_h", 2, 1, self.hidden)  # its first term, and its first two

    def retreat(self, t: int, after: Gradients) -> Gradients:
        plan, (early, late) = self.plan, self._halves("weights_iter")
        update, candidate, direct = (after["h"] * self.load("slopes", t, index) for index in range(3))
        gates = [self.store("diff_gates", update, t, 0), self.store("diff_gates", candidate, t, 2)]
        plan.sweep([*gates, self.store("diff_h", direct, 0)], over=GATE_CHANNELS)
        diff_product = times_transposed(self.view("diff_gates", t, 2), late)
        reset, gated = (diff_product * self.load("slopes", t, index) for index in (3, 4))
        stores = [self.store("diff_gates", reset, t, 1), self.store("diff_h", self.load("diff_h", 0) + gated, 1)]
        plan.sweep(stores, over=GATE_CHANNELS)
        return {"h": self.load("diff_h", 1) + times_transposed(self.view("diff_gates", t, self._EARLY), early)}

    def finish_backward(self, steps: range) -> None:
        h, (early, late) = self.view("h", steps), self._halves("diff_weights_iter")
        self.plan.sweep([Store(early, outer(h, self.view("diff_gates", gates=self._EARLY)))], over=SAMPLES)
        value = outer(h, self.view("diff_gates", gates=2), gate=self.view("gates", steps, 1))
        self.plan.sweep([Store(late, value)], over=SAMPLES)

    def _halves(self, matrix: str) -> tuple[View, View]:
        return self.view(matrix).sliced(2, 0, 2), self.view(matrix).at(2, 2)


class _LinearBeforeReset(_Updating):
    """Its fourth gate is h·U₂ + B₃, and `feedback` is h·U."""

    def prepare_forward(self) -> None:
        self.book("feedback", 1, 3, self.hidden)

    def advance(self, t: int) -> None:
        self.plan.sweep([self.store("feedback", times(self.view("h", t), self.view("weights_iter")))], over=CHANNELS)
        update, reset = (self.load("inflow", t, gate) + self.load("feedback", gates=gate) for gate in range(2))
        linear = self.load("feedback", gates=2)
        if self.plan.has("bias"):
            linear += self.load("bias", gates=3)
        candidate = self.load("inflow", t, 2) + _logistic(reset) * linear
        gates = self.store_gates("gates", [update, reset, candidate, linear], t)
        self.plan.sweep([*gates, self.updated(t, update, candidate)])

    def slopes(self, steps: range) -> list[Expr]:
        """Of h′ in the three gates of `inflow`, in the last of `feedback`, and in h."""
        (in_update, in_candidate, in_h), reset = self.update_slopes(steps), self.load("gates", steps, 1)
        in_reset = in_candidate * self.load("gates", steps, 3) * _slope("logistic", reset)
        return [in_update, in_reset, in_candidate, in_candidate * _logistic(reset), in_h]

    def prepare_backward(self, steps: range) -> None:
        super().prepare_backward(steps)
        self.book("diff_h", len(steps), 1, self.hidden)
        self.book("diff_feedback", len(steps), 3, self.hidden)

    def retreat(self, t: int, after: Gradients) -> Gradients:
        feedback = self.store_gates("diff_feedback", [after["h"] * self.load("slopes", t, i) for i in (0, 1, 3)], t)
        self.plan.sweep([*feedback, self.store("diff_h", after["h"], t)], over=GATE_CHANNELS)
        return {"h": self.load("diff_h", t) * self.load("slopes", t, 4) + self.through_matrix("diff_feedback", t)}

    def finish_backward(self, steps: range) -> None:
        self.plan.sweep([self.store("diff_gates", self.load("diff_h") * self.load("slopes", gates=range(3)))])
        self.differentiate_matrix("weights_iter", self.view("h", steps), self.view("diff_feedback"))
        if self.plan.has("bias"):
            self.plan.sweep([self.store("diff_bias", total(self.load("diff_feedback", gates=2)), gates=3)], over=(1, 2))


CELLS: dict[str, type[Cell]] = {"vanilla_rnn": _Vanilla, "lstm": _LSTM, "gru": _GRU, "lbr_gru": _LinearBeforeReset}
