"""ResNet-50 with random weights, as a program and in PyTorch."""

from __future__ import annotations

import torch
from torch import nn

import tensorwire as tw
from tensorwire_engine.programs.builder import Builder, Symbol


class Layer(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))
        nn.init.kaiming_normal_(self[0].weight)
        for statistic, low, high in [("weight", 0.5, 1), ("bias", -0.1, 0.1), ("running_var", 1, 2)]:
            nn.init.uniform_(getattr(self[1], statistic), low, high)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [Layer(inputs, width, 1), Layer(width, width, 3, stride), Layer(width, 4 * width, 1)]
        )
        self.shortcut = Layer(inputs, 4 * width, 1, stride) if inputs != 4 * width else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        first, second, third = self.layers
        return (third(second(first(x).relu()).relu()) + (self.shortcut(x) if self.shortcut else x)).relu()


class ResNet50(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.blocks, self.head = Layer(3, 64, 7, 2), nn.Sequential(), nn.Linear(2048, 1000)
        inputs = 64
        for width, count in [(64, 3), (128, 4), (256, 6), (512, 3)]:
            for index in range(count):
                self.blocks.append(Block(inputs, width, 2 if width > 64 and not index else 1))
                inputs = 4 * width

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(nn.functional.max_pool2d(self.stem(x).relu(), 3, 2, 1)).mean((2, 3)))


def inference_program(model: ResNet50, batch: int, **fields: object) -> tw.Program:
    """Op by op, with nothing fused by hand. It reads `images` and the model's tensors by name, and writes `logits`."""
    builder = Builder()
    names = {tensor: name for name, tensor in model.state_dict(keep_vars=True).items()}

    def given(**tensors: torch.Tensor) -> dict[str, Symbol]:
        return {
            argument: builder.input(names[tensor], tw.MemoryDesc(tensor.shape), constant=True)
            for argument, tensor in tensors.items()
        }

    def layer(module: Layer, x: Symbol) -> Symbol:
        convolution, norm = module
        window = tw.Convolution(strides=convolution.stride, padding_l=convolution.padding)
        x = builder.apply(window, src=x, **given(weights=convolution.weight))
        statistics = given(scale=norm.weight, shift=norm.bias, mean=norm.running_mean, variance=norm.running_var)
        return builder.apply(
            tw.BatchNormalization(use_global_stats=True, use_scale=True, use_shift=True), src=x, **statistics
        )

    def relu(x: Symbol) -> Symbol:
        return builder.apply(tw.Eltwise(algorithm="relu"), src=x)

    x = relu(layer(model.stem, builder.input("images", tw.MemoryDesc([batch, 3, 224, 224]))))
    x = builder.apply(tw.Pooling(algorithm="max", kernel=3, strides=2, padding_l=1), src=x)
    for block in model.blocks:
        first, second, third = block.layers
        branch = layer(third, relu(layer(second, relu(layer(first, x)))))
        x = relu(
            builder.apply(
                tw.Binary(algorithm="add"), src=branch, src_1=layer(block.shortcut, x) if block.shortcut else x
            )
        )
    x = builder.apply(tw.Reduction(algorithm="mean", dst={"dims": [batch, 2048, 1, 1]}), src=x)
    x = builder.apply(tw.Reshape(dst={"dims": [batch, 2048]}), src=x)
    logits = builder.apply(tw.InnerProduct(), src=x, **given(weights=model.head.weight, bias=model.head.bias))
    return builder.program({"logits": logits}, **fields)
