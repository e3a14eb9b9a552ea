"""Tests a model at load, to find out whether batching and padding change its answers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import TensorwireError
from tensorwire_engine.core.layout import Dims
from tensorwire_engine.onnx import Model, Port

from .config import Config, MaskedPadding
from .runner import Arrays, Runner
from .shaping import BatchShape, Shaper

_OPEN_SIZE = 32
_NEIGHBOURS = (2, 0)
"""The value of each integer in the other row. The second is tried if the model refuses the first, as an index."""
_LENGTHS = [16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]
_TEXT = {
    "input_ids": [5, 11, 7, 23, 13, 3, 19],
    "attention_mask": [1] * 7,
    "token_type_ids": [0] * 7,
    "position_ids": list(range(7)),
}
_OTHER_PADDING_ID = 4
# Of an output's largest element. Two shapes add in different orders, and so round differently.
_TOLERANCES = {"bf16": 3e-2, "f16": 5e-3, "f32": 1e-4}


async def obstacle_to_batching(model: Model, ports: Mapping[str, Port], config: Config, runner: Runner) -> str | None:
    """Why a request's answer would depend on the others in its batch, if the model shows that on a batch of two rows.

    One program runs on each batch, so a row whose result is its own keeps every bit when the other row changes.
    """
    if model.deciding:
        return f"takes dims from the values of {model.deciding[0]!a}"
    size = config.padding.lengths[0] if config.padding and config.padding.lengths else _OPEN_SIZE
    row = {name: [own if isinstance(own, int) else size for own in port.dims or ()][1:] for name, port in ports.items()}
    alone, dims = ({name: (rows, *rest) for name, rest in row.items()} for rows in (1, 2))
    try:
        one, two = (model.first_stage(own, {}).lower(None) for own in (alone, dims))
    except TensorwireError:  # the model does not take these dims
        return None
    if not (one.is_last and two.is_last):
        return "has loops, or dims or branches that depend on what it computes"
    for name, own in one.output_dims.items():
        if own[:1] != (1,) or two.output_dims[name] != (2, *own[1:]):
            return f"has the output {name!a}, whose dims do not follow the batch's"
    for neighbour in _NEIGHBOURS:
        with suppress(TensorwireError):
            return "computes a row from other rows" if await _mixes_rows(model, runner, dims, neighbour) else None
    return None


async def _mixes_rows(model: Model, runner: Runner, dims: Mapping[str, Dims], neighbour: int) -> bool:
    random = np.random.default_rng(0)

    def batch(integer: int, spread: float) -> Arrays:
        return {
            name: (
                random.normal(0, spread, dims[name]) if port.dtype.is_floating else np.full(dims[name], integer)
            ).astype(port.dtype.numpy)
            for name, port in model.inputs.items()
        }

    first, second = batch(1, 1), batch(neighbour, 8)
    expected = await _outputs(model, runner, first)
    for kept in range(2):
        arrays = {name: np.stack([(second, first)[row == kept][name][row] for row in range(2)]) for name in first}
        outputs = await _outputs(model, runner, arrays)
        if any(outputs[name][kept].tobytes() != expected[name][kept].tobytes() for name in outputs):
            return True
    return False


async def with_text_padding(model: Model, config: Config, runner: Runner) -> Config:
    """Adds padding to `config`, if the model is a text model that gives the same answer with it as without.

    Hugging Face's models ignore the positions at which `attention_mask` is 0. An exported graph need not: it may
    average over every position, or run a convolution along them. So the model is given a short text that is almost lost
    in its padding. Other ids in that padding must change no bit, since a tolerance hides much after a softmax.
    """
    if not (axis := _text_axis(model)):
        return config
    text = {name: np.array([_TEXT[name]], port.dtype.numpy) for name, port in model.inputs.items()}
    dtypes = {config.compute_dtype, *(DType(weight.dtype.name) for weight in model.weights.values())}
    tolerance = next(_TOLERANCES[own] for own in _TOLERANCES if own in dtypes or own == "f32")
    for count in range(len(_LENGTHS), 0, -1):
        padded = config.model_copy(update={"padding": MaskedPadding(axis=axis, lengths=_LENGTHS[:count])})
        try:
            outputs, others = [await _padded(model, padded, runner, text, own) for own in (0, _OTHER_PADDING_ID)]
            exact = await _outputs(model, runner, text)
        except TensorwireError:  # the model has fewer positions, or dims that padding cannot follow
            continue
        is_ignored = all(np.array_equal(outputs[name], others[name]) for name in exact)
        return padded if is_ignored and all(_agree(outputs[name], exact[name], tolerance) for name in exact) else config
    return config


async def _padded(model: Model, config: Config, runner: Runner, text: Arrays, padding_id: int) -> Arrays:
    """The outputs for a text that is padded to the longest of the config's lengths."""
    assert config.padding and config.padding.lengths
    shaper, size = Shaper(model, config), BatchShape(1, config.padding.lengths[-1])
    arrays = shaper.joined(parts := [shaper.part(text)], size)
    arrays["input_ids"][:, parts[0].length :] = padding_id
    return shaper.cut(await _outputs(model, runner, arrays), parts, size)[0]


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
