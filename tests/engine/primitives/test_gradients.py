"""Each backward against finite differences of the engine's own forward, with no model in between."""

import numpy as np
import pytest

from ..draws import Draw
from ..formulas import SLOPES, USE_DST
from ..harness import run

_STEP = 2.0**-7
# A central difference is off by about step² · f‴ / 6 = 1e-5 · f‴, and by an f32 rounding of f over the step: 1e-5 · f.
_TOLERANCE = 1e-3


def check_gradients(engine, op, reads, inputs, fixed=None):
    """`reads` names what backward takes from the forward's inputs and outputs."""
    op = op | {"prop": "forward_training", "src": {"dims": list(inputs["src"].shape)}}
    everything = inputs | (fixed or {})
    saved = run(engine, op, **everything)
    upstream = Draw(0).values(saved["dst"].shape)
    known = {name: (saved | everything)[name] for name in reads}
    gradients = run(engine, op | {"prop": "backward"}, diff_dst=upstream, **known)
    assert gradients.keys() == {f"diff_{name}" for name in inputs}

    def loss(name, index, step):
        moved = inputs[name].copy()
        moved[index] += step
        return np.sum(run(engine, op, **everything | {name: moved})["dst"] * upstream, dtype=np.float64)

    for name, values in inputs.items():
        slopes = [(loss(name, at, _STEP) - loss(name, at, -_STEP)) / (2 * _STEP) for at in np.ndindex(values.shape)]
        np.testing.assert_allclose(gradients[f"diff_{name}"].ravel(), slopes, _TOLERANCE, _TOLERANCE, err_msg=name)


@pytest.mark.parametrize("algorithm", SLOPES)
def test_eltwise(engine_name, algorithm):
    name = algorithm.removesuffix(USE_DST)
    points = np.array([-3.5, -1.25, -0.375, 0.625, 1.125, 2.75], np.float32)  # none near a kink
    op = {"kind": "eltwise", "algorithm": algorithm, "alpha": 0.3, "beta": 0.7 if "hard" in name else 1.5}
    src = np.abs(points) if name in ("sqrt", "log", "pow") else points
    check_gradients(engine_name, op, ["src" if name == algorithm else "dst"], {"src": src})


@pytest.mark.parametrize("dims", [[1, 3, 1], [2, 1, 2], [1, 1, 1], [2, 3, 2]])
def test_prelu(engine_name, dims):
    src = Draw(1).values([2, 3, 2])
    inputs = {"src": src + np.copysign(np.float32(0.1), src), "weights": Draw(2).values(dims)}
    check_gradients(engine_name, {"kind": "prelu"}, ["src", "weights"], inputs)


def test_shuffle(engine_name):
    check_gradients(engine_name, {"kind": "shuffle", "group_size": 2}, [], {"src": Draw(1).values([2, 6])})


@pytest.mark.parametrize("algorithm", ["accurate", "log"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(engine_name, algorithm, axis):
    op = {"kind": "softmax", "algorithm": algorithm, "axis": axis}
    check_gradients(engine_name, op, ["dst"], {"src": Draw(1).values([3, 4])})


@pytest.mark.opencl_sample(0)
@pytest.mark.parametrize("flag", [None, "use_global_stats", "fuse_norm_relu", "fuse_norm_add_relu"])
def test_batch_normalization(engine_name, flag):
    draw, dims = Draw(1), [3, 2, 2]
    op = {"kind": "batch_normalization", "epsilon": 0.1, "use_scale": True, "use_shift": True}
    inputs = {"src": draw.values(dims), "scale": draw.values([2], positive=True), "shift": draw.values([2]) / 4}
    reads, fixed = ["src", "scale", "mean", "variance"], {}
    if flag == "use_global_stats":
        fixed = {"mean": draw.values([2]), "variance": draw.values([2], positive=True)}
    elif flag:
        reads.append("workspace")
    if flag == "fuse_norm_add_relu":
        inputs["src_1"] = draw.values(dims)
    check_gradients(engine_name, op | ({flag: True} if flag else {}), reads, inputs, fixed)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(engine_name, reduction):
    op = {"kind": "cross_entropy", "reduction": reduction, "label_smoothing": 0.2}
    labels = {"labels": np.array([3, -100, 0])}
    check_gradients(engine_name, op, ["src", "labels"], {"src": Draw(1).values([3, 4])}, labels)
