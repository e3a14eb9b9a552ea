"""`value_and_grad`: traces a function into a program, and runs that program forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.primitives.contract.operation import WORKSPACE, resolve
from tensorwire_engine.programs import functions

from .._core.modes import TRACE
from .._core.scope import scope_of
from .._core.tensor import Tensor
from .._io.arrays import is_array
from .._io.trees import flatten, mapped, paths, unflatten
from .trace import Trace


def value_and_grad(function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Makes a function that returns the value of `function` and its gradient with respect to the first argument.

    That argument is a tensor, or dicts, lists and tuples of them, and the gradient has the same structure. `function`
    returns a loss of one element, or a tuple that starts with one.
    """

    @functools.wraps(function)
    def with_gradient(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        scope = scope_of("value_and_grad", (params, args, kwargs))
        is_nested = isinstance(scope, Trace)
        both: tuple[Any, Any] = scope.run_as_program(lambda: _differentiate(function, params, args, kwargs, is_nested))
        return both

    return with_gradient


def _differentiate(
    function: Callable[..., Any], params: Any, args: Any, kwargs: Any, is_nested: bool
) -> tuple[Any, Any]:
    """Within a traced function, an op without a gradient is reported when the server builds that. Otherwise here."""
    outer = TRACE.get()
    assert outer
    trace = Trace(outer)
    leaves, structure = flatten(params)
    own = [trace.stand_in(_checked(outer, *pair)) for pair in zip(paths(structure), leaves, strict=True)]
    if not own:
        raise InvalidArguments(f"value_and_grad needs tensors in the first argument, got {brief(params)}")
    wrt, among = [tensor._symbol.name for tensor in own], set(own)

    def detached(leaf: Any) -> Any:
        """A parameter that is also passed as another argument gets no gradient from that use."""
        return functions.detach(leaf) if isinstance(leaf, Tensor) and trace.stand_in(leaf) in among else leaf

    def body() -> Any:
        is_shared = any(detached(leaf) is not leaf for leaf in flatten((args, kwargs))[0])
        others, named = mapped(detached, (args, kwargs)) if is_shared else (args, kwargs)
        return function(unflatten(own, structure), *others, **named)

    result = trace.call(body)
    loss = result[0] if isinstance(result, tuple) and result else result
    if not (isinstance(loss, Tensor) and loss.dtype.is_floating and math.prod(loss.shape) == 1):
        rule = "value_and_grad needs a function that returns a floating tensor of one element"
        raise InvalidArguments(f"{rule}, or a tuple that starts with one; got {brief(loss)}")
    returned = trace.returned(result)
    loss_name = returned.names[0]

    forward = trace.operation(prop="forward_training", wrt=wrt, of=[loss_name], is_nested=is_nested)
    backward = resolve(forward.descriptor.model_copy(update={"prop": "backward"}), is_nested=is_nested)
    arguments = trace.arguments()
    outputs = outer.run(forward, arguments)
    seed = functions.full_like(outputs[loss_name], 1)
    gradients = outer.run(backward, arguments | {WORKSPACE: outputs[WORKSPACE], f"diff_{loss_name}": seed})
    return returned.filled(outputs), unflatten((gradients[f"diff_{name}"] for name in wrt), structure)


def _checked(trace: Trace, path: str, leaf: Any) -> Tensor[Any]:
    tensor = trace.tensor(leaf) if isinstance(leaf, float) or is_array(leaf) else leaf
    if not (isinstance(tensor, Tensor) and tensor.dtype.is_floating):
        raise InvalidArguments(f"only a floating tensor has a gradient, but the first argument{path} is {brief(leaf)}")
    return tensor
