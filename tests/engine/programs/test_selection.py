"""The functions whose results have a size that depends on the elements, against PyTorch and torchvision."""

import numpy as np
import pytest
import torch
import torchvision
from numpy.testing import assert_allclose, assert_array_equal

import tensorwire as tw
from tensorwire_engine.programs import functions as F
from tensorwire_service.server import EmbeddedServer

pytestmark = [pytest.mark.slow, pytest.mark.opencl_sample()]

RANDOM = np.random.default_rng(0)
TIES = RANDOM.integers(-1, 2, (30, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def server():
    with EmbeddedServer() as server:
        yield server


@pytest.fixture
def run(server, engine_name):
    with tw.connect(server.url, token=server.token, engine=engine_name) as session:
        yield lambda function, *arrays: session.fetch(*session.compile(function)(*map(session.upload, arrays)))


def boxes(count):
    corners = RANDOM.uniform(-4, 40, (count, 2))
    return np.hstack([corners, corners + RANDOM.uniform(0, 14, (count, 2))]).astype(np.float32)


@pytest.mark.parametrize("size", [0, 7, 100])
def test_nonzero(run, size):
    count, places = run(lambda x: (F.count_nonzero(x), F.nonzero(x, size)), TIES)
    assert count == np.count_nonzero(TIES)
    assert_array_equal(places, torch.nonzero_static(torch.tensor(TIES), size=size))


def test_unique(run):
    count, first, counts, inverse = run(lambda x: tuple(F.unique(x)), TIES)
    expected = np.unique(TIES, return_index=True, return_inverse=True, return_counts=True, axis=0)
    for got, wanted in zip((first[:count], inverse, counts[:count]), expected[1:], strict=True):
        assert_array_equal(got, wanted)


def test_nms(run):
    corners, scores = boxes(900), RANDOM.permutation(900).astype(np.float32)
    (kept,) = run(lambda *xs: (F.nms(*xs, 0.4),), corners, scores)
    expected = torchvision.ops.nms(torch.tensor(corners), torch.tensor(scores), 0.4).tolist()
    assert kept.tolist() == expected + [-1] * (900 - len(expected))


@pytest.mark.parametrize(("ratio", "aligned"), [(0, True), (2, False)])
def test_roi_align(run, ratio, aligned):
    x, corners, images = RANDOM.standard_normal((2, 3, 20, 18), np.float32), boxes(12), RANDOM.integers(2, size=12)
    fields = {"scale": 0.5, "aligned": aligned}
    (most,) = run(lambda own: (F.roi_samples(own, (2, 3), **fields),), corners)
    fields |= {"sampling_ratio": ratio, "most_samples": tuple(most.tolist())}
    (got,) = run(lambda *xs: (F.roi_align(*xs, (2, 3), **fields),), x, corners, images)
    rois = torch.tensor(np.column_stack([images, corners]), dtype=torch.float32)
    assert_allclose(got, torchvision.ops.roi_align(torch.tensor(x), rois, (2, 3), 0.5, ratio, aligned), atol=1e-5)
