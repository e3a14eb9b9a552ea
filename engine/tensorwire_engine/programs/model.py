"""The contract of a program: which arguments each `prop` has, and how large a program may be."""

from __future__ import annotations

from typing import Any, ClassVar

from ..core.dtypes import DType
from ..core.errors import InvalidArguments, LimitExceeded, brief
from ..core.memory import MemoryDesc
from ..primitives.contract.common_fields import Prop
from ..primitives.contract.operation import WORKSPACE
from ..primitives.contract.signature import Argument, Role, Signature
from .definition import ProgramDefinition
from .passes.training import training_of
from .resolve import resolved_fields

MAX_DEPTH = 16
MAX_UNFOLDED_OPS = 200_000


class Program(ProgramDefinition):
    """Many ops as one primitive, which is planned as a whole and differentiated by changing its `prop`.

    Its arguments are its `inputs` and `outputs`. `forward_training` also writes a `workspace`. `backward` reads the
    inputs, that workspace and `diff_<output>`, and writes `diff_<input>` for each input in `wrt`.
    """

    _backward_props: ClassVar[dict[Prop, Prop]] = {"backward": "backward"}
    _example: ClassVar[dict[str, Any]] = {
        "fields": {
            "inputs": ["x", "w"],
            "ops": [
                {"primitive": {"kind": "matmul"}, "args": {"src": "x", "weights": "w", "dst": "h"}},
                {"primitive": {"kind": "eltwise", "algorithm": "relu"}, "args": {"src": "h", "dst": "y"}},
            ],
            "outputs": ["y"],
        },
        "inputs": {"x": {"data": [[1, 2]]}, "w": {"data": [[1, -1], [2, -2]]}},
        "outputs": {"y": [[5, 0]]},
    }

    def _declare(self, signature: Signature) -> None:
        signature.fields |= resolved_fields(self, signature.bindings)
        program = self.model_copy(update=signature.fields)
        program._check_size()

        def declare(name: str, desc: MemoryDesc, role: Role) -> None:
            if name in signature.arguments:
                raise InvalidArguments(f"a {self.prop} program has an argument {brief(name)} of its own: rename yours")
            signature.arguments[name] = Argument(desc, role)

        for name, desc in program._inputs.items():
            declare(name, desc, "inout" if signature.forward and name in program.updates else "input")
        for name, desc in program._outputs.items() if signature.forward else ():
            declare(name, desc, "output")
        if self.prop == "forward_inference":
            return
        if not signature.forward and not self.wrt:
            raise InvalidArguments("wrt: a backward program needs the inputs whose gradients it is to give")
        # Nested, a program has no workspace in memory, and is differentiated when the enclosing one is planned.
        training = None if signature.is_nested else training_of(program)
        signature.unchanged = training.inputs_read if training else ()
        workspace = MemoryDesc([training.workspace_bytes if training else 0], DType.U8)
        declare(WORKSPACE, workspace, "output" if signature.forward else "input")
        if not signature.forward:
            for name in program._differentiated:
                declare(f"diff_{name}", program._output_gradient(name), "input")
            for name in self.wrt:
                declare(f"diff_{name}", program._inputs[name], "output")

    def _check_size(self) -> None:
        if self._depth > MAX_DEPTH:
            raise LimitExceeded(f"programs nest at most {MAX_DEPTH} deep", limit=MAX_DEPTH)
        if (count := self._ops.count_unfolded) > MAX_UNFOLDED_OPS:
            detail = f"a program has at most {MAX_UNFOLDED_OPS:,} ops, nested ones included; got {count:,}"
            raise LimitExceeded(detail, limit=MAX_UNFOLDED_OPS)
