"""Small models of the common kinds."""

import torch
import torch.nn.functional as F
from torch import nn


def conv_norm(inputs, outputs, kernel=3, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(conv_norm(inputs, outputs, 3, stride), nn.ReLU(True), conv_norm(outputs, outputs))
        self.skip = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.body(x)
        out += self.skip(x)
        return out.relu_()


def resnet():
    stem = [conv_norm(3, 8, 5, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, Residual(8, 16, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))


class MobileUNet(nn.Module):
    """Down through an inverted residual with squeeze and excitation, and up in both of the usual ways."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU6(True))
        self.down = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Hardswish(True), conv_norm(8, 8, 3, 2, groups=8))
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.up, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(16, 5, 1)

    def forward(self, x):
        near = self.stem(x)
        far = self.down(near)
        far = far * self.excite(far)
        return self.head(torch.cat([near, self.up(far), F.interpolate(far, near.shape[2:], mode="bilinear")], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, proj_size=3)
        self.gru, self.rnn = nn.GRU(6, 4, bidirectional=True), nn.RNN(8, 5, bias=False, nonlinearity="relu")

    def forward(self, tokens):
        steps, (_, cell) = self.lstm(self.embedding(tokens))
        return self.rnn(self.gru(steps.transpose(0, 1))[0])[1][0] + cell[1] * cell[2]


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def points(count=5):
    return torch.randn(count, 4), torch.randint(3, (count,))


def images(count, side=16):
    return torch.randn(count, 3, side, side), torch.randint(5, (count,))


def text(count, length, labels=None):
    """Ragged, as from a tokenizer."""
    mask = (torch.arange(length) < torch.randint(1, length + 1, (count, 1))).long()
    batch = {"input_ids": torch.randint(1, 50, (count, length)) * mask, "attention_mask": mask}
    if labels == "tokens":
        return batch | {"labels": batch["input_ids"].masked_fill(mask == 0, -100)}
    return batch | {"labels": torch.randint(2, (count,))} if labels else batch


def bert(dropout=0.0):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return BertForSequenceClassification(BertConfig(vocab_size=50, initializer_range=0.2, **sizes, **dropouts))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, initializer_range=0.2, **sizes)).eval()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=50, intermediate_size=32, initializer_range=0.2, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config)
