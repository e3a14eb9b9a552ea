"""Adds up the gradients of micro-batches on the server, so that a step has the gradient of the whole batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any
from weakref import WeakKeyDictionary

from tensorwire_engine.core.errors import Unimplemented
from tensorwire_engine.primitives.contract.operation import WORKSPACE, resolve
from tensorwire_engine.programs import functions

from .._core.modes import TRACE
from .._core.scope import AnyTensor
from .._tracing.trace import Trace
from ._calls import Call
from ._export import Export
from ._loss_forms import Form
from ._loss_terms import LossTerms
from ._mirrors import wait_for
from ._probing import terms_of
from ._queued import Queued
from ._uploaded import UploadedModel

SumKey = tuple[int | None, str]
"""Which of the loss's counts divides a gradient, or None for its plain sums; and the parameter's name."""


class Pending:
    """Which sums hold gradients of micro-batches. Calls in flight leave that open: one that fails does nothing."""

    def __init__(self) -> None:
        self._answered: frozenset[SumKey] = frozenset()
        """What the calls that have been answered have left."""
        self._in_flight: deque[tuple[Queued, frozenset[SumKey] | None]] = deque()
        """Each call with the sums that it adds to, or None for a step, which clears them all."""
        self._since_step: frozenset[SumKey] = frozenset()

    def note(self, queued: Queued, added: frozenset[SumKey] | None) -> None:
        self._in_flight.append((queued, added))
        self._since_step = frozenset() if added is None else _union(self._since_step, added)
        self._catch_up(wait=False)

    def exactly(self) -> frozenset[SumKey]:
        self._catch_up(wait=True)
        return self._answered

    def for_step(self, names: frozenset[str]) -> frozenset[SumKey]:
        """The sums that a step with gradients of `names` must use. It waits only if a failure could change the result.

        An empty sum adds nothing to a gradient, but it would make the optimizer decay a parameter that has no other.
        """
        possible = reduce(_union, [added for _, added in self._in_flight if added], self._answered)
        return self._since_step if possible == self._since_step and names_in(possible) <= names else self.exactly()

    def _catch_up(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0][0].batch.is_done):
            queued, added = self._in_flight[0]
            if queued.has_succeeded():
                self._answered = frozenset() if added is None else _union(self._answered, added)
            self._in_flight.popleft()


class Accumulator:
    """Holds a sum of gradients for each objective of the loss and each parameter, and each objective's count."""

    def __init__(self, model: UploadedModel, zeros: Callable[[str], AnyTensor]) -> None:
        self.pending = Pending()
        self._model, self._zeros = model, zeros
        self._sums: dict[SumKey, AnyTensor] = {}
        self._counts: dict[int, AnyTensor] = {}
        self._generation = model.generation
        self._terms: WeakKeyDictionary[Export, LossTerms] = WeakKeyDictionary()
        self._form: Form | None = None
        """That of the loss of the pending micro-batches."""

    def split_loss(self, export: Export, call: Call, exported: Callable[[Call], Export]) -> LossTerms:
        """Comes before any other use of this export. `exported` gives the model's export for another call."""
        if export not in self._terms:
            self._terms[export] = terms_of(export, call, exported)
        return self._terms[export]

    def check_terms(self, export: Export) -> None:
        """Refuses a micro-batch whose means cannot be paired with those of the earlier ones."""
        form = self._terms_of(export).form
        if self._form and not form.matches(self._form) and self.pending.exactly():
            fact = "this micro-batch's loss has other terms than the earlier ones, as when labels are left out"
            remedy = "compute every head in each micro-batch, with labels of -100 where it has none"
            raise Unimplemented(f"{fact}: {remedy}")
        self._form = form

    def prepare(self, export: Export, names: frozenset[str]) -> frozenset[SumKey]:
        """Creates the sums that `add` needs, and gives their keys."""
        session, objectives = self._model.session, self._terms_of(export).keys
        if self._generation != self._model.generation and not self.pending.exactly():  # shapes may be new
            self._sums, self._generation = {}, self._model.generation
            self._model.forget_programs()
        keys = _sum_keys(tuple(objectives), names)
        if missing := keys.difference(self._sums):
            sums = {key: self._zeros(key[1]) for key in missing}
            counts = {own: session.upload(0.0) for own in objectives if own is not None and own not in self._counts}
            wait_for(session)
            self._sums |= sums
            self._counts |= counts
        return keys

    def add(self, export: Export, names: frozenset[str], inputs: Sequence[AnyTensor]) -> Any:
        """Traces one micro-batch. Gives its loss, in a list, and the new values of its inputs."""
        outputs, gradients, counts = self._differentiate(export, names, inputs)
        for key, gradient in gradients.items():
            self._sums[key] += gradient
        for objective, count in counts.items():
            self._counts[objective] += count
        loss, new_inputs = outputs
        return [loss], new_inputs

    def finish(
        self, pending: frozenset[SumKey], export: Export, names: frozenset[str], inputs: Sequence[AnyTensor]
    ) -> tuple[Any, Any]:
        """Traces the last micro-batch and clears the sums. Gives what `add` does, and the whole batch's gradients."""
        outputs, sums, counts = self._differentiate(export, names, inputs)
        earlier = sorted(pending, key=str)
        kept_counts = {objective: self._counts[objective] for objective, _ in earlier if objective is not None}
        for key in earlier:
            sums[key] = sums[key] + self._sums[key] if key in sums else self._sums[key]
        for objective, kept in kept_counts.items():
            counts[objective] = kept + counts.get(objective, 0)
        shares = {objective: reciprocal(count) for objective, count in self._whole_counts(counts).items()}
        gradients: dict[str, AnyTensor] = {}
        for (divisor, name), total in sums.items():
            part = total * (1 if divisor is None else shares[divisor])
            gradients[name] = gradients[name] + part if name in gradients else part
        for tensor in (*(self._sums[key] for key in earlier), *kept_counts.values()):
            tensor.assign(functions.full_like(tensor, 0))
        return outputs, gradients

    def _whole_counts(self, counts: dict[int, Any]) -> dict[int, Any]:
        """Those of the whole batch. They differ from this session's only in a group, as does the next method's loss."""
        return counts

    def _whole_loss(self, loss: AnyTensor, numerators: Sequence[AnyTensor], counts: Sequence[Any]) -> AnyTensor:
        return loss

    def _terms_of(self, export: Export) -> LossTerms:
        return self._terms[export]

    def _differentiate(
        self, export: Export, names: frozenset[str], inputs: Sequence[AnyTensor]
    ) -> tuple[Any, dict[SumKey, AnyTensor], dict[int, Any]]:
        """One forward pass, and a backward pass over its workspace for each objective."""
        terms, outer = self._terms_of(export), TRACE.get()
        assert outer
        trace = Trace(outer)
        weights = {name: self._model.replicas[name].remote for name in export.reached if name in names}
        wrt = {name: trace.stand_in(tensor)._symbol.name for name, tensor in weights.items()}

        def body() -> Any:
            (loss,), new_inputs, extra = self._model.write(export, inputs, list(terms.nodes))
            numerators, counts = zip(*terms.objectives(dict(zip(terms.nodes, extra, strict=True))), strict=True)
            return [own.tensor for own in numerators], [getattr(own, "tensor", own) for own in counts], loss, new_inputs

        returned = trace.returned(trace.call(body))
        of = [returned.names[position] for position in range(len(terms.keys))]
        forward = trace.operation(prop="forward_training", wrt=list(wrt.values()), of=of)
        backward = resolve(forward.descriptor.model_copy(update={"prop": "backward"}))
        arguments = trace.arguments()
        outputs = outer.run(forward, arguments)
        gradients: dict[SumKey, AnyTensor] = {}
        for objective, chosen in zip(terms.keys, of, strict=True):
            seeds = {f"diff_{own}": functions.full_like(outputs[own], int(own == chosen)) for own in of}
            results = outer.run(backward, arguments | seeds | {WORKSPACE: outputs[WORKSPACE]})
            gradients |= {(objective, name): results[f"diff_{symbol}"] for name, symbol in wrt.items()}
        numerators, counts, loss, new_inputs = returned.filled(outputs)
        counted = {
            objective: count for objective, count in zip(terms.keys, counts, strict=True) if objective is not None
        }
        return (self._whole_loss(loss, numerators, counts), new_inputs), gradients, counted


@lru_cache(64)
def names_in(keys: frozenset[SumKey]) -> frozenset[str]:
    return frozenset(name for _, name in keys)


@lru_cache(64)
def _sum_keys(objectives: tuple[int | None, ...], names: frozenset[str]) -> frozenset[SumKey]:
    return frozenset((objective, name) for objective in objectives for name in names)


@lru_cache(64)
def _union(first: frozenset[SumKey], second: frozenset[SumKey]) -> frozenset[SumKey]:
    return first | second


def reciprocal(count: Any) -> Any:
    """A batch with no label at all has a gradient of 0, as in PyTorch."""
    if isinstance(count, int | float):
        return 1 / (count or 1)
    return 1 / functions.where(functions.equal(count, 0), 1.0, count)
