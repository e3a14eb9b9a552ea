"""What a model family must provide. A family is the class of its `config.json`, with the methods that write its ops."""

from __future__ import annotations

import re
from abc import abstractmethod
from typing import ClassVar, Literal, NamedTuple

from pydantic import NonNegativeInt

from ..programs.builder import Symbol
from .files import Config
from .network import Network
from .step import Step


class Family(Config):
    harmless = (
        r"_.*|.*_version|.*_token_id|.*(dropout|pdrop).*|model_type|architectures|initializer_range|use_cache|"
        r"gradient_checkpointing|id2label|label2id|task_specific_params|transformers\.js_config|unsloth_.*|"
        r"return_dict|output_past|chunk_size_feed_forward|tie_word_embeddings|tokenizer_class|"
        # Older versions of Transformers saved the defaults of `generate` here.
        r"(max|min)_length|temperature|top_[kp]|typical_p|do_sample|num_(beams|beam_groups|return_sequences)|"
        r".*_penalty|.*no_repeat_ngram_size"
    )
    prefix: ClassVar[str]
    """What a task's class, such as `LlamaForCausalLM`, puts before the names of the base model's tensors."""
    spare_tensors: ClassVar[str]
    """A regular expression for the tensors that checkpoints may have, and that inference does not need."""

    dtype: str | None = None
    torch_dtype: str | None = None

    @classmethod
    def tensor_name(cls, stored: str) -> str:
        name = stored.removeprefix(cls.prefix)
        return re.sub(r"Norm\.(gamma|beta)$", lambda old: "Norm.weight" if old[1] == "gamma" else "Norm.bias", name)

    @property
    @abstractmethod
    def context_length(self) -> int: ...


class CacheShape(NamedTuple):
    layers: int
    heads: int
    width: int


class Decoder(Family):
    """A model that predicts the next token."""

    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    vocab_size: int
    is_causal: Literal[True] | None = None

    @property
    @abstractmethod
    def cache_shape(self) -> CacheShape: ...

    @abstractmethod
    def forward(self, net: Network, step: Step) -> Symbol:
        """The hidden states of the step's tokens, after the last layer."""

    @abstractmethod
    def logits(self, net: Network, hidden: Symbol) -> Symbol: ...


class Encoder(Family):
    vocab_size: int

    @abstractmethod
    def forward(self, net: Network, tokens: Symbol, is_token: Symbol) -> Symbol:
        """The hidden states of `[sequences, length]` tokens. Each sequence's padding comes after it."""
