"""Seeded random dims, layouts, values and attributes."""

import math
import random

import numpy as np

from .formulas import BINARY
from .harness import NUMPY, Laid, memory
from .offsets import LETTERS

FLOATS = ("f32", "bf16", "f16")
FLOAT8S = ("f8_e4m3", "f8_e5m2")
INTEGERS = ("s8", "u8", "s32")
DTYPES = tuple(name for name in NUMPY if name != "f64")  # the models that judge these draws are f64 themselves

# Defined everywhere and of modest slope, so that a long chain of them stays finite and its bounds narrow.
_TAME = ("relu", "elu", "tanh", "logistic", "abs", "linear", "soft_relu", "swish", "mish", "gelu_erf", "gelu_tanh")
_TAME += ("hardsigmoid", "hardswish", "clip")


def normal(dims, dtype="f32", layout=None, *, seed=0, mean=0.0):
    values = np.random.default_rng(seed).standard_normal(dims, np.float32) + np.float32(mean)
    return Laid(np.asarray(values).astype(NUMPY[dtype]), layout)


def dropout_inputs(probability, seed, offset):
    return {
        "dropout_probability": np.array([probability], np.float32),
        "dropout_seed": np.array([seed], np.int64),
        "dropout_offset": np.array([offset], np.int64),
    }


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def dims(self, least_rank=0, most_rank=12, elements=1500):
        rank = self.randint(least_rank, most_rank if self.chance(0.3) else min(most_rank, 4))
        dims = []
        for _ in range(rank):
            sizes = (1, 2, 2, 3) if rank > 5 else (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 32)
            dims.append(self.choice([size for size in sizes if size * math.prod(dims) <= elements]))
        if rank and self.chance(0.07):
            dims[0] = 0
        self.shuffle(dims)
        return dims

    def broadcast(self, dims):
        return [1 if self.chance(0.4) else dim for dim in dims]

    def layout(self, dims):
        order = self.sample(range(len(dims)), len(dims))
        style = self.choice(["row-major", "permuted", "blocked", "blocked", "strided"])
        if style == "row-major" or not dims:
            return LETTERS[: len(dims)]
        if style == "strided":
            strides, span = [0] * len(dims), self.choice([1, 1, 2])
            for axis in order:
                strides[axis], span = span, span * max(dims[axis], 1) + self.choice([0, 0, 1, 3])
            return strides
        count = self.choice([1, 1, 2, 3]) if style == "blocked" else 0
        blocks = [(self.choice([1, 2, 3, 4, 8, 16][: 7 - count]), self.choice(order)) for _ in range(count)]
        blocked = {axis for _, axis in blocks}
        outer = "".join(LETTERS[axis].upper() if axis in blocked else LETTERS[axis] for axis in order)
        return outer + "".join(f"{size}{LETTERS[axis]}" for size, axis in blocks)

    def memory(self, dims, dtypes=FLOATS):
        return memory(dims, self.choice(dtypes), self.layout(dims))

    def values(self, dims, dtype="f32", positive=False):
        numbers = np.random.default_rng(self.getrandbits(32))
        if dtype in (*FLOATS, *FLOAT8S):
            values = numbers.uniform(0.25, 3, dims) if positive else numbers.normal(0, 1.5, dims)
        else:
            values = numbers.integers(1 if positive else 0 if dtype in ("u8", "bool") else -9, 10, dims)
            values = values % 2 if dtype == "bool" and not positive else values
        return np.asarray(values).astype(NUMPY[dtype])

    def tensor(self, dims, dtypes=FLOATS, positive=False):
        return Laid(self.values(dims, self.choice(dtypes), positive), self.layout(dims))

    def condition(self, dims):
        values = np.asarray(self.values(dims, "s8") * self.values(dims, "bool"))
        return Laid(values.astype(NUMPY[self.choice(["s8", "u8", "bool"])]), self.layout(dims))

    def parameters(self, algorithm):
        if algorithm.startswith("clip"):
            return {"alpha": self.uniform(-2, 0), "beta": self.uniform(0, 2)}
        return {} if self.chance(0.4) else {"alpha": self.uniform(0.1, 1.2), "beta": self.uniform(-1, 1)}

    def post_ops(self, op, inputs, length=None):
        """Adds a chain to `op`, which has a whole `dst`, and its tensors to `inputs`."""
        length = self.choice([0, 0, 1, 2, 3, 5]) if length is None else length
        kinds = self.choices(["eltwise", "eltwise", "binary", "binary", "prelu"], k=length)
        if kinds and self.chance(0.4):
            kinds[self.randrange(length)] = "sum"
        for kind in kinds:
            self.post_op(op, inputs, kind, is_long=length > 5)

    def post_op(self, op, inputs, kind, is_long=False):
        dst, chain = op["dst"], op.setdefault("post_ops", [])
        dims, prefix, fields = dst["dims"], f"post_op_{len(chain)}_", {}
        if kind == "sum":
            inputs["dst"] = Laid(self.values(dims, dst["dtype"]), dst.get("format", dst.get("strides")))
            fields = {"scale": self.uniform(-2, 2), "zero_point": self.choice([0, 3])}
            if dst["dtype"] == "s8" and self.chance(0.5):
                fields["dtype"] = "u8"
        elif kind == "eltwise":
            algorithm = self.choice(_TAME)
            fields = {"algorithm": algorithm, "scale": self.choice([1, 1.5, -1]), **self.parameters(algorithm)}
        elif kind == "binary":
            # A comparison forgets all that came before it, which would leave most of a long chain untested.
            fields["algorithm"] = self.choice(["add", "sub", "mul", "div"] if is_long else [*BINARY, "select"])
            is_divisor = fields["algorithm"] == "div"
            inputs[prefix + "src_1"] = self.tensor(self.broadcast(dims), FLOATS + INTEGERS, positive=is_divisor)
            if fields["algorithm"] == "select":
                inputs[prefix + "src_2"] = self.condition(self.broadcast(dims))
        else:
            fields["mask"] = self.getrandbits(len(dims))
            channels_last = "a" + LETTERS[2 : len(dims)] + "b" if len(dims) > 1 else None
            inputs[prefix + "weights"] = Laid(self.values(_masked(dims, fields["mask"])), channels_last)
        chain.append({"kind": kind, **fields})

    def dropout(self, op, inputs):
        if self.chance(0.3):
            op["dropout"] = True
            offset = self.choice([0, 1, self.getrandbits(64) - 2**63])
            inputs |= dropout_inputs(self.uniform(0, 0.8), self.getrandbits(64) - 2**63, offset)

    def quantization(self, op, inputs, attribute, name, dims, masks=(0,)):
        if self.chance(0.35):
            mask = self.choice(masks)
            op.setdefault(attribute, {})[name] = {"mask": mask}
            count = [math.prod(_masked(dims, mask))]
            is_scale = attribute == "scales"
            inputs[f"{attribute}_{name}"] = self.values(count, "f32" if is_scale else "s32", positive=is_scale)


def _masked(dims, mask):
    return [dim if mask >> axis & 1 else 1 for axis, dim in enumerate(dims)]
