"""A primitive with its tensors on the device, ready to be launched again and again."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from tensorwire_engine.compiler.device import Queue
from tensorwire_engine.compiler.scratch import SCRATCHPAD
from tensorwire_engine.compiler.view import View
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.engine import Engine

_DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16"}


class Stored(NamedTuple):
    desc: MemoryDesc
    memory: Any


def upload(engine: Engine, queue: Queue, tensor: torch.Tensor) -> Stored:
    """Keeps the layout of `tensor`, which is dense."""
    desc = MemoryDesc(tensor.shape, _DTYPES[tensor.dtype], strides=tensor.stride())
    stored = Stored(desc, engine.device.allocate(desc.size_bytes))
    queue.write(stored.memory, 0, tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).cpu().numpy())
    return stored


def download(queue: Queue, stored: Stored, device: torch.device) -> torch.Tensor:
    raw = np.empty(stored.desc.size_bytes, np.uint8)
    queue.finish()
    queue.read(stored.memory, 0, raw)
    dtype = next(dtype for dtype, name in _DTYPES.items() if name == stored.desc.dtype)
    return torch.from_numpy(raw).to(device).view(dtype).as_strided(stored.desc.dims, View.of(stored.desc, "").strides)


class Resident:
    """Adds the primitive's outputs to `tensors`, which holds its inputs."""

    def __init__(self, engine: Engine, descriptor: dict[str, Any], tensors: dict[str, Stored]) -> None:
        operation = resolve_json(descriptor, {name: stored.desc for name, stored in tensors.items()})
        self._primitive = engine.primitive(operation)
        for name, (desc, role) in operation.arguments.items():
            if role == "output":
                tensors[name] = Stored(desc, engine.device.allocate(desc.size_bytes))
        self._buffers = {name: stored.memory for name, stored in tensors.items()}
        self._buffers[SCRATCHPAD] = engine.device.allocate(self._primitive.scratchpad_bytes + 1)

    def __call__(self, queue: Queue) -> None:
        self._primitive.execute(queue, self._buffers)
