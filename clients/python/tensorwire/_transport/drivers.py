"""The blocking driver and the asyncio driver. Each runs the SDK's generators, and performs the effects they yield."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import time
from typing import Any, BinaryIO, ClassVar

from tensorwire_engine.core.errors import SessionNotFound, TensorwireError

from .address import Address
from .effects import Blocking, Call, Disconnect, Finish, Holding, Pause, Result, Start, Steps
from .fast_path import AsyncSocketTransport, SocketTransport
from .interface import AsyncTransport, Transport


class _Forks:
    """Tells a child process from its parent. `os.getpid` would be a system call at each step of a request."""

    depth = 0

    @classmethod
    def note(cls) -> None:
        cls.depth += 1


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_Forks.note)


class Driver:
    """Sends `execute` calls by the fast path where the address allows it, and all other calls through httpx."""

    blocks: ClassVar[bool]

    def __init__(self, address: Address) -> None:
        self.address = address
        self._fork_depth = _Forks.depth
        self.is_closed = False

    @property
    def is_inherited(self) -> bool:
        return _Forks.depth != self._fork_depth

    def check_open(self) -> None:
        if self.is_closed:
            raise SessionNotFound("this session is closed")
        if self.is_inherited:  # parent and child would read each other's answers
            raise SessionNotFound("a session cannot cross a fork: connect again in this process")

    def poll_for_answers(self) -> None:
        """For a server that needs neither this process's GIL nor its core."""

    def new_lock(self) -> Any:
        raise NotImplementedError

    def run(self, steps: Steps[Any]) -> Any:
        raise NotImplementedError


class SyncDriver(Driver):
    blocks = True

    def __init__(self, address: Address, file: BinaryIO | None = None) -> None:
        """With a `file`, the body of each successful response is written there."""
        from .httpx_transport import blocking_transport  # keeps httpx out of `import tensorwire`

        super().__init__(address)
        self._httpx = blocking_transport(address, file)
        self._execute: Transport = SocketTransport(address) if address.is_direct else self._httpx

    def poll_for_answers(self) -> None:
        if isinstance(self._execute, SocketTransport):
            self._execute.polls = True

    def new_lock(self) -> threading.Lock:
        return threading.Lock()

    def run(self, steps: Steps[Result]) -> Result:
        try:
            effect = next(steps)
            while True:
                try:
                    result = self._perform(effect)
                except TensorwireError as error:
                    effect = steps.throw(error)
                else:
                    effect = steps.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    def _perform(self, effect: object) -> Any:
        match effect:
            case Call():
                self.check_open()
                return (self._execute if effect.is_execute else self._httpx).exchange(effect)
            case Holding(lock, steps):
                with lock:
                    return self.run(steps)
            case Start(call):
                self.check_open()
                return self._execute.start(call)
            case Finish(flight):
                self.check_open()
                return flight.reply()
            case Pause(seconds):
                return time.sleep(seconds)
            case Blocking(function):
                return function()
            case Disconnect():
                self.is_closed = True
                self._execute.close()
                return self._httpx.close()


class AsyncDriver(Driver):
    blocks = False

    def __init__(self, address: Address) -> None:
        from .httpx_transport import AsyncHttpxTransport  # keeps httpx out of `import tensorwire`

        super().__init__(address)
        self._httpx = AsyncHttpxTransport(address)
        self._execute: AsyncTransport = AsyncSocketTransport(address) if address.is_direct else self._httpx

    def new_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def run(self, steps: Steps[Result]) -> Result:
        try:
            effect = next(steps)
            while True:
                try:
                    result = await self._perform(effect)
                except TensorwireError as error:
                    effect = steps.throw(error)
                else:
                    effect = steps.send(result)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    async def _perform(self, effect: object) -> Any:
        match effect:
            case Call():
                self.check_open()
                return await (self._execute if effect.is_execute else self._httpx).exchange(effect)
            case Holding(lock, steps):
                async with lock:
                    return await self.run(steps)
            case Pause(seconds):
                return await asyncio.sleep(seconds)
            case Blocking(function):
                return await asyncio.to_thread(function)
            case Disconnect():
                self.is_closed = True
                await self._execute.close()
                return await self._httpx.close()
