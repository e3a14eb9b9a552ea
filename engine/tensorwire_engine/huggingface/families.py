"""The families that are implemented, by the `model_type` of `config.json`."""

from __future__ import annotations

from pathlib import Path

from ..core.dtypes import DType
from ..core.errors import Unimplemented, brief
from .bert import Bert, DistilBert, MPNet, Roberta
from .family import Family
from .files import read_object
from .gpt2 import GPT2
from .llama import Llama, Mistral, Qwen2, Qwen3

CONFIG_FILE = "config.json"
FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": GPT2,
    "bert": Bert,
    "distilbert": DistilBert,
    "mpnet": MPNet,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
}


def read_family(folder: Path) -> Family:
    fields = read_object(folder / CONFIG_FILE)
    if str(name := fields.get("model_type")) not in FAMILIES:
        raise Unimplemented(f"{CONFIG_FILE}: the model_type {brief(name)} is not among {', '.join(FAMILIES)}")
    return FAMILIES[str(name)].parse(fields, CONFIG_FILE)


def saved_dtype(family: Family) -> DType:
    return {"bfloat16": DType.BF16, "float16": DType.F16}.get(family.dtype or family.torch_dtype or "", DType.F32)
