"""Thread pools that keep working until the process exits. A task keeps its submitter's context variables."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Workers(Executor):
    """A pool of daemon threads.

    `ThreadPoolExecutor` refuses work once the main thread ends, and delays the exit until its queue is empty. An
    embedded server must instead keep serving other threads and exit handlers, and stop when its session closes.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._lock = threading.Lock()
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0

    def submit(
        self, fn: Callable[Parameters, Result], /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            if self._unfinished >= len(self._threads) < self._most:
                self._add_thread()
            self._unfinished += 1
            self._tasks.put((future, partial(copy_context().run, partial(fn, *args, **kwargs))))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stops the threads once the submitted tasks are done. Later tasks start new threads."""
        with self._lock:
            threads, self._threads = self._threads, []
            tasks, self._tasks = self._tasks, SimpleQueue()
        for _ in threads:
            tasks.put(None)
        for thread in threads if wait else ():
            thread.join()

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, args=(self._tasks,), name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the system is out of threads, so the task waits for an existing one
            if not self._threads:
                raise
        else:
            self._threads.append(thread)

    def _serve(self, tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]) -> None:
        while task := tasks.get():
            _run(*task)
            del task  # an idle thread must hold no tensor
            with self._lock:
                self._unfinished -= 1


class FairWorkers:
    """A pool that several owners share. A free thread goes to the owner with the fewest running tasks, and no owner
    gets all the threads.
    """

    def __init__(self, most: int, name: str) -> None:
        self._workers = Workers(most, name)
        self._share = max(most * 3 // 4, 1)
        self._lock = threading.Lock()
        # The owner that has waited longest comes first.
        self._waiting: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._running: Counter[Hashable] = Counter()

    def waiting(self, owner: Hashable) -> int:
        return len(self._waiting.get(owner, ()))

    def submit(self, owner: Hashable, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._waiting.setdefault(owner, deque()).append((future, partial(copy_context().run, work)))
        self._workers.submit(self._serve)
        return future

    def shutdown(self) -> None:
        self._workers.shutdown()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            owner = min(self._waiting, key=self._running.__getitem__, default=None)
            if not self._waiting or self._running[owner] >= self._share:
                return False
            tasks = self._waiting.pop(owner)
            task = tasks.popleft()
            if tasks:
                self._waiting[owner] = tasks
            self._running[owner] += 1
        _run(*task)
        del task  # a failure's traceback refers to this frame, and would keep the task's tensors in a cycle
        with self._lock:
            self._running -= Counter([owner])
        return True


def _run(future: Future[Result], work: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future, work  # the traceback holds this frame
