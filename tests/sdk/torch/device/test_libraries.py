"""Libraries that run their own loop, against the same library on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import tensorwire.torch as twt

from .. import models
from .comparing import check, flat, moved
from .zoo import UNET, ZOO, tokens

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def test_hugging_faces_trainer_with_lora_resumes(each_device, tmp_path, monkeypatch):
    import peft
    import transformers

    def padded(rows):
        ids = torch.nn.utils.rnn.pad_sequence([own["input_ids"] for own in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    def train(device, checkpoint=None):
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
        torch.manual_seed(0)
        rows = [{"input_ids": torch.randint(3, 60, (4 + place % 3,))} for place in range(16)]
        model = peft.get_peft_model(ZOO["llama"]()[0], peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        options = transformers.TrainingArguments(
            tmp_path / device.type, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4,
            learning_rate=0.01, adam_epsilon=1e-4, save_steps=2, disable_tqdm=True,
        )  # fmt: skip
        transformers.Trainer(model, options, padded, rows).train(checkpoint)
        assert next(model.parameters()).device == device
        return flat(own for own in model.parameters() if own.requires_grad)

    check(lambda device: (train(device), train(device, tmp_path / device.type / "checkpoint-2")), each_device, 1e-4)


def test_hugging_faces_trainer_in_bf16(device, tmp_path, monkeypatch):
    import transformers

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
    model, dtypes, ids = ZOO["llama"]()[0], [], torch.arange(3, 8)
    model.lm_head.register_forward_hook(lambda module, inputs, result: dtypes.append(result.dtype))
    options = transformers.TrainingArguments(tmp_path, max_steps=1, bf16=True, disable_tqdm=True)
    transformers.Trainer(model, options, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    assert dtypes == [torch.bfloat16]


def test_a_pretrained_model_changes_its_mode_and_is_saved(device, tmp_path):
    model = ZOO["llama"]()[0]
    model.save_pretrained(tmp_path / "before")
    type(model).from_pretrained(tmp_path / "before").to(device).train().save_pretrained(tmp_path / "after")
    assert torch.equal(flat(type(model).from_pretrained(tmp_path / "after").parameters()), flat(model.parameters()))


def test_lightning(each_device, tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.devices = models.mlp(), set()

        def training_step(self, batch):
            self.devices.add(batch[0].device)
            self.log("loss", loss := F.cross_entropy(self.network(batch[0]), batch[1]), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def train(device):
        choice = {"accelerator": "cpu"} if device.type == "cpu" else {"strategy": twt.lightning_strategy(device)}
        trainer = lightning.Trainer(max_epochs=2, gradient_clip_val=0.5, default_root_dir=tmp_path, **choice)
        rows = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.randint(3, (8,)))
        trainer.fit(model := Classifier(), torch.utils.data.DataLoader(rows, 4))
        assert model.devices == {device}
        saved = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, map_location="cpu")
        return saved.state_dict(), trainer.callback_metrics["loss_epoch"]

    check(train, each_device, 1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2, "repetition_penalty": 1.3}, {"do_sample": True, "top_k": 1, "top_p": 0.9}]
)
def test_a_decoder_generates(each_device, options):
    def generated(device):
        model, prompt = ZOO["llama"]()[0].eval().to(device), moved(tokens(with_labels=False), device)
        return model.generate(**prompt, max_new_tokens=3, **options)

    check(generated, each_device, 0)


def test_whisper_generates(each_device):
    def generated(device):
        model = ZOO["whisper"]()[0].eval().to(device)
        model.generation_config.begin_suppress_tokens = [5]
        return model.generate(torch.randn(2, 8, 20).to(device), max_new_tokens=3)

    check(generated, each_device, 0)


def test_a_diffusers_pipeline(each_device):
    import diffusers

    def images(device):
        blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
        parts = {"vae": diffusers.AutoencoderKL(**UNET, **blocks), "unet": ZOO["unet2dcondition"]()[0]}
        absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
        scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
        pipeline = diffusers.StableDiffusionPipeline(**parts, **absent, scheduler=scheduler).to(device)
        prompts = {name: torch.randn(1, 5, 8) for name in ("prompt_embeds", "negative_prompt_embeds")}
        options = {"num_inference_steps": 3, "output_type": "pt", "generator": torch.Generator().manual_seed(0)}
        return pipeline(**prompts, **options).images

    check(images, each_device, 2e-4)
