"""A BERT encoder with random weights: as ONNX, taken apart as PyTorch's exporter does it, and in float64 NumPy."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tensorwire_engine.core.cached import cached_property

EPSILON = 1e-12


@dataclass(frozen=True)
class Encoder:
    """The defaults are those of all-MiniLM-L6-v2."""

    layers: int = 6
    width: int = 384
    heads: int = 12
    words: int = 30522
    positions: int = 512

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        random, width = np.random.default_rng(0), self.width
        dims = {"words": (self.words, width), "positions": (self.positions, width)}
        linears = dict.fromkeys(["query", "key", "value", "mix"], (width, width))
        linears |= {"up": (width, 4 * width), "down": (4 * width, width)}
        for layer in range(self.layers):
            for name, (inputs, outputs) in linears.items():
                dims |= {f"{name}{layer}": (inputs, outputs), f"{name}{layer}.bias": (outputs,)}
        for norm in range(2 * self.layers + 1):
            dims |= {f"norm{norm}.scale": (width,), f"norm{norm}.bias": (width,)}
        return {
            name: random.standard_normal(own, np.float32) / math.sqrt(own[0]) + name.endswith("scale")
            for name, own in dims.items()
        }

    def reference(self, ids: np.ndarray) -> np.ndarray:
        """For one sequence without padding."""
        w = self.weights

        def norm(x: np.ndarray, name: str) -> np.ndarray:
            centred = x - x.mean(-1, keepdims=True)
            return centred / np.sqrt(x.var(-1, keepdims=True) + EPSILON) * w[f"{name}.scale"] + w[f"{name}.bias"]

        def linear(x: np.ndarray, name: str) -> np.ndarray:
            return x @ w[name] + w[f"{name}.bias"]

        x = norm(w["words"][ids].astype(np.float64) + w["positions"][: len(ids)], "norm0")
        for n in range(self.layers):
            parts = (linear(x, f"{name}{n}") for name in ("query", "key", "value"))
            query, key, value = (part.reshape(len(ids), self.heads, -1).swapaxes(0, 1) for part in parts)
            weights = np.exp(query @ key.mT / math.sqrt(query.shape[-1]))
            mixed = (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)
            x = norm(x + linear(mixed, f"mix{n}"), f"norm{2 * n + 1}")
            up = linear(x, f"up{n}")
            x = norm(
                x + linear(up * (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2, f"down{n}"), f"norm{2 * n + 2}"
            )
        return x

    def model(self) -> onnx.ModelProto:
        """From `input_ids` and `attention_mask`, both `[batch, sequence]`, to `hidden`."""
        nodes = []

        def op(op_type: str, *inputs: str | float | list[int], **attributes: object) -> str:
            names = [name if isinstance(name, str) else constant(name) for name in inputs]
            nodes.append(helper.make_node(op_type, names, [f"v{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def constant(value: float | list[int]) -> str:
            dtype = np.float32 if isinstance(value, float) else np.int64
            return op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

        def norm(x: str, name: str) -> str:
            centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
            deviation = op("Sqrt", op("Add", op("ReduceMean", op("Pow", centred, 2.0), axes=[-1]), EPSILON))
            return op("Add", op("Mul", op("Div", centred, deviation), f"{name}.scale"), f"{name}.bias")

        def linear(x: str, name: str) -> str:
            return op("Add", f"{name}.bias", op("MatMul", x, name))

        def reshaped(x: str, *last: int) -> str:
            return op("Reshape", x, op("Concat", op("Gather", op("Shape", x), [0, 1]), list(last), axis=0))

        def heads(x: str, name: str, *order: int) -> str:
            return op("Transpose", reshaped(linear(x, name), self.heads, -1), perm=[0, *order])

        kept = op("Cast", op("Unsqueeze", "attention_mask", axes=[1, 2]), to=TensorProto.FLOAT)
        mask = op("Mul", op("Sub", 1.0, kept), float(np.finfo(np.float32).min))
        places = op("Slice", "positions", [0], op("Gather", op("Shape", "input_ids"), [1]))
        x = norm(op("Add", op("Gather", "words", "input_ids"), places), "norm0")
        for n in range(self.layers):
            scores = op("MatMul", heads(x, f"query{n}", 2, 1, 3), heads(x, f"key{n}", 2, 3, 1))
            weights = op("Softmax", op("Add", op("Div", scores, math.sqrt(self.width // self.heads)), mask), axis=3)
            mixed = op("Transpose", op("MatMul", weights, heads(x, f"value{n}", 2, 1, 3)), perm=[0, 2, 1, 3])
            x = norm(op("Add", linear(reshaped(mixed, self.width), f"mix{n}"), x), f"norm{2 * n + 1}")
            up = linear(x, f"up{n}")
            gelu = op("Mul", op("Mul", up, op("Add", op("Erf", op("Div", up, math.sqrt(2))), 1.0)), 0.5)
            x = norm(op("Add", linear(gelu, f"down{n}"), x), f"norm{2 * n + 2}")
        nodes[-1].output[0] = "hidden"

        described, dims = helper.make_tensor_value_info, ["batch", "sequence"]
        inputs = [described(name, TensorProto.INT64, dims) for name in ("input_ids", "attention_mask")]
        weights = [numpy_helper.from_array(array, name) for name, array in self.weights.items()]
        output = described("hidden", TensorProto.FLOAT, [*dims, self.width])
        graph = helper.make_graph(nodes, "encoder", inputs, [output], weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7)
