"""Reads `tokenizer.json`, and applies what the folder's other files say, as Transformers does. They may disagree."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.huggingface.families import CONFIG_FILE
from tensorwire_engine.huggingface.files import read_object

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BERT_KEYS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")


def read_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The tokenizer, and its config."""
    text = (folder / "tokenizer.json").read_bytes()
    try:
        own = tokenizers.Tokenizer.from_buffer(text)
    except Exception as error:  # the library raises nothing narrower
        raise InvalidArguments(f"tokenizer.json cannot be read: {error}") from None
    own.no_padding()
    own.no_truncation()
    config = read_object(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" not in config:
        config |= read_object(folder / "special_tokens_map.json", optional=True)
        ids, known = read_object(folder / "added_tokens.json", optional=True), own.get_added_tokens_decoder()
        config["added_tokens_decoder"] = {id: {"content": token} for token, id in ids.items() if id not in known}
    family = str(read_object(folder / CONFIG_FILE, optional=True).get("model_type"))
    # For these families, Transformers ignores the class that the folder names.
    kind = family if family in ("mistral", "qwen2") else str(config.get("tokenizer_class") or family).lower()
    if kind.startswith("gpt2"):
        config = _GPT2_TOKENS | config
    own.encode_special_tokens = bool(config.get("split_special_tokens"))
    _configure(own, config, kind)
    _add_tokens(own, config)
    return own, config


def named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Such as `eos_token`."""
    extra = config.get("extra_special_tokens")
    named = config | extra if isinstance(extra, dict) else config
    return {key: text for key, own in named.items() if key.endswith("_token") and (text := _content(own))}


def _configure(own: tokenizers.Tokenizer, config: dict[str, Any], kind: str) -> None:
    adds_space = config.get("add_prefix_space")
    if isinstance(own.normalizer, normalizers.BertNormalizer):
        for key in _BERT_KEYS.keys() & config.keys():
            setattr(own.normalizer, _BERT_KEYS[key], config[key])
    elif isinstance(own.pre_tokenizer, pre_tokenizers.ByteLevel):
        if adds_space is not None and not kind.startswith(("llama", "mistral", "pretrained", "tokenizersbackend")):
            own.pre_tokenizer.add_prefix_space = adds_space
    elif kind.startswith("llamatokenizer") and getattr(own.model, "byte_fallback", False):
        # Older files put a space after every special token, whatever `legacy` says.
        scheme = "never" if adds_space is False else "always" if config.get("legacy") else "first"
        own.normalizer, own.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def _add_tokens(own: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    listed = [config.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
    special = [*named_tokens(config).values(), *(_content(t) for some in listed if type(some) is list for t in some)]
    known = own.get_added_tokens_decoder()
    for id, fields in sorted((int(id), fields) for id, fields in config["added_tokens_decoder"].items()):
        flags = {"special": fields["content"] in special} | {key: fields[key] for key in _FLAGS if key in fields}
        if (token := AddedToken(fields["content"], **flags)) != known.get(id):
            own.add_tokens([token])
        if (found := own.token_to_id(token.content)) != id:
            raise InvalidArguments(f"the added token {brief(token.content)} is {id}, but {found} by tokenizer.json")
    added = {token.content for token in own.get_added_tokens_decoder().values()}
    own.add_special_tokens([token for token in dict.fromkeys(special) if token and token not in added])


def _content(token: object) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
