"""BERT, and RoBERTa, which differs only in how it counts positions."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ..core.dtypes import DType
from ..programs import functions as F
from ..programs.builder import Symbol
from .family import Encoder
from .network import Activation, Network, activate


class Bert(Encoder):
    harmless = Encoder.harmless + "|directionality|pooler_.*"
    prefix = "bert."
    spare_tensors = r"(^|\.)(pooler|cls|lm_head)\.|\.(position|token_type)_ids$"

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
        x = F.add(x, net.embedding("embeddings.token_type_embeddings", self.type_vocab_size, size, types))
        x = F.add(x, net.embedding("embeddings.position_embeddings", self.max_position_embeddings, size, positions))
        x, mask = norm(x, "embeddings"), F.reshape(is_token, [sequences, 1, 1, length])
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


class Roberta(Bert):
    prefix = "roberta."

    pad_token_id: NonNegativeInt = 1

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1

    def _positions(self, tokens: Symbol, is_token: Symbol) -> Symbol:
        counts = F.convert(F.logical_and(is_token, F.not_equal(tokens, self.pad_token_id)), DType.S32)
        return F.add(F.multiply(F.cumsum(counts), counts), self.pad_token_id)
