"""`pad_to_bucket` leaves a model's result as it was."""

import pytest
import torch

import tensorwire.torch as twt
from tests.sdk.torch.comparing import assert_close

PAD = 7
RAGGED = {"input_ids": torch.tensor([[3, 4, 5], [6, PAD, PAD]]), "attention_mask": torch.tensor([[1, 1, 1], [1, 0, 0]])}
FULL = {name: own[:1] for name, own in RAGGED.items()}


@pytest.mark.slow
def test_a_decoder_still_classifies_its_last_token():
    from transformers import GPT2Config, GPT2ForSequenceClassification

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
    model = GPT2ForSequenceClassification(GPT2Config(vocab_size=9, pad_token_id=PAD, **sizes)).eval()
    for batch, options, length in ((RAGGED, {}, 16), (FULL, {}, 3), (FULL, {"pad_token_id": PAD}, 16)):
        padded = twt.pad_to_bucket(batch, **options)
        assert padded["input_ids"].shape[1] == length
        assert_close(model(**padded).logits, model(**batch).logits)


@pytest.mark.parametrize(
    "batch",
    [
        {name: own.flip(1) for name, own in RAGGED.items()},
        RAGGED | {"start_positions": torch.tensor([0, 0]), "end_positions": torch.tensor([1, 0])},
        RAGGED | {"attention_mask": torch.ones(2, 1, 3, 3)},
    ],
)
def test_a_batch_whose_result_could_change_stays(batch):
    assert_close(twt.pad_to_bucket(batch, pad_token_id=PAD), batch, 0)


def test_positions_are_padded_along_their_last_axis():
    batch = RAGGED | {"position_ids": torch.arange(3).expand(4, 2, 3), "token_type_ids": torch.ones(2, 3).long()}
    padded = twt.pad_to_bucket(batch)
    assert (padded["position_ids"].shape, padded["token_type_ids"].shape) == ((4, 2, 16), (2, 16))
