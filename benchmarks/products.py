"""The work whose time goes into arithmetic: matrix products, ResNet-50's convolutions, and attention."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cases import DTYPES, Case, Peer, Tensors, backward_peer, forward_peer

_SUM_ERROR = 1e-4  # thousands of terms in one f32 chain, which tensor cores truncate
_ATTENTION_ERROR = 2**-3  # of single elements: the probabilities are rounded to bf16, as the peer's are

# As m, n and k, with the weights stored as `nn.Linear` has them.
_LAYERS = {
    "BERT-base, 32×128 tokens": [(4096, 768, 768), (4096, 2304, 768), (4096, 3072, 768), (4096, 768, 3072)],
    "GPT-2, 8×1,024 tokens": [(8192, 2304, 768), (8192, 3072, 768), (8192, 768, 3072), (8192, 50257, 768)],
}


def matmuls(device: str, dtype: str, scale: int) -> Iterator[Case]:
    """`scale` divides the sizes, for a CPU."""

    def case(name: str, m: int, n: int, k: int, is_linear: bool) -> Case:
        m, n, k = m // scale, n // scale, k // scale
        src, weights = (torch.randn(dims, device=device, dtype=DTYPES[dtype]) for dims in [(m, k), (n, k)])
        inputs = {"src": src, "weights": weights.T if is_linear else weights.reshape(k, n)}
        peer = forward_peer(lambda src, weights: src @ weights)
        return Case(f"{name} {m}×{n}×{k}", {"kind": "matmul"}, inputs, [peer], absolute_error=_SUM_ERROR)

    for side in (1024, 2048, 4096, 8192):
        yield case("square", side, side, side, is_linear=False)
    for name, shapes in _LAYERS.items() if dtype == "bf16" else ():
        yield from (case(name, *shape, is_linear=True) for shape in shapes)


def resnet_layers() -> Counter[tuple[int, ...]]:
    """Input channels, output channels, the input's side, taps and stride, with how often each occurs."""
    layers, inputs, side = [(3, 64, 224, 7, 2)], 64, 56
    for width, count in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for index in range(count):
            stride = 2 if width > 64 and not index else 1
            layers += [(inputs, width, side, 1, 1), (width, width, side, 3, stride)]
            layers += [(width, 4 * width, side // stride, 1, 1), *[(inputs, 4 * width, side, 1, stride)] * (not index)]
            inputs, side = 4 * width, side // stride
    return Counter(layers)


def convolutions(device: str, prop: str, scale: int) -> Iterator[Case]:
    for layer, count in resnet_layers().items():
        yield replace(_convolution(device, prop, max(64 // scale, 1), *layer), count=count)


def _convolution(
    device: str, prop: str, batch: int, inputs: int, outputs: int, side: int, taps: int, stride: int
) -> Case:
    def random(*dims: int) -> torch.Tensor:
        return torch.randn(dims, device=device, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)

    def gradient(diff_dst: torch.Tensor, src: torch.Tensor, weights: torch.Tensor) -> Tensors:
        wanted = [prop == "backward_data", prop == "backward_weights", False]
        geometry = [stride], [taps // 2], [1], False, [0], 1
        results = torch.ops.aten.convolution_backward(diff_dst, src, weights, None, *geometry, wanted)
        return {"diff_src": results[0]} if wanted[0] else {"diff_weights": results[1]}

    tensors = {"src": random(batch, inputs, side, side), "weights": random(outputs, inputs, taps, taps)}
    peer = forward_peer(lambda src, weights: F.conv2d(src, weights, None, stride, taps // 2))
    if prop.startswith("backward"):
        tensors["diff_dst"] = random(batch, outputs, side // stride, side // stride)
        peer = lambda given: partial(gradient, **given)  # noqa: E731
    descriptor = {"kind": "convolution", "prop": prop, "strides": stride, "padding_l": taps // 2}
    name = f"{taps}×{taps}/{stride}, {inputs} to {outputs} at {side}²"
    return Case(name, descriptor, tensors, [peer], absolute_error=_SUM_ERROR)


def direct_products(device: str, scale: int) -> Iterator[Case]:
    """Those that reuse too little for tiles: MobileNet's depthwise layers, and a decoder's step for one token."""
    for channels, side in [(144, 56), (384, 14)]:
        dims = (max(64 // scale, 1), channels, side, side)
        src = torch.randn(dims, device=device, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
        inputs = {"src": src, "weights": torch.randn(channels, 1, 1, 3, 3, device=device, dtype=torch.bfloat16)}
        peer = forward_peer(lambda src, weights: F.conv2d(src, weights[:, 0], padding=1, groups=len(weights)))
        yield Case(f"depthwise 3×3, {channels} at {side}²", {"kind": "convolution", "padding_l": 1}, inputs, [peer], 2)
    for n, k in [(11008 // scale, 4096), (4096, 11008 // scale)]:
        src, weights = (torch.randn(dims, device=device, dtype=torch.bfloat16) for dims in [(1, k), (n, k)])
        peer = forward_peer(lambda src, weights: src @ weights)
        yield Case(f"matmul 1×{n}×{k}", {"kind": "matmul"}, {"src": src, "weights": weights.T}, [peer])


def attentions(device: str, prop: str, scale: int) -> Iterator[Case]:
    """16 heads of 8,192 tokens in all."""
    for width, length, causal in itertools.product((64, 128), (512, 2048, 4096), (False, True)):
        dims = (8192 // length, 16, length // scale, width)
        names = ["query", "key", "value", *["diff_dst"] * (prop == "backward")]
        inputs = {name: torch.randn(dims, device=device, dtype=torch.bfloat16) for name in names}
        descriptor = {"kind": "attention", "causal": causal, "prop": prop}
        before = [descriptor | {"prop": "forward_training"}] * (prop == "backward")
        backends = [SDPBackend.CUDNN_ATTENTION] * (device == "cuda") + [SDPBackend.FLASH_ATTENTION]
        peers = [_attention_peer(backend, causal, prop) for backend in backends]
        name = f"head size {width}, {dims[2]:,} tokens{', causal' * causal}"
        exact = partial(_attention_gradients, causal) if before else None
        yield Case(name, descriptor, inputs, peers, before=before, absolute_error=_ATTENTION_ERROR, reference=exact)


def _attention_gradients(causal: bool, given: Tensors) -> Tensors:
    """From the `dst` that the backward pass reads. Its rounding dominates the error of a row with only a few keys."""
    query, key, value, diff_dst = (given[name] for name in ("query", "key", "value", "diff_dst"))
    length, scale = query.shape[-2], query.shape[-1] ** -0.5
    is_hidden = torch.full((length, length), causal, device=query.device).triu(1)
    weights = (query @ key.mT).mul_(scale).masked_fill_(is_hidden, -torch.inf).softmax(-1)
    diff_scores = (diff_dst @ value.mT).sub_((diff_dst * given["dst"]).sum(-1, keepdim=True)).mul_(weights).mul_(scale)
    gradients = {"diff_query": diff_scores @ key, "diff_key": diff_scores.mT @ query}
    return gradients | {"diff_value": weights.mT @ diff_dst, "dst": weights @ value}


def _attention_peer(backend: SDPBackend, causal: bool, prop: str) -> Peer:
    def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.MATH if query.dtype is torch.float64 else backend):
            return F.scaled_dot_product_attention(query, key, value, is_causal=causal)

    return (backward_peer if prop == "backward" else forward_peer)(attend)
