"""The work that `benchmarks.cpu` times, as descriptors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorwire_engine.core.dtypes import Array

Descriptor = dict[str, Any]
LAYOUTS = ("nchw", "nhwc")
BLOCKED = "nChw16c"


class Case(NamedTuple):
    name: str
    steps: list[Descriptor]
    """The last is timed. A backward one follows the forward one whose results it reads."""
    count: int = 1
    """How often its model has it."""
    given: Mapping[str, Array] = {}
    """The inputs that are not random."""


def _tensor(dims: list[int], dtype: str = "f32", format: str | None = None) -> Descriptor:
    return {"dims": dims, "dtype": dtype} | ({"format": format} if format else {})


def _both_ways(name: str, descriptor: Descriptor) -> Iterator[Case]:
    forward = descriptor | {"prop": "forward_training"}
    yield Case(f"{name}, forward", [forward])
    yield Case(f"{name}, backward", [forward, descriptor | {"prop": "backward"}])


def memory_bound(dtype: str, layout: str, batch: int = 32) -> Iterator[Case]:
    """At a batch of 32, an f32 tensor has 25 MB. In `nchw`, the 768 features of a token are not its innermost axis."""
    images, channels = _tensor([batch, 64, 56, 56], dtype, layout), _tensor([1, 64, 1, 1], dtype, layout)
    tokens = _tensor([batch, 256, 768], dtype, "acb" if layout == "nchw" else "abc")
    affine, window = {"use_scale": True, "use_shift": True}, {"kernel": 3, "strides": 2, "padding_l": 1}
    for name, descriptor in {
        "batch norm + ReLU": {"kind": "batch_normalization", "fuse_norm_relu": True, **affine},
        "PReLU": {"kind": "prelu", "weights": channels},
        "shuffle": {"kind": "shuffle", "group_size": 16},
        "ReLU": {"kind": "eltwise", "algorithm": "relu"},
        "GELU": {"kind": "eltwise", "algorithm": "gelu_erf"},
        "softmax": {"kind": "softmax", "axis": 2, "src": tokens},
        "layer norm": {"kind": "layer_normalization", "src": tokens, **affine},
        "max pooling": {"kind": "pooling", "algorithm": "max", **window},
        "average pooling": {"kind": "pooling", "algorithm": "avg_include_padding", **window},
    }.items():
        yield from _both_ways(name, {"src": images} | descriptor)
    add = {"kind": "binary", "algorithm": "add"}
    chain = [add | {"src_1": channels}, add | {"src_1": images}, {"kind": "eltwise", "algorithm": "relu"}]
    scale = {"kind": "binary", "algorithm": "mul", "src": images, "src_1": channels, "post_ops": chain}
    yield Case("scale, shift, add and ReLU", [scale])
    if layout in LAYOUTS:
        other = {"format": LAYOUTS[layout == "nchw"]}
        yield Case("reorder to the other layout", [{"kind": "reorder", "src": images, "dst": other}])


def matmuls(rows: int = 8 * 128) -> Iterator[Case]:
    """The three shapes of a layer of BERT-base, each with bias and GELU."""
    for k, n in [(768, 768), (768, 3072), (3072, 768)]:
        tensors = {"src": _tensor([rows, k]), "weights": _tensor([k, n]), "bias": _tensor([1, n])}
        gelu = {"kind": "eltwise", "algorithm": "gelu_erf"}
        yield Case(f"{rows} × {k} × {n}", [{"kind": "matmul", "post_ops": [gelu], **tensors}])


def narrow_matmuls(rows: int = 8 * 128) -> Iterator[Case]:
    """The same shapes with no epilogue, and f32 results."""
    for left, right in [("bf16", "bf16"), ("u8", "s8")]:
        for k, n in [(768, 768), (768, 3072), (3072, 768)]:
            tensors = {"src": _tensor([rows, k], left), "weights": _tensor([k, n], right), "dst": {"dtype": "f32"}}
            yield Case(f"{left} × {right}, {rows} × {k} × {n}", [{"kind": "matmul", **tensors}])


def decoding(inputs: int = 2048, outputs: int = 32768) -> Iterator[Case]:
    """What a language model does for each token. The weights and the cache are larger than the processor's caches."""
    for rows, dtype in [(1, "f32"), (1, "bf16"), (4, "bf16"), (8, "bf16")]:
        tensors = {"src": _tensor([rows, inputs]), "weights": _tensor([outputs, inputs], dtype)}
        yield Case(f"{rows} × {dtype} weights", [{"kind": "inner_product", **tensors}])
    for bits in (8, 4):
        tensors = {"src": _tensor([1, inputs]), "weights": _tensor([outputs, inputs * bits // 8], "u8")}
        scales = _tensor([outputs, inputs // 128], "bf16")
        yield Case(
            f"1 × {bits}-bit weights", [{"kind": "quantized_matmul", "bits": bits, "weight_scales": scales, **tensors}]
        )
    pages = np.random.default_rng(0).permutation(1024).astype(np.int32).reshape(8, 128)
    given = {"page_table": pages, "positions": np.full((8, 1), 2047, np.int32)}
    for heads in (8, 32):
        tensors = {"query": _tensor([8, 1, heads, 128]), "cache": _tensor([1024, 2, 8, 16, 128], "bf16")}
        tensors |= {name: _tensor(list(values.shape), "s32") for name, values in given.items()}
        yield Case(f"paged attention, {heads} heads on 8", [{"kind": "paged_attention", **tensors}], given=given)


def _resnet50_layers() -> Iterator[tuple[int, int, int, int, int]]:
    """Input and output channels, kernel, stride, and the input's side."""
    yield 3, 64, 7, 2, 224
    inputs, side = 64, 56
    for width, count in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for index in range(count):
            stride = 2 if width > 64 and not index else 1
            yield from [(inputs, width, 1, 1, side), (width, width, 3, stride, side)]
            yield width, 4 * width, 1, 1, side // stride
            if not index:
                yield inputs, 4 * width, 1, stride, side
            inputs, side = 4 * width, side // stride


def _convolution(prop: str, name: str, src: list[int], weights: list[int], stride: int, count: int) -> Case:
    forward = {
        "kind": "convolution",
        "prop": "forward_training",
        "src": _tensor(src, format="nhwc"),
        "weights": _tensor(weights, format="ohwi" if len(weights) == 4 else "decba"),
        "strides": stride,
        "padding_l": weights[-1] // 2,
    }
    steps = [forward] if prop == "forward" else [forward, forward | {"prop": prop}]
    return Case(f"{weights[-1]}×{weights[-1]}/{stride}, {name} at {src[-1]}², {prop}", steps, count)


def convolutions(prop: str, batch: int = 8) -> Iterator[Case]:
    for (inputs, outputs, kernel, stride, side), count in Counter(_resnet50_layers()).items():
        if prop != "backward_data" or inputs != 3:  # no gradient flows into the images
            src, weights = [batch, inputs, side, side], [outputs, inputs, kernel, kernel]
            yield _convolution(prop, f"{inputs} → {outputs}", src, weights, stride, count)


def depthwise_convolutions(prop: str, batch: int = 8) -> Iterator[Case]:
    """MobileNetV2's."""
    layers = [(32, 112, 1, 1), (96, 112, 2, 1), (144, 56, 1, 1), (144, 56, 2, 1), (192, 28, 1, 2), (192, 28, 2, 1)]
    layers += [(384, 14, 1, 4), (576, 14, 1, 2), (576, 14, 2, 1), (960, 7, 1, 3)]
    for channels, side, stride, count in layers:
        yield _convolution(prop, str(channels), [batch, channels, side, side], [channels, 1, 1, 3, 3], stride, count)
