"""Folders whose tokenizer files disagree, against Transformers."""

import itertools
import json
from functools import partial

import openai
import pytest
import tokenizers
import transformers as hf
from tokenizers import normalizers

from tensorwire_service.generation.tokenizer import Tokenizer

from .helpers import save_decoder, serving

TEXTS = ["The fox", " a ab", "a</s>a <s> b", "Café<tool> a<|end|> the<|endoftext|>"]
ADDED = {
    "261": {"content": "<|endoftext|>", "special": True},
    "263": {"content": "<|end|>"},
    "262": {"content": "<tool>", "rstrip": True},
}


def byte_level():
    own = tokenizers.ByteLevelBPETokenizer()
    own.train_from_iterator(["the fox"], 262, 1, show_progress=False)
    own.add_special_tokens([tokenizers.AddedToken("<|endoftext|>", normalized=True)])
    return own


def old_sentencepiece():
    words = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(dict(zip(words, itertools.count())), [("▁", "a")], byte_fallback=True)
    own = tokenizers.Tokenizer(model)
    own.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    own.add_special_tokens(words[:3])
    return own


def word_piece():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "fox", "cafe", "Café", "a"]
    return tokenizers.BertWordPieceTokenizer(dict(zip(words, itertools.count())))


@pytest.mark.parametrize(
    ("make", "kind", "config", "files"),
    [
        (byte_level, "GPT2", {"add_prefix_space": True}, {}),
        (
            byte_level,
            "GPT2",
            {"added_tokens_decoder": ADDED},
            {},
        ),
        (byte_level, "GPT2", {"eos_token": "<|end|>"}, {"added_tokens": {"<tool>": 262, "<|end|>": 263}}),
        (byte_level, "GPT2", {"eos_token": "<|endoftext|>"}, {"special_tokens_map": {"eos_token": "<|end|>"}}),
        (old_sentencepiece, "Llama", {"legacy": False, "eos_token": "</s>"}, {}),
        (old_sentencepiece, "Llama", {"legacy": True, "eos_token": "</s>"}, {}),
        (old_sentencepiece, "Llama", {"legacy": False, "eos_token": "</s>"}, {"config": {"model_type": "mistral"}}),
        (byte_level, "GPT2", {"split_special_tokens": True}, {}),
        (byte_level, "Llama", {"add_prefix_space": True}, {"config": {"model_type": "mistral"}}),
        (word_piece, "Bert", {"do_lower_case": False}, {}),
    ],
)
def test_texts_encode_as_in_transformers(tmp_path, make, kind, config, files):
    make().save(str(tmp_path / "tokenizer.json"))
    for name, fields in (files | {"tokenizer_config": config | {"tokenizer_class": f"{kind}Tokenizer"}}).items():
        (tmp_path / f"{name}.json").write_text(json.dumps(fields))
    ours, theirs = Tokenizer(tmp_path), hf.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode(TEXTS) == theirs(TEXTS)["input_ids"]
    assert ours.special_tokens.get("eos_token") == theirs.eos_token
    (escaped,) = ours.encode([ours.escaped("".join(theirs.all_special_tokens))], adds_special=False)
    assert set(escaped) & set(theirs.all_special_ids) <= {theirs.unk_token_id} - {theirs.bos_token_id}


def test_a_special_token_that_cannot_be_hidden_is_refused(tmp_path):
    own = old_sentencepiece()
    own.add_tokens([tokenizers.AddedToken("<|end|>", special=True, normalized=True)])
    save_decoder(folder := tmp_path / "model", "mistral")
    own.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    with serving(tmp_path) as client:
        chat = partial(client.chat.completions.create, model="model", max_tokens=1)
        assert chat(messages=[{"role": "user", "content": "a <|en d|>"}]).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match="spells the special token"):
            chat(messages=[{"role": "user", "content": "a <|end|>"}])
