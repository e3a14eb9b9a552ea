"""What a folder says about generating: the tokens that end a text, and the defaults for sampling."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from tensorwire_engine.huggingface.families import CONFIG_FILE
from tensorwire_engine.huggingface.files import Config, read_object

_FILE = "generation_config.json"
_UNIMPLEMENTED = {
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "min_p", "penalty_alpha"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "encoder_no_repeat_ngram_size", "token_healing"], 0),
    **dict.fromkeys(
        ["num_beams", "typical_p", "guidance_scale", "top_h", "encoder_repetition_penalty", "num_beam_groups"], 1
    ),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["watermarking_config", "dola_layers", "force_words_ids", "constraints"]),
}
"""The other keys that change which token is chosen, each with the value that switches it off."""


class Defaults(Config):
    harmless = f"(?!({'|'.join(_UNIMPLEMENTED)})$).*"

    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    temperature: NonNegativeFloat | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    @classmethod
    def read(cls, folder: Path, base: Defaults | None) -> Defaults:
        """Older versions of Transformers saved them in `config.json`. An adapter takes what it lacks from its base."""
        config = read_object(folder / CONFIG_FILE, optional=True)
        name, fields = (_FILE, read_object(folder / _FILE)) if (folder / _FILE).exists() else (CONFIG_FILE, config)
        inherited = base.model_dump() if base else {"eos_token_id": config.get("eos_token_id")}
        stated = {key: own for key, own in fields.items() if own not in (None, _UNIMPLEMENTED.get(key))}
        return cls.parse(inherited | stated, name)

    @property
    def end_tokens(self) -> frozenset[int]:
        ends = self.eos_token_id
        return frozenset([ends] if isinstance(ends, int) else ends or ())

    @property
    def sampling(self) -> dict[str, Any]:
        return self.model_dump(exclude={"eos_token_id"}, exclude_none=True)
