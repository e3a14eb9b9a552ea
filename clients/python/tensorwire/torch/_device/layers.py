"""Layers that PyTorch would split into many operators. Each is recorded whole, and the server derives its gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from tensorwire_engine.core.errors import InvalidArguments, Unimplemented
from tensorwire_engine.programs import functions as F

from .._autocast import ELIGIBLE
from .._dtypes import stored_as
from .._pullback import Pullback
from .._values import Value
from .arguments import PLAIN, Call, call_by_schema, filled
from .dtype_checks import ask_kernel
from .graph import Gradient, Numbers
from .kernels import Application, Memo, Ruled, rehearsal, result_layouts, results_on_meta
from .memory import LOCK, Layout, layout, layout_of
from .randomness import GENERATOR
from .saved import Saved, saves_by_hooks, take_call
from .tape import RECORDER

_MOST_KERNELS = 2**12
_NARROWED = {"linear": 2, "conv1d": 2, "conv2d": 2, "conv3d": 2, "scaled_dot_product_attention": 3}
"""How many leading operands autocast narrows. A bias or a mask stays as it is, since the server adds it in f32."""
_is_batched = torch._C._functorch.is_legacy_batchedtensor


class _LayerKernel(Ruled):
    def __init__(self, application: Application, operands: Sequence[Layout], narrow: torch.dtype | None) -> None:
        super().__init__(str(application.operator), [application], operands, [])
        self._application, self._narrow = application, narrow
        self._gradients: dict[object, _LayerGradient | None] = {}

    def gradient(self, needs: tuple[bool, ...], given: tuple[Layout | None, ...]) -> _LayerGradient | None:
        """For the operands that need one, from the results that have one. None if the server cannot derive it."""
        if (key := (needs, given)) not in self._gradients:
            gradient = _LayerGradient(self, _positions(needs), _positions(given), list(filter(None, given)))
            try:
                with rehearsal(self.operands, []) as (values, numbers):
                    gradient.write_forward(values, numbers, is_checked=True)
                self._gradients[key] = gradient
            except (Unimplemented, InvalidArguments):
                self._gradients[key] = None
        return self._gradients[key]

    def split_up(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs the layer as PyTorch's own operators, which autograd can differentiate any number of times."""
        if self.seed_count:
            raise Unimplemented(f"{self.name} with dropout has no gradient of this kind")
        operator, narrow = self._application.operator, self._narrow
        tensors = [own.clone() if place in self.written else own for place, own in enumerate(tensors)]
        tensors = [own.to(narrow) if narrow and own.dtype in ELIGIBLE else own for own in tensors]
        arguments = filled(self._application.arguments, lambda own: tensors[own.position], lambda own: own)
        with torch._C._DisableAutocast():
            return tree_leaves(call_by_schema(partial(_split_up, operator), operator._schema, arguments))


class _LayerGradient(Gradient):
    def __init__(self, forward: Ruled, wrt: Sequence[int], of: Sequence[int], given: Sequence[Layout]) -> None:
        super().__init__(forward, given, [forward.operands[place].dense for place in wrt])
        self._wrt, self._of = wrt, of

    def write_forward(self, operands: list[Value], numbers: Numbers, is_checked: bool = False) -> Pullback:
        def function(*values: Value) -> list[Value]:
            return self.forward.write(list(values), numbers)

        return Pullback(function, operands, self._wrt, self._of, is_checked)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: _LayerKernel, seeds: list[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = RECORDER.record(kernel, tensors, seeds)
        if saves_by_hooks():
            ctx.save_for_backward(*tensors)
            ctx.call = kernel, seeds, RECORDER.last_place, None
        else:
            ctx.call = kernel, seeds, RECORDER.last_place, Saved(tensors)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        (kernel, seeds, place, saved), needs = take_call(ctx), ctx.needs_input_grad[2:]
        tensors = saved.tensors(kernel.operands) if saved else ctx.saved_tensors
        given = [own for own in gradients if own is not None]
        if not given:
            return (None,) * (2 + len(needs))
        layouts = tuple([own if own is None else layout_of(own) for own in gradients])
        results: list[torch.Tensor | None] = []
        if not torch.is_grad_enabled() and are_plain(given) and (gradient := kernel.gradient(needs, layouts)):
            results += RECORDER.run(gradient, [*tensors, *given], seeds, place)
        else:
            results += by_autograd(kernel.split_up, tensors, _positions(needs), _positions(layouts), given)
        return None, None, *[results.pop(0) if is_needed else None for is_needed in needs]


def _positions(flags: Sequence[object]) -> list[int]:
    return [place for place, own in enumerate(flags) if own]


_record = super(torch.autograd.Function, _Recorded).apply  # skips the Python wrapper, which is for `torch.func`


def by_autograd(
    function: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    wrt: Sequence[int],
    of: Sequence[int],
    gradients: Sequence[torch.Tensor],
) -> Sequence[torch.Tensor | None]:
    """Within a backward pass, runs a function again and has PyTorch differentiate it."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():  # the views keep the tensors' own hooks, and their dependence on each other, out of it
        inputs = [own.view_as(own) if place in wrt else own for place, own in enumerate(tensors)]
        for place in wrt:
            if not inputs[place].requires_grad:  # within `torch.func.vmap`, even a needless call raises
                inputs[place].requires_grad_()
        results = function(inputs)
    outputs, wanted = [results[place] for place in of], [inputs[place] for place in wrt]
    return torch.autograd.grad(outputs, wanted, gradients, create_graph=creates_graph, allow_unused=True)


def are_plain(values: Iterable[Any]) -> bool:
    """Whether nothing stands between a kernel and the tensors among these values.

    That would be a subclass, a dispatch mode, a `vmap`, forward-mode gradients, or the lazy sign of `z.conj().imag`.
    """
    for own in values:
        if (own.is_neg() or _is_batched(own)) if type(own) in PLAIN else isinstance(own, torch.Tensor):
            return False
    is_watched = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return not is_watched and forward_ad._current_level < 0


class Layer:
    """The device's kernel for a composite overload. It takes the place of autograd's too."""

    def __init__(self, overload: Any, rule: Callable[..., Any]) -> None:
        self._overload, self._rule = overload, rule
        self.narrowed = _NARROWED.get(overload._opname, 0)
        self._gives_one = [str(own.type) for own in overload._schema.returns] == ["Tensor"]
        self._kernels: Memo[_LayerKernel | None] = Memo(_MOST_KERNELS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.whole(None, args, kwargs)
        return _split_up(self._overload, *args, **kwargs) if result is NotImplemented else result

    def whole(self, narrow: torch.dtype | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """`narrow` is autocast's dtype. `NotImplemented` if the layer has to be split up."""
        if not are_plain(args):
            return NotImplemented
        call = Call(args, kwargs)
        if (kernel := self._kernels.get((call.key, narrow), self)) is self:
            kernel = self._kernels.keep((call.key, narrow), self._kernel(call, narrow))
        if not isinstance(kernel, _LayerKernel) or call.has_cpu_tensor:
            return NotImplemented
        with LOCK:
            RECORDER.cut_before(kernel, call.tensors)
            seeds = GENERATOR.next_seeds(kernel.seed_count) if kernel.seed_count else []
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*call.tensors):
                results = _record(kernel, seeds, *call.tensors)
            else:
                results = RECORDER.record(kernel, call.tensors, seeds)
        return results[0] if self._gives_one else list(results)

    def _kernel(self, call: Call, narrow: torch.dtype | None) -> _LayerKernel | None:
        arguments, operands = call.template(self._overload._schema), list(map(layout_of, call.tensors))
        cast = [layout(own.shape, own.strides, narrow) if narrow and own.dtype in ELIGIBLE else own for own in operands]
        if not all(own.count and own.fits_server for own in operands):
            return None
        if self.narrowed and len({own.dtype for own in cast[: self.narrowed]}) > 1:
            return None
        described = filled(arguments, lambda own: cast[own.position].meta(), lambda own: own)
        if ask_kernel(self._overload, described).is_refused:
            return None
        try:
            results = result_layouts(results_on_meta(self._overload, arguments, cast, []))
        except Exception:  # splitting it up raises PyTorch's error
            return None
        trains = self._overload is torch.ops.aten.batch_norm.default and arguments[5]
        written = [own.position for own in arguments[3:5] if own is not None] if trains else []
        rule = partial(_narrowing, self._rule, self.narrowed, narrow) if narrow else self._rule
        try:
            return _LayerKernel(Application(self._overload, rule, arguments, results, written), operands, narrow)
        except (Unimplemented, InvalidArguments):
            return None


def _narrowing(rule: Callable[..., Any], count: int, narrow: torch.dtype, *args: Any) -> Any:
    eligible = set(map(stored_as, ELIGIBLE))
    return rule(
        *[F.convert(own, stored_as(narrow)) if own.dtype in eligible else own for own in args[:count]], *args[count:]
    )


def _split_up(overload: Any, *args: Any, **kwargs: Any) -> Any:
    if not overload._can_decompose():
        raise Unimplemented(f"{overload} is not supported with these arguments, or within this transformation")
    if are_plain(args):
        return overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    return overload.decompose(*args, **kwargs)  # in Python, where sizes may be symbols
