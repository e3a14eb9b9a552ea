"""Whole models against local PyTorch, and the programs that they become."""

import copy
from collections import Counter

import httpx
import pytest
import torch
import torch.nn.functional as F

import tensorwire.torch as twt
from tests.sdk.torch import models
from tests.sdk.torch.comparing import assert_close, check_outputs, check_training, error, local_step

pytestmark = pytest.mark.slow


@pytest.fixture
def steps_of(server):
    """The descriptors that the server runs for a session's latest program."""

    def steps_of(session):
        url = f"{server.url}/v1/primitives/{list(session._built.values())[-1].id}"
        answer = httpx.get(url, headers={"Authorization": f"Bearer {server.token}"}, trust_env=False)
        return [step["descriptor"] for step in answer.json()["plan"]["steps"]]

    return steps_of


def kinds(steps):
    return Counter(step["kind"] for step in steps)


def test_resnet_trains_with_a_smaller_last_batch(session, exports, steps_of, tmp_path):
    model = models.resnet()
    trainer = check_training(session, model, F.cross_entropy, [models.images(count) for count in (4, 4, 3)])
    assert len(exports) == 1
    assert kinds(steps_of(session))["eltwise"] == 0  # batch norm has taken in each ReLU

    model.load_state_dict(trainer.state_dict())
    trainer.save(tmp_path / "run")
    trainer.step(*models.images(4))
    trainer.resume(tmp_path / "run")
    images, _ = models.images(2)
    assert_close(trainer.predict(images), model.eval()(images))
    assert kinds(steps_of(session)) == {"convolution": 4, "pooling": 2, "inner_product": 1}


@pytest.mark.opencl
def test_bert_trains_on_ragged_lengths(connect, exports):
    batches = [models.text(count, length, "classes") for count, length in ((4, 7), (3, 12), (4, 7))]
    check_training(connect(engine="opencl"), models.bert(), None, batches, max_grad_norm=1.0)
    assert len(exports) == 1


def test_bert_is_a_few_fused_steps(session, steps_of):
    _remote = check_outputs(session, models.bert().eval(), models.text(3, 7))  # it holds the program
    steps = steps_of(session)
    assert [step["mask"]["dims"] for step in steps if step["kind"] == "attention"] == [[3, 1, 1, 7]]
    layer = steps[next(place for place, step in enumerate(steps) if step["kind"] == "attention") + 1 :]
    assert kinds(layer) == {"inner_product": 5, "layer_normalization": 2}


def test_gpt2_has_causal_attention_and_a_fused_gelu(session, steps_of):
    model, batch = models.gpt2(), models.text(2, 6)
    remote = twt.load(session, model, batch, outputs="logits")
    assert_close(remote(**batch), model(**batch).logits)
    steps = steps_of(session)
    assert [(step["causal"], step["mask"]["dims"]) for step in steps if "query" in step] == [(True, [2, 1, 1, 6])]
    assert not {"eltwise", "binary"} & kinds(steps[[step["kind"] for step in steps].index("attention") :]).keys()
    assert model.config.use_cache


def test_llama_trains_with_tied_weights_and_shared_heads(session, exports, steps_of):
    trainer = check_training(session, models.llama(), None, [models.text(3, n, "tokens") for n in (9, 5)])
    assert len(exports) == 1
    state = trainer.state_dict()
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    steps = steps_of(session)
    assert {step["key"]["dims"][1] for step in steps if "key" in step} == {2}
    assert sum(step.get("rms_norm", False) for step in steps) == 3 * 3  # backward is two sweeps


def test_mobile_unet_trains(session):
    batches = [(torch.randn(2, 3, 8, 12), torch.randint(5, (2, 8, 12))) for _ in range(2)]
    check_training(session, models.MobileUNet(), F.cross_entropy, batches)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_train_at_any_length(session, exports):
    batches = [(torch.randint(50, dims), torch.randint(5, dims[:1])) for dims in ((3, 4), (2, 6))]
    check_training(session, models.Recurrent(), F.cross_entropy, batches)
    assert len(exports) == 1


def test_bfloat16_runs_the_products_narrow_and_keeps_the_weights_wide(session, steps_of):
    model, (images, labels) = models.resnet(), models.images(8)
    narrow = session.upload(images, dtype="bf16")
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    trainer = twt.Trainer(session, model, F.cross_entropy, optimizer, narrow, labels, dtype=torch.bfloat16)
    assert {step["weights"].get("dtype") for step in steps_of(session) if step["kind"] == "convolution"} == {"bf16"}
    twin = copy.deepcopy(model)
    for _ in range(3):
        expected = local_step(twin, F.cross_entropy, torch.optim.SGD(twin.parameters(), 0.05), (images, labels))
        assert 0 < error(torch.tensor(float(trainer.step(narrow, labels))), expected) < 0.02
    assert trainer.state_dict()["0.0.weight"].dtype is torch.float32


@pytest.mark.parametrize(("dtype", "math_mode"), [(None, "strict"), (torch.bfloat16, "tf32")])
def test_only_mixed_precision_lets_a_recurrent_layer_multiply_in_tf32(session, steps_of, dtype, math_mode):
    model, x = torch.nn.LSTM(4, 8), torch.randn(5, 2, 4)
    with torch.no_grad():
        assert error(twt.load(session, model, x, dtype=dtype)(x)[0], model(x)[0]) < 2**-8
    assert [step.get("math_mode", "strict") for step in steps_of(session) if step["kind"] == "lstm"] == [math_mode]
