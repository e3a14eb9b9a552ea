"""The contracts of the recurrent kinds, which differ in their cell and share layers, directions and arguments."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from ...core.errors import invalid
from ...core.layout import Dims
from ...core.memory import MemoryDesc, like
from ..contract.common_fields import Prop
from ..contract.descriptor import Descriptor
from ..contract.fields import Memory, Real
from ..contract.signature import Signature

Direction = Literal[
    "unidirectional_left2right", "unidirectional_right2left", "bidirectional_concat", "bidirectional_sum"
]


class Recurrent(Descriptor):
    direction: Direction = "unidirectional_left2right"
    """If there are two directions, the first runs left to right. Each direction is a separate stack of layers, and the
    two are combined only in `dst_layer`. PyTorch combines them after every layer: to match it, chain single-layer
    primitives.
    """
    src_layer: Memory = None
    """`[T, N, C]`: T steps of N samples."""
    src_iter: Memory = None
    """`[L, D, N, P]`: the initial h of each layer and direction; 0 if absent. P is H unless there is a projection."""
    weights_layer: Memory = None
    """W, `[L, D, C, G, H]`, for G gates of H channels. A layer reads the h′ of the one below, so L > 1 needs C = P."""
    weights_iter: Memory = None
    """U, `[L, D, P, G, H]`."""
    bias: Memory = None
    """B, `[L, D, G, H]`, with one more gate in `lbr_gru`; 0 if absent."""
    dst_layer: Memory = None
    """`[T, N, P]`, or 2P with `bidirectional_concat`, laid out like `src_layer`: the top layer's h′ at each step."""
    dst_iter: Memory = None
    """`[L, D, N, P]`, row-major with the dtype of `src_layer`: each layer's last h′."""
    diff_src_layer: Memory = None
    diff_src_iter: Memory = None
    diff_weights_layer: Memory = None
    diff_weights_iter: Memory = None
    diff_bias: Memory = None
    diff_dst_layer: Memory = None
    diff_dst_iter: Memory = None

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward": "backward"}
    _gates: ClassVar[int]
    _extra_gates: ClassVar[int] = 0
    """The number of extra gates that have a bias but no weights."""

    def _record(self, hidden: int, width: int, is_projected: bool) -> dict[str, tuple[int, int]]:
        """The fields that the workspace stores for each sample and step, in order, each as (gates, channels)."""
        return {"h": (1, width), "gates": (self._gates + self._extra_gates, hidden)}

    def _width(self, signature: Signature, hidden: int) -> int:
        """P, the size of h."""
        return hidden

    def _cell_tensors(self, stack: Dims, samples: int, hidden: int, width: int) -> dict[str, Dims]:
        """The dims of the optional inputs and the `dst_` outputs that only this kind has."""
        return {}

    def _declare(self, signature: Signature) -> None:
        src = signature.source("src_layer", ranks=range(3, 4))
        weights = signature.source("weights_layer", ranks=range(5, 6))
        (steps, samples, channels), layers, hidden = src.dims, weights.dims[0], weights.dims[4]
        stack = (layers, 2 if self.direction.startswith("bidirectional") else 1)
        if not layers or weights.dims != (*stack, channels, self._gates, hidden):
            shape = f"[L, {stack[1]}, {channels}, {self._gates}, H], with L from 1"
            rule = f"{self.direction} {self.kind} of {list(src.dims)} needs {shape}; got {list(weights.dims)}"
            raise invalid("weights_layer", rule)
        width = self._width(signature, hidden)
        if layers > 1 and channels != width:
            rule = f"{self.kind} of {layers} layers needs as many channels as its state has, {width}; got {channels}"
            raise invalid("src_layer", rule)
        signature.companion("weights_iter", MemoryDesc([*stack, width, self._gates, hidden], signature.real))
        joined = 2 * width if self.direction == "bidirectional_concat" else width
        signature.result("dst_layer", like(src, [steps, samples, joined]))

        inputs, outputs = ["src_layer", "weights_layer", "weights_iter"], ["dst_layer"]
        others = {
            "src_iter": (*stack, samples, width),
            "dst_iter": (*stack, samples, width),
            "bias": (*stack, self._gates + self._extra_gates, hidden),
            **self._cell_tensors(stack, samples, hidden, width),
        }
        for name, dims in others.items():
            if name.startswith("dst_"):
                signature.result(name, MemoryDesc(dims, src.dtype))
                outputs.append(name)
            elif signature.has(name):
                signature.companion(name, MemoryDesc(dims, signature.real))
                inputs.append(name)
        record = self._record(hidden, width, "weights_projection" in inputs)
        signature.fixed("workspace", [*stack, steps + 1, samples, sum(gates * size for gates, size in record.values())])

        signature.reads(*inputs)
        if signature.forward:
            signature.writes(*outputs, *["workspace"] * signature.training)
        else:
            signature.reads(*outputs, "workspace", *(f"diff_{name}" for name in outputs))
            signature.writes(*(f"diff_{name}" for name in inputs))


def _with_state_and_bias(kind: str, gates: int, biases: int) -> dict[str, Any]:
    return {
        "kind": kind,
        "src_layer": {"dims": [5, 2, 3]},
        "src_iter": {"dims": [1, 1, 2, 4]},
        "weights_layer": {"dims": [1, 1, 3, gates, 4]},
        "weights_iter": {"dims": [1, 1, 4, gates, 4]},
        "bias": {"dims": [1, 1, biases, 4]},
    }


class VanillaRNN(Recurrent):
    """An Elman network of L layers and D directions. With x a layer's input, and h its state from the step before:

        h′ = activation(x·W + h·U + B)

    G is 1. The state stays in f32 from step to step and from layer to layer. `backward` reads every input and output of
    `forward_training` and the gradient of each output, and writes the gradient of each input.
    """

    kind: Literal["vanilla_rnn"] = "vanilla_rnn"
    activation: Literal["tanh", "relu", "logistic"] = "tanh"
    alpha: Real = 0.0
    """The slope of `relu` below 0."""

    _gates = 1
    _example: ClassVar[dict[str, Any]] = {
        "fields": {"activation": "relu"},
        "inputs": {
            "src_layer": {"data": [[[1]], [[2]], [[-4]]]},
            "weights_layer": {"data": [[[[[2]]]]]},
            "weights_iter": {"data": [[[[[0.5]]]]]},
        },
        "outputs": {"dst_layer": [[[2]], [[5]], [[0]]], "dst_iter": [[[[0]]]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [_with_state_and_bias("vanilla_rnn", 1, 1)]

    def _declare(self, signature: Signature) -> None:
        signature.fields["alpha"] = self.alpha if self.activation == "relu" else 0.0
        super()._declare(signature)


class LSTM(Recurrent):
    """Long short-term memory of L layers and D directions. With x a layer's input, and h and c its state:

        aⱼ = x·Wⱼ + h·Uⱼ + Bⱼ
        c′ = σ(a₁ + V₁c)·c + σ(a₀ + V₀c)·tanh a₂
        h′ = σ(a₃ + V₂c′)·tanh c′, times the matrix R if there is one

    G is 4, in PyTorch's order: input, forget, cell, output. The state stays in f32 from step to step and from layer to
    layer. `backward` reads every input and output of `forward_training` and the gradient of each output, and writes the
    gradient of each input.
    """

    kind: Literal["lstm"] = "lstm"
    src_iter_c: Memory = None
    """`[L, D, N, H]`: the initial c; 0 if absent."""
    weights_peephole: Memory = None
    """V, `[L, D, 3, H]`; 0 if absent."""
    weights_projection: Memory = None
    """R, `[L, D, H, P]`."""
    dst_iter_c: Memory = None
    """`[L, D, N, H]`, row-major with the dtype of `src_layer`: each layer's last c′."""
    diff_src_iter_c: Memory = None
    diff_weights_peephole: Memory = None
    diff_weights_projection: Memory = None
    diff_dst_iter_c: Memory = None

    _gates = 4
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": {
            "src_layer": {"data": [[[1]]]},
            "src_iter_c": {"data": [[[[2]]]]},
            "weights_layer": {"data": [[[[[0], [0], [1], [0]]]]]},
            "weights_iter": {"data": [[[[[1], [1], [1], [1]]]]]},
        },
        "outputs": {"dst_layer": [[[0.4405648]]], "dst_iter": [[[[0.4405648]]]], "dst_iter_c": [[[[1.3807971]]]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [
        _with_state_and_bias("lstm", 4, 4)
        | {
            "src_iter_c": {"dims": [1, 1, 2, 4]},
            "weights_peephole": {"dims": [1, 1, 3, 4]},
            "weights_projection": {"dims": [1, 1, 4, 4]},
        }
    ]

    def _record(self, hidden: int, width: int, is_projected: bool) -> dict[str, tuple[int, int]]:
        unprojected = {"unprojected": (1, hidden)} if is_projected else {}
        return super()._record(hidden, width, is_projected) | {"c": (1, hidden)} | unprojected

    def _width(self, signature: Signature, hidden: int) -> int:
        if not signature.has("weights_projection"):
            return hidden
        return signature.source("weights_projection", ranks=range(4, 5)).dims[3]

    def _cell_tensors(self, stack: Dims, samples: int, hidden: int, width: int) -> dict[str, Dims]:
        return {
            "src_iter_c": (*stack, samples, hidden),
            "dst_iter_c": (*stack, samples, hidden),
            "weights_peephole": (*stack, 3, hidden),
            "weights_projection": (*stack, hidden, width),
        }


_GRU_INPUTS = {
    "src_layer": {"data": [[[1]]]},
    "src_iter": {"data": [[[[2]]]]},
    "weights_layer": {"data": [[[[[0], [0], [1]]]]]},
    "weights_iter": {"data": [[[[[0], [0], [-1]]]]]},
}


class GRU(Recurrent):
    """Gated recurrent units of L layers and D directions, with the reset before the product. With x and state h:

        u = σ(x·W₀ + h·U₀ + B₀)        r = σ(x·W₁ + h·U₁ + B₁)
        h′ = u·h + (1 − u)·tanh(x·W₂ + (r·h)·U₂ + B₂)

    G is 3. PyTorch's GRU is `lbr_gru`, not this. The state stays in f32 from step to step and from layer to layer.
    `backward` reads every input and output of `forward_training` and the gradient of each output, and writes the
    gradient of each input.
    """

    kind: Literal["gru"] = "gru"

    _gates = 3
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": _GRU_INPUTS,
        "outputs": {"dst_layer": [[[1]]], "dst_iter": [[[[1]]]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [_with_state_and_bias("gru", 3, 3)]


class LBRGRU(Recurrent):
    """Gated recurrent units of L layers and D directions, linear before reset. With x and state h:

        u = σ(x·W₀ + h·U₀ + B₀)        r = σ(x·W₁ + h·U₁ + B₁)
        h′ = u·h + (1 − u)·tanh(x·W₂ + r·(h·U₂ + B₃) + B₂)

    G is 3, and `bias` has 4. This is PyTorch's GRU with its first two gates swapped. The state stays in f32 from step
    to step and from layer to layer. `backward` reads every input and output of `forward_training` and the gradient of
    each output, and writes the gradient of each input.
    """

    kind: Literal["lbr_gru"] = "lbr_gru"

    _gates = 3
    _extra_gates = 1
    _example: ClassVar[dict[str, Any]] = {
        "fields": {},
        "inputs": _GRU_INPUTS | {"bias": {"data": [[[[0], [0], [0], [2]]]]}},
        "outputs": {"dst_layer": [[[1.3807971]]], "dst_iter": [[[[1.3807971]]]]},
    }
    _widest: ClassVar[list[dict[str, Any]]] = [_with_state_and_bias("lbr_gru", 3, 4)]
