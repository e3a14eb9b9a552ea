"""A LoRA adapter, as peft saves it. It adds x · Aᵀ · Bᵀ to some linear layers, and may replace some tensors whole."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

from ..core.dtypes import Array
from .checkpoint import Checkpoint
from .files import Config, read_object

CONFIG_FILE = "adapter_config.json"
SPARE_TENSORS = r"\.(original_module|modules_to_save)\."
"""Further copies of a replaced module, which peft saves when the vocabulary has grown."""
_WRAPPER = "base_model.model."


class LoraConfig(Config):
    # The tensors show which layers are adapted, and at what rank.
    harmless = (
        "r|rank_pattern|(target|exclude)_modules|layers_(to_transform|pattern)|lora_dropout|fan_in_fan_out|task_type|"
        "inference_mode|auto_mapping|revision|peft_version|megatron_core|qalora_group_size|eva_config|runtime_config|"
        "modules_to_save"
    )

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    """The others, such as PiSSA, also change the base model."""

    @classmethod
    def read(cls, folder: Path) -> LoraConfig:
        return cls.parse(read_object(folder / CONFIG_FILE), CONFIG_FILE)


class Adapter:
    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        """`rename` is that of the base model's checkpoint."""
        self._config = LoraConfig.read(folder)
        self.checkpoint = Checkpoint(
            folder, "adapter_model", lambda name: rename(name.removeprefix(_WRAPPER).replace(".base_layer.", "."))
        )

    def rank(self, layer: str, inputs: int, outputs: int) -> int:
        """0 for a layer that is not adapted."""
        if (down := f"{layer}.lora_A.weight") not in self.checkpoint:
            return 0
        rank = math.prod(self.checkpoint.dims(down)[:1])
        self.checkpoint.expect(down, (rank, inputs))
        self.checkpoint.expect(f"{layer}.lora_B.weight", (outputs, rank))
        return rank

    def down(self, layer: str) -> Array:
        return self.checkpoint.read(f"{layer}.lora_A.weight").astype(np.float32)

    def up(self, layer: str) -> Array:
        """B, times the layer's scale."""
        name, config = f"{layer}.lora_B.weight", self._config
        matrix = self.checkpoint.read(name).astype(np.float32)
        module = self.checkpoint.stored_name(name).removeprefix(_WRAPPER).removesuffix(".lora_B.weight")
        patterns = (config.alpha_pattern or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        scale: float = next(alphas, config.lora_alpha) / matrix.shape[1] ** (0.5 if config.use_rslora else 1)
        return matrix * scale
