"""`Trainer`: a PyTorch model, loss and optimizer as one program on a server."""

from __future__ import annotations

import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import torch

from tensorwire_engine.core.errors import InvalidArguments, TensorwireError, Unimplemented, brief

from .._core.scope import AnyTensor
from .._session.session import Session
from .._tracing.gradients import value_and_grad
from ..optim import clip_by_global_norm
from . import _saving
from ._accumulation import Accumulator, SumKey, names_in
from ._calls import Call, example_call
from ._deferred import DeferredLoss, Value
from ._export import Export, Function
from ._loss_forms import Form
from ._loss_terms import LossTerms
from ._mirrors import LOCK, Clock
from ._model import Outputs, RemoteModel, choosing, fields_of
from ._on_device import Loop, is_on_device
from ._optimizer import EXPORTED_OPTIMIZERS, Optimizer, Update
from ._queued import Queued
from ._uploaded import UploadedModel, copied_state

Result = TypeVar("Result")

_REMOVE_HOOK = "which the server cannot run: remove it"


class Trainer:
    """Trains a model on a server. The local model and optimizer show the trained values whenever they are read.

    The loss is `loss_fn(model(*inputs), target)`, or with `loss_fn=None` the one that the model gives. Each step reads
    the modules' modes, each `requires_grad` and the optimizer's settings, so schedulers work as usual. `max_grad_norm`
    clips as `clip_grad_norm_` does. The other options are those of `load`; `outputs` is for `predict`.

    Given a list of sessions, it splits each batch among them. It then also takes `gradient_dtype`, in which gradients
    travel, and `timeout_seconds`, for which a session waits for the others.
    """

    _model_class = UploadedModel

    def __init__(
        self,
        session: Session | Sequence[Session],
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
        modules = _checked_modules(model, loss_fn, example_target, max_grad_norm, dtype)
        self._model = uploaded = self._model_class(cast(Session, session), modules, dtype, progress)
        self._optimizer = Optimizer(uploaded, optimizer)
        self._micro_batches = Accumulator(uploaded, self._optimizer.zeros)
        self._loss = _loss_function(model, loss_fn)
        self._first_forms: dict[int, Form] = {}
        """The form of the first export that had each number of means."""
        self._max_grad_norm = max_grad_norm
        self._evaluate = RemoteModel(uploaded, self._loss, evaluates=True)
        self._predict = RemoteModel(uploaded, choosing(model, outputs), evaluates=True)
        self._name = type(model).__name__
        self._step_count = 0
        self._last_step: Queued | None = None
        self._read_norm: float | None = None
        """The last step's gradient norm, once it has been read."""
        self._losses: deque[tuple[Queued, Value]] = deque()
        """Of the calls in flight. A loss that has arrived lets go of its request, even if nobody reads it."""
        self._reached: tuple[object, frozenset[str]] = None, frozenset()
        """The optimizer's parameters that get a gradient, and the state of affairs for which that was worked out."""
        with LOCK:
            self._prepare_example(example_call(example_inputs, *[example_target] * (loss_fn is not None)))
        if max_grad_norm is not None:
            uploaded.session._before_close.append(partial(_keep_norm, weakref.ref(self)))

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Updates the weights by one batch, in one request, and gives its loss. The target is the last of `args`.

        It returns once the batch has been sent, and the loss waits for the server only when it is read. If the step
        fails, reading its loss raises; so does a later call, if nothing has raised that failure yet. With a tensor of
        the session among the inputs, the loss is such a tensor too.
        """
        call = Call(args, kwargs)
        with LOCK:
            export, update, pending, queue = self._prepare_step(call)
            is_first = self._optimizer.is_first_step(update)
            # The loss is known long before the norm, which is fetched with it only if the last one was read.
            defers_norm = self._max_grad_norm is not None and self._read_norm is None
            self._last_step = queued = queue(f"step {self._step_count + 1} of {self._name}", defers_norm)
            self._read_norm = None
            self._step_count += 1
            if pending:
                self._micro_batches.pending.note(queued, None)
        self._optimizer.local._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns
        loss = self._loss_of(queued, export, call)
        if is_first:  # the optimizer gets its state only if the step succeeds
            queued.wait()
            self._optimizer.publish(update.state_keys())
        self._model.session._queue.sender.report_unseen()
        return loss

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Keeps a micro-batch's gradients, and gives its loss.

        The next `step` uses the gradient of the whole batch: these micro-batches and its own. Each mean in the loss
        counts by its number of labels or elements, and each sum is added up.
        """
        call = Call(args, kwargs)
        with LOCK:
            export, added, queue = self._prepare_micro_batch(call)
            queued = queue(f"a micro-batch before step {self._step_count + 1} of {self._name}")
            self._micro_batches.pending.note(queued, added)
        loss = self._loss_of(queued, export, call)
        self._model.session._queue.sender.report_unseen()
        return loss

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The loss of a batch in eval mode, on the weights as they are now."""
        return self._after_steps(self._evaluate(*args, **kwargs))

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's outputs in eval mode, on the weights as they are now."""
        return self._after_steps(self._predict(*args, **kwargs))

    def grad_norm(self) -> float:
        """The last step's gradient norm, before clipping. It needs a `max_grad_norm`, which may be infinite."""
        if self._last_step is None or self._max_grad_norm is None:
            raise InvalidArguments("there is a norm only after a step, and with a max_grad_norm")
        if self._read_norm is None:
            self._read_norm = float(self._last_step.arrays()[2].item())
        return self._read_norm

    def state_dict(self, module: torch.nn.Module | None = None) -> OrderedDict[str, Any]:
        """A copy of the model's `state_dict()`, or of that of `module`, which later steps leave alone."""
        return self._after_steps(copied_state(self._model.root["model"] if module is None else module))

    def save(self, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None) -> None:
        """Writes the weights, the optimizer's state and settings, and the random state, as one safetensors file."""
        with LOCK:
            self._upload_between_steps("save")
            _saving.save(path, self._model, self._optimizer, metadata or {})

    def resume(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Continues from what `save` wrote, and gives its metadata. A file that does not fit changes nothing."""
        with LOCK:
            self._upload_between_steps("resume")
            return _saving.resume(path, self._model, self._optimizer)

    def __repr__(self) -> str:
        return f"<Trainer of {self._name} in {self._model.session}>"

    def _loss_of(self, queued: Queued, export: Export, call: Call) -> Any:
        """Sends the call. It waits only if the model changes a local input, which the caller must find changed."""
        if call.is_remote or queued.changes(call) or not queued.is_fetching:
            return queued.results(call)[0]
        queued.send()
        with LOCK:
            while self._losses and self._losses[0][0].batch.is_done:
                self._losses.popleft()[1].advance()
            dtype = cast(torch.dtype, export.dtypes[0])
            self._losses.append((queued, value := queued.loss(dtype)))
        return DeferredLoss(value, dtype)

    def _after_steps(self, result: Result) -> Result:
        """Gives `result`, unless a step has failed and nothing has raised that yet."""
        self._model.session._queue.sender.report_unseen()
        return result

    def _differentiable(self, call: Call) -> tuple[Export, frozenset[str]]:
        """Brings the server up to date. Gives the export, and the optimizer's parameters that it gives a gradient."""
        export = self._model.export(self._loss, call, differentiates=True)
        if self._optimizer.local._optimizer_step_pre_hooks or self._optimizer.local._optimizer_step_post_hooks:
            raise Unimplemented(f"the optimizer has a hook on its step, {_REMOVE_HOOK}")
        if self._reached[0] != (export, Clock.now) or not self._optimizer.is_current():
            if not (names := frozenset(export.reached) & set().union(*self._optimizer.names())):
                raise InvalidArguments("the loss depends on none of the optimizer's parameters, or they are all frozen")
            self._refuse_gradient_hooks(names)
            self._model.upload()  # only now, so that a refusal comes before any transfer
            self._optimizer.refresh()
            self._reached = (export, Clock.now), names
        return export, self._reached[1]

    def _split_loss(self, export: Export, call: Call) -> None:
        exported = partial(self._model.export, self._loss, differentiates=True)
        self._group_like_first(self._micro_batches.split_loss(export, call, exported))

    def _group_like_first(self, terms: LossTerms) -> None:
        terms.group_like(self._first_forms.setdefault(len(terms.form.heads), terms.form))

    def _prepare_example(self, call: Call) -> None:
        self._prepare_step(call)

    def _prepare_micro_batch(self, call: Call) -> tuple[Export, frozenset[SumKey], Callable[[str], Queued]]:
        export, names = self._differentiable(call)
        self._split_loss(export, call)
        self._micro_batches.check_terms(export)
        added, add = self._micro_batches.prepare(export, names), self._micro_batches.add
        key = export, names, "accumulate"
        return export, added, self._model.program(key, lambda *inputs: add(export, names, inputs), export, call)

    def _prepare_step(self, call: Call) -> tuple[Export, Update, frozenset[SumKey], Callable[..., Queued]]:
        model, micro_batches = self._model, self._micro_batches
        export, names = self._differentiable(call)
        if pending := micro_batches.pending.for_step(names):
            self._split_loss(export, call)
            micro_batches.check_terms(export)
        update = self._optimizer.plan(names | names_in(pending) if pending else names)

        def body(*inputs: AnyTensor) -> tuple[list[AnyTensor], list[AnyTensor], AnyTensor | None]:
            differentiate = partial(micro_batches.finish, pending) if pending else self._differentiate
            (loss, new_inputs), gradients = differentiate(export, names, inputs)
            norm = None
            if self._max_grad_norm is not None:
                gradients, norm = clip_by_global_norm(gradients, self._max_grad_norm)
            self._optimizer.write(update, gradients)
            return [loss], new_inputs, norm

        writes = partial(self._optimizer.written_by, update)
        return export, update, pending, model.program((export, update, pending), body, export, call, writes)

    def _differentiate(self, export: Export, names: frozenset[str], inputs: Sequence[AnyTensor]) -> tuple[Any, Any]:
        def forward(_: object) -> tuple[AnyTensor, list[AnyTensor]]:
            (loss,), new_inputs, _ = self._model.write(export, inputs)
            return loss, new_inputs

        return value_and_grad(forward)(
            {name: self._model.replicas[name].remote for name in export.reached if name in names}
        )

    def _refuse_gradient_hooks(self, names: Iterable[str]) -> None:
        for name, module in self._model.root.named_modules():
            if module._backward_hooks or module._backward_pre_hooks:
                raise Unimplemented(f"{name} has a hook on its backward pass, {_REMOVE_HOOK}")
        with torch._C.DisableTorchFunctionSubclass():
            for name in names:
                parameter = self._model.parameters[name]
                if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                    raise Unimplemented(f"{name} has a hook on its gradient, {_REMOVE_HOOK}")

    def _upload_between_steps(self, what: str) -> None:
        queue = self._model.session._queue
        queue.driver.run(queue.finish_labelled())
        if self._micro_batches.pending.exactly():
            raise InvalidArguments(f"{what} would lose the gradients of micro-batches: finish them with a step first")
        self._model.refresh()
        self._model.upload()
        self._optimizer.refresh()


class DeviceTrainer(Loop):
    """Takes the place of `Trainer` for a model on the device, or an optimizer that an exported step cannot have."""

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
        modules = torch.nn.ModuleDict(_checked_modules(model, loss_fn, example_target, max_grad_norm, dtype))
        functions = _loss_function(model, loss_fn), choosing(model, outputs)
        super().__init__(session, modules, functions, optimizer, max_grad_norm, dtype)

    @staticmethod
    def is_needed(model: Any = None, loss_fn: Any = None, optimizer: Any = None, *_: Any, **__: Any) -> bool:
        is_other = isinstance(optimizer, torch.optim.Optimizer) and type(optimizer) not in EXPORTED_OPTIMIZERS
        return is_on_device(model) or (is_other and isinstance(model, torch.nn.Module))


def _keep_norm(reference: Callable[[], Trainer | None]) -> None:
    """Reads the last step's norm while the session is still open."""
    trainer = reference()
    with suppress(TensorwireError):
        if trainer and trainer._last_step and trainer._last_step.has_succeeded():
            trainer.grad_norm()


def _checked_modules(
    model: torch.nn.Module, loss_fn: Any, example_target: Any, max_grad_norm: float | None, dtype: torch.dtype | None
) -> dict[str, torch.nn.Module]:
    if (loss_fn is None) != (example_target is None):
        raise InvalidArguments("a loss_fn needs an example_target; without one, the labels go among the inputs")
    if dtype is torch.float16:
        raise Unimplemented("nothing scales the loss, so float16 would lose gradients: train with torch.bfloat16")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise InvalidArguments(f"max_grad_norm needs a number above 0, or None; got {brief(max_grad_norm)}")
    return {"model": model} | ({"loss_fn": loss_fn} if isinstance(loss_fn, torch.nn.Module) else {})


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
