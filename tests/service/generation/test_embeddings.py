"""Embeddings, against sentence-transformers."""

import json

import numpy as np
import openai
import pytest
import torch
import transformers as hf

from .helpers import at_once, config_of, randomized, save_tokenizer, serving

TEXTS = ["the quick brown fox", "a", "jumps over the lazy dog, " * 5]


def save_encoder(folder, family, positions=64):
    model = randomized(hf.AutoModel.from_config(config_of(family, max_position_embeddings=positions, pad_token_id=1)))
    model.save_pretrained(folder)
    (folder / "generation.toml").write_text('engine = "cpu"')
    return model, save_tokenizer(folder, template=None)


def embed(client, texts, **options):
    return np.array([own.embedding for own in client.embeddings.create(model="model", input=texts, **options).data])


def test_vectors_are_the_normalized_means_of_berts_states(tmp_path):
    model, tokenizer = save_encoder(folder := tmp_path / "model", "bert")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    listed = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}')
    with torch.no_grad():
        means = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in TEXTS])
    with serving(tmp_path) as client:
        for options in ({}, {"encoding_format": "float"}):
            np.testing.assert_allclose(embed(client, TEXTS, **options), torch.nn.functional.normalize(means), atol=1e-5)
        counts = [1, 2, 1, 9, 1, 3]
        for count, found in zip(counts, at_once(lambda count: embed(client, TEXTS[1:] * count), counts), strict=True):
            np.testing.assert_allclose(found, torch.nn.functional.normalize(means)[1:].repeat(count, 1), atol=1e-5)
        with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 65 tokens"):
            embed(client, [[5], [5] * 65])
        with pytest.raises(openai.BadRequestError, match="32 dimensions"):
            embed(client, "a", dimensions=8)


MODES = ("weightedmean", "cls", "lasttoken", "mean_sqrt_len_tokens", "max")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "mode"),
    [("bert", MODES), ("roberta", "max"), ("xlm-roberta", "mean"), ("distilbert", "cls"), ("mpnet", "mean")],
)
def test_a_folder_that_sentence_transformers_saves_gives_its_vectors(tmp_path, family, mode):
    from sentence_transformers import SentenceTransformer, models

    save_encoder(plain := tmp_path / ".plain", family, 256)
    modules = [models.Transformer(str(plain)), pooling := models.Pooling(32, mode)]
    options = {}
    if family in ("bert", "distilbert"):
        dense = randomized(models.Dense(pooling.get_embedding_dimension(), 24))
        modules += [models.Normalize(), dense, models.Dense(24, 20, False, None), models.Normalize()]
        options = {"prompts": {"query": "the user: "}, "default_prompt_name": "query", "truncate_dim": 12}
    model = SentenceTransformer(modules=modules, device="cpu", **options)
    model.save(str(tmp_path / "model"), create_model_card=False)
    texts = [*TEXTS, "the quick fox " * 45]
    with serving(tmp_path) as client:
        np.testing.assert_allclose(embed(client, texts), model.encode(texts), atol=1e-5)
