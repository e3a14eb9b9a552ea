"""Optimizers. They update tensors in place, keep their state on the server, and compute what PyTorch's do."""

from __future__ import annotations

import math
import numbers
from typing import Any

from tensorwire_engine import primitives
from tensorwire_engine.core.errors import InvalidArguments, brief
from tensorwire_engine.core.memory import MemoryDesc
from tensorwire_engine.primitives.contract.operation import resolve
from tensorwire_engine.primitives.contract.optimizer import Optimizer as _Contract
from tensorwire_engine.primitives.contract.tensor_lists import MAX_TENSORS, suffixes
from tensorwire_engine.programs import functions

from ._core.modes import TRACE, refuse_in_trace
from ._core.scope import ONE_FLOAT, ONE_WHOLE, AnyTensor, Feed, scope_of
from ._core.tensor import Tensor
from ._io.trees import by_path, flatten, unflatten
from ._tracing.eager import Eager

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_by_global_norm"]


class Optimizer:
    """What the optimizers share. `params` is a tensor, or dicts, lists and tuples of them.

    The state of a tensor that has a name is named after it, so `Session.save` keeps it and `Session.load` restores it.
    It starts as zeros, unless `resume` says that the session holds it already.
    """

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
            (path, field): (MemoryDesc(tensor.shape), tensor.name and f"{tensor.name}.{field}")
            for path, tensor in self._params.items()
            for field in contract._state
        }
        if isinstance(contract, primitives.AdamW):
            owner = min(filter(None, (tensor.name for tensor in tensors.values())), default=None)
            wanted["", "step"] = ONE_WHOLE, owner and f"{owner}.step"
        self._state = dict(zip(wanted, self._allocate(list(wanted.values()), resume), strict=True))

    @property
    def learning_rate(self) -> float:
        """Set it between steps. A compiled function reads it at each call, and builds nothing anew."""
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
        """Updates the tensors by `gradients`, which have their structure, at this rate or else the optimizer's own."""
        given = by_path(gradients)
        if given.keys() != self._paths:
            path = min(given.keys() ^ self._paths)
            fault = f"gradients{path} has no parameter" if path in given else f"params{path} has no gradient"
            raise InvalidArguments(f"the gradients need the structure of the optimizer's params: {fault}")
        self._session._scope.together(lambda: self._step(given, learning_rate))

    def _step(self, gradients: dict[str, Any], learning_rate: float | AnyTensor | None) -> None:
        scope = self._session._scope
        if learning_rate is None:
            rate = scope.fed(Feed(ONE_FLOAT, lambda: self.learning_rate))
        else:
            rate = functions.reshape(functions.convert(scope.tensor(learning_rate), "f32"), 1)
        shared = {"learning_rate": rate}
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
            scope.run(self._contract, args)

    def _allocate(self, wanted: list[tuple[MemoryDesc, str | None]], resume: bool | None) -> list[AnyTensor]:
        session, queue = self._session, self._session._queue
        names = {name for _, name in wanted}
        if resume is None and (loaded := session._loaded.intersection(names)):
            fault = f"a checkpoint has loaded this optimizer's state, such as {brief(min(loaded))}"
            raise InvalidArguments(f"{fault}: say resume=True to go on from it, or resume=False to start anew")
        if resume:
            if None in names:
                raise InvalidArguments("resume needs params that have names, since their state is found by those")
            return [Tensor(session, queue.found(name, desc)) for desc, name in wanted if name]
        state = [Tensor(session, queue.slot(desc, name)) for desc, name in wanted]
        queue.seal(queue.default_lane)
        for tensor, (desc, _) in zip(state, wanted, strict=True):
            Eager(session).execute(resolve(primitives.Fill(dst=desc)), {"dst": tensor._slot})
        queue.seal(queue.default_lane)  # or a first step that fails would take the state with it
        session._loaded.difference_update(names)
        return state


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
    """Gives the gradients, scaled by one factor to a joint norm of at most `max_norm`, and their norm before that."""
    scope = scope_of("clip_by_global_norm", gradients)
    tensors = list(dict.fromkeys(_floating_tensors("gradients", gradients).values()))  # a tied weight's counts once
    endings = dict(zip(tensors, suffixes(len(tensors)), strict=True))
    limit = functions.reshape(functions.convert(scope.tensor(max_norm), "f32"), 1)
    sources = {f"src{suffix}": tensor for tensor, suffix in endings.items()}
    results = scope.run(primitives.ClipByGlobalNorm(p=p), sources | {"max_norm": limit})
    leaves, structure = flatten(gradients)
    return unflatten((results[f"dst{endings[leaf]}"] for leaf in leaves), structure), results["norm"]


def _floating_tensors(name: str, tree: Any) -> dict[str, AnyTensor]:
    tensors = by_path(tree)
    for path, tensor in (tensors or {"": tree}).items():
        if not (isinstance(tensor, Tensor) and tensor.dtype.is_floating):
            rule = f"{name} needs floating tensors, alone or in dicts, lists and tuples"
            raise InvalidArguments(f"{rule}, but {name}{path} is {brief(tensor)}")
    return tensors
