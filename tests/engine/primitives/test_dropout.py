"""Dropout, bit for bit."""

import numpy as np
import pytest

from ..draws import dropout_inputs, normal
from ..formulas import dropout_draws, philox
from ..harness import run
from ..model import check

DROPOUT = {"kind": "eltwise", "algorithm": "linear", "dropout": True}


def mask(engine, count, probability, seed, offset):
    return run(engine, DROPOUT, src=[1] * count, **dropout_inputs(probability, seed, offset))["dropout_mask"]


def test_the_reference_gives_the_published_words():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


@pytest.mark.parametrize(("offset", "bits"), [(0, "1111000011110000"), (1, "0101001010011110")])
def test_the_masks_of_onednn(engine_name, offset, bits):
    assert "".join(map(str, mask(engine_name, 16, 0.5, 7, offset))) == bits


@pytest.mark.parametrize("offset", [0, 1, 2**32, -1])
@pytest.mark.parametrize("probability", [-0.5, 0, 1e-12, 0.3, 1 - 2**-24, 1, 1.5])
def test_any_probability_seed_and_offset(engine_name, probability, offset):
    check(engine_name, DROPOUT, src=normal([7, 9]), **dropout_inputs(probability, -(2**62) - 12345, offset))


def test_the_threshold_is_exact_to_the_last_of_32_bits(engine_name):
    """With p = r / 2^32, the threshold is r − 1 and the element stays. One f32 further on, it goes."""
    draws = dropout_draws(8192, 7, 1)
    exact = [index for index, draw in enumerate(draws) if float(np.float32(draw)) == draw]
    assert len(exact) > 20
    for index in exact[:20]:
        probability = np.float32(draws[index] / 2**32)
        assert mask(engine_name, 8192, probability, 7, 1)[index] == 1
        assert mask(engine_name, 8192, np.nextafter(probability, np.float32(1)), 7, 1)[index] == 0


def test_what_is_dropped_is_zero_whatever_it_was(engine_name):
    outputs = run(engine_name, DROPOUT, src=[np.nan, np.inf] * 8, **dropout_inputs(1, 7, 1))
    assert outputs["dst"].tolist() == [0] * 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dims", "layout", "offset"),
    [
        ([4, 16, 48, 48], "nchw", 1),
        ([3, 5, 99, 101], "nchw", 0),
        ([4, 16, 48, 48], "nhwc", 1),
        ([3, 20, 41, 41], "nChw16c", 1),
    ],
)
@pytest.mark.sample(every=3)
def test_large_tensors_draw_by_logical_index(engine_name, dims, layout, offset):
    check(engine_name, DROPOUT, src=normal(dims, layout=layout), **dropout_inputs(0.25, 2**40 + 1, offset))
