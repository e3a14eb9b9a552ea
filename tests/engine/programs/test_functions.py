"""The functions that the importers share and `tw.ops` lacks, against PyTorch: values and gradients, on every engine."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional as nn

import tensorwire as tw
from tensorwire_engine.primitives import Scatter
from tensorwire_engine.programs import functions as F
from tensorwire_service.server import EmbeddedServer

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@pytest.fixture(scope="module")
def server():
    with EmbeddedServer() as server:
        yield server


@pytest.fixture
def check(server, engine_name):
    def check(ours, theirs, *arrays):
        peers = [torch.tensor(own, requires_grad=own.dtype == np.float32) for own in arrays]
        expected, tensors = theirs(*peers), list(map(session.upload, arrays))
        found = session.compile(ours)(*tensors).numpy()
        assert (found.shape, found.dtype) == (expected.shape, expected.detach().numpy().dtype)
        if not expected.requires_grad:
            return assert_array_equal(found, expected)
        assert_allclose(found, expected.detach(), rtol=1e-5, atol=1e-6)
        seed = RANDOM.normal(size=found.shape).astype(np.float32)
        wanted = {n: own for n, own in enumerate(tensors) if peers[n].requires_grad}
        _, slopes = tw.value_and_grad(lambda own: (ours(*(dict(enumerate(tensors)) | own).values()) * seed).sum())(
            wanted
        )
        expected.backward(torch.tensor(seed))
        for n, slope in slopes.items():
            assert_allclose(slope.numpy(), peers[n].grad, rtol=1e-5, atol=1e-5)
        return None

    with tw.connect(server.url, token=server.token, engine=engine_name) as session:
        yield check


def with_ties(*shape, dtype=np.float32):
    """Few values, with zeros among them."""
    return RANDOM.integers(-2, 3, shape).astype(dtype)


def scatter(combine, x, indices, updates, **fields):
    if combine == "mean":
        return F.scatter_mean(Scatter(**fields), x, updates, indices=indices)
    return F.scattered(Scatter(combine=combine, **fields), x, updates, indices=indices)


@pytest.mark.opencl_sample()
@pytest.mark.parametrize("combine", REDUCTIONS)
@pytest.mark.parametrize("include", [True, False])
def test_scatter_with_a_reduction(check, combine, include):
    check(
        lambda x, i, u: scatter(combine, x, i, u, algorithm="elements", axis=1, include_src=include),
        lambda x, i, u: x.scatter_reduce(1, i, u, REDUCTIONS[combine], include_self=include),
        *(with_ties(6, 7), RANDOM.integers(0, 6, (6, 9)), with_ties(6, 9)),
    )


@pytest.mark.opencl_sample(1)
@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("combine", ["mul", "max", "min", "mean"])
def test_a_reduction_of_long_runs_of_integer_slices(check, combine):
    updates = RANDOM.choice([-1, 1, 3], (5000, 2)) if combine == "mul" else RANDOM.integers(-(2**40), 2**40, (5000, 2))
    check(
        lambda x, i, u: scatter(combine, x, i, u),
        lambda x, i, u: x.index_reduce(0, i, u, REDUCTIONS[combine]),
        *(with_ties(5, 2, dtype=np.int64) + 3, RANDOM.integers(0, 4, 5000), updates),
    )


@pytest.mark.opencl_sample()
def test_cumprod_with_zeros(check):
    check(lambda x: F.cumprod(x, 1), lambda x: x.cumprod(1), with_ties(8, 7, 2))
    check(F.cumprod, lambda x: x.cumprod(-1), with_ties(2, 5, dtype=np.int8))


@pytest.mark.opencl_sample()
def test_atan2_broadcasts(check):
    check(F.atan2, torch.atan2, with_ties(8, 9) + 0.25, with_ties(9))


@pytest.mark.opencl_sample(2)
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_bit_operations(check, dtype):
    a = RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (4, 70), dtype)
    counts = np.arange(-2, 68).astype(dtype)

    def ours(a, n):
        masks = [function(a, a[::-1]) for function in (F.bitwise_and, F.bitwise_or, F.bitwise_xor)]
        shifts = [shift(a, own) for shift in (F.shift_left, F.shift_right) for own in (n, 3, 63)]
        return F.stack([*masks, F.bitwise_not(a), *shifts])

    def theirs(a, n):
        b = a.flip(0)
        return torch.stack([a & b, a | b, a ^ b, ~a, a << n, a << 3, a << 63, a >> n, a >> 3, a >> 63])

    check(ours, theirs, a, counts)


@pytest.mark.opencl_sample()
@pytest.mark.parametrize(("dims", "right"), [((7,), False), ((3, 8), True), ((0,), True)])
def test_searchsorted(check, dims, right):
    values = np.append(with_ties(3, 9) * 1.5, np.full((3, 1), np.nan, np.float32), 1)
    bounds = np.sort(with_ties(*dims) * 1.5)
    check(
        lambda b, v: F.searchsorted(b, v, right=right),
        lambda b, v: torch.searchsorted(b, v, right=right),
        bounds,
        values,
    )


@pytest.mark.opencl_sample()
def test_poolings_indices(check):
    x = with_ties(2, 2, 7, 8)
    x[0, 0] = -np.inf
    options = {"stride": (2, 3), "padding": (1, 0), "dilation": (2, 1), "ceil_mode": True}
    check(lambda x: F.max_pool_indices(x, 3, **options), lambda x: nn.max_pool2d_with_indices(x, 3, **options)[1], x)
    check(lambda x: F.adaptive_max_pool_indices(x, (3, 11)), lambda x: nn.adaptive_max_pool2d(x, (3, 11), True)[1], x)
