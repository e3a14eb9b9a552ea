"""GPT-2. Its checkpoints hold the matrices of linear layers transposed."""

from __future__ import annotations

from pydantic import PositiveFloat, PositiveInt

from ..programs import functions as F
from ..programs.builder import Symbol
from .family import CacheShape, Decoder
from .network import Activation, Network, activate
from .step import Step


class GPT2(Decoder):
    harmless = Decoder.harmless + "|n_ctx|n_special|predict_special_tokens|summary_.*|reorder_and_upcast_attn"
    prefix = "transformer."
    embedding_layer = "wte"
    spare_tensors = r"\.attn\.(masked_)?bias$"

    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = 1024
    n_embd: PositiveInt = 768
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @property
    def context_length(self) -> int:
        return self.n_positions

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.n_layer, self.n_head, self.n_embd // self.n_head)

    def forward(self, net: Network, step: Step) -> Symbol:
        size, epsilon, width = self.n_embd, self.layer_norm_epsilon, self.cache_shape.width

        def linear(x: Symbol, name: str, outputs: int) -> Symbol:
            return net.linear(x, {name: outputs}, bias=True, transposed=True)

        x = net.embedding(self.embedding_layer, self.vocab_size, size, step.tokens)
        x = F.add(x, net.embedding("wpe", self.n_positions, size, F.maximum(step.positions, 0)))
        for layer in range(self.n_layer):
            name = f"h.{layer}"
            projected = F.convert(
                linear(net.norm(x, f"{name}.ln_1", epsilon), f"{name}.attn.c_attn", 3 * size), net.dtype
            )
            query, key, value = F.split(F.reshape(projected, [-1, 3 * self.n_head, width]), 3, axis=1)
            scale = width**-0.5 if self.scale_attn_weights else 1.0
            scale /= layer + 1 if self.scale_attn_by_inverse_layer_idx else 1
            x = F.add(x, linear(step.attend(layer, query, key, value, scale), f"{name}.attn.c_proj", size))
            inner = linear(net.norm(x, f"{name}.ln_2", epsilon), f"{name}.mlp.c_fc", self.n_inner or 4 * size)
            x = F.add(x, linear(activate(inner, self.activation_function), f"{name}.mlp.c_proj", size))
        return x

    def _final_norm(self, net: Network, hidden: Symbol) -> Symbol:
        return net.norm(hidden, "ln_f", self.layer_norm_epsilon)
