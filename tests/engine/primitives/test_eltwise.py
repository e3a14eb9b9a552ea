"""Every eltwise function and derivative over all of f32, and at its kinks."""

import numpy as np
import pytest

from ..formulas import FUNCTIONS, SLOPES, USE_DST
from ..harness import run
from ..model import check

INF, NAN = np.inf, np.nan
_SIZES = np.concatenate([np.geomspace(1e-30, 1e38, 300), np.linspace(0, 20, 801), np.arange(80, 110), [3.4e38, INF]])
EVERYWHERE = np.concatenate([_SIZES, -_SIZES[_SIZES > 0]]).astype(np.float32)

_OTHER_PARAMETERS = {
    "relu": [(0.25, 0), (-2, 0)],
    "elu": [(0.5, 0), (0, 0)],
    "linear": [(-0.5, 3), (0, 3)],
    "pow": [(1, 0), (2, 0.5), (1, -1), (3, 2), (1, 3), (-1, 1.5), (1, -0.5)],
    "soft_relu": [(-1, 0), (5, 0), (0.25, 0)],
    "swish": [(1.702, 0), (-1, 0), (0, 0)],
    "hardsigmoid": [(-0.25, 0.25), (0, 0.5)],
    "hardswish": [(-0.25, 0.25), (0, 0.5)],
    "clip": [(-1, 6), (0, INF), (-INF, 0)],
    "clip_v2": [(-1, 6)],
}


def descriptors(algorithm):
    op = {"kind": "eltwise", "algorithm": algorithm}
    return [op, *(op | {"alpha": alpha, "beta": beta} for alpha, beta in _OTHER_PARAMETERS.get(algorithm, ()))]


@pytest.mark.parametrize("algorithm", FUNCTIONS)
def test_each_function_from_minus_to_plus_infinity(engine_name, algorithm):
    for op in descriptors(algorithm):
        check(engine_name, op, src=EVERYWHERE)
        of_nan = run(engine_name, op, src=np.full_like(EVERYWHERE, NAN))["dst"]
        assert (of_nan == 1).all() if algorithm == "pow" and op.get("beta") == 0 else np.isnan(of_nan).all(), op


@pytest.mark.parametrize("algorithm", SLOPES)
def test_each_derivative_from_minus_to_plus_infinity(engine_name, algorithm):
    for op in descriptors(algorithm):
        inputs = {"src": EVERYWHERE}
        if algorithm.endswith(USE_DST):
            op = op | {"src": {"dims": [len(EVERYWHERE)]}} | ({"alpha": -1, "beta": 6} if "clip" in algorithm else {})
            inputs = run(engine_name, op, **inputs)
        check(engine_name, op | {"prop": "backward"}, diff_dst=np.full_like(EVERYWHERE, -1), **inputs)


@pytest.mark.parametrize(
    ("algorithm", "alpha", "beta", "points", "slopes"),
    [
        ("relu", 0.25, 0, [0, -0.0, 1e-30], [0.25, 0.25, 1]),
        ("elu", 0.5, 0, [0, -0.0, 1e-30], [0.5, 0.5, 1]),
        ("abs", 0, 0, [0, 1e-30, -1e-30], [0, 1, -1]),
        ("clip", -1, 2, [-1, 0, 2], [0, 1, 1]),
        ("clip_v2", -1, 2, [-1, 0, 2], [0, 1, 0]),
        ("hardsigmoid", 0.25, 0.5, [-2, 0, 2], [0, 0.25, 0]),
        ("hardsigmoid", None, None, [-3, 3], [0, 0]),
        ("hardswish", 0.25, 0.5, [-2, 1, 2], [0, 1, 1]),
        ("hardswish", None, None, [-3, 3], [0, 1]),
        ("pow", 3, 0, [0, NAN], [0, 0]),
        ("pow", 3, 1, [0, -2], [3, 3]),
        ("relu" + USE_DST, 0.25, 0, [0, 1e-30], [0.25, 1]),
        ("elu" + USE_DST, 0.5, 0, [0, 1e-30], [0.5, 1]),
        ("clip_v2" + USE_DST, -1, 2, [-1, 0, 2], [0, 1, 0]),
    ],
)
def test_the_slope_at_a_kink(engine_name, algorithm, alpha, beta, points, slopes):
    op = {"kind": "eltwise", "prop": "backward", "algorithm": algorithm, "alpha": alpha, "beta": beta}
    known = {"dst" if algorithm.endswith(USE_DST) else "src": points}
    outputs = run(engine_name, op | {"src": {"dims": [len(points)]}}, diff_dst=[1] * len(points), **known)
    assert outputs["diff_src"].tolist() == slopes


def test_round_takes_ties_to_even(engine_name):
    values = [0.5, 1.5, 2.5, -0.5, -1.5, 0.49999997, 2**23 + 1]
    outputs = run(engine_name, {"kind": "eltwise", "algorithm": "round"}, src=values)
    assert outputs["dst"].tolist() == [0, 2, 2, 0, -2, 0, 2**23 + 1]
