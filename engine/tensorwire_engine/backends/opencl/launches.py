"""One launch of a kernel. A `Replay` runs many at once; `run` serves profiles, which time each launch."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ...compiler.device import Buffers, Launch, Moves
from ...core.errors import Unimplemented
from .binaries import KernelCache, kernel_file
from .driver import Command, Driver, Kernel, Source
from .skeleton import Offset, Recipe
from .tensor_maps import TensorMap, TensorMaps


@dataclass(frozen=True, slots=True)
class _Shared:
    """What a launch has in common with its relocated copies."""

    driver: Driver
    compiling: Future[Kernel]
    explain: Callable[[Exception], Exception]
    """Gives the exception to raise for a failed compilation."""
    maps: TensorMaps
    tensor_maps: tuple[TensorMap, ...]
    groups: int
    group: int
    is_table_by_value: bool


class KernelLaunch(Launch):
    __slots__ = ("_buffers", "_offsets", "_shared", "_table", "command", "kernel")

    command: Command
    """Set once the kernel is compiled."""

    def __init__(
        self, kernel: str, shared: _Shared, table: bytes, buffers: Sequence[str], offsets: Sequence[Offset] = ()
    ) -> None:
        """Only a launch with `offsets` can be relocated."""
        self.kernel = kernel
        self._shared, self._table, self._buffers, self._offsets = shared, table, tuple(buffers), offsets

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        driver: Driver,
        kernel_cache: KernelCache,
        maps: TensorMaps,
        explain: Callable[[Exception], Exception],
    ) -> KernelLaunch:
        """Starts to compile the recipe's kernel."""
        table, by_value = recipe.table, recipe.is_table_by_value
        text = recipe.prelude + kernel_file(recipe.skeleton)
        compiling = kernel_cache.kernel(Source(recipe.skeleton, text, recipe.resident, table.nbytes * by_value))
        shared = _Shared(driver, compiling, explain, maps, recipe.tensor_maps, recipe.groups, recipe.group, by_value)
        return cls(recipe.kernel, shared, table.tobytes(), recipe.buffers, recipe.offsets)

    @property
    def buffers(self) -> Sequence[str]:
        return self._buffers

    def relocated(self, moves: Moves) -> Launch:
        assert self._offsets
        words = array("q", self._table)
        for word, buffer, itemsize in self._offsets:
            words[word] += moves[buffer].offset // itemsize
        return KernelLaunch(self.kernel, self._shared, words.tobytes(), [moves[own].buffer for own in self._buffers])

    def wait_until_compiled(self) -> None:
        """A failure carries the build log."""
        shared = self._shared
        try:
            kernel = shared.compiling.result()
            constants = tuple(map(shared.maps.buffer, shared.tensor_maps))
        except Exception as error:
            if isinstance(error, Unimplemented) or shared.driver.failure(error):
                raise shared.explain(error) from None
            raise
        if not shared.is_table_by_value:
            constants += (shared.driver.constant(self._table),)
        self.command = Command(kernel, shared.groups, shared.group, constants, self._table * shared.is_table_by_value)

    def run(self, queue: Any, buffers: Buffers) -> None:
        queue.launch(self.command, [buffers[name] for name in self._buffers])
