"""The layers from which model families are written. Each adds its ops to a program, and declares its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from ..core.dtypes import Array, DType
from ..core.memory import MemoryDesc
from ..primitives import Embedding, InnerProduct, LayerNormalization, QuantizedMatmul
from ..programs import functions as F
from ..programs.builder import Builder, Symbol
from .checkpoint import Checkpoint
from .lora import Adapter
from .quantization import Bits, quantizer

Activation = Literal["silu", "swish", "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"]

HEAD = "lm_head.weight"
ADAPTER_PREFIX = "adapter."
"""Starts the names of an adapter's own weights. All others are those of its base."""


class Weight(NamedTuple):
    """How to load one tensor that a program reads."""

    name: str
    desc: MemoryDesc
    read: Callable[[], Iterable[Array]]
    """Its values in row-major order, in pieces of any floating dtype."""
    bits: Bits | None = None
    """If set, the program reads the results of `quantizer` in its place, as NAME.ARGUMENT."""


class Precision(NamedTuple):
    dtype: DType
    """Of the operands of products, and of the key-value cache. The residual stream and all sums are f32."""
    bits: Bits | None = None


class Network:
    """Activations are `[tokens, features]`."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision, adapter: Adapter | None = None) -> None:
        self.builder = Builder()
        self._checkpoint = checkpoint
        self.dtype, self._bits = precision
        self.weights: dict[str, Weight] = {}
        self._adapter = adapter

    def constant(self, name: str, values: Array) -> Symbol:
        return self._declare(Weight(name, MemoryDesc(values.shape), lambda: [values]))

    def embedding(self, layer: str, count: int, width: int, indices: Symbol) -> Symbol:
        table = self._declare(self._matrix({f"{layer}.weight": count}, width))
        return F.apply(Embedding(dst={"dtype": DType.F32}), weights=table, indices=F.flatten(indices))

    def norm(self, x: Symbol, layer: str, epsilon: float, *, rms: bool = False, dtype: DType | None = None) -> Symbol:
        """An RMS norm has no bias."""
        scale = self._vector({f"{layer}.weight": x.desc.dims[-1]})
        shift = None if rms else self._vector({f"{layer}.bias": x.desc.dims[-1]})
        norm = LayerNormalization(
            rms_norm=rms, epsilon=epsilon, use_scale=True, use_shift=not rms, dst={"dtype": dtype or self.dtype}
        )
        return F.apply(norm, src=x, scale=scale, shift=shift)

    def head_norm(self, x: Symbol, layers: Mapping[str, int], epsilon: float) -> Symbol:
        """These RMS norms of `[tokens, heads, width]` as one, in f32. `layers` gives each one's number of heads."""
        width = x.desc.dims[2]
        scales = self._vector_weight({f"{layer}.weight": width for layer in layers})
        rows = scales._replace(
            desc=MemoryDesc(x.desc.dims[1:]), read=lambda: map(np.tile, scales.read(), layers.values())
        )
        norm = LayerNormalization(rms_norm=True, epsilon=epsilon, dst={"dtype": DType.F32})
        return F.multiply(F.apply(norm, src=x), self._declare(rows))

    def linear(self, x: Symbol, layers: Mapping[str, int], *, bias: bool, transposed: bool = False) -> Symbol:
        """The f32 outputs of these layers, side by side, from one product. `layers` gives each one's size."""
        x, sizes = F.convert(x, self.dtype), {f"{layer}.weight": size for layer, size in layers.items()}
        matrix = self._matrix(sizes, x.desc.dims[1], transposed)._replace(bits=self._bits)
        biases = self._vector({f"{layer}.bias": size for layer, size in layers.items()}) if bias else None
        return self._adapted(x, layers, self._product(x, matrix, biases))

    def logits(self, x: Symbol, vocabulary: int, tied_to: str | None) -> Symbol:
        """The output layer. It is the most sensitive to rounding, so it keeps at least 8 bits."""
        if tied_to and HEAD not in self._source(HEAD):
            # If peft trains a copy of the embeddings, the head stays tied to the original.
            matrix = self._matrix({f"{tied_to}.weight": vocabulary}, x.desc.dims[1], source=self._checkpoint)
        else:
            matrix = self._matrix({HEAD: vocabulary}, x.desc.dims[1])
        if self._bits:
            matrix = matrix._replace(name=f"{matrix.name}.int8", bits=8)
        return self._adapted(x, {"lm_head": vocabulary}, self._product(x, matrix, None))

    def _product(self, x: Symbol, matrix: Weight, bias: Symbol | None) -> Symbol:
        if not matrix.bits:
            return F.apply(InnerProduct(dst={"dtype": DType.F32}), src=x, weights=self._declare(matrix), bias=bias)
        self.weights[matrix.name] = matrix
        parts = {
            argument: self.builder.input(f"{matrix.name}.{argument}", desc, constant=True)
            for argument, desc in quantizer(matrix.desc, matrix.bits).written.items()
        }
        return F.apply(QuantizedMatmul(bits=matrix.bits, dst={"dtype": DType.F32}), src=x, bias=bias, **parts)

    def _adapted(self, x: Symbol, layers: Mapping[str, int], result: Symbol) -> Symbol:
        """The layers' A matrices are stacked, and their B matrices form one block-diagonal matrix."""
        if not (adapter := self._adapter):
            return result
        ranks = {layer: adapter.rank(layer, x.desc.dims[1], size) for layer, size in layers.items()}
        if not (total := sum(ranks.values())):
            return result

        def block_rows() -> Iterable[Array]:
            before = 0
            for layer, rank in ranks.items():
                block = adapter.up(layer) if rank else np.empty((layers[layer], 0), np.float32)
                yield np.pad(block, [(0, 0), (before, total - before - rank)])
                before += rank

        def factor(suffix: str, dims: list[int], read: Callable[[], Iterable[Array]]) -> Symbol:
            name = f"{ADAPTER_PREFIX}{next(iter(layers))}.{suffix}"
            return self._declare(Weight(name, MemoryDesc(dims, self.dtype), read))

        down = factor("lora_A", [total, x.desc.dims[1]], lambda: map(adapter.down, filter(ranks.get, ranks)))
        up = factor("lora_B", [result.desc.dims[1], total], block_rows)
        return F.add(result, F.apply(InnerProduct(dst={"dtype": DType.F32}), src=F.linear(x, down), weights=up))

    def _matrix(
        self, sizes: Mapping[str, int], width: int, transposed: bool = False, source: Checkpoint | None = None
    ) -> Weight:
        """These tensors, stacked. In an f32 model, 16-bit weights stay as they are: loading one widens it exactly."""
        sources, order = {name: source or self._source(name) for name in sizes}, -1 if transposed else 1
        stored = {sources[name].expect(name, (size, width)[::order]) for name, size in sizes.items()}
        dtype = stored.pop() if self.dtype is DType.F32 and len(stored) == 1 else self.dtype
        return self._stacked(sources, MemoryDesc([sum(sizes.values()), width], dtype), transposed)

    def _vector(self, sizes: Mapping[str, int]) -> Symbol:
        return self._declare(self._vector_weight(sizes))

    def _vector_weight(self, sizes: Mapping[str, int]) -> Weight:
        sources = {name: self._source(name) for name in sizes}
        for name, size in sizes.items():
            sources[name].expect(name, (size,))
        return self._stacked(sources, MemoryDesc([sum(sizes.values())]))

    def _stacked(self, sources: Mapping[str, Checkpoint], desc: MemoryDesc, transposed: bool = False) -> Weight:
        def read() -> Iterable[Array]:
            for name, source in sources.items():
                yield source.read(name).T if transposed else source.read(name)

        is_replaced = any(source is not self._checkpoint for source in sources.values())
        return Weight(ADAPTER_PREFIX * is_replaced + next(iter(sources)), desc, read)

    def _source(self, name: str) -> Checkpoint:
        return self._adapter.checkpoint if self._adapter and name in self._adapter.checkpoint else self._checkpoint

    def _declare(self, weight: Weight) -> Symbol:
        self.weights[weight.name] = weight
        return self.builder.input(weight.name, weight.desc, constant=True)


def activate(x: Symbol, activation: Activation) -> Symbol:
    if activation.startswith("gelu"):
        return F.gelu(x, "none" if activation == "gelu" else "tanh")
    return F.relu(x) if activation == "relu" else F.silu(x)
