"""Has the server differentiate a function of `Value`s, within the program that is being traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from tensorwire_engine.primitives.contract.operation import WORKSPACE, resolve
from tensorwire_engine.programs import functions as F

from .._core.modes import TRACE
from .._tracing.trace import Trace
from ._values import Value


class Pullback:
    """Adds `function(*operands)` to the program. A call adds its backward pass.

    `wrt` and `of` are positions among the operands and the results. The function may use no other `Value`. If only the
    gradients are used, the server runs only as much of the function as they need.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Value]],
        operands: Sequence[Value],
        wrt: Sequence[int],
        of: Sequence[int] = (0,),
        is_checked: bool = False,
    ) -> None:
        """`is_checked` raises now, and not on the server, if an op on the way has no gradient."""
        self._outer = outer = cast(Trace, TRACE.get())
        inner = type(outer)(outer)
        self._constants = constants = operands[0]._constants
        own = []
        for place, value in enumerate(operands):  # a tensor that is given twice has two gradients
            value = value if place not in wrt and type(value) is Value else Value(constants, value.tensor)
            source = outer.stand_in(value.tensors[0])
            own.append(value.over(inner.input(source.desc, source)))
        self._wrt = [cast(Any, own[place].tensors[0])._symbol.name for place in wrt]
        results = inner.call(lambda: [result.tensor for result in function(*own)])
        names = inner.returned(results).names
        self._of = [names[place] for place in of]
        fields: dict[str, Any] = {"prop": "forward_training", "wrt": self._wrt, "of": self._of}
        self._forward = inner.operation(is_nested=not is_checked, **fields)
        if is_checked:
            self._forward = inner.operation(is_nested=True, **fields)
        outputs = outer.run(self._forward, arguments := inner.arguments())
        self._arguments = arguments | {WORKSPACE: outputs[WORKSPACE]}
        self.results = [Value(constants, outputs[name]) for name in names.values()]

    def __call__(self, *gradients: Value) -> list[Value]:
        """From the gradient of each result in `of`, that of each operand in `wrt`."""
        seeds: dict[str, Value] = {}
        for name, gradient in zip(self._of, gradients, strict=True):
            seeds[name] = F.add(seeds[name], gradient) if name in seeds else gradient
        descs = self._forward.outputs
        tensors = {f"diff_{name}": F.convert(seed, descs[name].dtype).tensor for name, seed in seeds.items()}
        backward = resolve(self._forward.descriptor.model_copy(update={"prop": "backward"}), is_nested=True)
        results = self._outer.run(backward, self._arguments | tensors)
        return [Value(self._constants, results[f"diff_{name}"]) for name in self._wrt]
