"""What a model family must provide. A family is the class of its `config.json`, with the methods that write its ops."""

from __future__ import annotations

import re
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from ..programs.builder import Symbol
from .checkpoint import Checkpoint
from .files import Config
from .network import HEAD, Network
from .step import Step


class Family(Config):
    harmless = (
        r"_.*|.*_version|.*_token_ids?|.*(dropout|pdrop).*|model_type|architectures|initializer_range|use_cache|"
        r"gradient_checkpointing|id2label|label2id|task_specific_params|transformers\.js_config|unsloth_.*|"
        r"return_dict|output_past|chunk_size_feed_forward|tie_word_embeddings|tokenizer_class|"
        r"attn_implementation|output_(hidden_states|attentions)|num_labels|problem_type|finetuning_task|model_name|"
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

    embedding_layer: ClassVar[str]

    vocab_size: int
    tie_word_embeddings: bool = False
    is_causal: Literal[True] | None = None

    def checkpoint(self, folder: Path) -> Checkpoint:
        """A tied matrix may be saved under either of its names."""
        checkpoint, embedding = Checkpoint(folder, "model", self.tensor_name), f"{self.embedding_layer}.weight"
        if self.tie_word_embeddings and embedding not in checkpoint and HEAD in checkpoint:
            checkpoint.rename(HEAD, embedding)
        return checkpoint

    @property
    @abstractmethod
    def cache_shape(self) -> CacheShape: ...

    @abstractmethod
    def forward(self, net: Network, step: Step) -> Symbol:
        """The hidden states of the step's tokens, after the last layer."""

    def logits(self, net: Network, hidden: Symbol) -> Symbol:
        tied_to = self.embedding_layer if self.tie_word_embeddings else None
        return net.logits(self._final_norm(net, hidden), self.vocab_size, tied_to)

    @abstractmethod
    def _final_norm(self, net: Network, hidden: Symbol) -> Symbol: ...


class Encoder(Family):
    vocab_size: int

    @abstractmethod
    def forward(self, net: Network, tokens: Symbol, is_token: Symbol) -> Symbol:
        """The hidden states of `[sequences, length]` tokens. Each sequence's padding comes after it."""
