"""Pads batches of text to a few lengths, since each new shape builds a program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensorwire_engine.core.errors import InvalidArguments, brief

_IGNORED_LABEL = -100
_FILLS = {
    "attention_mask": 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "special_tokens_mask": 1,
    "shift_labels": _IGNORED_LABEL,
}
_POSITION_LABELS = ("start_positions", "end_positions")


def pad_to_bucket(
    batch: Mapping[str, Any],
    buckets: Iterable[int] = (16, 32, 48, 64, 96, 128, 192, 256, 384, 512),
    *,
    pad_token_id: int | None = None,
    fills: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Pads a tokenizer's output on the right, to the shortest of these lengths that holds it.

    The new tokens are masked out, and their `labels`, if there is one for each token, are ignored. `fills` has the
    value for any other tensor whose axis 1 runs along the text. Without `pad_token_id`, the batch's own padding shows
    the token.

    A batch stays as it is if it is longer than every bucket, or if padding could change the model's result: when the
    pad token is unknown, when the batch is padded on the left, or when its labels are positions in the text.
    """
    if not all(isinstance(batch.get(name), torch.Tensor) for name in ("input_ids", "attention_mask")):
        rule = 'pad_to_bucket needs the tensors input_ids and attention_mask, as from return_tensors="pt"'
        raise InvalidArguments(f"{rule}; got {brief({name: type(own).__name__ for name, own in batch.items()})}")
    tokens, mask, padded = batch["input_ids"], batch["attention_mask"], dict(batch)
    length, fills = tokens.shape[-1], fills or {}
    extra = min((bucket for bucket in buckets if bucket >= length), default=length) - length
    if mask.shape != tokens.shape or any(batch.get(name) is not None for name in _POSITION_LABELS):
        return padded
    is_trailing = (mask != 0).flip(-1).cumsum(-1).flip(-1) == 0
    if length and ((mask[..., 0] == 0) & ~is_trailing[..., 0]).any():  # left-padded: the model reads the last position
        return padded
    if pad_token_id is None and "input_ids" not in fills:
        if len(found := tokens[is_trailing].unique()) != 1:
            return padded
        pad_token_id = int(found)

    known = {"input_ids": pad_token_id, **_FILLS}
    labels = batch.get("labels")
    is_per_token = isinstance(labels, torch.Tensor) and labels.shape == tokens.shape and not labels.is_floating_point()
    if is_per_token and not any(name.startswith("decoder_") for name in batch):
        known["labels"] = _IGNORED_LABEL
    for name, value in {**known, **fills}.items():
        if (tensor := batch.get(name)) is not None:
            later_axes = 0 if name in known and tensor.shape[-1] == length else tensor.ndim - tokens.ndim
            padded[name] = torch.nn.functional.pad(tensor, (0, 0) * later_axes + (0, extra), value=value)
    return padded
