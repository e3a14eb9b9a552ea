"""Published models, downloaded from the Hugging Face Hub."""

import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

from .helpers import at_once, complete, serving, text_of

pytestmark = pytest.mark.exhaustive

TOPICS = ["the sea", "prime numbers", "naïve café owners 🙂", "why the sky is blue, at length and for a child of five"]
PROMPTS = [f"{opening} {topic}" for topic in TOPICS for opening in ("Tell me about", "A poem on", "Q:", "I dislike")]


def download(folder, name):
    patterns = ["*.json", "model.safetensors"]
    (folder / "model").symlink_to(
        snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "coreml/*"])
    )
    return folder / "model"


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_greedy_text_is_that_of_transformers_alone_and_among_others(tmp_path, name):
    path = download(tmp_path, name)
    (served := tmp_path / "served/model").mkdir(parents=True)
    for file in path.iterdir():
        (served / file.name).symlink_to(file)
    (served / "generation.toml").write_text('dtype = "f32"')
    tokenizer = hf.AutoTokenizer.from_pretrained(path, padding_side="left", clean_up_tokenization_spaces=False)
    tokenizer.pad_token = tokenizer.eos_token
    model, inputs = (
        hf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32),
        tokenizer(PROMPTS, padding=True, return_tensors="pt"),
    )
    tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    wanted = tokenizer.batch_decode(tokens[:, -64:], skip_special_tokens=True)
    with serving(served.parent) as client:

        def text(prompt):
            return text_of(complete(client, "model", prompt, 64, {"ignore_eos": False}))

        assert text(PROMPTS[0]) == wanted[0]
        assert at_once(text, PROMPTS) == wanted


@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_vectors_are_those_of_sentence_transformers(tmp_path, name):
    from sentence_transformers import SentenceTransformer

    wanted = SentenceTransformer(str(download(tmp_path, f"sentence-transformers/{name}"))).encode(PROMPTS)
    with serving(tmp_path) as client:
        found = [own.embedding for own in client.embeddings.create(model="model", input=PROMPTS).data]
    np.testing.assert_allclose(found, wanted, atol=1e-5)
