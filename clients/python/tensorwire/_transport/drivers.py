"""The two drivers, which perform the effects that steps yield."""

from __future__ import annotations

import asyncio
import os
import threading
import time
from contextlib import closing
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar

from tensorwire_engine.core.errors import SessionNotFound, TensorwireError

from .address import Address
from .direct import AsyncDirect, SyncDirect
from .effects import Blocking, Call, Disconnect, Holding, Pause, Result, Steps

if TYPE_CHECKING:
    from .indirect import AsyncIndirect, SyncIndirect


class Driver:
    blocks: ClassVar[bool]

    def __init__(self, address: Address) -> None:
        self.address = address
        self._process = os.getpid()
        self.is_closed = False

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._process

    def check_open(self) -> None:
        if self.is_closed:
            raise SessionNotFound("this session is closed")
        if self.is_inherited:  # parent and child would read each other's answers
            raise SessionNotFound("a session cannot cross a fork: connect again in this process")

    def new_lock(self) -> Any:
        raise NotImplementedError

    def run(self, steps: Steps[Any]) -> Any:
        raise NotImplementedError


class SyncDriver(Driver):
    blocks = True

    def __init__(self, address: Address, file: BinaryIO | None = None) -> None:
        """With a `file`, answers go there."""
        super().__init__(address)
        self._http: SyncDirect | SyncIndirect
        if address.is_direct and not file:
            self._http = SyncDirect(address)
        else:
            from . import indirect as _indirect  # httpx is slow to import

            self._http = _indirect.SyncIndirect(address, file)

    def new_lock(self) -> threading.Lock:
        return threading.Lock()

    def run(self, steps: Steps[Result]) -> Result:
        with closing(steps):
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

    def _perform(self, effect: object) -> Any:
        match effect:
            case Call():
                self.check_open()
                return self._http.exchange(effect)
            case Holding(lock, steps):
                with lock:
                    return self.run(steps)
            case Pause(seconds):
                return time.sleep(seconds)
            case Blocking(function):
                return function()
            case Disconnect():
                self.is_closed = True
                return self._http.close()


class AsyncDriver(Driver):
    blocks = False

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._http: AsyncDirect | AsyncIndirect
        if address.is_direct:
            self._http = AsyncDirect(address)
        else:
            from . import indirect as _indirect  # httpx is slow to import

            self._http = _indirect.AsyncIndirect(address)

    def new_lock(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def run(self, steps: Steps[Result]) -> Result:
        with closing(steps):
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

    async def _perform(self, effect: object) -> Any:
        match effect:
            case Call():
                self.check_open()
                return await self._http.exchange(effect)
            case Holding(lock, steps):
                async with lock:
                    return await self.run(steps)
            case Pause(seconds):
                return await asyncio.sleep(seconds)
            case Blocking(function):
                return await asyncio.to_thread(function)
            case Disconnect():
                self.is_closed = True
                return await self._http.close()
