"""Finds the padding for a text model that has batching but no padding settings.

Hugging Face's models ignore the positions at which `attention_mask` is 0. An exported graph need not: it may average
over every position, or run a convolution along them. So the model is also tested, with a short text that is almost
lost in its padding.
"""

from __future__ import annotations

import numpy as np

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import TensorwireError
from tensorwire_engine.onnx import Model

from .config import Config, MaskedPadding
from .runner import Arrays, Runner
from .shaping import BatchShape, Shaper

_LENGTHS = [16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
_TEXT = {
    "input_ids": [5, 11, 7, 23, 13, 3, 19],
    "attention_mask": [1] * 7,
    "token_type_ids": [0] * 7,
    "position_ids": list(range(7)),
}
# Of an output's largest element. Two shapes add in different orders, and so round differently.
_TOLERANCES = {"bf16": 3e-2, "f16": 5e-3, "f32": 1e-4}


async def with_text_padding(model: Model, config: Config, runner: Runner) -> Config:
    """Adds padding to `config`, if the model gives the same answer with it as without."""
    if not (axis := _text_axis(model)):
        return config
    text = {name: np.array([_TEXT[name]], port.dtype.numpy) for name, port in model.inputs.items()}
    dtypes = {config.compute_dtype, *(DType(weight.dtype.name) for weight in model.weights.values())}
    tolerance = next(_TOLERANCES[own] for own in _TOLERANCES if own in dtypes or own == "f32")
    for count in range(len(_LENGTHS), 0, -1):
        padded = config.model_copy(update={"padding": MaskedPadding(axis=axis, lengths=_LENGTHS[:count])})
        try:
            shaper, size = Shaper(model, padded), BatchShape(1, _LENGTHS[count - 1])
            parts = [shaper.part(text)]
            (outputs,) = shaper.cut(await _outputs(model, runner, shaper.joined(parts, size)), parts, size)
            exact = await _outputs(model, runner, text)
        except TensorwireError:  # the model has fewer positions, or dims that padding cannot follow
            continue
        return padded if all(_agree(outputs[name], exact[name], tolerance) for name in exact) else config
    return config


def _text_axis(model: Model) -> str | None:
    """The name of the second axis, if the model takes nothing but a text and its mask."""
    shapes = {port.dims for port in model.inputs.values()}
    is_text = {"input_ids", "attention_mask"} <= model.inputs.keys() <= _TEXT.keys()
    # An output such as a class may agree by chance.
    if is_text and all(port.dtype.is_floating for port in model.outputs.values()):
        match list(shapes):
            case [(_, str(axis))]:
                return axis
    return None


async def _outputs(model: Model, runner: Runner, arrays: Arrays) -> dict[str, Array]:
    return await runner.run(await runner.prepared(arrays), arrays, model.outputs)


def _agree(padded: Array, exact: Array, tolerance: float) -> bool:
    padded, exact = padded.astype(np.float64), exact.astype(np.float64)
    return padded.shape == exact.shape and bool(
        np.abs(padded - exact).max(initial=0) < tolerance * np.abs(exact).max(initial=0)
    )
