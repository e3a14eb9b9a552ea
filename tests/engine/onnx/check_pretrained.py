"""A real export against ONNX Runtime, on both engines. It downloads about 110 MB.

pytest -s tests/engine/onnx/check_pretrained.py
"""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from .models import kinds, reference

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["Weights go up once.", "A short one", "Each new length builds a program of its own, and the next is a hit."]


def tokenized(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(own, field) for own in encodings]) for name, field in fields.items()}


# A quantized activation that rounds the other way moves by 1/255 of its range, and the later layers follow it.
@pytest.mark.parametrize(("file", "tolerance"), [("model.onnx", 1e-4), ("model_quantized.onnx", 0.1)])
def test_minilm_matches_onnx_runtime(any_session, file, tolerance):
    path = hf_hub_download(REPOSITORY, f"onnx/{file}")
    model = any_session.load_onnx(path)
    for inputs in (tokenized(TEXTS), tokenized(TEXTS[:1])):
        got, expected = model(inputs)["last_hidden_state"].numpy(), reference(path, inputs)["last_hidden_state"]
        error = np.abs(got - expected).max() / np.abs(expected).max()
        print(f"{file} on {any_session.engine}, dims {list(got.shape)}: {error:.1e}")
        assert error < tolerance
    found = kinds(path, inputs)
    assert [found.count(kind) for kind in ("attention", "layer_normalization", "gelu_erf")] == [6, 13, 6]
