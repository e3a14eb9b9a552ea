"""Pretrained models against local PyTorch. It downloads 1.4 GB from Hugging Face, and needs `pip install timm`.

pytest -s tests/sdk/torch/check_pretrained.py
"""

import copy
import time

import pytest
import torch
import torch.nn.functional as F
import transformers

import tensorwire.torch as twt
from tests.sdk.torch.comparing import called, error, local_step, trainer_for

pytestmark = pytest.mark.timeout(3600)

TOLERANCE = 1e-4
STEPS = 20
DISTILBERT = "distilbert/distilbert-base-uncased"
OPENINGS = ["The film was", "I thought that the whole second act was", "Frankly, the plot is", "It is"]
VERDICTS = [["dull.", "a long and tedious mess that never finds its feet."], ["great.", "warm, funny and well made."]]


def resnet18(**options):
    import timm

    return timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, **options)


def pictures(count, side):
    """Smooth, as photographs are."""
    return F.interpolate(torch.randn(count, 3, 14, 14), (side, side), mode="bicubic")


def reviews(tokenizer, count):
    labels = torch.randint(2, (count,))
    texts = [f"{OPENINGS[torch.randint(4, ())]} {VERDICTS[label][torch.randint(2, ())]}" for label in labels]
    return dict(tokenizer(texts, padding=True, return_tensors="pt")), labels


def of_images(name):
    model = (
        resnet18() if name.startswith("timm") else transformers.AutoModelForImageClassification.from_pretrained(name)
    )
    return model, [(pictures(count, 224),) for count in (2, 3)]


def of_text(name):
    kind = transformers.AutoModelForMaskedLM if name == DISTILBERT else transformers.AutoModelForCausalLM
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return kind.from_pretrained(name, dtype=torch.float32), [reviews(tokenizer, count)[0] for count in (2, 5)]


MODELS = {
    "timm/resnet18.a1_in1k": of_images,
    "microsoft/resnet-50": of_images,
    "google/vit-base-patch16-224": of_images,
    DISTILBERT: of_text,
    "distilbert/distilgpt2": of_text,
    "HuggingFaceTB/SmolLM2-135M-Instruct": of_text,
}


def logits(output):
    return getattr(output, "logits", output)


@pytest.mark.parametrize("name", MODELS)
def test_outputs(connect, engine_name, name):
    model, batches = MODELS[name](name)
    start = time.process_time()
    remote = twt.load(connect(engine=engine_name), model.eval(), batches[0])
    seconds = time.process_time() - start
    worst = max(error(logits(called(remote, inputs)), logits(called(model, inputs))) for inputs in batches)
    print(f"\n{name} on {engine_name}: error {worst:.1e}, loaded in {seconds:.0f} s of CPU time")
    assert worst <= TOLERANCE


def resnet18_run():
    """A ReLU that rounding tips over changes a gradient, so at higher rates even two runs of PyTorch drift apart."""

    def optimizer(model):
        *body, weight, bias = model.parameters()
        return torch.optim.SGD([{"params": body, "lr": 1e-5}, {"params": [weight, bias]}], 1e-2, momentum=0.9)

    model, patterns, labels = resnet18(num_classes=4), pictures(4, 64), torch.randint(4, (STEPS, 8))
    return model, F.cross_entropy, optimizer, [(patterns[own] + 0.3 * pictures(8, 64), own) for own in labels], 1e-3


def distilbert_run():
    dropouts = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, **dropouts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    batches = [batch | {"labels": labels} for batch, labels in (reviews(tokenizer, 4) for _ in range(STEPS))]
    assert len({batch["input_ids"].shape for batch in batches}) > 3
    return model, None, lambda model: torch.optim.AdamW(model.parameters(), 2e-5), batches, TOLERANCE


@pytest.mark.parametrize("run", [resnet18_run, distilbert_run])
def test_fine_tuning(connect, engine_name, run):
    model, loss_fn, optimizer, batches, tolerance = run()
    twin = copy.deepcopy(model.train())
    trainer = trainer_for(connect(engine=engine_name), model, loss_fn, optimizer(model), batches[0])
    ours = torch.stack([called(trainer.step, batch) for batch in batches])
    local = optimizer(twin)
    theirs = torch.stack([local_step(twin, loss_fn, local, batch) for batch in batches])
    print(f"\n{run.__name__} on {engine_name}: loss {ours[0]:.4f} to {ours[-1]:.4f}, error {error(ours, theirs):.1e}")
    assert ours[-5:].mean() < ours[:5].mean()
    assert error(ours, theirs) <= tolerance
