"""`Trainer`: a PyTorch model, loss and optimizer as one program on a server."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented, brief
from tensorwire_engine.programs import functions

from .._core.scope import AnyTensor
from .._session.session import Session
from .._tracing.gradients import value_and_grad
from ..optim import clip_by_global_norm
from . import _saving
from ._calls import Call, example_call
from ._export import Export, Function
from ._model import Outputs, RemoteModel, choosing, fields_of
from ._optimizer import Optimizer
from ._resident import Resident


class Trainer:
    """Uploads the model, and trains it there. The local weights stay as they are, until they load `state_dict()`.

    The loss is `loss_fn(model(*inputs), target)`, or with `loss_fn=None` the one that the model gives. Each step reads
    the modules' modes, each `requires_grad` and the optimizer's settings, so schedulers work as usual. `max_grad_norm`
    clips as `clip_grad_norm_` does. The other options are those of `load`; `outputs` is for `predict`.
    """

    def __init__(
        self,
        session: Session,
        model: torch.nn.Module,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None,
        optimizer: torch.optim.Optimizer,
        example_inputs: Any,
        example_target: Any = None,
        *,
        max_grad_norm: float | None = None,
        outputs: Outputs = None,
        dtype: torch.dtype | None = None,
        progress: bool = True,
    ) -> None:
        if (loss_fn is None) != (example_target is None):
            raise InvalidArguments("a loss_fn needs an example_target; without one, the labels go among the inputs")
        if dtype is torch.float16:
            raise Unimplemented("nothing scales the loss, so float16 would lose gradients: train with torch.bfloat16")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise InvalidArguments(f"max_grad_norm needs a number above 0, or None; got {brief(max_grad_norm)}")
        modules = {"model": model} | ({"loss_fn": loss_fn} if isinstance(loss_fn, torch.nn.Module) else {})
        self._resident = resident = Resident(session, modules, dtype, progress)
        self._optimizer = Optimizer(resident, optimizer)
        self._loss = _loss_function(model, loss_fn)
        self._max_grad_norm = max_grad_norm
        self._evaluate = RemoteModel(resident, self._loss, evaluates=True)
        self._predict = RemoteModel(resident, choosing(model, outputs), evaluates=True)
        self._norm: AnyTensor | None = None
        self._sums: dict[str, AnyTensor] = {}
        self._pending: frozenset[str] = frozenset()
        """The parameters whose sums hold gradients of micro-batches."""

        call = example_call(example_inputs, *[example_target] * (loss_fn is not None))
        self._differentiable(call)  # a refusal comes before the upload
        self._micro_batches = session.upload(0.0)
        self._optimizer.upload()
        self._prepared_step(call)

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Updates the weights by one batch, in one request, and gives its loss. The target is the last of `args`.

        With a tensor of the session among the inputs, the loss is one too, and is not waited for.
        """
        call = Call(args, kwargs)
        loss, norm = self._prepared_step(call)()
        (loss,) = self._resident.delivered([loss], [torch.float32], call)
        self._norm, self._pending = norm, frozenset()
        self._optimizer.local._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns
        return loss

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Keeps a micro-batch's gradients, and gives its loss. The next `step` takes the mean of those and its own."""
        resident, call = self._resident, Call(args, kwargs)
        export, names = self._differentiable(call)
        if fresh := {name: self._optimizer.zeros(name) for name in names if name not in self._sums}:
            resident.session.wait()
            self._sums |= fresh

        def body(*inputs: AnyTensor) -> AnyTensor:
            loss, gradients = self._gradients(export, names, inputs)
            for name, gradient in gradients.items():
                self._sums[name] += gradient
            self._micro_batches += 1
            return loss

        (loss,) = resident.delivered([resident.program((export, names), body, call)()], [torch.float32], call)
        self._pending = self._pending.union(names)
        return loss

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The loss of a batch in eval mode, on the weights as they are now."""
        return self._evaluate(*args, **kwargs)

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs in eval mode, on the weights as they are now."""
        return self._predict(*args, **kwargs)

    def grad_norm(self) -> float:
        """That of the last step, before clipping. It needs a `max_grad_norm`, which may be infinite."""
        if self._norm is None:
            raise InvalidArguments("there is a norm only after a step, and with a max_grad_norm")
        return float(self._norm)

    def state_dict(self, module: torch.nn.Module | None = None) -> OrderedDict[str, Any]:
        """Downloads that of the model, or of one of its modules or the `loss_fn`."""
        return self._resident.state_dict(self._resident.root["model"] if module is None else module)

    def save(self, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None) -> None:
        """Writes the weights, the optimizer's state and settings, and the state of dropout, as one safetensors file."""
        self._refuse_between_micro_batches("save")
        _saving.save(path, self._resident, self._optimizer, metadata or {})

    def resume(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Goes on from what `save` wrote, and gives its metadata. A file that does not fit changes nothing."""
        self._refuse_between_micro_batches("resume")
        return _saving.resume(path, self._resident, self._optimizer)

    def __repr__(self) -> str:
        return f"<Trainer of {type(self._resident.root['model']).__name__} in {self._resident.session}>"

    def _differentiable(self, call: Call) -> tuple[Export, tuple[str, ...]]:
        """The export, and the optimizer's parameters that it gives a gradient."""
        export = self._resident.export(self._loss, call, differentiates=True)
        optimized = set().union(*self._optimizer.names())
        if not (names := tuple(name for name in export.reached if name in optimized)):
            raise InvalidArguments("the loss depends on none of the optimizer's parameters, or they are all frozen")
        self._refuse_hooks(names)
        return export, names

    def _gradients(self, export: Export, names: Collection[str], inputs: Sequence[AnyTensor]) -> tuple[AnyTensor, Any]:
        parameters = {name: self._resident.weights[name] for name in names}
        return value_and_grad(lambda _: self._resident.write(export, inputs)[0])(parameters)

    def _prepared_step(self, call: Call) -> Callable[[], Any]:
        export, names = self._differentiable(call)
        pending = self._pending
        update = self._optimizer.plan(pending.union(names))

        def body(*inputs: AnyTensor) -> tuple[AnyTensor, AnyTensor | None]:
            (loss, gradients), norm = self._gradients(export, names, inputs), None
            if pending:
                gradients = self._with_micro_batches(gradients)
            if self._max_grad_norm is not None:
                gradients, norm = clip_by_global_norm(gradients, self._max_grad_norm)
            self._optimizer.write(update, gradients)
            return loss, norm

        return self._resident.program((export, update, pending), body, call)

    def _with_micro_batches(self, gradients: dict[str, AnyTensor]) -> dict[str, AnyTensor]:
        share = 1 / (self._micro_batches + 1)
        sums = {name: own for name, own in self._sums.items() if name in self._pending}
        totals = sums | {name: sums[name] + own if name in sums else own for name, own in gradients.items()}
        means = {name: total * share for name, total in totals.items()}
        for tensor in (*sums.values(), self._micro_batches):
            tensor.assign(functions.full_like(tensor, 0))
        return means

    def _refuse_hooks(self, names: Sequence[str]) -> None:
        remedy = "which the server cannot run: remove it"
        if self._optimizer.local._optimizer_step_pre_hooks or self._optimizer.local._optimizer_step_post_hooks:
            raise Unimplemented(f"the optimizer has a hook on its step, {remedy}")
        for name in names:
            parameter = self._resident.parameters[name]
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                raise Unimplemented(f"{name} has a hook on its gradient, {remedy}")

    def _refuse_between_micro_batches(self, what: str) -> None:
        if self._pending:
            raise InvalidArguments(f"{what} would lose the gradients of micro-batches: finish them with a step first")


def _loss_function(model: torch.nn.Module, loss_fn: Callable[[Any, Any], Any] | None) -> Function:
    def loss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        if loss_fn is None:
            result = model(*args, **kwargs)
            value = (
                fields.get("loss") if (fields := fields_of(result)) else result[0] if type(result) is tuple else result
            )
        elif args:
            value = loss_fn(model(*args[:-1], **kwargs), args[-1])
        else:
            raise InvalidArguments("the loss_fn needs a target: give it as the last positional argument")
        if value is None:
            raise InvalidArguments("the model gives no loss: put the labels among its inputs, or pass a loss_fn")
        if not (isinstance(value, torch.Tensor) and value.is_floating_point() and all(n == 1 for n in value.shape)):
            got = f"{value.dtype} {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise InvalidArguments(f"the loss must be a floating tensor of one element, got {got}")
        return value.reshape(())

    return loss
