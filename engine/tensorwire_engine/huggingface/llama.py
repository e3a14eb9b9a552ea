"""Llama, which includes SmolLM2, and the families that differ from it in details: Mistral, Qwen2 and Qwen3."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from ..core.cached import cached_property
from ..core.errors import InvalidArguments
from ..programs import functions as F
from ..programs.builder import Symbol
from .family import CacheShape, Decoder
from .network import Activation, Network, activate
from .rotary import Rope, Rotation, parse_rope
from .step import Step


class _LlamaLike(Decoder):
    harmless = Decoder.harmless + "|is_llama_config|pretraining_tp"
    prefix = "model."
    embedding_layer = "embed_tokens"
    spare_tensors = r"rotary_emb\.inv_freq$"
    normalizes_heads: ClassVar[bool] = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    """Transformers 5 saves this in place of the two above."""

    @property
    def context_length(self) -> int:
        return max(self.max_position_embeddings, self.rope.stretched_length)

    @property
    def cache_shape(self) -> CacheShape:
        width = self.head_dim or self.hidden_size // self.num_attention_heads
        return CacheShape(self.num_hidden_layers, self.num_key_value_heads or self.num_attention_heads, width)

    @cached_property
    def rope(self) -> Rope:
        defaults = {"rope_theta": self.rope_theta, "original_max_position_embeddings": self.max_position_embeddings}
        return parse_rope(defaults | (self.rope_scaling or self.rope_parameters or {}))

    def forward(self, net: Network, step: Step) -> Symbol:
        rotate = Rotation(net, self.rope, self.cache_shape.width, step.positions)
        x = net.embedding(self.embedding_layer, self.vocab_size, self.hidden_size, step.tokens)
        for layer in range(self.num_hidden_layers):
            normed = net.norm(x, f"layers.{layer}.input_layernorm", self.rms_norm_eps, rms=True)
            x = F.add(x, self._attention(net, step, rotate, layer, normed))
            normed = net.norm(x, f"layers.{layer}.post_attention_layernorm", self.rms_norm_eps, rms=True)
            x = F.add(x, self._mlp(net, f"layers.{layer}.mlp", normed))
        return x

    def _final_norm(self, net: Network, hidden: Symbol) -> Symbol:
        return net.norm(hidden, "norm", self.rms_norm_eps, rms=True)

    def _attention(self, net: Network, step: Step, rotate: Rotation, layer: int, x: Symbol) -> Symbol:
        name, heads, (_, shared, width) = f"layers.{layer}.self_attn", self.num_attention_heads, self.cache_shape
        sizes = {f"{name}.q_proj": heads * width, f"{name}.k_proj": shared * width, f"{name}.v_proj": shared * width}
        projected = F.reshape(net.linear(x, sizes, bias=self._has_bias("qkv")), [x.desc.dims[0], -1, width])
        turning, value = F.split(F.convert(projected, net.dtype), [heads + shared, shared], axis=1)
        if self.normalizes_heads:
            turning = net.head_norm(turning, {f"{name}.q_norm": heads, f"{name}.k_norm": shared}, self.rms_norm_eps)
        query, key = F.split(F.convert(rotate(turning), net.dtype), [heads, shared], axis=1)
        attended = step.attend(layer, query, key, value, None, self._window(layer))
        return net.linear(attended, {f"{name}.o_proj": self.hidden_size}, bias=self._has_bias("o"))

    def _mlp(self, net: Network, name: str, x: Symbol) -> Symbol:
        bias = self._has_bias("mlp")
        gate, up = (net.linear(x, {f"{name}.{own}_proj": self.intermediate_size}, bias=bias) for own in ("gate", "up"))
        gated = F.multiply(activate(gate, self.hidden_act), up)
        return net.linear(gated, {f"{name}.down_proj": self.hidden_size}, bias=bias)

    def _has_bias(self, part: str) -> bool:
        return False

    def _window(self, layer: int) -> int | None:
        return None


class Llama(_LlamaLike):
    max_position_embeddings: PositiveInt = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def _has_bias(self, part: str) -> bool:
        return self.mlp_bias if part == "mlp" else self.attention_bias


class Mistral(_LlamaLike):
    num_key_value_heads: PositiveInt | None = 8
    sliding_window: PositiveInt | None = 4096

    def _window(self, layer: int) -> int | None:
        return self.sliding_window


class Qwen2(_LlamaLike):
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def _has_bias(self, part: str) -> bool:
        return part == "qkv"

    def _window(self, layer: int) -> int | None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise InvalidArguments(f"config.json: layer_types needs {self.num_hidden_layers} entries")
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None


class Qwen3(Qwen2):
    normalizes_heads = True

    head_dim: PositiveInt | None = 128
    attention_bias: bool = False

    def _has_bias(self, part: str) -> bool:
        return self.attention_bias and part != "mlp"
