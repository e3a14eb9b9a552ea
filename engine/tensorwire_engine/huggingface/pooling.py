"""How a sentence-transformers folder turns the hidden states of a text into one vector."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt

from ..core.errors import InvalidArguments, Unimplemented, brief
from ..programs import functions as F
from ..programs.builder import Symbol
from .files import Config, read_json, read_object

_FLAGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max"}
_SMALLEST_NORM = 1e-12


class _PoolingConfig(Config):
    harmless = "(word_)?embedding_dimension|include_prompt"

    pooling_mode: Literal["cls", "mean", "max"]


class _TransformerConfig(Config):
    harmless = "unpad_inputs"

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[Literal["text"], Any] | None = None
    """With `message` in it, texts would go through a chat template."""
    module_output_name: Literal["token_embeddings"] = "token_embeddings"


class _ModelConfig(Config):
    harmless = "__version__|prompts|similarity_fn_name"

    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"


class Pooling(NamedTuple):
    mode: str
    normalizes: bool
    max_length: int | None
    lowers_case: bool

    @classmethod
    def read(cls, folder: Path) -> Pooling:
        if not (folder / "modules.json").exists():
            raise InvalidArguments(
                "there is no modules.json, in which sentence-transformers says how to pool the tokens"
            )
        match _modules(read_json(folder / "modules.json")):
            case [("Transformer", ""), ("Pooling", path), *rest] if [kind for kind, _ in rest] in ([], ["Normalize"]):
                pooling = _PoolingConfig.parse(_with_mode(read_object(folder / path / "config.json")), "pooling")
            case modules:
                rule = "it needs a Transformer in the folder itself, a Pooling, and at most a Normalize"
                raise Unimplemented(f"modules.json: {rule}; got {brief(modules)}")
        name = "config_sentence_transformers.json"
        _ModelConfig.parse(read_object(folder / name, optional=True), name)
        name = "sentence_bert_config.json"
        transformer = _TransformerConfig.parse(read_object(folder / name, optional=True), name)
        return cls(pooling.pooling_mode, bool(rest), transformer.max_seq_length, transformer.do_lower_case)

    def __call__(self, hidden: Symbol, is_token: Symbol) -> Symbol:
        is_token = F.unsqueeze(is_token, 2)
        if self.mode == "cls":
            pooled = F.index(hidden, (slice(None), 0))
        elif self.mode == "max":
            pooled = F.max(F.where(is_token, hidden, -float("inf")), 1)
        else:
            pooled = F.divide(F.sum(F.where(is_token, hidden, 0.0), 1), F.sum(F.widened(is_token), 1))
        if not self.normalizes:
            return pooled
        return F.divide(pooled, F.maximum(F.norm(pooled, 1, keepdims=True), _SMALLEST_NORM))


def _modules(listed: Any) -> list[tuple[str, str]]:
    """Each module's class and folder. Classes of other packages keep their whole names."""
    try:
        pairs = [(str(module["type"]), Path(module["path"]).name) for module in listed]
    except (TypeError, KeyError):
        raise InvalidArguments("modules.json needs a list of modules, each with a type and a path") from None
    return [(own.rpartition(".")[2] if own.startswith("sentence_transformers.") else own, path) for own, path in pairs]


def _with_mode(fields: dict[str, Any]) -> dict[str, Any]:
    """Older versions save a flag for each mode."""
    modes = "+".join(mode for flag, mode in _FLAGS.items() if fields.pop(flag, False))
    return {"pooling_mode": modes} | fields
