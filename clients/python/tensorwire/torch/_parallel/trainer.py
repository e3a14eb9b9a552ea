"""The public `Trainer`, and what it becomes when it is given a list of sessions."""

from __future__ import annotations

import hashlib
import itertools
import logging
import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, cast

import torch

from tensorwire_engine.core.errors import (
    DeviceLost,
    GroupFailed,
    InvalidArguments,
    SessionNotFound,
    TensorwireError,
    Unavailable,
    Unimplemented,
    brief,
)
from tensorwire_engine.core.workers import Workers
from tensorwire_engine.primitives.contract.operation import Operation

from ..._core.randomness import Randomness
from ..._session.groups import check_members, ensure_group
from ..._session.session import Session
from ..._transport.retry import Endpoint
from .. import _trainer
from .._calls import Call
from .._deferred import DeferredLoss, Value
from .._dtypes import to_torch
from .._mirrors import LOCK, Clock, newer_in
from .._on_device import is_on_device
from .gradients import Role
from .liveness import watch
from .member import Member, Prepared
from .recovery import RETRY_SECONDS, recover
from .rounds import Round
from .shards import Shard, rows_of, split
from .spreading import spread

_LOG = logging.getLogger("tensorwire")
_MOST_THREADS = 1024
_SERIALS = itertools.count()
"""One sequence for all trainers, since several may share a group."""


class Trainer(_trainer.Trainer):
    __doc__ = _trainer.Trainer.__doc__

    def __new__(cls, session: Any, *args: Any, **options: Any) -> Self:
        kind: type[Trainer] = cls
        if cls is Trainer and isinstance(session, list | tuple):
            kind = GroupTrainer
        elif cls is Trainer and _trainer.DeviceTrainer.is_needed(*args, **options):
            kind = _OnDevice
        return cast(Self, super().__new__(kind))


class _OnDevice(_trainer.DeviceTrainer, Trainer):
    pass


class GroupTrainer(Trainer):
    """Splits each batch among its sessions, which add up their gradients from server to server.

    The first session is the *leader*: losses, weights and checkpoints are read from it, and it evaluates alone.
    """

    def __init__(
        self,
        session: Sequence[Session],
        *args: Any,
        gradient_dtype: torch.dtype | None = None,
        timeout_seconds: float = 60,
        **options: Any,
    ) -> None:
        check_members(session)
        if is_on_device(model := args[0] if args else options.get("model")):
            remedy = "keep the model on the CPU, or use DistributedDataParallel"
            raise Unimplemented(f"a model on the device lives in one session, and cannot train in several: {remedy}")
        modules = model.modules() if isinstance(model, torch.nn.Module) and len(session) > 1 else ()
        if any(isinstance(own, torch.nn.SyncBatchNorm) for own in modules):
            remedy = "use BatchNorm, or DistributedDataParallel on the device"
            raise Unimplemented(f"SyncBatchNorm would see only one session's shard of each batch: {remedy}")
        if gradient_dtype not in (None, torch.float32, torch.bfloat16):
            raise InvalidArguments(f"gradient_dtype needs torch.float32 or torch.bfloat16; got {brief(gradient_dtype)}")
        self._role = partial(Role, "bf16" if gradient_dtype is torch.bfloat16 else None)
        self._timeout_seconds = timeout_seconds
        self._threads = Workers(_MOST_THREADS, "tensorwire trainer")
        weakref.finalize(self, self._threads.shutdown, wait=False)
        self._rounds: deque[Round] = deque()
        """Those that some member has yet to answer."""
        self._last_round: Round | None = None
        """Of a step."""
        self._step_count, self._spread_at = 0, -1
        self._group: object = None
        self._has_micro_batches = False
        """Whether the last round that every member has answered was a micro-batch."""
        self._needs_recovery = self._needs_two_rows = False
        self._unreported: TensorwireError | None = None
        with LOCK:
            leader, *followers = members = [Member(own, *args, **options) for own in session]
            for member in followers:
                member.follow(leader)
            self._assign(members)
            self._connect()
            self._split_and_prepare(leader.example, is_step=True)
        for own in session:
            watch(own, timeout_seconds)
            own._before_close.append(partial(_before_close_of, weakref.ref(self)))

    @property
    def sessions(self) -> list[Session]:
        """Those that it trains on: the ones that it was given, less any that it has lost."""
        return [member.session for member in self._members]

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(Call(args, kwargs), is_step=True)

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(Call(args, kwargs), is_step=False)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_leader(lambda leader: leader.evaluate(*args, **kwargs))

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._on_leader(lambda leader: leader.predict(*args, **kwargs))

    def grad_norm(self) -> float:
        if self._last_round is None or self._members[0]._max_grad_norm is None:
            raise InvalidArguments("there is a norm only after a step, and with a max_grad_norm")
        return float(self._results(self._last_round)[2].item())

    def state_dict(self, module: torch.nn.Module | None = None) -> OrderedDict[str, Any]:
        return cast(OrderedDict[str, Any], self._on_leader(lambda leader: leader.state_dict(module)))

    def save(self, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None) -> None:
        self._on_leader(lambda leader: leader.save(path, metadata=metadata))

    def resume(self, path: str | os.PathLike[str]) -> dict[str, str]:
        metadata: dict[str, str] = self._on_leader(lambda leader: leader.resume(path))
        with LOCK, self._watching_for_losses():
            self._connect()
            self._spread()  # now, or the loss of the leader would lose the checkpoint's values
        return metadata

    def __repr__(self) -> str:
        return f"<Trainer of {self._members[0]._name} in {len(self._members)} sessions>"

    def _run(self, call: Call, is_step: bool) -> Any:
        with LOCK:
            self._catch_up()
            with self._watching_for_losses():
                self._connect()
                shards, calls = self._split_and_prepare(call, is_step)
            round = self._send(calls, is_step)
            members, export = self._members, calls[0].export
        dtype = cast(torch.dtype, export.dtypes[0])
        loss = Value.arriving(round.calls[round.leader].batch, lambda: to_torch(self._results(round)[0][0], dtype))
        if not round.is_sent():
            self._recover()
        elif export.mutated_inputs or any(own.publish for own in calls):
            self._results(round)
        self._catch_up()
        for member, shard in zip(members, shards, strict=True) if export.mutated_inputs else ():
            if shard.rows:
                round.calls[member].results(shard.call)
        return DeferredLoss(loss, dtype)

    def _split_and_prepare(self, call: Call, is_step: bool) -> tuple[list[Shard], list[Prepared]]:
        """Leaves members idle rather than give them one row, if that is too few for batch norm or for a `squeeze()`."""
        count, modules = len(self._members), self._members[0]._model.root.modules()
        norms = (own for own in modules if isinstance(own, torch.nn.modules.batchnorm._BatchNorm))
        cause = None
        if 1 < rows_of(call) < 2 * count and not (self._needs_two_rows or any(own.training for own in norms)):
            try:
                return (shards := split(call, count, 1)), self._prepare(shards, is_step)
            except (InvalidArguments, Unimplemented) as error:
                cause = error.detail
        calls = self._prepare(shards := split(call, count, 2), is_step)
        if cause:
            self._needs_two_rows = True
            _LOG.warning("small batches will leave sessions idle, since a shard of one row fails: %s", cause)
        return shards, calls

    def _prepare(self, shards: Sequence[Shard], is_step: bool) -> list[Prepared]:
        """Builds every member's program before any is sent, so that no member's timeout runs during a build."""
        pairs = list(zip(self._members, shards, strict=True))
        calls = []
        for index, (member, shard) in enumerate(pairs):
            alike = [other.session for other, own in pairs[index + 1 :] if own.rows == shard.rows]
            member._model.before_build = partial(_build_ahead, self._threads, alike)
            try:
                calls.append(member.prepare(shard, is_step))
            finally:
                member._model.before_build = lambda operation: None
            if not index:
                self._spread()
        exports = {own.export: member for member, own in zip(self._members, calls, strict=True)}
        if len(exports) > 1 and len({member.objectives(export) for export, member in exports.items()}) > 1:
            sizes = " and ".join(str(rows) for rows in sorted({own.rows for own in shards} - {0}))
            remedy = "make the batch size a multiple of the number of sessions"
            raise Unimplemented(f"the model or its loss computes differently for {sizes} rows: {remedy}")
        return calls

    def _send(self, calls: Sequence[Prepared], is_step: bool) -> Round:
        """The leader goes last, because queueing its call may download its results."""
        leader = self._members[0]
        label = f"{'' if is_step else 'a micro-batch before '}step {self._step_count + 1} of {leader._name}"
        self._rounds.append(round := Round(label, is_step, leader, self._threads))
        round.on_success = partial(_call_once, [own.publish for own in calls if own.publish])
        serial = next(_SERIALS)
        self._needs_recovery = True  # in case this is interrupted
        with self._watching_for_losses():
            for rank, member in reversed(list(enumerate(self._members))):
                with _drawing_after(leader.session._randomness, member.session._randomness, rank):
                    round.send(member, member.queue(calls[rank], serial, label))
        self._needs_recovery = False
        if is_step:
            self._step_count, self._last_round = self._step_count + 1, round
            leader._optimizer.local._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns
        return round

    def _results(self, round: Round) -> Any:
        if not (round.error or round.succeeds()):
            self._recover()
        if round.error:
            if self._unreported and self._unreported.detail == round.error.detail:
                self._catch_up()
            raise round.error._copy()
        with LOCK:
            round.on_success()
        return round.arrays()

    def _on_leader(self, action: Callable[[Member], Any]) -> Any:
        self._settle()
        with self._watching_for_losses():
            return action(self._members[0])

    def _settle(self) -> None:
        """Waits for the calls in flight, and raises a failure that nothing has raised yet."""
        if not self._needs_recovery and not all(own.succeeds() for own in list(self._rounds)):
            self._recover()
        self._catch_up()

    def _prepare_to_close(self) -> None:
        """If the leader is lost, the session that closes may have the only copy of the weights, and must lead."""
        self._settle()
        if len(self._members) > 1 and newer_in(leader := self._members[0].session):
            try:
                leader._queue.driver.run(Endpoint(RETRY_SECONDS).ask("GET", leader._queue.path))
            except (Unavailable, SessionNotFound):
                self._recover()
                _LOG.warning("%s", self._unreported)
                self._unreported = None

    def _catch_up(self) -> None:
        """Acts on the answers that have been read, and waits for no other."""
        with LOCK:
            while self._rounds and all(map(self._rounds[0].has_succeeded_on, self._members)):
                self._has_micro_batches = not self._rounds.popleft().is_step
            if self._needs_recovery or any(own.failures() for own in self._rounds):
                self._recover()
            error, self._unreported = self._unreported, None
        if error:
            raise error

    @contextmanager
    def _watching_for_losses(self) -> Iterator[None]:
        try:
            yield
        except (Unavailable, SessionNotFound, DeviceLost, GroupFailed):
            self._recover()
            self._catch_up()
            raise

    def _recover(self) -> None:
        with LOCK:
            self._needs_recovery = True
            survivors, error = recover(self._members, self._group, self._rounds, self._threads)
            succeeded = [own for own in self._rounds if not own.error]
            if not succeeded[-1].is_step if succeeded else self._has_micro_batches:
                error = error or GroupFailed("the group had to be formed again")
                error.add_note("The micro-batches since the last completed step are discarded.")
            self._rounds.clear()
            self._has_micro_batches = False
            self._assign(survivors)
            self._unreported, self._needs_recovery = self._unreported or error, False

    def _assign(self, members: list[Member]) -> None:
        self._members = members
        followers = frozenset(member.session.id for member in members[1:])
        for member in members:
            member.take_role(self._role(len(members)), followers if member is members[0] else None)

    def _connect(self) -> None:
        if len(self._members) > 1:
            self._group = ensure_group(self.sessions, self._timeout_seconds)

    def _spread(self) -> None:
        if len(self._members) > 1 and self._spread_at != Clock.now:
            spread(self._members, self._threads)
            self._spread_at = Clock.now


def _build_ahead(threads: Workers, sessions: Sequence[Session], operation: Operation) -> None:
    """Members with equal shards have equal programs, which their servers may as well compile at the same time."""
    for session in sessions:
        threads.submit(session._queue.driver.run, session._built_for(operation))


def _call_once(actions: list[Callable[[], None]]) -> None:
    while actions:
        actions.pop()()


@contextmanager
def _drawing_after(leader: Randomness, own: Randomness, rank: int) -> Iterator[None]:
    """If the leader's session is seeded, the others draw from that seed too, so that a checkpoint needs only one."""
    if not (rank and leader.is_seeded):
        yield
        return
    before = own.seed, own.offset, own.is_seeded
    own.reset(int.from_bytes(hashlib.sha256(f"{leader.seed} {leader.offset} {rank}".encode()).digest()[:8]))
    try:
        yield
    finally:
        own.seed, own.offset, own.is_seeded = before


def _before_close_of(reference: Callable[[], GroupTrainer | None]) -> None:
    if trainer := reference():
        trainer._prepare_to_close()
