"""Whole training runs: against PyTorch, over a slow link, through failures, and across a restart."""

import asyncio
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import tensorwire as tw
from tensorwire import ops
from tensorwire_service.server import EmbeddedServer
from tests.sdk.runs import Run
from tests.service.conftest import stalled  # noqa: F401


class Cnn:
    @staticmethod
    def shapes():
        norms = {f"{kind}{layer}": (4,) for kind in ("scale", "shift") for layer in range(3)}
        return {
            "conv0": (4, 2, 3, 3),
            "conv1": (4, 4, 3, 3),
            "conv2": (4, 4, 3, 3),
            "head": (5, 4),
            "bias": (5,),
        } | norms

    @staticmethod
    def batch(random):
        return random.integers(256, size=(6, 2, 6, 6), dtype=np.uint8), random.integers(5, size=6)

    @staticmethod
    def ours(w, images, labels):
        def layer(n, x):
            return ops.batch_norm(ops.conv(x, w[f"conv{n}"], padding=1), w[f"scale{n}"], w[f"shift{n}"], training=True)

        x = ops.max_pool(ops.relu(layer(0, images / 255 - 0.5)), 2)
        x = ops.relu(layer(2, ops.relu(layer(1, x))) + x)
        return ops.cross_entropy(ops.linear(x.mean((2, 3)), w["head"], w["bias"]), labels)

    @staticmethod
    def theirs(w, images, labels):
        def layer(n, x):
            x = functional.conv2d(x, w[f"conv{n}"], padding=1)
            return functional.batch_norm(x, None, None, w[f"scale{n}"], w[f"shift{n}"], training=True)

        x = functional.max_pool2d(layer(0, images.double() / 255 - 0.5).relu(), 2)
        x = (layer(2, layer(1, x).relu()) + x).relu()
        return functional.cross_entropy(functional.linear(x.mean((2, 3)), w["head"], w["bias"]), labels)


class Transformer:
    """One block, whose head is tied to its embedding."""

    @staticmethod
    def shapes():
        norms = dict.fromkeys(["scale0", "shift0", "scale1", "shift1", "bias"], (8,))
        return {
            "tokens": (7, 8),
            "places": (5, 8),
            "qkv": (24, 8),
            "out": (8, 8),
            "up": (16, 8),
            "down": (8, 16),
        } | norms

    @staticmethod
    def batch(random):
        return random.integers(7, size=(3, 5)), random.integers(7, size=(3, 5))

    @staticmethod
    def ours(w, tokens, targets):
        x = ops.embedding(tokens, w["tokens"]) + w["places"]
        qkv = ops.linear(ops.layer_norm(x, w["scale0"], w["shift0"]), w["qkv"])
        mixed = ops.attention(*qkv.reshape(3, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4), causal=True)
        x = x + ops.linear(ops.swapaxes(mixed, 1, 2).reshape(3, 5, 8), w["out"])
        x += ops.linear(ops.gelu(ops.layer_norm(x, w["scale1"], w["shift1"]) @ w["up"].T), w["down"], w["bias"])
        return ops.cross_entropy(x @ w["tokens"].T, targets, axis=-1)

    @staticmethod
    def theirs(w, tokens, targets):
        x = w["tokens"][tokens] + w["places"]
        qkv = functional.layer_norm(x, [8], w["scale0"], w["shift0"]) @ w["qkv"].T
        mixed = functional.scaled_dot_product_attention(*qkv.view(3, 5, 3, 2, 4).permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(3, 5, 8) @ w["out"].T
        hidden = functional.gelu(functional.layer_norm(x, [8], w["scale1"], w["shift1"]) @ w["up"].T)
        x = x + functional.linear(hidden, w["down"], w["bias"])
        return functional.cross_entropy((x @ w["tokens"].T).flatten(0, 1), targets.flatten())


def start(session, model, random):
    first = {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in model.shapes().items()}
    theirs = {name: torch.tensor(values).double().requires_grad_() for name, values in first.items()}
    return {name: session.upload(values) for name, values in first.items()}, theirs


def assert_equal_by_name(session, ours, theirs, tolerance):
    assert ours.keys() == theirs.keys()
    for name, values in zip(ours, session.fetch(*ours.values()), strict=True):
        expected = theirs[name].detach().numpy()
        assert_allclose(values, expected, rtol=0, atol=tolerance * abs(expected).max(), err_msg=name)


MODELS = pytest.mark.parametrize("model", [Cnn, Transformer])
# Under the default eps, Adam makes a whole step of a gradient's rounding error, in PyTorch's f32 as in ours.
OPTIMIZERS = {"SGD": {"momentum": 0.9, "weight_decay": 0.01}, "AdamW": {"weight_decay": 0.1, "eps": 1e-5}}


def check_steps(session, model, name, settings, fuse):
    """The loss and every gradient at the start; the losses and the weights over 20 steps, with a schedule."""
    random = np.random.default_rng(0)
    ours, theirs = start(session, model, random)
    optimizer = getattr(tw.optim, name)(ours, **settings)
    peer = getattr(torch.optim, name)(theirs.values(), **settings)

    @session.compile(fuse=fuse)
    def step(*batch):
        loss, gradients = tw.value_and_grad(model.ours)(ours, *batch)
        optimizer.step(tw.optim.clip_by_global_norm(gradients, 1.0)[0])
        return loss, gradients

    for number in range(20):
        batch = model.batch(random)
        optimizer.learning_rate = peer.param_groups[0]["lr"] = 0.02 * 0.95**number
        loss, gradients = step(*batch)
        peer.zero_grad()
        expected = model.theirs(theirs, *map(torch.tensor, batch))
        expected.backward()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        if not number:
            assert_equal_by_name(session, gradients, {name: w.grad for name, w in theirs.items()}, 1e-5)
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        peer.step()
    assert_equal_by_name(session, ours, theirs, 2e-5)


@MODELS
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("fuse", [True, False])
def test_twenty_steps_are_pytorchs(session, model, optimizer, fuse):
    check_steps(session, model, optimizer, OPTIMIZERS[optimizer], fuse)


@pytest.mark.opencl
@pytest.mark.slow
@pytest.mark.parametrize(("model", "optimizer"), [(Cnn, "AdamW"), (Transformer, "SGD")])
@pytest.mark.opencl_sample(1)
def test_twenty_steps_on_opencl(connect, model, optimizer):
    check_steps(connect(engine="opencl"), model, optimizer, OPTIMIZERS[optimizer], fuse=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.3, "betas": (0.8, 0.5), "eps": 0.01, "amsgrad": True}),
        ("AdamW", {}),
    ],
)
def test_an_optimizer_call_by_call_with_tied_weights(session, name, settings):
    ours = session.upload([[1.0, -2.0], [3.0, 0.5]], format="ba")
    theirs = torch.tensor(ours.numpy()).double().requires_grad_()
    params = {"in": ours, "out": [ours]}
    optimizer = getattr(tw.optim, name)(params, **settings)
    peer = getattr(torch.optim, name)([theirs], lr=0.1, **settings)
    for _ in range(4):
        _, gradients = tw.value_and_grad(lambda w: (w["in"] @ w["out"][0]).sum())(params)
        clipped, norm = tw.optim.clip_by_global_norm(gradients, 2)
        optimizer.step(clipped, learning_rate=0.1)
        peer.zero_grad()
        (theirs @ theirs).sum().backward()
        assert norm.item() == pytest.approx(torch.nn.utils.clip_grad_norm_([theirs], 2).item(), rel=1e-6)
        peer.step()
    assert_allclose(ours.numpy(), theirs.detach(), rtol=2e-6)


@MODELS
def test_mixed_precision_keeps_f32_gradients_near_the_exact_ones(session, model):
    random = np.random.default_rng(0)
    (ours, theirs), batch = start(session, model, random), model.batch(random)
    loss, gradients = session.compile(tw.value_and_grad(model.ours), compute_dtype="bf16")(ours, *batch)
    expected = model.theirs(theirs, *map(torch.tensor, batch))
    expected.backward()
    assert 1e-6 < abs(loss.item() / expected.item() - 1) < 2e-2
    found = np.concatenate([values.ravel() for values in session.fetch(*gradients.values())])
    exact = torch.cat([w.grad.ravel() for w in theirs.values()]).numpy()
    assert found.dtype == np.float32 and np.linalg.norm(found - exact) < 0.2 * np.linalg.norm(exact)


def test_a_step_waits_for_one_round_trip_on_a_slow_link(proxy, proxied):
    def slow(handler):
        time.sleep(0.02)
        answer = handler.forward()
        time.sleep(0.02)
        handler.answer(*answer)

    run = Run(proxied)
    run.step(0).item()
    proxy.seen.clear()
    proxy.faults.extend([slow] * 10)
    for number in range(5):
        run.step(number).item()
        assert len(proxy.seen) == number + 1
    proxied.fetch(*[run.step(number) for number in range(5)])
    assert not proxy.faults
    assert [len(request.fields["ops"]) for request in proxy.seen] == [1] * 10
    assert len({request.fields["ops"][0]["primitive"] for request in proxy.seen}) == 1


def test_a_large_batch_travels_with_its_step(proxy, proxied):
    total = proxied.compile(lambda images: images.sum())
    images = np.ones(3 * 2**20, np.uint8)
    total(images).item()
    proxy.seen.clear()
    result = total(images)
    images[:] = 0
    assert result.item() == images.size and len(proxy.seen) == 1


def test_the_next_batches_upload_while_one_computes(session, usage, stalled, eventually):  # noqa: F811
    run = Run(session)
    run.step(0).item()
    with stalled():
        losses = [run.step(number) for number in range(4)]
        eventually(lambda: usage(session.id)["pending"] == 3)  # the last may still be on its way
    assert np.isfinite(session.fetch(*losses)).all()


def test_a_loss_read_on_another_stream_waits_for_no_later_step(connect, usage, stalled, eventually):  # noqa: F811
    run, twin = Run(connect()), Run(connect())
    session, expected = run.session, twin.step(0).item()
    reader, earlier = session.stream("reader"), run.step(0)
    session.wait()
    with stalled():
        run.step(1)
        session.flush()
        assert session.fetch(earlier, stream=reader) == [expected]
        eventually(lambda: usage(session.id)["pending"] == 1)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("how", ["compiled", "call by call", "read late"])
def test_a_bad_label_leaves_the_weights_and_the_state(connect, how, steps_before):
    run, twin = Run(connect()), Run(connect())
    for number in range(steps_before):
        run.step(number).item(), twin.step(number).item()
    x, labels = run.batch(7)
    labels[5] = 3
    with pytest.raises(tw.IndexOutOfRange, match="labels from 0 to 2"):
        loss = run.descend(x, labels) if how == "call by call" else run.compiled(x, labels)
        if how == "read late":
            run.session.flush()
        loss.item()
    assert run.bits() == twin.bits() and len(run.bits()) == 9
    run.session.seed(5), twin.session.seed(5)
    assert run.step(8).item() == twin.step(8).item() and run.bits() == twin.bits()


@pytest.mark.parametrize("loads_first", [False, True])
def test_a_run_resumes_bit_for_bit_on_a_restarted_server(tmp_path, loads_first):
    path = tmp_path / "run.safetensors"
    with EmbeddedServer() as server, tw.connect(server.url, token=server.token, engine="cpu") as session:
        run = Run(session)
        for number in range(3):
            run.step(number)
        session.save(path)
        expected = [run.step(number).item() for number in range(3, 6)], run.bits()
    with EmbeddedServer() as server, tw.connect(server.url, token=server.token, engine="cpu") as session:
        run = Run(session)
        session.load(path)
        if loads_first:
            with pytest.raises(tw.InvalidArguments, match="resume=True"):
                tw.optim.AdamW(run.weights)
            run.optimizer = tw.optim.AdamW(run.weights, resume=True)
        assert ([run.step(number).item() for number in range(3, 6)], run.bits()) == expected


def test_an_async_session_trains_alike(server, session):
    async def train():
        async with tw.connect_async(server.url, token=server.token, engine="cpu") as own:
            w = await own.upload([1.0, -2.0])
            optimizer = tw.optim.Adam(w, 0.1)

            def descend(x):
                loss, gradient = tw.value_and_grad(lambda w: ((w * x) ** 2).sum())(w)
                optimizer.step(gradient)
                return loss

            x, step = np.array([1.0, 3.0]), own.compile(descend)
            losses = [descend(x), await step(x), await step(x)]
            with pytest.raises(TypeError, match="await"):
                float(losses[0])
            return [await loss.item() for loss in losses]

    expected = [1 + 9 * 4, 0.81 + 9 * 1.9**2, 0.8004**2 + 9 * 1.8002**2]
    assert asyncio.run(train()) == pytest.approx(expected, rel=1e-4)


def test_more_tensors_than_one_primitive_takes(session, monkeypatch):
    monkeypatch.setattr(tw.optim, "MAX_TENSORS", 2)
    params = [session.upload(float(number)) for number in range(5)]
    tw.optim.Adam(params, 0.5).step([np.float32(1)] * 4 + [session.upload(-1.0)])
    assert session.fetch(*params) == pytest.approx([-0.5, 0.5, 1.5, 2.5, 4.5])


def test_what_an_optimizer_refuses(session):
    w = session.upload([1.0, 2.0])
    optimizer = tw.optim.SGD({"w": w})
    for words, call in [
        (r"params\['n'\] is <Tensor \[1\] s64", lambda: tw.optim.SGD({"n": session.upload([1])})),
        ("params is {}", lambda: tw.optim.SGD({})),
        ("momentum above 0", lambda: tw.optim.SGD(w, nesterov=True)),
        ("number from 0", lambda: tw.optim.Adam(w, float("nan"))),
        ("have names", lambda: tw.optim.Adam(w, resume=True)),
        (r"gradients\['v'\] has no parameter", lambda: optimizer.step({"v": w, "w": w})),
        (r"params\['w'\] is \[2\]", lambda: optimizer.step({"w": w[:1]})),
        ("would happen once", session.compile(lambda: tw.optim.Adam(w))),
        ("between calls", session.compile(lambda: setattr(optimizer, "learning_rate", 1))),
    ]:
        with pytest.raises(tw.InvalidArguments, match=words):
            call()
