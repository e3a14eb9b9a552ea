"""The `tensorwire` back end of `torch.distributed`: each process's session joins one group, and its collectives are
recorded like any other operator.
"""

from __future__ import annotations

import atexit
import inspect
import secrets
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroup, ReduceOp, Store, Work, _create_work_from_future

from tensorwire_engine.core.errors import Unimplemented
from tensorwire_engine.primitives import AllGather, AllReduce, GroupBroadcast
from tensorwire_engine.primitives.contract.collective import Collective

from ..._session.session import Session
from .._values import Value
from . import module
from .graph import Kernel, Numbers, current_trace
from .memory import NAME, Layout, layout_of
from .sync_batch_norm import support_sync_batch_norm
from .tape import RECORDER
from .unused_parameters import support_unused_parameters

_LONGEST_TIMEOUT = timedelta(days=1)
_ADDED_BY_GLOO = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int32, torch.int64)
_FOLDS: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    ReduceOp.SUM: lambda stacked: stacked.sum(0),
    ReduceOp.PRODUCT: lambda stacked: stacked.prod(0),
    ReduceOp.MAX: lambda stacked: stacked.amax(0),
    ReduceOp.MIN: lambda stacked: stacked.amin(0),
}


def register_backend() -> None:
    if dist.is_available():
        for name, method in list(vars(SessionGroup).items()):
            if inspect.isfunction(method) and not name.startswith("__"):  # DDP calls them within compiled code
                setattr(SessionGroup, name, torch.compiler.disable(method))  # type: ignore[no-untyped-call]
        dist.Backend.register_backend(NAME, SessionGroup, devices=[NAME])
        support_unused_parameters()
        support_sync_batch_norm()


class _Exchange(Kernel):
    has_effect = True

    def __init__(self, collective: Collective, operand: Layout) -> None:
        self.name, self.operands, self._collective = collective.kind, [operand], collective
        stacked = [collective.members] * isinstance(collective, AllGather)
        self.results = [layout_of(torch.empty([*stacked, *operand.shape], dtype=operand.dtype, device="meta"))]

    def write(self, operands: list[Value], numbers: Numbers) -> list[Value]:
        result = current_trace().run(self._collective, {"src": operands[0].tensor})["dst"]
        return [Value(RECORDER.server.constants, result)]


@lru_cache(4096)
def _exchange(kind: type[Collective], operand: Layout, **fields: Any) -> _Exchange:
    """Equal calls share a kernel, and so their steps share a program."""
    return _Exchange(kind(**fields), operand)


def _send_backward_pass() -> None:
    RECORDER.flush()
    RECORDER.tape.has_backward = True  # so that the optimizer's step still ends a program


class SessionGroup(ProcessGroup):
    """Each call returns finished work, since the session's stream keeps its result in order with later operators.

    The members do not vote on their updates. Each process cuts its programs wherever it reads a value, so one's
    program need not end where another's does.
    """

    _joined: ClassVar[SessionGroup | None] = None

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._session: Session = RECORDER.server.session
        self._backward_pass = -1
        if (first := SessionGroup._joined) and first._session is self._session:
            if (first.rank(), first.size()) != (rank, size):
                raise Unimplemented("a session is in one group at most, so a new group needs all the processes")
            return
        if not rank:
            store.set("name", secrets.token_hex(16))
        seconds = min(timeout, _LONGEST_TIMEOUT).total_seconds()
        self._session.join_group(store.get("name").decode(), rank=rank, size=size, timeout_seconds=seconds, vote=False)
        SessionGroup._joined = self
        # Ending the session would break the group under the collectives that are still running.
        self._session._before_close.append(self._finish)
        atexit.register(self._finish)

    def allreduce(self, tensors: Sequence[torch.Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        return self._replace(tensors, lambda own: self._reduced(own, opts))

    allreduce_coalesced = reduce = allreduce  # type: ignore[assignment]

    def broadcast(self, tensors: Sequence[torch.Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        return self._replace(tensors, lambda own: self._run(GroupBroadcast, own, root=opts.rootRank if opts else 0))

    def allgather(self, outputs: Any, inputs: Sequence[torch.Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        parts = (part for own in inputs for part in self._gathered(own).unbind())
        return self._replace([own for row in outputs for own in row], lambda _: next(parts))

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Work:
        return self._replace([output], lambda _: self._gathered(input).reshape(output.shape))

    _allgather_base = all_gather_single

    def gather(self, outputs: Any, inputs: Sequence[torch.Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        """Only the root has outputs."""
        return self.allgather(outputs or [[own.clone() for own in inputs for _ in range(self.size())]], inputs)

    def barrier(self, opts: Any = None) -> Work:
        return self.allreduce([torch.zeros(1, device="cpu")])

    def shutdown(self) -> None:
        if SessionGroup._joined is self:
            self._finish()
            self._session.leave_group()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unimplemented(f"the {NAME} back end has no scatter, reduce_scatter, all_to_all, send or recv")

    scatter = reduce_scatter = reduce_scatter_single = _reduce_scatter_base = send = recv = _refuse
    alltoall = alltoall_base = all_to_all_single = _refuse

    def getBackendName(self) -> str:
        return NAME

    def _reduced(self, tensor: torch.Tensor, opts: Any) -> torch.Tensor:
        op = opts.reduceOp.op if opts else ReduceOp.SUM
        if op in (ReduceOp.SUM, ReduceOp.AVG) and tensor.dtype in _ADDED_BY_GLOO:
            total = self._run(AllReduce, tensor)
            return total / self.size() if op == ReduceOp.AVG else total
        if op not in _FOLDS:
            raise Unimplemented(f"the {NAME} back end has no reduction {op.name} of {tensor.dtype}")
        return _FOLDS[op](self._gathered(tensor))

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._run(AllGather, tensor)

    def _run(self, kind: type[Collective], tensor: torch.Tensor, **fields: Any) -> torch.Tensor:
        if RECORDER.server.session is not self._session:
            raise Unimplemented("the device has another session by now: call init_process_group again")
        tensor = tensor.detach().to(NAME).resolve_neg()
        return RECORDER.run(_exchange(kind, layout_of(tensor), members=self.size(), **fields), [tensor], [])[0]

    def _replace(self, tensors: Sequence[torch.Tensor], new: Callable[[torch.Tensor], torch.Tensor]) -> Work:
        """Other processes may be waiting, so it is sent now, or else as part of the backward pass that called it."""
        with torch.no_grad():
            for tensor in tensors:
                tensor.copy_(new(tensor))
        if (backward_pass := torch._C._current_graph_task_id()) < 0:
            RECORDER.flush()
        elif backward_pass != self._backward_pass:
            self._backward_pass = backward_pass
            torch.autograd.Variable._execution_engine.queue_callback(_send_backward_pass)
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(list(tensors))
        return _create_work_from_future(future)

    def _finish(self) -> None:
        atexit.unregister(self._finish)
        if SessionGroup._joined is self:
            SessionGroup._joined = None
            if RECORDER.is_connected and RECORDER.server.session is self._session:
                module.synchronize()
