"""The functions of `tw.ops` that are a kind of primitive as it is, with no counterpart in NumPy or PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorwire_engine.core.dtypes import DType
from tensorwire_engine.core.errors import InvalidArguments, brief, invalid
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives import GRU, LBRGRU, LSTM, Descriptor, Iota, Reorder, Sum, VanillaRNN
from tensorwire_engine.primitives.contract.sources import SOURCES
from tensorwire_engine.primitives.kinds.recurrent import Direction
from tensorwire_engine.programs import functions
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.programs.functions import Scalar
from tensorwire_engine.programs.functions.operand import X

from .._core.scope import AnyTensor, scope_of
from .._core.tensor import Tensor

_ONE_WAY: Direction = "unidirectional_left2right"


def run(descriptor: Descriptor | Mapping[str, Any], /, **arguments: Any) -> dict[str, AnyTensor]:
    """Any primitive, whose descriptor may leave out its inputs. Gives its outputs and `inout` tensors by argument.

    A number fills its argument. Dropout's seed and offset are drawn, unless given.
    """
    if not isinstance(descriptor, Descriptor | Mapping):
        raise InvalidArguments(f"run takes a descriptor, such as tw.Softmax() or a dict; got {brief(descriptor)}")
    scope = scope_of("run", arguments)
    given = {name: scope.operand(value) for name, value in arguments.items() if value is not None}
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    fields = descriptor.to_json() if isinstance(descriptor, Descriptor) else dict(descriptor)
    operation = resolve_json(fields, {name: tensors[name].desc if name in tensors else None for name in given})
    for name, value in given.items():
        if name not in operation.arguments or operation.arguments[name].role == "output":
            inputs = [own for own, (_, role) in operation.arguments.items() if role != "output"]
            raise invalid(name, f"this {operation.descriptor.kind} has no such input; it has {', '.join(inputs)}")
        if isinstance(value, Scalar):
            tensors[name] = scope.constant(np.asarray(value), operation.arguments[name].desc)
    if "dropout_seed" in operation.arguments and "dropout_probability" in tensors:
        tensors = scope.dropout_arguments(tensors["dropout_probability"]) | tensors
    return scope.run(operation, tensors)


def reorder(x: X, dtype: DType | str | None = None, format: str | None = None) -> X:
    """A copy in this dtype, rounded to nearest, and in this layout or else row-major. A program chooses its own."""
    return functions.apply(Reorder(dst=MemoryDesc(x.desc.dims, dtype or x.desc.dtype, format)), src=x)


def iota_like(x: X, axis: int = -1) -> X:
    """The index of each element along `axis`, as s64."""
    return x._run(Iota(axis=axis, dst={"dims": x.desc.dims}), {})["dst"]


def add_all(xs: Sequence[X]) -> X:
    """The sum of up to 64 tensors of equal dims, computed in f32 in one pass."""
    if not 1 <= len(xs) <= len(SOURCES):
        raise InvalidArguments(f"add_all takes 1 to {len(SOURCES)} tensors, got {len(xs)}")
    dtype = functions.floating(functions.result_type(*xs))
    return functions.apply(
        Sum(dst={"dtype": dtype}), **dict(zip(SOURCES, map(functions.as_floating, xs), strict=False))
    )


def vanilla_rnn(
    x: X,
    weights_layer: X,
    weights_iter: X,
    bias: X | None = None,
    h: X | None = None,
    *,
    direction: Direction = _ONE_WAY,
    activation: Any = "tanh",
) -> tuple[X, ...]:
    """The output at each step, and the last h. The shapes are those of `tw.VanillaRNN`."""
    return _recur(VanillaRNN(direction=direction, activation=activation), x, weights_layer, weights_iter, bias, h)


def gru(
    x: X,
    weights_layer: X,
    weights_iter: X,
    bias: X | None = None,
    h: X | None = None,
    *,
    direction: Direction = _ONE_WAY,
) -> tuple[X, ...]:
    """The output at each step, and the last h. The shapes are those of `tw.GRU`; PyTorch's GRU is `lbr_gru`."""
    return _recur(GRU(direction=direction), x, weights_layer, weights_iter, bias, h)


def lbr_gru(
    x: X,
    weights_layer: X,
    weights_iter: X,
    bias: X | None = None,
    h: X | None = None,
    *,
    direction: Direction = _ONE_WAY,
) -> tuple[X, ...]:
    """The output at each step, and the last h. The shapes are those of `tw.LBRGRU`."""
    return _recur(LBRGRU(direction=direction), x, weights_layer, weights_iter, bias, h)


def lstm(
    x: X,
    weights_layer: X,
    weights_iter: X,
    bias: X | None = None,
    h: X | None = None,
    c: X | None = None,
    *,
    direction: Direction = _ONE_WAY,
) -> tuple[X, ...]:
    """The output at each step, the last h and the last c. The shapes are those of `tw.LSTM`."""
    return _recur(LSTM(direction=direction), x, weights_layer, weights_iter, bias, h, c)


def _recur(descriptor: Descriptor, *inputs: X | None) -> tuple[X, ...]:
    names = ("src_layer", "weights_layer", "weights_iter", "bias", "src_iter", "src_iter_c")
    results = functions.run(descriptor, **dict(zip(names, inputs, strict=False)))
    return tuple(results[name] for name in ("dst_layer", "dst_iter", "dst_iter_c") if name in results)
