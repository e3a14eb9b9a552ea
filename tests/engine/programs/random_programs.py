"""Draws a program, and computes it in PyTorch's float64 as it goes."""

import math
import random

import numpy as np
import torch
from torch.nn import functional

from tests.engine.harness import Laid

from .workbench import op, program

FUNCTIONS = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "gelu_erf": functional.gelu,
    "swish": functional.silu,
    "neg": torch.neg,
    "sin": torch.sin,
}
OPERATORS = {"add": torch.add, "sub": torch.sub, "mul": torch.mul}


class RandomProgram:
    def __init__(self, seed, length):
        self.draw = random.Random(seed)
        self.noise = np.random.default_rng(seed)
        self.inputs, self.values, self.ops, self.recent = {}, {}, [], []
        self.recent.append(
            self.input([self.draw.choice([1, 2, 3]), self.draw.choice([2, 4]), 4, self.draw.choice([3, 4])])
        )
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        while len(self.ops) < length:
            # Mostly chains, which fuse; sometimes an older value, which then has two uses.
            name = self.recent[-1] if self.draw.random() < 0.8 else self.draw.choice(self.recent)
            self.draw.choice([*steps, self.step_eltwise, self.step_binary, self.step_binary])(name, self.values[name])
        made = self.recent[1:]
        self.outputs = sorted({made[-1], *self.draw.sample(made, self.draw.choice([0, 0, 1, 2]))})

    def descriptor(self, **fields):
        return program(list(self.inputs), self.ops, self.outputs, **fields)

    def input(self, dims, positive=False, fixed=False):
        name, values = f"in{len(self.inputs)}", self.noise.uniform(0.5 if positive else -1, 1, dims).astype(np.float32)
        letters = list("abcdef"[: len(dims)])
        self.draw.shuffle(letters)
        blocked = "aBcd4b" if len(dims) == 4 else None
        self.inputs[name] = Laid(values, None if fixed else self.draw.choice([None, None, "".join(letters), blocked]))
        self.values[name] = torch.tensor(values, dtype=torch.float64, requires_grad=not positive)
        return name

    def add(self, kind, args, result, **fields):
        name = f"v{len(self.values)}"
        self.ops.append(op(kind, f"{args} dst={name}", **fields))
        self.values[name] = result
        self.recent.append(name)
        return name

    def operand(self, x):
        """Something that broadcasts to x: an earlier value, a new input, or a fill."""
        alike = [name for name in self.recent if self.values[name].shape == x.shape]
        dims = [self.draw.choice([dim, 1]) for dim in x.shape]
        choice = self.draw.random()
        if choice < 0.45 and alike:
            return self.draw.choice(alike)
        if choice < 0.75:
            return self.input(dims)
        name = self.add("fill", "", torch.full(dims, 0.75, dtype=torch.float64), value=0.75, dst={"dims": dims})
        return self.recent.pop() and name

    def with_post_ops(self, kind, args, result, **fields):
        post_ops = []
        for index in range(self.draw.choice([0, 0, 1, 2])):
            if self.draw.random() < 0.5:
                algorithm, scale = self.draw.choice(list(FUNCTIONS)), self.draw.choice([1, 0.5])
                post_ops.append({"kind": "eltwise", "algorithm": algorithm, "scale": scale})
                result = scale * FUNCTIONS[algorithm](result)
            else:
                algorithm, other = self.draw.choice(list(OPERATORS)), self.operand(result)
                post_ops.append({"kind": "binary", "algorithm": algorithm})
                args += f" post_op_{index}_src_1={other}"
                result = OPERATORS[algorithm](result, self.values[other])
        return self.add(kind, args, result, post_ops=post_ops, **fields)

    def step_eltwise(self, name, x):
        algorithm = self.draw.choice(["relu", *FUNCTIONS])
        self.with_post_ops("eltwise", f"src={name}", FUNCTIONS[algorithm](x), algorithm=algorithm)

    def step_binary(self, name, x):
        algorithm, pair = self.draw.choice(list(OPERATORS)), [name, self.operand(x)]
        self.draw.shuffle(pair)
        result = OPERATORS[algorithm](*(self.values[own] for own in pair))
        self.with_post_ops("binary", f"src={pair[0]} src_1={pair[1]}", result, algorithm=algorithm)

    def step_matmul(self, name, x):
        if x.dim() >= 2:
            weights = self.input([*[1] * (x.dim() - 2), x.shape[-1], self.draw.choice([2, 4])])
            self.with_post_ops("matmul", f"src={name} weights={weights}", x @ self.values[weights])

    def step_convolution(self, name, x):
        if x.dim() == 4:
            weights = self.input([4, x.shape[1], 3, 3])
            bias = self.input([4]) if self.draw.random() < 0.5 else None
            result = functional.conv2d(x, self.values[weights], self.values.get(bias), padding=1)
            args = f"src={name} weights={weights}" + (f" bias={bias}" if bias else "")
            if self.draw.random() < 0.5:
                self.step_batch_norm(self.add("convolution", args, result, padding_l=1), result)
            else:
                self.with_post_ops("convolution", args, result, padding_l=1)

    def step_batch_norm(self, name, x):
        if not 2 <= x.dim() <= 5 or x.numel() < 4 * x.shape[1]:
            return
        scale, shift = (self.input([x.shape[1]]) for _ in range(2))
        args, statistics = f"src={name} scale={scale} shift={shift}", [None, None]
        if is_fixed := self.draw.random() < 0.5:
            mean, variance = (self.input([x.shape[1]], positive=True) for _ in range(2))
            args, statistics = f"{args} mean={mean} variance={variance}", [self.values[mean], self.values[variance]]
        x = functional.batch_norm(x, *statistics, self.values[scale], self.values[shift], not is_fixed, eps=0.125)
        flags = {"use_scale": True, "use_shift": True, "use_global_stats": is_fixed, "epsilon": 0.125}
        name = self.add("batch_normalization", args, x, **flags)
        if self.draw.random() < 0.4:
            other = self.input(list(x.shape))
            x = x + self.values[other]
            name = self.add("binary", f"src={other} src_1={name}", x, algorithm="add")
        if self.draw.random() < 0.7:
            self.add("eltwise", f"src={name}", x.relu(), algorithm="relu")

    def step_layer_norm(self, name, x):
        if 2 <= x.dim() <= 5:
            result = functional.layer_norm(x, x.shape[-1:], eps=0.125)
            self.with_post_ops("layer_normalization", f"src={name}", result, epsilon=0.125)

    def step_softmax(self, name, x):
        axis = self.draw.randrange(x.dim())
        self.with_post_ops("softmax", f"src={name}", x.softmax(axis), axis=axis)

    def step_pooling(self, name, x):
        # Only of a value with no ties, whose gradient would have no one place to go.
        if (
            x.dim() == 4
            and min(x.shape[2:]) >= 2
            and len(x.unique()) == x.numel()
            and x.flatten().sort()[0].diff().min() > 1e-5
        ):
            result = functional.max_pool2d(x, 2, 1)
            self.with_post_ops("pooling", f"src={name}", result, algorithm="max", kernel=2, strides=1)

    def step_reduction(self, name, x):
        axis = self.draw.randrange(x.dim())
        if x.shape[axis] > 1:
            result = x.mean(axis, keepdim=True)
            self.with_post_ops("reduction", f"src={name}", result, algorithm="mean", dst={"dims": list(result.shape)})

    def step_reshape(self, name, x):
        dims, left = [], x.numel()
        for _ in range(self.draw.choice([1, 2, 3, 3])):
            dims.append(self.draw.choice([dim for dim in range(1, min(left, 8) + 1) if not left % dim]))
            left //= dims[-1]
        self.add("reshape", f"src={name}", x.reshape(*dims, left), dst={"dims": [*dims, left]})

    def step_transpose(self, name, x):
        order = self.draw.sample(range(x.dim()), x.dim())
        self.add("transpose", f"src={name}", x.permute(order), permutation=order)

    def step_slice(self, name, x):
        starts, steps = (
            [self.draw.choice([0, 0, dim // 2]) for dim in x.shape],
            self.draw.choices([1, 1, 1, 2], k=x.dim()),
        )
        result = x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
        self.add("slice", f"src={name}", result, starts=starts, steps=steps)

    def step_concat(self, name, x):
        other = self.draw.choice([own for own in self.recent if self.values[own].shape == x.shape])
        axis = self.draw.randrange(x.dim())
        if math.prod(x.shape) < 400:
            self.add("concat", f"src={name} src_1={other}", torch.cat([x, self.values[other]], axis), axis=axis)

    def step_reorder(self, name, x):
        order = "".join(self.draw.sample("abcdef"[: x.dim()], x.dim()))
        self.add("reorder", f"src={name}", x + 0, dst={"format": order})

    def step_nested(self, name, x):
        inner = [
            op("eltwise", "src=src dst=t", algorithm="tanh"),
            op("binary", "src=t src_1=other dst=dst", algorithm="mul"),
        ]
        other = self.operand(x)
        result = x.tanh() * self.values[other]
        self.add("program", f"src={name} other={other}", result, inputs=["src", "other"], ops=inner, outputs=["dst"])
