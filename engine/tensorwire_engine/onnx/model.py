"""An imported model, which is lowered to programs for the dims of each call."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..core.cached import cached_property
from ..core.dtypes import Array
from ..core.errors import InvalidArguments, LimitExceeded, TensorwireError, Unimplemented, brief
from ..core.layout import Dims
from ..core.memory import MemoryDesc
from .calls import Call
from .decoding import Decoder
from .folding import MOST_FOLDED
from .shape_arithmetic import deciding_inputs
from .stages import ComputeDType, Held, Lowered, Stage
from .structure import Graph, Port
from .values import Value, desc_of, known

_TRIAL_SIZE = 32


@dataclass(frozen=True)
class Model:
    graph: Graph
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    weights: Mapping[str, Array]
    """The large constants, under the names that its programs give them."""

    @cached_property
    def deciding(self) -> Sequence[str]:
        """The inputs whose elements decide dims or branches, so that each of their values has its own program."""
        tensors = {name: port for name, port in self.inputs.items() if not port.is_sequence and not port.is_optional}
        small = [name for name, port in tensors.items() if len(port.dims or ()) <= 1]
        return deciding_inputs(self.graph, small, [name for name in small if not tensors[name].dtype.is_floating])

    def check_names(self, names: Collection[str]) -> None:
        if unknown := [name for name in names if name not in self.inputs]:
            raise InvalidArguments(f"the model has no input {brief(unknown[0])}; it takes {brief(list(self.inputs))}")
        if missing := [name for name, port in self.inputs.items() if name not in names and not port.is_optional]:
            raise InvalidArguments(f"the model also needs {', '.join(map(brief, missing))}")

    def call(self, inputs: Mapping[str, Held]) -> Call:
        """Starts a call on arrays or the device's tensors, of the model's dtypes. `deciding` inputs must be arrays."""
        return Call(self.graph, self._checked(inputs), self._decoder)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.graph, self.inputs)

    def _checked(self, inputs: Mapping[str, Held]) -> dict[str, Held]:
        held = {}
        for name, port in self.inputs.items():
            own = held[name] = inputs.get(name)
            with blaming(name):
                for tensor in () if own is None else own if port.is_sequence else [own]:
                    port._check(desc_of(tensor).dims)
            if name in self.deciding and own is not None and own.size <= MOST_FOLDED:
                held[name] = known(own.copy())
        return held

    def first_stage(self, dims: Mapping[str, Dims], arrays: Mapping[str, Array]) -> Stage:
        """Of a call on inputs of these dims. `arrays` need hold only those that are `deciding`."""
        stand_ins = {name: Value(MemoryDesc(dims[name], port.dtype)) for name, port in self.inputs.items()}
        held = self._checked(stand_ins | {name: arrays[name] for name in self.deciding})
        return Stage(self.graph, held, is_outermost=True)

    def lower(
        self, dims: Mapping[str, Dims], arrays: Mapping[str, Array], compute_dtype: ComputeDType = None
    ) -> Lowered:
        """The whole model as one program, whose results depend on its inputs alone. Refuses any other model."""
        lowered = self.first_stage(dims, arrays).lower(compute_dtype)
        if not lowered.is_last:
            raise Unimplemented("the model has a loop, or dims or branches that depend on what it computes")
        if lowered.draws:
            raise Unimplemented("the model draws random numbers")
        return lowered

    def try_out(self) -> None:
        """Lowers the model for trial sizes, so that most errors show when it is loaded and not at the first call."""
        ports = {name: port for name, port in self.inputs.items() if not port.is_sequence}
        dims = {name: port.dims for name, port in ports.items() if port.dims is not None}
        if len(dims) < len(self.inputs) or self.deciding:
            return
        tried = {name: tuple(_TRIAL_SIZE if isinstance(size, str) else size for size in dims[name]) for name in dims}
        with suppress(*[] if tried == dims else [InvalidArguments, LimitExceeded]):  # the sizes may be at fault
            self.first_stage(tried, {}).lower(None)


class blaming:
    """Puts the input's name in front of any error that is raised inside. A generator would take thrice as long."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, TensorwireError):
            raise error._copy(detail=f"the input {brief(self._name)}: {error.detail}") from None
