"""A little of every path through the kernels, checked against the model."""

import dataclasses
import pkgutil
import sys

import numpy as np

from tensorwire_engine.core.workers import Workers
from tests.engine.descriptors import RELU
from tests.engine.draws import dropout_inputs, normal
from tests.engine.harness import poisoned_engine, run
from tests.engine.model import check, check_training_step

# Tunings under which small tensors take the paths of large ones.
AS_IF_LARGE = {"tuned_from": 1, "compute_units": 132, "fewest_steps": 2, "longest_walk": 8}
TUNINGS = {"general": {"tuned_reductions_from": 2**16}, "tuned": AS_IF_LARGE, "wide": AS_IF_LARGE | {"wide_from": 0}}
PRODUCT = {"kind": "matmul", "post_ops": [RELU]}


def retuned_engine(name):
    engine = poisoned_engine.__wrapped__("opencl")
    engine.device.tuning = dataclasses.replace(engine.device.tuning, **TUNINGS[name])
    return engine


def exercise_but_long_products(engine):
    norm = {"kind": "batch_normalization", "use_scale": True, "fuse_norm_relu": True}
    for dims, layout, dtype in [([7, 3, 23, 23], "nchw", "f32"), ([3, 24, 11, 13], "nhwc", "bf16")]:
        src, gradient = normal(dims, dtype, layout), normal(dims, dtype, layout, seed=1)
        check_training_step(engine, norm, gradient, src=src, scale=np.ones(dims[1], np.float32))
        weights = normal([1, dims[1], 1, 1], seed=2)
        check(engine, {"kind": "prelu", "prop": "backward"}, src=src, weights=weights, diff_dst=gradient)
        check(engine, {"kind": "reorder", "dst": {"format": "nChw16c"}}, src=src)
    src = normal([2, 16, 4, 6], "bf16", "nhwc")
    check(engine, {"kind": "reorder"}, src=src)
    check(engine, {"kind": "shuffle", "group_size": 4}, src=src)
    check(engine, {"kind": "softmax", "dropout": True}, src=normal([5, 132]), **dropout_inputs(0.3, 7, 2))
    for dtype, length, pitch in ("bf16", 67, 72), ("f32", 1030, 1032):  # rows that end within a vector
        padded = normal([3, length], dtype, [pitch, 1])
        check(engine, {"kind": "softmax", "dst": {"strides": [pitch, 1]}}, src=padded)
        strides = [3 * pitch, pitch, 1]
        plain_norm = {"kind": "batch_normalization", "prop": "forward_training", "dst": {"strides": strides}}
        check(engine, plain_norm, src=normal([1, 3, length], dtype, strides))
    check(engine, PRODUCT, src=normal([2, 67, 19]), weights=normal([2, 19, 5], layout="acb", seed=1))


def exercise(engine):
    exercise_but_long_products(engine)
    check(engine, PRODUCT, src=normal([3, 531], layout="ba"), weights=normal([531, 5], seed=1))
    check(engine, PRODUCT, src=normal([35, 1301]), weights=normal([1301, 2], seed=1))
    check(engine, PRODUCT, src=normal([35, 515], layout="ba"), weights=normal([515, 33], seed=1))
    pages = {"page_table": np.int32([[3, -1, 0, 1], [2, 9, 1, 0]]), "positions": np.int32([[279], [5]])}
    operands = {"query": normal([2, 1, 5, 24], "bf16"), "cache": normal([4, 2, 1, 70, 24], "bf16", seed=1), **pages}
    found, wanted = (run(own, {"kind": "paged_attention"}, **operands)["dst"] for own in (engine, "numpy"))
    np.testing.assert_allclose(found.astype(float), wanted.astype(float), atol=2**-6)


if __name__ == "__main__":
    sys.modules["triton"] = None  # PyTorch would import it, and its LLVM crashes beside Oclgrind's
    chosen = retuned_engine(sys.argv[1])
    # Oclgrind crashes if it compiles two kernels at once.
    chosen.device.kernel_cache._compilers = Workers(1, "compiler")
    for name in sys.argv[2:]:
        pkgutil.resolve_name(name)(chosen)
    print(chosen.device.kernel_cache.compilations, "kernels ran")
