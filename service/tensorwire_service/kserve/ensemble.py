"""Triton's ensembles: pipelines of served models, in which a step starts as soon as its inputs exist."""

from __future__ import annotations

import asyncio
import graphlib
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from tensorwire_engine.core.dtypes import Array, DType
from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, brief
from tensorwire_engine.onnx import Port, blaming
from tensorwire_engine.runtime.engine import Engine
from tensorwire_engine.runtime.pool import Budget

from .served import Served
from .signature import DATATYPES, Declaration, Signature, may_agree
from .statistics import Phases
from .triton_config import Step, TritonConfig

_DTYPES = {datatype: DType(dtype) for dtype, datatype in DATATYPES.items()}
_NO_QUOTA = Budget(None, "")  # tensors between steps count against the engine's memory alone


class Ensemble(Served):
    platform = "ensemble"

    def __init__(self, name: str, version: str, triton: TritonConfig) -> None:
        """It serves no request until it has been linked."""
        inputs, outputs = _ports(triton.inputs), _ports(triton.outputs)
        super().__init__(
            name, version, Signature(inputs, outputs, triton.inputs, triton.outputs, triton.max_batch_size)
        )
        self.steps = _in_order(triton.steps, inputs, outputs)
        self._models: list[Served] = []
        self._hold = ExitStack()
        """Keeps those models loaded for a request that has found this ensemble, but is still arriving."""

    @property
    def engine(self) -> Engine:
        return self._models[0].engine

    def link(self, find: Callable[[str, str | None], Served]) -> None:
        """Finds each step's model, and checks that the tensors fit together. Requests in flight keep the old ones."""
        models, ports = [], self.signature.model_ports(self.signature.inputs)
        for step in self.steps:
            try:
                models.append(model := find(step.model, step.version))
                model.signature.check_names(step.inputs)
                for name, tensor in step.inputs.items():
                    _check_fit(tensor, ports[tensor], model.signature.inputs[name])
                for name, tensor in step.outputs.items():
                    model.signature.check_output(name)
                    ports[tensor] = model.signature.outputs[name]
            except TensorwireError as error:
                raise InvalidArguments(f"its step {brief(step.model)}: {error.detail}") from None
        for tensor, port in self.signature.model_ports(self.signature.outputs).items():
            _check_fit(tensor, ports[tensor], port)
        with self._hold.pop_all():
            self._models, self._is_retired = [self._hold.enter_context(model) for model in models], False

    def scheduling(self) -> dict[str, Any]:
        steps = [
            {"model_name": model, "model_version": int(version or -1), "input_map": inputs, "output_map": outputs}
            for model, version, inputs, outputs in self.steps
        ]
        return {"ensemble_scheduling": {"step": steps}}

    async def _infer(self, arrays: Mapping[str, Array], wanted: Collection[str], deadline: float) -> dict[str, Array]:
        start, tensors, needed = time.perf_counter(), dict(arrays), set(wanted)
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs.values()):
                needed.update(step.inputs.values())
        makers: dict[str, asyncio.Task[None]] = {}

        async def run(step: Step, model: Served) -> None:
            earlier = [makers[tensor] for tensor in step.inputs.values() if tensor in makers]
            for maker in earlier:
                await maker
            inputs = {name: tensors[tensor] for name, tensor in step.inputs.items()}
            try:
                for name, array in inputs.items():
                    with blaming(name):
                        model.signature.check_input(name, array.shape)
                names = [name for name, tensor in step.outputs.items() if tensor in needed]
                outputs = await model.infer(inputs, names, math.inf if earlier else deadline)
            except TensorwireError as error:
                raise error._copy(detail=f"the step {brief(step.model)}: {error.detail}") from None
            tensors.update((step.outputs[name], array) for name, array in outputs.items())
            held.enter_context(model.engine.pool.reserved(sum(array.nbytes for array in outputs.values()), _NO_QUOTA))

        with ExitStack() as held:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for step, model in zip(self.steps, self._models, strict=True):
                        if not needed.isdisjoint(step.outputs.values()):
                            task = tasks.create_task(run(step, held.enter_context(model)))
                            makers |= dict.fromkeys(step.outputs.values(), task)
            except ExceptionGroup as group:
                raise group.exceptions[0] from None
        rows = len(next(iter(arrays.values()))) if self.signature.max_batch_size else 1
        self.statistics.count_batch(rows, [0], Phases(0, time.perf_counter() - start, 0))
        return {name: tensors[name] for name in wanted}

    def _close(self) -> None:
        self._hold.close()


def _ports(declarations: Mapping[str, Declaration]) -> dict[str, Port]:
    for name, (datatype, dims, _) in declarations.items():
        if datatype not in _DTYPES or not dims:
            raise InvalidArguments(
                f"config.pbtxt must give {brief(name)} dims, and a data_type of {', '.join(_DTYPES)}"
            )
    return {name: Port(_DTYPES[str(own.datatype)], None) for name, own in declarations.items()}


def _in_order(steps: Sequence[Step], inputs: Collection[str], outputs: Collection[str]) -> list[Step]:
    """Sorts the steps so that each follows those that make its inputs."""
    if not (inputs and outputs):
        raise InvalidArguments("an ensemble's config.pbtxt needs an input and an output")
    makers: dict[str, int] = {}
    for place, step in enumerate(steps):
        for tensor in step.outputs.values():
            if tensor in makers or tensor in inputs:
                raise InvalidArguments(f"the ensemble's tensor {brief(tensor)} has more than one source")
            makers[tensor] = place

    def places(tensors: Iterable[str]) -> list[int]:
        if missing := [tensor for tensor in tensors if tensor not in makers]:
            raise InvalidArguments(f"no step of the ensemble makes the tensor {brief(missing[0])}")
        return [makers[tensor] for tensor in tensors]

    places(outputs)
    earlier = {at: places([own for own in step.inputs.values() if own not in inputs]) for at, step in enumerate(steps)}
    try:
        return [steps[place] for place in graphlib.TopologicalSorter(earlier).static_order()]
    except graphlib.CycleError:
        raise InvalidArguments("the ensemble's steps form a cycle") from None


def _check_fit(tensor: str, given: Port, taken: Port) -> None:
    if given.dtype != taken.dtype or not may_agree(given, taken):
        made, needed = (f"{DATATYPES[port.dtype]} {list(port.dims or ())}" for port in (given, taken))
        raise InvalidArguments(f"the tensor {brief(tensor)} is {made}, where {needed} is needed")
