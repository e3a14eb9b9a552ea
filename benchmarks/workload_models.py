"""The whole models that `benchmarks.workloads` times. Weights are random, and dropout is each model's default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
import transformers


class Setup(NamedTuple):
    model: torch.nn.Module
    inputs: torch.Tensor
    target: torch.Tensor
    logits: Callable[[Any], torch.Tensor]
    """Picks what inference fetches from the model's result."""
    loss: Callable[[Any, torch.Tensor], torch.Tensor]

    @property
    def has_dropout(self) -> bool:
        return any(isinstance(own, torch.nn.Dropout) and own.p for own in self.model.modules())


class Workload(NamedTuple):
    trains: bool
    model: str
    shape: tuple[int, ...]
    """The batch size, and for text the length."""
    dtype: torch.dtype | None = torch.bfloat16
    """None is f32, with TF32 products allowed."""

    @property
    def name(self) -> str:
        size = "x".join(map(str, self.shape))
        return f"{'train' if self.trains else 'infer'}-{self.model}-{size}{'' if self.dtype else '-tf32'}"

    def set_up(self) -> Setup:
        torch.manual_seed(0)
        setup = _text(self.model, self.shape) if len(self.shape) == 2 else _vision(self.model, *self.shape)
        setup.model.train(self.trains)
        return setup


WORKLOADS = [
    Workload(False, "resnet50", (1,)),
    Workload(False, "bert", (1, 128)),
    Workload(False, "llama", (1, 512)),
    Workload(False, "resnet50", (64,)),
    Workload(False, "mobilenet_v3_large", (64,)),
    Workload(False, "vit_b_16", (64,)),
    Workload(True, "resnet50", (64,)),
    Workload(True, "resnet50", (32,), dtype=None),
    Workload(True, "efficientnet_b0", (64,)),
    Workload(True, "convnext_tiny", (32,)),
    Workload(True, "vit_b_16", (32,)),
    Workload(True, "bert", (32, 128)),
    Workload(True, "gpt2", (4, 1024)),
    Workload(True, "llama", (2, 1024)),
]


def parse(name: str) -> Workload:
    """The inverse of `Workload.name`. An image model may be any of torchvision's."""
    mode, model, size, *tf32 = name.split("-")
    return Workload(mode == "train", model, tuple(map(int, size.split("x"))), None if tf32 else torch.bfloat16)


def _vision(name: str, batch: int) -> Setup:
    model = torchvision.models.get_model(name)
    if name.startswith("vit"):  # its head starts as zeros, which would hide a wrong answer
        model.heads.head.reset_parameters()
    return Setup(
        model, torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,)), lambda out: out, F.cross_entropy
    )


def _text(name: str, shape: tuple[int, ...]) -> Setup:
    tokens = torch.randint(30_000, shape)
    if name in ("bert", "distilbert"):
        model = transformers.AutoModelForSequenceClassification.from_config(transformers.AutoConfig.for_model(name))
        return Setup(model, tokens, torch.randint(2, shape[:1]), lambda out: out.logits, _classification_loss)
    if name == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    else:
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=6, use_cache=False, **sizes))
    return Setup(model, tokens, tokens.roll(-1, 1), lambda out: out.logits[:, -1], _next_token_loss)


def _classification_loss(out: Any, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(out.logits, labels)


def _next_token_loss(out: Any, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(out.logits.flatten(0, 1), labels.flatten())
