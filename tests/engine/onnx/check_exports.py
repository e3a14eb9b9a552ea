"""Small random models of common families, as PyTorch exports them, against ONNX Runtime on other dims.

pytest tests/engine/onnx/check_exports.py
"""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn

from benchmarks.onnx_files import export_decoder

from .models import assert_close, assert_like_reference, kinds, reference

SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = {
    "bert": lambda: hf.BertModel(hf.BertConfig(**SIZES, attn_implementation="eager")),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**SIZES)),
    "gpt2": lambda: hf.GPT2Model(hf.GPT2Config(**SIZES, use_cache=False)),
    "llama": lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)),
}
IMAGES = {
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**SIZES, image_size=32, patch_size=8)),
    "resnet": lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])),
    "mobilenet": lambda: hf.MobileNetV2Model(hf.MobileNetV2Config(depth_multiplier=0.25, image_size=32)),
}


class FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def inputs_for(family, batch, length):
    if family in IMAGES:
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    mask = torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(3, 99, (batch, length)), "attention_mask": mask.long()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize("family", TEXT | IMAGES)
def test_an_export(any_session, tmp_path, family, opset):
    torch.manual_seed(0)
    path, example = tmp_path / "model.onnx", inputs_for(family, 2, 6)
    module = FirstOutput((TEXT | IMAGES)[family](), list(example)).eval()
    axes = dict.fromkeys(example, {0: "batch"} | ({1: "length"} if family in TEXT else {}))
    options = {"input_names": list(example), "dynamic_axes": axes, "opset_version": opset, "dynamo": False}
    torch.onnx.export(module, tuple(example.values()), path, **options)
    inputs = {name: tensor.numpy() for name, tensor in inputs_for(family, 3, 9).items()}
    assert_like_reference(any_session.load_onnx(path), path, inputs, 1e-4)
    found = kinds(path, inputs)
    assert "convolution" in found or (found.count("attention"), found.count("layer_normalization")) == (1, 3)


DECODERS = {
    "gpt2": hf.GPT2Config(**SIZES),
    "llama": hf.LlamaConfig(**SIZES, num_key_value_heads=2),
    "qwen3": hf.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=8),
    "opt": hf.OPTConfig(**SIZES, ffn_dim=64, word_embed_proj_dim=32),
    "neox": hf.GPTNeoXConfig(**SIZES),
    "gemma": hf.GemmaConfig(**SIZES, num_key_value_heads=1, head_dim=8),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", DECODERS)
def test_a_decoders_steps_share_a_program(any_session, tmp_path, family, attention):
    torch.manual_seed(0)
    path = tmp_path / "model.onnx"
    export_decoder(hf.AutoModelForCausalLM.from_config(DECODERS[family], attn_implementation=attention).eval(), path)
    model = any_session.load_onnx(path)
    _, heads, _, width = model.inputs["past.0.key"].dims
    ours = theirs = [np.zeros((2, heads, 0, width), np.float32)] * 2
    for total in range(5, 10):
        mask = np.int64(np.arange(total) >= [[0], [2]])
        inputs = [torch.randint(3, 99, (2, total - ours[0].shape[2])).numpy(), mask]
        got, *ours = model(*inputs, *ours).values()
        expected, *theirs = reference(path, dict(zip(model.inputs, [*inputs, *theirs], strict=True))).values()
        assert_close(got, expected, 1e-4)
    assert_close(ours[0], theirs[0], 1e-4)
    assert len(model._built) == 2
