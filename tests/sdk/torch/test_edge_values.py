"""Values at which a formula or a dtype gives way, against PyTorch: overflow, NaN, zero distances and failed checks."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import tensorwire as tw
import tensorwire.torch as twt

INF, NAN = math.inf, math.nan
BYTES, INTS = torch.uint8, torch.int32


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_alike(session, cases, tolerance=1e-5):
    """Each case is a function and its inputs. They all go into one export."""

    def everything(*inputs):
        return {name: case[0](*own) for (name, case), own in zip(cases.items(), inputs, strict=True)}

    inputs = tuple(case[1:] for case in cases.values())
    ours, theirs = twt.load(session, Function(everything), inputs)(*inputs), everything(*inputs)
    for name in cases:
        rtol = tolerance * theirs[name].is_floating_point()
        torch.testing.assert_close({name: ours[name]}, {name: theirs[name]}, rtol=rtol, atol=0, equal_nan=True)


def test_integers_are_exact_and_wrap_around(session):
    lowest = tensor([-(2**31), -7, 7], dtype=INTS)
    cases = {
        "power": (torch.pow, tensor([9, 3, -1, 2, 7]), tensor([9, 39, -3, -1, 30])),
        "power of a number": (lambda x: 3**x, tensor([19, 30], dtype=INTS)),
        "hash": (lambda x: (x * 1000003) % 1000, tensor([5000], dtype=INTS)),
        "narrowed": (lambda x: x.to(BYTES), tensor([300, -1])),
        "bytes": (lambda x: torch.stack([x + 200, -x, x - 201, x * x, x**3]), tensor([100, 200], dtype=BYTES)),
        "compared": (lambda x: x > -1, tensor([100, 255], dtype=BYTES)),
        "wider bound": (
            lambda x, n: torch.stack([x.clamp(max=n), x.where(x > 1, n)]),
            tensor([1, 99]).byte(),
            tensor(301),
        ),
        "wider total": (lambda total, x: total.addcmul(x, x), tensor([1]), tensor([200], dtype=BYTES)),
        "int16": (lambda x: (x.short() * 3).long(), tensor([20000, -70000])),
        "lowest": (lambda x: torch.stack([x.abs(), -x, x.fmod(3), x.div(-2, rounding_mode="trunc")]), lowest),
        "sums": (lambda x: x.cumsum(0, dtype=INTS) + x.sum(dtype=INTS) + x @ x, lowest),
        "scattered": (lambda x, i: x.index_add(0, i, x), tensor([200, 100], dtype=BYTES), tensor([0, 0])),
        "from floats": (lambda x: torch.stack([x.to(BYTES), x.char(), x.int(), x.long()]), tensor([300.7, -1, -200])),
    }
    assert_alike(session, cases)


@pytest.mark.parametrize("function", [lambda x: x.clone().mul_(0.5), lambda x: 1 - (x > 1)])
def test_dtypes_that_only_eager_pytorch_checks(session, function):
    with pytest.raises(tw.InvalidArguments, match=r"the product is torch.float32|invert a mask"):
        twt.load(session, Function(function), tensor([1, 3]))


def test_floats_at_their_extremes(session):
    image = torch.rand(1, 1, 7, 40) + 1
    image[0, 0, 3, 20] = NAN
    cases = {
        "cosh": (lambda x: torch.stack([x.cosh(), x.sinh()]), tensor([89.0, -89, 1e-6, 90])),
        "clamp": (lambda x, bound: x.clamp(min=bound) + x.clamp(max=bound), tensor([1.0, 1]), tensor([NAN, 2])),
        "log2": (lambda x: x.log2().floor(), 2.0 ** torch.arange(-30, 31)),
        "log10": (lambda x: x.log10().floor(), 10.0 ** torch.arange(10)),
        "power": (torch.pow, tensor([0, -1, -INF, -2, 1]), tensor([NAN, INF, -0.5, 3, NAN])),
        "roots": (lambda x: torch.stack([x**0.5, x.rsqrt()]), tensor([-INF, -0.0, 4])),
        "alpha": (lambda a, b: a.sub(b, alpha=2), tensor([3e38, INF, 1]), tensor([3e38, 3e38, 2])),
        "celu": (lambda x: F.celu(x, -2.0), tensor([-1.0, 1])),
        "signed zeros as numbers": (
            lambda x: torch.stack(
                [x / 0.0, x / -0.0, 1 / torch.full_like(x, -0.0), 1 / F.pad(x[1:], (1, 0), value=-0.0)]
            ),
            torch.ones(2),
        ),
        "signed zeros": (lambda x: x / tensor([0.0, -0.0]), torch.ones(2)),
        "lost coordinates": (
            lambda x, grid: torch.stack(
                [F.grid_sample(x, grid, "bilinear", own, True) for own in ("border", "reflection")]
            ),
            torch.rand(1, 1, 3, 3) + 1,
            tensor([[[[INF, 0.3], [NAN, 0.3], [0.3, -INF]]]]),
        ),
        "a NaN stays local": (lambda x: F.interpolate(x, (9, 33), mode="bilinear", align_corners=True), image),
    }
    assert_alike(session, cases)


def test_float64_keeps_its_digits(session):
    x = torch.rand(3, 4, dtype=torch.float64) + 0.5
    cases = {
        "timestamps": (lambda t: t - t[0], 1.7e9 + tensor([0, 1, 30], dtype=torch.float64)),
        "widened": (lambda t: (t.double() - 1.7e9) * 0.1, tensor([1_700_000_001])),
        "formulas": (lambda x: x.sinh() + x.log1p() + x**0.3 + F.gelu(x) + x.log2() + x * tensor([0.1]).double(), x),
        "layers": (lambda x: F.layer_norm(x @ x.T, (3,)).softmax(0) + x.var(), x),
    }
    assert_alike(session, cases, 1e-12)


def test_a_long_axis_is_interpolated_without_a_square_matrix(session):
    def resampled(x):
        return F.interpolate(x, 150_001, mode="linear", align_corners=True)

    assert_alike(session, {"audio": (resampled, torch.rand(1, 1, 100_000) + 1)})


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x: 5 // x, [2, 3], [2, 0], "division by zero"),
        (lambda x: 5 % x, [2, 3], [2, 0], "division by zero"),
        (lambda x: torch._assert_async((x > 0).all()) or x + 1, [2, 3], [2, 0], "_assert_async"),
        (lambda x: torch._assert_async((x > 0).all(), "too small") or x + 1, [2, 3], [2, 0], "too small"),
        (lambda x: torch._check(x.max().item() < 4) or x + 1, [2, 3], [2, 4], "_assert_scalar|assertion"),
        (lambda x: F.one_hot(x, 4), [2, 3], [2, 4], "classes from 0 to 3"),
        (lambda x: x.scatter(0, x, 7), [1, 0], [1, -1], "ind"),
        (lambda x: F.binary_cross_entropy(x, x.round()), [0.0, 1.0], [0.0, 1.5], "between 0 and 1"),
        (lambda x: x.quantile(x[:1]), [0.0, 2.0], [1.5, 2.0], r"in the range \[0, 1\]"),
    ],
)
def test_what_pytorch_raises_on_is_an_error(session, function, good, bad, message):
    good, bad = tensor(good), tensor(bad)
    with pytest.raises((RuntimeError, IndexError)):
        function(bad)
    remote = twt.load(session, Function(function), good)
    with pytest.raises(tw.CheckFailed, match=message):
        remote(bad)
    assert torch.equal(remote(good), function(good))


class Loss(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.functions = [function for function, _ in cases.values()]
        self.values = nn.ParameterDict({name: value.clone() for name, (_, value) in cases.items()})
        self.order = list(cases)

    def forward(self, _):
        return sum(own(self.values[name]).sum() for own, name in zip(self.functions, self.order, strict=True))


def test_gradients_at_kinks(session):
    cases = {
        "cdist": (lambda z: torch.cdist(z, z), torch.randint(-4, 5, (26, 3)).float()),
        "cdist with ties": (lambda z: torch.cdist(z, z[:1] * 0, float("inf")), torch.tensor([[1.0, 1, 0], [2, 0, -2]])),
        "norm": (lambda x: x.norm(0.5), tensor([0.0, 2, -3])),
        "fmod": (lambda x: x.fmod(2), tensor([0.0, -3])),
        "trunc": (lambda x: x + x.div(tensor([0.0, 2]), rounding_mode="trunc").clamp(-1, 1), tensor([1.0, -3])),
        "xlogy": (lambda x: torch.xlogy(x, tensor([3.0, 0, 2])), tensor([0.0, 0, 1])),
        "duplicates": (lambda x: torch.zeros(2).index_put((tensor([1, 1]),), x), tensor([2.0, 2])),
        "clamp": (lambda x: x.clamp(0, 1) + 2 * x.clamp(tensor(0.0), tensor(1.0)), tensor([0.0, 1, 0.5, 2])),
        "target": (lambda t: F.binary_cross_entropy(tensor([0.0, 1, 0.3]), t, reduction="sum"), torch.full((3,), 0.5)),
    }
    model, unused = Loss(cases), torch.zeros(1)
    model(unused).backward()
    expected = {f"values.{name}": (own - own.grad).detach() for name, own in model.values.items()}
    trainer = twt.Trainer(session, model, None, torch.optim.SGD(model.parameters(), 1), unused)
    trainer.step(unused)
    torch.testing.assert_close(dict(trainer.state_dict()), expected, rtol=1e-5, atol=1e-4)


def test_bf16_random_numbers_stay_below_one(session):
    x = torch.zeros(4096, dtype=torch.bfloat16)
    drawn = twt.load(session, Function(torch.rand_like), x)(x)
    assert 0.99 < drawn.max() < 1
