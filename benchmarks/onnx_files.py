"""Real ONNX files, each with inputs for one call. They are downloaded or exported once, into the user's cache."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from huggingface_hub import constants, hf_hub_download

from tensorwire_engine.core.dtypes import Array

Arrays = dict[str, Array]


class Sample(NamedTuple):
    path: Path
    inputs: Arrays
    tolerance: float = 1e-4
    """For `error_of`, against ONNX Runtime."""


def error_of(got: Iterable[Array], expected: Iterable[Array]) -> float:
    """The largest among the outputs, each relative to its largest element. Other dims or no elements give inf."""
    pairs = zip(got, expected, strict=True)
    errors = [abs(a - b).max() / abs(b).max() if a.shape == b.shape and a.size else np.inf for a, b in pairs]
    return float(np.max(errors))


def _made(name: str, write: Callable[[Path], object]) -> Path:
    path = Path(constants.HF_ASSETS_CACHE, "tensorwire", f"{name}.onnx")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            write(unfinished := path.with_suffix(".part.onnx"))
        unfinished.rename(path)
    return path


def _minilm_file(name: str = "model") -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def _write_optimized(path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(_minilm_file()), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def _write_4_bits(path: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(_minilm_file()), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def _texts(path: Path, tolerance: float = 1e-4) -> Sample:
    ids = np.random.default_rng(0).integers(1000, 20_000, (2, 128))
    mask = np.int64(np.arange(128) < [[128], [100]])
    return Sample(path, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}, tolerance)


def _piper() -> Sample:
    """Without noise, which no two runtimes draw alike."""
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 61)) * (np.arange(61) % 2)
    inputs = {"input": phonemes, "input_lengths": np.array([61]), "scales": np.array([0, 1, 0], np.float32)}
    return Sample(Path(path), inputs, 1e-3)


def kokoro_file() -> Path:
    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))


def _write_steady_kokoro(path: Path) -> None:
    """Kokoro takes the phases of frequencies that hold only rounding errors, so that even two optimization levels of
    ONNX Runtime give different samples. Here the imaginary parts stand in for the phases."""
    model = onnx.load(kokoro_file())
    nodes = {node.name.removeprefix("/decoder/decoder/generator/"): node for node in model.graph.node}
    nodes["Concat_3"].input[1] = nodes["Div"].input[0]
    onnx.save(model, path)


def _kokoro() -> Sample:
    """It takes the sines of angles that reach 5,000, whose rounding errors limit the agreement."""
    path, random = _made("kokoro", _write_steady_kokoro), np.random.default_rng(0)
    inputs = {"input_ids": np.pad(random.integers(43, 68, (1, 14)), [(0, 0), (1, 1)]), "speed": np.ones(1, np.float32)}
    return Sample(path, inputs | {"style": random.standard_normal((1, 256), np.float32) / 10}, 0.05)


def _detector(name: str, tolerance: float = 1e-4, **options: Any) -> Sample:
    """With random weights. Boxes of nearly equal scores may swap places, so a model with many of them keeps few."""
    image = np.random.default_rng(0).random((3, 320, 320), np.float32)

    def write(path: Path) -> None:
        import torch
        import torchvision

        torch.manual_seed(0)
        model = torchvision.models.get_model(name, weights_backbone=None, num_classes=5, **options)
        for norm in model.modules():  # so that the activations, and then the scores, differ from place to place
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = 1.0
        with torch.no_grad():
            model.backbone.train()(model.transform([torch.tensor(image)] * 2)[0].tensors)
        torch.onnx.export(model.eval(), ([torch.tensor(image)],), path, input_names=["image"], dynamo=False)

    return Sample(_made(name, write), {"image": image}, tolerance)


def export_decoder(model: Any, path: Path) -> None:
    """Writes a causal language model of `transformers`, with its past keys and values as inputs and outputs."""
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
            cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True) if past else None)
            logits = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
            return logits, *(own for layer in cache.layers for own in (layer.keys, layer.values))

    with torch.no_grad():
        _, *past = Step().eval()(torch.ones(1, 3).long(), torch.ones(1, 3).long())
    names = [f"{layer}.{part}" for layer in range(len(past) // 2) for part in ("key", "value")]
    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "all"}}
    axes |= {f"past.{name}": {0: "batch", 2: "past"} for name in names}
    example, outputs = (torch.ones(1, 2).long(), torch.ones(1, 5).long(), *past), [f"present.{name}" for name in names]
    torch.onnx.export(
        Step(),
        example,
        path,
        input_names=list(axes),
        output_names=["logits", *outputs],
        dynamic_axes=axes,
        dynamo=False,
    )


def distilgpt2() -> Path:
    def write(path: Path) -> None:
        import transformers

        export_decoder(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), path)

    return _made("distilgpt2", write)


# A quantized activation that rounds the other way moves by 1/255 of its range, and the later layers follow it.
SAMPLES: dict[str, Callable[[], Sample]] = {
    "minilm": lambda: _texts(_minilm_file()),
    "minilm-optimized": lambda: _texts(_made("minilm-optimized", _write_optimized)),
    "minilm-int8": lambda: _texts(_minilm_file("model_quantized"), 0.1),
    "minilm-4-bit": lambda: _texts(_made("minilm-4-bit", _write_4_bits)),
    "piper": _piper,
    "kokoro": _kokoro,
    "faster-rcnn": partial(_detector, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    "ssdlite": partial(_detector, "ssdlite320_mobilenet_v3_large"),
    "retinanet": partial(_detector, "retinanet_resnet50_fpn", min_size=320, score_thresh=0.01, detections_per_img=20),
    "mask-rcnn": partial(  # its masks differ by 0.001 between two optimization levels of ONNX Runtime
        _detector, "maskrcnn_resnet50_fpn", 5e-3, min_size=320, rpn_post_nms_top_n_test=50, box_detections_per_img=10
    ),
}
