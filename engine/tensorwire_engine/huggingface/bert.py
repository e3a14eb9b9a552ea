"""BERT, and the encoders that differ from it in details: DistilBERT, RoBERTa and MPNet."""

from __future__ import annotations

import re
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..core.dtypes import DType
from ..programs import functions as F
from ..programs.builder import Symbol
from .family import Encoder
from .network import Activation, Network, activate


class Bert(Encoder):
    harmless = Encoder.harmless + "|directionality|pooler_.*"
    prefix = "bert."
    spare_tensors = r"(^|\.)(pooler|cls|lm_head)\.|\.(position|token_type)_ids$"
    has_token_types: ClassVar[bool] = True
    renamed: ClassVar[dict[str, str]] = {}
    """Regular expressions for parts of its tensors' names, each with what BERT has in its place."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    hidden_act: Activation = "gelu"
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"

    @classmethod
    def tensor_name(cls, stored: str) -> str:
        for own, berts in cls.renamed.items():
            stored = re.sub(own, berts, stored)
        return super().tensor_name(stored)

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    def forward(self, net: Network, tokens: Symbol, is_token: Symbol) -> Symbol:
        size, (sequences, length) = self.hidden_size, tokens.desc.dims

        def norm(x: Symbol, name: str) -> Symbol:
            return net.norm(x, f"{name}.LayerNorm", self.layer_norm_eps, dtype=DType.F32)

        def linear(x: Symbol, name: str, outputs: int) -> Symbol:
            return net.linear(x, {f"{name}.dense": outputs}, bias=True)

        positions, types = self._positions(tokens, is_token), F.full_like(tokens, 0, [1])
        x = net.embedding("embeddings.word_embeddings", self.vocab_size, size, tokens)
        if self.has_token_types:
            x = F.add(x, net.embedding("embeddings.token_type_embeddings", self.type_vocab_size, size, types))
        x = F.add(x, net.embedding("embeddings.position_embeddings", self.max_position_embeddings, size, positions))
        x, mask = norm(x, "embeddings"), self._mask(net, F.reshape(is_token, [sequences, 1, 1, length]))
        for name in (f"encoder.layer.{layer}" for layer in range(self.num_hidden_layers)):
            sizes = {f"{name}.attention.self.{own}": size for own in ("query", "key", "value")}
            projected = F.convert(net.linear(x, sizes, bias=True), net.dtype)
            heads = F.swapaxes(F.reshape(projected, [sequences, length, 3 * self.num_attention_heads, -1]), 1, 2)
            query, key, value = F.split(heads, 3, axis=1)
            attended = F.reshape(F.swapaxes(F.attention(query, key, value, mask), 1, 2), [-1, size])
            x = norm(F.add(x, linear(attended, f"{name}.attention.output", size)), f"{name}.attention.output")
            inner = activate(linear(x, f"{name}.intermediate", self.intermediate_size), self.hidden_act)
            x = norm(F.add(x, linear(inner, f"{name}.output", size)), f"{name}.output")
        return F.reshape(x, [sequences, length, size])

    def _positions(self, tokens: Symbol, is_token: Symbol) -> Symbol:
        return F.multiply(F.counting(tokens, [tokens.desc.dims[1]]), is_token)

    def _mask(self, net: Network, is_key: Symbol) -> Symbol:
        return is_key


class DistilBert(Bert):
    harmless = Bert.harmless + "|sinusoidal_pos_embds|tie_weights_"
    prefix = "distilbert."
    spare_tensors = Bert.spare_tensors + "|^vocab_"
    has_token_types = False
    renamed: ClassVar = {
        r"transformer\.": "encoder.",
        "q_lin": "self.query",
        "k_lin": "self.key",
        "v_lin": "self.value",
        "out_lin": "output.dense",
        "sa_layer_norm": "attention.output.LayerNorm",
        r"ffn\.lin1": "intermediate.dense",
        r"ffn\.lin2": "output.dense",
        "output_layer_norm": "output.LayerNorm",
    }

    hidden_size: PositiveInt = Field(validation_alias="dim")
    intermediate_size: PositiveInt = Field(validation_alias="hidden_dim")
    num_hidden_layers: PositiveInt = Field(validation_alias="n_layers")
    num_attention_heads: PositiveInt = Field(validation_alias="n_heads")
    hidden_act: Activation = Field("gelu", validation_alias="activation")


class Roberta(Bert):
    prefix = "roberta."

    pad_token_id: NonNegativeInt = 1

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def _positions(self, tokens: Symbol, is_token: Symbol) -> Symbol:
        counts = F.convert(F.logical_and(is_token, F.not_equal(tokens, self.pad_token_id)), DType.S32)
        return F.add(F.multiply(F.cumsum(counts), counts), self.pad_token_id)


class MPNet(Roberta):
    prefix = "mpnet."
    has_token_types = False
    renamed: ClassVar = {
        r"attn\.q": "self.query",
        r"attn\.k": "self.key",
        r"attn\.v": "self.value",
        r"attn\.o": "output.dense",
        r"attention\.LayerNorm": "attention.output.LayerNorm",
    }

    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32

    def _mask(self, net: Network, is_key: Symbol) -> Symbol:
        """Each head adds a learned bias for the key's direction and its bucket of distances from the query."""
        length, heads = is_key.desc.dims[3], self.num_attention_heads
        offsets = F.subtract(F.counting(is_key, [length]), F.unsqueeze(F.counting(is_key, [length]), 1))
        starts = np.r_[1:8, 8 * 2 ** (np.arange(8) / 2)].astype(np.float32)  # half an octave apart, from 8 on
        is_beyond = F.greater_equal(F.unsqueeze(F.widened(F.abs(offsets)), 2), net.constant("buckets", starts))
        buckets = F.add(F.sum(F.widened(is_beyond), 2), F.where(F.greater(offsets, 0), 16.0, 0.0))
        biases = net.embedding("encoder.relative_attention_bias", 32, heads, F.convert(buckets, DType.S32))
        return F.where(is_key, F.reshape(F.swapaxes(biases, 0, 1), [1, heads, length, length]), -float("inf"))
