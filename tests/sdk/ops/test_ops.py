"""Every function of `tw.ops`, and every operator, against PyTorch: call by call, compiled, and differentiated."""

import operator
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional as nn

import tensorwire as tw
from tensorwire import ops

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


A, B, ROW, IMAGES, CHANNELS = normal(3, 4), normal(3, 4), normal(4), normal(2, 4, 5, 5), normal(4)
POSITIVE, MASK, WHOLE = abs(normal(3, 4)) + 0.5, A > 0, RANDOM.integers(-9, 9, (3, 4))
INDICES, PLACES, LABELS = np.array([2, 0, -1]), np.argsort(B)[:, :2], np.array([3, 0, 1])
CASES = {}


def case(name, theirs, *inputs, ours=None, **settings):
    function = ours or (lambda *tensors: getattr(ops, name.partition(" ")[0])(*tensors, **settings))
    assert CASES.setdefault(name, (function, theirs, inputs))[0] is function


def alike(name, function, *inputs):
    case(name, function, *inputs, ours=function)


def recurrent(kind, gates, order):
    """PyTorch's layer, from weights in oneDNN's shapes."""
    layer = kind(4, 2)

    def theirs(x, weights_layer, weights_iter, bias):
        def matrix(weights):
            return weights[0, 0][:, order].flatten(1).T

        extra = torch.cat([torch.zeros(4), bias[0, 0, 3]]) if kind is torch.nn.GRU else torch.zeros(2 * gates)
        values = matrix(weights_layer), matrix(weights_iter), bias[0, 0, order].flatten(), extra
        y, state = torch.func.functional_call(layer, dict(zip(layer.state_dict(), values, strict=True)), x)
        return y, *(own[None] for own in (state if gates == 4 else [state]))

    biases = gates + (kind is torch.nn.GRU)
    return theirs, normal(3, 2, 4), normal(1, 1, 4, gates, 2), normal(1, 1, 2, gates, 2), normal(1, 1, biases, 2)


def gru_step(x, w, u):
    update, _, new = (x[0] @ w[0, 0].flatten(1)).chunk(3, -1)
    h = (1 - update.sigmoid()) * new.tanh() + 0 * u.sum()
    return h[None], h[None, None]


for name in [
    "abs",
    "ceil",
    "cos",
    "erf",
    "exp",
    "floor",
    "negative",
    "round",
    "sigmoid",
    "sign",
    "sin",
    "square",
    "tanh",
]:
    case(name, getattr(torch, name), A * 2)
for name in ["log", "rsqrt", "sqrt"]:
    case(name, getattr(torch, name), POSITIVE)
for name in ["elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "mish", "relu", "silu", "softplus"]:
    case(name, getattr(nn, name), A * 2)
for name in ["add", "subtract", "multiply", "divide", "remainder", "maximum", "minimum"]:
    case(name, getattr(torch, name), A, ROW)
for name in ["less", "less_equal", "greater", "greater_equal", "not_equal", "floor_divide"]:
    case(name, getattr(torch, name), WHOLE, np.array([1, -2, 3, 4]))
for name in ["logical_and", "logical_or", "logical_xor"]:
    case(name, getattr(torch, name), MASK, B > 0)
for name in ["sum", "mean", "prod", "argmax", "argmin", "logsumexp"]:
    case(name, lambda x, name=name: getattr(torch, name)(x, 1, keepdim=True), A, axis=1, keepdims=True)
for name in ["all", "any"]:
    case(name, lambda x, name=name: getattr(torch, name)(x, 0), MASK, axis=0)
for name in ["cumsum", "softmax", "log_softmax"]:
    case(name, lambda x, name=name: getattr(torch, name)(x, 0), A, axis=0)
for name in ["tril", "triu"]:
    case(name, lambda x, name=name: getattr(torch, name)(x, 1), A, diagonal=1)
for name in ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"]:
    sign = getattr(operator, name)
    alike(f"operator {name}", lambda x, y, sign=sign: (sign(x, y), sign(x, 2), sign(1.5, x)), POSITIVE, ROW)
alike("operator mod", lambda x, y: (x % y, y % 2), POSITIVE, ROW)
alike("operators on masks", lambda x, y: (x & y, x | y, x ^ y, ~x, x & True), MASK, B > 0)
alike(
    "operators on whole numbers", lambda x: (x // 4, 7 // (x * 2 + 1), x % 4, x / 2, x**2, -x, abs(x), x + 0.5), WHOLE
)
alike("operator matmul", lambda x, y, z: (x @ y.T, x @ z, z @ z), A, B, ROW)
alike("methods", lambda x: (x.reshape(-1, 2).sum(0), x.reshape((6, 2)).mean(), x.max(), x.min(), x.argmax(1), *x), A)
alike(
    "index", lambda x, i: (x[1], x[:, None, 1:3], x[..., -1], x[i], x[i, i], x[:, [0, 3]], x[np.int64(1)]), A, INDICES
)
alike("dtypes", lambda x, y: (x / 255, x * y, x + 1, x > 0.5), np.arange(4, dtype=np.uint8), ROW.astype(np.float16))
case("astype", lambda x: (x.int(), x.bool()), A * 3, ours=lambda x: (x.astype(np.int32), x.astype("bool")))
case("equal", torch.eq, WHOLE, WHOLE[0])
case("logical_not", torch.logical_not, MASK)
case("power", torch.pow, POSITIVE, B)
case("clip", lambda x: x.clamp(-0.5, 0.7), A, low=-0.5, high=0.7)
case("prelu", nn.prelu, IMAGES, CHANNELS)
case("where", torch.where, MASK, A, ROW)
case("max", lambda x: x.amax((0, 2)), IMAGES, axis=(0, 2))
case("min", torch.min, A)
case("norm", lambda x: x.norm(3, 1), A, axis=1, p=3)
case("var", lambda x: x.var(0), A, axis=0, correction=1)
case("top_k", lambda x: x.topk(2), A, k=2)
case("broadcast_to", lambda x: x.expand(2, 3, 4), ROW, dims=(2, 3, 4))
case("concat", lambda x, y: torch.cat([x, y], 1), A, B, ours=lambda x, y: ops.concat([x, y], 1))
case("stack", lambda x, y: torch.stack([x, y], 1), A, B, ours=lambda x, y: ops.stack([x, y], 1))
case("add_all", lambda x, y: x + y + x, A, B, ours=lambda x, y: ops.add_all([x, y, x]))
case("detach", lambda x: x * x.detach(), A, ours=lambda x: x * ops.detach(x))
case("flatten", lambda x: x.flatten(1, 2), IMAGES, start=1, end=2)
case("flip", lambda x: x.flip(1), A, axis=1)
case("full_like", lambda x: torch.full_like(x, 7), WHOLE, value=7)
case("iota_like", lambda x: torch.arange(3)[:, None].expand(3, 4), A, axis=0)
case("pad", lambda x: nn.pad(x, (2, 0, 1, 1), "reflect"), IMAGES, widths=[1, (2, 0)], mode="reflect")
case("reorder", lambda x: x.half(), A, dtype="f16", format="ba")
case("reshape", lambda x: x.reshape(2, -1), A, dims=np.array([2, -1]))
case("split", lambda x: x.split([1, 3], 1), A, parts=[1, 3], axis=1)
case("squeeze", torch.squeeze, A[None])
case("swapaxes", lambda x: x.swapaxes(1, 3), IMAGES, first=1, second=3)
case("tile", lambda x: x.tile(2, 1, 3), A, repeats=(2, 1, 3))
case("transpose", lambda x: x.permute(2, 0, 3, 1), IMAGES, axes=(2, 0, 3, 1))
case("unsqueeze", lambda x: x.unsqueeze(-1), A, axis=-1)
case("embedding", nn.embedding, PLACES, normal(4, 2))
case("gather", lambda x, i: x[:, i], A, INDICES, axis=1)
case("one_hot", lambda i: nn.one_hot(i, 5).bool(), LABELS, classes=5)
case("take_along_axis", lambda x, i: x.gather(1, i), A, PLACES)
case("put_along_axis", lambda x, i, y: x.scatter(1, i, y), A, PLACES, normal(3, 2))
case("scatter", lambda x, i, y: x.index_add(0, i % 3, y), A, INDICES, B, combine="add")
case("adaptive_avg_pool", lambda x: nn.adaptive_avg_pool2d(x, 2), IMAGES, size=2)
case("avg_pool", lambda x: nn.avg_pool2d(x, 3, 2, 1), IMAGES, kernel=3, stride=2, padding=1)
case("max_pool", lambda x: nn.max_pool2d(x, 2, ceil_mode=True), IMAGES, kernel=2, ceil_mode=True)
case("attention", nn.scaled_dot_product_attention, normal(2, 3, 4), normal(2, 4, 4), normal(2, 4, 2), B)
case(
    "batch_norm",
    lambda x, w, b, m, v: nn.batch_norm(x, m.detach(), v.detach(), w, b),
    IMAGES,
    ROW,
    CHANNELS,
    B[0],
    POSITIVE[0],
    ours=lambda x, w, b, m, v: ops.batch_norm(x, w, b, ops.detach(m), ops.detach(v)),
)
case("channel_shuffle", lambda x: x[:, [0, 2, 1, 3]], IMAGES, groups=2)
case("conv", lambda *x: nn.conv2d(*x, 2, 1, 1, 2), IMAGES, normal(4, 2, 3, 3), ROW, stride=2, padding=1, groups=2)
case("conv_transpose", lambda *x: nn.conv_transpose2d(*x, None, 2), IMAGES, normal(4, 2, 3, 3), stride=2)
case("cross_entropy", lambda *x: nn.cross_entropy(*x, label_smoothing=0.1), A, LABELS, label_smoothing=0.1)
case("cross_entropy of probabilities", nn.cross_entropy, A, POSITIVE / POSITIVE.sum(1, keepdims=True))
case("dropout", lambda x: x * 0, A, p=1.0)
case("group_norm", lambda x, w: nn.group_norm(x, 2, w), IMAGES, ROW, ours=lambda x, w: ops.group_norm(x, 2, w))
case("layer_norm", lambda x, w, b: nn.layer_norm(x, [4], w, b), A, ROW, CHANNELS)
case("rms_norm", lambda x, w: nn.rms_norm(x, [4], w, 1e-5), A, ROW)
case("linear", nn.linear, normal(2, 2, 4), A, normal(3))
case("local_response_norm", lambda x: nn.local_response_norm(x, 3, 0.5), IMAGES, size=3, alpha=0.5)
case("matmul", torch.matmul, normal(2, 1, 3, 4), normal(2, 4, 2))
case("mse_loss", nn.mse_loss, A, B)
case("resize", lambda x: nn.interpolate(x, (7, 3), mode="bilinear"), IMAGES, size=(7, 3), mode="linear")
case("vanilla_rnn", *recurrent(torch.nn.RNN, 1, [0]))
case("lstm", *recurrent(torch.nn.LSTM, 4, [0, 1, 2, 3]))
case("lbr_gru", *recurrent(torch.nn.GRU, 3, [1, 0, 2]))
case("gru", gru_step, normal(1, 2, 4), normal(1, 1, 4, 3, 2), normal(1, 1, 2, 3, 2))
case(
    "run",
    lambda x, y: x + y / 2,
    A,
    B,
    ours=lambda x, y: ops.run(tw.Sum(scales={"src_1": {}}), src=x, src_1=y, scales_src_1=0.5)["dst"],
)


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def assert_alike(session, ours, theirs):
    for found, expected in zip(session.fetch(*ours), (own.detach().numpy() for own in theirs), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_allclose(found, expected, rtol=1e-3 if found.dtype == np.float16 else 2e-5, atol=5e-6)


@pytest.fixture(scope="module")
def session(server):
    with tw.connect(server.url, token=server.token, engine="cpu") as session:
        yield session


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(session, name):
    ours, theirs, inputs = CASES[name]
    peers = [torch.tensor(values, requires_grad=values.dtype == np.float32) for values in inputs]
    expected = listed(theirs(*peers))
    # In the reverse of the usual layout, which a result of another op may have.
    tensors = [session.upload(values, format="abcde"[: values.ndim][::-1]) for values in inputs]
    assert_alike(session, listed(ours(*tensors)), expected)
    assert_alike(session, listed(session.compile(ours)(*inputs)), expected)

    random = np.random.default_rng(1)
    # Exact in f16, since a fused backward does not round to the dtypes between its ops.
    seeds = {n: random.normal(size=y.shape).astype(np.float16) for n, y in enumerate(expected) if y.requires_grad}
    seeds = {n: seed.astype(np.float32) for n, seed in seeds.items()}
    if seeds:
        wanted = {n: tensor for n, tensor in enumerate(tensors) if peers[n].requires_grad}

        def loss(own):
            results = listed(ours(*(own.get(n, tensor) for n, tensor in enumerate(tensors))))
            return sum((results[n] * seed).sum() for n, seed in seeds.items())

        total = sum((expected[n] * torch.tensor(seed)).sum() for n, seed in seeds.items())
        gradients = torch.autograd.grad(total, [peers[n] for n in wanted], materialize_grads=True)
        assert_alike(session, tw.value_and_grad(loss)(wanted)[1].values(), gradients)


def test_every_function_has_a_case_and_is_in_the_manual():
    assert set(ops.__all__) <= CASES.keys()
    assert set(ops.__all__) == {name for name in vars(ops) if not name.startswith("_")}
    assert set(ops.__all__) <= set(re.findall(r"`(\w+)`", (Path(__file__).parents[3] / "docs/training.md").read_text()))


def test_arrays_and_numpys_scalars_stand_beside_tensors(session):
    x = session.upload(ROW, dtype="f16")
    assert [own.dtype for own in (np.float64(2) * x, ROW + x, ops.maximum([1, 2, 3, 4], x))] == ["f16", "f32", "f16"]
    assert_allclose((A @ session.upload(ROW)).numpy(), A @ ROW, rtol=1e-6)
    assert_allclose(ops.linear(torch.tensor(A), session.upload(B)).numpy(), A @ B.T, atol=1e-6)
    assert np.mean(session.upload([1.0, 2.0])) == 1.5 and f"{session.upload(0.126):.2f}" == "0.13"
    assert x in {x} and (x == None) is False  # noqa: E711


def test_call_by_call_is_one_request_and_a_new_number_is_no_new_primitive(proxy, proxied):
    x = proxied.upload([1.0, 2.0])
    proxy.seen.clear()
    assert (x * 2 * 3).numpy().tolist() == [6, 12]
    (request,) = proxy.seen
    first, second = (op["primitive"] for op in request.fields["ops"])
    assert first == second


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x + np.ones(3), r"\[3, 4\] and \[3\] do not broadcast"),
        (lambda x: x @ x, "cannot multiply"),
        (lambda x: x & x, "take bool tensors"),
        (lambda x: x[x > 0], "mask cannot be an index"),
        (lambda x: x[x], "indices: gather .* got f32"),
        (lambda x: x[None].transpose(1, 2), "swapaxes"),
        (lambda x: ops.cross_entropy(x, [0.0, 1.0, 2.0]), "whole numbers"),
        (lambda x: ops.relu(A), "at least one tensor"),
        (lambda x: ops.run(tw.Softmax(), src=x, dst=x), "no such input"),
    ],
)
def test_refusals(session, call, words):
    with pytest.raises(tw.InvalidArguments, match=words):
        call(session.upload(A))
