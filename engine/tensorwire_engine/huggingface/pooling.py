"""How a sentence-transformers folder turns the hidden states of a text into one vector."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import Field, PositiveInt

from ..core.errors import InvalidArguments, Unimplemented, brief
from ..programs import functions as F
from ..programs.builder import Symbol
from .checkpoint import Checkpoint
from .files import Config, read_json, read_object
from .network import Network

ConfigT = TypeVar("ConfigT", bound=Config)
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_SMALLEST_NORM = 1e-12
_ACTIVATIONS: dict[str, Callable[[Symbol], Symbol]] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.Tanh": F.tanh,
    "torch.nn.modules.activation.ReLU": F.relu,
    "torch.nn.modules.activation.GELU": F.gelu,
    "torch.nn.modules.activation.Sigmoid": F.sigmoid,
}


class _PoolingConfig(Config):
    harmless = "(word_)?embedding_dimension"

    pooling_mode: Annotated[list[Mode], Field(min_length=1)]
    include_prompt: bool = True


class _Module(Config):
    """One that follows the pooling."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Normalize(_Module):
    def __call__(self, net: Network, name: str, x: Symbol) -> Symbol:
        return F.divide(x, F.maximum(F.norm(x, 1, keepdims=True), _SMALLEST_NORM))


class _Dense(_Module):
    harmless = "in_features"

    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"

    def __call__(self, net: Network, name: str, x: Symbol) -> Symbol:
        if not (activation := _ACTIVATIONS.get(self.activation_function)):
            raise Unimplemented(f"Dense: the activation_function {brief(self.activation_function)} is not implemented")
        return activation(net.linear(x, {f"{name}.linear": self.out_features}, bias=self.bias))


_MODULES: dict[str, type[_Dense | _Normalize]] = {"Dense": _Dense, "Normalize": _Normalize}


class _TransformerConfig(Config):
    harmless = "unpad_inputs"

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[Literal["text"], Any] | None = None
    """With `message` in it, texts would go through a chat template."""
    module_output_name: Literal["token_embeddings"] = "token_embeddings"


class _ModelConfig(Config):
    harmless = "__version__|similarity_fn_name"

    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class Pooling:
    def __init__(self, folder: Path) -> None:
        if not (folder / "modules.json").exists():
            raise InvalidArguments(
                "there is no modules.json, in which sentence-transformers says how to pool the tokens"
            )
        match _modules(read_json(folder / "modules.json")):
            case [("Transformer", ""), ("Pooling", path), *rest] if all(kind in _MODULES for kind, _ in rest):
                pooling = _PoolingConfig.parse(_with_modes(read_object(folder / path / "config.json")), "pooling")
            case modules:
                rule = "it needs a Transformer in the folder itself, a Pooling, and then only Dense and Normalize"
                raise Unimplemented(f"modules.json: {rule}; got {brief(modules)}")
        model = _read(_ModelConfig, folder, "config_sentence_transformers.json")
        transformer = _read(_TransformerConfig, folder, "sentence_bert_config.json")
        self.max_length, self._lowers_case = transformer.max_seq_length, transformer.do_lower_case
        self._folder, self._modes, self._size = folder, pooling.pooling_mode, model.truncate_dim
        self._modules = [(path, _read(_MODULES[kind], folder, str(Path(path, "config.json")))) for kind, path in rest]
        self._prompt = (model.prompts or {}).get(model.default_prompt_name or "") or ""
        if self._prompt and not pooling.include_prompt:
            raise Unimplemented("pooling: include_prompt must be true for a model with a default_prompt_name")

    def add_weights(self, checkpoint: Checkpoint) -> None:
        for index, (path, module) in enumerate(self._modules):
            if isinstance(module, _Dense):
                checkpoint.include(self._folder / path, "model", partial("module{}.{}".format, index))

    def prepared(self, text: str) -> str:
        """The text as the tokenizer gets it."""
        return (self._prompt + text).lower() if self._lowers_case else self._prompt + text

    def __call__(self, net: Network, hidden: Symbol, is_token: Symbol) -> Symbol:
        vectors = F.concat([_pooled(mode, hidden, F.unsqueeze(is_token, 2)) for mode in self._modes], axis=1)
        for index, (_, module) in enumerate(self._modules):
            vectors = module(net, f"module{index}", vectors)
        return F.index(vectors, (slice(None), slice(self._size)))


def _pooled(mode: Mode, hidden: Symbol, is_token: Symbol) -> Symbol:
    if mode == "cls":
        return F.index(hidden, (slice(None), 0))
    if mode == "max":
        return F.max(F.where(is_token, hidden, -float("inf")), 1)
    weights = F.widened(is_token)
    if mode == "weightedmean":
        weights = F.multiply(weights, F.cumsum(weights, 1))
    elif mode == "lasttoken":
        weights = F.multiply(weights, F.equal(F.cumsum(weights, 1), F.sum(weights, 1, keepdims=True)))
    total, count = F.sum(F.where(is_token, F.multiply(hidden, weights), 0.0), 1), F.sum(weights, 1)
    return F.divide(total, F.sqrt(count) if mode == "mean_sqrt_len_tokens" else count)


def _read(kind: type[ConfigT], folder: Path, name: str) -> ConfigT:
    return kind.parse(read_object(folder / name, optional=True), name)


def _modules(listed: Any) -> list[tuple[str, str]]:
    """Each module's class and folder. Classes of other packages keep their whole names."""
    try:
        pairs = [(str(module["type"]), Path(module["path"]).name) for module in listed]
    except (TypeError, KeyError):
        raise InvalidArguments("modules.json needs a list of modules, each with a type and a path") from None
    return [(own.rpartition(".")[2] if own.startswith("sentence_transformers.") else own, path) for own, path in pairs]


def _with_modes(fields: dict[str, Any]) -> dict[str, Any]:
    """Older versions save a flag for each mode."""
    flagged = [mode for flag, mode in zip(_FLAGS, get_args(Mode), strict=True) if fields.pop(f"pooling_mode_{flag}", 0)]
    modes = fields.get("pooling_mode", flagged)
    return fields | {"pooling_mode": [modes] if isinstance(modes, str) else modes}
