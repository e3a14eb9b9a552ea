"""The work that is timed: each case in tensorwire's terms and in PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

Tensors = dict[str, torch.Tensor]
Peer = Callable[[Tensors], Callable[[], Tensors]]
"""Takes the inputs and returns the step to time."""

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


@dataclass(frozen=True)
class Case:
    name: str
    descriptor: dict[str, Any]
    """Takes the memory descriptors of its inputs from the tensors."""
    inputs: Tensors
    peers: list[Peer]
    """The fastest counts. The first, in float64, is also the reference."""
    passes: float = 0
    """How many tensors of the full size must be read or written, where that sets the time."""
    before: list[dict[str, Any]] = field(default_factory=list)
    """Primitives that make further inputs, such as a workspace."""
    count: int = 1
    """How often it occurs in its model."""
    absolute_error: float = 2e-5
    """Of the typical size of the result, or of its row if that is larger, as the first under a causal mask are."""
    reference: Callable[[Tensors], Tensors] | None = None
    """In place of the first peer, where the primitive also reads the rounded `dst` of a primitive in `before`."""


def cases(dims: tuple[int, ...], dtype: str, layout: str, device: str) -> Iterator[Case]:
    def activations() -> torch.Tensor:
        return torch.randn(dims, device=device).to(DTYPES[dtype]).contiguous(memory_format=LAYOUTS[layout])

    def per_channel() -> torch.Tensor:
        return torch.rand(1, dims[1], 1, 1, device=device).add(0.5).to(DTYPES[dtype])

    x, other = activations(), activations()
    yield from _batch_norm(x, other, per_channel().flatten().float(), per_channel().flatten().float() - 1)
    yield from _prelu(x, other, per_channel())
    yield _shuffle(x, layout)
    yield _reorder(x, "nhwc" if layout == "nchw" else "nchw")
    yield _chain(x, other, per_channel(), per_channel())
    yield from _both_ways("GELU", {"kind": "eltwise", "algorithm": "gelu_erf"}, F.gelu, x, other, passes=(2, 3))
    pooled = other[..., ::2, ::2].contiguous(memory_format=LAYOUTS[layout])
    pooling = {"kind": "pooling", "algorithm": "max", "kernel": 3, "strides": 2, "padding_l": 1}
    yield from _both_ways("max pooling", pooling, lambda src: F.max_pool2d(src, 3, 2, 1), x, pooled, (1.25, 1.25))
    if layout == "nchw":
        x, other = x.view(-1, 1024), other.view(-1, 1024)
        norm, softmax = {"kind": "layer_normalization"}, {"kind": "softmax", "axis": 1}
        yield from _both_ways(
            "layer norm, rows of 1,024", norm, lambda src: F.layer_norm(src, [1024]), x, other, (2, 3)
        )
        yield Case("softmax, rows of 1,024", softmax, {"src": x}, [forward_peer(lambda src: src.softmax(1))], passes=2)


def _both_ways(
    name: str,
    descriptor: dict[str, Any],
    function: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    gradient: torch.Tensor,
    passes: tuple[float, float],
) -> Iterator[Case]:
    def peer(src: torch.Tensor) -> torch.Tensor:
        return function(src)

    yield Case(f"{name}, forward", descriptor, {"src": x}, [forward_peer(peer)], passes[0])
    forward, backward = (descriptor | {"prop": prop} for prop in ("forward_training", "backward"))
    yield Case(
        f"{name}, backward", backward, {"src": x, "diff_dst": gradient}, [backward_peer(peer)], passes[1], [forward]
    )


def forward_peer(function: Callable[..., torch.Tensor]) -> Peer:
    return lambda inputs: lambda: {"dst": function(**inputs)}


def backward_peer(function: Callable[..., torch.Tensor]) -> Peer:
    def prepare(inputs: Tensors) -> Callable[[], Tensors]:
        leaves = {name: value.detach().requires_grad_() for name, value in inputs.items() if name != "diff_dst"}
        result, names = function(**leaves), [f"diff_{name}" for name in leaves]
        return lambda: dict(
            zip(
                names,
                torch.autograd.grad(result, list(leaves.values()), inputs["diff_dst"], retain_graph=True),
                strict=True,
            )
        )

    return prepare


def _batch_norm(x: torch.Tensor, gradient: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> Iterator[Case]:
    def norm(src: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
        return F.batch_norm(src, None, None, scale, shift, training=True)

    def peer(**inputs: torch.Tensor) -> torch.Tensor:
        return norm(**inputs).relu_()

    flags = {"use_scale": True, "use_shift": True, "fuse_norm_relu": True}
    forward = {"kind": "batch_normalization", "prop": "forward_training", **flags}
    inputs = {"src": x, "scale": scale, "shift": shift}
    yield Case("batch norm + ReLU, forward", forward, inputs, [forward_peer(peer)], passes=3)
    # At the kink, rounding decides whether the gradient passes: there is no one right answer to check.
    inputs = inputs | {"diff_dst": gradient * (norm(x.float(), scale, shift).abs() > 1e-3)}
    backward = forward | {"prop": "backward"}
    yield Case("batch norm + ReLU, backward", backward, inputs, [backward_peer(peer)], passes=5, before=[forward])


def _prelu(x: torch.Tensor, gradient: torch.Tensor, weights: torch.Tensor) -> Iterator[Case]:
    def peer(src: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return F.prelu(src, weights.flatten())

    inputs = {"src": x, "weights": weights}
    yield Case("PReLU, forward", {"kind": "prelu"}, inputs, [forward_peer(peer)], passes=2)
    backward = {"kind": "prelu", "prop": "backward"}
    yield Case("PReLU, backward", backward, inputs | {"diff_dst": gradient}, [backward_peer(peer)], passes=3)


def _shuffle(x: torch.Tensor, layout: str, groups: int = 4) -> Case:
    def built_in(src: torch.Tensor) -> torch.Tensor:
        return F.channel_shuffle(src, groups).contiguous(memory_format=LAYOUTS[layout])

    def one_copy(src: torch.Tensor) -> torch.Tensor:
        dst = torch.empty_like(src)
        dst.unflatten(1, (-1, groups)).copy_(src.unflatten(1, (groups, -1)).transpose(1, 2))
        return dst

    descriptor = {"kind": "shuffle", "group_size": x.shape[1] // groups}
    return Case(
        f"shuffle, {groups} groups", descriptor, {"src": x}, [forward_peer(built_in), forward_peer(one_copy)], passes=2
    )


def _reorder(x: torch.Tensor, target: str) -> Case:
    peer = forward_peer(lambda src: src.contiguous(memory_format=LAYOUTS[target]))
    return Case("reorder to the other layout", {"kind": "reorder", "dst": {"format": target}}, {"src": x}, [peer], 2)


def _chain(x: torch.Tensor, residual: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> Case:
    def peer(**inputs: torch.Tensor) -> torch.Tensor:
        src, scale, shift, residual = inputs.values()
        return torch.addcmul(shift, src, scale).add_(residual).relu_()

    add = {"kind": "binary", "algorithm": "add"}
    descriptor = {
        "kind": "binary",
        "algorithm": "mul",
        "post_ops": [add, add, {"kind": "eltwise", "algorithm": "relu"}],
    }
    inputs = {"src": x, "src_1": scale, "post_op_0_src_1": shift, "post_op_1_src_1": residual}
    return Case("scale, then shift, add and ReLU", descriptor, inputs, [forward_peer(peer)], passes=3)
