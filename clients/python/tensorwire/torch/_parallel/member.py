"""One session's part in data-parallel training."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorwire_engine.primitives.contract.operation import Operation

from ..._core.scope import AnyTensor
from ..._requests.pins import Built
from ..._session.session import Session
from .._accumulation import SumKey
from .._calls import Call
from .._export import Export
from .._mirrors import Replica, WriteSet
from .._queued import Queued
from .._trainer import Trainer
from .._uploaded import UploadedModel
from .gradients import GroupAccumulator, Role
from .probing import terms_of
from .shards import Shard


class _MemberModel(UploadedModel):
    role: Role
    followers: frozenset[str] | None = None
    """On the leader, which the local tensors are read from, the ids of the other sessions."""
    before_build: Callable[[Operation], None]

    def share_exports_with(self, other: UploadedModel) -> None:
        self.root, self._exports = other.root, other._exports
        self._index()

    def program(self, key: Hashable, *args: Any, **kwargs: Any) -> Callable[..., Queued]:
        return super().program((key, self.role.rows, self.role.terms), *args, **kwargs)

    def _build(self, operation: Operation) -> Built:
        self.before_build(operation)
        return super()._build(operation)

    def _write_set(self, replicas: Iterable[Replica]) -> WriteSet:
        return WriteSet(()) if self.followers is None else WriteSet(replicas, self.followers)


class Prepared(NamedTuple):
    """A call that is built, and not yet queued."""

    export: Export
    queue: Callable[[str], Queued]
    added: frozenset[SumKey] | None
    """The sums that a micro-batch adds to. None for a step."""
    publish: Callable[[], None] | None = None
    """If the step is the first to use some of the optimizer's state: what to call once it has succeeded."""


class Member(Trainer):
    """A trainer whose programs have collectives. `GroupTrainer` queues them, since each must wait for the others."""

    _model: _MemberModel
    _shard: Shard
    _model_class = _MemberModel

    @property
    def session(self) -> Session:
        return self._model.session

    def follow(self, leader: Member) -> None:
        """Shares what is the same in every session: the exports, and the optimizer's local state."""
        self._model.share_exports_with(leader._model)
        self._loss, self._optimizer.blanks = leader._loss, leader._optimizer.blanks
        self._first_forms = leader._first_forms

    def take_role(self, role: Role, followers: frozenset[str] | None) -> None:
        """Also drops the micro-batches, and the programs for any earlier group."""
        self._model.role, self._model.followers = role, followers
        self._micro_batches = GroupAccumulator(self._model, self._optimizer.zeros, role)
        self._model.forget_programs()

    def prepare(self, shard: Shard, is_step: bool) -> Prepared:
        self._model.role.rows, self._shard = shard.rows, shard
        if not is_step:
            export, added, queue = self._prepare_micro_batch(shard.call)
            return Prepared(export, queue, added)
        export, update, _, queue = self._prepare_step(shard.call)
        is_first = self._optimizer.is_first_step(update)
        return Prepared(
            export, queue, None, (lambda: self._optimizer.publish(update.state_keys())) if is_first else None
        )

    def queue(self, prepared: Prepared, serial: int, label: str) -> Queued:
        self._model.role.serial = serial
        queued = prepared.queue(label)
        self._micro_batches.pending.note(queued, prepared.added)
        return queued

    def objectives(self, export: Export) -> Hashable:
        """What its collectives depend on, which must be the same for every member."""
        terms = self._model.role.terms
        return tuple(terms.keys), terms.form.groups, tuple(export.reached), frozenset(export.mutated_state)

    def replicas(self) -> list[Replica]:
        return [*self._model.replicas.values(), *self._optimizer.replicas()]

    def _differentiable(self, call: Call) -> tuple[Export, frozenset[str]]:
        export, names = super()._differentiable(call)
        exported = partial(self._model.export, self._loss, differentiates=True)
        self._model.role.terms = terms_of(export, self._shard, exported)
        self._group_like_first(self._model.role.terms)
        return export, names

    def _split_loss(self, export: Export, call: Call) -> None:
        """A member has split it already, for every step."""

    def _prepare_example(self, call: Call) -> None:
        self.example = call

    def _differentiate(self, export: Export, names: frozenset[str], inputs: Sequence[AnyTensor]) -> tuple[Any, Any]:
        return self._micro_batches.finish(frozenset(), export, names, inputs)
