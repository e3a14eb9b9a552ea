"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from ...core.errors import Unimplemented
from ...programs import functions as F
from ...programs.kinds import parse_descriptor
from ..values import Value
from .registry import operator

Direction = Literal["forward", "reverse", "bidirectional"]

_DIRECTIONS = {
    "forward": "unidirectional_left2right",
    "reverse": "unidirectional_right2left",
    "bidirectional": "bidirectional_concat",
}
_ACTIVATIONS = {"tanh": "tanh", "relu": "relu", "sigmoid": "logistic"}


@operator("RNN", results=2)
def _rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: list[int] | None = None,
    h: Value | None = None,
    *,
    direction: Direction,
    activations: list[str],
    hidden_size: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> list[Value]:
    names = {name.lower() for name in activations[: w.dims[0]]}
    if len(names) > 1 or not names <= _ACTIVATIONS.keys():
        raise Unimplemented(f"it takes one of Tanh, Relu and Sigmoid for both directions, got {activations}")
    fields = {"kind": "vanilla_rnn", "activation": _ACTIVATIONS[names.pop()]}
    weights = _weights(w, r, [0]) | {"bias": b and F.add(*_biases(b, [0]))}
    return _run(fields, direction, layout, x, lengths, weights, src_iter=h)


@operator("GRU", results=2)
def _gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: list[int] | None = None,
    h: Value | None = None,
    *,
    direction: Direction,
    linear_before_reset: int,
    activations: list[str] | None = None,
    hidden_size: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> list[Value]:
    _check_usual(activations, ["sigmoid", "tanh"])
    weights = _weights(w, r, [0, 1, 2])
    if b and linear_before_reset:  # the last gate's two biases stay apart
        (first, last), (second, gated) = (F.split(half, [2, 1], 2) for half in _biases(b, [0, 1, 2]))
        weights["bias"] = F.concat([F.add(first, second), last, gated], 2)
    elif b:
        weights["bias"] = F.add(*_biases(b, [0, 1, 2]))
    return _run(
        {"kind": "lbr_gru" if linear_before_reset else "gru"}, direction, layout, x, lengths, weights, src_iter=h
    )


@operator("LSTM", results=3)
def _lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: list[int] | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: Direction,
    activations: list[str] | None = None,
    hidden_size: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> list[Value]:
    _check_usual(activations, ["sigmoid", "tanh", "tanh"])
    order = [0, 2, 3, 1]  # ONNX has the output gate second
    weights = _weights(w, r, order) | {"bias": b and F.add(*_biases(b, order))}
    weights["weights_peephole"] = peepholes and _gates(peepholes, [0, 2, 1])
    return _run({"kind": "lstm"}, direction, layout, x, lengths, weights, src_iter=h, src_iter_c=c)


@operator("com.microsoft.DynamicQuantizeLSTM", results=3)
def _quantized_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: list[int] | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    hidden_size: int,
    direction: Direction = "forward",
    activations: list[str] | None = None,
    input_forget: Literal[0] = 0,
) -> list[Value]:
    """The weights are dequantized, and the activations stay in f32."""

    def dequantized(whole: Value, *parameters: Value) -> Value:
        scale, zero_point = (F.reshape(F.widened(own), [whole.dims[0], 1, -1]) for own in parameters)
        return F.swapaxes(F.multiply(F.subtract(F.widened(whole), zero_point), scale), 1, 2)

    w, r = dequantized(w, w_scale, w_zero), dequantized(r, r_scale, r_zero)
    return _lstm(x, w, r, b, lengths, h, c, peepholes, direction=direction, activations=activations)


def _check_usual(activations: list[str] | None, usual: list[str]) -> None:
    if activations and [name.lower() for name in activations] not in (usual, usual * 2):
        raise Unimplemented(f"it takes only its default activations, got {activations}")


def _gates(x: Value, order: Sequence[int]) -> Value:
    """`[D, G · H, ...]` as `[1, D, G, H, ...]`, widened, with the gates in our order."""
    gates = F.split(F.widened(x), len(order), 1)
    return F.unsqueeze(F.stack([gates[gate] for gate in order], 1), 0)


def _weights(w: Value, r: Value, order: Sequence[int]) -> dict[str, Value | None]:
    layer, recurring = (F.transpose(_gates(own, order), [0, 1, 4, 2, 3]) for own in (w, r))
    return {"weights_layer": layer, "weights_iter": recurring}


def _biases(b: Value, order: Sequence[int]) -> list[Value]:
    return [_gates(half, order) for half in F.split(b, 2, 1)]


def _run(
    fields: dict[str, Any],
    direction: Direction,
    layout: int,
    x: Value,
    lengths: list[int] | None,
    weights: dict[str, Value | None],
    **states: Value | None,
) -> list[Value]:
    def time_major(own: Value) -> Value:
        return F.swapaxes(F.widened(own), 0, layout)

    dtype, x = x.dtype, time_major(x)
    steps, batch = x.dims[:2]
    descriptor = parse_descriptor(fields | {"direction": _DIRECTIONS[direction]})
    initial = {name: F.unsqueeze(time_major(state), 0) for name, state in states.items() if state}
    is_ragged = lengths and set(lengths) != {steps}
    runs = [(n, n + 1, length) for n, length in enumerate(lengths)] if lengths and is_ragged else [(0, batch, steps)]
    parts = []
    for start, stop, length in runs:
        if not length:  # ONNX Runtime gives zeros, whatever the initial state
            directions, _, _, width = weights["weights_iter"].dims[1:]  # type: ignore[union-attr]
            last = [F.full_like(x, 0, [directions, stop - start, width])] * len(states)
            parts.append([F.full_like(x, 0, [steps, stop - start, directions * width]), *last])
            continue
        own = {name: F.slice_axis(state, 2, start, stop) for name, state in initial.items()}
        results = F.run(descriptor, src_layer=F.sliced(x, [slice(length), slice(start, stop)]), **weights, **own)
        y = F.pad(results["dst_layer"], [(0, steps - length), 0, 0]) if length < steps else results["dst_layer"]
        parts.append([y, *(F.squeeze(results[name.replace("src", "dst")], 0) for name in states)])
    y, *last = (F.concat(column, 1) if is_ragged else column[0] for column in zip(*parts, strict=True))
    y = F.reshape(y, [steps, batch, last[0].dims[0], last[0].dims[2]])
    y = F.transpose(y, [1, 0, 2, 3] if layout else [0, 2, 1, 3])
    return [F.convert(own, dtype) for own in (y, *(F.swapaxes(state, 0, layout) for state in last))]
