"""A decoder on an engine: its weights, its adapters and its key-value cache. It runs the batches that it is given.

A step is two programs. The first runs the layers, and depends on the step's shape. The second turns hidden states into
tokens, and depends on how they are sampled. Keeping them apart keeps the large programs few. When a batch with
penalties changes, a third, small one first writes the sampler's `HISTORY`.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.huggingface.family import Decoder
from tensorwire_engine.huggingface.lora import SPARE_TENSORS, Adapter
from tensorwire_engine.huggingface.network import ADAPTER_PREFIX, HEAD, Network, Weight
from tensorwire_engine.huggingface.step import CACHE_PREFIX, Step, StepShape
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Symbol
from tensorwire_engine.runtime.job import Answer

from .options import OPTIONS_FILE, Options
from .pages import PAGE_TOKENS, pages_for
from .runner import Program, Runner, outputs_of
from .sampler import HISTORY, NEXT_HISTORY, Features, history_inputs, sampler_inputs, write_history, write_sampler
from .scheduler import Batch
from .sequence import LoadedAdapter

_DEFAULT_SHARE = 4  # the cache takes a quarter of the free memory, and leaves the rest to other models and sessions
_DEFAULT_HOST_BYTES = 2**30
_adapters = itertools.count()


class LoadedDecoder:
    def __init__(self, folder: Path, family: Decoder, options: Options, runner: Runner) -> None:
        """Blocks until the weights are on the device."""
        self.family, self.runner = family, runner
        self._precision = options.precision(family, runner.engine)
        self._checkpoint = family.checkpoint(folder)
        self.context_length = options.context_length or family.context_length
        self.page_count = 1
        self.has_cache = False
        """Clear it to have the next step start with a new cache."""
        self._chosen = ""
        """The tensor with the tokens of the latest step."""
        weights = self._weights(family, None)
        self._checkpoint.check_all_used(family.spare_tensors)
        runner.load(weights)
        self._size_cache(options)
        self._allocate_cache()

    def load_adapter(self, folder: Path) -> LoadedAdapter:
        adapter, prefix = Adapter(folder, self.family.tensor_name), f"adapter{next(_adapters)}."
        family = self.family
        if HEAD in adapter.checkpoint:
            family = family.model_copy(update={"vocab_size": math.prod(adapter.checkpoint.dims(HEAD)[:1])})
        weights = {name: own for name, own in self._weights(family, adapter).items() if name.startswith(ADAPTER_PREFIX)}
        adapter.checkpoint.check_all_used(SPARE_TENSORS)
        try:
            self.runner.load(weights, prefix)
        except Exception:
            self.runner.free(prefix)
            raise
        return LoadedAdapter(adapter, family, prefix)

    def start(self, batches: list[Batch], launched: threading.Event) -> Future[Answer]:
        """Queues the steps as one request. `outputs_of_steps` reads its answer."""
        if not self.has_cache:
            self._allocate_cache()
        programs, inputs, fetches = list[Program](), dict[str, Array](), list[str]()
        for index, batch in enumerate(batches):
            own, arrays, outputs = self._step(batch)
            names = {name: f"{index}.{name}" for name in (*arrays, *outputs)}
            inputs |= {names[name]: array for name, array in arrays.items()}
            fetches += map(names.__getitem__, outputs)
            names = {"tokens": self._chosen, NEXT_HISTORY: HISTORY} | names
            programs += (program.on(names) for program in own)
            self._chosen = names["chosen"]
        return self.runner.start(programs, inputs, fetches, launched)

    def _step(self, batch: Batch) -> tuple[list[Program], dict[str, Array], set[str]]:
        """The programs to run, their inputs, and the outputs that the host needs."""
        shape, adapter, picks = batch.shape, batch.chunks[0].sequence.adapter, batch.picks
        features = Features.of(own.sampling for own in batch.sequences)
        picked = shape.tokens if batch.is_scored else shape.sequences
        arrays = sampler_inputs(features, picks, picked)
        if shape.tokens > 1 and not batch.is_scored:
            lasts = [row * shape.tokens + own.stop - own.start - 1 for row, own in enumerate(batch.chunks)]
            arrays["lasts"] = np.array(lasts, np.int32)
        rows = shape.sequences * shape.tokens
        layers = self._program(adapter, partial(self._write_layers, shape), shape)
        sampler = self._program(
            adapter, partial(self._write_sampler, rows, features, arrays), rows, features, _dims(arrays)
        )
        programs, outputs = [layers, sampler], sampler.op.args.keys() - {"hidden", HISTORY, NEXT_HISTORY, *arrays}
        if features.penalizes and not batch.is_chained:
            entries = history_inputs(picks, picked)
            programs.insert(0, self._program(adapter, partial(_write_history, entries), _dims(entries)))
            arrays = arrays | entries
        return programs, _step_inputs(batch) | arrays, outputs

    def _program(
        self, adapter: LoadedAdapter | None, write: Callable[[Decoder, Network], dict[str, Symbol]], *key: object
    ) -> Program:
        own, family, prefix = (adapter.adapter, adapter.family, adapter.prefix) if adapter else (None, self.family, "")

        def program() -> Program:
            net = Network(self._checkpoint, self._precision, own)
            return Program.of(net, write(family, net), self.runner.engine, prefix)

        return self.runner.program((prefix, *key), program)

    def _write_layers(self, shape: StepShape, family: Decoder, net: Network) -> dict[str, Symbol]:
        return {"hidden": family.forward(net, Step(net.builder, shape, self._cache(self.page_count)))}

    def _write_sampler(
        self, rows: int, features: Features, arrays: dict[str, Array], family: Decoder, net: Network
    ) -> dict[str, Symbol]:
        hidden = net.builder.input("hidden", MemoryDesc([rows, self._hidden_size]))
        if (lasts := arrays.get("lasts")) is not None:
            hidden = F.embedding(net.builder.input("lasts", MemoryDesc(lasts.shape, DType.S32)), hidden)
        arrays = {name: own for name, own in arrays.items() if own is not lasts}
        return write_sampler(family.logits(net, hidden), features, arrays)

    def _weights(self, family: Decoder, adapter: Adapter | None) -> dict[str, Weight]:
        """Writes the whole model once, which checks the config against the checkpoint, and finds the weights."""
        layers, head = (Network(self._checkpoint, self._precision, adapter) for _ in range(2))
        hidden = self._write_layers(StepShape(1, 1, 1), family, layers)["hidden"].desc
        self._hidden_size = hidden.dims[1]
        family.logits(head, head.builder.input("hidden", hidden))
        return layers.weights | head.weights

    def _cache(self, pages: int) -> MemoryDesc:
        _, heads, width = self.family.cache_shape
        return MemoryDesc([pages, 2, heads, PAGE_TOKENS, width], self._precision.dtype)

    def _size_cache(self, options: Options) -> None:
        """The context ends where one sequence would fill the cache."""
        engine, layers = self.runner.engine, self.family.cache_shape.layers
        page_bytes = layers * self._cache(1).size_bytes
        size = min(
            (engine.pool.limit - engine.pool.used_bytes) // _DEFAULT_SHARE,
            _DEFAULT_HOST_BYTES if engine.device.is_host else math.inf,
            options.max_batch_size * pages_for(self.context_length) * page_bytes,
        )
        needed = pages_for(options.context_length or 1)
        self.page_count = int(options.cache_size or max(size, needed * page_bytes)) // page_bytes
        if self.page_count < needed:
            rule = f"needs at least {needed * page_bytes:,} bytes, for {needed * PAGE_TOKENS:,} tokens"
            raise InvalidArguments(f"{OPTIONS_FILE}: cache_size {rule}")
        self.context_length = min(self.context_length, self.page_count * PAGE_TOKENS)

    def _allocate_cache(self) -> None:
        self.runner.free(CACHE_PREFIX)
        for layer in range(self.family.cache_shape.layers):
            self.runner.allocate(f"{CACHE_PREFIX}{layer}", self._cache(self.page_count))
        self.has_cache = True


def outputs_of_steps(answer: Future[Answer]) -> dict[int, dict[str, Array]]:
    """Waits for each step's sampler. Its outputs have a row for each of the batch's picks."""
    steps: dict[int, dict[str, Array]] = {}
    for name, array in outputs_of(answer).items():
        index, _, output = name.partition(".")
        steps.setdefault(int(index), {})[output] = array
    return steps


def _write_history(arrays: dict[str, Array], family: Decoder, net: Network) -> dict[str, Symbol]:
    return write_history(net.builder, family.vocab_size, arrays)


def _dims(arrays: dict[str, Array]) -> Hashable:
    return tuple((name, own.shape) for name, own in arrays.items())


def _step_inputs(batch: Batch) -> dict[str, Array]:
    """As `Step` describes them."""
    sequences, length, width = batch.shape
    tokens, positions, slots, table = (list[int]() for _ in range(4))
    for sequence, start, stop, pages, _ in batch.chunks:
        padding = [-1] * (length - (stop - start))
        tokens += sequence.tokens[start:stop] + [0] * len(padding)
        positions += [*range(start, stop), *padding]
        slots += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start, stop)] + padding
        table += pages[:width] + [-1] * (width - len(pages))
    spare = sequences - len(batch.chunks)
    padding = [-1] * (spare * length)
    inputs = {"places": np.array(positions + padding + slots + padding + table + [-1] * (spare * width), np.int32)}
    if not batch.is_chained:
        inputs["tokens"] = np.array(tokens + [0] * len(padding), np.int32).reshape(sequences, length)
    return inputs
