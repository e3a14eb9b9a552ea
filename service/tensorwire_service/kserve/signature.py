"""A model's inputs and outputs as its clients see them.

They are the ONNX file's own, unless `config.pbtxt` declares them: it may fix sizes that the file leaves open, bound the
batch size, and give clients another shape than the model's (`reshape`).
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import InvalidArguments, Unimplemented, brief
from tensorwire_engine.core.layout import Dims
from tensorwire_engine.onnx import Port, blaming

DATATYPES = {
    "f64": "FP64", "f32": "FP32", "f16": "FP16", "bf16": "BF16", "s64": "INT64", "s32": "INT32", "s8": "INT8",
    "u8": "UINT8", "bool": "BOOL",
}  # fmt: skip
"""KServe's name for each dtype that it has."""
_BY_NUMPY_DTYPE = {DType(dtype).numpy: datatype for dtype, datatype in DATATYPES.items()}

VARIABLE = -1


class Declaration(NamedTuple):
    """An `input` or `output` of `config.pbtxt`. Where `max_batch_size` is set, its shapes leave out the batch axis."""

    datatype: str | None
    dims: Dims
    """The client's shape. Empty if it is not stated."""
    reshape: Dims | None
    """The model's shape, if that differs."""


class Signature:
    def __init__(
        self,
        model_inputs: Mapping[str, Port],
        model_outputs: Mapping[str, Port],
        inputs: Mapping[str, Declaration],
        outputs: Mapping[str, Declaration],
        max_batch_size: int,
    ) -> None:
        """A `max_batch_size` of 0 means that there is no batch axis."""
        self.max_batch_size = max_batch_size
        for name in inputs.keys() - model_inputs.keys():
            raise InvalidArguments(
                f"config.pbtxt lists the input {brief(name)}; the model takes {brief(list(model_inputs))}"
            )
        self._input_reshapes: dict[str, tuple[Dims, Dims]] = {}
        self._output_reshapes: dict[str, tuple[Dims, Dims]] = {}
        self.inputs = self._ports("input", model_inputs, inputs, self._input_reshapes)
        self.outputs = self._ports("output", model_outputs, outputs, self._output_reshapes)

    def check_names(self, names: Collection[str]) -> None:
        if unknown := [name for name in names if name not in self.inputs]:
            raise InvalidArguments(f"the model has no input {brief(unknown[0])}; it takes {brief(list(self.inputs))}")
        if missing := [name for name in self.inputs if name not in names]:
            raise InvalidArguments(f"the model also needs {', '.join(map(brief, missing))}")

    def check_output(self, name: str) -> None:
        if name not in self.outputs:
            raise InvalidArguments(f"the model has no output {brief(name)}; it gives {brief(list(self.outputs))}")

    def check_input(self, name: str, dims: Dims) -> None:
        self.inputs[name]._check(dims)
        if self.max_batch_size and dims and dims[0] > self.max_batch_size:
            raise InvalidArguments(f"its batch size is {dims[0]:,}, but max_batch_size is {self.max_batch_size:,}")

    def model_dims(self, shapes: Mapping[str, Dims]) -> dict[str, Dims]:
        """Checks the shapes of a request's inputs, and returns those that the model sees."""
        self.check_names(shapes)
        for name, dims in shapes.items():
            with blaming(name):
                self.check_input(name, dims)
        return {**shapes, **{name: _reshaped(shapes[name], *pair) for name, pair in self._input_reshapes.items()}}

    def model_ports(self, ports: Mapping[str, Port]) -> dict[str, Port]:
        """Takes `inputs` or `outputs`, and returns them as the model sees them."""
        reshapes = self._input_reshapes if ports is self.inputs else self._output_reshapes
        sizes = {name: tuple("?" if own == VARIABLE else own for own in pair[1]) for name, pair in reshapes.items()}
        return {name: Port(port.dtype, sizes.get(name, port.dims)) for name, port in ports.items()}

    def to_model(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        reshaped = {name: _reshape(inputs[name], *shapes) for name, shapes in self._input_reshapes.items()}
        return {**inputs, **reshaped}

    def from_model(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        results = dict(outputs)
        for name in outputs.keys() & self._output_reshapes.keys():
            clients, models = self._output_reshapes[name]
            if not _agree(outputs[name].shape, models):
                shapes = f"has dims {list(outputs[name].shape)}, but its reshape in config.pbtxt needs {list(models)}"
                raise InvalidArguments(f"the output {brief(name)} {shapes}")
            results[name] = _reshape(outputs[name], models, clients)
        return results

    def _ports(
        self,
        side: str,
        ports: Mapping[str, Port],
        declarations: Mapping[str, Declaration],
        reshapes: dict[str, tuple[Dims, Dims]],
    ) -> dict[str, Port]:
        """Checks the declarations against the model. Adds the client's and the model's shape to `reshapes`."""
        batch_axis = (VARIABLE,) if self.max_batch_size else ()
        results = dict(ports)
        for name, port in ports.items():
            if port.dtype not in DATATYPES:
                raise Unimplemented(f"{brief(name)} is {port.dtype}, for which the protocol has no datatype")
            if name not in declarations:
                continue
            datatype, dims, reshape = declarations[name]
            subject = f"config.pbtxt gives the {side} {brief(name)}"
            if datatype not in (None, DATATYPES[port.dtype]):
                raise InvalidArguments(
                    f"{subject} the data_type {datatype}, but the model's is {DATATYPES[port.dtype]}"
                )
            if not dims and reshape is None:
                continue
            clients, models = batch_axis + dims, batch_axis + (dims if reshape is None else reshape)
            if min(clients + models, default=0) < VARIABLE or _element_count(clients) != _element_count(models):
                raise InvalidArguments(f"{subject} dims {list(dims)} that its reshape cannot have, or a size below -1")
            if port.dims is not None and not _agree(shape_of(port), models):
                raise InvalidArguments(f"{subject} the dims {list(models)}, but the model's are {list(port.dims)}")
            if reshape is None:
                open_sizes = port.dims or ["?"] * len(clients)
            else:
                open_sizes, reshapes[name] = ["?"] * len(clients), (clients, models)
            sizes = (own if size == VARIABLE else size for size, own in zip(clients, open_sizes, strict=True))
            results[name] = Port(port.dtype, tuple(sizes))
        return results


def datatype_of(array: Array) -> str:
    return _BY_NUMPY_DTYPE[array.dtype]


def shape_of(port: Port) -> list[int]:
    """The port's shape as KServe writes it, with -1 for a size that varies."""
    return [size if isinstance(size, int) else VARIABLE for size in (["?"] if port.dims is None else port.dims)]


def may_agree(first: Port, second: Port) -> bool:
    """Whether some tensor has the dims of both."""
    return first.dims is None or second.dims is None or _agree(shape_of(first), shape_of(second))


def _agree(first: Sequence[int], second: Sequence[int]) -> bool:
    return len(first) == len(second) and all(a == b or VARIABLE in (a, b) for a, b in zip(first, second, strict=True))


def _element_count(shape: Dims) -> tuple[int, int]:
    """The product of the fixed sizes, and the number of variable ones."""
    return math.prod(size for size in shape if size != VARIABLE), shape.count(VARIABLE)


def _reshape(array: Array, source: Dims, target: Dims) -> Array:
    return array.reshape(_reshaped(array.shape, source, target))


def _reshaped(dims: Dims, source: Dims, target: Dims) -> Dims:
    """The sizes that `dims` has where `source` is variable fill the variable sizes of `target`, in order."""
    sizes = (size for size, declared in zip(dims, source, strict=True) if declared == VARIABLE)
    return tuple(next(sizes) if declared == VARIABLE else declared for declared in target)
