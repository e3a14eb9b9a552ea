"""Optimizers. They update tensors in place, keep their state on the server, and compute what PyTorch's do."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any

from tensorwire_engine import primitives
from tensorwire_engine.core.dtypes import accumulator
from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.contract.operation import resolve
from tensorwire_engine.primitives.contract.optimizer import Optimizer as _Contract
from tensorwire_engine.primitives.contract.tensor_lists import MAX_TENSORS, suffixes
from tensorwire_engine.programs import functions

from ._core.modes import TRACE, refuse_in_trace
from ._core.scope import ONE_FLOAT, ONE_WHOLE, AnyTensor, Feed, scope_of
from ._core.session import Dispatcher
from ._core.tensor import Tensor
from ._io.trees import by_path, flatten, unflatten
from ._session.optimizer_state import Wanted, allocate, prepare_step

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_by_global_norm"]


class Optimizer:
    """The base of the optimizers. `params` is a tensor, or dicts, lists and tuples of them.

    Each optimizer has its own state. For a named tensor `w` the state has names too, such as `w.exp_avg`, so
    `Session.save` keeps it and `Session.load` restores it. `resume` says where the state starts: True takes what the
    session holds under those names, and False takes zeros. By default it is zeros, except that a rejoined session's
    state is taken; after a `load` that brought state, you must choose.
    """

    _learning_rate: float

    def __init__(self, contract: _Contract, params: Any, learning_rate: float, resume: bool | None) -> None:
        tensors = _floating_tensors("params", params)
        self._session = next(iter(tensors.values()))._session
        refuse_in_trace(self._session, "making an optimizer")
        resolve(contract, {"weights": ONE_FLOAT})  # checks the settings
        self._contract = contract
        self.learning_rate = learning_rate
        self._paths = set(tensors)
        first_paths = {self._session._own(tensor)._slot: path for path, tensor in reversed(tensors.items())}
        self._params = {path: tensor for path, tensor in tensors.items() if first_paths[tensor._slot] == path}

        wanted = {
            (path, field): Wanted(MemoryDesc(tensor.shape, accumulator(tensor.dtype)), tensor, field)
            for path, tensor in self._params.items()
            for field in contract._state
        }
        if isinstance(contract, primitives.AdamW):  # one count for all tensors, named after the first name
            first = min(tensors.values(), key=lambda tensor: (tensor.name is None, tensor.name or ""))
            wanted["", "step"] = Wanted(ONE_WHOLE, first, "step")
        self._state_names = {own.name for own in wanted.values() if own.name}
        if taken := self._state_names.intersection(tensor.name for tensor in tensors.values()):
            raise InvalidArguments(f"the optimizer needs the name {brief(min(taken))} for its state: rename that param")
        self._state = dict(zip(wanted, allocate(self._session, list(wanted.values()), resume), strict=True))

    @property
    def learning_rate(self) -> float:
        """Set it between steps. A compiled function reads it at each call, without a new trace or build."""
        if trace := TRACE.get():
            trace.settings_read.append(("the learning rate", lambda: self._learning_rate))
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        refuse_in_trace(self._session, "setting the learning rate", "set it between calls, or give it to step")
        if not (isinstance(rate, numbers.Real) and 0 <= rate < math.inf):
            hint = ": give a tensor to step, as learning_rate=" if isinstance(rate, Tensor) else ""
            raise InvalidArguments(f"learning_rate needs a number from 0, got {brief(rate)}{hint}")
        self._learning_rate = float(rate)

    def step(self, gradients: Any, learning_rate: float | AnyTensor | None = None) -> None:
        """Updates the params. `gradients` has their structure. `learning_rate` overrides the optimizer's own."""
        given = by_path(gradients)
        if given.keys() != self._paths:
            path = min(given.keys() ^ self._paths)
            fault = f"gradients{path} has no parameter" if path in given else f"params{path} has no gradient"
            raise InvalidArguments(f"the gradients need the structure of the optimizer's params: {fault}")
        self._session._scope.run_as_program(lambda: self._step(given, learning_rate))

    def _step(self, gradients: dict[str, Any], learning_rate: float | AnyTensor | None) -> None:
        scope = self._session._scope
        prepare_step(self._session, self._state.values(), self._state_names)
        if learning_rate is None:
            widest = accumulator(*(tensor.dtype for tensor in self._params.values()))
            learning_rate = scope.fed(Feed(MemoryDesc([1], widest), lambda: self._learning_rate))
        shared = {}
        if (count := self._state.get(("", "step"))) is not None:
            shared["step"] = count.assign(count + 1)
        paths = list(self._params)
        for start in range(0, len(paths), MAX_TENSORS):
            group, args = paths[start : start + MAX_TENSORS], dict(shared)
            for suffix, path in zip(suffixes(len(group)), group, strict=True):
                weights, gradient = self._params[path], scope.tensor(gradients[path])
                if gradient.shape != weights.shape:
                    raise InvalidArguments(f"params{path} is {list(weights.shape)}, but its gradient is {gradient}")
                args |= {f"weights{suffix}": weights, f"diff_weights{suffix}": gradient}
                args |= {field + suffix: self._state[path, field] for field in self._contract._state}
            scope.run(self._contract, args | {"learning_rate": _scalar(scope, learning_rate, args.values())})


class SGD(Optimizer):
    """Gradient descent, as `torch.optim.SGD`."""

    def __init__(
        self,
        params: Any,
        learning_rate: float = 1e-3,
        *,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        resume: bool | None = None,
    ) -> None:
        contract = primitives.SGD(momentum=momentum, nesterov=nesterov, weight_decay=weight_decay)
        super().__init__(contract, params, learning_rate, resume)


class Adam(Optimizer):
    """As `torch.optim.Adam`: weight decay is added to the gradient."""

    _is_coupled, _weight_decay = True, 0.0

    def __init__(
        self,
        params: Any,
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        resume: bool | None = None,
    ) -> None:
        contract = primitives.AdamW(
            beta1=betas[0],
            beta2=betas[1],
            epsilon=eps,
            weight_decay=self._weight_decay if weight_decay is None else weight_decay,
            coupled_weight_decay=self._is_coupled,
            amsgrad=amsgrad,
        )
        super().__init__(contract, params, learning_rate, resume)


class AdamW(Adam):
    """As `torch.optim.AdamW`: weight decay, 0.01 unless given, acts on the weights directly."""

    _is_coupled, _weight_decay = False, 0.01


def clip_by_global_norm(gradients: Any, max_norm: float | AnyTensor, *, p: float = 2.0) -> tuple[Any, AnyTensor]:
    """Scales the gradients by one factor, to a joint norm of at most `max_norm`. Also returns their norm before."""
    scope = scope_of("clip_by_global_norm", gradients)
    tensors = list(dict.fromkeys(_floating_tensors("gradients", gradients).values()))  # a tied weight's counts once
    endings = dict(zip(tensors, suffixes(len(tensors)), strict=True))
    limit = _scalar(scope, max_norm, tensors)
    sources = {f"src{suffix}": tensor for tensor, suffix in endings.items()}
    results = scope.run(primitives.ClipByGlobalNorm(p=p), sources | {"max_norm": limit})
    leaves, structure = flatten(gradients)
    return unflatten((results[f"dst{endings[leaf]}"] for leaf in leaves), structure), results["norm"]


def _scalar(scope: Dispatcher[Any], value: float | AnyTensor, operands: Iterable[AnyTensor]) -> AnyTensor:
    """`value` as one element of the dtype in which an op over `operands` computes."""
    dtype = accumulator(*(operand.dtype for operand in operands))
    if isinstance(value, numbers.Real):
        return scope.constant(float(value), MemoryDesc([1], dtype))
    scalar: AnyTensor = functions.reshape(functions.convert(scope.tensor(value), dtype), 1)
    return scalar


def _floating_tensors(name: str, tree: Any) -> dict[str, AnyTensor]:
    tensors = by_path(tree)
    for path, tensor in (tensors or {"": tree}).items():
        if not (isinstance(tensor, Tensor) and tensor.dtype.is_floating):
            rule = f"{name} needs floating tensors, alone or in dicts, lists and tuples"
            raise InvalidArguments(f"{rule}, but {name}{path} is {brief(tensor)}")
    return tensors
