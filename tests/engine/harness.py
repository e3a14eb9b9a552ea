"""Runs one descriptor in process, on memory that is as hostile as the rules allow.

    y = run("cpu", {"kind": "eltwise", "algorithm": "exp"}, src=Laid(x, "nChw16c"))["dst"]

The padding of inputs holds NaN, and pooled memory is poisoned so that a byte left unwritten shows. The padding of
outputs must come back zero, and the bytes past their end untouched.
"""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.engines import Engines
from tensorwire_engine.programs.binding import resolve_json
from tensorwire_engine.runtime.session import Session
from tensorwire_engine.wire.request import parse_request

from .offsets import offsets

NUMPY = {
    "f32": np.float32,
    "f64": np.float64,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "s64": np.int64,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
    "bool": np.bool_,
}
_GARBAGE = 0xFF  # NaN in every floating dtype
_POISON = 0x7B  # large and finite, so that it cannot pass for an expected NaN


def dtype_of(values):
    return next(name for name, numpy in NUMPY.items() if values.dtype == numpy)


class Laid(NamedTuple):
    """An input in a layout: a format tag, a list of strides, or None for row-major."""

    values: np.ndarray
    layout: str | list[int] | None = None

    @property
    def spec(self):
        return memory(self.values.shape, dtype_of(self.values), self.layout)


class Outputs(dict):
    """Arrays in logical order, by argument."""

    primitive = None


def memory(dims, dtype="f32", layout=None):
    """A memory descriptor as JSON."""
    spelled = {} if layout is None else {"format" if isinstance(layout, str) else "strides": layout}
    return {"dims": list(dims), "dtype": dtype, **spelled}


@functools.cache
def poisoned_engine(name, threads=None, purpose=None):
    """Each `purpose` gets an engine, and so a cache, of its own."""
    engine = Engines(cpu_threads=threads).get(name)
    take = engine.pool.take

    def take_poisoned(size, account):
        block = take(size, account)
        with engine.device.queue() as queue:
            queue.write(block.memory, 0, np.full(block.size, _POISON, np.uint8))
        block.is_fresh = False
        return block

    engine.pool.take = take_poisoned
    return engine


def run(engine, descriptor, /, **inputs):
    """`engine` may be a name. An input is an array, a `Laid` one, or a list, which becomes f32."""
    engine = poisoned_engine(engine) if isinstance(engine, str) else engine
    inputs = {name: _as_laid(given) for name, given in inputs.items()}
    descs = {name: MemoryDesc(**laid.spec) for name, laid in inputs.items()}
    operation = resolve_json(descriptor, descs)
    written = [name for name, argument in operation.arguments.items() if argument.role != "input"]
    request = {
        "inputs": [{"name": name, **laid.spec} for name, laid in inputs.items()],
        "ops": [{"primitive": descriptor, "args": {name: name for name in [*inputs, *written]}}],
        "fetch": written,
    }
    session = Session(engine)
    try:
        uploads = [session.upload(desc) for desc in descs.values()]
        for upload, laid in zip(uploads, inputs.values(), strict=True):
            upload.fill(_packed(laid))
        answer = session.run(parse_request(request), uploads)
        outputs = Outputs((download.name, _unpacked(download)) for download in answer.outputs)
    finally:
        session.close()
    outputs.primitive = engine.primitive(operation)
    return outputs


def _as_laid(given):
    if isinstance(given, Laid):
        return given
    return Laid(np.asarray(given) if isinstance(given, np.ndarray | np.generic) else np.array(given, np.float32))


def _offsets(spec):
    return offsets(spec["dims"], spec.get("format"), spec.get("strides"))


def _packed(laid):
    places, size = _offsets(laid.spec)
    raw = np.full(size * laid.values.itemsize, _GARBAGE, np.uint8)
    bits = f"u{laid.values.itemsize}"
    raw.view(bits)[places] = laid.values.view(bits)
    return raw


def _unpacked(download):
    spec, block = download.desc.to_json(), download.tensor.block
    dtype = np.dtype(NUMPY[spec["dtype"]])
    places, size = _offsets(spec)
    assert download.desc.size_bytes == size * dtype.itemsize
    raw = np.empty(block.size, np.uint8)
    with download.engine.device.queue() as queue:
        queue.read(block.memory, 0, raw)
    assert (raw[size * dtype.itemsize :] == _POISON).all(), f"{download.name} was written past its end"
    bits = raw[: size * dtype.itemsize].view(f"u{dtype.itemsize}")
    values = np.array(bits[places])
    bits[places] = 0
    assert not bits.any(), f"the padding of {download.name} is not zero"
    return values.view(dtype)
