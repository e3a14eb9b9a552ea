"""Tiny models of many architectures. Each entry makes a model, and a function from the model and a device to a result.

In training mode the result's first tensor is the loss, if it is a scalar.
"""

import re
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from .comparing import moved

ZOO = {}

_TEXT = {
    "vocab_size": 60, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
    "max_position_embeddings": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_SEQ2SEQ = {
    "vocab_size": 60, "d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "decoder_start_token_id": 1,
}  # fmt: skip
_T5 = {
    "vocab_size": 60,
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
_VISION = {
    "image_size": 16, "patch_size": 4, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 2,
}  # fmt: skip
_SPEECH = {
    "vocab_size": 12, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2,
    "conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2, "layerdrop": 0.4, "mask_time_prob": 0.2, "mask_time_length": 2,
}  # fmt: skip
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


def tokens(with_labels=True):
    ids, mask = torch.randint(3, 60, (2, 7)), torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    batch = {"input_ids": ids * mask, "attention_mask": mask}
    return batch | {"labels": ids.masked_fill(mask == 0, -100)} if with_labels else batch


def _images(size=16, labels=lambda: torch.tensor([0, 1])):
    return {"pixel_values": torch.randn(2, 3, size, size), "labels": labels()}


def _boxes():
    return [{"class_labels": torch.tensor([0, 1][:n]), "boxes": torch.rand(n, 4) * 0.3 + 0.3} for n in (2, 1)]


def _speech():
    return {"input_values": torch.randn(2, 200), "labels": torch.tensor([[3, 3, 5], [4, 7, -100]])}


def _transformer(name, config, inputs, **options):
    def make():
        import transformers

        kind = getattr(transformers, name)
        model, batch = kind(kind.config_class(**(config() if callable(config) else config), **options)), inputs()

        def run(model, device):
            result = model(
                **moved(batch, device), **{"return_loss": True} if name in ("CLIPModel", "SiglipModel") else {}
            )
            return result.loss, result.get("logits", result.get("logits_per_text"))

        return model, run

    ZOO[re.split("For(?!mer)", name)[0].removesuffix("Model").removesuffix("LMHead").lower()] = make


def _detr():
    from transformers import ResNetConfig

    sizes = {name: size for name, size in _SEQ2SEQ.items() if "token" not in name and name != "vocab_size"}
    return sizes | {"backbone_config": ResNetConfig(**_RESNET, out_features=["stage2"]), "num_queries": 5}


for _name in ("Bert", "Roberta", "Albert", "Electra", "Deberta", "MPNet", "RoFormer", "ConvBert"):
    _transformer(f"{_name}ForMaskedLM", _TEXT, tokens)
_transformer(
    "DebertaV2ForMaskedLM", _TEXT, tokens, relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"]
)
_transformer("DistilBertForMaskedLM", _TEXT, tokens, hidden_dim=24)
_transformer("ModernBertForMaskedLM", _TEXT, tokens, cls_token_id=1, sep_token_id=2, local_attention=4)
_transformer("LongformerForMaskedLM", _TEXT, tokens, attention_window=4)
for _name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Phi3", "Olmo2", "Cohere", "Starcoder2"):
    _transformer(f"{_name}ForCausalLM", _DECODER, tokens)
for _name in ("GPTNeoX", "Bloom", "Phi"):
    _transformer(f"{_name}ForCausalLM", _TEXT, tokens)
_transformer("FalconForCausalLM", _TEXT, tokens)
_transformer("OPTForCausalLM", _TEXT, tokens, ffn_dim=24, word_embed_proj_dim=16)
_transformer("GPTJForCausalLM", _TEXT, tokens, rotary_dim=4)
_transformer("GPT2LMHeadModel", _TEXT, tokens)
_transformer("MambaForCausalLM", _TEXT, tokens, state_size=4)
_transformer("MixtralForCausalLM", _DECODER, tokens, num_local_experts=4, output_router_logits=True)
_transformer("Qwen3MoeForCausalLM", _DECODER, tokens, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
_transformer("BartForConditionalGeneration", _SEQ2SEQ, tokens, encoder_layerdrop=0.4, decoder_layerdrop=0.4)
_transformer("PegasusForConditionalGeneration", _SEQ2SEQ, tokens)
_transformer("T5ForConditionalGeneration", _T5, tokens)
_transformer(
    "WhisperForConditionalGeneration",
    _SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 10},
    lambda: {"input_features": torch.randn(2, 8, 20), "labels": tokens()["labels"]},
)
_transformer("Wav2Vec2ForCTC", _SPEECH, _speech)
_transformer("HubertForCTC", _SPEECH, _speech)
for _name in ("ViT", "DeiT", "Dinov2"):
    _transformer(f"{_name}ForImageClassification", _VISION, _images)
_transformer("BeitForImageClassification", _VISION, _images, use_relative_position_bias=True, drop_path_rate=0.0)
_transformer("ResNetForImageClassification", _RESNET, partial(_images, 32))
_transformer("ConvNextForImageClassification", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, _images)
_transformer(
    "SwinForImageClassification",
    {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
    _images,
    drop_path_rate=0.0,
)
_transformer(
    "SegformerForSemanticSegmentation",
    {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4, "decoder_hidden_size": 8},
    partial(_images, 64, lambda: torch.randint(2, (2, 64, 64))),
    drop_path_rate=0.0,
)
_transformer("DetrForObjectDetection", _detr, partial(_images, 32, _boxes))
for _name in ("CLIPModel", "SiglipModel"):
    _transformer(
        _name,
        {"text_config": _TEXT, "vision_config": _VISION},
        lambda: tokens(with_labels=False) | {"pixel_values": torch.randn(2, 3, 16, 16)},
    )


def _classifier(name, build, size=32):
    def make():
        model, images, labels = build(), torch.randn(4, 3, size, size), torch.tensor([0, 2, 1, 2])

        def run(model, device):
            logits = model(images.to(device))
            return F.cross_entropy(logits, labels.to(device)), logits

        return model, run

    ZOO[name] = make


def _timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=3, **options)


for _name in ("test_resnet", "test_efficientnet", "test_byobnet", "test_nfnet", "test_convnext", "test_mambaout"):
    _classifier(f"timm_{_name.removeprefix('test_')}", partial(_timm, _name), 64)
_classifier("timm_vit", partial(_timm, "test_vit", img_size=32, depth=2))
_classifier("timm_eva", partial(_timm, "eva02_tiny_patch14_224", img_size=28, depth=2, embed_dim=24), 28)


def _torchvision(name):
    from torchvision import models

    return {
        "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3),
        "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=3),
        "shufflenet": lambda: models.ShuffleNetV2([1, 1, 1], [8, 8, 16, 16, 16], num_classes=3),
        "mobilenet": lambda: models.MobileNetV2(3, 0.25, [[1, 16, 1, 2], [2, 24, 2, 2], [2, 24, 1, 2]]),
        "squeezenet": lambda: models.SqueezeNet("1_1", num_classes=3),
        "vit": lambda: models.VisionTransformer(64, 16, 2, 2, 16, 24, num_classes=3),
    }[name]()


for _name in ("resnet", "densenet", "shufflenet", "mobilenet", "squeezenet", "vit"):
    _classifier(f"torchvision_{_name}", partial(_torchvision, _name), 64)


def _faster_rcnn():
    """Its samplers take every proposal, since a random choice would differ between devices."""
    from torchvision.models import detection
    from torchvision.ops import MultiScaleRoIAlign

    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    model = detection.FasterRCNN(
        backbone, min_size=48, max_size=48, rpn_post_nms_top_n_train=12, rpn_post_nms_top_n_test=12,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2), box_head=detection.faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
    )  # fmt: skip
    images = [torch.rand(3, 40, 40)]
    targets = [{"boxes": torch.tensor([[4.0, 5, 22, 25], [15, 12, 38, 37]]), "labels": torch.tensor([1, 2])}]

    def run(model, device):
        if model.training:
            return (sum(model(moved(images, device), moved(targets, device)).values()),)
        return model(moved(images, device))

    return model, run


def _diffuser(name, config, inputs):
    def make():
        import diffusers

        model, batch = getattr(diffusers, name)(**config), inputs()

        def run(model, device):
            sample = model(**moved(batch, device)).sample
            return (sample - 0.5).square().mean(), sample

        return model, run

    ZOO[name.removesuffix("Model").lower()] = make


UNET = {"sample_size": 8, "block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
_diffuser(
    "UNet2DModel",
    UNET | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    lambda: {"sample": torch.randn(2, 3, 8, 8), "timestep": torch.tensor([3, 70])},
)
_diffuser(
    "UNet2DConditionModel",
    UNET
    | {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    | {"cross_attention_dim": 8, "attention_head_dim": 2},
    lambda: {"sample": torch.randn(2, 4, 8, 8), "timestep": 9, "encoder_hidden_states": torch.randn(2, 5, 8)},
)
_diffuser(
    "AutoencoderKL",
    UNET | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
    lambda: {"sample": torch.randn(2, 3, 8, 8)},
)
_diffuser(
    "PixArtTransformer2DModel",
    {"sample_size": 8, "num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16},
    lambda: {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 70]),
        "encoder_hidden_states": torch.randn(2, 5, 16),
    },
)


class _GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.score = nn.Linear(5, 6), nn.Linear(12, 1)

    def forward(self, nodes, sources, targets):
        nodes = self.project(nodes)
        scores = F.leaky_relu(self.score(torch.cat([nodes[sources], nodes[targets]], 1)), 0.2)[:, 0]
        largest = scores.new_zeros(len(nodes)).scatter_reduce(0, targets, scores.detach(), "amax", include_self=False)
        weights = (scores - largest[targets]).exp()
        weights = weights / weights.new_zeros(len(nodes)).index_add(0, targets, weights)[targets]
        return F.elu(torch.zeros_like(nodes).index_add(0, targets, weights[:, None] * nodes[sources]))


def _graph_attention():
    graph = torch.randn(7, 5), *torch.randint(7, (2, 20))
    return _GraphAttention(), lambda model, device: model(*moved(graph, device))


def _packed_lstm():
    steps = torch.randn(3, 5, 4)

    def run(model, device):
        packed = nn.utils.rnn.pack_padded_sequence(steps.to(device), [2, 5, 3], batch_first=True, enforce_sorted=False)
        outputs, states = model(packed)
        return nn.utils.rnn.pad_packed_sequence(outputs)[0], states

    return nn.LSTM(4, 6, 2, bidirectional=True), run


def _torch_transformer():
    source, target = torch.randn(2, 5, 8), torch.randn(2, 4, 8)

    def run(model, device):
        mask = model.generate_square_subsequent_mask(4, device)
        padding = (torch.arange(5) >= torch.tensor([[5], [3]])).to(device)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return model(source.to(device), target.to(device), tgt_mask=mask, **masks)

    return nn.Transformer(8, 2, 1, 1, 12, dropout=0, batch_first=True), run


def _from_models(name, inputs):
    from .. import models

    given = inputs()
    return getattr(models, name)(), lambda model, device: model(given.to(device))


ZOO |= {
    "faster_rcnn": _faster_rcnn,
    "graph_attention": _graph_attention,
    "packed_lstm": _packed_lstm,
    "torch_transformer": _torch_transformer,
    "recurrent": partial(_from_models, "Recurrent", lambda: torch.randint(50, (3, 5))),
    "mobile_unet": partial(_from_models, "MobileUNet", lambda: torch.randn(2, 3, 8, 8)),
}
