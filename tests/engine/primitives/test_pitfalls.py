"""Wrong numbers that systems like this one have shipped."""

import numpy as np
import pytest
from numpy.testing import assert_equal

from ..descriptors import RELU
from ..draws import normal
from ..formulas import BINARY
from ..harness import NUMPY, Laid, run
from ..model import check

INF, NAN = np.inf, np.nan
TRAINING = {"kind": "batch_normalization", "prop": "forward_training"}


def test_relu_keeps_nan_alone_as_a_post_op_and_fused(engine_name):
    values, right = [[NAN, -1, 2, -INF]], [[NAN, 0, 2, 0]]
    assert_equal(run(engine_name, RELU, src=values)["dst"], right)
    assert_equal(run(engine_name, RELU | {"algorithm": "linear", "post_ops": [RELU]}, src=values)["dst"], right)
    identity = TRAINING | {"use_global_stats": True, "epsilon": 0}
    for relu in ({"fuse_norm_relu": True}, {"post_ops": [RELU]}):
        outputs = run(engine_name, identity | relu, src=values, mean=[0] * 4, variance=[1] * 4)
        np.testing.assert_allclose(outputs["dst"], right, rtol=2**-21)


def test_prelu_keeps_nan(engine_name):
    outputs = run(engine_name, {"kind": "prelu"}, src=[NAN, -1, 1], weights=[0, NAN, NAN])
    assert_equal(outputs["dst"], [NAN, NAN, 1])


@pytest.mark.parametrize("algorithm", BINARY)
def test_binary_on_every_pair_of_special_values(engine_name, algorithm):
    special = np.array([NAN, -INF, -2, 0, 2, INF], np.float32)
    check(engine_name, {"kind": "binary", "algorithm": algorithm}, src=special[:, None], src_1=special[None])


def test_select_takes_nothing_from_the_other_side(engine_name):
    op, condition = {"kind": "binary", "algorithm": "select"}, np.array([-128, 0], np.int8)
    assert run(engine_name, op, src=[1, NAN], src_1=[INF, 2], src_2=condition)["dst"].tolist() == [1, 2]


@pytest.mark.parametrize("algorithm", ["max", "min", "norm_lp_max"])
def test_one_nan_anywhere_in_a_row_is_its_result(engine_name, algorithm):
    for length in (3, 300_001):
        values = normal([4, length]).values
        values[[0, 1, 2], [0, length // 2, -1]] = NAN
        op = {"kind": "reduction", "algorithm": algorithm, "eps": 1, "dst": {"dims": [4, 1]}}
        assert np.isnan(run(engine_name, op, src=values)["dst"][:, 0]).tolist() == [True, True, True, False]


@pytest.mark.parametrize(("algorithm", "value"), [("max", -INF), ("min", INF)])
def test_the_extreme_of_infinities_is_infinite(engine_name, algorithm, value):
    op = {"kind": "reduction", "algorithm": algorithm, "dst": {"dims": [1]}}
    assert run(engine_name, op, src=[value] * 3)["dst"] == value


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 40), (40, 1), (40, 40)])
def test_a_product_with_zero_keeps_nan(engine_name, m, n):
    zeros, nans = np.zeros((m, 9), np.float32), np.full((9, n), NAN, np.float32)
    assert np.isnan(run(engine_name, {"kind": "matmul"}, src=zeros, weights=nans)["dst"]).all()
    assert np.isnan(run(engine_name, {"kind": "matmul"}, src=nans.T, weights=zeros.T)["dst"]).all()


@pytest.mark.parametrize("algorithm", ["accurate", "log"])
@pytest.mark.parametrize("length", [4, 300_000])
def test_softmax_of_masked_and_huge_logits(engine_name, algorithm, length):
    values = normal([5, length]).values
    values[0, :-2] = -INF
    values[1] = -INF
    values[2] += 1e4
    values[3, ::2] = -3.4028235e38
    values[4, 1] = NAN
    outputs = check(engine_name, {"kind": "softmax", "algorithm": algorithm}, src=values)
    assert np.isnan(outputs["dst"]).all(axis=1).tolist() == [False, True, False, False, True]
    assert (outputs["dst"][0, :-2] == (0 if algorithm == "accurate" else -INF)).all()


def test_an_additive_mask_stays_f32_inside_a_bf16_primitive(engine_name):
    chain = [RELU | {"algorithm": "linear", "alpha": -3.4028235e38}, {"kind": "binary", "algorithm": "mul"}]
    op = {"kind": "eltwise", "algorithm": "linear", "alpha": -1, "beta": 1, "post_ops": chain}
    outputs = run(engine_name, op, src=np.array([1, 0], NUMPY["bf16"]), post_op_1_src_1=[0])
    assert outputs["dst"].tolist() == [0, 0]


def test_the_variance_of_values_far_from_zero(engine_name):
    outputs = run(engine_name, TRAINING, src=[[40000], [40001], [40002], [40003]])
    assert (outputs["mean"], outputs["variance"]) == (40001.5, 1.25)


def test_a_constant_channel_has_no_variance(engine_name):
    outputs = run(engine_name, TRAINING, src=np.full((1001, 3), 1e9 / 7, np.float32))
    assert not outputs["variance"].any()
    assert not outputs["dst"].any()


@pytest.mark.parametrize("place", [0, 1234, -1])
def test_an_outlier_spoils_no_statistic_wherever_it_lies(engine_name, place):
    values = normal([200_000, 3]).values
    values[place] = [500, -1e4, 1e7]
    check(engine_name, TRAINING, src=values)


def test_broadcasting_goes_by_axis_when_two_sizes_are_equal(engine_name):
    src = np.array([-1, -2, -3, -4], np.float32).reshape(1, 2, 1, 2)
    inputs = {"src": src, "weights": np.ones((1, 2, 1, 1), np.float32), "diff_dst": np.ones_like(src)}
    outputs = run(engine_name, {"kind": "prelu", "prop": "backward"}, **inputs)
    assert outputs["diff_weights"].ravel().tolist() == [-3, -7]


def test_an_empty_batch_still_writes_its_sums(engine_name):
    nothing, zeros = np.zeros((0, 3), np.float32), [0, 0, 0]
    prelu = run(engine_name, {"kind": "prelu", "prop": "backward"}, src=nothing, weights=[[1, 1, 1]], diff_dst=nothing)
    assert prelu["diff_weights"].tolist() == [zeros]

    norm = TRAINING | {"epsilon": 0, "use_scale": True, "use_shift": True}
    saved = run(engine_name, norm, src=nothing, scale=[1, 1, 1], shift=[1, 1, 1])
    assert saved["mean"].tolist() == saved["variance"].tolist() == zeros
    inputs = {"src": nothing, "diff_dst": nothing, "scale": [1, 1, 1], "mean": zeros, "variance": zeros}
    gradients = run(engine_name, norm | {"prop": "backward"}, **inputs)
    assert gradients["diff_scale"].tolist() == gradients["diff_shift"].tolist() == zeros


def test_a_product_of_nothing_is_its_bias(engine_name):
    inputs = {"src": np.zeros((2, 0), np.float32), "weights": np.zeros((0, 3), np.float32), "bias": [[1, -2, 3]]}
    assert run(engine_name, {"kind": "matmul", "post_ops": [RELU]}, **inputs)["dst"].tolist() == [[1, 0, 3]] * 2


def test_group_size_is_no_group_count(engine_name):
    outputs = run(engine_name, {"kind": "shuffle", "group_size": 2}, src=[[0, 1, 2, 3, 4, 5]])
    assert outputs["dst"].tolist() == [[0, 2, 4, 1, 3, 5]]


def test_padding_stays_zero_under_a_function_that_is_not(engine_name):
    src = Laid(np.zeros((1, 3, 1, 1), np.float32), "nChw16c")
    outputs = run(engine_name, {"kind": "eltwise", "algorithm": "exp"}, src=src)  # the harness checks the other 13
    assert outputs["dst"].ravel().tolist() == [1, 1, 1]


def test_the_fused_relu_gates_by_the_value_before_rounding(engine_name):
    op = TRAINING | {"use_global_stats": True, "epsilon": 0, "fuse_norm_relu": True, "dst": {"dtype": "f16"}}
    inputs = {"src": [[1e-10], [0], [-1e-10], [NAN]], "mean": [0], "variance": [1]}
    saved = run(engine_name, op, **inputs)
    assert_equal(saved["dst"].ravel(), [0, 0, 0, NAN])
    outputs = run(engine_name, op | {"prop": "backward"}, workspace=saved["workspace"], diff_dst=[[1]] * 4, **inputs)
    assert (outputs["diff_src"].ravel() != 0).tolist() == [True, False, False, True]
