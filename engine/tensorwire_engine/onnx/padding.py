"""Lowers a decoder for caches that are padded at the front, so that the program serves any amount of padding.

Besides the ordinary values there are two sorts:

- A *padded* value is on the device. Without the first `padding` elements of one axis, it is the model's true value.
- A *hosted* value is true and known, but differs from step to step. The host computes it again from a `Tape`. Where the
  device reads it, it becomes an input of the program. Where it decides dims, the tape checks that they stay the same.

A node that reads a padded value needs a rule here which shows that the padding stays out of the true results. Axes are
counted from the end, as broadcasting aligns them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..core.dtypes import Array, DType
from ..core.layout import Dims
from ..core.memory import MemoryDesc
from ..programs import functions as F
from .evaluation import Unfinished, Values, evaluate, results_of
from .operators import deciding_places, operator_for
from .shape_arithmetic import LARGEST, computed, is_shape_arithmetic
from .structure import Graph, Node
from .tape import Tape
from .values import Value, known

SPARE = 1
"""Further padding of the inputs, which the program drops. After a step of one token, its output then fits as it is."""

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Where", "Min", "Max", "And", "Or", "Not", "Equal", "IsNaN")
_COPIES = ("Identity", "Cast", "CastLike")
_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze")
_ALONG_ANOTHER_AXIS = ("Gather", "Split", "Slice")
_HIDING = Node("Where", "padding", ["is true", "scores", "lowest"], ["hidden"], {}, 16)

Inputs = list[Any]
Results = tuple[Sequence[Any], int | None]
"""With their padded axis."""


class Unpaddable(Exception):
    """The model does something with its caches for which there is no rule."""


def _require(condition: object) -> None:
    if not condition:
        raise Unpaddable


class PaddedLowering:
    def __init__(self, hosted: Mapping[str, Array], axes: Mapping[str, int], padding: int) -> None:
        """`axes` has the growing axis of each input that has one. Those that are not `hosted` come padded."""
        self.tape = Tape()
        self._inputs, self._input_axes, self._padding = hosted, axes, padding
        self._axes: dict[Value, int] = {}
        self._zero_padded: set[Value] = set()
        self._registers: dict[Value, int] = {}
        self._steady_dims: dict[Value, Array] = {}
        """For the `Shape` of a padded value: which of its entries are the same at every step."""
        self._feeds: dict[int, Value] = {}
        self._attends = False
        """A model without attention is no decoder. Padding would only make it slower."""

    def evaluate(self, graph: Graph, nodes: Iterable[Node], values: Values) -> Unfinished:
        for name, array in self._inputs.items():
            values[name] = self._hosted(array, self.tape.input(name))
        for name in self._input_axes.keys() - self._inputs.keys():
            values[name] = F.slice_axis(values[name], self._input_axes[name], SPARE, None)
            self._axes[values[name]] = self._input_axes[name]
            self._zero_padded.add(values[name])
        unfinished = evaluate(nodes, values, self._results_of)
        _require(self._attends and not any(unfinished))
        for name in graph.outputs:
            _require(isinstance(values[name], Value))
            if values[name] in self._axes:
                self.tape.padded_outputs[name] = self._axes[values[name]], values[name] in self._zero_padded
            values[name] = self._fed(values[name])
        return unfinished

    def _results_of(self, node: Node, inputs: Inputs) -> Sequence[Any]:
        tensors = [own for own in inputs if isinstance(own, Value)]
        padded = [own for own in tensors if own in self._axes]
        if node.op_type == "Shape" and tensors[0] in self._axes:
            return [self._true_shape(node, tensors[0])]
        if node.op_type == "CastLike" and tensors[0] not in self._axes:
            padded = []
        if padded:
            results, axis = self._rule(node)(node, inputs, padded[0])
            self._axes |= dict.fromkeys(results, axis) if axis else {}
            if node.op_type not in (*_ELEMENTWISE, "MatMul", "Softmax") and self._zero_padded.issuperset(padded):
                self._zero_padded.update(own for own in results if own in self._axes)
            return results
        if any(own in self._registers for own in tensors) and (result := self._on_the_host(node, inputs)):
            return [result]
        return self._lowered(node, inputs)

    def _lowered(self, node: Node, inputs: Inputs) -> Sequence[Any]:
        """By the ordinary operator. Hosted inputs that decide dims must keep their values, and the others are fed."""
        deciding = deciding_places(node)
        for place in deciding:
            self._grown(inputs[place], 0)
        return results_of(node, [own if place in deciding else self._fed(own) for place, own in enumerate(inputs)])

    # The host's share

    def _hosted(self, array: Array, register: int) -> Value:
        value = known(array)
        self._registers[value] = register
        return value

    def _register(self, value: Value) -> int:
        if value in self._registers:
            return self._registers[value]
        assert value.known is not None
        return self.tape.step(value.name or (value.desc, value.known.tobytes()), lambda: value.known)

    def _on_the_host(self, node: Node, inputs: Inputs) -> Value | None:
        """An embedding's table is on the device already, so a `Gather` from a weight stays there."""
        if not all(isinstance(own, Value) and own.known is not None for own in inputs):
            return None
        step: Callable[..., Any] = partial(_computed, node)
        if node.op_type == "Shape":
            step = partial(_shape, node)
        elif not is_shape_arithmetic(node) or (node.op_type == "Gather" and inputs[0].name):
            return None
        if (array := step(*(own.known for own in inputs))) is None:
            return None
        first, *rest = inputs
        picks = node.op_type in ("Gather", "Slice") and self._registers.keys().isdisjoint(rest)
        if picks and first in self._steady_dims and step(self._steady_dims[first], *(own.known for own in rest)).all():
            return known(array)
        return self._hosted(array, self.tape.step(_key(node), step, *map(self._register, inputs)))

    def _true_shape(self, node: Node, x: Value) -> Value:
        part = slice(node.attributes.get("start"), node.attributes.get("end"))
        dims, grows = np.array(x.dims)[part], (np.arange(-len(x.dims), 0) == self._axes[x])[part]
        if not grows.any():
            return known(dims)
        register = self.tape.step((dims.tobytes(), grows.tobytes()), lambda count: dims - count * grows, Tape.PADDING)
        shape = self._hosted(dims - self._padding * grows, register)
        self._steady_dims[shape] = ~grows
        return shape

    def _grown(self, size: Value, grows: Any) -> Value:
        """A value that decides dims, with the padding added where it `grows`. That must be the same at every step."""
        if size not in self._registers:
            _require(not np.any(grows))
            return size
        assert size.known is not None
        wanted = size.known + self._padding * grows if np.any(grows) else size.known

        def check(true: Array, count: int) -> bool | None:
            return (true.shape == wanted.shape and np.array_equal(true + count * grows, wanted)) or None

        self.tape.step(
            ("check", wanted.shape, wanted.tobytes(), repr(grows)), check, self._registers[size], Tape.PADDING
        )
        return known(wanted)

    def _fed(self, value: Any, axis: int | None = None) -> Any:
        """A hosted value as an input of the program, padded along the `axis`. Any other value is returned as it is."""
        if not isinstance(value, Value) or value not in self._registers:
            return value
        rank = len(value.dims)
        grows = np.arange(-rank, 0) == axis
        dims = tuple((value.dims + self._padding * grows).tolist()) if axis else value.dims
        _require(math.prod(dims) <= LARGEST)
        register = self.tape.step(
            ("feed", dims, axis), partial(_to_dims, dims, axis), self._registers[value], Tape.PADDING
        )
        return self._feed(register, MemoryDesc(dims, value.dtype))

    def _feed(self, register: int, desc: MemoryDesc) -> Value:
        if register not in self._feeds:
            self._feeds[register] = Value(desc, name=f"h{register}")
            self.tape.feeds[f"h{register}"] = register
        return self._feeds[register]

    def _aligned(self, value: Value, axis: int, size: int) -> Value:
        """An operand that meets a padded axis of this size: it broadcasts along that axis, or is padded too."""
        if value in self._axes:
            _require(self._axes[value] == axis and value.dims[axis] == size)
            return value
        if len(value.dims) < -axis or value.dims[axis] == 1:
            return self._fed(value)  # type: ignore[no-any-return]
        _require(value in self._registers and value.dims[axis] + self._padding == size)
        return self._fed(value, axis)  # type: ignore[no-any-return]

    # The rules. Each takes a node, its inputs, and the first of them that is padded.

    def _rule(self, node: Node) -> Callable[[Node, Inputs, Value], Results]:
        operator = operator_for(node.op_type, node.version)
        if operator and "padding" in operator.parameters:
            return self._attention
        rules = {
            **dict.fromkeys(_ELEMENTWISE, self._elementwise),
            **dict.fromkeys(_COPIES, self._copy),
            **dict.fromkeys(_RESHAPES, self._reshape),
            **dict.fromkeys(_ALONG_ANOTHER_AXIS, self._along_another_axis),
            "Concat": self._concat, "Transpose": self._transpose, "Expand": self._expand, "MatMul": self._matmul,
            "Softmax": self._softmax,
        }  # fmt: skip
        _require(node.op_type in rules)
        return rules[node.op_type]

    def _copy(self, node: Node, inputs: Inputs, x: Value) -> Results:
        return self._lowered(node, inputs), self._axes[x]

    def _elementwise(self, node: Node, inputs: Inputs, x: Value) -> Results:
        """The padding must stay finite, so it may divide nothing."""
        axis = self._axes[x]
        operands = [self._aligned(own, axis, x.dims[axis]) for own in inputs]
        _require(not node.attributes and (node.op_type != "Div" or operands[1].dims[axis:][:1] != x.dims[axis:][:1]))
        return results_of(node, operands), axis

    def _concat(self, node: Node, inputs: Inputs, x: Value) -> Results:
        axis, (first, *rest) = self._axes[x], (own for own in inputs if own in self._registers or 0 not in own.dims)
        if _from_the_end(node.attributes["axis"], x) == axis:
            _require(first is x and self._axes.keys().isdisjoint(rest))
        else:
            _require(all(self._axes.get(own) == axis for own in (first, *rest)))
        return self._lowered(node, inputs), axis

    def _transpose(self, node: Node, inputs: Inputs, x: Value) -> Results:
        order = node.attributes.get("perm") or range(len(x.dims))[::-1]
        return self._lowered(node, inputs), order.index(len(x.dims) + self._axes[x]) - len(x.dims)

    def _along_another_axis(self, node: Node, inputs: Inputs, x: Value) -> Results:
        axis = self._axes[x]
        _require(x is inputs[0] and self._axes.keys().isdisjoint(inputs[1:]))
        if node.op_type == "Slice":
            _require(len(inputs) > 3 and inputs[3])
            _require(all(_from_the_end(own, x) != axis for own in inputs[3].known.tolist()))
        else:
            _require(_from_the_end(node.attributes["axis"], x) < axis)
        return self._lowered(node, inputs), axis

    def _reshape(self, node: Node, inputs: Inputs, x: Value) -> Results:
        """The padded axis must stay one axis. The node is first tried on the true dims, to see which."""
        axis, true = self._axes[x], list(x.dims)
        true[axis] -= self._padding
        _require(node.op_type != "Squeeze" or len(inputs) > 1 or node.attributes.get("axes"))
        dims = results_of(node, [Value(MemoryDesc(true, x.dtype)), *inputs[1:]])[0].dims
        places = [own for own in range(-len(dims), 0) if math.prod(dims[own:]) == math.prod(true[axis:])]
        places = [own for own in places if dims[own] == true[axis]]
        _require(len(places) == 1)
        if node.op_type == "Reshape":
            inputs = [x, self._grown(inputs[1], (np.arange(-len(dims), 0) == places[0]) & (inputs[1].known > 0))]
        (y,) = self._lowered(node, inputs)
        _require(y.dims[places[0]] == x.dims[axis])
        return [y], places[0]

    def _expand(self, node: Node, inputs: Inputs, x: Value) -> Results:
        dims = inputs[1].known
        grows = (np.arange(-len(dims), 0) == self._axes[x]) & (dims != 1)
        return self._lowered(node, [x, self._grown(inputs[1], grows)]), self._axes[x]

    def _matmul(self, node: Node, inputs: Inputs, x: Value) -> Results:
        """Queries times keys, or weights times values whose padding is zeros."""
        axes = tuple(map(self._axes.get, inputs))
        _require(min(len(own.dims) for own in inputs) > 1)
        _require(axes == (None, -1) or (axes == (-1, -2) and inputs[1] in self._zero_padded))
        return self._lowered(node, inputs), None if axes[0] else -1

    def _softmax(self, node: Node, inputs: Inputs, x: Value) -> Results:
        _require(self._axes[x] == _from_the_end(node.attributes["axis"], x) == -1)
        self._attends, places = True, np.arange(x.dims[-1])
        register = self.tape.step(("is true", len(places)), lambda count: places >= count, Tape.PADDING)
        is_true = self._feed(register, MemoryDesc(places.shape, DType.BOOL))
        return results_of(node, results_of(_HIDING, [is_true, x, known(-math.inf, x.dtype)])), -1

    def _attention(self, node: Node, inputs: Inputs, x: Value) -> Results:
        """The operator itself handles the padding. Its first result has none."""
        operator, operands = operator_for(node.op_type, node.version), []
        assert operator
        for role, own in zip(operator.input_names, inputs, strict=False):
            _require(not own or self._axes.get(own) == (-2 if role.startswith("past") else None))
            _require(own not in self._axes or own in self._zero_padded)
            if role == "total_length":
                own = self._grown(own, 1)
            elif own and role in ("mask", "attention_bias") and len(own.dims) > 1:
                _require(own in self._registers and own.dims[-1] > 1)
                own = self._fed(own, -1)
            operands.append(own)
        padding = self._feed(Tape.PADDING, MemoryDesc([], DType.S64))
        results = self._lowered(replace(node, attributes={**node.attributes, "padding": padding}), operands)
        self._axes |= dict.fromkeys(results[1:], -2)
        self._attends = True
        return results, None


def _from_the_end(axis: int, x: Value) -> int:
    return axis - len(x.dims) if axis >= 0 else axis


def _key(node: Node) -> Hashable:
    values = [(own.dtype, own.number) if isinstance(own, Value) else own for own in node.attributes.values()]
    return node.op_type, *node.attributes, repr(values)


def _computed(node: Node, *arrays: Array) -> Array | None:
    return computed(node, arrays)


def _shape(node: Node, x: Array) -> Array:
    return np.array(x.shape[node.attributes.get("start") : node.attributes.get("end")], np.int64)


def _to_dims(dims: Dims, axis: int | None, true: Array, padding: int) -> Array | None:
    """Puts `padding` zeros before the axis, and checks that the result has these dims."""
    if not axis:
        return true if true.shape == dims else None
    padded = np.zeros(dims, true.dtype)
    rest = padded[(*[slice(None)] * (len(dims) + axis), slice(padding, None))]
    if rest.shape != true.shape:
        return None
    rest[...] = true
    return padded
