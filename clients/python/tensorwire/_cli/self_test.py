"""The doctor's self-test: each family of kernels runs on an engine, and on the `numpy` engine for comparison.

The large cases are just large enough for a GPU's tuned kernels and tensor cores. No tile divides their sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

import tensorwire as tw
from tensorwire_engine.core.dtypes import Array

# Of a result's largest element. Right kernels are ten times closer in f32, and a rounding or two off in 16 bits.
_TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


class Operand(NamedTuple):
    """A tensor of seeded random numbers, from `-bound` to `bound`. Those of s64 are indices, from 0 up."""

    dims: tuple[int, ...]
    dtype: str = "f32"
    format: str | None = None
    bound: int = 2


class Case(NamedTuple):
    descriptor: Mapping[str, Any]
    inputs: Mapping[str, Operand | float]
    backward: tuple[Literal["backward", "backward_data", "backward_weights"], ...] = ()
    """The props to run after `forward_training`."""


def _of(*dims: int, dtype: str = "f32", format: str | None = None, bound: int = 2) -> Operand:
    return Operand(dims, dtype, format, bound)


def _conversion(dtype: str, bound: int) -> Case:
    return Case({"kind": "reorder", "dst": {"dtype": dtype, "format": "ba"}}, {"src": _of(260, 264, bound=bound)})


def _matmul(m: int, k: int, n: int, dtype: str = "f32") -> Case:
    bound, dst = (100, {"dst": {"dtype": "s32"}}) if dtype == "s8" else (2, {})
    factors = {"src": _of(m, k, dtype=dtype, bound=bound), "weights": _of(k, n, dtype=dtype, bound=bound)}
    return Case({"kind": "matmul"} | dst, factors)


def _convolution(weights: Operand, dtype: str) -> Case:
    inputs = {"src": _of(3, 48, 19, 19, dtype=dtype, format="nhwc"), "weights": weights}
    return Case({"kind": "convolution", "padding_l": 1}, inputs, ("backward_data", "backward_weights"))


_DROPOUT = {"dropout_probability": 0.25, "dropout_seed": 7, "dropout_offset": 3}
_GRADIENTS = {"weights": _of(33, 7), "diff_weights": _of(33, 7), "weights_1": _of(9), "diff_weights_1": _of(9)}

FAMILIES = {
    "elementwise maps": [
        Case({"kind": "binary", "algorithm": "div"}, {"src": _of(37, 53), "src_1": _of(1, 53)}),
        Case({"kind": "eltwise", "algorithm": "gelu_erf", "dropout": True}, {"src": _of(260, 264), **_DROPOUT}),
    ],
    "conversions": [_conversion("bf16", 2), _conversion("f8_e4m3", 400), _conversion("s8", 200)],
    "reductions": [
        Case({"kind": "softmax"}, {"src": _of(67, 1000)}),
        Case({"kind": "reduction", "algorithm": "max", "dst": {"dims": [1]}}, {"src": _of(100_003)}),
        Case({"kind": "batch_normalization"}, {"src": _of(5, 48, 19, 19, format="nhwc")}, ("backward_data",)),
    ],
    "matrix products": [
        _matmul(37, 53, 29),
        *(_matmul(264, 272, 304, dtype) for dtype in ("f32", "bf16", "f16", "s8")),
        Case({"kind": "inner_product"}, {"src": _of(5, 272, dtype="bf16"), "weights": _of(520, 272, dtype="bf16")}),
    ],
    "convolutions": [_convolution(_of(40, 48, 3, 3, dtype="bf16"), "bf16")],
    "depthwise convolutions": [_convolution(_of(48, 1, 1, 3, 3), "f32")],
    "attention": [
        Case(
            {"kind": "attention", "causal": True},
            dict.fromkeys(("query", "key", "value"), _of(1, 3, 150, 64, dtype="bf16")),
            ("backward",),
        )
    ],
    "sorting and scans": [
        Case({"kind": "top_k", "k": 300}, {"src": _of(3, 1001)}),
        Case({"kind": "non_max_suppression"}, {"src": _of(1, 2, 300), "boxes": _of(1, 300, 4)}),
        Case({"kind": "cumsum"}, {"src": _of(3, 5001)}),
        Case(
            {"kind": "embedding"},
            {"weights": _of(50, 12), "indices": _of(333, dtype="s64", bound=49)},
            ("backward_weights",),
        ),
    ],
    "key-value caches": [
        Case(
            {"kind": "cache_append"},
            {
                "cache": _of(3, 2, 2, 16, 8),
                "key": _of(9, 2, 8),
                "value": _of(9, 2, 8),
                "slots": _of(9, dtype="s32", bound=47),
            },
        ),
        Case(
            {"kind": "paged_attention"},
            {
                "query": _of(3, 1, 6, 40),
                "cache": _of(9, 2, 2, 16, 40),
                "page_table": _of(3, 19, dtype="s64", bound=9),
                "positions": _of(3, 1, dtype="s64", bound=400),
            },
        ),
    ],
    "optimizers": [
        Case({"kind": "sgd", "weights": [{"dims": [33, 7]}, {"dims": [9]}]}, {**_GRADIENTS, "learning_rate": 0.5})
    ],
}

Results = dict[str, Array]


def results_of(case: Case, session: tw.Session) -> Results:
    """The outputs of each of the case's props."""
    random = np.random.default_rng(0)

    def uploaded(operand: Operand) -> tw.Tensor:
        values = random.uniform(0 if operand.dtype == "s64" else -operand.bound, operand.bound, operand.dims)
        is_whole = not tw.DType(operand.dtype).is_floating
        return session.upload(np.rint(values) if is_whole else values, dtype=operand.dtype, format=operand.format)

    inputs = {name: uploaded(own) if isinstance(own, Operand) else own for name, own in case.inputs.items()}
    if not case.backward:
        return {name: own.numpy() for name, own in tw.ops.run(case.descriptor, **inputs).items()}
    descs = {name: own.desc for name, own in inputs.items() if isinstance(own, tw.Tensor)}
    forward = session.primitive({**case.descriptor, **descs, "prop": "forward_training"})
    tensors: dict[str, Any] = inputs | vars(forward(**inputs))
    dst, results = tensors["dst"].desc, {"dst": tensors["dst"].numpy()}
    tensors["diff_dst"] = uploaded(Operand(dst.dims, dst.dtype, dst.to_json()["format"]))
    for prop in case.backward:
        backward = forward.backward(prop)
        gradients = backward(**{name: tensors[name] for name, (_, role) in backward.args.items() if role == "input"})
        results |= {name: gradients[name].numpy() for name in gradients}
    return results


def differences(case: Case, found: Results, expected: Results) -> Iterator[str]:
    for name, wanted in expected.items():
        largest = np.abs(wanted.astype(np.float64)).max()
        error = np.abs(found[name].astype(np.float64) - wanted.astype(np.float64)).max()
        if not error <= _TOLERANCES.get(wanted.dtype.name, 0) * largest:  # so that NaN fails
            kind = case.descriptor["kind"]
            yield f"the {wanted.dtype.name} {name} of {kind} is wrong by {error:.2g}, among values up to {largest:.2g}"
