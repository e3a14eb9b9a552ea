"""One trace of a model by `torch.export`, which serves every shape that its guards allow."""

from __future__ import annotations

import logging
import os
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, Unimplemented
from tensorwire_engine.programs import functions

from .._core.scope import AnyTensor
from ._aliases import refuse_shared_memory
from ._autocast import Casts, autocast
from ._calls import TreeSpec, take_apart
from ._checkpointing import marking_regions
from ._lowering import Lowering
from ._patterns import rewrite
from ._rules import DECOMPOSITIONS, RULES
from ._sizes import Dims, Guards
from ._tracing import ExportMode, Reassignments, export_settings, reached_by_gradient, state_of
from ._values import Constants, Value

_LOG = logging.getLogger("tensorwire")

Function = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Variant(NamedTuple):
    """Everything but the input shapes that decides what an export records."""

    function: Function
    """Calls the modules."""
    structure: TreeSpec
    dtypes: tuple[torch.dtype, ...]
    ranks: tuple[int, ...]
    modes: tuple[bool, ...]
    """Whether each module is in training mode."""
    trainable: tuple[bool, ...] | None
    """Whether each parameter requires a gradient, if one is to be taken."""
    autocast: torch.dtype | None = None
    """The dtype of the autocast region in which the function runs."""


class _FlatModule(torch.nn.Module):
    """The module that is exported: it calls the variant's function, with flat lists of tensors in and out."""

    def __init__(self, modules: Mapping[str, torch.nn.Module], variant: Variant, record: Callable[..., None]) -> None:
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)
        self._variant, self._record = variant, record
        self._ids = {name: id(tensor) for name, tensor in state_of(self).items()}

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        differentiates, reassignments = self._variant.trainable is not None, Reassignments(self)
        fakes = {self._ids[name]: tensor for name, tensor in state_of(self).items()}
        narrow = self._variant.autocast
        try:
            with autocast(narrow) if narrow else nullcontext() as casts, ExportMode(differentiates, fakes):
                result = self._variant.function(*self._variant.structure.filled(iter(tensors)))
        except GuardOnDataDependentSymNode as error:
            fault = "the model branches on the values of a tensor, but a program is the same for all values"
            raise Unimplemented(f"{fault}{_source_line(error)}") from None
        results: list[torch.Tensor] = []
        structure = take_apart(result, results, "outputs")
        results = [self._widened(own, casts) for own in results] if casts else results
        self._record(
            structure, reached_by_gradient(result, self) if differentiates else [], reassignments.to_updates(results)
        )
        return results

    def _widened(self, result: Any, casts: Casts) -> Any:
        """Mixed precision leaves the outputs of an f32 model in f32, unless the model itself casts them."""
        narrow = self._variant.autocast
        if not (isinstance(result, torch.Tensor) and result.dtype is narrow) or casts.is_own_cast(result):
            return result
        dtypes = {parameter.dtype for parameter in self.parameters()}
        return result if narrow in dtypes and torch.float32 not in dtypes else result.float()


class Export:
    """An exported graph, ready to be written into a program for any shapes that satisfy its `guards`."""

    def __init__(
        self, root: torch.nn.ModuleDict, variant: Variant, shapes: Sequence[Dims], varying: Sequence[Collection[int]]
    ) -> None:
        """`varying` lists, for each input, the axes whose sizes are traced as symbols."""
        self.structure: TreeSpec
        """The structure of the function's result."""
        self.reached: list[str]
        """The parameters that get a gradient."""
        self._replaced: list[str]
        """The tensor attributes that the model reassigns, and that cannot become updates of a buffer."""
        try:
            program = self._exported(root, variant, shapes, varying)
        except Exception as error:  # some operators take no symbolic sizes. Any other error is raised again below
            program, cause = None, _first_line(error)
        if program is None:
            program = self._exported_statically(root, variant, shapes)
            _LOG.warning("the model is exported again for each input shape, since symbolic sizes fail: %s", cause)

        graph, signature = program.graph, program.graph_signature
        placeholders = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
        self.inputs = [node for node, spec in placeholders.items() if spec.kind is InputKind.USER_INPUT]
        self._state: dict[Node, Any] = {
            node: spec.target
            for node, spec in placeholders.items()
            if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
        }
        known = {
            node: program.constants[spec.target].detach().cpu()
            for node, spec in placeholders.items()
            if spec.kind is InputKind.CONSTANT_TENSOR
        }
        self._outputs = signature.output_specs
        self.mutated_state = {spec.target for spec in self._outputs if spec.target in self._state.values()}
        """The names of the buffers and parameters that a call changes."""
        names = [spec.arg.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
        mutations = [spec for spec in self._outputs if spec.kind is OutputKind.USER_INPUT_MUTATION]
        self.mutated_inputs = [names.index(spec.target) for spec in mutations]
        """The positions of the inputs that a call changes in place."""
        self.guards = Guards([node.meta["val"] for node in self.inputs], shapes)
        rewrite(graph, differentiates=variant.trainable is not None)
        outputs = zip(graph.output_node().args[0], self._outputs, strict=True)
        self.results = [node for node, spec in outputs if spec.kind is OutputKind.USER_OUTPUT]
        self.dtypes = [_dtype(node) for node in self.results]
        self._lowering = Lowering(graph, known)
        for node, spec in placeholders.items():
            if spec.target in self._replaced and node in self._lowering.needed:
                fault = f"the model reads {spec.target} and then replaces it, which later calls would not see"
                raise Unimplemented(f"{fault}: keep such state in a buffer of fixed shape")
        read = (placeholders[node].target for node in known if node in self._lowering.needed)
        tensors = state_of(root) | {name: program.constants[name] for name in read}
        refuse_shared_memory(tensors, [*self.reached, *self.mutated_state])

    def write(
        self,
        constants: Constants,
        weights: Mapping[str, AnyTensor],
        inputs: Sequence[AnyTensor],
        extra: Sequence[Node] = (),
    ) -> list[Any]:
        """Adds the graph's ops, and its updates of buffers, to the program that is being traced.

        Returns the results, then the new values of `mutated_inputs`, then the `Value` of each node in `extra`.
        """
        given = {node: Value(constants, tensor) for node, tensor in zip(self.inputs, inputs, strict=True)}
        for node, name in self._state.items():
            given[node] = Value(
                constants, functions.detach(weights[name]) if name in self.mutated_state else weights[name]
            )
        values, results, new_inputs = self._lowering.write(constants, given, extra), [], []
        for value, spec in zip(values, self._outputs, strict=False):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(value.tensor if isinstance(value, Value) else value)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                new_inputs.append(value.tensor)
            elif spec.target in self.mutated_state:
                weights[spec.target].assign(value.tensor)
        return [*results, *new_inputs, *values[len(self._outputs) :]]

    def _exported_statically(self, root: torch.nn.ModuleDict, variant: Variant, shapes: Sequence[Dims]) -> Any:
        try:
            return self._exported(root, variant, shapes, [()] * len(shapes))
        except TensorwireError:
            raise
        except Exception as error:
            given = ", ".join(f"{dtype} {list(dims)}" for dtype, dims in zip(variant.dtypes, shapes, strict=True))
            cause = _first_line(error)
            raise InvalidArguments(f"the model fails on inputs of {given}: {cause}{_source_line(error)}") from error

    def _exported(
        self, root: torch.nn.ModuleDict, variant: Variant, shapes: Sequence[Dims], varying: Sequence[Collection[int]]
    ) -> Any:
        def record(structure: TreeSpec, reached: list[str], replaced: list[str]) -> None:
            self.structure, self.reached, self._replaced = structure, reached, replaced

        device = next((parameter.device for parameter in root.parameters()), "cpu")
        pairs = zip(shapes, varying, strict=True)
        symbols = tuple({axis: torch.export.Dim.AUTO for axis in axes if dims[axis] > 1} for dims, axes in pairs)
        with (
            export_settings(list(root.modules()), variant.modes),
            torch.set_grad_enabled(variant.trainable is not None),
            torch.autocast("cpu", enabled=False),
            marking_regions(),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", r".*(_flat_weights|LeafSpec)")  # PyTorch warns about its own code
            typed = zip(shapes, variant.dtypes, strict=True)
            examples = tuple(torch.empty(dims, dtype=dtype, device=device) for dims, dtype in typed)
            program = torch.export.export(_FlatModule(dict(root), variant, record), examples, dynamic_shapes=(symbols,))
            return program.run_decompositions(_decompositions())


def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    table |= DECOMPOSITIONS
    return {operator: decomposition for operator, decomposition in table.items() if operator not in RULES}


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _source_line(error: Exception) -> str:
    """The innermost line of the model's own code in the traceback."""
    libraries = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<"
    frames = [own for own in traceback.extract_tb(error.__traceback__) if not own.filename.startswith(libraries)]
    return f" ({frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line})" if frames else ""


def _dtype(result: Any) -> torch.dtype | None:
    return getattr(result.meta["val"], "dtype", None) if isinstance(result, Node) else None
