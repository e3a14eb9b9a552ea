"""A sentence-transformers model on an engine. It turns texts into vectors."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.huggingface.checkpoint import Checkpoint
from tensorwire_engine.huggingface.family import Encoder
from tensorwire_engine.huggingface.network import Network
from tensorwire_engine.huggingface.pooling import Pooling
from tensorwire_engine.programs import functions as F
from tensorwire_engine.programs.builder import Symbol

from .buckets import half_octave, power_of_two, power_of_two_below
from .options import Options
from .runner import Program, Runner, outputs_of

_FEWEST_TOKENS = 16


class LoadedEncoder:
    def __init__(self, folder: Path, family: Encoder, options: Options, runner: Runner, max_length: int | None) -> None:
        """Blocks until the weights are on the device. `max_length` is the tokenizer's."""
        self.family, self.runner, self.pooling = family, runner, Pooling(folder)
        length = options.context_length or self.pooling.max_length or max_length or family.context_length
        self.context_length = min(length, family.context_length)
        self._step_tokens = options.step_tokens(runner.engine)
        self._precision = options.precision(family, runner.engine)
        self._checkpoint = Checkpoint(folder, "model", family.tensor_name)
        self.pooling.add_weights(self._checkpoint)
        net, outputs = self._write(1, 1)
        self.size = outputs["vectors"].desc.dims[1]
        self._checkpoint.check_all_used(family.spare_tensors)
        runner.load(net.weights)

    def batch_size(self, length: int) -> int:
        """The most texts in a batch whose longest has this many tokens."""
        return power_of_two_below(self._step_tokens // half_octave(length, _FEWEST_TOKENS))

    def embed(self, texts: list[list[int]]) -> Array:
        """Runs one batch. Blocks."""
        dims = power_of_two(len(texts)), half_octave(max(map(len, texts)), _FEWEST_TOKENS)
        tokens = np.full(dims, -1, np.int32)
        tokens[:, 0] = 0
        for row, text in enumerate(texts):
            tokens[row, : len(text)] = text
        program = self.runner.program(dims, lambda: Program.of(*self._write(*dims), self.runner.engine))
        return outputs_of(self.runner.start([program], {"tokens": tokens}, ["vectors"]))["vectors"][: len(texts)]

    def _write(self, sequences: int, length: int) -> tuple[Network, dict[str, Symbol]]:
        net = Network(self._checkpoint, self._precision)
        tokens = net.builder.input("tokens", MemoryDesc([sequences, length], DType.S32))
        is_token = F.greater_equal(tokens, 0)
        return net, {"vectors": self.pooling(net, self.family.forward(net, F.maximum(tokens, 0), is_token), is_token)}
